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
"""For how many steps a limit stays where it was before a sudden drop."""
LONGEST_CYCLE = 50
"""Hugging Face's `group_by_length` sorts up to this many batches at a time."""
_LEAST_VALUES = 8
_LARGEST_FLOAT32 = 3.4e38


class Margin(NamedTuple):
    """How far a spike is above the recent high values.

    That is `changes` times the usual step-to-step change, and at least a ratio of `factor`.
    """

    changes: float
    factor: float
    least_share: float
    """Recent spikes shrink the margin, but never below this fraction of its full size."""

    def above(self, value: float) -> float:
        """The smallest spike limit for a baseline of which only this one value is known."""
        limit = value + (self.factor - 1) * (value if value > 0 else max(-value, 1))
        return limit if limit < _LARGEST_FLOAT32 else math.inf


class History:
    """The latest values of one quantity. They are finite and not zero, which has no logarithm."""

    def __init__(
        self, margin: Margin, values: Iterable[float] = (), held: tuple[float, int] = (0.0, 0)
    ) -> None:
        self._margin = margin
        self.values = deque(filter(None, values), 2 * WINDOW)
        self.held = held
        """A limit, and the step until which it is the minimum."""

    def clear(self) -> None:
        self.values.clear()
        self.held = (0.0, 0)

    def window(self) -> list[float]:
        """The newer half of the values, newest first, so that early losses soon drop out."""
        return [*islice(reversed(self.values), max(len(self.values) // 2, _LEAST_VALUES))]

    def had_before_window(self, value: float) -> bool:
        """Whether the window is shorter than a cycle and the last cycle had a value this high."""
        values = self.values
        latest = islice(reversed(values), LONGEST_CYCLE)
        return len(values) // 2 < LONGEST_CYCLE and any(value <= each for each in latest)

    def limit(self, step: int, recent_spikes: int) -> float:
        """The spike limit for `step`: a margin above the recent high values.

        Unlike a median, the high values allow for skewed and bimodal data. The margin follows the
        change from one step to the next, which a trend hardly widens. It shrinks with each recent
        spike, since the next batch is then likely to be bad too.
        """
        window = self.window()
        if (count := len(window)) < _LEAST_VALUES:
            return math.inf
        ordered = sorted(window)
        # Up to two outliers may lie above the high value.
        levels = (
            ordered[-1 - count // 40],
            ordered[count // 2],
            median_high(window[: count // 2]),
            median_high(window[:5]),
        )
        changes, factor, least_share = self._margin
        if is_positive := ordered[0] > 0:
            window = [*map(math.log2, window)]
            high, middle, newer, latest = map(math.log2, levels)
            least = math.log2(factor)
        else:
            # Without logarithms the tails are longer. A loss near zero gives no scale of its own.
            high, middle, newer, latest = levels
            changes, least = 2 * changes, (factor - 1) * max(abs(high), 1)
        change = sorted(map(abs, map(sub, window, window[1:])))[count // 2]
        # The last term lets a steady rise go on.
        margin = max(changes * change, least, 2 * (newer - middle))
        uncertainty = max(2 * _LEAST_VALUES / count, 1)
        limit = high + margin * uncertainty * max(1 / (1 + recent_spikes), least_share)
        if is_positive:
            limit = 2 ** min(limit, 128)
        if not limit < _LARGEST_FLOAT32:
            return math.inf
        if step < self.held[1]:
            limit = max(limit, self.held[0])
        elif count >= WINDOW / 2 and middle - latest > max(margin, 1.5 * (high - middle)):
            self.held = (limit, step + HOLD_STEPS)
        return limit
