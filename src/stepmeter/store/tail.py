"""Reads the whole lines that a log has gained."""

from collections.abc import Iterator
from pathlib import Path

from stepmeter.store.limits import MOST_LINE_BYTES, check_lines, open_regular

_COMPARED_BYTES = 256
_BLOCK_BYTES = 1024 * 1024


class Tail:
    """Reads a growing file from `offset`, in whole lines. A missing file counts as empty."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset
        self.torn = b""
        """What followed the last line end at the last `read`."""
        self._last_bytes = b""

    def blocks(self) -> Iterator[bytes]:
        """All the new lines, some at a time."""
        while block := self.read(_BLOCK_BYTES):
            yield block

    def read(self, about_bytes: int) -> bytes:
        """The new lines that start within `about_bytes`."""
        content = self._from(self.offset, about_bytes, MOST_LINE_BYTES + 1)
        check_lines(content, self.path, self.offset)
        end = content.rfind(b"\n") + 1
        end = content.rfind(b"\r", end) + 1 or end
        lines, self.torn = content[:end], content[end:]
        return self.take(lines)

    def take(self, content: bytes) -> bytes:
        """Count the next bytes of the file as read."""
        self.offset += len(content)
        self._last_bytes = (self._last_bytes + content[-_COMPARED_BYTES:])[-_COMPARED_BYTES:]
        return content

    def was_rewound(self) -> bool:
        """Whether what was read is gone, as after a resume or a fresh start."""
        length = len(self._last_bytes)
        return self._from(self.offset - length, length) != self._last_bytes

    def _from(self, offset: int, count: int, to_end_line: int = 0) -> bytes:
        """Read `count` bytes at `offset`, and up to `to_end_line` more to finish the line."""
        try:
            with open_regular(self.path) as file:
                file.seek(offset + count)
                count += len(file.readline(to_end_line))
                file.seek(offset)
                return file.read(count)
        except FileNotFoundError:
            return b""
