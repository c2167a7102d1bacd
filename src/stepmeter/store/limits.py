"""How large and how deep a run's files may be, and JSON that stays within that."""

import itertools
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

MOST_LINE_BYTES = 16_000_000
"""The largest size of a line in any log, and of `summary.json`."""
MOST_HEADER_BYTES = 64_000
MOST_DEPTH = 100
MOST_CONFIG_BYTES = 1_000_000
MOST_CONFIG_VALUES = 50_000

_CUT = "<cut>"
_CHARACTERS_PER_ITEM = 64
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_NO_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))

_Value = TypeVar("_Value")


class LimitError(ValueError):
    """A file is beyond one of the limits."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"{problem}, the most that stepmeter reads. Restore the file if it is damaged, or "
            "move it away if it is not stepmeter's."
        )


def open_regular(path: Path) -> BinaryIO:
    """Open a regular file. A pipe or a device is refused, since reading it might never end."""
    if not path.is_file() and path.exists():
        raise ValueError(f"{path} is not a regular file. Put the run's own file there.")
    return path.open("rb")


def check_lines(content: bytes, path: Path, offset: int) -> None:
    """Raise `LimitError` if a line is too long. `content` starts a line at byte `offset`.

    It scans only about one line per `MOST_LINE_BYTES` of content.
    """
    start = 0
    while len(content) - start > MOST_LINE_BYTES:
        reach = start, start + MOST_LINE_BYTES + 1
        after = content.rfind(b"\n", *reach) + 1 or content.rfind(b"\r", *reach) + 1
        if not after:
            raise LimitError(
                f"{path}: the line at byte {offset + start:,} is longer than "
                f"{MOST_LINE_BYTES / 1e6:g} MB"
            )
        start = after


def is_too_deep(json: bytes) -> bool:
    """Whether JSON, as one value or many lines, nests too deeply. It does not parse or recurse."""
    if b"\\" in json:
        json = json.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = json.translate(_ONE_KIND_OF_BRACKET, _NO_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    for _ in range(MOST_DEPTH):
        if b"[]" not in brackets:
            break
        brackets = brackets.replace(b"[]", b"")
    return b"[]" in brackets or b"[" * (MOST_DEPTH + 1) in brackets


def check_depth(json: bytes, place: object) -> None:
    if is_too_deep(json):
        raise LimitError(f"{place}: the JSON is nested deeper than {MOST_DEPTH} levels")


def read_json(path: Path, kind: type[_Value]) -> _Value:
    """Raises `LimitError`, or msgspec's `DecodeError` for a file that is no `kind`."""
    with open_regular(path) as file:
        content = file.read(MOST_LINE_BYTES + 1)
    if len(content) > MOST_LINE_BYTES:
        raise LimitError(f"{path} is larger than {MOST_LINE_BYTES / 1e6:g} MB")
    check_depth(content, path)
    return msgspec.json.decode(content, type=kind)


def json_line(record: dict[str, Any]) -> bytes:
    """Encode a JSON-safe record as a line, truncating strings, lists and mappings if too long."""
    line, most_items = msgspec.json.encode(record), 4096
    while len(line) >= MOST_LINE_BYTES:
        line = msgspec.json.encode(_cut(record, most_items) | {"cut": True})
        most_items //= 4
    return line + b"\n"


def _cut(value: Any, most_items: int) -> Any:
    if isinstance(value, str) and len(value) > (most := most_items * _CHARACTERS_PER_ITEM):
        return value[:most] + _CUT
    if isinstance(value, dict):
        kept = itertools.islice(value.items(), most_items)
        return {key: _cut(item, most_items) for key, item in kept}
    if isinstance(value, list):
        return [_cut(item, most_items) for item in value[:most_items]]
    return value
