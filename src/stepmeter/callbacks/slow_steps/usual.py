"""What a step usually takes, and whether one is slow for its size."""

from collections.abc import Mapping, Sequence
from statistics import median_low

from stepmeter.records.pace import Times
from stepmeter.records.stalls import SlowStep, lost_by_part, slow_limit_ms
from stepmeter.records.types import Step

_LARGE_QUANTILE = 0.9
_LEAST_BATCH_RATIO = 1.5
_BATCH_SLACK = 1.25


class Usual:
    """The median of recent steps. With several ranks, `own_sizes` has this rank's batch sizes."""

    def __init__(self, steps: Sequence[Step], own_sizes: Mapping[int, int]) -> None:
        middle = sorted(steps, key=busy_ms)[(len(steps) - 1) // 2]
        self.ms = busy_ms(middle)
        self._times = Times().add(middle)
        sizes = sorted(map(_size, steps))
        self._size = median_low(sizes) or 1
        self._largest_scale = max(sizes[int(_LARGE_QUANTILE * len(sizes))] / self._size, 1)
        self._own_sizes = own_sizes
        self._own_size = median_low(map(self._own, steps)) or 1

    @property
    def large_ms(self) -> float:
        """The expected time of a step with one of the larger recent batches."""
        return self.ms * self._largest_scale

    def judge(self, step: Step) -> SlowStep | None:
        """Return a `SlowStep` if `step` is slow, with the cause `batch` if its size explains it."""
        ms, scale = busy_ms(step), min(max(_size(step) / self._size, 1), self._largest_scale)
        if ms <= slow_limit_ms(scale * self.ms):
            return None
        lost = lost_by_part(Times().add(step), self._times, scale)
        part = max(lost, key=lost.__getitem__)
        slow = SlowStep(step.step, round(ms, 3), round(scale * self.ms, 3), part, lost)
        # The cost of attention grows with the square of the sequence length.
        ratio = self._own(step) / self._own_size
        if ratio >= _LEAST_BATCH_RATIO and ms <= _BATCH_SLACK * self.ms * ratio**2:
            slow.cause, slow.detail = "batch", f"{ratio:.1f} times the usual size"
        return slow

    def _own(self, step: Step) -> int:
        return self._own_sizes.get(step.step) or _size(step)


def busy_ms(step: Step) -> float:
    return step.step_ms - (step.generation_ms or 0.0)


def _size(step: Step) -> int:
    return step.padded_units or step.units or step.samples or 0
