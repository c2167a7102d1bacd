"""Loads saved optimizer and scaler state in place, and verifies the result.

`Optimizer.load_state_dict` would replace the tensors that a captured CUDA graph points to, hold the
state twice on the device, and reset the learning rate to the saved one.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from stepmeter.checkpoint.sharded.shards import Shard, local_part
from stepmeter.engine.plan import Plan

_Saved = Mapping[str, Any]

# The entries of a parameter group that a script or scheduler sets, besides the learning rate. Other
# entries can be training state, such as a schedule-free optimizer's step count.
_SETTINGS = ("params", "param_names", "betas", "momentum", "weight_decay", "eps")
_NESTED_BY_BITSANDBYTES = "__bnb_optimizer_quant_state__"


def why_not_in_place(plan: Plan) -> str | None:
    for optimizer in map(unwrapped, plan.optimizers):
        owner = type(optimizer).state_dict.__module__.partition(".")[0]
        if type(optimizer).state_dict is not Optimizer.state_dict and owner != "bitsandbytes":
            return f"{type(optimizer).__name__} saves its state in a form of its own"
    return None


def load_optimizers(plan: Plan, states: Sequence[_Saved], scaler: _Saved | None) -> str | None:
    """Load the state in place. Returns the name of something that still differs, or `None`."""
    if len(states) != len(plan.optimizers):
        return "the number of optimizers"
    for optimizer, saved in zip(map(unwrapped, plan.optimizers), states, strict=True):
        _load(optimizer, saved)
        if name := next(_differences(optimizer, saved), None):
            return f"{type(optimizer).__name__}'s {name}"
    if plan.scaler is not None and plan.scaler.is_enabled() and scaler:
        plan.scaler.load_state_dict(scaler)
        if plan.scaler.state_dict() != scaler:
            return "the gradient scaler"
    return None


def unwrapped(optimizer: Any) -> Any:
    """Return the optimizer inside Accelerate's and Fabric's wrappers."""
    inner = getattr(optimizer, "optimizer", None)
    return unwrapped(inner) if isinstance(inner, Optimizer) else optimizer


@torch.no_grad()
def _load(optimizer: Optimizer, saved: _Saved) -> None:
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for key in _progress_keys(group, saved_group):
            group[key] = _put(group[key], saved_group[key], group["params"][0])
    for group, parameter, entries in _by_parameter(optimizer, saved):
        if not entries:
            optimizer.state.pop(parameter, None)
            continue
        state = optimizer.state[parameter]
        is_new = "step" not in state
        _put(state, entries, parameter)
        is_on_host = not (group.get("fused") or group.get("capturable"))
        if is_new and is_on_host and isinstance(state.get("step"), Tensor):
            state["step"] = state["step"].cpu()


def _differences(optimizer: Optimizer, saved: _Saved) -> Iterator[str]:
    found = 0
    for index, (_, parameter, entries) in enumerate(_by_parameter(optimizer, saved)):
        found += bool(entries)
        if not is_equal(optimizer.state.get(parameter, {}), entries):
            yield f"state of parameter {index}"
    if found != sum(map(bool, saved["state"].values())):
        yield "number of parameters"
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        keys = _progress_keys(group, saved_group)
        yield from (key for key in keys if not is_equal(group[key], saved_group[key]))


def _by_parameter(optimizer: Optimizer, saved: _Saved) -> Iterator[tuple[Any, Tensor, _Saved]]:
    """Yield `(group, parameter, saved state)`. The state is empty if the parameter is new."""
    saved_groups = iter(saved["param_groups"])
    for group in optimizer.param_groups:
        indices = iter(next(saved_groups, {"params": ()})["params"])
        for parameter in group["params"]:
            entries = dict(saved["state"].get(next(indices, None), {}))
            entries |= entries.pop(_NESTED_BY_BITSANDBYTES, {})
            yield group, parameter, entries


def _progress_keys(group: _Saved, saved: _Saved) -> list[str]:
    keys = (key for key in saved if key in group and group["params"])
    return [key for key in keys if key not in _SETTINGS and "lr" not in key.split("_")]


def _put(live: Any, saved: Any, parameter: Tensor) -> Any:
    """Copy `saved` into `live` and return it, or return a copy of `saved` if it does not fit."""
    if isinstance(saved, Shard):
        if getattr(live, "shape", None) != saved.whole_shape:
            live = torch.empty_like(parameter, dtype=saved.local.dtype)
        local_part(live).copy_(saved.local)
        return live
    if isinstance(saved, Tensor):
        if isinstance(live, Tensor) and (live.shape, live.layout) == (saved.shape, saved.layout):
            return live.copy_(saved)
        return saved.to((live if isinstance(live, Tensor) else parameter).device, copy=True)
    if isinstance(saved, dict):
        live = live if isinstance(live, dict) else {}
        for key in live.keys() - saved.keys():
            del live[key]
        live.update({key: _put(live.get(key), value, parameter) for key, value in saved.items()})
        return live
    if type(saved) in (list, tuple):
        old = dict(enumerate(live)) if type(live) is type(saved) else {}
        return type(saved)(_put(old.get(i), value, parameter) for i, value in enumerate(saved))
    if _is_object(saved):
        if type(live) is not type(saved):
            live = copy.copy(saved)
            vars(live).clear()
        _put(vars(live), vars(saved), parameter)
        return live
    return saved


def is_equal(live: Any, saved: Any) -> bool:
    if isinstance(saved, Shard):
        return is_equal(local_part(live), saved.local)
    if isinstance(saved, Tensor):
        if not isinstance(live, Tensor) or live.shape != saved.shape:
            return False
        live, saved = live.to_dense(), saved.to_dense().to(live.device)
        return bool(((live == saved) | (live.isnan() & saved.isnan())).all())
    if isinstance(saved, dict):
        return live.keys() == saved.keys() and all(is_equal(live[k], saved[k]) for k in saved)
    if type(saved) in (list, tuple):
        return len(live) == len(saved) and all(map(is_equal, live, saved))
    return is_equal(vars(live), vars(saved)) if _is_object(saved) else live is saved


def _is_object(value: Any) -> bool:
    """Whether `value` keeps tensors or lists in its attributes, as GaLore's projector does."""
    return not callable(value) and any(
        isinstance(each, Tensor | list) for each in getattr(value, "__dict__", {}).values()
    )
