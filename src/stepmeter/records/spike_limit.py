"""The limit above which a loss or a gradient norm is a spike, from the values before it."""

import math
from collections import deque
from collections.abc import Iterable
from itertools import islice
from operator import sub
from statistics import median_high
from typing import NamedTuple

WINDOW = 100
HOLD_STEPS = 1000
"""For how long a limit stays where it was before a sudden drop."""
_LEAST_VALUES = 8
_LARGEST_FLOAT32 = 3.4e38


class Margin(NamedTuple):
    """How far above the high values a spike is: so many usual changes, and at least this factor."""

    changes: float
    factor: float


class History:
    """The latest values of one quantity. They are finite and not zero, which has no logarithm."""

    def __init__(
        self, margin: Margin, values: Iterable[float] = (), held: tuple[float, int] = (0.0, 0)
    ) -> None:
        self._margin = margin
        self.values = deque(filter(None, values), 2 * WINDOW)
        self.held = held
        """A limit, and the step until which none is lower."""

    def clear(self) -> None:
        self.values.clear()
        self.held = (0.0, 0)

    def window(self) -> list[float]:
        """The newer half, newest first, so that a run's first losses soon cease to count."""
        return [*islice(reversed(self.values), max(len(self.values) // 2, _LEAST_VALUES))]

    def limit(self, step: int, in_burst: bool) -> float:
        """A margin above the high values, which unlike a median allow for skew and for two modes.

        The margin follows the change from one step to the next, which a trend hardly widens.
        In a burst it is halved, since the next batch is then likely to be bad too.
        """
        window = self.window()
        if (count := len(window)) < _LEAST_VALUES:
            return math.inf
        ordered = sorted(window)
        # Up to two strays may lie above the high value.
        levels = (
            ordered[-1 - count // 40],
            ordered[count // 2],
            median_high(window[: count // 2]),
            median_high(window[:5]),
        )
        changes, factor = self._margin
        if is_positive := ordered[0] > 0:
            window = [*map(math.log2, window)]
            high, middle, newer, latest = map(math.log2, levels)
            least = math.log2(factor)
        else:
            # Without logarithms the tails are longer. A loss about zero gives no scale of its own.
            high, middle, newer, latest = levels
            changes, least = 2 * changes, (factor - 1) * max(abs(high), 1)
        change = sorted(map(abs, map(sub, window, window[1:])))[count // 2]
        # The last term lets a steady rise go on.
        margin = max(changes * change, least, 2 * (newer - middle))
        uncertainty = max(2 * _LEAST_VALUES / count, 1)
        limit = high + margin * uncertainty / (2 if in_burst else 1)
        if is_positive:
            limit = 2 ** min(limit, 128)
        if not limit < _LARGEST_FLOAT32:
            return math.inf
        if step < self.held[1]:
            limit = max(limit, self.held[0])
        elif count >= WINDOW / 2 and middle - latest > max(margin, 1.5 * (high - middle)):
            self.held = (limit, step + HOLD_STEPS)
        return limit
