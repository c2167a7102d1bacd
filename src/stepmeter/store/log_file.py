"""The file behind a log, which others may remove, replace or write to under a live run."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from stepmeter.store import layout
from stepmeter.store.files import replace_file
from stepmeter.store.marks import Mark

_CHUNK_BYTES = 1 << 20


class LogFile:
    """Appends to a log's file, but never to one that someone else has changed."""

    def __init__(self, mark: Mark, warn: Callable[[str], None]) -> None:
        self.written = mark
        self._warn = warn
        self._file: io.FileIO | None = None
        self._name = ""
        self._given_up = False

    @property
    def is_to_be_opened(self) -> bool:
        """Whether the file has earlier rows but is not open yet, so deleting it would lose them."""
        return self._file is None and bool(self.written.length)

    def append(self, path: Path, data: bytes | bytearray) -> None:
        """Append all of `data` or none of it. `path` may be in another folder than last time."""
        was_removed = self.is_to_be_opened and not os.path.lexists(path)
        if self._file is None:
            self._name = path.name
            self._file = _open(path)
        if not self._given_up:
            self._check(self._file, path.with_name(self._name), was_removed)
        if self._given_up:
            return
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                self._file.truncate(self.written.length)
            raise
        self.written = self.written.after(data)

    def sync(self) -> None:
        # The file may be closed meanwhile, and a log's fault must not fail a checkpoint.
        with contextlib.suppress(OSError, ValueError):
            if (file := self._file) is not None:
                os.fsync(file.fileno())

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _check(self, file: io.FileIO, path: Path, was_removed: bool) -> None:
        ours, is_removed = os.fstat(file.fileno()), was_removed or not os.path.lexists(path)
        if not is_removed and os.path.samestat(ours, path.lstat()):
            is_whole = ours.st_size == self.written.length
            if is_whole and not (ours.st_size and layout.is_foreign(path)):
                return
        if not is_removed and path.name == layout.METRICS:
            self._given_up = True
            copy = layout.hidden(path.name)
            self._warn(f"something else writes {path} too. stepmeter now writes to {copy}.")
            return
        target = path if is_removed else path.with_name(layout.hidden(path.name))
        is_whole = self._copy_rows(file, target)
        cause = f"{path} was removed" if is_removed else f"something else writes {path} too"
        lost = "its earlier rows" if was_removed else "the rows that were overwritten"
        rows = "with all its rows" if is_whole else f"without {lost}"
        self._warn(f"{cause}. The log continues in {target}, {rows}.")

    def _copy_rows(self, file: io.FileIO, target: Path) -> bool:
        """Copy the rows to `target` and continue there. Returns whether they were intact.

        They are read from the open file, which keeps its content when it is removed or replaced.
        """
        found = Mark()
        for chunk in self._rows(file):
            found = found.after(chunk)
        is_whole, header = found == self.written, layout.header(target.name)
        with replace_file(target) as copy:
            copy.writelines(self._rows(file) if is_whole else [header])
        self._file, self._name = _open(target), target.name
        self.written = found if is_whole else Mark().after(header)
        file.close()
        return is_whole

    def _rows(self, file: io.FileIO) -> Iterator[bytes]:
        file.seek(0)
        while chunk := file.read(min(_CHUNK_BYTES, self.written.length - file.tell())):
            yield chunk


def _open(path: Path) -> io.FileIO:
    if path.is_symlink():
        path.unlink()
    return path.open("a+b", buffering=0)
