"""Copies this rank's shards from a folder into the live tensors, and compares the two.

It runs no collective, and takes no device memory for a second copy of the state.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stepmeter.checkpoint import in_place
from stepmeter.checkpoint.sharded.shards import Shard, local_part, model_state, saved_name
from stepmeter.engine.plan import Plan

Keys = tuple[str | int, ...]
"""The path of keys to a value in a folder's nested state."""


def has_shards(checkpoint: Path) -> bool:
    return any(checkpoint.glob(".metadata")) or any(checkpoint.glob("*/.metadata"))


@torch.no_grad()
def load_model(
    folder: Path,
    key: str,
    model: nn.Module,
    get_state: Callable[[nn.Module], Mapping[str, Any]] = model_state,
) -> str | None:
    """Load this rank's shards. Returns the name of a tensor that still differs, or `None`."""
    live = get_state(model)
    saved = _read(folder, (key,), lambda keys, shape: live.get(str(keys[0])))
    extra = {}
    for name, value in saved.items():
        if name.rpartition(".")[2] == "_extra_state":
            extra[name] = value
        elif _fits(live.get(name), value):
            local_part(live[name]).copy_(local_part(value))
    for prefix, module in model.named_modules() if extra else ():
        name = saved_name(model, f"{prefix}._extra_state".lstrip("."))
        if name in extra and type(module).set_extra_state is not nn.Module.set_extra_state:
            module.set_extra_state(extra[name])
    # Read the state again, since a state dict hook may have returned copies of the tensors.
    live = get_state(model)
    for name, value in saved.items():
        is_compared = name not in extra and isinstance(value, Tensor | Shard)
        if is_compared and not in_place.is_equal(live.get(name), value):
            return str(name)
    return None


def load_optimizers(
    folder: Path, places: Sequence[Keys], model: nn.Module, plan: Plan, scaler: Any
) -> str | None:
    """As `in_place.load_optimizers`, with each optimizer's state at its place in the folder."""
    weights, optimizers = model_state(model), map(in_place.unwrapped, plan.optimizers)
    states = [
        _read_optimizer(folder, place, weights, optimizer.state)
        for place, optimizer in zip(places, optimizers, strict=True)
    ]
    return in_place.load_optimizers(plan, states, scaler)


def _read_optimizer(
    folder: Path, place: Keys, weights: Mapping[str, Any], live: Mapping[Any, Any]
) -> dict[str, Any]:
    def layout_of(keys: Keys, shape: torch.Size) -> Any:
        if keys[0] != "state":
            return None
        weight = weights.get(str(keys[1]))
        candidates = live.get(weight, {}).get(keys[2]), weight
        return next((each for each in candidates if getattr(each, "shape", None) == shape), None)

    # The folder has no entry for an empty dict.
    return {"state": {}} | _read(folder, place, layout_of)


def _read(
    folder: Path, place: Keys, layout_of: Callable[[Keys, torch.Size], Any]
) -> dict[str, Any]:
    # It is slow to import.
    from stepmeter.checkpoint.sharded.distcp import FolderReader

    return FolderReader(folder).read(place, layout_of)


def _fits(live: Any, saved: Any) -> bool:
    are_tensors = isinstance(live, Tensor) and isinstance(saved, Tensor | Shard)
    return are_tensors and local_part(live).shape == local_part(saved).shape
