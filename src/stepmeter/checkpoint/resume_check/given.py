"""The optimizer and scheduler settings that the script gave, before a checkpoint replaces them."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from stepmeter.checkpoint.resume_check.parameters import inner_optimizers
from stepmeter.engine.plan import Override

LR = "lr"
_GROUP_SETTINGS = ("weight_decay", "momentum", "eps", "betas")
_SCHEDULER_SETTINGS = (
    "T_max",
    "T_0",
    "T_mult",
    "eta_min",
    "gamma",
    "step_size",
    "total_steps",
    "total_iters",
    "factor",
    "start_factor",
    "end_factor",
    "patience",
)
_MOST_GROUPS = 64


class GivenSettings:
    """Create it before a checkpoint is loaded. Keys are `name/index`, such as `lr/0`."""

    def __init__(self, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
        self._optimizers = list(optimizers)
        self._schedulers = [getattr(each, "scheduler", each) for each in schedulers]
        self.values = self.read()

    def read(self, current_lr: bool = False) -> dict[str, float]:
        """Return the current settings. `lr` is the initial learning rate, unless `current_lr`."""
        # An optimizer that cannot be read is not checked, and trains all the same.
        with contextlib.suppress(Exception):
            return self._read(current_lr)
        return {}

    def overrides(self, saved: Mapping[str, float]) -> dict[str, Override]:
        """Return the settings that the script has changed, but that loading has overwritten."""
        loaded = self.read()
        return {
            key: Override(_name(key), given, saved[key])
            for key, given in self.values.items()
            if saved.get(key, given) != given and loaded.get(key, given) != given
        }

    def loaded_base_lr(self) -> dict[str, float]:
        """Return the base learning rates that a `LambdaLR` loaded from the checkpoint.

        They stand in for the original settings when the checkpoint has no launch record.
        """
        rates = (s.base_lrs for s in self._schedulers if isinstance(s, LambdaLR))
        first = next(rates, ())
        return {f"{LR}/{place}": float(rate) for place, rate in enumerate(first)}

    def stale_lr(self, refresh: bool) -> tuple[float, float] | None:
        """Return `(loaded, scheduled)` for the first learning rate that is off its schedule.

        With `refresh`, each such learning rate is set to the scheduled value.
        """
        stale = None
        for scheduler in self._schedulers:
            if not isinstance(scheduler, LambdaLR):
                continue
            groups, last = scheduler.optimizer.param_groups, scheduler.get_last_lr()
            for place, (group, base, curve) in enumerate(
                zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=False)
            ):
                due = base * curve(scheduler.last_epoch)
                # A learning rate other than the scheduler's last one was set by hand.
                if type(due) is float and due != group[LR] == last[place]:
                    stale = stale or (float(group[LR]), due)
                    if refresh:
                        group[LR] = last[place] = due
        return stale

    def _read(self, current_lr: bool) -> dict[str, float]:
        found: dict[str, Any] = {}
        for place, group in enumerate(self._groups()[:_MOST_GROUPS]):
            found[f"{LR}/{place}"] = group.get(LR if current_lr else "initial_lr", group.get(LR))
            for name in _GROUP_SETTINGS:
                if isinstance(value := group.get(name), tuple | list):
                    found |= {f"{name[:-1]}{n}/{place}": each for n, each in enumerate(value, 1)}
                else:
                    found[f"{name}/{place}"] = value
        for place, scheduler in enumerate(self._schedulers):
            found |= {f"{n}/{place}": getattr(scheduler, n, None) for n in _SCHEDULER_SETTINGS}
        return {key: n for key, value in found.items() if (n := _number(value)) is not None}

    def _groups(self) -> list[dict[str, Any]]:
        return [g for each in inner_optimizers(self._optimizers) for g in each.param_groups]


def is_lr(key: str) -> bool:
    return _name(key) == LR


def given_changes(
    saved: Mapping[str, float], given: Mapping[str, float], overrides: Mapping[str, Override]
) -> Iterator[str]:
    """Yield one message for each changed setting, however many parameter groups have it."""
    changed = {
        _name(key): key for key in reversed([*given]) if saved.get(key, given[key]) != given[key]
    }
    for name, key in reversed(changed.items()):
        label = "the learning rate" if name == LR else name
        if key in overrides:
            yield (
                f"{label} is given as {given[key]:.10g}, but the checkpoint's {saved[key]:.10g} "
                "is used instead"
            )
        else:
            yield (
                f"{label} was {saved[key]:.10g} and is now {given[key]:.10g}, which is used from "
                "here on"
            )


def _name(key: str) -> str:
    return key.partition("/")[0]


def _number(value: object) -> float | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, int | float) and math.isfinite(value):
        return int(value) if isinstance(value, int) else float(value)
    return None
