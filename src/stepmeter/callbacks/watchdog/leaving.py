"""Ends a process whose training thread is stuck, with the run's files in order."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from stepmeter.callbacks.notify.outbox import LAST_WAIT_SECONDS
from stepmeter.callbacks.watchdog.diagnosis import running_write
from stepmeter.callbacks.watchdog.processes import kill_workers
from stepmeter.engine.callback import Callback
from stepmeter.engine.helper_thread import call_within
from stepmeter.engine.pause import PAUSED_STATUS
from stepmeter.engine.run import Run
from stepmeter.store.secrets import describe_error

ENDING_SECONDS = 30.0
"""Enough for the engine's wait for the steps in flight, and for `Notify` to deliver."""

_OUTPUT_SECONDS = 5.0
_POLL_SECONDS = 0.1


class Hung(BaseException):
    """Why the run ended. It is not an `Exception`, after which the engine might try to save."""


class _Hold(Callback):
    """Stops a training thread that wakes up from continuing a run that is being ended."""

    def __init__(self, training_thread: int) -> None:
        self._thread = training_thread

    def _hold(self, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == self._thread:
            threading.Event().wait()

    on_epoch_begin = on_step_begin = on_batch_begin = on_before_update = on_step_close = _hold
    on_validation_begin = on_validation_batches_end = checkpoint_due = on_checkpoint = _hold


def leave(
    run: Run,
    text: str,
    training_thread: int,
    write_seconds: float,
    end_is_recorded: threading.Event,
    wait_for_others: Callable[[float], None],
) -> NoReturn:
    """Record the run's end and exit. A checkpoint being written gets `write_seconds` to commit."""
    try:
        # If training wakes up with an error, Python waits for this thread and does not exit.
        threading.Thread(target=threading.Event().wait, daemon=False).start()
        run.add_callback(_Hold(training_thread))
        error, has_ended = Hung(text), run.has_ended
        ending = threading.Thread(target=run.abort, args=(error,), daemon=True)
        ending.start()
        for _ in range(round(write_seconds / _POLL_SECONDS)):
            if not running_write(training_thread):
                break
            time.sleep(_POLL_SECONDS)
        is_stuck = has_ended or running_write(training_thread)
        if end_is_recorded.wait(ENDING_SECONDS / 2 if is_stuck else ENDING_SECONDS):
            ending.join(ENDING_SECONDS)
        else:
            call_within(LAST_WAIT_SECONDS + _OUTPUT_SECONDS, lambda: _record_end(run, error))
        call_within(_OUTPUT_SECONDS, lambda: _flush(run))
        wait_for_others(write_seconds + 2 * ENDING_SECONDS)
        kill_workers(os.getpid())
    finally:
        os._exit(PAUSED_STATUS)


def _record_end(run: Run, error: Hung) -> None:
    """End the run without the engine, when a callback's `on_train_end` is stuck too."""
    run.event(
        "end", cause="interrupted", detail=describe_error(error), wall_seconds=run.wall_seconds
    )


def _flush(run: Run) -> None:
    run.flush()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
