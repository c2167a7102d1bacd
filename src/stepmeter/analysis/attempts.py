"""Accounts for the time that earlier attempts spent after the checkpoint that a run resumes."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepmeter.analysis.stored import add_ongoing_hang, read_state
from stepmeter.analysis.summary import RunState
from stepmeter.records.totals import Totals
from stepmeter.store import layout

_STEP = layout.STEP_COLUMNS.index("step")
# Counted from the end of the row, since a unit's name in an earlier column may hold a comma.
_STEP_MS = layout.STEP_COLUMNS.index("step_ms") - len(layout.STEP_COLUMNS)
_MOST_ROW_BYTES = 4096


def add_earlier_attempts(totals: Totals, run_dir: Path) -> None:
    """Add to a checkpoint's `totals` the time that the run spent after saving that checkpoint.

    Each attempt continues the summary of the one before, so the last summary covers all attempts.
    """
    state = None
    # A `summary.json` that is too large to read was written by the user's script.
    with contextlib.suppress(ValueError):
        state = read_state(run_dir)
    if state is None:
        return
    last = Totals.from_state(state.totals)
    later_seconds = _seconds_after(state, totals.last_step, run_dir)
    newest = last if last.last_step >= totals.last_step else totals
    wall_seconds = newest.wall_seconds + later_seconds
    threw_away = bool(later_seconds) or last.last_step > totals.last_step
    unaccounted = max(wall_seconds - totals.wall_seconds, 0.0)
    totals.wall_seconds += unaccounted
    totals.attempts = max(totals.attempts, last.attempts)
    hung = min(last.seconds.get("hung", 0.0) - totals.seconds.get("hung", 0.0), unaccounted)
    if last.hangs > totals.hangs:
        totals.hangs, totals.last_hang = last.hangs, last.last_hang
        totals.seconds["hung"] = totals.seconds.get("hung", 0.0) + hung
        unaccounted -= hung
    # A checkpoint cannot know how long it took to write, nor what the later start-ups took.
    for part in ("startup", "checkpoint", "lost", *(() if threw_away else ("validation",))):
        more = min(max(last.seconds[part] - totals.seconds[part], 0.0), unaccounted)
        totals.seconds[part] += more
        unaccounted -= more
    if threw_away:
        totals.seconds["lost"] += unaccounted
    add_ongoing_hang(totals, run_dir, state.time)


def with_logged_steps(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return `state` with the steps that its totals lack added from `steps.csv`.

    A checkpoint saved from a signal handler can be some steps ahead of its totals.
    """
    # Imported here because they load pandas, which training does not otherwise need.
    from stepmeter.analysis.rows import TOTALS_COLUMNS, catch_up
    from stepmeter.store.tables import StepReader

    caught_up = RunState(state["totals"], state["time"])
    with contextlib.suppress(OSError, ValueError):
        rows = StepReader(Path(state["run_dir"]), TOTALS_COLUMNS).read()
        catch_up(caught_up, rows[rows["step"] <= state["step"]])
    return {**state, "totals": caught_up.totals}


def _seconds_after(state: RunState, step: int, run_dir: Path) -> float:
    """Return the duration of the logged steps that come after both the summary and `step`.

    It sums `step_ms` and ignores the timestamps, since the system clock may have jumped.
    """
    milliseconds, covered = 0.0, max(step, state.totals["last_step"])
    with contextlib.suppress(OSError), layout.locate(run_dir, layout.STEPS).open("rb") as file:
        file.seek(state.steps_bytes)
        while (row := file.readline(_MOST_ROW_BYTES)).endswith(b"\n"):
            with contextlib.suppress(ValueError, IndexError):
                cells = row.split(b",")
                milliseconds += float(cells[_STEP_MS]) * (int(cells[_STEP]) > covered)
    return milliseconds / 1e3
