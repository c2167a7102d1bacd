"""Computes the interval for `every_seconds="auto"`. It reads no clock: all times are passed in."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from stepmeter.records.totals import Mean, SaveInterval

BUDGET_SHARE = SaveInterval.BUDGET_SHARE
LEAST_SECONDS = SaveInterval.LEAST_SECONDS
MOST_SECONDS = 3600.0
MOST_FIRST_SECONDS = 600.0
# A save can cost training next to nothing, and would then keep the disk writing all the time.
MOST_WRITING_SHARE = 0.1
RECENT_SAVES = 7
# About the speed at which a first save pins its buffers, or a fast disk writes.
_GUESSED_BYTES_PER_SECOND = 2e9


class SaveCost(NamedTuple):
    """The cost of one save, in seconds. Checkpoints store the fields by position."""

    blocked: float
    slowdown: float
    """The extra time that steps took during the write and upload. Noise can make it negative."""
    write: float


class AutoInterval:
    """Measures each save against the steps that follow it, and averages the recent saves."""

    def __init__(self, state_bytes: int, earlier: Iterable[Sequence[float]] = ()) -> None:
        """`earlier` holds the previous launch's `costs`."""
        guess = state_bytes / _GUESSED_BYTES_PER_SECOND / BUDGET_SHARE
        self._first_seconds = min(max(guess, LEAST_SECONDS), MOST_FIRST_SECONDS)
        self._costs = [SaveCost(*each) for each in earlier]
        self._has_buffers = False
        self._earlier_step_seconds: float | None = None
        self._blocked = 0.0
        self._write: float | None = None
        self._beside, self._alone = Mean(), Mean()

    def begin_save(self) -> None:
        """Start measuring a new save. Later calls to the `add_` methods count toward it."""
        self._costs, self._earlier_step_seconds = self.costs, self._step_seconds
        self._blocked, self._write = 0.0, None
        self._beside, self._alone = Mean(), Mean()

    def add_blocked(self, seconds: float) -> None:
        self._blocked += seconds

    def add_write(self, seconds: float, asynchronous: bool) -> None:
        """Record the write time, which makes the save count toward the average.

        The first asynchronous save is left out, because it also had to allocate the host buffers.
        """
        if self._has_buffers or not asynchronous:
            self._write = seconds
        self._has_buffers |= asynchronous

    def add_step(self, seconds: float, is_beside_save: bool) -> None:
        mean = self._beside if is_beside_save else self._alone
        mean.total += seconds
        mean.count += 1

    @property
    def costs(self) -> list[SaveCost]:
        """The costs of the recent saves. The newest may still be incomplete."""
        if self._write is None:
            return self._costs
        usual = self._step_seconds
        slowdown = 0.0 if usual is None else self._beside.total - self._beside.count * usual
        return [*self._costs, SaveCost(self._blocked, slowdown, self._write)][-RECENT_SAVES:]

    @property
    def cost(self) -> SaveCost | None:
        """The cost of a typical save, or `None` if none has been measured."""
        if not (costs := self.costs):
            return None
        # Only the average is cut off at zero, or noise would add up to a cost.
        return SaveCost(*(max(_trimmed_mean(part), 0.0) for part in zip(*costs, strict=True)))

    @property
    def seconds(self) -> float:
        if (cost := self.cost) is None:
            return self._first_seconds
        affordable = (cost.blocked + cost.slowdown) / BUDGET_SHARE
        return min(max(affordable, cost.write / MOST_WRITING_SHARE, LEAST_SECONDS), MOST_SECONDS)

    @property
    def _step_seconds(self) -> float | None:
        """The mean step time without a save running.

        With skewed step times, a median would make ordinary long steps look like a slowdown.
        """
        return self._alone.value if self._alone.count else self._earlier_step_seconds


def _trimmed_mean(values: Sequence[float]) -> float:
    """Return the mean without the largest and the smallest value.

    Of two values it returns the smaller, which errs toward saving sooner.
    """
    ordered = sorted(values)
    return fmean(ordered[1:-1] or ordered[:1])
