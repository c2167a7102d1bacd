"""Writes one checkpoint at a time, from a copy of the state in another thread where it can."""

import contextlib
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepmeter.checkpoint.device_copy import StateChangedError
from stepmeter.checkpoint.finding import CheckpointError
from stepmeter.checkpoint.finite_check import FiniteCheck
from stepmeter.checkpoint.overlap import Overlap
from stepmeter.checkpoint.retention import Saved
from stepmeter.checkpoint.sharded.shards import Shards
from stepmeter.checkpoint.storage import Storage
from stepmeter.checkpoint.trainer_state import TrainerState
from stepmeter.checkpoint.weights import live_weights
from stepmeter.engine.run import Run

if TYPE_CHECKING:
    from stepmeter.checkpoint.sharded.writing import ShardWriter


@dataclass
class Outcome:
    """How a write ended. Ranks exchange it, so a failure is text."""

    size_bytes: int = 0
    write_seconds: float = 0.0
    asynchronous: bool = False
    non_finite: str | None = None
    """The name of a non-finite weight, if one prevented the write."""
    failure: str | None = None
    rescued_to: str | None = None
    """The temporary folder that the final checkpoint went to after the failure."""
    changed: bool = False
    """Nothing was written, because the state changed before all of it was copied."""


class Writer:
    """Writes checkpoints. Its thread touches only the snapshot and storage, no live object."""

    def __init__(self, run: Run, state: TrainerState, storage: Storage, snapshot: Overlap) -> None:
        self._run = run
        self._state = state
        self._storage = storage
        self._finite = FiniteCheck(run.model)
        self._snapshot = snapshot
        self._thread = ThreadPoolExecutor(1, "stepmeter-checkpoint")
        self._shard_writer: ShardWriter | None = None
        if state.settings.in_shards:
            from stepmeter.checkpoint.sharded import writing

            self._shard_writer = writing.ShardWriter(run, self._finite)
        self.error: Exception | None = None
        """The cause of this rank's last failure."""

    def write(
        self, record: Saved, released: Sequence[Saved], wait: bool, is_last: bool
    ) -> Future[Outcome]:
        """Commit `record`, and then delete the `released` checkpoints. Call it on all ranks."""
        run, settings = self._run, self._state.settings
        # These formats do not hold the weights by name, so check the live weights instead.
        is_opaque = settings.own_writer_reason or run.plan.deepspeed is not None
        if is_opaque and (name := self._live_non_finite()):
            return _done(Outcome(non_finite=name))
        if settings.own_writer_reason:
            return _done(self._write_with_trainer(record, released))
        capture = self._state.capture_shards if settings.in_shards else self._state.capture
        state: Any = capture(run)
        if not (settings.writes or settings.in_shards):
            return _done(Outcome())
        if not wait:
            if (load_copy := self._snapshot.take(state, record)) is not None:
                return self._thread.submit(self._write_state, record, released, load_copy, True)
            self._run.warn_once("host memory has no room for a copy, so training waits for saves")
        outcome = self._write_state(record, released, lambda: state, False)
        if outcome.failure and is_last and not settings.in_shards:
            # An error now would cost the script the trained model, so another disk is tried.
            outcome.rescued_to = self._storage.rescue(record, partial(self._state.write, state))
        return _done(outcome)

    def close(self) -> None:
        """Let the write in flight end."""
        if self._shard_writer is not None:
            self._shard_writer.close()
        self._thread.shutdown()
        self._snapshot.release()

    def _write_state(
        self,
        record: Saved,
        released: Sequence[Saved],
        get_state: Callable[[], Any],
        asynchronous: bool,
    ) -> Outcome:
        try:
            write = self._write_whole if self._shard_writer is None else self._write_shards
            outcome = write(record, released, get_state)
        except StateChangedError:
            return Outcome(changed=True)
        except Exception as error:
            self.error = error
            return Outcome(failure=self._explain(record, error))
        outcome.asynchronous = asynchronous
        return outcome

    def _write_whole(
        self, record: Saved, released: Sequence[Saved], get_state: Callable[[], Mapping[str, Any]]
    ) -> Outcome:
        state = get_state()
        if name := self._finite.first_non_finite(self._state.weights_in(state)):
            return Outcome(non_finite=name)
        return self._commit(record, released, partial(self._state.write, state), True)

    def _write_shards(
        self, record: Saved, released: Sequence[Saved], get_shards: Callable[[], Shards]
    ) -> Outcome:
        """Write this rank's shards. Rank 0's outcome covers all ranks."""
        assert self._shard_writer is not None
        if self._run.rank:
            self._shard_writer.follow(get_shards)
            return Outcome()
        with self._shard_writer.leading(get_shards) as ranks:
            if name := ranks.first_non_finite():
                return Outcome(non_finite=name)
            return self._commit(record, released, ranks.write, can_repeat=False)

    def _live_non_finite(self) -> str | None:
        name = self._finite.first_non_finite(live_weights(self._run.model))
        return next(filter(None, self._run.ranks.gather(name)), None)

    def _write_with_trainer(self, record: Saved, released: Sequence[Saved]) -> Outcome:
        run = self._run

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
