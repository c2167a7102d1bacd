"""Reads `events.jsonl`."""

import codecs
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from stepmeter.store import layout
from stepmeter.store.limits import MOST_LINE_BYTES, check_depth, is_too_deep, open_regular
from stepmeter.store.tail import Tail

Event = dict[str, Any]

TENSOR_KINDS = ("activation", "activation_grad", "weight", "weight_grad")
"""What an `abs_max` record measures."""

_decode = msgspec.json.Decoder(Event).decode
_OPENINGS = ("start", "resume")


class EventReader:
    """Each `read` returns the complete records added since the previous `read`."""

    def __init__(self, path: Path) -> None:
        self.tail = Tail(path)
        self._lines = 0

    def read(self) -> list[Event]:
        events: list[Event] = []
        for block in self.tail.blocks():
            lines = block.splitlines()
            numbered = enumerate(lines, self._lines + 1)
            self._lines += len(lines)
            # One look at a whole block costs far less than one at each line.
            parse, path = _parse_checked if is_too_deep(block) else _parse, self.tail.path
            events += [parse(line, number, path) for number, line in numbered if line.strip()]
        if is_whole_record(self.tail.torn):
            events.append(_parse(self.tail.take(self.tail.torn), self._lines + 1, self.tail.path))
        return events


def is_whole_record(line: bytes) -> bool:
    """Whether a last line without a newline is a complete record.

    A kill may have cut the line short, or an editor may just have dropped the newline.
    """
    if line.rstrip().endswith(b"}") and not is_too_deep(line):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            return bool(_decode(line.removeprefix(codecs.BOM_UTF8)))
    return False


def check_format(path: Path) -> None:
    """Refuse the log of another program, or of a newer stepmeter."""
    if path.is_file():
        for line in Tail(path).read(1).splitlines()[:1]:
            if line.strip():
                _parse_checked(line, 1, path)


def launches(run_dir: Path) -> list[Event]:
    """Return the `start` and `resume` records. The log may be long, truncated or not ours."""
    return events_of_kinds(run_dir, _OPENINGS)


def events_of_kinds(run_dir: Path, kinds: Iterable[str]) -> list[Event]:
    for home in (run_dir / layout.SUBDIRECTORY, run_dir):
        if (path := layout.locate(home, layout.EVENTS)).is_file():
            return list(stream_events(path, kinds))
    return []


def stream_events(
    path: Path, kinds: Iterable[str], most_lines: int | None = None
) -> Iterator[Event]:
    """Yield the events of these kinds, without parsing other lines. A missing file has none."""
    starts = _starts(tuple(kinds))
    with contextlib.suppress(FileNotFoundError), open_regular(path) as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        lines = iter(functools.partial(file.readline, MOST_LINE_BYTES), b"")
        for number, line in enumerate(itertools.islice(lines, most_lines), 1):
            if not line.startswith(starts) or is_too_deep(line):
                continue
            if line.endswith(b"\n") or is_whole_record(line):
                yield _parse(line, number, path)


@functools.cache
def _starts(kinds: tuple[str, ...]) -> tuple[bytes, ...]:
    """Return the line prefixes of these kinds, with and without the space that `json` adds."""
    return tuple(f'{{"kind":{gap}"{kind}",'.encode() for gap in ("", " ") for kind in kinds)


def saved_names(run_dir: Path) -> set[str]:
    """The names of the checkpoints that a log mentions."""
    return {Path(event["path"]).name for event in events_of_kinds(run_dir, ("checkpoint",))}


def attempts(events: Iterable[Event]) -> list[Event]:
    """The `start` and `resume` records."""
    return [event for event in events if event["kind"] in _OPENINGS]


def by_attempt(events: Iterable[Event]) -> list[list[Event]]:
    """The records of each launch, from its `start` or `resume`."""
    groups: list[list[Event]] = []
    for event in events:
        if event["kind"] in _OPENINGS or not groups:
            groups.append([])
        groups[-1].append(event)
    return groups


def of_kept_steps(events: Iterable[Event]) -> list[Event]:
    """Return the events without those of steps that a resume discarded."""
    kept: list[Event] = []
    for opening, *others in by_attempt(events):
        kept = [*(event for event in kept if event["step"] <= opening["step"]), opening, *others]
    return kept


def _parse_checked(line: bytes, number: int, path: Path) -> Event:
    check_depth(line, f"{path}, line {number}")
    return _parse(line, number, path)


def _parse(line: bytes, number: int, path: Path) -> Event:
    try:
        event = _decode(line.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ValueError(f"{path}, line {number}: not a JSON record ({error})") from None
    if (version := event.get("format_version")) not in (None, *range(layout.FORMAT_VERSION + 1)):
        raise ValueError(
            f"{path} has format version {version!r}, and this stepmeter reads up to "
            f"{layout.FORMAT_VERSION}. Upgrade stepmeter."
        )
    if not event.keys() >= {"kind", "time", "step"}:
        raise ValueError(
            f"{path}, line {number}: not a stepmeter record, which has a kind, a time and a step"
        )
    return event
