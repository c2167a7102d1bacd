"""Puts a run's checkpoints on disk and deletes them, and touches no file that it did not make."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from stepmeter.checkpoint.finding import CheckpointError
from stepmeter.checkpoint.retention import Saved
from stepmeter.store import commit
from stepmeter.store.damage import is_checkpoint
from stepmeter.store.directory import RunDirectory
from stepmeter.store.index import Index, signature


class Storage:
    """The run directory, as a place for checkpoints."""

    def __init__(
        self, folder: Path, directory: RunDirectory | None, suffix: str, trainers: Path | None
    ) -> None:
        """Only rank 0 has the `directory`. `trainers` is where the trainer would save its own."""
        self.folder = folder
        self._directory = directory
        self._suffix = suffix
        is_apart = trainers is not None and trainers.resolve() != folder.resolve()
        self._trainers = trainers.resolve() if trainers and is_apart else None

    def staging_path(self, record: Saved) -> Path:
        return commit.staging_path(self.path(record))

    def path(self, record: Saved) -> Path:
        return Path(record.elsewhere or self.folder, record.name(self._suffix))

    def open(self, saved: Sequence[Saved], resumed: Path | None, as_folder: bool) -> list[Saved]:
        """Check that saves can work here, and give those of `saved` that still exist."""
        assert self._directory is not None
        try:
            commit.probe(self.folder, as_folder)
        except OSError as error:
            raise CheckpointError(
                f"Cannot put a checkpoint in place in {self.folder} ({error}). That takes a disk "
                "which can rename files and folders. Mount gcsfuse with --rename-dir-limit or use "
                "a bucket with a hierarchical namespace, or pass another run_dir to Monitor."
            ) from error
        self._directory.history.take_checkpoints()
        places: list[str | None] = [None] if self._directory.history.continued else []
        homes = (self.folder.resolve(), self._trainers)
        if resumed is not None and not (places and resumed.parent.resolve() in homes):
            places.insert(0, str(resumed.absolute().parent))
        index, found = Index.read(self.folder), []
        for record in saved:
            candidates = [record] if record.elsewhere else []
            candidates += [record._replace(elsewhere=place) for place in places]
            found += [each for each in candidates if self.path(each).exists()][:1]
        return [self._with_owner(record, index) for record in found]

    def place(self, record: Saved, saved: Sequence[Saved]) -> tuple[Path, Saved]:
        """The folder to save in, and `record` with a name that is not someone else's."""
        assert self._directory is not None
        self._directory.take_over()
        # The write itself reports a fault of the disk.
        with contextlib.suppress(OSError):
            self.folder = self._directory.prepare()
            path = self.path(record)
            if path.exists() and is_checkpoint(path) and not record.for_trainer:
                made = Index.read(self.folder).maker_of(path)
                is_this_runs = path in map(self.path, saved)
                if made is None or (made.for_trainer and not is_this_runs):
                    record = record._replace(renamed=True)
        return self.folder, record

    def commit(self, record: Saved, write: Callable[[Path], None], can_repeat: bool) -> int:
        """Write a checkpoint atomically, and return its size in bytes.

        With `can_repeat`, the write is retried if the run directory moved meanwhile.
        """
        moves = self._check_folder()
        try:
            with commit.staging(target := self.path(record)) as staged:
                write(staged)
                size_bytes = commit.seal(staged)
                if self._directory is not None:
                    # The checkpoint refers to the logs up to its step, so sync them first.
                    self._directory.sync()
                if self._check_folder() != moves:
                    raise CheckpointError("the run directory was renamed or removed meanwhile")
                index = Index.read(self.folder)
                index.add(target.name, staged, record.for_trainer)
                index.write(self.folder)
                commit.publish(staged, target)
        except Exception:
            if not can_repeat or self._check_folder() == moves:
                raise
            return self.commit(record, write, can_repeat)
        if record.for_trainer and self._trainers is not None:
            # A script looks for these where the trainer would have put them.
            commit.duplicate(target, self._trainers / Saved(record.step).name(self._suffix))
        return size_bytes

    def rescue(self, record: Saved, write: Callable[[Path], None]) -> str | None:
        """Write to the system's temporary folder. Returns the folder, if that works."""
        folder = ""
        try:
            folder = tempfile.mkdtemp(prefix="stepmeter-")
            with commit.staging(target := Path(folder, record.name(self._suffix))) as staged:
                write(staged)
                commit.seal(staged)
                commit.publish(staged, target)
        except Exception:
            shutil.rmtree(folder, ignore_errors=True)
            return None
        return folder

    def adopt_changes(self, record: Saved) -> None:
        """Record the changes that the trainer's callbacks made to a checkpoint after its save."""
        with contextlib.suppress(OSError):
            index, path = Index.read(self.folder), self.path(record)
            if record.elsewhere is None and path.exists():
                commit.list_files(path)
                index.add(path.name, path, record.for_trainer)
                index.write(self.folder)

    def delete(self, records: Iterable[Saved]) -> None:
        for record in records:
            self._check_folder()
            index, path = Index.read(self.folder), self.path(record)
            made = index.maker_of(path)
            if made is not None and made.for_trainer and self._trainers is not None:
                copy = self._trainers / path.name
                if copy.exists() and signature(copy) in made.signatures:
                    commit.discard(copy)
            if made is not None or index.began_after(path):
                # The Trainer deletes its own folders with whatever they hold.
                commit.discard(path, None if made is None or made.for_trainer else made.files)
            if not path.exists() and path.name in index.made:
                del index.made[path.name]
                index.write(self.folder)

    def _check_folder(self) -> int:
        if self._directory is None:
            return 0
        self.folder = self._directory.prepare()
        return self._directory.moves

    def _with_owner(self, record: Saved, index: Index) -> Saved:
        """Assume that the Trainer asked for a checkpoint folder that the index does not list."""
        is_unknown = not self._suffix and self.path(record).name not in index.made
        return record._replace(for_trainer=True) if is_unknown and not record.elsewhere else record
