"""Names the content that a log had at some moment, so that it can be found again."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_CHUNK_BYTES = 1 << 20


class Piece(NamedTuple):
    """A byte range of a file."""

    path: Path
    start: int
    length: int

    def chunks(self) -> Iterator[bytes]:
        """Yield the range's bytes, as far as the file has them."""
        if self.path.is_file():
            with self.path.open("rb") as file:
                file.seek(self.start)
                left = self.length
                while chunk := file.read(min(_CHUNK_BYTES, left)):
                    left -= len(chunk)
                    yield chunk


class Mark(NamedTuple):
    """A log's length and checksum."""

    length: int = 0
    checksum: int = 0

    def after(self, data: bytes | bytearray) -> "Mark":
        return Mark(self.length + len(data), zlib.crc32(data, self.checksum))

    def after_piece(self, piece: Piece) -> "Mark":
        mark = self
        for chunk in piece.chunks():
            mark = mark.after(chunk)
        return mark

    def starts(self, path: Path) -> bool:
        return Mark().after_piece(Piece(path, 0, self.length)) == self
