"""The summary of a finished, live or killed run, from its directory and without torch."""

import contextlib
import os
from pathlib import Path
from typing import Any

import msgspec

from stepmeter.analysis.status import CONFIRM_SECONDS, Status, process_status
from stepmeter.analysis.summary import UNFINISHED, RunState, summarize
from stepmeter.records.totals import Totals
from stepmeter.store import layout
from stepmeter.store.encoding import json_safe
from stepmeter.store.finding import find_run, not_a_run
from stepmeter.store.hangs import read_ongoing
from stepmeter.store.limits import check_depth, json_line, open_regular, read_json

_TAIL_BYTES = 2**16


class _End(msgspec.Struct, tag="end", tag_field="kind"):
    """The `end` record of `events.jsonl`."""

    cause: str
    detail: str
    wall_seconds: float = 0.0


class _SummaryFile(msgspec.Struct):
    """The part of `summary.json` from which the rest is computed."""

    state: RunState


def summary_file(state: RunState) -> bytes:
    """The content of `summary.json`."""
    return json_line(json_safe({**summarize(state), "state": state}))


def read_state(run_dir: Path) -> RunState | None:
    """Read the run's state. It is `None` for an unfinished run with no readable summary."""
    state = written_state(run_dir)
    if not state.time:
        if state.cause == UNFINISHED:
            return None
        _add_newer_rows(state, run_dir)
    return state


def written_state(run_dir: Path) -> RunState:
    """Read the state without reading `steps.csv`. Its `time` is 0 if no summary is readable."""
    try:
        return read_json(layout.locate(run_dir, layout.SUMMARY), _SummaryFile).state
    except (FileNotFoundError, msgspec.DecodeError):
        return _state_at_end(run_dir)


def read_summary(run_dir: str | os.PathLike[str]) -> dict[str, Any]:
    """Return `summary.json` as a dict, updated with any newer rows of `steps.csv`.

    Its `status` is `live`, `hung` or `dead`, or else the reason that the run ended.

    Args:
        run_dir: A run directory, or a trainer's log directory that holds one.

    Raises:
        FileNotFoundError: There is no run at `run_dir`.

    Example:
        ```python
        from stepmeter.analysis.stored import read_summary

        def has_ended(run_dir):
            return read_summary(run_dir)["ended"]["cause"] != "unfinished"
        ```
    """
    path = find_run(run_dir)
    status, state = read_status(path, CONFIRM_SECONDS), starting_state(path)
    if state.cause == UNFINISHED:
        _add_newer_rows(state, path)
    return current_summary(state, path, status)


def read_status(run_dir: Path, wait_seconds: float = 0.0) -> Status:
    """Whether the run is live, hung or dead, or how it ended. It reads only two small files.

    See `process_status` for `wait_seconds`.
    """
    # Check the process first, or a run that ends between the two reads would look dead.
    if (status := process_status(run_dir, wait_seconds)).is_running:
        return status
    state = written_state(run_dir)
    return status if state.cause == UNFINISHED else Status(state.cause, state.detail)


def current_summary(state: RunState, run_dir: Path, status: Status) -> dict[str, Any]:
    """The summary plus what a run cannot write itself: its status and any ongoing hang."""
    add_ongoing_hang(totals := Totals.from_state(state.totals), run_dir, state.time)
    state = msgspec.structs.replace(state, totals=totals.state_dict())
    return summarize(state) | {"status": status.state, "status_detail": status.detail}


def starting_state(run_dir: Path) -> RunState:
    """The state to which the newer rows are added. Without a summary, that is all of them."""
    state = read_state(run_dir)
    if state is None and not layout.locate(run_dir, layout.STEPS).is_file():
        raise not_a_run(run_dir)
    return state or _empty_state()


def add_ongoing_hang(totals: Totals, run_dir: Path, since: float) -> None:
    """Add a hang after the Unix time `since`, if the run is still in it or was killed in it."""
    if (ongoing := read_ongoing(run_dir, since)) is not None:
        totals.add_hang(ongoing.hang)
        totals.wall_seconds += ongoing.hang.seconds


def _empty_state() -> RunState:
    return RunState(Totals().state_dict(), time=0.0)


def _state_at_end(run_dir: Path) -> RunState:
    """Build a state from the `end` event, for when a script has overwritten `summary.json`."""
    end = None
    path = layout.locate(run_dir, layout.EVENTS)
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), open_regular(path) as events:
        events.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        line = events.read(_TAIL_BYTES).rstrip().rpartition(b"\n")[2]
        if line.startswith(b"{"):
            check_depth(line, f"{path}, last line")
            end = msgspec.json.decode(line, type=_End)
    state = _empty_state()
    if end is not None and layout.locate(run_dir, layout.STEPS).is_file():
        state.cause, state.detail = end.cause, end.detail
        state.totals["wall_seconds"] = end.wall_seconds
    return state


def _add_newer_rows(state: RunState, run_dir: Path) -> None:
    # Imported here because they load pandas, which training and finished runs do not need.
    from stepmeter.analysis.rows import TOTALS_COLUMNS, catch_up
    from stepmeter.store.tables import StepReader

    reader = StepReader(run_dir, TOTALS_COLUMNS)
    rows = reader.read_from(state.totals["last_step"], state.steps_bytes, ended=True)
    catch_up(state, rows, run_dir)
