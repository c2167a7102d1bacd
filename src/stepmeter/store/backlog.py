"""Holds a log's bytes that are not written yet, in memory or in a temporary file."""

import tempfile
import threading
from pathlib import Path

from stepmeter.store import layout

_CHUNK_BYTES = 4 << 20


class Backlog:
    """One thread appends to `chunks`, and another takes from the front. Either may `spill`."""

    def __init__(self, name: str) -> None:
        self.chunks: list[bytearray] = []
        self.path: Path | None = None
        """The file that holds the older part, if any."""
        self._name = layout.usual(name)
        self._start = self._end = 0
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self.chunks or self.path)

    @property
    def memory_bytes(self) -> int:
        return sum(map(len, self.chunks.copy()))

    def first(self) -> bytes | bytearray:
        with self._lock:
            if self.path is None:
                return self.chunks[0]
            with self.path.open("rb") as file:
                file.seek(self._start)
                return file.read(min(_CHUNK_BYTES, self._end - self._start))

    def drop(self, count: int) -> None:
        """Remove the `count` bytes that `first` returned, once they have been written."""
        with self._lock:
            if self.path is None:
                del self.chunks[:1]
                return
            self._start += count
            if self._start >= self._end:
                self._remove_file()

    def spill(self) -> Path:
        """Move the chunks to a private temporary file, under a header if it is a CSV."""
        with self._lock:
            chunks, header = self.chunks.copy(), layout.header(self._name)
            is_new = self.path is None
            if self.path is None:
                self.path = Path(tempfile.mkdtemp(prefix="stepmeter-")) / self._name
                self._start = self._end = 0
            try:
                with self.path.open("ab") as file:
                    file.truncate(self._end)
                    if is_new and not chunks[0].startswith(header):
                        self._start = file.write(header)
                    file.writelines(chunks)
            except OSError:
                if is_new:
                    self._remove_file()
                raise
            self._end = self.path.stat().st_size
            del self.chunks[: len(chunks)]
            return self.path

    def clear(self) -> None:
        with self._lock:
            self.chunks.clear()
            self._remove_file()

    def _remove_file(self) -> None:
        path, self.path = self.path, None
        if path is not None:
            path.unlink(missing_ok=True)
            path.parent.rmdir()
