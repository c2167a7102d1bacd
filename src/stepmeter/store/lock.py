"""One live writer for each run directory."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from stepmeter.store import layout

# Long enough for the kernel to finish with a process that has just been killed.
_WAIT_SECONDS = 1.0
LEASE_SECONDS = 15.0


def is_locked(run_dir: Path) -> bool | None:
    """Whether a live run holds the lock, or `None` if that is unknown.

    It needs no write permission and creates nothing. It holds a shared lock for a moment, which a
    starting run waits out.
    """
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        file = os.open(run_dir / layout.LOCK, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_UN)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError) or None
    finally:
        os.close(file)
    return False


def has_fresh_lease(run_dir: Path) -> bool:
    try:
        return abs(time.time() - (run_dir / layout.LEASE).stat().st_mtime) < LEASE_SECONDS
    except OSError:
        return False


class DirectoryLock:
    """Held from creation until `release`. Raises `Timeout` if a live run holds it."""

    def __init__(self, run_dir: Path, warn: Callable[[str], None] = lambda text: None) -> None:
        self.name = layout.LOCK
        self._lock: BaseFileLock
        try:
            self._lock = FileLock(run_dir / self.name, thread_local=False, fallback_to_soft=False)
            self._lock.acquire(_WAIT_SECONDS)
        except Timeout:
            raise
        except OSError:
            self._take_lease(run_dir, warn)
        self._file = (run_dir / self.name).stat()

    def is_in(self, folder: Path) -> bool:
        try:
            return os.path.samestat(self._file, (folder / self.name).stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def find_folder(self) -> Path | None:
        """Where the directory is now, after it was renamed or moved."""
        paths = (Path(file.path) for file in psutil.Process().open_files())
        return next((p.parent for p in paths if p.name == self.name and self.is_in(p.parent)), None)

    def release(self) -> None:
        self._lock.release()

    def _take_lease(self, run_dir: Path, warn: Callable[[str], None]) -> None:
        """Use a lease on a file system without `flock`. It expires unless its holder renews it."""
        self.name = layout.LEASE
        self._lock = SoftFileLease(
            run_dir / self.name, lease_duration=LEASE_SECONDS, thread_local=False
        )
        try:
            self._lock.acquire(min(_WAIT_SECONDS, LEASE_SECONDS / 2))
        except Timeout:
            warn(f"waiting {LEASE_SECONDS:.0f} s to see whether the last run in {run_dir} is alive")
            self._lock.acquire(LEASE_SECONDS + _WAIT_SECONDS)
