"""Judges each step against the recent ones, and reports those that are slow."""

import time
from collections import Counter, deque

from msgspec.structs import asdict

from stepmeter.analysis.stalls import add_logged_slow_steps
from stepmeter.callbacks.slow_steps.causes import Evidence
from stepmeter.callbacks.slow_steps.ranks import Finding, RankComparison
from stepmeter.callbacks.slow_steps.usual import Usual, busy_ms
from stepmeter.engine.callback import Callback
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.run import Run
from stepmeter.records.pace import OPENING_STEPS
from stepmeter.records.stalls import SlowStep, Stalls, slow_limit_ms
from stepmeter.records.types import Ending, Evaluation, Step

_RECENT_STEPS = 48
_LEAST_STEPS = 3
_UPDATE_STEPS = 8
_UPDATE_SECONDS = 2.0
# This many slow steps in a row are a new baseline, as after unfreezing layers, and not a stall.
_NEW_PACE_STEPS = 24
_NEW_PACE_STEPS_AT_END = 8
_LASTING_CAUSES = ("code", "data", "batch")
_EVENTS_OF_EACH_CAUSE = 100
_LATER_EVENT_SECONDS = 60.0


class SlowStepDetector(Callback):
    """Find the steps that are far slower than usual, with the cause and the line of code of each.

    It is a default callback. It writes `slow_step` events, and the verdict `stalls` comes from it.

    Example:
        ```python
        from stepmeter.lightning import Monitor

        monitor = Monitor(sm.RunLog(), sm.Summary(), sm.SlowStepDetector(), defaults=False)
        ```
    """

    optional = True
    keeps_stop = True

    def on_train_begin(self, run: Run) -> None:
        watcher = _Watcher(run)
        run.add_callback(watcher)
        if watcher.ranks is not None:
            run.add_callback(watcher.ranks)
        watcher.begin()


class _Log:
    """Adds every slow step to the totals, and writes a limited number of events."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._events: Counter[str] = Counter()
        self._written: dict[str, float] = {}

    def add(self, slow: SlowStep) -> None:
        stalls = self._run.totals.stalls or Stalls()
        stalls.add(slow)
        self._run.record_summary(stalls=stalls)
        cause, now = slow.cause, time.monotonic()
        if (
            self._events[cause] < _EVENTS_OF_EACH_CAUSE
            or now - self._written[cause] >= _LATER_EVENT_SECONDS
            or slow is stalls.worst[0]
        ):
            self._events[cause] += 1
            self._written[cause] = now
            self._run.event("slow_step", **asdict(slow))


class _Watcher(Callback):
    """Checks each step. It catches its own errors, since `optional` costs a call in each step."""

    passive = True

    def __init__(self, run: Run) -> None:
        self._guard = WarnOnError(run, "looking for slow steps")
        self._log = _Log(run)
        self.ranks: RankComparison | None = None
        if run.plan.world_size > 1:
            self.ranks = RankComparison(run, self._judged_step, self._log.add)
        self._opening: list[Step] | None = []
        self._recent: deque[Step] = deque(maxlen=_RECENT_STEPS)
        self._streak: list[tuple[Step, Finding | None]] = []
        """The slow steps in a row, each with its finding unless that has been reported."""
        self._limit_ms = -1.0
        """A step that takes at most this long is not examined further."""
        self._last = Step(run.step, 0, 0.0, 0.0)
        self._updated_step, self._updated_time = 0, 0.0
        self._usual: Usual
        self._evidence: Evidence

    def begin(self) -> None:
        run = self.run
        with self._guard:
            self._evidence = Evidence(run)
            run.poll(self._evidence.sampler.poll)
            if run.step and run.directory is not None:
                # The last slow steps before a checkpoint can be reported after it.
                add_logged_slow_steps(run.totals, run.dir)
            run.record_summary(stalls=run.totals.stalls or Stalls())

    def on_step_end(self, step: Step) -> None:
        if step.step_ms <= self._limit_ms and not step.excluded:
            self._recent.append(step)
        elif not self._guard.failed and step.step > self._last.step:
            with self._guard:
                self._look_at(step)
        self._last = step

    def on_refresh(self) -> None:
        if not (self._guard.failed or self.run.validating):
            with self._guard:
                self._evidence.counters.refresh()
                if self._limit_ms > 0 and time.monotonic() > self._updated_time + _UPDATE_SECONDS:
                    self._update()

    def on_validation(self, evaluation: Evaluation) -> None:
        self.on_refresh()

    def on_train_end(self, ending: Ending) -> None:
        with self._guard:
            if not self._guard.failed:
                self._end_opening()
                self._end_streak(len(self._streak) >= _NEW_PACE_STEPS_AT_END)
        if self.ranks is not None:
            self.ranks.end(can_gather=ending.error is None)
        with self._guard:
            self._evidence.collections.close()

    def _judged_step(self) -> int:
        if self._opening is not None:
            return 0
        held = (step.step - 1 for step, finding in self._streak if finding is not None)
        return next(held, self._last.step)

    def _look_at(self, step: Step) -> None:
        if step.excluded:
            return
        if self._opening is None:
            self._judge(step, self._last)
            return
        self._opening.append(step)
        # The first step is always warm-up.
        self._evidence.sampler.expect(min(map(busy_ms, self._opening[1:]), default=0.0) / 1e3)
        if len(self._opening) == OPENING_STEPS:
            self._end_opening()

    def _end_opening(self) -> None:
        """Check the first steps, now that it is known which of them were warm-up."""
        opening, self._opening = self._opening or [], None
        warmup = self.run.totals.pace.warmup_steps()
        if len(steady := opening[warmup:]) >= _LEAST_STEPS:
            self._set_usual(steady)
            for before, step in zip(opening[warmup - 1 :], steady, strict=False):
                self._judge(step, before)

    def _judge(self, step: Step, before: Step) -> None:
        if not self._streak:
            self._update()
        if (slow := self._usual.judge(step)) is None:
            self._end_streak(is_new_pace=False)
            self._recent.append(step)
            return
        slow.rank = self.run.rank
        slow.begins_epoch = slow.part == "data" and step.epoch != before.epoch
        finding = Finding(*self._evidence.explain(slow, step, before.time), step.follows_pause)
        if self._streak and finding.slow.cause in _LASTING_CAUSES:
            self._streak.append((step, finding))
            if len(self._streak) >= _NEW_PACE_STEPS:
                self._end_streak(is_new_pace=True)
            return
        self._end_streak(is_new_pace=False)
        self._report(finding)
        self._streak, self._limit_ms = [(step, None)], -1.0

    def _end_streak(self, is_new_pace: bool) -> None:
        streak, self._streak = self._streak, []
        if is_new_pace:
            self._recent.clear()
            self._recent.extend(step for step, _ in streak)
            self._set_usual(list(self._recent))
        elif streak:
            self._limit_ms = slow_limit_ms(self._usual.ms)
            for _, finding in streak:
                if finding is not None:
                    self._report(finding)

    def _report(self, finding: Finding) -> None:
        if self.ranks is None:
            self._log.add(finding.slow)
        else:
            self.ranks.add(finding)

    def _update(self) -> None:
        recent = self._recent
        if len(recent) >= _UPDATE_STEPS and recent[-1].step >= self._updated_step + _UPDATE_STEPS:
            self._set_usual(list(recent))

    def _set_usual(self, steps: list[Step]) -> None:
        self._usual = Usual(steps, self.ranks.own_sizes if self.ranks else {})
        self._limit_ms = slow_limit_ms(self._usual.ms)
        self._evidence.sampler.expect(self._usual.large_ms / 1e3)
        self._updated_step, self._updated_time = steps[-1].step, time.monotonic()
