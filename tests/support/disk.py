"""A disk under the logs that can fill up or freeze."""

import errno
import tempfile
import threading
from pathlib import Path

from stepmeter.store import log_file


class Disk:
    """`room` is the bytes that it still takes, or `None` for any number."""

    def __init__(self, monkeypatch, temporary_folder, names=("steps.csv",)):
        self.room = None
        self.thawed = threading.Event()
        self.thawed.set()
        self.is_stuck = False
        opened = log_file._open
        monkeypatch.setattr(
            log_file,
            "_open",
            lambda path: _File(self, opened(path)) if path.name in names else opened(path),
        )
        self.temporary_folder = Path(temporary_folder)
        self.temporary_folder.mkdir(exist_ok=True)
        monkeypatch.setattr(tempfile, "tempdir", str(temporary_folder))

    def rescued(self):
        return sorted(self.temporary_folder.glob("stepmeter-*/*"))


class _File:
    def __init__(self, disk, file):
        self._disk, self._file = disk, file

    def write(self, data):
        disk = self._disk
        disk.is_stuck = not disk.thawed.is_set()
        disk.thawed.wait()
        if disk.room is None:
            return self._file.write(data)
        if not disk.room:
            raise OSError(errno.ENOSPC, "No space left on device")
        count = self._file.write(data[: disk.room])
        disk.room -= count
        return count

    def __getattr__(self, name):
        return getattr(self._file, name)
