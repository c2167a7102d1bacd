"""Writes a run as a timeline in the Trace Event Format, which Perfetto opens.

Times are whole microseconds from the run's start. Slices on one track must nest or stay apart.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from stepmeter.analysis.notes import is_notable, note
from stepmeter.analysis.reading import StoredRun
from stepmeter.analysis.rows import TIME_COLUMNS, part_times
from stepmeter.store.events import Event, by_attempt
from stepmeter.store.files import replace_file
from stepmeter.store.mirror.copies import name_of
from stepmeter.store.tables import floats
from stepmeter.text import printable

_FILE = "timeline.json"
_CHUNK_ROWS = 2**14
_TRACKS = (
    *("attempts", "steps", "lost steps", "slow steps", "hangs", "validations", "saves"),
    *("background writes", "events"),
)
_STEPS_TRACK = f'"ph":"X","pid":1,"tid":{_TRACKS.index("steps") + 2}'


class _Slice(NamedTuple):
    """An interval on a track, in Unix seconds. Without an end it is an instant."""

    track: str
    name: str
    start: float
    end: float | None
    fields: dict[str, Any]


def to_trace(stored: StoredRun, folder: Path) -> Path:
    """Write the timeline in chunks, so that only the steps' times are held in memory."""
    run = StoredRun(stored.path, TIME_COLUMNS)
    steps = _Steps(run.steps)
    attempts = by_attempt(run.events)
    limits = [*(events[0]["time"] for events in attempts[1:]), math.inf]
    slices = [
        each
        for number, (events, limit) in enumerate(zip(attempts, limits, strict=False), 1)
        for each in _Attempt(events, limit, steps).slices(number)
    ]
    origin = min([*steps.starts[:1], *(each.start for each in slices)], default=0.0)
    folder.mkdir(parents=True, exist_ok=True)
    with replace_file(folder / _FILE) as file:
        file.write(b'{"displayTimeUnit":"ms","traceEvents":[\n')
        file.write(b",\n".join(map(msgspec.json.encode, _sparse(run, slices, origin))))
        for first in range(0, len(run.steps), _CHUNK_ROWS):
            file.write(steps.records(slice(first, first + _CHUNK_ROWS), origin).encode())
        file.write(b"\n]}\n")
    return folder / _FILE


class _Steps:
    """Where each row of `steps.csv` lies in time."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self._rows = rows
        self.numbers, self.stamps = rows["step"].to_numpy(), floats(rows["time"])
        seconds = floats(rows["step_ms"]) / 1e3
        # The host takes a step's timestamp before the GPU has run it, and the GPU runs steps one
        # after another, so move the ends later until no steps overlap.
        sums = seconds.cumsum()
        self.ends = sums + np.maximum.accumulate(self.stamps - sums)
        self.starts = self.ends - seconds

    def records(self, chunk: slice, origin: float) -> str:
        """The steps, and within each the sum of every part. Each record follows a comma."""
        rows = self._rows[chunk]
        ends = np.rint((self.ends[chunk] - origin) * 1e6).astype(np.int64)
        before = round((self.ends[chunk.start - 1] - origin) * 1e6) if chunk.start else 0
        starts = np.rint((self.starts[chunk] - origin) * 1e6).astype(np.int64)
        # Rounding must not make a step begin before the last has ended.
        starts = np.minimum(np.maximum(starts, np.append(before, ends[:-1])), ends)
        columns = [
            [
                f',\n{{"name":"step",{_STEPS_TRACK},"ts":{start},"dur":{end - start},'
                f'"args":{{"step":{step}}}}}'
                for step, start, end in zip(
                    rows["step"].tolist(), starts.tolist(), ends.tolist(), strict=True
                )
            ]
        ]
        parts = part_times(rows)
        # `other` time is spread over a step, but most of it precedes `data`, so it is drawn first.
        for part in sorted(parts, key=lambda part: (part != "other", part != "data")):
            wanted = np.rint(np.nan_to_num(parts[part]) * 1e3).astype(np.int64)
            lengths = np.clip(wanted, 0, ends - starts)
            columns.append(
                [
                    f',\n{{"name":"{part}",{_STEPS_TRACK},"ts":{start},"dur":{length}}}'
                    if length
                    else ""
                    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True)
                ]
            )
            starts = starts + lengths
        return "".join(map("".join, zip(*columns, strict=True)))


class _Attempt:
    """One launch. The next began at `limit`, and may have discarded some of this one's rows."""

    def __init__(self, events: list[Event], limit: float, steps: _Steps) -> None:
        self._events, self._steps = events, steps
        self._began = events[0]["time"]
        self._places = np.flatnonzero((steps.stamps >= self._began) & (steps.stamps < limit))
        self._numbers = steps.numbers[self._places]
        self._kept_until = max([self._began, *steps.ends[self._places[-1:]]])
        self._ended = max(self._kept_until, *(event["time"] for event in events))
        self._was_resumed = limit < math.inf
        self._validated: dict[int, float] = {}

    def slices(self, number: int) -> Iterator[_Slice]:
        events = self._events
        ending = events[-1] if events[-1]["kind"] == "end" else {}
        cause = ending.get("cause", "killed" if self._was_resumed else "still going or killed")
        fields = {"from_step": events[0]["step"], "detail": ending.get("detail")}
        yield _Slice("attempts", f"attempt {number}: {cause}", self._began, self._ended, fields)
        last_kept = self._numbers[-1] if len(self._numbers) else events[0]["step"]
        if self._was_resumed and (reached := max(event["step"] for event in events)) > last_kept:
            fields = {"first_step": int(last_kept) + 1, "last_step_seen": reached}
            yield _Slice("lost steps", "lost", self._kept_until, self._ended, fields)
        for place, event in enumerate(events):
            yield from self._of_event(event, place)

    def _of_event(self, event: Event, place: int) -> Iterator[_Slice]:
        time, step, seconds = event["time"], event["step"], event.get("seconds")
        fields = {name: value for name, value in event.items() if name not in ("kind", "time")}
        match event["kind"]:
            case "validation":
                self._validated[step] = time
                yield _Slice("validations", "validation", time - seconds, time, fields)
            case "trainer_checkpoint" if seconds is None:
                yield _Slice("saves", "save", time, None, fields)
            case "trainer_checkpoint":
                yield _Slice("saves", "save", time - seconds, time, fields)
            case "checkpoint":
                # The event is logged once the write is seen to be done, which can be steps later.
                blocked = seconds or 0.0
                writing = (event.get("asynchronous") and event.get("write_seconds")) or 0.0
                _, start = self._span_of(step) or (None, time - blocked - writing)
                start = max(start, self._validated.get(step, start))
                yield _Slice("saves", "save", start, end := start + blocked, fields)
                if writing:
                    yield _Slice("background writes", "write", end, end + writing, fields)
            case "slow_step":
                start, end = self._span_of(step) or (time - event["ms"] / 1e3, time)
                if event.get("rank") and end - start < event["ms"] / 2e3:
                    # That rank stalled after the all-reduce, so rank 0 waited in the next step.
                    start, end = self._span_of(step + 1) or (start, end)
                yield _Slice("slow steps", event["cause"], start, end, fields)
            case "hang":
                later = (e["time"] for e in self._events[place:] if e["kind"] == "hang_recovered")
                end = next(later, self._ended)
                yield _Slice("hangs", f"hang in {event['part']}", time - seconds, end, fields)
            case _ if is_notable(event):
                yield _Slice("events", note(event), time, None, fields)

    def _span_of(self, step: int) -> tuple[float, float] | None:
        found = self._numbers.searchsorted(step)
        if found == len(self._numbers) or self._numbers[found] != step:
            return None
        return self._steps.starts[place := self._places[found]], self._steps.ends[place]


def _sparse(run: StoredRun, slices: list[_Slice], origin: float) -> Iterator[dict[str, Any]]:
    yield {
        "name": "process_name",
        "ph": "M",
        "pid": 1,
        "args": {"name": printable(name_of(run.path))},
    }
    # A thread with the process's own id would be shown as its main thread.
    tracks = {track: {"pid": 1, "tid": tid} for tid, track in enumerate(_TRACKS, 2)}
    for track, ids in tracks.items():
        yield {"name": "thread_name", "ph": "M", **ids, "args": {"name": track}}
    reached: defaultdict[str, int] = defaultdict(int)
    for track, name, start, end, fields in sorted(slices, key=lambda each: each.start):
        begins = max(round((start - origin) * 1e6), reached[track])
        record = {"name": name, **tracks[track], "ts": begins, "args": fields}
        if end is None:
            yield record | {"ph": "i", "s": "t"}
        else:
            reached[track] = max(round((end - origin) * 1e6), begins)
            yield record | {"ph": "X", "dur": reached[track] - begins}
