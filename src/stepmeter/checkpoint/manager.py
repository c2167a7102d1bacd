"""The checkpoints of a run: writes them, one at a time, and lets the released ones go.

Decisions rest on `saved`, which changes only where all ranks agree on it.
"""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from stepmeter.checkpoint.finding import CheckpointError
from stepmeter.checkpoint.finite import FiniteCheck
from stepmeter.checkpoint.retention import Retention, Saved, including, resumable
from stepmeter.checkpoint.snapshot import Snapshot
from stepmeter.checkpoint.storage import Storage
from stepmeter.checkpoint.trainer_state import Kept, TrainerState
from stepmeter.checkpoint.weights import live_weights
from stepmeter.engine.run import Run
from stepmeter.store import commit


@dataclass
class _Outcome:
    size_bytes: int = 0
    write_seconds: float = 0.0
    poisoned: str | None = None
    """The name of a non-finite weight."""
    failure: str | None = None
    rescued_to: str | None = None
    """The folder that took a last checkpoint after the failure."""


@dataclass
class _Write:
    record: Saved
    outcome: Future[_Outcome] = field(default_factory=Future)
    blocked_seconds: float = 0.0
    asynchronous: bool = False
    reported: bool = False


class CheckpointManager:
    def __init__(
        self,
        run: Run,
        saver: TrainerState,
        retention: Retention,
        saved: Sequence[Saved],
        ranked: bool,
    ) -> None:
        self._run = run
        self._saver = saver
        self._retention = retention
        self._ranked = ranked
        self._health = FiniteCheck(run.model)
        self._snapshot = Snapshot()
        self._thread = ThreadPoolExecutor(1, "stepmeter-checkpoint")
        self._write: _Write | None = None
        self._cause: Exception | None = None
        self._was_poisoned = False
        self.storage = storage = Storage(run.dir, run.directory, saver.suffix)
        as_folder = not saver.suffix or (saver.uses_own_writer and run.plan.sharded)
        self.saved = run.ranks.on_first(lambda: storage.open(saved, run.plan.checkpoint, as_folder))
        saver.point_to(self.kept(self.saved))

    @property
    def expected(self) -> list[Saved]:
        """`saved`, and the one that is being written."""
        return self.saved if self._write is None else including(self.saved, self._write.record)

    @property
    def is_writing(self) -> bool:
        return self._write is not None and not self._write.outcome.done()

    def kept(self, saved: Sequence[Saved]) -> Kept:
        last = self.storage.path(whole[-1]) if (whole := resumable(saved)) else None
        for best in self._retention.best_of(saved):
            return Kept(last, self.storage.path(best), best.step, best.score, self._ranked)
        return Kept(last, ranked=self._ranked)

    def save(self, record: Saved, wait: bool, began: float, is_last: bool = False) -> None:
        """Call it on all ranks, after `collect`. Training has been waiting since `began`."""
        saver, storage = self._saver, self.storage
        storage.folder, record = self._run.ranks.on_first(lambda: storage.place(record, self.saved))
        write = self._write = _Write(record)
        saver.point_to(self.kept(self.expected))
        try:
            if saver.uses_own_writer:
                write.outcome.set_result(self._write_with_trainer(record))
            else:
                self._start(write, saver.capture(), wait or saver.must_wait, is_last)
        except BaseException:
            self._write = None
            saver.point_to(self.kept(self.saved))
            raise
        write.blocked_seconds = time.perf_counter() - began
        if wait or saver.must_wait or saver.uses_own_writer:
            self.collect()

    def poll(self) -> None:
        """Act on a write that has ended. It neither waits nor runs a collective."""
        if (write := self._write) is None or write.reported or not write.outcome.done():
            return
        if self._run.plan.world_size == 1:
            self.collect()
        elif self._saver.writes:
            self._report(write, outcome := write.outcome.result())
            if outcome.failure:
                # That brings every rank to `collect`, where all of them raise.
                self._run.request_save()

    def collect(self) -> None:
        """Wait for the write in flight, and raise its error. Call it on all ranks."""
        if (write := self._write) is None:
            return
        outcomes = self._run.ranks.gather(write.outcome.result())
        outcome = next((each for each in outcomes if each.failure or each.poisoned), outcomes[0])
        self._conclude(write, outcome)
        if not outcome.poisoned:
            self._saver.announce(self.storage.path(write.record))
            if self._saver.must_wait and self._saver.writes:
                self.storage.adopt_additions(write.record)

    def close(self, failed: bool) -> None:
        """Let the write in flight end. It runs no collective."""
        self._thread.shutdown()
        self._snapshot.release()
        if (write := self._write) is not None and write.outcome.done():
            self._conclude(write, write.outcome.result())
        directory = self._run.directory
        if not failed and directory is not None and not directory.history.moves_steps:
            # A kill can fall between the last commit and its pruning.
            with contextlib.suppress(OSError):
                self.storage.delete(self._retention.deleted(self.saved))

    def _start(self, write: _Write, state: Mapping[str, Any], wait: bool, is_last: bool) -> None:
        if not self._saver.writes:
            write.outcome.set_result(_Outcome())
        elif not wait and (copy := self._snapshot.take(state)) is not None:
            write.asynchronous = True
            write.outcome = self._thread.submit(self._write_state, write.record, copy)
        else:
            if not wait:
                self._run.warn_once(
                    "host memory has no room for a copy, so training waits for saves"
                )
            outcome = self._write_state(write.record, lambda: state)
            if outcome.failure and is_last:
                outcome.rescued_to = self._rescue(write.record, state)
            write.outcome.set_result(outcome)

    def _write_state(self, record: Saved, get_state: Callable[[], Mapping[str, Any]]) -> _Outcome:
        try:
            state = get_state()
            if name := self._health.first_poisoned(self._saver.weights_in(state)):
                return _Outcome(poisoned=name)
            return self._commit(record, partial(self._saver.write, state), can_repeat=True)
        except Exception as error:
            self._cause = error
            return _Outcome(failure=self._explain(record, error))

    def _rescue(self, record: Saved, state: Mapping[str, Any]) -> str | None:
        """An error now would cost the script the trained model, so another disk is tried."""
        folder = None
        try:
            folder = tempfile.mkdtemp(prefix="stepmeter-")
            with commit.staging(target := Path(folder, record.name(self._saver.suffix))) as staged:
                self._saver.write(state, staged)
                commit.seal(staged)
                staged.replace(target)
        except Exception:
            shutil.rmtree(folder or "", ignore_errors=True)
            return None
        return folder

    def _write_with_trainer(self, record: Saved) -> _Outcome:
        ranks, health = self._run.ranks, self._health
        names = ranks.gather(health.first_poisoned(live_weights(self._run.model)))
        if name := next(filter(None, names), None):
            return _Outcome(poisoned=name)

        def write(path: Path) -> None:
            self._saver.write_with_trainer(path)
            # Every rank's share must be there before the rename.
            ranks.gather(None)

        try:
            if self._saver.writes:
                return self._commit(record, write, can_repeat=False)
            write(commit.staging_path(self.storage.path(record)))
        except Exception as error:
            # The other ranks may be inside the trainer's collectives, so they cannot be told.
            raise CheckpointError(self._explain(record, error)) from error
        return _Outcome()

    def _commit(self, record: Saved, write: Callable[[Path], None], can_repeat: bool) -> _Outcome:
        began = time.perf_counter()
        size_bytes = self.storage.commit(record, write, can_repeat)
        self.storage.delete(self._retention.deleted(including(self.saved, record)))
        return _Outcome(size_bytes, time.perf_counter() - began)

    def _conclude(self, write: _Write, outcome: _Outcome) -> None:
        self._write = None
        if outcome.rescued_to is not None:
            write.record = write.record._replace(elsewhere=outcome.rescued_to)
            self.saved = including(self.saved, write.record)
        elif not outcome.failure and not outcome.poisoned:
            self.saved = self._retention.kept(including(self.saved, write.record))
        self._saver.point_to(self.kept(self.saved))
        self._report(write, outcome)
        if outcome.rescued_to is not None:
            path = self.storage.path(write.record)
            self._run.warn(
                f"{outcome.failure} The last checkpoint is {path} instead. Move it soon."
            )
        elif outcome.failure:
            raise CheckpointError(
                f"{outcome.failure} Earlier checkpoints are untouched: remove the cause, and "
                "resume from the latest."
            ) from self._cause

    def _report(self, write: _Write, outcome: _Outcome) -> None:
        reported, write.reported = write.reported, True
        if reported or outcome.failure:
            return
        run, record = self._run, write.record
        if not outcome.poisoned:
            run.event(
                "checkpoint",
                step=record.step,
                path=str(self.storage.path(record)),
                seconds=write.blocked_seconds,
                asynchronous=write.asynchronous,
                bytes=outcome.size_bytes,
                write_seconds=outcome.write_seconds,
                score=record.score,
            )
        elif not self._was_poisoned:
            run.warn(
                f"not saving step {record.step}, or any other while {outcome.poisoned} is not "
                "finite; earlier checkpoints are kept"
            )
        self._was_poisoned = bool(outcome.poisoned)

    def _explain(self, record: Saved, error: Exception) -> str:
        text = f"Could not save {self.storage.path(record)} ({type(error).__name__}: {error})."
        with contextlib.suppress(OSError):
            text += f" Its disk has {shutil.disk_usage(self.storage.folder).free:,} bytes free."
        return text
