"""Ends a process whose training thread is stuck, with the run's files in order."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from stepmeter.callbacks.watchdog.diagnosis import running_write
from stepmeter.callbacks.watchdog.processes import kill_workers
from stepmeter.engine.callback import Callback
from stepmeter.engine.helper_thread import call_within
from stepmeter.engine.pause import PAUSED_STATUS
from stepmeter.engine.run import Run
from stepmeter.store.secrets import describe_error

ENDING_SECONDS = 30.0
"""Enough for the engine's wait for the steps in flight, and for `Notify` to deliver."""

_LAST_WORDS_SECONDS = 5.0


class HangExit(BaseException):
    """Why the run ended. It is no `Exception`, after which the engine might try to save."""


class _Hold(Callback):
    """Keeps a training thread that wakes up from going on with a run that is being ended."""

    def __init__(self, training_thread: int) -> None:
        self._thread = training_thread

    def _hold(self, *_: Any) -> Any:
        if threading.get_ident() == self._thread:
            threading.Event().wait()

    on_epoch_begin = on_step_begin = on_batch_begin = on_before_update = on_step_close = _hold
    on_validation_begin = on_validation_batches_end = checkpoint_due = _hold


def leave(
    run: Run, text: str, training_thread: int, write_seconds: float, meet: Callable[[float], None]
) -> NoReturn:
    """A checkpoint that is being written gets `write_seconds`. `meet` waits for the other ranks."""
    try:
        run.add_callback(_Hold(training_thread))
        if not run.has_ended:
            _end_run(run, HangExit(text), training_thread, write_seconds)
        call_within(_LAST_WORDS_SECONDS, lambda: _record_end(run, HangExit(text)))
        meet(write_seconds + 2 * ENDING_SECONDS)
        kill_workers(os.getpid())
    finally:
        os._exit(PAUSED_STATUS)


def _end_run(run: Run, error: HangExit, training_thread: int, write_seconds: float) -> None:
    ending = threading.Thread(target=run.abort, args=(error,), daemon=True)
    ending.start()
    for _ in range(round(write_seconds * 10)):
        if running_write(training_thread):
            ending.join(0.1)
    ending.join(ENDING_SECONDS)


def _record_end(run: Run, error: HangExit) -> None:
    """For a run that is stuck in a callback's `on_train_end`. A closed log ignores this."""
    run.event(
        "end", cause="interrupted", detail=describe_error(error), wall_seconds=run.wall_seconds
    )
    run.flush()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
