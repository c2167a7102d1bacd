"""Which parameters are trained, and samples of their values and of their optimizer state."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stepmeter.checkpoint.resume_check.samples import agree, checksums, spread
from stepmeter.engine.plan import Plan
from stepmeter.text import counted

_SAMPLED_PARAMETERS = 6
_WRAPPERS = re.compile(r"\b(module|_orig_mod|_forward_module|_checkpoint_wrapped_module)\.")

Named = Sequence[tuple[str, Tensor]]
"""The model's `named_parameters()`, passed around because they are slow to collect."""


def inner_optimizers(optimizers: Sequence[Any]) -> Iterator[Any]:
    """Yield the real optimizers inside wrappers and inside a layer-wise optimizer's placeholder."""
    for optimizer in optimizers:
        inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "optim", None)
        if hasattr(inner, "param_groups"):
            yield from inner_optimizers([inner])
        elif layers := getattr(optimizer, "optimizer_dict", None):
            yield from layers.values()
        elif hasattr(optimizer, "param_groups"):
            yield optimizer


def trained_flags(parameters: Iterable[Tensor]) -> str:
    """Return a string with a 1 or a 0 for each parameter's `requires_grad`."""
    return "".join("01"[parameter.requires_grad] for parameter in parameters)


def trained_changes(plan: Plan, saved: str, at_start: str, after_step: str) -> Iterator[str]:
    """Yield messages about parameters that were frozen or unfrozen since the save.

    A flag must differ both before and after the first step, since a hook may restore it or be due
    to change it there.
    """
    if len(saved) != len(after_step):
        if len(saved) != len(at_start):
            yield f"the model had {len(saved)} parameters and now has {len(after_step)}"
        return
    names = [name for name, _ in plan.model.named_parameters()]
    flags = list(zip(names, saved, at_start, after_step, strict=False))
    for was, before, now in (("1", "trained", "frozen"), ("0", "frozen", "trained")):
        changed = [name for name, *seen in flags if seen[0] == was and was not in seen[1:]]
        if changed:
            more = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
            yield f"{changed[0]}{more} went from {before} to {now}"


def sample_state(plan: Plan, named: Named, with_names: bool = False) -> dict[str, Any]:
    """Return checksums of a few parameters and of their optimizer state.

    They are keyed by name, which reveals state that was loaded onto the wrong parameter.
    """
    optimizers = list(inner_optimizers(plan.optimizers))
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    states = {id(p): state for each in optimizers for p, state in each.state.items() if state}
    names = {id(p): name for name, p in named}
    optimized = {id(p): p for group in groups for p in group["params"] if id(p) in states}
    optimized |= {id(p): p for group in groups for p in group["params"] if p.requires_grad}
    outside = [key for key in optimized if key not in names]
    keys = spread([key for key in names if key in optimized], _SAMPLED_PARAMETERS)
    names |= {key: f"parameter {n} outside the model" for n, key in enumerate(outside, 1)}
    keys = [*keys, *spread(outside, _SAMPLED_PARAMETERS)]
    names = {key: _WRAPPERS.sub("", names[key]) for key in (names if with_names else keys)}
    # A schedule-free optimizer swaps between train and eval weights, including around a save.
    moves_weights = any("train_mode" in group for group in groups)
    weights = {} if moves_weights else {names[key]: optimized[key] for key in keys}
    state = {
        f"{entry} of {names[key]}": _as_tensor(value)
        for key in keys
        for entry, value in states.get(key, {}).items()
    }
    sums = checksums([*weights.values(), *state.values()])
    return {
        "names": [*names.values()] if with_names else [],
        "with_state": len(states),
        "weights": dict(zip(weights, sums[: len(weights)], strict=True)),
        "state": dict(zip(state, sums[len(weights) :], strict=True)),
    }


def state_changes(plan: Plan, saved: dict[str, Any]) -> Iterator[str]:
    now = sample_state(plan, list(plan.model.named_parameters()), with_names=True)
    if (count := now["with_state"]) < saved["with_state"]:
        yield (
            f"there was optimizer state for {counted(saved['with_state'], 'parameter')}, and "
            f"{count or 'none'} of them got it back"
        )
    elif name := _first_changed(saved["state"], now["state"], now["weights"]):
        yield f"the optimizer state is not the saved one, as in {name}"
    if name := next((name for name in saved["weights"] if name not in now["names"]), ""):
        yield f"there is no {name} any more"
    elif name := _first_changed(saved["weights"], now["weights"], {}):
        yield f"the weights are not the saved ones, as in {name}"


def _first_changed(saved: dict[str, Any], now: dict[str, Any], sampled: dict[str, Any]) -> str:
    """Return the first name whose checksum changed, or an empty string.

    A name that is missing from `now` counts only if its parameter is in `sampled`.
    """
    for name, value in saved.items():
        is_seen = name in now or name.partition(" of ")[2] in sampled
        if is_seen and value is not None and not agree(value, now.get(name)):
            return name
    return ""


def _as_tensor(value: object) -> object:
    """Loading may turn a number, such as the step, into a tensor."""
    return torch.tensor(value) if isinstance(value, int | float) else value
