"""Sets the optimizers' learning rates for a run's schedules."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from stepmeter.engine.adapter import Adapter
from stepmeter.engine.plan import Plan
from stepmeter.engine.requests import RateRequest


class _Scaled(NamedTuple):
    base: Any
    rate: Any
    version: int | None


class LearningRates:
    """Carries out a `RateRequest`. Call it only while that is `active`."""

    def __init__(self, plan: Plan, adapter: Adapter, request: RateRequest) -> None:
        self._plan = plan
        self._adapter = adapter
        self.request = request
        self._handed_over: bool | None = None
        """Whether the trainer's scheduler was replaced, once the trainer has been told."""
        self._scaled: dict[Optimizer, list[_Scaled]] = {}
        self._first_hidden: Optimizer | None = None

    def take_over(self) -> None:
        """Tell the trainer who sets its learning rates, if that has changed."""
        has_schedule = self.request.owner is not None
        if self._handed_over != has_schedule:
            self.refuse_rival(self._plan.scheduler)
            for optimizer in self._plan.optimizers:
                if any(group.get("lr") is None for group in optimizer.param_groups):
                    raise ValueError(
                        f"{type(getattr(optimizer, 'optimizer', optimizer)).__name__} has no "
                        "learning rate for a schedule to set. Give it one (for Adafactor, also "
                        "relative_step=False), or remove the schedule."
                    )
            self._handed_over = has_schedule
            self._adapter.hand_over_rates(replace_scheduler=has_schedule)

    def refuse_rival(self, scheduler: str | None) -> None:
        if self.request.owner is not None and scheduler is not None:
            raise ValueError(
                f"Both {self.request.owner} and the trainer's {scheduler} would set the learning "
                "rate. Remove one of them."
            )

    def prepare(self, completed_steps: int) -> None:
        """Set the learning rates for the next step."""
        if self._handed_over is not (self.request.owner is not None):
            self.take_over()
        if self.request.owner is None:
            for optimizer in self._plan.optimizers:
                self.scale(optimizer)
            return
        self._set_scheduled(self._plan.optimizers, completed_steps)

    def prepare_hidden(self, optimizer: Optimizer, completed_steps: int, is_second: bool) -> None:
        """Set the learning rate of an optimizer that steps in the backward pass.

        The trainer may not know of it. `is_second` says that the trainer's own optimizer has the
        first parameter group, which the schedule applies to.
        """
        if self.request.owner is None:
            self.scale(optimizer)
        elif optimizer not in self._plan.optimizers:
            if self._first_hidden is None:
                self._first_hidden = self._plan.optimizers[0] if is_second else optimizer
            for group in optimizer.param_groups:
                group.setdefault("initial_lr", float(group["lr"]))
            self._set_scheduled((self._first_hidden, optimizer), completed_steps)

    def _set_scheduled(self, optimizers: Iterable[Optimizer], completed_steps: int) -> None:
        first, rate, under_way = None, 0.0, False
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                # Kept where torch's schedulers keep it, so that it is saved with the optimizer.
                if (initial := group.get("initial_lr")) is None:
                    initial = float(group["lr"])
                    if under_way and first and rate:
                        # A group that is added later starts at the learning rate that it was given.
                        initial *= float(first) / rate
                    group["initial_lr"] = initial
                elif first is None:
                    under_way = True
                if first is None:
                    first = initial
                    rate = self._reduced(self._scheduled_rate(completed_steps, initial))
                if initial != first and not first:
                    raise ValueError(
                        "A schedule keeps each parameter group's ratio to the first one, whose "
                        "learning rate is 0. Give the first group a positive learning rate."
                    )
                _set_rate(group, rate if initial == first else rate * float(initial / first))

    def scale(self, optimizer: Optimizer) -> None:
        """Apply the factor to the learning rates that another scheduler set, until `restore`."""
        request = self.request
        if request.factor == request.scale == 1.0 or request.owner or not optimizer.param_groups:
            return
        self.restore(optimizer)
        factor = request.factor * request.scale
        if request.min_lr and (first := float(optimizer.param_groups[0]["lr"])):
            factor = self._reduced(first) / first
        scaled = self._scaled[optimizer] = []
        for group in optimizer.param_groups:
            base = group["lr"].clone() if isinstance(group["lr"], Tensor) else group["lr"]
            _set_rate(group, base * factor)
            scaled.append(_Scaled(base, group["lr"], _version(group["lr"])))

    def restore(self, optimizer: Optimizer | None = None) -> None:
        """Undo `scale`, or a scheduler that reads the last learning rate compounds the factor."""
        for each in list(self._scaled):
            if optimizer is None or optimizer.param_groups is each.param_groups:
                for group, scaled in zip(each.param_groups, self._scaled.pop(each), strict=False):
                    # If the user has changed the learning rate since `scale`, that is the new base.
                    if group["lr"] is scaled.rate and _version(scaled.rate) == scaled.version:
                        _set_rate(group, scaled.base)

    def _scheduled_rate(self, completed_steps: int, initial: float) -> float:
        if self.request.override is not None:
            schedule, start = self.request.override
            return schedule(completed_steps - start)
        base = self.request.schedule
        return float(initial) if base is None else base(completed_steps)

    def _reduced(self, rate: float) -> float:
        factor, min_lr = self.request.factor, self.request.min_lr
        reduced = rate if factor == 1.0 else max(rate * factor, min(rate, min_lr))
        return reduced * self.request.scale


def _version(rate: Any) -> int | None:
    """A tensor's version counter, which shows an in-place write without a GPU sync."""
    return rate._version if isinstance(rate, Tensor) else None


def _set_rate(group: dict[str, Any], rate: Any) -> None:
    # A compiled or CUDA-graph optimizer reads its learning rate from one fixed tensor.
    if type(group["lr"]) is not float and isinstance(group["lr"], Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate
