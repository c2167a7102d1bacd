"""Tells of a hang: in this rank's file, on the console, in the event log and in the ledger."""

import threading
import time
from functools import partial

import msgspec

from stepmeter.callbacks.watchdog.diagnosis import diagnose, whereabouts
from stepmeter.callbacks.watchdog.inquiry import Inquiry
from stepmeter.callbacks.watchdog.leaving import leave
from stepmeter.callbacks.watchdog.limits import STEP_PARTS, Limits
from stepmeter.callbacks.watchdog.messages import hang_message
from stepmeter.callbacks.watchdog.peers import Alarm
from stepmeter.callbacks.watchdog.timer import Standstill, Timer
from stepmeter.engine.console import warn_unbuffered
from stepmeter.engine.helper_thread import call_within
from stepmeter.engine.pause import PAUSED_STATUS
from stepmeter.engine.run import Run
from stepmeter.records.hang import Hang
from stepmeter.store import hangs
from stepmeter.text import duration

_DISK_SECONDS = 3.0
_RECORD_SECONDS = 1.0
# Of a hang's time, for a part of the ledger to be the one that holds it.
_LEAST_SHARE = 0.8


class Reporter:
    """Its calls wait for disks and other ranks, so they run in a thread of their own."""

    def __init__(self, run: Run, timer: Timer, inquiry: Inquiry, action: str) -> None:
        self._run = run
        self._timer = timer
        self._inquiry = inquiry
        self._action = action
        self.is_leaving = False
        self.has_failed = False
        """Whether an error, and no recovery, has ended the standstill."""
        self._unbooked: list[tuple[Hang, Standstill]] = []
        self._booking = threading.Lock()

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
        self._unbooked.append((hang, standstill))
        # The first rank that answers stands in for a rank 0 that does not.
        leads, reported_at = run.rank == min(alarm.places), time.time()
        record = partial(hangs.write_ongoing, run.dir, hang, reported_at) if leads else lambda: None
        call_within(_DISK_SECONDS, record)
        call_within(2 * _DISK_SECONDS, partial(self._announce, hang, leads))
        if self.is_leaving:
            meet = partial(self._inquiry.wait_for_others, alarm)
            leave(run, text, thread, self._write_seconds(standstill), meet)
        while not standstill.ended.wait(_RECORD_SECONDS):
            hang.seconds = standstill.seconds
            record()
        if not self.has_failed:
            self._recover(hang, standstill, leads)

    def catch_up(self, standstill: Standstill, since: float) -> None:
        """This rank has slept since that Unix time. Log any hang that was reported for it."""
        if (hang := hangs.read_ongoing(self._run.dir, since)) is not None:
            standstill.seconds = hang.seconds
            self._unbooked.append((hang, standstill))
            self._run.event("hang", **msgspec.structs.asdict(hang))
            self._recover(hang, standstill, leads=True)

    def book(self, at_end: bool = False) -> None:
        """Move each hang that is over from its part of the ledger, once its step is in there."""
        run = self._run
        with self._booking:
            while self._unbooked and (at_end or run.totals.last_step > self._unbooked[0][0].step):
                hang, standstill = self._unbooked.pop(0)
                # On a GPU the time goes to the part that the device was in, and not the host.
                parts = (*STEP_PARTS, "generation") if hang.part != "teardown" else ()
                seconds, before = run.totals.seconds, standstill.ledger
                growth = {
                    part: seconds[part] - before.get(part, 0.0)
                    for part in (parts if hang.part in parts else [hang.part])
                    if part in seconds
                }
                hang = msgspec.structs.replace(hang, seconds=standstill.seconds)
                part = max(growth, key=growth.__getitem__, default=None)
                if part is None or growth[part] < _LEAST_SHARE * hang.seconds:
                    run.record_hang(hang)
                else:
                    hang.seconds = min(hang.seconds, growth[part])
                    run.record_hang(hang, part)

    def _write(self, sentence: str, details: str) -> None:
        run = self._run

        def write() -> bool:
            hangs.write_report(run.dir, run.rank, sentence, details)
            return True

        if not call_within(_DISK_SECONDS, write) and self._inquiry.speaks:
            text = f"cannot write {hangs.report_path(run.dir, run.rank)}: {sentence}\n{details}"
            call_within(_DISK_SECONDS, partial(warn_unbuffered, text))

    def _announce(self, hang: Hang, leads: bool) -> None:
        run = self._run
        run.event("hang", **msgspec.structs.asdict(hang))
        if leads and self._inquiry.speaks:
            warn_unbuffered(hang_message(hang, run.dir, run.rank, PAUSED_STATUS))
        run.flush()

    def _recover(self, hang: Hang, standstill: Standstill, leads: bool) -> None:
        run, seconds = self._run, standstill.seconds
        run.event("hang_recovered", step=hang.step, seconds=seconds)
        if leads and self._inquiry.speaks:
            warn_unbuffered(f"the run has recovered, after {duration(seconds)} at step {hang.step}")
        if run.rank == 0:
            hangs.remove_ongoing(run.dir)

    def _write_seconds(self, standstill: Standstill) -> float:
        """None for a write that is itself the hang. `seconds` says nothing about the others."""
        if standstill.kind in ("checkpoint", "teardown"):
            return 0.0
        limits = self._timer.limits
        return (Limits(None) if limits.fixed_seconds else limits).of("checkpoint")
