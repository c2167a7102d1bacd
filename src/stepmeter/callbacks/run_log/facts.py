"""What the event log says about a run as it starts."""

import contextlib
import importlib.metadata
import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from stepmeter.engine.counting import length_of

_PACKAGES = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "transformers",
    "accelerate",
    "datasets",
    "peft",
    "trl",
    "deepspeed",
    "numpy",
)
_MOST_FILES = 20


def versions() -> dict[str, str | None]:
    """The versions of Python, stepmeter and the common packages that the process has imported."""
    found: dict[str, str | None] = {"python": platform.python_version(), "stepmeter": None}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found["stepmeter"] = importlib.metadata.version("stepmeter")
    for name in _PACKAGES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            found[name] = str(version)
    return found


def git_commit() -> str | None:
    """The commit of the working directory."""
    try:
        command = ["git", "rev-parse", "--verify", "HEAD"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


def optimizer_settings(optimizers: Sequence[Optimizer]) -> dict[str, Any] | None:
    """The first parameter group's settings. A sweep varies them, and trainers may omit them."""
    if not optimizers or not optimizers[0].param_groups:
        return None
    group = optimizers[0].param_groups[0]
    values = {
        "lr": group.get("initial_lr", group.get("lr")),
        "weight_decay": group.get("weight_decay"),
    }
    # Reading a tensor would wait for its device.
    numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
    # Accelerate and DeepSpeed wrap the user's optimizer.
    own = getattr(optimizers[0], "optimizer", optimizers[0])
    return {"class": type(own).__name__, **numbers}


def datasets(loaders: Any, split: str = "") -> Iterator[dict[str, Any]]:
    """A record for each loader or dataset in nested lists and dicts. No sample is read."""
    return ({"split": name, **_describe(each)} for name, each in sources(loaders, split))


def sources(loaders: Any, split: str = "") -> Iterator[tuple[str, Any]]:
    """Each loader or dataset in nested lists and dicts, with its name."""
    if type(loaders) is dict:
        nested = list(loaders.items())
    elif isinstance(loaders, list | tuple) and all(isinstance(x, DataLoader) for x in loaders):
        nested = list(enumerate(loaders))
    else:
        if loaders is not None:
            yield split, loaders
        return
    for name, each in nested:
        yield from sources(each, f"{split}/{name}" if split else name)


def _describe(source: Any) -> dict[str, Any]:
    loader = source if isinstance(source, DataLoader) else None
    dataset = source if loader is None else loader.dataset
    sampler = getattr(loader, "batch_sampler", None)
    files = _files(dataset)
    tokens = getattr(dataset, "num_tokens", None)
    return {
        "type": type(dataset).__name__,
        "length": length_of(dataset),
        "batches": None if loader is None else length_of(loader),
        "batch_size": getattr(loader, "batch_size", None) or getattr(sampler, "batch_size", None),
        "workers": getattr(loader, "num_workers", None),
        "file_count": len(files) or None,
        "files": files[:_MOST_FILES] or None,
        "tokens": tokens if isinstance(tokens, int) else None,
    }


def _files(dataset: Any) -> list[str]:
    listed = getattr(dataset, "cache_files", None) or getattr(dataset, "files", None)
    if not isinstance(listed, list | tuple):
        return []
    paths = (each.get("filename") if isinstance(each, Mapping) else each for each in listed)
    return [str(path) for path in paths if isinstance(path, str | os.PathLike)]


def elements(parameter: Tensor) -> int:
    # ZeRO-3 empties each parameter, and keeps its size aside.
    return 0 if is_lazy(parameter) else getattr(parameter, "ds_numel", parameter.numel())
