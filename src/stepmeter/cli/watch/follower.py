"""Keeps up with a run's files, reading only what is new."""

import time
from collections import deque
from pathlib import Path
from typing import Any

import pandas as pd

from stepmeter.analysis.notes import NOTABLE
from stepmeter.analysis.rows import TOTALS_COLUMNS, catch_up
from stepmeter.analysis.status import CONFIRM_SECONDS
from stepmeter.analysis.stored import current_summary, read_state, read_status, starting_state
from stepmeter.analysis.summary import UNFINISHED
from stepmeter.store import layout
from stepmeter.store.events import Event, EventReader
from stepmeter.store.mirror.copies import copy_at
from stepmeter.store.mirror.manifest import HEARTBEAT_SECONDS
from stepmeter.store.tables import StepReader

_RECENT_ROWS = 500
_RECENT_NOTES = 4
_LEAST_SILENCE_SECONDS = 30.0


class Follower:
    """A run's summary, recent rows and latest events, which `poll` brings up to date."""

    recent: pd.DataFrame
    _steps: StepReader
    _events: EventReader
    _stored_time: float
    _last_write_at: float | None
    """When the run last wrote something, on the monotonic clock."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir
        self.status = read_status(run_dir, CONFIRM_SECONDS)
        self._start_over()

    @property
    def summary(self) -> dict[str, Any]:
        return current_summary(self._state, self.path, self.status)

    @property
    def silent_seconds(self) -> float:
        return 0.0 if self._last_write_at is None else time.monotonic() - self._last_write_at

    @property
    def usual_silence_seconds(self) -> float:
        """The longest that this run could write nothing and still be healthy."""
        pauses = (self._state.totals[name]["longest_seconds"] for name in ("validations", "saves"))
        step_seconds = float(self.recent["step_ms"].to_numpy().max(initial=0)) / 1e3
        least = _LEAST_SILENCE_SECONDS + HEARTBEAT_SECONDS * (copy_at(self.path) is not None)
        return max(least, 3 * step_seconds, 2 * float(max(pauses)))

    def poll(self, wait_seconds: float = CONFIRM_SECONDS) -> None:
        """Read what is new. If the heartbeat looks old, wait up to `wait_seconds` for another."""
        if (copy := copy_at(self.path)) is not None:
            copy.poll()
        self.status = read_status(self.path, wait_seconds)
        try:
            self._read_on()
        except FileNotFoundError:
            # A fresh start is moving the earlier run's files away.
            if not self.status.is_running:
                raise

    def _read_on(self) -> None:
        if self._steps.tail.was_rewound() or self._events.tail.was_rewound():
            self._start_over()
            return
        before, stored = self._position(), read_state(self.path)
        if stored is not None and stored.time != self._stored_time:
            if len(self.recent) and stored.totals["last_step"] < self.recent["step"].iat[0] - 1:
                self._start_over()
                return
            self._state, self._stored_time = stored, stored.time
        self._add_rows_and_events(pd.concat([self.recent, self._steps.read()], ignore_index=True))
        if self._position() != before:
            self._last_write_at = time.monotonic()

    def _position(self) -> tuple[float, ...]:
        return self._stored_time, self._steps.tail.offset, self._events.tail.offset

    def _start_over(self) -> None:
        self.latest: dict[str, Event] = {}
        """The last record of each kind."""
        self.notes: deque[Event] = deque(maxlen=_RECENT_NOTES)
        self._state = state = starting_state(self.path)
        self._stored_time = state.time
        self._events = EventReader(layout.locate(self.path, layout.EVENTS))
        self._steps = StepReader(self.path, (*TOTALS_COLUMNS, "lr", "grad_norm"))
        ended = not self.status.is_running
        self._add_rows_and_events(
            self._steps.read_from(state.totals["last_step"], state.steps_bytes, ended)
        )
        # Use the records' timestamps, since copying a run changes its files' modification times.
        last = max([state.time, *(float(event["time"]) for event in self.latest.values())])
        self._last_write_at = time.monotonic() - max(time.time() - last, 0.0) if last else None

    def _add_rows_and_events(self, rows: pd.DataFrame) -> None:
        if self._state.cause == UNFINISHED:
            catch_up(self._state, rows, self.path)
        self.recent = rows[-_RECENT_ROWS:]
        for event in self._events.read():
            self.latest[event["kind"]] = event
            # A profile has an event of its own.
            is_new = event.get("command") != "profile" and not event.get("repeat")
            if event["kind"] in NOTABLE and is_new:
                self.notes.append(event)
