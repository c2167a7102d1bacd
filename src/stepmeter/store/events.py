"""Reads `events.jsonl`."""

import codecs
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from stepmeter.store import layout
from stepmeter.store.limits import MOST_LINE_BYTES, check_depth, is_too_deep
from stepmeter.store.tail import Tail

Event = dict[str, Any]

TENSOR_KINDS = ("activation", "activation_grad", "weight", "weight_grad")
"""What an `abs_max` record measures."""

_decode = msgspec.json.Decoder(Event).decode
_OPENINGS = ("start", "resume")


class EventReader:
    """Each `read` gives the whole records that the last one did not."""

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
        return events


def check_format(path: Path) -> None:
    """Refuse the log of another program, or of a newer stepmeter."""
    if path.is_file():
        for line in Tail(path).read(1).splitlines()[:1]:
            if line.strip():
                _parse_checked(line, 1, path)


def launches(run_dir: Path) -> list[Event]:
    """The `attempts` of a log that may be long, cut short by a kill, or another program's."""
    return events_of_kinds(run_dir, _OPENINGS)


def events_of_kinds(run_dir: Path, kinds: Iterable[str]) -> list[Event]:
    starts = tuple(f'{{"kind":"{kind}",'.encode() for kind in kinds)
    for home in (run_dir / layout.SUBDIRECTORY, run_dir):
        if (path := layout.locate(home, layout.EVENTS)).is_file():
            with path.open("rb") as file:
                lines = iter(functools.partial(file.readline, MOST_LINE_BYTES), b"")
                ours = (line for line in lines if line.startswith(starts) and line.endswith(b"\n"))
                return [_decode(line) for line in ours if not is_too_deep(line)]
    return []


def saved_names(run_dir: Path) -> set[str]:
    """The names of the checkpoints that a log tells of."""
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
    """Without the records of steps that a resume threw away."""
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
