"""Percentiles of step times in constant memory."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ddsketch import LogarithmicMapping

_MAPPING = LogarithmicMapping(relative_accuracy=0.002)
_SMALLEST = 1e-6


class Distribution:
    """Counts by DDSketch bucket. The sketch's own store has no form that JSON can hold."""

    def __init__(self) -> None:
        self._buckets: Counter[int] = Counter()
        self.min = math.inf
        self.max = 0.0

    def add(self, value: float) -> None:
        self._buckets[_MAPPING.key(value if value > _SMALLEST else _SMALLEST)] += 1
        if value < self.min:
            self.min = value
        if value > self.max:
            self.max = value

    def add_sorted(self, values: Sequence[float]) -> None:
        """The same as `add` for each, at a cost that grows only with the buckets."""
        start = 0
        while start < len(values):
            key = _key(values[start])
            end = bisect_right(values, key, start, key=_key)
            self._buckets[key] += end - start
            self.min, self.max = min(self.min, values[start]), max(self.max, values[end - 1])
            start = end

    def quantile(self, fraction: float) -> float | None:
        """Interpolated between the two nearest values, as NumPy does."""
        if not self._buckets:
            return None
        place = fraction * (self._buckets.total() - 1)
        below, above = self._nth(math.floor(place)), self._nth(math.ceil(place))
        return below + (above - below) * (place % 1)

    def state_dict(self) -> dict[str, Any]:
        # One string, because Hugging Face writes each item of a list on a line of its own.
        buckets = " ".join(f"{key}:{count}" for key, count in self._buckets.items())
        return {"buckets": buckets, "min": self.min, "max": self.max} if buckets else {}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Distribution":
        distribution = cls()
        if state:
            pairs = (pair.split(":") for pair in state["buckets"].split())
            distribution._buckets.update({int(key): int(count) for key, count in pairs})
            distribution.min, distribution.max = state["min"], state["max"]
        return distribution

    def _nth(self, index: int) -> float:
        for key in sorted(self._buckets):
            index -= self._buckets[key]
            if index < 0:
                break
        return min(max(float(_MAPPING.value(key)), self.min), self.max)


def _key(value: float) -> int:
    """The bucket of a value. `add` inlines this, to save a call in each step."""
    return _MAPPING.key(max(value, _SMALLEST))
