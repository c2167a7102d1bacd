"""Finds state that the model and its optimizers keep in attributes, outside any `state_dict`.

An attribute is lost if it changed during training and the resumed launch starts again from its
initial value. A counter that is only logged does no harm, so a module's attribute is reported only
if it can also affect the loss.
"""

import random
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stepmeter.checkpoint.resume_check.data_flow import is_carried, reaches_loss
from stepmeter.checkpoint.resume_check.parameters import inner_optimizers
from stepmeter.checkpoint.resume_check.samples import agree, checksum
from stepmeter.engine.patches import require
from stepmeter.engine.plan import Plan

_MOST_ATTRIBUTES = 64
_NUMBERS = (int, float, bool, np.float64)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_STATE_TYPES = frozenset({*_NUMBERS, *_GENERATORS, Tensor, list, deque})
# A module's dict is usually a cache, and an optimizer's bool usually marks it as initialized.
_OPTIMIZER_TYPES = _STATE_TYPES - {bool} | {dict}
_MODULE_OWN = frozenset(vars(nn.Module()))
_OPTIMIZER_OWN = ("defaults", "state", "param_groups", "_optimizer_", "_step_count")
# Wrappers manage their own state, and metrics do not affect the updates.
_PASSED_OVER = ("torch.nn.parallel", "torch.distributed", "torch._", "deepspeed", "torchmetrics")

_Attribute = tuple[Any, str, Any]
"""An attribute's owner, name and value."""


class Attributes:
    """Tracks which attributes change during training. Create it when a launch begins."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._first = {path: _size(value) for path, (_, _, value) in self._find().items()}

    def sample(self) -> dict[str, float]:
        """Return the numbers that have changed, and a checksum of each tensor and RNG."""
        sampled: dict[str, float] = {}
        kinds = set()
        for path, (owner, name, value) in self._find().items():
            size, kind = _size(value), (type(owner), name)
            if size is not None and size == self._first.get(path):
                continue
            # The layers of one class tend to keep the same state.
            if kind not in kinds and len(sampled) < _MOST_ATTRIBUTES:
                kinds.add(kind)
                if (number := _checksum(value) if size is None else size) is not None:
                    sampled[path] = number
        return sampled

    def differing(self, saved: Mapping[str, float]) -> dict[str, float]:
        """Return the current values that differ from the saved ones.

        Call it before the first step.
        """
        found, differing = self._find(), {}
        for path, before in saved.items():
            # An attribute that does not exist until the first step counts as 0.
            now = _number(found[path][2]) if path in found else 0
            if now is not None and not agree(now, before):
                differing[path] = now
        return differing

    def losses(
        self,
        saved: Mapping[str, float],
        at_start: Mapping[str, float],
        at_update: Mapping[str, float],
        begins_epoch: bool,
    ) -> Iterator[str]:
        """Yield a message for each attribute that the resume has lost.

        Call it after the first step, when values that are recomputed in each step have caught up.
        """
        found = self._find() if at_start else {}
        for path in filter(found.__contains__, at_start):
            (owner, name, value), before = found[path], saved[path]
            if (now := _number(value)) is None or agree(now, before):
                continue
            if _size(value) is None:
                is_lost, what = path in self._first, "had another value"
            else:
                # A value that a hook sets at the end of a step is too late for the first loss.
                is_late = isinstance(owner, nn.Module) and at_update.get(path) == at_start[path]
                is_lost = is_late or _starts_over(at_start[path], before, now)
                what = f"was {before}" if type(value) in _NUMBERS else f"had {before} items"
            if isinstance(owner, nn.Module):
                # This catches a running mean that starts as `None` and so has no initial value.
                is_lost = is_lost or is_carried(type(owner), name)
            if is_lost and self._matters(path, found[path], begins_epoch):
                yield f"{path} {what}, but is in no state_dict and starts over"

    def _matters(self, path: str, attribute: _Attribute, begins_epoch: bool) -> bool:
        owner, name, value = attribute
        if not isinstance(owner, nn.Module) or isinstance(value, _GENERATORS):
            return True
        # A buffer is ignored only if its own class accumulates it, like a statistic.
        is_buffer = name not in vars(owner)
        if is_buffer and (not is_carried(type(owner), name) or reaches_loss(owner, name)):
            return True
        return reaches_loss(self._plan.model, path.removeprefix("model."), begins_epoch)

    def _find(self) -> dict[str, _Attribute]:
        return {
            f"{prefix}.{name}": (owner, name, value)
            for prefix, owner, values in (*self._of_modules(), *self._of_optimizers())
            for name, value in values.items()
            if "cache" not in name
        }

    def _of_modules(self) -> Iterator[tuple[str, Any, dict[str, Any]]]:
        modules = list(self._plan.model.named_modules(prefix="model"))
        # If the whole model is in eval mode, it is just between steps, so ignore `training`.
        trains = any(each.training and [*each.parameters(recurse=False)] for _, each in modules)
        ignored = _MODULE_OWN - {"training"} if trains else _MODULE_OWN
        for prefix, module in modules:
            kind: Any = type(module)
            if types := _state_types(kind):
                values = vars(module).items()
                found = {n: v for n, v in values if n not in ignored and type(v) in types}
                for name in sorted(require(module, "_non_persistent_buffers_set")):
                    found[name] = getattr(module, name, None)
                yield prefix, module, found

    def _of_optimizers(self) -> Iterator[tuple[str, Any, dict[str, Any]]]:
        for place, optimizer in enumerate(inner_optimizers(self._plan.optimizers)):
            if not type(optimizer).__module__.startswith("torch."):
                found = {
                    name: value
                    for name, value in vars(optimizer).items()
                    if type(value) in _OPTIMIZER_TYPES and not name.startswith(_OPTIMIZER_OWN)
                }
                yield f"optimizer {place + 1}" if place else "optimizer", optimizer, found


@lru_cache(maxsize=1024)
def _state_types(kind: type) -> frozenset[type]:
    """The types of those attributes of a module's class that can be state."""
    if any(base.__module__.startswith(_PASSED_OVER) for base in kind.__mro__):
        return frozenset()
    # Pruning and weight norm leave the weight that they compute in a plain attribute.
    return _STATE_TYPES - {Tensor} if kind.__module__.startswith("torch.") else _STATE_TYPES


def _starts_over(first: float, saved: float, now: float) -> bool:
    """Whether the value restarted from `first` instead of continuing from `saved`.

    A value that is computed from the step continues near the saved one, and usually beyond it.
    """
    return (now - saved) * (saved - first) < 0 and abs(now - first) <= 2 * abs(now - saved)


def _size(value: Any) -> float | None:
    """Return a number's value or a container's length, and otherwise `None`."""
    if type(value) in _NUMBERS:
        return (value if isinstance(value, int) else float(value)) if abs(value) < 1e30 else None
    return len(value) if type(value) in (list, deque, dict) else None


def _checksum(value: Any) -> float | None:
    if isinstance(value, torch.Generator):
        state = value.get_state().numpy().tobytes()
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        state = repr(value.getstate()).encode()
    elif isinstance(value, np.random.Generator):
        state = repr(value.bit_generator.state).encode()
    elif isinstance(value, np.random.RandomState):
        state = repr(value.get_state()).encode()
    else:
        return checksum(value)
    return zlib.crc32(state)


def _number(value: Any) -> float | None:
    return _checksum(value) if (size := _size(value)) is None else size
