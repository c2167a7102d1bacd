"""Writes one checkpoint at a time, from a copy of the state in another thread where it can."""

import contextlib
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from stepmeter.checkpoint.device_copy import StateChangedError
from stepmeter.checkpoint.finding import CheckpointError
from stepmeter.checkpoint.finite_check import FiniteCheck
from stepmeter.checkpoint.overlap import Overlap
from stepmeter.checkpoint.retention import Saved
from stepmeter.checkpoint.storage import Storage
from stepmeter.checkpoint.trainer_state import TrainerState
from stepmeter.checkpoint.weights import live_weights
from stepmeter.engine.run import Run


@dataclass
class Outcome:
    """How a write ended. Ranks exchange it, so a failure is text."""

    size_bytes: int = 0
    write_seconds: float = 0.0
    asynchronous: bool = False
    non_finite: str | None = None
    """The name of a weight for which nothing was written."""
    failure: str | None = None
    rescued_to: str | None = None
    """The folder that took a last checkpoint after the failure."""
    changed: bool = False
    """Nothing was written, because the state changed before all of it was copied."""


class Writer:
    """The thread touches only the snapshot and the storage, never a live object."""

    def __init__(self, run: Run, state: TrainerState, storage: Storage, snapshot: Overlap) -> None:
        self._run = run
        self._state = state
        self._storage = storage
        self._finite = FiniteCheck(run.model)
        self._snapshot = snapshot
        self._thread = ThreadPoolExecutor(1, "stepmeter-checkpoint")
        self.error: Exception | None = None
        """The cause of this rank's last failure."""

    def write(
        self, record: Saved, released: Sequence[Saved], wait: bool, is_last: bool
    ) -> Future[Outcome]:
        """Commit `record`, and then delete the `released` checkpoints. Call it on all ranks."""
        if self._state.settings.own_writer_reason:
            return _done(self._write_with_trainer(record, released))
        state = self._state.capture(self._run)
        if not self._state.settings.writes:
            return _done(Outcome())
        if not wait:
            if (load_copy := self._snapshot.take(state, record)) is not None:
                return self._thread.submit(self._write_state, record, released, load_copy, True)
            self._run.warn_once("host memory has no room for a copy, so training waits for saves")
        outcome = self._write_state(record, released, lambda: state, False)
        if outcome.failure and is_last:
            # An error now would cost the script the trained model, so another disk is tried.
            outcome.rescued_to = self._storage.rescue(record, partial(self._state.write, state))
        return _done(outcome)

    def close(self) -> None:
        """Let the write in flight end."""
        self._thread.shutdown()
        self._snapshot.release()

    def _write_state(
        self,
        record: Saved,
        released: Sequence[Saved],
        get_state: Callable[[], Mapping[str, Any]],
        asynchronous: bool,
    ) -> Outcome:
        try:
            state = get_state()
            if name := self._finite.first_non_finite(self._state.weights_in(state)):
                return Outcome(non_finite=name)
            outcome = self._commit(record, released, partial(self._state.write, state), True)
        except StateChangedError:
            return Outcome(changed=True)
        except Exception as error:
            self.error = error
            return Outcome(failure=self._explain(record, error))
        outcome.asynchronous = asynchronous
        return outcome

    def _write_with_trainer(self, record: Saved, released: Sequence[Saved]) -> Outcome:
        run = self._run
        names = run.ranks.gather(self._finite.first_non_finite(live_weights(run.model)))
        if name := next(filter(None, names), None):
            return Outcome(non_finite=name)

        def write(path: Path) -> None:
            self._state.write_with_trainer(run, path)
            # Every rank's share must be there before the rename.
            run.ranks.gather(None)

        try:
            if self._state.settings.writes:
                return self._commit(record, released, write, can_repeat=False)
            write(self._storage.staging_path(record))
        except Exception as error:
            # The other ranks may be inside the trainer's collectives, so they cannot be told.
            raise failure_error(self._explain(record, error)) from error
        return Outcome()

    def _commit(
        self,
        record: Saved,
        released: Sequence[Saved],
        write: Callable[[Path], None],
        can_repeat: bool,
    ) -> Outcome:
        began = time.perf_counter()
        size_bytes = self._storage.commit(record, write, can_repeat)
        self._storage.delete(released)
        return Outcome(size_bytes, time.perf_counter() - began)

    def _explain(self, record: Saved, error: Exception) -> str:
        text = f"Could not save {self._storage.path(record)} ({type(error).__name__}: {error})."
        with contextlib.suppress(OSError):
            text += f" Its disk has {shutil.disk_usage(self._storage.folder).free:,} bytes free."
        return text


def failure_error(failure: str) -> CheckpointError:
    return CheckpointError(
        f"{failure} Earlier checkpoints are untouched: remove the cause, and resume from the "
        "latest."
    )


def _done(outcome: Outcome) -> Future[Outcome]:
    future: Future[Outcome] = Future()
    future.set_result(outcome)
    return future
