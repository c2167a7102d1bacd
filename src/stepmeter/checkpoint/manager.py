"""The checkpoints of a run: which there are, which is being written, and which are to go.

Decisions rest on `saved`, which changes only where all ranks agree on it.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from stepmeter.checkpoint.overlap import Overlap
from stepmeter.checkpoint.retention import Retention, Saved, including, resumable
from stepmeter.checkpoint.room import DiskRoom
from stepmeter.checkpoint.storage import Storage
from stepmeter.checkpoint.trainer_state import Kept, TrainerState
from stepmeter.checkpoint.writer import Outcome, Writer, failure_error
from stepmeter.engine.run import Run

T = TypeVar("T")


@dataclass
class _Write:
    record: Saved
    outcome: Future[Outcome] = field(default_factory=Future)
    blocked_seconds: float = 0.0
    reported: bool = False


class CheckpointManager:
    """Starts each write, waits for its outcome, and tells the trainer and the event log."""

    def __init__(
        self,
        run: Run,
        state: TrainerState,
        retention: Retention,
        saved: Sequence[Saved],
        ranked: bool,
    ) -> None:
        self._run = run
        self._state = state
        self._retention = retention
        self._ranked = ranked
        settings = state.settings
        self.storage = storage = Storage(run.dir, run.directory, settings.suffix, settings.folder)
        self.overlap = Overlap(run, retention)
        self._writer = Writer(run, state, storage, self.overlap)
        self.owes_save = False
        """Whether the last save wrote nothing because the state changed during its copy."""
        self._write: _Write | None = None
        self._was_non_finite = self._has_explained_wait = False
        is_split = settings.in_shards or bool(settings.own_writer_reason and run.plan.sharded)
        self.needs_shared_disk = is_split and not settings.in_shards
        as_folder = is_split or not settings.suffix
        self.saved = run.ranks.on_first(lambda: storage.open(saved, run.plan.checkpoint, as_folder))
        state.point_to(run, self.kept)
        self.room = DiskRoom(run, settings, storage, self._count_to_come)

    @property
    def expected(self) -> list[Saved]:
        """`saved`, and the one that is being written."""
        return self.saved if self._write is None else including(self.saved, self._write.record)

    @property
    def is_writing(self) -> bool:
        return self._write is not None and not self._write.outcome.done()

    @property
    def is_unreported(self) -> bool:
        return self._write is not None and not self._write.reported

    @property
    def is_saving(self) -> bool:
        """Whether a checkpoint, or the news of why there is none, is yet to come."""
        write = self._write
        # Until all ranks have collected a spoiled copy, they do not know that they owe a save.
        is_spoiled = write is not None and write.reported and write.outcome.result().changed
        return self.is_unreported or is_spoiled or self.owes_save

    @property
    def kept(self) -> Kept:
        """As it will be if the write in flight succeeds."""
        saved, path = self.expected, self.storage.path
        last = path(whole[-1]) if (whole := resumable(saved)) else None
        for best in self._retention.best_of(saved):
            return Kept(last, path(best), best.step, best.score, self._ranked)
        return Kept(last, ranked=self._ranked)

    def when_written(self, action: Callable[[], object]) -> None:
        """Call `action` now, or from the writer's thread once the write in flight has ended."""
        if self._write is None:
            action()
        else:
            self._write.outcome.add_done_callback(lambda outcome: action())

    def has_step(self, step: int) -> bool:
        """Whether a resume can start from that step."""
        return any(record.step == step for record in resumable(self.saved))

    def would_be_best(self, record: Saved) -> bool:
        return record in self._retention.best_of(including(self.saved, record))

    def save(self, record: Saved, wait: bool, began: float, is_last: bool = False) -> None:
        """Call it on all ranks. Training has been waiting since `began`."""
        run, settings = self._run, self._state.settings
        self.collect()
        record = self._agree_on_place(record)
        write = self._write = _Write(record)
        self.owes_save &= record.best_only
        if not wait and (reason := settings.own_writer_reason or settings.wait_reason):
            wait = True
            if not self._has_explained_wait:
                self._has_explained_wait = True
                run.message(f"training waits while checkpoints are written, because {reason}")
        self._state.point_to(run, self.kept)
        try:
            released = self._retention.deleted(self.expected)
            write.outcome = self._writer.write(record, released, wait, is_last)
        except BaseException:
            self._write = None
            self._state.point_to(run, self.kept)
            raise
        write.blocked_seconds = time.perf_counter() - began
        if wait:
            self.collect()

    def poll(self) -> None:
        """Act on a write that has ended. It neither waits nor runs a collective."""
        if (write := self._write) is None or write.reported or not write.outcome.done():
            return
        if self._run.plan.world_size == 1:
            self.collect()
        elif self._state.settings.writes:
            self._report(write, outcome := write.outcome.result())
            if outcome.failure or outcome.changed:
                # That brings every rank to `collect`, where all of them raise.
                self._run.request_save()

    def collect(self) -> None:
        """Wait for the write in flight, and raise its error. Call it on all ranks."""
        if self._write is not None:
            self.collect_and_gather(lambda: None)

    def collect_and_gather(self, read: Callable[[], T]) -> list[T]:
        """As `collect`. Its collective also brings each rank's `read()` from after the wait."""
        if (write := self._write) is None:
            return self._run.ranks.gather(read())
        answers = self._run.ranks.gather((write.outcome.result(), read()))
        outcomes = [outcome for outcome, _ in answers]
        unwritten = (each for each in outcomes if each.failure or each.non_finite or each.changed)
        self._conclude(write, outcome := next(unwritten, outcomes[0]))
        if not (outcome.non_finite or outcome.changed):
            self._state.announce(self.storage.path(write.record))
            if self._state.settings.wait_reason and self._state.settings.writes:
                self.storage.adopt_changes(write.record)
        return [value for _, value in answers]

    def close(self, failed: bool) -> None:
        """Let the write in flight end. It runs no collective."""
        self._writer.close()
        if (write := self._write) is not None and write.outcome.done():
            self._conclude(write, write.outcome.result())
        self._write, directory = None, self._run.directory
        if not failed and directory is not None and not directory.history.moves_steps:
            # A kill can fall between the last commit and its pruning.
            with contextlib.suppress(OSError):
                self.storage.delete(self._retention.deleted(self.saved))

    def _agree_on_place(self, record: Saved) -> Saved:
        """One collective brings rank 0's folder and name, and any disk's lack of room."""
        place: tuple[Path, Saved] | Exception = (self.storage.folder, record)
        try:
            place = place if self._run.rank else self.storage.place(record, self.saved)
        except Exception as error:
            place = error
        answers = self._run.ranks.gather((place, self.room.shortage_for_save()))
        if isinstance(place := answers[0][0], Exception):
            raise place
        self.storage.folder, record = place
        self.room.refuse_save(shortage for _, shortage in answers)
        return record

    def _count_to_come(self) -> int:
        """How many more checkpoints than now the disk will hold at once, during a later write."""
        retention = self._retention
        own = [each for each in retention.kept(self.expected) if each.elsewhere is None]
        return max((retention.last or 0) + retention.best * self._ranked - len(own), 0) + 1

    def _conclude(self, write: _Write, outcome: Outcome) -> None:
        self._write = None
        if outcome.rescued_to is not None:
            write.record = write.record._replace(elsewhere=outcome.rescued_to)
            self.saved = including(self.saved, write.record)
        elif outcome.changed:
            self.owes_save = True
            self.overlap.stop_deferring()
        elif not outcome.failure and not outcome.non_finite:
            self.saved = self._retention.kept(including(self.saved, write.record))
        self._state.point_to(self._run, self.kept)
        self._report(write, outcome)
        if outcome.rescued_to is not None:
            path = self.storage.path(write.record)
            self._run.warn(
                f"{outcome.failure} The last checkpoint is {path} instead. Move it soon."
            )
        elif outcome.failure:
            raise failure_error(outcome.failure) from self._writer.error

    def _report(self, write: _Write, outcome: Outcome) -> None:
        reported, write.reported = write.reported, True
        if reported or outcome.failure:
            return
        run, record = self._run, write.record
        if outcome.changed:
            run.warn(
                f"not saving step {record.step}, because something other than an update changed "
                "the optimizer's state while it was copied; a later step is saved in its place, "
                "and training waits for that copy from now on"
            )
        elif not outcome.non_finite:
            run.event(
                "checkpoint",
                step=record.step,
                path=str(self.storage.path(record)),
                seconds=write.blocked_seconds,
                asynchronous=outcome.asynchronous,
                bytes=outcome.size_bytes,
                write_seconds=outcome.write_seconds,
                score=record.score,
            )
        elif not self._was_non_finite:
            run.warn(
                f"not saving step {record.step}, or any other while {outcome.non_finite} is not "
                "finite; earlier checkpoints are kept"
            )
        self._was_non_finite = bool(outcome.non_finite)
