"""Finds values far above those that came just before."""

import math
from collections import deque
from collections.abc import Iterable

WINDOW = 100
DEVIATIONS = 10
_LEAST_HISTORY = 20
# A flat history has no deviation, and a change in the last digits is no spike.
_LEAST_RELATIVE_DEVIATION = 1e-3


class SpikeDetector:
    """Compares each value with the mean and the deviation of a window of earlier ones."""

    def __init__(self, history: Iterable[float] = ()) -> None:
        self.history = deque(history, maxlen=WINDOW)
        self._recount()

    def check(self, value: float) -> float | None:
        """Take the next finite value. If it is a spike, return the mean before it."""
        history = self.history
        count = len(history)
        usual = None
        if count >= _LEAST_HISTORY and (excess := value - (mean := self._sum / count)) > 0:
            variance = self._squares / count - mean * mean
            if excess * excess > DEVIATIONS**2 * variance and excess > (
                DEVIATIONS * _LEAST_RELATIVE_DEVIATION * abs(mean)
            ):
                usual = mean
        oldest = history[0] if count == WINDOW else 0.0
        history.append(value)
        self._sum += value - oldest
        self._squares += value * value - oldest * oldest
        # Taking away a value that dwarfs the rest leaves only rounding error in the sums.
        if not oldest * oldest <= self._squares < math.inf:
            self._recount()
        return usual

    def _recount(self) -> None:
        self._sum = sum(self.history)
        self._squares = sum(value * value for value in self.history)
