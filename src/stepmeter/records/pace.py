"""Separates steady steps from warm-up and outliers, in constant memory."""

import operator
from statistics import median_low

from msgspec import Struct, field
from msgspec.structs import astuple

from stepmeter.records.types import Part, Step

OPENING_STEPS = 10
MOST_SLOW_STEPS = 3


class Times(Struct, array_like=True):
    """The milliseconds of some steps, added up."""

    steps: int = 0
    step: float = 0.0
    data: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    optimizer: float = 0.0
    rated: float = 0.0
    """The time of the steps that have an MFU."""
    ideal: float = 0.0
    """How long the steps that have an MFU would take at the device's peak FLOP/s."""
    generation: float = 0.0

    @property
    def compute(self) -> float:
        return self.forward + self.backward + self.optimizer

    @property
    def other(self) -> float:
        return self.step - self.data - self.generation - self.compute

    def add(self, step: Step) -> "Times":
        self.steps += 1
        self.step += step.step_ms
        self.data += step.data_ms or 0.0
        self.forward += step.forward_ms or 0.0
        self.backward += step.backward_ms or 0.0
        self.optimizer += step.optimizer_ms or 0.0
        if step.generation_ms is not None:
            self.generation += step.generation_ms
        if step.mfu is not None:
            self.rated += step.step_ms
            self.ideal += step.step_ms * step.mfu
        return self

    def __add__(self, other: "Times") -> "Times":
        return Times(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, other: "Times") -> "Times":
        return Times(*map(operator.sub, astuple(self), astuple(other)))


class Pace(Struct):
    """The steps' times, split into warm-up, steady steps and the few slowest."""

    total: Times = field(default_factory=Times)
    opening: list[Times] = []
    """This attempt's first steps, any of which may turn out to be warm-up."""
    slowest: list[Times] = []
    """The slowest steps that are not in `opening`, the slowest first."""
    earlier_warmup: Times = field(default_factory=Times)
    micro_batches: int = 1
    """The number of micro-batches in a full step."""
    excluded: Times = field(default_factory=Times)
    """The steps that a measurement slowed. No other field includes them."""

    def add(self, step: Step) -> None:
        if step.excluded:
            self.excluded.add(step)
            return
        self.total.add(step)
        if len(self.opening) < OPENING_STEPS:
            self.opening.append(Times().add(step))
            self.micro_batches = max(self.micro_batches, len(micro_batch_times(step)))
        elif len(self.slowest) < MOST_SLOW_STEPS or step.step_ms > self.slowest[-1].step:
            self.slowest = _slowest([*self.slowest, Times().add(step)])

    def begin_attempt(self) -> None:
        """Start counting warm-up steps again, since a new process warms up again."""
        self.earlier_warmup, self.slowest, self.opening = self.warmup, self._slow_steps(), []

    @property
    def warmup(self) -> Times:
        return sum(self.opening[: self.warmup_steps()], self.earlier_warmup)

    @property
    def steady(self) -> Times:
        return self.total - self.warmup

    @property
    def usual(self) -> Times:
        """The steady steps without the few slowest, which a busy machine may have caused."""
        return self.steady - sum(self.left_out, Times())

    @property
    def mfu(self) -> float | None:
        """The MFU of the steady steps, or of all steps if no steady step has one."""
        # Taking the warm-up away can leave a rounding error where there should be nothing.
        rated = steady if (steady := self.steady).rated > 1e-6 else self.total
        return rated.ideal / rated.rated if rated.rated else None

    @property
    def left_out(self) -> list[Times]:
        return self._slow_steps()[: (self.steady.steps + 2) // 5]

    def warmup_steps(self) -> int:
        """Count the warm-up steps: the first, and all up to the last very slow early step."""
        # A loader's stalls are no warm-up, except in the first step. Nor is generation, which an
        # RL trainer may do in only some steps.
        busy_ms = [times.step - times.data - times.generation for times in self.opening]
        if len(busy_ms) < 2:
            return len(busy_ms)
        usual_ms = median_low(busy_ms[1:])
        early = enumerate(busy_ms[: OPENING_STEPS // 2], 1)
        slow = max((count for count, ms in early if ms > 3 * usual_ms + 50), default=1)
        # `Mfu` counts the FLOPs of an attempt's first steps, which slows them, so they get no MFU.
        watched = next((place for place, times in enumerate(self.opening) if times.rated), 0)
        return max(slow, watched)

    def _slow_steps(self) -> list[Times]:
        return _slowest(self.slowest + self.opening[self.warmup_steps() :])


def micro_batch_times(step: Step) -> list[dict[Part, float]]:
    """The forward and backward milliseconds of each of a step's micro-batches."""
    batches: list[dict[Part, float]] = []
    between_batches = True
    for part, milliseconds in step.spans:
        if between_batches and part is Part.FORWARD:
            batches.append({})
        if batches and part in (Part.FORWARD, Part.BACKWARD):
            batches[-1][part] = batches[-1].get(part, 0.0) + milliseconds
        # A module with several optimizers goes back and forth within one batch.
        if part is not Part.GENERATION:
            between_batches = part in (Part.DATA, Part.OTHER, Part.PAUSE)
    return batches


def _slowest(steps: list[Times]) -> list[Times]:
    return sorted(steps, key=lambda times: -times.step)[:MOST_SLOW_STEPS]
