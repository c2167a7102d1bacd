"""The one rule for a spike, which the report and `SpikeGuard` share."""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from stepmeter.records.types import LAG, Step

WINDOW = 100
DEVIATIONS = 10
MAX_IN_A_ROW = 50
_LEAST_HISTORY = 8
# A flat history has no deviation, and a change in the last digits is no spike.
_LEAST_DEVIATION = 1e-2


class Limits(NamedTuple):
    """A finite value above its limit is a spike."""

    loss: float = math.inf
    grad_norm: float = math.inf


class Spike(NamedTuple):
    step: int
    name: str
    value: float
    usual: float


class SpikeRule:
    """A step's limits come from the steps more than `LAG` before it.

    They are then known before its update without a wait for the device, and do not depend on when
    the steps reach the host.
    """

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        state = state or {}
        self.max_in_a_row = MAX_IN_A_ROW
        self._windows = [deque(state.get(name, ()), WINDOW) for name in Limits._fields]
        self._limits = {step: Limits(*limits) for step, limits in state.get("limits", ())}
        self._in_a_row = state.get("in_a_row", 0)

    def limits(self, step: int) -> Limits:
        return self._limits.get(step, Limits())

    def add(self, step: Step) -> list[Spike]:
        """Take the next step, and set its `spike` and `new_level`."""
        values, limits = (step.loss, step.grad_norm), self._limits.pop(step.step, Limits())
        spikes = [
            Spike(step.step, name, value, statistics.median(window) if window else limit)
            for name, value, limit, window in zip(
                Limits._fields, values, limits, self._windows, strict=True
            )
            if value is not None and limit < value < math.inf
        ]
        step.spike = bool(spikes)
        self._in_a_row = self._in_a_row + 1 if spikes else 0
        step.new_level = self._in_a_row == self.max_in_a_row
        for value, window in zip(values, self._windows, strict=True):
            if step.new_level:
                window.clear()
            elif not spikes and value is not None and 0 < value < math.inf:
                window.append(value)
        self._limits[step.step + LAG + 1] = Limits(*map(_limit, self._windows))
        return spikes

    def state_dict(self) -> dict[str, Any]:
        limits = [[step, list(limits)] for step, limits in self._limits.items()]
        windows = dict(zip(Limits._fields, map(list, self._windows), strict=True))
        return {**windows, "limits": limits, "in_a_row": self._in_a_row}


def _limit(window: deque[float]) -> float:
    if len(window) < _LEAST_HISTORY:
        return math.inf
    logs = [math.log(value) for value in window if value > 0] or [math.inf]
    middle = statistics.median(logs)
    deviation = statistics.median(abs(value - middle) for value in logs)
    return math.exp(min(middle + DEVIATIONS * max(deviation, _LEAST_DEVIATION), 700))
