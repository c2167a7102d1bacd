"""Saves at time intervals. Rank 0 requests a save, which happens only if no rank is writing."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from stepmeter.checkpoint.auto_interval import BUDGET_SHARE, MOST_SECONDS, AutoInterval
from stepmeter.checkpoint.manager import CheckpointManager
from stepmeter.checkpoint.policy import SavePolicy
from stepmeter.checkpoint.room import state_bytes
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.totals import SaveInterval
from stepmeter.records.types import Boundary, Step
from stepmeter.text import duration

# The first steps include compilation and the optimizer's first allocations.
_WARM_UP_STEPS = 2
_NOTABLE_FACTOR = 2


@dataclass(frozen=True)
class _TimedSave:
    restarts: int
    """The timer's restart count at the request. If it has grown since, another save came first."""


class SaveTimer(Callback):
    """Decides when a save by time is due. Create it on all ranks."""

    def __init__(
        self,
        run: Run,
        policy: SavePolicy,
        manager: CheckpointManager,
        earlier_costs: Iterable[Sequence[float]],
    ) -> None:
        self.run = run
        self.is_uploading: Callable[[], bool] = lambda: False
        self._is_due = False
        self._manager = manager
        self._restarts = 0
        self._has_requested = False
        self._started_at = time.perf_counter()
        self._seconds = policy.every_seconds if run.rank == 0 else None
        self._meter: _CostMeter | None = None
        run.record_summary(save_interval=None)
        if self._seconds == "auto":
            # Adam's two moments do not exist yet.
            interval = AutoInterval(3 * state_bytes(run.plan, with_optimizer=False), earlier_costs)
            self._meter = _CostMeter(
                run, interval, lambda: manager.is_writing or self.is_uploading()
            )
        if policy.every_seconds is not None and run.plan.world_size > 1:
            run.add_callback(self)

    @property
    def costs(self) -> list[list[float]]:
        """For the next launch's `earlier_costs`."""
        return [] if self._meter is None else [list(each) for each in self._meter.interval.costs]

    def poll(self) -> bool:
        """Whether a save by time is due. All ranks get the same answer, without a collective."""
        is_waiting = self._is_due or self._has_requested or self._manager.is_writing
        if not is_waiting and self._has_expired():
            if self.run.plan.world_size == 1:
                self._is_due = True
            else:
                self._has_requested = True
                self.run.request(_TimedSave(self._restarts))
        return self._is_due

    def on_request(self, request: object) -> None:
        if isinstance(request, _TimedSave):
            self._has_requested = False
            if request.restarts == self._restarts:
                self._is_due = not any(self.run.ranks.gather(self._manager.is_writing))

    def take(self) -> bool:
        """Whether to save by time now. Call it on all ranks, after `manager.collect`."""
        is_due, self._is_due = self._is_due, False
        # A separate save of the scored weights may have started in the meantime.
        return is_due and not self._manager.is_unreported

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Enter it on all ranks around each save that a resume can start from."""
        if self._meter is not None:
            self._meter.begin_save()
        yield
        self._restarts += 1
        self._started_at = time.perf_counter()

    def _has_expired(self) -> bool:
        if self._seconds is None:
            return False
        elapsed = time.perf_counter() - self._started_at
        return self._meter.is_over(elapsed) if self._meter else elapsed >= float(self._seconds)


class _CostMeter(Callback):
    """Passes rank 0's measurements to `AutoInterval`, and reports the interval to the user.

    Ranks wait for each other in every step, so rank 0's times include a save's cost on the others.
    """

    passive = True

    def __init__(self, run: Run, interval: AutoInterval, is_busy: Callable[[], bool]) -> None:
        self.interval = interval
        self._is_busy = is_busy
        self._last_busy_step = 0
        self._paused_seconds = 0.0
        self._has_saved = False
        self._seconds = self._said_seconds = 0.0
        run.add_callback(self)
        self._update()

    def is_over(self, elapsed: float) -> bool:
        """Whether the interval has passed.

        The last save's cost is evaluated only at that point, when all the steps since can be used.
        """
        if elapsed < self._seconds:
            return False
        if elapsed < self.interval.seconds:
            self._update()
        return elapsed >= self._seconds

    def begin_save(self) -> None:
        self._update()
        self.interval.begin_save()
        self._has_saved = True

    def checkpoint_due(self, boundary: Boundary) -> bool:
        self._paused_seconds = self.run.totals.seconds["checkpoint"]
        return False

    def on_boundary(self, boundary: Boundary) -> None:
        # Even after a blocking save, the next step has to fill the GPU's queue again.
        if self._has_saved or self._is_busy():
            self._last_busy_step = self.run.step + 1
        if self._has_saved:
            self._has_saved = False
            self.interval.add_blocked(self.run.totals.seconds["checkpoint"] - self._paused_seconds)

    def on_step_end(self, step: Step) -> None:
        if not step.excluded and step.step > self.run.first_step + _WARM_UP_STEPS:
            self.interval.add_step(step.step_ms / 1e3, step.step <= self._last_busy_step)

    def on_event(self, event: Mapping[str, Any]) -> None:
        # A script's own events may have this name too.
        if event["kind"] == "checkpoint" and "write_seconds" in event:
            self.interval.add_write(event["write_seconds"], event["asynchronous"])

    def _update(self) -> None:
        run, seconds, cost = self.run, self.interval.seconds, self.interval.cost
        chosen = SaveInterval(seconds, *(cost or ()))
        run.record_summary(save_interval=chosen)
        if seconds != self._seconds or (cost is not None and not self._said_seconds):
            self._seconds = seconds
            run.event("save_interval", **asdict(chosen))
        said = self._said_seconds
        if cost is not None and not said / _NOTABLE_FACTOR < seconds < said * _NOTABLE_FACTOR:
            self._said_seconds, lost = seconds, cost.blocked + cost.slowdown
            text = f"saving every {duration(seconds)}, at a cost of {duration(lost)} each"
            if lost > BUDGET_SHARE * MOST_SECONDS:
                text += f", which is over {BUDGET_SHARE:.0%}. For fewer saves, set every_seconds."
            run.message(text)
