"""The end of a run: its last rows, its last hooks and events, and closing its files."""

import time
from collections.abc import Callable
from typing import Any

from stepmeter.engine.adapter import Adapter
from stepmeter.engine.learning_rates import LearningRates
from stepmeter.engine.pause import Paused
from stepmeter.engine.recorder import Recorder
from stepmeter.engine.run import RunParts
from stepmeter.records.types import Ending
from stepmeter.store.secrets import describe_error

_WAIT_AFTER_ERROR_SECONDS = 10.0


class Closing:
    """Runs every shutdown action even if an earlier one failed, and reports failures last."""

    def __init__(self, parts: RunParts, recorder: Recorder, learning_rates: LearningRates) -> None:
        self._parts = parts
        self._recorder = recorder
        self._learning_rates = learning_rates
        self._failures: list[BaseException] = []

    @property
    def failure(self) -> BaseException | None:
        """The first failure so far."""
        return next(iter(self._failures), None)

    def attempt(self, action: Callable[..., object], *args: Any) -> None:
        try:
            action(*args)
        except BaseException as failure:
            self._failures.append(failure)

    def deliver_after_error(self) -> None:
        """Deliver every completed step that can still be had, without hanging on a lost rank."""
        recorder, read_back = self._recorder, self._recorder.read_back
        # Every rank that applied the last update also sends that step's metrics, here or in the
        # usual way.
        self.attempt(recorder.end_step)

        def receive() -> None:
            while read_back.in_flight and read_back.next_arrives_within(_WAIT_AFTER_ERROR_SECONDS):
                recorder.receive()

        self.attempt(receive)
        for _ in range(len(recorder.delivery.arrived)):
            self.attempt(recorder.delivery.deliver)
        if not read_back.in_flight:
            self.attempt(recorder.deliver_loose_scalars)

    def close(self, ending: Ending, is_clean: bool) -> None:
        """`is_clean` says that no exception has ended the run."""
        parts, status = self._parts, self._parts.status
        status.has_ended = True
        self._learning_rates.restore()
        self._recorder.charge_pause()
        status.totals.wall_seconds = status.wall_seconds
        # Flush first, so that any warnings from flushing reach the event log.
        self.attempt(self._recorder.flush, True)
        for hook in parts.hooks.train_end:
            self.attempt(hook, ending)
        # A run whose last write or `restore_best` fails has not finished.
        if is_clean and isinstance(self.failure, Exception):
            ending = ending_by(self.failure)
        end = {"kind": "end", "time": time.time(), "step": status.step, "cause": ending.cause}
        end |= {"detail": ending.detail, "wall_seconds": status.wall_seconds}
        # Callbacks release their resources on this event, so each must get it, even after Ctrl-C.
        for hook in parts.hooks.event:
            self.attempt(hook, end)
        if status.directory is not None:
            if is_clean and not status.directory.history.moves_steps:
                status.directory.take_over()
            self.attempt(status.directory.close)
        parts.helper_thread.stop()
        if ending.cause == "paused":
            # Wait for all ranks: a launcher kills them when the first exits, and rank 0 has to
            # finish the logs.
            self.attempt(parts.ranks.sum, [0.0])

    def report_failures(self, raise_first: bool) -> None:
        raised = self._failures.pop(0) if self._failures and raise_first else None
        for failure in self._failures:
            self._parts.console.warn(f"while ending the run: {failure!r}")
        if raised is not None:
            raise raised


def ending_by(error: BaseException) -> Ending:
    if isinstance(error, Paused):
        return Ending("paused", error.reason)
    if isinstance(error, Exception):
        return Ending("failed", describe_error(error), error)
    return Ending("interrupted", describe_error(error), error)


def ending_without_error(stop_reason: str | None, adapter: Adapter) -> Ending:
    if stop_reason is not None:
        return Ending("stopped", stop_reason)
    if adapter.stopped_early:
        return Ending("stopped", "the trainer or the script ended it early")
    return Ending("finished")
