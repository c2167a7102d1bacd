"""The run directory: one live writer, and nothing of anyone else's overwritten."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from filelock import Timeout

from stepmeter.store import commit, layout
from stepmeter.store.control_files import ControlFolder
from stepmeter.store.files import replace_file
from stepmeter.store.history import History, Origin
from stepmeter.store.lock import DirectoryLock
from stepmeter.store.log import AppendLog, LogWriter
from stepmeter.store.marks import Mark
from stepmeter.store.mirror.url import is_url, shown


class RunDirectoryError(OSError):
    """The run directory cannot be used."""


def local_path(run_dir: str | os.PathLike[str]) -> Path:
    if is_url(text := os.fspath(run_dir)):
        raise ValueError(
            f"The run directory must be on a local or mounted disk, not {shown(text)!r}. "
            'Pass Monitor(run_dir="runs/name"), and the URL as Checkpoint(mirror=...).'
        )
    return Path(run_dir).expanduser()


class RunDirectory:
    """A locked run directory.

    If an earlier run's files have to be moved first, writes wait in memory until `take_over`.
    """

    def __init__(self, path: Path, origin: Origin, warn: Callable[[str], None]) -> None:
        """Lock the directory, and plan to leave in it just the history that leads to `origin`."""
        self.path = path
        """Changes if the directory is renamed or removed."""
        self.moves = 0
        """How many times `path` was found renamed or removed."""
        self._names: dict[str, str | None] = {}
        self._checking = threading.RLock()
        lock = None
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = lock = DirectoryLock(path, warn)
            with replace_file(probe := path / ".stepmeter.probe") as file:
                file.write(b"\n")
            probe.unlink()
            commit.recover(path)
            ControlFolder(path).clear()
            self.history = History(path, origin)
        except Timeout:
            raise RunDirectoryError(
                f"Another live run is writing to {path}. Wait for it to end, or pass another "
                "run_dir to Monitor."
            ) from None
        except OSError as error:
            if lock is not None:
                lock.release()
            raise RunDirectoryError(
                f"Cannot write to the run directory {path} ({error}). Pass a writable run_dir "
                "to Monitor."
            ) from error
        self.is_taken_over = not self.history.moves_anything
        self._writer = LogWriter(self._place, warn, lambda: self._lock.release())
        self.replace = self._writer.replace
        self.flush = self._writer.flush
        self.sync = self._writer.sync
        self.close = self._writer.close

    def take_over(self) -> None:
        """Move the earlier run's files out of the way."""
        self.is_taken_over = True

    def log(self, name: str) -> AppendLog:
        log = self._writer.log(name, self.history.marks.get(name, Mark()))
        if log.is_empty and (header := layout.header(name)):
            log.write(header)
            self.flush()
        return log

    def marks(self, on_disk: bool = False) -> dict[str, list[int]]:
        """Return each log's `Mark`, including buffered data unless `on_disk` is set."""
        marks = self.history.marks | {
            name: log.file.written if on_disk else log.mark()
            for name, log in list(self._writer.logs.items())
        }
        return {name: list(mark) for name, mark in marks.items()}

    def prepare(self) -> Path:
        """The directory, checked to be still ours and ready for this run's files.

        It waits for the disk. Safe to call from any thread.
        """
        with self._checking:
            if not self._lock.is_in(self.path):
                self._relocate()
            if self.is_taken_over:
                self.history.apply(self.path)
                while self.history.notices:
                    self._writer.notices.append(self.history.notices.pop(0))
            return self.path

    def _place(self, name: str) -> Path | None:
        if not (self.is_taken_over or (name == layout.EVENTS and self.history.keeps_events)):
            return None
        folder = self.prepare()
        # A script may put its own summary in the place of ours at any time.
        if name not in self._names or name == self._names[name] == layout.SUMMARY:
            own = self._names[name] = self.history.name_for(name, folder)
            if own != name and layout.is_foreign(folder / name):
                self._writer.notices.append(
                    f"{folder / name} is not stepmeter's, so it stays as it is. The run writes "
                    f"{layout.hidden(name)} instead, which sm.read_run and the command read."
                )
        return None if (own := self._names[name]) is None else folder / own

    def _relocate(self) -> None:
        """Continue in the renamed directory, or lock a new one.

        The old path may be another run's.
        """
        old = self.path
        if (found := self._lock.find_folder()) is not None:
            self.path, what = found, "was renamed"
        else:
            self.path, what = self._lock_anew(), "was removed or taken over"
        self.moves += 1
        self._writer.notices.append(f"{old} {what}. The run continues in {self.path}.")

    def _lock_anew(self) -> Path:
        events, log = layout.locate(self.path, layout.EVENTS), self._writer.logs.get(layout.EVENTS)
        places = [self.path.with_name(f"{self.path.name}-{time.strftime('%Y%m%d-%H%M%S')}")]
        is_used = (self.path / self._lock.name).exists() or (
            events.exists() and not (log is not None and log.file.written.starts(events))
        )
        for place in places if is_used else [self.path, *places]:
            place.mkdir(parents=True, exist_ok=True)
            try:
                lock = DirectoryLock(place)
            except Timeout:
                continue
            old, self._lock = self._lock, lock
            old.release()
            return place
        raise RunDirectoryError(f"another live run is writing to {self.path}")
