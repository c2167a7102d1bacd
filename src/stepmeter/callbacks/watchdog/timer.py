"""Measures how long training has made no progress, and chooses the limit that applies."""

import os
import sys
import threading
from dataclasses import dataclass, field
from types import CodeType

from stepmeter.callbacks.stacks import all_stacks
from stepmeter.callbacks.watchdog.limits import (
    EPOCH_TURN,
    FIRST_STEP,
    FIRST_VALIDATION,
    STEP_PARTS,
    Limits,
)
from stepmeter.callbacks.watchdog.slow_work import SlowWork
from stepmeter.engine.frames import frames_of
from stepmeter.engine.run import Run
from stepmeter.records.types import Activity


@dataclass
class Standstill:
    """The time for which the run's activity has stayed the same."""

    activity: Activity
    kind: str
    time_breakdown: dict[str, float]
    """The run's time breakdown when the standstill began."""
    slow_work: SlowWork
    seconds: float = 0.0
    """The time since the delay last had an explanation, such as compilation."""
    all_seconds: float = 0.0
    is_explained: bool = False
    ask_at: float = 0.0
    """The `all_seconds` before which the other ranks are not to be asked again."""
    is_reported: bool = False
    ended: threading.Event = field(default_factory=threading.Event)


class Timer:
    """Adds up the ticks from the watchdog's thread. Create it in the training thread."""

    def __init__(self, run: Run, limits: Limits) -> None:
        self._run = run
        self.limits = limits
        self.training_thread = threading.get_ident()
        self.epoch_began_at = run.step
        self.seconds_in_step = 0.0
        """The time since the step count last changed."""
        self.paused_at: int | None = None
        """The step at which the last validation or save was seen."""
        self._step, self._step_seconds = run.step, 0.0
        self._paused_seconds = run.totals.paused_seconds
        self._cell = self._running_cell()
        self.standstill = self._begin(run.activity)

    @property
    def limit(self) -> float:
        return self.limit_of(self.standstill.kind)

    @property
    def is_overdue(self) -> bool:
        return self.standstill.seconds >= self.limit

    @property
    def is_idle(self) -> bool:
        """Whether a `Loop` is open but not training, as between notebook cells or after `break`."""
        return self._run.activity.part == "idle" or self._running_cell() is not self._cell

    def limit_of(self, kind: str) -> float:
        run = self._run
        limit = self.limits.of(kind, self._step_seconds)
        if kind in STEP_PARTS and run.step == run.first_step + 1:
            return max(limit, self.limits.of_second_step())
        return limit

    def kind_of(self, part: str) -> str:
        run = self._run
        if run.has_ended:
            return "teardown"
        if part == "validation" and (run.unheard_validators or not run.validating):
            # `predict` reports no batches, so it always gets the limit of a first validation.
            return FIRST_VALIDATION
        if part not in STEP_PARTS:
            return part
        if run.step == run.first_step:
            return FIRST_STEP
        if run.step_open:
            return part
        if run.step == run.total_steps:
            return "teardown"
        length = run.plan.steps_per_epoch
        is_turn = run.step == self.epoch_began_at or (length and run.step % length == 0)
        return EPOCH_TURN if is_turn or not run.epoch_open else part

    def tick(self, seconds: float) -> None:
        run, standstill = self._run, self.standstill
        self.seconds_in_step = self.seconds_in_step + seconds if run.step == self._step else 0.0
        if run.step != self._step and (usual := run.totals.pace.usual).steps > 0:
            self._step_seconds = usual.step / usual.steps / 1e3
        if run.totals.paused_seconds != self._paused_seconds:
            self.paused_at = run.step
        self._step, self._paused_seconds = run.step, run.totals.paused_seconds
        if (activity := run.activity) != standstill.activity:
            # It changed at some time in this tick, on average in the middle.
            self._end(standstill, seconds / 2)
            self.standstill = self._begin(activity, seconds / 2)
            return
        standstill.kind = self.kind_of(activity.part)
        standstill.all_seconds += seconds
        standstill.is_explained = self.is_idle or standstill.slow_work.explains(
            all_stacks(), standstill.all_seconds
        )
        standstill.seconds = 0.0 if standstill.is_explained else standstill.seconds + seconds

    def _begin(self, activity: Activity, seconds: float = 0.0) -> Standstill:
        is_fixed = self.limits.fixed_seconds is not None
        work = SlowWork(os.getpid(), self.training_thread, is_fixed)
        before = dict(self._run.totals.seconds)
        return Standstill(activity, self.kind_of(activity.part), before, work, seconds, seconds)

    def _end(self, standstill: Standstill, seconds: float) -> None:
        standstill.seconds += seconds
        standstill.ended.set()
        kind = standstill.kind
        # One long hang that ended must not hide all later ones.
        self.limits.learn(kind, min(standstill.seconds, self.limit))
        if kind == "generation":
            self.limits.known.add(kind)

    def _running_cell(self) -> CodeType | None:
        if not hasattr(sys, "ps1"):
            return None
        names = vars(sys.modules["__main__"])
        codes = [each.f_code for each in frames_of(self.training_thread) if each.f_globals is names]
        return codes[-1] if codes else None
