"""The one rule for a spike, which the report and `SpikeGuard` share."""

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from stepmeter.records.epoch_starts import EpochStarts
from stepmeter.records.spike_limit import WINDOW, History, Margin
from stepmeter.records.types import LAG, Step

MAX_IN_A_ROW = 50
MOST_STEPS_APART = 10
"""Of two spikes in one burst."""
RECURRING_STEPS = 1000
_MARGINS = {
    "loss": Margin(changes=3, factor=1.1, least_share=0.5),
    "grad_norm": Margin(changes=5, factor=3, least_share=0.1),
}


class Limits(NamedTuple):
    """A finite value above its limit is a spike."""

    loss: float = math.inf
    grad_norm: float = math.inf

    def are_exceeded(self, loss: float | None, grad_norm: float | None) -> bool:
        return (loss is not None and self.loss < loss < math.inf) or (
            grad_norm is not None and self.grad_norm < grad_norm < math.inf
        )


class Spike(NamedTuple):
    step: int
    name: str
    value: float
    usual: float


class SpikeRule:
    """A step's limits come from the steps more than `LAG` before it.

    They are then known before its update without a wait for the device, and do not depend on when
    the steps reach the host. For the same reason, `max_in_a_row` must be over `LAG`.
    """

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        state = state or {}
        self.max_in_a_row = MAX_IN_A_ROW
        held = state.get("held", {})
        self._histories = {
            name: History(margin, state.get(name, ()), tuple(held.get(name, (0.0, 0))))
            for name, margin in _MARGINS.items()
        }
        self._losses, self._norms = (each.values for each in self._histories.values())
        self._burst_steps_left: int = state.get("burst_steps_left", 0)
        self._spike_steps: deque[int] = deque(state.get("spike_steps", ()))
        self._limits = _load_limits(state["limits"]) if "limits" in state else self._compute(0)
        self._coming: deque[tuple[int, Limits]] = deque(
            (step, _load_limits(limits)) for step, limits in state.get("coming", ())
        )
        """Later limits, each with its first step."""
        self._usual: dict[str, float] = dict(state.get("usual", {}))
        self._until_update: int = state.get("until_update", 0)
        self._in_a_row: int = state.get("in_a_row", 0)
        self._epoch_starts = EpochStarts(state.get("epoch_starts", ()))
        self._plain_epoch: int | None = None
        """The current epoch, once its first steps are over."""

    @property
    def recurring_spikes(self) -> int:
        """So many spikes within `RECURRING_STEPS` are no longer outliers."""
        return 2 * max(self.max_in_a_row, MAX_IN_A_ROW)

    @property
    def spikes_recur(self) -> bool:
        """Whether the latest spike was one of so many that their values now count as usual."""
        return len(self._spike_steps) >= self.recurring_spikes

    def limits(self, step: int, epoch: int) -> Limits:
        """`step` is one of the `LAG + 1` after the one that was added last."""
        limits = self._limits
        for first_step, coming in self._coming:
            if first_step <= step:
                limits = coming
        if epoch == self._plain_epoch or not (
            highs := self._epoch_starts.highs_before(step, epoch)
        ):
            return limits
        rows = zip(limits, highs, _MARGINS.values(), strict=True)
        return Limits(*(at if high is None else max(at, by.above(high)) for at, high, by in rows))

    def add(self, step: Step) -> list[Spike]:
        """Take the next step, and set its `spike` and `new_level`."""
        while self._coming and self._coming[0][0] <= step.step:
            self._limits = self._coming.popleft()[1]
        is_plain = step.epoch == self._plain_epoch
        limits = self._limits if is_plain else self.limits(step.step, step.epoch)
        loss, norm, spikes = step.loss, step.grad_norm, []
        if loss is not None and limits.loss < loss < math.inf:
            spikes.append(self._spike(step, "loss", loss))
        if norm is not None and limits.grad_norm < norm < math.inf:
            spikes.append(self._spike(step, "grad_norm", norm))
        if not is_plain:
            self._follow_epoch_start(step)
        if (spikes or self._in_a_row or self._burst_steps_left) and self._leaves_out(step, spikes):
            return spikes
        if loss and math.isfinite(loss):
            self._losses.append(loss)
        if norm and math.isfinite(norm):
            self._norms.append(norm)
        self._until_update -= 1
        if self._until_update <= 0 and not self._burst_steps_left:
            self._until_update = max(len(self._losses), len(self._norms)) // 8
            self._schedule(step, self._compute(step.step))
        return spikes

    def state_dict(self) -> dict[str, Any]:
        return {
            **{name: [*history.values] for name, history in self._histories.items()},
            "held": {name: [*history.held] for name, history in self._histories.items()},
            "limits": _dump_limits(self._limits),
            "coming": [[step, _dump_limits(limits)] for step, limits in self._coming],
            "usual": dict(self._usual),
            "until_update": self._until_update,
            "in_a_row": self._in_a_row,
            "burst_steps_left": self._burst_steps_left,
            "spike_steps": [*self._spike_steps],
            "epoch_starts": self._epoch_starts.state_dict(),
        }

    def _spike(self, step: Step, name: str, value: float) -> Spike:
        step.spike = True
        # Limits outlast a cleared history by `LAG` steps.
        if window := self._histories[name].window():
            self._usual[name] = statistics.median_low(window[: max(len(window) // 4, 5)])
        return Spike(step.step, name, value, self._usual.get(name, getattr(self._limits, name)))

    def _follow_epoch_start(self, step: Step) -> None:
        """Accept the level of an epoch that begins above the end of a long one."""
        starts = self._epoch_starts
        age = starts.add(step)
        self._plain_epoch = step.epoch if age >= LAG else None
        is_high = self._limits.are_exceeded(step.loss, step.grad_norm)
        if is_high and age == 0 and starts.highs_before(step.step, step.epoch):
            self._start_over()

    def _leaves_out(self, step: Step, spikes: list[Spike]) -> bool:
        """Follow a burst, and say whether this step stays out of the histories.

        Those between its spikes do too. They may be bad ones that were just under the limit.
        """
        if step.spike:
            # Early on, a spike may as well be the start of a change that the histories must follow.
            if max(len(self._losses), len(self._norms)) >= WINDOW:
                self._burst_steps_left = MOST_STEPS_APART
            self._spike_steps.append(step.step)
            while self._spike_steps[0] <= step.step - RECURRING_STEPS:
                self._spike_steps.popleft()
        is_finite = all(math.isfinite(value or 0.0) for value in (step.loss, step.grad_norm))
        if step.spike or (self._in_a_row and not is_finite):
            self._in_a_row += 1
        else:
            self._in_a_row = 0
            self._burst_steps_left = max(self._burst_steps_left - 1, 0)
        to_go = self.max_in_a_row - self._in_a_row
        if to_go <= 0:
            step.new_level = True
            self._start_over()
        # The step after the last spike that is allowed gets its limits `LAG` steps before that one.
        self._schedule(step, self._compute(step.step) if to_go > LAG else Limits())
        is_outlier = not all(self._histories[s.name].had_before_window(s.value) for s in spikes)
        return (is_outlier or self._burst_steps_left > 0) and not self.spikes_recur

    def _start_over(self) -> None:
        for history in self._histories.values():
            history.clear()
        self._spike_steps.clear()
        self._until_update = self._in_a_row = self._burst_steps_left = 0

    def _schedule(self, step: Step, limits: Limits) -> None:
        self._coming.append((step.step + LAG + 1, limits))

    def _compute(self, step: int) -> Limits:
        recent = 0
        if self._burst_steps_left:
            latest = islice(reversed(self._spike_steps), MOST_STEPS_APART)
            recent = max(sum(step - each < MOST_STEPS_APART for each in latest), 1)
        return Limits(*[history.limit(step, recent) for history in self._histories.values()])


def _dump_limits(limits: Limits) -> list[float | None]:
    return [limit if limit < math.inf else None for limit in limits]


def _load_limits(stored: Sequence[float | None]) -> Limits:
    return Limits(*(math.inf if limit is None else limit for limit in stored))
