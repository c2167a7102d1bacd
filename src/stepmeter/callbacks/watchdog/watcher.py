"""The thread that looks at the run once a second.

It is not the run's helper thread, whose other tasks can be stuck on the same disk as training.
"""

import threading
import time
from collections.abc import Callable
from functools import partial

from stepmeter.callbacks.watchdog import gil
from stepmeter.callbacks.watchdog.inquiry import ANSWER_SECONDS, Inquiry
from stepmeter.callbacks.watchdog.limits import STEP_PARTS, Limits
from stepmeter.callbacks.watchdog.peers import Alarm
from stepmeter.callbacks.watchdog.reporter import Reporter
from stepmeter.callbacks.watchdog.timer import Standstill, Timer
from stepmeter.engine.console import warn_unbuffered
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.run import Run

_TICK_SECONDS = 1.0
_TICKS_IN_LIMIT = 10
_JOIN_SECONDS = 15.0


class Watcher:
    """Make it on all ranks, in the training thread."""

    def __init__(self, run: Run, seconds: float | None, action: str) -> None:
        self._run = run
        self.timer = timer = Timer(run, Limits(seconds))
        self._inquiry = Inquiry(run, timer)
        self._reporter = Reporter(run, timer, self._inquiry, action)
        self._tick_seconds = min(_TICK_SECONDS, timer.limits.least_seconds / _TICKS_IN_LIMIT)
        self._looked_at = time.monotonic()
        self._ask_at: tuple[Standstill | None, float] = (None, 0.0)
        self._alarm: Alarm | None = None
        self._jobs: dict[str, threading.Thread] = {}
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self._has_warned = False
        self._gil: gil.GilWatch | None = None
        if gil.IS_SUPPORTED:
            options = {
                "rank": run.rank,
                "training_thread": timer.training_thread,
                "action": action,
                "has_fixed_limit": seconds is not None,
                "speaks": self._inquiry.speaks,
                "exit_delay_seconds": 2 * ANSWER_SECONDS * (run.plan.world_size > 1),
            }
            with WarnOnError(run, "starting the process that watches for a held GIL"):
                self._gil = gil.GilWatch(run.dir, options)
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
                self._gil.beat(limit, activity)

    def end_training(self, has_failed: bool) -> None:
        """Bring the ledger up to date for the summary. What follows is still watched."""
        reporter = self._reporter
        reporter.has_failed = has_failed and self._run.step <= self.timer.standstill.activity.step
        self._look()
        if not reporter.is_leaving:
            self._join("report", "catch up")
        reporter.book(at_end=True)
        reporter.has_failed = False

    def stop(self) -> None:
        self._stopped.set()
        if self._reporter.is_leaving:
            return
        self._thread.join()
        self.timer.standstill.ended.set()
        self._join("report")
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
            # Time in which this thread slept too is a suspended job, or is the GIL process's.
            timer.tick(min(slept, 2 * self._tick_seconds))
            if slept >= timer.limits.least_seconds and run.rank == 0 and not self._runs("report"):
                self._start(
                    "catch up", partial(self._reporter.catch_up, before, time.time() - slept)
                )
            self._reporter.book()
            standstill, (asked_about, ask_at) = timer.standstill, self._ask_at
            is_due = timer.is_overdue and (
                standstill is not asked_about or standstill.seconds >= ask_at
            )
            if is_due or self._alarm is not None:
                self._start("report", partial(self._report, standstill))
            if run.plan.world_size > 1 and timer.seconds_in_step >= timer.limits.least_seconds / 4:
                self._start("answer", self._answer)

    def _answer(self) -> None:
        if (alarm := self._inquiry.answer()) is not None:
            self._alarm = alarm
            self._start("report", partial(self._report, self.timer.standstill))

    def _report(self, standstill: Standstill) -> None:
        alarm = self._heard(standstill) or self._inquiry.confirm() or self._heard(standstill)
        if alarm is None or standstill.ended.is_set():
            self._ask_at = (standstill, standstill.seconds + self.timer.limits.least_seconds / 4)
        else:
            self._reporter.follow(alarm, standstill)

    def _heard(self, standstill: Standstill) -> Alarm | None:
        alarm, self._alarm = self._alarm, None
        return alarm if alarm and alarm.places[self._run.rank] == standstill.activity.time else None

    def _runs(self, name: str) -> bool:
        return name in self._jobs and self._jobs[name].is_alive()

    def _start(self, name: str, job: Callable[[], None]) -> None:
        """Each can block for good, on a disk or on the store, so it gets a thread of its own."""
        with self._lock:
            if not self._runs(name) and not self._stopped.is_set():
                self._jobs[name] = threading.Thread(
                    None, self._guarded, f"stepmeter-watchdog-{name}", (job,), daemon=True
                )
                self._jobs[name].start()

    def _join(self, *names: str) -> None:
        for name in filter(self._runs, names):
            self._jobs[name].join(_JOIN_SECONDS)

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            if not self._has_warned and self._inquiry.speaks:
                warn_unbuffered(f"Watchdog failed, and may miss a hang: {error!r}")
            self._has_warned = True
