"""Reports a hang in this rank's file, on the console and in the event log."""

import dataclasses
import threading
import time
from functools import partial

from msgspec.structs import asdict

from stepmeter.callbacks.watchdog.diagnosis import diagnose, whereabouts
from stepmeter.callbacks.watchdog.hung_time import HungTime
from stepmeter.callbacks.watchdog.inquiry import Inquiry
from stepmeter.callbacks.watchdog.leaving import leave
from stepmeter.callbacks.watchdog.limits import Limits
from stepmeter.callbacks.watchdog.messages import hang_message
from stepmeter.callbacks.watchdog.peers import Alarm
from stepmeter.callbacks.watchdog.timer import Standstill, Timer
from stepmeter.engine.console import warn_unbuffered
from stepmeter.engine.helper_thread import call_within
from stepmeter.engine.pause import PAUSED_STATUS
from stepmeter.engine.run import Run
from stepmeter.records.hang import Hang
from stepmeter.records.types import Ending
from stepmeter.store import hangs
from stepmeter.text import duration

_DISK_SECONDS = 3.0
_RECORD_SECONDS = 1.0
_POLL_SECONDS = 0.05


class Reporter:
    """Reports hangs. Its methods wait for disks and other ranks, so they get their own thread."""

    def __init__(
        self, run: Run, timer: Timer, inquiry: Inquiry, hung_time: HungTime, action: str
    ) -> None:
        self._run = run
        self._timer = timer
        self._inquiry = inquiry
        self._hung_time = hung_time
        self._action = action
        self.is_leaving = False
        self.ending: Ending | None = None
        self.end_is_recorded = threading.Event()

    def follow(self, alarm: Alarm, standstill: Standstill) -> None:
        """Report a hang, and stay with it until it is over or the process ends."""
        run, activity, thread = self._run, standstill.activity, self._timer.training_thread
        self.is_leaving = self._action == "exit"
        # On disk first, since what follows can block on a GPU or on another rank.
        details = diagnose(run, thread, collectives=False)
        self._write(f"rank {run.rank} {whereabouts(thread)}", details)
        suspects, text = self._inquiry.find_suspects(alarm)
        self._write(text, call_within(_DISK_SECONDS, partial(diagnose, run, thread)) or details)
        part = "teardown" if standstill.kind == "teardown" else activity.part
        hang = Hang(activity.step, part, standstill.seconds, suspects, text, self._action)
        self._hung_time.expect(hang, standstill)
        # If rank 0 does not answer, the first rank that does reports instead.
        leads = run.rank == min(alarm.places)
        ongoing, progress = hangs.Ongoing(hang, time.time(), run.rank == 0), self._progress()
        if leads:
            call_within(_DISK_SECONDS, partial(hangs.write_ongoing, run.dir, ongoing))
        if leads and self._inquiry.speaks:
            message = hang_message(hang, run.dir, run.rank, PAUSED_STATUS)
            call_within(_DISK_SECONDS, partial(warn_unbuffered, message))
        self._event("hang", **asdict(hang))
        call_within(_DISK_SECONDS, run.flush)
        if self.is_leaving:
            meet, seconds = partial(self._inquiry.wait_for_others, alarm), self._write_seconds()
            leave(run, text, thread, seconds, self.end_is_recorded, meet)
        while not standstill.ended.wait(_RECORD_SECONDS):
            hang.seconds = standstill.seconds
            if leads:
                hangs.write_ongoing(run.dir, ongoing)
        # An error also ends the wait, so a recovery needs more evidence than that.
        while self._progress() == progress and not (self._timer.is_overdue or self.ending):
            time.sleep(_POLL_SECONDS)
        if self.ending is None or self.ending.error is None or self._progress() != progress:
            self._recover(hang.step, standstill.seconds, leads)

    def catch_up(self, standstill: Standstill, since: float) -> None:
        """Rank 0 has been stopped since that Unix time. Log any hang that another rank reported."""
        if (ongoing := hangs.read_ongoing(self._run.dir, since)) is not None:
            hang = ongoing.hang
            self._hung_time.expect(hang, dataclasses.replace(standstill, seconds=hang.seconds))
            self._event("hang", **asdict(hang))
            self._recover(hang.step, hang.seconds, leads=True)

    def log_earlier_hang(self) -> None:
        """Log the hang that ended the previous launch, if that launch could not log it."""
        ongoing = hangs.read_ongoing(self._run.dir, since=0.0)
        if ongoing is not None and not ongoing.is_logged:
            self._run.event("hang", time=ongoing.reported_at, **asdict(ongoing.hang))
            ongoing.is_logged = True
            hangs.write_ongoing(self._run.dir, ongoing)

    def _event(self, kind: str, **fields: object) -> None:
        """Send an event with a timeout, since a callback may raise or wait for the stuck thread."""
        call_within(_DISK_SECONDS, partial(self._run.event, kind, **fields))

    def _progress(self) -> tuple[int, ...]:
        run = self._run
        return run.step, run.validation_batches[0], run.totals.validations.count

    def _write(self, sentence: str, details: str) -> None:
        run = self._run

        def write() -> bool:
            hangs.write_report(run.dir, run.rank, sentence, details)
            return True

        if not call_within(_DISK_SECONDS, write) and self._inquiry.speaks:
            text = f"cannot write {hangs.report_path(run.dir, run.rank)}: {sentence}\n{details}"
            call_within(_DISK_SECONDS, partial(warn_unbuffered, text))

    def _recover(self, step: int, seconds: float, leads: bool) -> None:
        run = self._run
        self._event("hang_recovered", step=step, seconds=seconds)
        if leads and self._inquiry.speaks:
            warn_unbuffered(f"the run has recovered, after {duration(seconds)} at step {step}")
        if leads:
            hangs.remove_ongoing(run.dir)

    def _write_seconds(self) -> float:
        """How long a checkpoint's write may take before the exit: 0 if it is itself the hang.

        A fixed `Watchdog(seconds=...)` is ignored, since it says nothing about how long a write
        takes.
        """
        limits = self._timer.limits
        if self._timer.standstill.kind in ("checkpoint", "teardown"):
            return 0.0
        return (Limits(None) if limits.fixed_seconds else limits).of("checkpoint")
