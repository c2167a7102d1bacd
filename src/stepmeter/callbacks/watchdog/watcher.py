"""The thread that looks at the run once a second.

It is not the run's helper thread, whose other tasks can be stuck on the same disk as training.
"""

import math
import threading
import time
from collections.abc import Callable
from functools import partial

from stepmeter.callbacks.watchdog import gil
from stepmeter.callbacks.watchdog.hung_time import HungTime
from stepmeter.callbacks.watchdog.inquiry import ANSWER_SECONDS, Inquiry
from stepmeter.callbacks.watchdog.limits import STEP_PARTS, Limits
from stepmeter.callbacks.watchdog.peers import Alarm
from stepmeter.callbacks.watchdog.reporter import Reporter
from stepmeter.callbacks.watchdog.timer import Standstill, Timer
from stepmeter.engine.console import warn_unbuffered
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.run import Run
from stepmeter.records.types import Ending

_TICK_SECONDS = 1.0
_TICKS_IN_LIMIT = 10
_JOIN_SECONDS = 15.0


class Watcher:
    """Runs the watchdog's thread. Create it on all ranks, in the training thread."""

    def __init__(self, run: Run, seconds: float | None, action: str) -> None:
        self._run = run
        self.timer = timer = Timer(run, Limits(seconds))
        self._inquiry = Inquiry(run, timer)
        self._hung_time = HungTime(run)
        self._reporter = Reporter(run, timer, self._inquiry, self._hung_time, action)
        if run.rank == 0 and run.step:
            self._reporter.log_earlier_hang()
        self._tick_seconds = min(_TICK_SECONDS, timer.limits.least_seconds / _TICKS_IN_LIMIT)
        self._looked_at = time.monotonic()
        self._jobs: dict[str, threading.Thread] = {}
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._has_warned = False
        self._gil: gil.GilWatch | None = None
        if gil.IS_SUPPORTED:
            options = {
                "rank": run.rank,
                "run_dir": str(run.dir),
                "training_thread": timer.training_thread,
                "action": action,
                "has_fixed_limit": seconds is not None,
                "speaks": self._inquiry.speaks,
                "exit_delay_seconds": 2 * ANSWER_SECONDS * (run.plan.world_size > 1),
            }
            with WarnOnError(run, "starting the process that watches for a held GIL"):
                self._gil = gil.GilWatch(options)
        self._thread = threading.Thread(target=self._serve, name="stepmeter-watchdog", daemon=True)
        self._thread.start()
        if self._gil is not None:
            self._gil.thread_id = self._thread.native_id or self._gil.thread_id
        self.beat()

    def beat(self) -> None:
        """Tell the process that watches the GIL which limit holds now."""
        with self._lock:
            if self._gil is not None:
                timer, activity = self.timer, self._run.activity
                # By the next beat, a step can be in any of its parts.
                parts = STEP_PARTS if activity.part in STEP_PARTS else [activity.part]
                limit = max(timer.limit_of(timer.kind_of(part)) for part in parts)
                self._gil.beat(math.inf if timer.is_idle else limit, activity)

    def end_training(self, ending: Ending) -> None:
        """Record any hung time for the summary. The teardown that follows is still watched."""
        self._reporter.ending = ending
        self._guarded(self._look)
        if not self._reporter.is_leaving:
            self._join(_JOIN_SECONDS, "report", "catch up")
        self._hung_time.book(at_end=True)

    def stop(self) -> None:
        """Stop watching. Call it once the run's end is in the log."""
        # A hang in a later callback's `on_train_end` came after `end_training`.
        self._hung_time.book(at_end=True)
        self._reporter.end_is_recorded.set()
        if self._reporter.is_leaving:
            return
        self._stopped.set()
        self._thread.join()
        self.timer.standstill.ended.set()
        self._join(_JOIN_SECONDS, "report")
        self._join(_TICK_SECONDS, "answer")
        with self._lock:
            if self._gil is not None:
                self._gil.close()
                self._gil = None

    def _serve(self) -> None:
        while not self._stopped.wait(self._tick_seconds):
            self._guarded(self._look)

    def _look(self) -> None:
        run, timer = self._run, self.timer
        with self._lock:
            now, before = time.monotonic(), timer.standstill
            slept, self._looked_at = now - self._looked_at, now
            self.beat()
            # Cap the tick. If this thread overslept, either the job was suspended or a thread held
            # the GIL, which the separate process reports.
            timer.tick(min(slept, 2 * self._tick_seconds))
            if slept >= timer.limits.least_seconds and run.rank == 0 and not self._runs("report"):
                self._start(
                    "catch up", partial(self._reporter.catch_up, before, time.time() - slept)
                )
            self._hung_time.book()
            standstill = timer.standstill
            may_ask = standstill.all_seconds >= standstill.ask_at and not standstill.is_reported
            if timer.is_overdue and may_ask:
                self._start("report", partial(self._report, standstill))
            if run.plan.world_size > 1 and timer.seconds_in_step >= timer.limits.least_seconds / 4:
                self._start("answer", self._answer)

    def _answer(self) -> None:
        standstill, alarm = self.timer.standstill, self._inquiry.answer()
        # The alarm may be of an earlier hang.
        if alarm and self._is_about(alarm, standstill) and not standstill.is_reported:
            self._start("report", partial(self._report, standstill, alarm))

    def _report(self, standstill: Standstill, alarm: Alarm | None = None) -> None:
        alarm = alarm or self._inquiry.confirm()
        if alarm is not None and self._is_about(alarm, standstill):
            standstill.is_reported = True
            self._reporter.follow(alarm, standstill)
        else:
            standstill.ask_at = standstill.all_seconds + self.timer.limits.least_seconds / 4

    def _is_about(self, alarm: Alarm, standstill: Standstill) -> bool:
        activity = standstill.activity
        return activity == self._run.activity and alarm.places.get(self._run.rank) == activity.time

    def _runs(self, name: str) -> bool:
        return name in self._jobs and self._jobs[name].is_alive()

    def _start(self, name: str, job: Callable[[], None]) -> None:
        """Each task can block forever, on a disk or on the store, so it gets its own thread."""
        with self._lock:
            if not self._runs(name) and not self._stopped.is_set():
                self._jobs[name] = threading.Thread(
                    None, self._guarded, f"stepmeter-watchdog-{name}", (job,), daemon=True
                )
                self._jobs[name].start()

    def _join(self, seconds: float, *names: str) -> None:
        for name in filter(self._runs, names):
            self._jobs[name].join(seconds)

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            if not self._has_warned and self._inquiry.speaks:
                warn_unbuffered(f"Watchdog failed, and may miss a hang: {error!r}")
            self._has_warned = True
