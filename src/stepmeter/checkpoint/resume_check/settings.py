"""The settings that decide a run's data, its updates and its rounding."""

import os
import platform
import zlib
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import torch
from torch.utils.data import DataLoader

from stepmeter.engine.counting import length_of
from stepmeter.engine.plan import Plan

# The names of the trainers' options. Optimizer and scheduler settings are in `given.py`.
_DATA_OPTIONS = (
    "accumulate",
    "accumulate_grad_batches",
    "gradient_accumulation_steps",
    "limit_train_batches",
    "per_device_train_batch_size",
    "seed",
    "data_seed",
    "group_by_length",
    "train_sampling_strategy",
)
_UPDATE_OPTIONS = (
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "max_grad_norm",
    "precision",
    "tf32",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "warmup_ratio",
    "label_smoothing_factor",
    "neftune_noise_alpha",
)
_GIVEN_BATCH, _LOADERS_BATCH = "per_device_train_batch_size", "the batch size"
_HALF = (torch.float16, torch.bfloat16)


class Settings:
    """Reads the options once, and the loaders at each call, since a dataset may grow."""

    def __init__(self, plan: Plan, described: Mapping[str, Any], checks_ranks: bool) -> None:
        options = described["options"]
        self._data = {name: _plain(options[name]) for name in _DATA_OPTIONS if name in options}
        self._update = {name: _plain(options[name]) for name in _UPDATE_OPTIONS if name in options}
        if checks_ranks:
            self._data["the number of ranks"] = plan.world_size
        if plan.trainer == "lightning" and plan.world_size > 1:
            # This seed decides the order of the distributed sampler that Lightning adds.
            self._data["the seed"] = os.environ.get("PL_GLOBAL_SEED", "0")
        if "precision" not in options:
            self._update["the autocast dtype"] = _plain(plan.autocast_dtype)
        self._update["the weights' dtype"] = " and ".join(sorted(map(_plain, _dtypes(plan))))
        # Loaders that are reloaded between epochs are expected to change.
        reloads = options.get("reload_dataloaders_every_n_epochs")
        self._loaders = None if reloads else described["loaders"]["train"]

    def read(self) -> dict[str, dict[str, Any]]:
        return {"data": self._data | dict(_of_loaders(self._loaders)), "update": self._update}


def setting_changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """Yield messages about changed settings. Only those that both launches have are compared."""
    consequences = {
        "data": ", so samples may be repeated or skipped",
        "update": ", which is used from here on",
    }
    for kind, consequence in consequences.items():
        changes = {
            name: f"{name} was {before} and is now {now[kind][name]}"
            for name, before in saved[kind].items()
            if (now[kind].get(name, before) or None) != (before or None)
        }
        # Older Trainers take the batch size from the checkpoint, whatever they are given.
        is_given_anew = _LOADERS_BATCH in now[kind] and bool(changes.pop(_GIVEN_BATCH, ""))
        if is_given_anew and _LOADERS_BATCH not in changes:
            yield (
                f"{_GIVEN_BATCH} is given as {now[kind][_GIVEN_BATCH]}, but the checkpoint's "
                f"{now[kind][_LOADERS_BATCH]} is used instead"
            )
        if changes:
            yield ", ".join(changes.values()) + consequence


def kernels(plan: Plan) -> int | None:
    """Return a hash that is equal for two launches whose arithmetic is bitwise identical.

    Returns `None` if this launch's arithmetic may not be reproducible.
    """
    # With more than two ranks the order of summing depends on DDP's buckets, which it rebuilds.
    if plan.device.type != "cpu" or plan.world_size > 2:
        return None
    machine = platform.node(), torch.backends.cpu.get_cpu_capability()
    found = machine, str(torch.__version__), torch.get_num_threads(), plan.world_size
    return zlib.crc32(repr(found).encode())


def uses_half_precision(plan: Plan) -> bool:
    """A hand-written loop may enter autocast itself, as most do on a GPU."""
    may_autocast = plan.trainer == "loop" and plan.device.type != "cpu"
    return may_autocast or any(each in _HALF for each in (plan.autocast_dtype, *_dtypes(plan)))


def _dtypes(plan: Plan) -> set[torch.dtype]:
    return {parameter.dtype for parameter in plan.model.parameters()}


def _of_loaders(loader: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(loader, DataLoader):
        batching = loader if loader.batch_size else loader.batch_sampler
        if isinstance(batch_size := getattr(batching, "batch_size", None), int):
            yield _LOADERS_BATCH + place, batch_size
        if (length := length_of(loader.dataset)) is not None:
            yield f"the dataset's length{place}", length
        if isinstance(loader.dataset, torch.utils.data.IterableDataset):
            # Each worker batches its own share of a stream. 0 workers give the same batches as 1.
            yield f"the number of workers{place}", loader.num_workers or 1
    elif type(loader) in (dict, list, tuple) and not place:
        nested = loader.items() if isinstance(loader, dict) else enumerate(loader)
        for name, each in nested:
            if not isinstance(each, DataLoader):
                return
            yield from _of_loaders(each, f" of loader {name}")


def _plain(value: Any) -> Any:
    value = value.value if isinstance(value, Enum) else value
    if isinstance(value, int | float):
        return value
    return str(value).removeprefix("torch.") if value else None
