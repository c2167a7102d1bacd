"""Skips a fused optimizer's update through its `found_inf` flag, which stays on the device."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

_TRAINER_WRAPPERS = {"AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer"}


def unwrapped(optimizer: Any) -> Any:
    """Remove the trainers' wrappers.

    Any other wrapper may update the weights itself, so it stays.
    """
    while any(kind.__name__ in _TRAINER_WRAPPERS for kind in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer


class FusedOptimizers:
    """Sets `found_inf` for the length of one update, beside any that a `GradScaler` sets."""

    def __init__(self, optimizers: Sequence[Optimizer], has_scaler: bool) -> None:
        self._inner = {id(key): unwrapped(o) for o in optimizers for key in (o, unwrapped(o))}
        self._all = [unwrapped(each) for each in optimizers]
        # A subclass may do more in its `step` than the kernel does.
        self.take_flags = bool(optimizers) and all(
            type(each) in (Adam, AdamW, SGD) and all(g.get("fused") for g in each.param_groups)
            for each in self._all
        )
        """Whether all optimizers accept the flag.

        If one needs a GPU sync, the rest gain nothing.
        """
        self._flag: Tensor | None = None
        self._flagged: Any = None
        self._hooks = contextlib.ExitStack()
        for each in self._all if has_scaler and self.take_flags else ():
            # The scaler overwrites `found_inf` before the optimizer steps, so add our flag again.
            self._hooks.enter_context(each.register_step_pre_hook(self._add_flag))

    def can_skip(self, optimizer: Optimizer) -> bool:
        return self.take_flags and id(optimizer) in self._inner and all(map(_obeys, self._all))

    def set_flag(self, optimizer: Optimizer, flag: Tensor) -> None:
        inner = self._inner[id(optimizer)]
        # A scaler deletes its own `found_inf`, and fails if we have already deleted it.
        self._flagged = None if hasattr(inner, "found_inf") else inner
        self._flag = flag
        self._add_flag(inner)

    def clear_flag(self) -> None:
        if self._flagged is not None and hasattr(self._flagged, "found_inf"):
            del self._flagged.found_inf
        self._flag = self._flagged = None

    def close(self) -> None:
        self.clear_flag()
        self._hooks.close()

    def _add_flag(self, optimizer: Any, *_: Any) -> None:
        if self._flag is not None:
            other = getattr(optimizer, "found_inf", None)
            flag = torch.maximum(other, self._flag) if isinstance(other, Tensor) else self._flag
            optimizer.found_inf = flag


def _obeys(optimizer: Optimizer) -> bool:
    """Whether the flag can safely skip this optimizer's next update.

    SGD's first update fills its momentum, which the flag would leave uninitialised.
    """
    state = optimizer.state
    return all(
        group.get("fused")
        and not (group.get("momentum") and not any(each in state for each in group["params"]))
        for group in optimizer.param_groups
    )
