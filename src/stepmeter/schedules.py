"""Learning-rate schedules: pure, picklable functions of the number of completed steps.

A schedule gives the learning rate after `s` completed steps, so step 1 uses `schedule(0)`. In the
formulas, T is `total_steps` and C(a, b, p) = b + (a − b)(1 + cos πp)/2.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

from stepmeter.checks import check_count, check_number, is_amount, is_count
from stepmeter.records.improvement import Mode, Monitored, choose_mode

__all__ = [
    "Constant",
    "Cosine",
    "CosineWarmRestarts",
    "Cyclic",
    "Linear",
    "OneCycle",
    "ReduceOnPlateau",
    "Schedule",
    "Sequential",
    "Warmup",
    "WarmupCosine",
    "WarmupStableDecay",
]


class Schedule(ABC):
    """The base class of learning rate schedules. A subclass needs only `__call__`.

    Example:
        ```python
        class InverseSqrt(sm.schedules.Schedule):
            def __call__(self, completed_steps: int) -> float:
                return 1e-3 / (completed_steps + 1) ** 0.5

        scheduler = sm.LearningRateScheduler(InverseSqrt())
        ```
    """

    @abstractmethod
    def __call__(self, completed_steps: int) -> float:
        """Return the learning rate for the step that follows `completed_steps` steps."""

    def resolve(self, total_steps: int | None) -> "Schedule":
        """Return this schedule fitted to the length of a run.

        Args:
            total_steps: The run's length in steps, or `None` if it is unknown.

        Raises:
            ValueError: The schedule needs a length that is unknown, or does not fit in the run.
        """
        return self


@dataclass(frozen=True)
class Constant(Schedule):
    """Keep the learning rate constant.

    Args:
        lr: The learning rate of every step.

    Example:
        ```python
        schedule = sm.schedules.Constant(1e-3)
        assert schedule(0) == schedule(500) == 1e-3
        ```
    """

    lr: float

    def __post_init__(self) -> None:
        _check_numbers(self, "lr")

    def __call__(self, completed_steps: int) -> float:
        return self.lr


class _Finite(Schedule):
    """A schedule spread over `total_steps`, which defaults to the length of the run."""

    total_steps: int | None

    def __post_init__(self) -> None:
        if self.total_steps is not None:
            _check_counts(self, "total_steps")

    def resolve(self, total_steps: int | None) -> Self:
        if self.total_steps is not None:
            return self
        if total_steps is None:
            raise self._unknown_total()
        return replace(self, total_steps=total_steps)  # type: ignore[type-var]

    @cached_property
    def _total(self) -> int:
        if self.total_steps is None:
            raise self._unknown_total()
        return self.total_steps

    def _unknown_total(self) -> ValueError:
        return ValueError(
            f"{self!r} needs the length of the run, which is not known. "
            "Give it total_steps, or give the trainer max_steps."
        )


@dataclass(frozen=True)
class Linear(_Finite):
    """Change the learning rate linearly, and then keep it at `end_lr`.

    lr(s) = start + (end − start) × s/T.

    Args:
        start_lr: The learning rate of step 1.
        end_lr: The learning rate from `total_steps` on.
        total_steps: The length of the schedule, T. By default it lasts until the run or phase ends.

    Example:
        ```python
        schedule = sm.schedules.Linear(1e-3, total_steps=100)
        assert schedule(50) == 5e-4
        ```
    """

    start_lr: float
    end_lr: float = 0.0
    total_steps: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_numbers(self, "start_lr", "end_lr")

    def __call__(self, completed_steps: int) -> float:
        return _line(self.start_lr, self.end_lr, completed_steps / self._total)


@dataclass(frozen=True)
class Cosine(_Finite):
    """Decay the learning rate along a cosine, and then keep it at `min_lr`.

    lr(s) = C(max, min, s/T).

    Args:
        max_lr: The learning rate of step 1.
        min_lr: The learning rate from `total_steps` on.
        total_steps: The length of the schedule, T. By default it lasts until the run or phase ends.

    Example:
        ```python
        schedule = sm.schedules.Cosine(1e-3, min_lr=1e-5, total_steps=100)
        assert schedule(100) == 1e-5
        ```
    """

    max_lr: float
    min_lr: float = 0.0
    total_steps: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_range(self, "min_lr", "max_lr")

    def __call__(self, completed_steps: int) -> float:
        return _cosine(self.max_lr, self.min_lr, completed_steps / self._total)


@dataclass(frozen=True)
class Warmup(Schedule):
    """Warm the learning rate up linearly, and then keep it or follow another schedule.

    lr(s) = target × (s + 1)/steps while s < steps. After that it is then(s − steps), or target.

    Args:
        target_lr: The learning rate at the end of the warm-up.
        steps: The length of the linear warm-up.
        then: The schedule that follows, counting its steps from 0. By default the learning rate
            stays at `target_lr`.

    Example:
        ```python
        schedule = sm.schedules.Warmup(1e-3, steps=100, then=sm.schedules.Linear(1e-3))
        assert schedule(99) == 1e-3
        ```
    """

    target_lr: float
    steps: int
    then: Schedule | None = None

    def __post_init__(self) -> None:
        _check_numbers(self, "target_lr")
        _check_counts(self, "steps", least=0)
        if not isinstance(self.then, Schedule | None):
            raise _invalid(self, "then", "a schedule, such as Cosine(1e-3), or None")

    def __call__(self, completed_steps: int) -> float:
        if completed_steps < self.steps:
            return self.target_lr * ((completed_steps + 1) / self.steps)
        return self.target_lr if self.then is None else self.then(completed_steps - self.steps)

    def resolve(self, total_steps: int | None) -> "Warmup":
        _check_warmup_fits(self.steps, total_steps, followed=self.then is not None)
        if self.then is None:
            return self
        remaining_steps = None if total_steps is None else total_steps - self.steps
        return replace(self, then=self.then.resolve(remaining_steps))


class _WarmedUp(_Finite):
    """A warm-up to `max_lr` and a descent to `min_lr`, which together take `total_steps`."""

    max_lr: float
    warmup_steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_range(self, "min_lr", "max_lr")
        _check_counts(self, "warmup_steps", least=0)
        _check_warmup_fits(self.warmup_steps, self.total_steps, followed=True)

    def __call__(self, completed_steps: int) -> float:
        return self._composed(completed_steps)

    def resolve(self, total_steps: int | None) -> Self:
        _check_warmup_fits(self.warmup_steps, total_steps, followed=False)
        return super().resolve(total_steps)

    @cached_property
    def _composed(self) -> Warmup:
        descent = self._descent(self._total - self.warmup_steps)
        return Warmup(self.max_lr, self.warmup_steps, descent)

    @abstractmethod
    def _descent(self, steps: int) -> Schedule: ...


@dataclass(frozen=True)
class WarmupCosine(_WarmedUp):
    """Warm the learning rate up linearly, and then decay it along a cosine.

    lr(s) = max × (s + 1)/W while s < W, then C(max, min, (s − W)/(T − W)), then min.

    Args:
        max_lr: The learning rate at the end of the warm-up.
        warmup_steps: The length of the linear warm-up, W.
        min_lr: The learning rate at the end.
        total_steps: The length of the warm-up and the decay together, T. By default they last until
            the run or phase ends.

    Example:
        ```python
        schedule = sm.schedules.WarmupCosine(3e-4, warmup_steps=100, min_lr=3e-5)
        scheduler = sm.LearningRateScheduler(schedule)
        ```
    """

    max_lr: float
    warmup_steps: int
    min_lr: float = 0.0
    total_steps: int | None = None

    def _descent(self, steps: int) -> Schedule:
        return Cosine(self.max_lr, self.min_lr, steps)


@dataclass(frozen=True)
class WarmupStableDecay(_WarmedUp):
    """Warm the learning rate up, keep it constant, and decay it in the last steps (WSD).

    lr(s) = max × (s + 1)/W while s < W, then max, then C(max, min, (s − T + D)/D), then min.

    Args:
        max_lr: The learning rate between the warm-up and the decay.
        warmup_steps: The length of the linear warm-up, W.
        decay_steps: The length of the decay, D, which takes the last steps.
        min_lr: The learning rate at the end.
        total_steps: The length of the schedule, T. By default it lasts until the run or phase ends.
        decay: The shape of the decay: `"cosine"` as in the formula, or `"linear"`.

    Example:
        ```python
        schedule = sm.schedules.WarmupStableDecay(3e-4, 100, decay_steps=200, total_steps=1000)
        assert schedule(500) == 3e-4
        ```
    """

    max_lr: float
    warmup_steps: int
    decay_steps: int
    min_lr: float = 0.0
    total_steps: int | None = None
    decay: Literal["cosine", "linear"] = "cosine"

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_counts(self, "decay_steps")
        _check_choice(self, "decay", "cosine", "linear")
        if self.total_steps and self.warmup_steps + self.decay_steps > self.total_steps:
            raise ValueError(
                f"A warm-up of {self.warmup_steps} steps and a decay of {self.decay_steps} are "
                f"longer than the {self.total_steps} steps available. Shorten one, or train longer."
            )

    def _descent(self, steps: int) -> Schedule:
        shape = Cosine if self.decay == "cosine" else Linear
        decay = shape(self.max_lr, self.min_lr, self.decay_steps)
        if steps == self.decay_steps:
            return decay
        return Sequential(((Constant(self.max_lr), steps - self.decay_steps), (decay, None)))


@dataclass(frozen=True)
class OneCycle(_Finite):
    """The learning rate of PyTorch's `OneCycleLR`; momentum is left alone.

    With first = max/div_factor, last = first/final_div_factor and P = pct_start × T − 1:
    lr(s) = C(first, max, s/P) while s < P, then C(max, last, (s − P)/(T − 1 − P)), then last.

    Args:
        max_lr: The learning rate at the peak.
        total_steps: The length of the schedule, T. By default it lasts until the run or phase ends.
        pct_start: The fraction of the steps in which the learning rate rises.
        anneal_strategy: The shape of each phase: `"cos"` as in the formula, or `"linear"`.
        div_factor: `max_lr` divided by the first learning rate.
        final_div_factor: The first learning rate divided by the last.
        three_phase: Whether to fall back to the first learning rate over P more steps, before
            falling to the last.

    Example:
        ```python
        schedule = sm.schedules.OneCycle(1e-2, pct_start=0.1)
        scheduler = sm.LearningRateScheduler(schedule)
        ```
    """

    max_lr: float
    total_steps: int | None = None
    pct_start: float = 0.3
    anneal_strategy: Literal["cos", "linear"] = "cos"
    div_factor: float = 25.0
    final_div_factor: float = 1e4
    three_phase: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_numbers(self, "max_lr", "pct_start", "div_factor", "final_div_factor")
        _check_choice(self, "anneal_strategy", "cos", "linear")
        _check_choice(self, "three_phase", False, True)
        if self.pct_start > (0.5 if self.three_phase else 1):
            raise _invalid(self, "pct_start", "a fraction up to 1 (0.5 with three_phase)")
        for name in ("div_factor", "final_div_factor"):
            if getattr(self, name) == 0:
                raise _invalid(self, name, "above 0")

    def __call__(self, completed_steps: int) -> float:
        anneal = _cosine if self.anneal_strategy == "cos" else _line
        start_step, start_lr = 0.0, self.max_lr / self.div_factor
        for end_step, end_lr in self._turning_points:
            if completed_steps < end_step:
                progress = (completed_steps - start_step) / (end_step - start_step)
                return anneal(start_lr, end_lr, progress)
            start_step, start_lr = end_step, end_lr
        return start_lr

    @cached_property
    def _turning_points(self) -> list[tuple[float, float]]:
        first_lr = self.max_lr / self.div_factor
        peak_step = self.pct_start * self._total - 1
        peak = (peak_step, self.max_lr)
        end = (self._total - 1, first_lr / self.final_div_factor)
        return [peak, (2 * peak_step, first_lr), end] if self.three_phase else [peak, end]


@dataclass(frozen=True)
class Cyclic(Schedule):
    """The learning rate of PyTorch's `CyclicLR`: a triangle wave from base, peaking at s = H.

    lr(s) = base + (max − base) × (1 − |(s mod 2H)/H − 1|) × scale, where H is `half_period` and
    scale is 1 (triangular), halved in each cycle (triangular2) or gamma^s (exp_range).

    Args:
        base_lr: The learning rate at the start and end of each cycle.
        max_lr: The learning rate at a peak, before scaling.
        half_period: The steps from the start of a cycle to its peak.
        mode: How the peaks shrink: `"triangular"`, `"triangular2"` or `"exp_range"`.
        gamma: The factor for each step, above 0 and at most 1. Only for `"exp_range"`.

    Example:
        ```python
        schedule = sm.schedules.Cyclic(1e-4, 1e-3, half_period=50)
        assert schedule(0) == schedule(100) == 1e-4
        ```
    """

    base_lr: float
    max_lr: float
    half_period: int
    mode: Literal["triangular", "triangular2", "exp_range"] = "triangular"
    gamma: float = 1.0

    def __post_init__(self) -> None:
        _check_range(self, "base_lr", "max_lr")
        _check_counts(self, "half_period")
        _check_choice(self, "mode", "triangular", "triangular2", "exp_range")
        _check_numbers(self, "gamma")
        if not 0 < self.gamma <= 1:
            raise _invalid(self, "gamma", "above 0 and at most 1")
        if self.gamma != 1 and self.mode != "exp_range":
            raise _invalid(self, "mode", "'exp_range' for gamma to have an effect")

    def __call__(self, completed_steps: int) -> float:
        cycle, position = divmod(completed_steps, 2 * self.half_period)
        height = 1 - abs(position / self.half_period - 1)
        scale = 0.5**cycle if self.mode == "triangular2" else self.gamma**completed_steps
        return self.base_lr + (self.max_lr - self.base_lr) * height * scale


@dataclass(frozen=True)
class CosineWarmRestarts(Schedule):
    """The learning rate of PyTorch's `CosineAnnealingWarmRestarts`.

    lr(s) = C(max, min, t/P), t steps into cycle i (from 0), which lasts P = period × period_mult^i.

    Args:
        max_lr: The learning rate at the start of each cycle.
        period: The steps in the first cycle (PyTorch's `T_0`).
        period_mult: How many times longer each cycle is than the one before (PyTorch's `T_mult`).
        min_lr: The learning rate that each cycle falls towards.

    Example:
        ```python
        schedule = sm.schedules.CosineWarmRestarts(1e-3, period=100, period_mult=2)
        assert schedule(0) == schedule(100) == schedule(300)
        ```
    """

    max_lr: float
    period: int
    period_mult: int = 1
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        _check_range(self, "min_lr", "max_lr")
        _check_counts(self, "period", "period_mult")

    def __call__(self, completed_steps: int) -> float:
        position, period = completed_steps, self.period
        if self.period_mult == 1:
            position %= period
        while position >= period:
            position -= period
            period *= self.period_mult
        return _cosine(self.max_lr, self.min_lr, position / period)


@dataclass(frozen=True)
class Sequential(Schedule):
    """Follow several schedules, one after another. Each counts its own steps from 0.

    Args:
        parts: Pairs of a schedule and its length in steps. The last schedule continues to the end
            of the run, and a last length of `None` fits it to the remaining steps.

    Example:
        ```python
        hold, decay = sm.schedules.Constant(1e-3), sm.schedules.Cosine(1e-3)
        schedule = sm.schedules.Sequential([(hold, 100), (decay, None)])
        assert schedule.resolve(total_steps=1000)(1000) == 0
        ```
    """

    parts: tuple[tuple[Schedule, int | None], ...]

    def __post_init__(self) -> None:
        match self.parts:
            case [*earlier, [Schedule(), last_length]] if all(map(_is_sized_part, earlier)) and (
                last_length is None or is_count(last_length, least=1)
            ):
                object.__setattr__(self, "parts", tuple(map(tuple, self.parts)))
            case _:
                raise _invalid(
                    self,
                    "parts",
                    "a list of (schedule, steps) pairs, such as [(Constant(1e-3), 100), "
                    "(Cosine(1e-3), None)], with at least 1 step each and None only in the last",
                )
        for schedule, length in self.parts:
            if length is not None:
                schedule.resolve(length)  # Refuses a part that does not fit in its length.

    def __call__(self, completed_steps: int) -> float:
        for schedule, length in self.parts[:-1]:
            if length is None or completed_steps < length:
                return schedule(completed_steps)
            completed_steps -= length
        return self.parts[-1][0](completed_steps)

    def resolve(self, total_steps: int | None) -> "Sequential":
        remaining_steps = None
        if total_steps is not None:
            needed_steps = sum(length or 1 for _, length in self.parts)
            if needed_steps > total_steps:
                raise ValueError(
                    f"The parts of Sequential need {needed_steps} steps, more than the "
                    f"{total_steps} available. Shorten them, or train longer."
                )
            remaining_steps = total_steps - sum(length or 0 for _, length in self.parts)
        return Sequential(
            tuple((part.resolve(length or remaining_steps), length) for part, length in self.parts)
        )


@dataclass(frozen=True)
class ReduceOnPlateau:
    """Multiply the learning rate by `factor` when a metric stops improving.

    It scales the learning rate that the optimizer or another schedule sets, so you can use both.

    Args:
        monitor: A validation metric, `"loss"` for the mean training loss of each epoch, or a
            function that takes the `Run`.
        factor: What each reduction multiplies the learning rate by, above 0 and below 1.
        patience: How many checks without improvement are allowed. The next one reduces the learning
            rate.
        min_delta: The absolute amount by which a value must beat the best to be an improvement.
        mode: `"min"` or `"max"`. By default it is inferred from the name of the metric.
        cooldown: How many checks after a reduction are not counted.
        min_lr: The lowest that a reduction takes the first parameter group's learning rate.

    Example:
        ```python
        plateau = sm.schedules.ReduceOnPlateau("val_loss", factor=0.5, patience=2)
        scheduler = sm.LearningRateScheduler(plateau)
        ```
    """

    monitor: Monitored = "val_loss"
    factor: float = 0.1
    patience: int = 10
    min_delta: float = 0.0
    mode: Mode | None = None
    cooldown: int = 0
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        choose_mode(self.monitor, self.mode)
        if check_number("factor", self.factor) >= 1:
            raise ValueError(f"factor must be below 1; got {self.factor!r}")
        check_count("patience", self.patience, least=0)
        check_count("cooldown", self.cooldown, least=0)
        check_number("min_delta", self.min_delta, zero_allowed=True)
        check_number("min_lr", self.min_lr, zero_allowed=True)


def _line(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress if progress < 1 else end


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2 if progress < 1 else end


def _invalid(schedule: object, name: str, expected: str) -> ValueError:
    value = getattr(schedule, name)
    return ValueError(f"{type(schedule).__name__}: {name} must be {expected}, got {value!r}.")


def _is_sized_part(part: object) -> bool:
    match part:
        case [Schedule(), length]:
            return is_count(length, least=1)
    return False


def _check_counts(schedule: object, *names: str, least: int = 1) -> None:
    for name in names:
        value = getattr(schedule, name)
        if not is_count(value, least):
            raise _invalid(schedule, name, f"an integer of at least {least}")
        object.__setattr__(schedule, name, int(value))


def _check_numbers(schedule: object, *names: str) -> None:
    """Also stores them as floats: a NumPy float32 would round every result made from it."""
    for name in names:
        value = getattr(schedule, name)
        if isinstance(value, str):
            raise _invalid(schedule, name, "a number such as 0.001, not text")
        if not is_amount(value):
            raise _invalid(schedule, name, "a finite number of at least 0")
        object.__setattr__(schedule, name, float(value))


def _check_range(schedule: object, low: str, high: str) -> None:
    _check_numbers(schedule, high, low)
    if getattr(schedule, low) > getattr(schedule, high):
        raise _invalid(schedule, low, f"at most {high} ({getattr(schedule, high)})")


def _check_choice(schedule: object, name: str, *choices: object) -> None:
    if getattr(schedule, name) not in choices:
        raise _invalid(schedule, name, " or ".join(map(repr, choices)))


def _check_warmup_fits(warmup_steps: int, total_steps: int | None, *, followed: bool) -> None:
    if total_steps is None:
        return
    if warmup_steps > total_steps:
        problem = f"is longer than the {total_steps} steps available"
    elif warmup_steps == total_steps and followed:
        problem = f"takes all {total_steps} steps, leaving none for the schedule after it"
    else:
        return
    raise ValueError(f"A warm-up of {warmup_steps} steps {problem}. Shorten it, or train longer.")
