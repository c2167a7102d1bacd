"""The saved batches of a run, kept within their cap by all ranks together."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stepmeter.callbacks.batch_files import write_batch_file
from stepmeter.callbacks.spike_guard.batches.choosing import SavedFile, within_cap
from stepmeter.engine.run import Run
from stepmeter.store import layout, spike_files
from stepmeter.store.files import own_folder

Gather = Callable[[Any], list[Any]]


class Outcome(NamedTuple):
    saved: list[int]
    """The ranks whose file was written."""
    over_cap: list[SavedFile]
    """The files, new or old, for which there was no room."""
    errors: dict[int, str]


class SpikeFolder:
    """Tracks the saved files by listing them, since a killed launch saved some after its state."""

    def __init__(self, run: Run, max_files: int, max_bytes: int) -> None:
        self._run = run
        self._cap = max_files, max_bytes
        self._files: set[SavedFile] | None = None
        if run.rank == 0:
            for leftover in (run.dir / layout.SPIKES).glob(".stepmeter-*.tmp"):
                _unlink(leftover)

    @property
    def step_count(self) -> int:
        return len({file.step for file in self._files or ()})

    def save(self, new: Sequence[SavedFile], contents: Sequence[bytes], gather: Gather) -> Outcome:
        """Save one step. `new` lists all ranks' files, and `contents` is this rank's data."""
        if self._files is None:
            self._move_earlier_run()
            gather(None)  # No rank is to list the files before they have moved.
            self._files = set().union(*gather(self._read()))
        steps = {file.step for file in new}
        candidates = {file for file in self._files if file.step not in steps}.union(new)
        kept = within_cap(candidates, *self._cap)
        written = [file for file in new if file in kept]
        replaced = {(file.step, file.rank) for file in written}
        # Every rank tries, since an earlier launch may have had its ranks on other machines.
        for file in self._files - kept:
            if (file.step, file.rank) not in replaced:
                self._delete(file)
        own = next((file for file in written if file.rank == self._run.rank), None)
        results = gather(own and self._write(own, contents))
        errors = {rank: error for rank, error in enumerate(results) if error}
        self._files = kept - {file for file in written if file.rank in errors}
        saved = [file.rank for file in written if file.rank not in errors]
        return Outcome(saved, sorted(candidates - kept), errors)

    def _move_earlier_run(self) -> None:
        """Move an earlier run's files away now, or the log's thread would move new ones too."""
        with contextlib.suppress(OSError):
            if (directory := self._run.directory) is not None:
                directory.take_over()
                directory.prepare()
            self._run.dir.mkdir(parents=True, exist_ok=True)
            own_folder(self._run.dir / layout.SPIKES)

    def _read(self) -> set[SavedFile]:
        files = set()
        for step, rank in spike_files.saved_in(self._run.dir):
            # A file whose description is missing after a kill has ratio 0, so it is deleted first.
            file = SavedFile(step, rank, 0, 0, 0.0)
            with contextlib.suppress(OSError, ValueError):
                found = filter(Path.exists, self._paths(file))
                file = file._replace(size_bytes=sum(path.stat().st_size for path in found))
                record = spike_files.read(self._run.dir, step, rank)
                file = file._replace(burst=record.burst, ratio=record.ratio)
            files.add(file)
        return files

    def _write(self, file: SavedFile, contents: Sequence[bytes]) -> str | None:
        self._delete(file)
        for path, content in zip(self._paths(file), contents, strict=True):
            if error := write_batch_file(path, content):
                self._delete(file)
                return error
        return None

    def _delete(self, file: SavedFile) -> None:
        for path in reversed(self._paths(file)):
            _unlink(path)

    def _paths(self, file: SavedFile) -> tuple[Path, Path]:
        return spike_files.paths(self._run.dir, file.step, file.rank)


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
