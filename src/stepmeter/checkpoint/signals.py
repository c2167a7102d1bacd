"""Delays a signal until the run has been saved, as long as a save is still possible.

A helper thread also sees the signal, and ends a run that is stuck. It changes the run only while it
holds `_lock` and the handler has not run yet. A training thread that returns from a library call
runs the handler first, and waits there for the lock.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from time import monotonic
from types import FrameType
from typing import Any, NoReturn

from stepmeter.checkpoint.progress import Progress
from stepmeter.checkpoint.wakeup import Wakeup
from stepmeter.checkpoint.workers import Workers
from stepmeter.engine.console import warn_unbuffered
from stepmeter.engine.frames import current_frames
from stepmeter.engine.helper_thread import call_within
from stepmeter.engine.patches import Patches
from stepmeter.engine.pause import Signalled
from stepmeter.engine.reentry import is_writing_rows
from stepmeter.engine.run import Run

NOTHING_TO_SAVE = "exiting, since no step has begun and there is nothing new to save"
# A repeated signal within this time does not force an exit, since a launcher may forward a signal
# that the process has already received.
_GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.25
# How long to wait for the training thread to run the handler, and then for the summary.
_ANSWER_SECONDS = 2.0
_ENDING_SECONDS = 15.0


class Signals:
    """Create it on all ranks. `is_writing` says whether a background save is running."""

    def __init__(
        self,
        numbers: Collection[int],
        run: Run,
        shield_workers: Callable[[bool], None] | None,
        is_writing: Callable[[], bool] = lambda: False,
    ) -> None:
        self.received: int | None = None
        self._run = run
        self._process = os.getpid()
        self._previous: dict[int, Any] = {}
        self._first_at: dict[int, float] = {}
        self._said: dict[str, object] = {}
        self._lock = threading.RLock()
        self._released = threading.Event()
        self._answered = self._must_exit = self._exiting = False
        self._progress = Progress(run, is_writing, monotonic)
        # Only rank 0 knows the verbosity, and the signal may go to another rank alone.
        self._speaks = bool(run.ranks.sum([run.console.shows("quiet")])[0])
        self._patches = Patches()
        self._shield_workers = shield_workers or Workers(numbers, self._patches).shield
        self._helper: threading.Thread | None = None
        # Python lets no other thread handle signals.
        if threading.current_thread() is threading.main_thread():
            self._wakeup = Wakeup(numbers)
            self._helper = threading.Thread(None, self._watch, "stepmeter-signals", daemon=True)
            self._helper.start()
            for number in numbers:
                self._replace(number, self._handle)
            self._shield_workers(True)

    @property
    def first(self) -> tuple[int, float] | None:
        """The first signal that this rank has received, and when by `time.monotonic`."""
        return next(iter(self._first_at.copy().items()), None)

    def release(self) -> None:
        self._shield_workers(False)
        self._patches.undo()
        if self._helper is None or threading.current_thread() is not threading.main_thread():
            return
        helper, self._helper = self._helper, None
        self._released.set()
        self._wakeup.interrupt()
        helper.join()
        self._wakeup.restore()
        self._wakeup.close()
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def exit(self, number: int, checkpoint: Path | None = None) -> NoReturn:
        """Run the handler that was there before, which may itself end the process, and exit."""
        received, exiting, self._exiting = self.received, self._exiting, True
        if received and not exiting and callable(previous := self._previous.get(received)):
            previous(received, None)
        raise Signalled(number, checkpoint.name if checkpoint else None)

    def _replace(self, number: int, handler: Any) -> None:
        self._previous.setdefault(number, signal.signal(number, handler))

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            # A forked worker inherited this handler, and its pool must be able to end it.
            if number == signal.SIGTERM:
                _take_default_action(number)
            return
        with self._lock:
            self._answered = True
            is_first, self.received = not self._first_at, self.received or number
            now = monotonic()
            if (
                now - self._first_at.setdefault(number, now) > _GRACE_SECONDS
                and not self._must_exit
            ):
                _take_default_action(number)
            if hasattr(signal, "SIGCHLD"):
                # If the signal ended older workers, torch would raise in the middle of the step.
                self._replace(signal.SIGCHLD, lambda number, frame: None)
            self._run.request_save()
            self._wakeup.interrupt()
            if is_first:
                self._announce(number)
                self._write_rows(frame)
        is_over = self._exiting or self._run.has_ended
        if (self._must_exit or not self._progress.has_begun) and not is_over:
            self.exit(number)

    def _announce(self, number: int) -> None:
        if self._run.has_ended:
            plan = "training has already ended, so no further checkpoint is saved"
        elif self._progress.has_begun:
            plan = (
                "saving a checkpoint after this step, then exiting. If training makes no progress "
                f"for {self._progress.timeout_seconds:.0f} s, it exits without one"
            )
        else:
            plan = NOTHING_TO_SAVE
        self._say_once("received", f"received {signal.Signals(number).name}: {plan}")

    def _say_once(self, topic: str, text: str) -> None:
        run = self._run
        # Two threads may come here at once, and `setdefault` is atomic.
        if self._said.setdefault(topic, token := object()) is token and self._speaks:
            warn_unbuffered(f"rank {run.rank} " * (run.plan.world_size > 1) + text)

    def _write_rows(self, frame: FrameType | None) -> None:
        if not self._run.has_ended and not is_writing_rows(frame):
            # An error here would surface in the user's code. It recurs when steps are next logged.
            with contextlib.suppress(Exception):
                self._run.flush()

    def _watch(self) -> None:
        heard_at: dict[int, float] = {}
        insisted = has_written = False
        while not self._released.is_set():
            arrived = self._wakeup.listen(_POLL_SECONDS)
            self._progress.poll()
            now = monotonic()
            # A handler that the script has set since decides for itself, and may call ours.
            ours = [number for number in arrived if signal.getsignal(number) == self._handle]
            for number in ours if heard_at or ours else [*self._first_at]:
                insisted |= now - heard_at.setdefault(number, now) > _GRACE_SECONDS
            if heard_at and not self._released.is_set():
                number, since = next(iter(heard_at.items()))
                if not has_written:
                    has_written = True
                    call_within(_ANSWER_SECONDS, partial(self._announce, number))
                    # Hooks should run in the training thread, so give that thread time to respond.
                    self._released.wait(_POLL_SECONDS)
                    call_within(_ANSWER_SECONDS, self._write_rows_if_unanswered)
                if insisted or not self._progress.has_begun:
                    # The handler exits by itself in these two cases, if it gets to run.
                    self._end_unless_released(number)
                elif not self._exiting and self._progress.is_stuck(since):
                    self._ask_to_exit(number)
                    self._end_unless_released(number)

    def _ask_to_exit(self, number: int) -> None:
        step, seconds = self._run.step, self._progress.timeout_seconds
        text = f"made no progress for {seconds:.0f} s after step {step}: exiting without a save"
        call_within(_ANSWER_SECONDS, partial(self._say_once, "stuck", text))
        self._answered, self._must_exit = False, True
        if hasattr(signal, "pthread_kill"):
            # Unlike `raise_signal`, it also cuts short a sleep or a wait for a lock.
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        else:
            signal.raise_signal(number)

    def _end_unless_released(self, number: int) -> None:
        if self._released.wait(_ANSWER_SECONDS):
            return
        if not self._answered:
            call_within(_ENDING_SECONDS, partial(self._finish_if_unanswered, number))
        if self._answered and self._released.wait(_ENDING_SECONDS):
            return
        os._exit(128 + number)

    def _finish_if_unanswered(self, number: int) -> None:
        self._lock.acquire()
        if self._answered:
            self._lock.release()
        elif not is_writing_rows(frame := _training_frame()):
            # The lock is kept, so that the training thread cannot go on with a finished run.
            self._write_rows(frame)
            self._run.abort(SystemExit(128 + number))
            for stream in (sys.stdout, sys.stderr):
                stream.flush()

    def _write_rows_if_unanswered(self) -> None:
        with self._lock:
            if not self._answered:
                self._write_rows(_training_frame())


def _training_frame() -> FrameType | None:
    return current_frames().get(threading.main_thread().ident or 0)


def _take_default_action(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def signal_named(name: int | str) -> signal.Signals:
    for known in signal.Signals:
        spellings = (known.value, known.name, known.name.removeprefix("SIG"))
        if name in spellings and name is not True and known.name not in ("SIGKILL", "SIGSTOP"):
            return known
    raise ValueError(f'signal must be one that can be caught, such as "SIGUSR1"; got {name!r}')
