"""What is derived from the rows of `steps.csv`: totals, warm-up, time by part and work done."""

import contextlib
import itertools
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepmeter.analysis.bulk import Columns, add_steps, step_at
from stepmeter.analysis.stalls import add_logged_slow_steps
from stepmeter.analysis.summary import RunState
from stepmeter.records.pace import OPENING_STEPS, Pace
from stepmeter.records.reward import REWARD_NAMES
from stepmeter.records.totals import Totals
from stepmeter.records.types import GENERATION_METRIC, PARTS, Step
from stepmeter.store import layout
from stepmeter.store.events import Event, attempts, events_of_kinds
from stepmeter.store.limits import open_regular
from stepmeter.store.tables import floats, read_metrics

TIME_COLUMNS = ("step_ms", *(f"{part}_ms" for part in PARTS))
TOTALS_COLUMNS = (
    *("loss", "batch_size", "units", "padded_units", *TIME_COLUMNS, "gpu_ms", "mfu"),
    *("sequence_unit", "source_unit", "wall_source_units_per_second"),
)
"""The columns that `catch_up` needs."""

_LEAST_JUMP_SECONDS = 30.0
_EXCLUDING_KINDS = ("excluded_steps", "start", "resume")
_OPENING_BYTES = 2**18
_COLUMN_OF_FIELD = {name: name for name in Step.__struct_fields__} | {"samples": "batch_size"}


def catch_up(state: RunState, rows: pd.DataFrame, run_dir: Path | None = None) -> None:
    """Add to `state` the rows that it does not cover yet.

    With `run_dir`, this also reads excluded steps, slow steps and RL metrics from the other logs.
    """
    totals = Totals.from_state(state.totals)
    rows = rows[rows["step"].searchsorted(totals.last_step, "right") :]
    if rows.empty:
        return
    if run_dir is not None and (metrics := rl_metrics(run_dir)) is not None:
        rows = with_generation(rows, metrics)
        _add_rewards(totals, metrics[metrics["step"] <= rows["step"].iat[-1]])
    if run_dir is not None:
        rows = rows.assign(excluded=excluded(rows, events_of_kinds(run_dir, _EXCLUDING_KINDS)))
    # Without a summary, only an `end` record gives a wall time, and that covers every row.
    is_timed = not state.time and totals.wall_seconds > 0
    if not state.time:
        first = rows.iloc[0]
        state.time = float(first["time"] - first["step_ms"] / 1e3)
        state.unit = first["sequence_unit"] or state.unit
        state.source_unit = first["source_unit"] or state.source_unit
    rows = rows.assign(source_units=_source_units(rows, totals))
    add_steps(totals, _fields(rows), rows["loss"].notna().to_numpy())
    if run_dir is not None:
        add_logged_slow_steps(totals, run_dir)
    seconds = _seconds_since(state.time, rows, totals)
    if seconds > 0:
        state.time = float(rows["time"].iat[-1])
        totals.wall_seconds += 0.0 if is_timed else seconds
    # A GPU finishes a step after the host has taken its timestamp.
    totals.wall_seconds = max(totals.wall_seconds, sum(totals.seconds.values()))
    state.totals = totals.state_dict()


def rl_metrics(run_dir: Path) -> pd.DataFrame | None:
    """The rows of `metrics.csv`, if its first ones show that the trainer generates."""
    with contextlib.suppress(OSError), open_regular(layout.locate(run_dir, layout.METRICS)) as file:
        if GENERATION_METRIC.encode() in file.read(_OPENING_BYTES):
            return read_metrics(run_dir, ended=False)
    return None


def with_generation(rows: pd.DataFrame, metrics: pd.DataFrame) -> pd.DataFrame:
    """`rows` with the column `generation_ms`."""
    timed = metrics[metrics["name"] == GENERATION_METRIC].drop_duplicates("step", keep="last")
    by_step = pd.Series(floats(timed["value"]), index=timed["step"])
    return rows.assign(generation_ms=by_step.reindex(rows["step"]).to_numpy())


def excluded(rows: pd.DataFrame, events: Iterable[Event]) -> NDArray[np.bool_]:
    """Return `Step.excluded` for each row. A launch or a count of 0 ends earlier exclusions."""
    steps, is_excluded = rows["step"].to_numpy(), np.zeros(len(rows), np.bool_)
    for event in events:
        if event["kind"] in _EXCLUDING_KINDS:
            count = event.get("count", 0)
            start, end = steps.searchsorted((event["step"], event["step"] + count), "right")
            is_excluded[start : end if count else None] = bool(count)
    return is_excluded


def steady(rows: pd.DataFrame, events: Sequence[Event]) -> NDArray[np.bool_]:
    """Which rows are neither excluded nor the warm-up of an attempt."""
    is_steady = ~excluded(rows, events)
    is_steady[is_steady] = _after_warmup(rows if is_steady.all() else rows[is_steady], events)
    return is_steady


def _after_warmup(rows: pd.DataFrame, events: Iterable[Event]) -> NDArray[np.bool_]:
    starts = [0]
    for attempt in attempts(events):
        # A resume throws away the attempts that began after its checkpoint.
        start = int(rows["step"].searchsorted(attempt["step"], "right"))
        starts[bisect_left(starts, start) :] = [start]
    is_steady = np.ones(len(rows), np.bool_)
    for start, end in itertools.pairwise([*starts, len(rows)]):
        pace = Pace()
        opening = _fields(rows[start : min(start + OPENING_STEPS, end)])
        for place in range(len(opening["step"])):
            pace.add(step_at(opening, place))
        is_steady[start : start + pace.warmup.steps] = False
    return is_steady


def part_times(rows: pd.DataFrame) -> dict[str, NDArray[np.float64]]:
    """Each step's milliseconds in the parts that were timed, and the rest as `other`."""
    names = (part for part in ("generation", *PARTS) if f"{part}_ms" in rows)
    parts = {part: floats(rows[f"{part}_ms"]) for part in names}
    timed = {part: np.fmax(ms, 0.0) for part, ms in parts.items() if not np.isnan(ms).all()}
    return timed | {"other": floats(rows["step_ms"]) - sum(timed.values())}


def work_column(frames: list[pd.DataFrame]) -> tuple[str, str] | None:
    """The finest measure of work that all the runs share, and its name."""
    frames = [rows for rows in frames if len(rows)]
    names = {rows["sequence_unit"].iat[0] for rows in frames}
    if len(names) == 1 and all(rows["units"].count() for rows in frames):
        return "units", names.pop() or "unit"
    return ("batch_size", "sample") if all(rows["batch_size"].count() for rows in frames) else None


def work(rows: pd.DataFrame, measure: tuple[str, str] | None) -> NDArray[np.float64]:
    """Each step's work by a `work_column`. Without one, a step is the unit of work."""
    return floats(rows[measure[0]]) if measure else np.ones(len(rows))


def so_far(rows: pd.DataFrame, amounts: NDArray[np.float64]) -> NDArray[np.float64] | None:
    """The running sum by step, from step 0. It is unknown if the log lacks a step's amount."""
    if rows.empty or rows["step"].iat[-1] != len(rows) or np.isnan(amounts).any():
        return None
    return np.cumsum(np.append(0.0, amounts))


def _add_rewards(totals: Totals, metrics: pd.DataFrame) -> None:
    newer = metrics["step"] > (totals.reward.last_step if totals.reward else -1)
    rewards = metrics[newer & metrics["name"].isin(REWARD_NAMES)]
    for step, name, value in zip(
        rewards["step"], rewards["name"], floats(rewards["value"]), strict=True
    ):
        totals.add_reward(int(step), {name: float(value)})


def _seconds_since(time: float, rows: pd.DataFrame, totals: Totals) -> float:
    """Return the seconds from `time` to the last row, without any jumps of the system clock.

    Only `step_ms` is from a monotonic clock, but only the timestamps show the pauses between steps.
    A gap between timestamps that no step or pause of this run explains counts as a jump.
    """
    own = floats(rows["step_ms"]) / 1e3
    gaps = np.diff(floats(rows["time"]), prepend=time)
    pause = totals.validations.longest_seconds + totals.saves.longest_seconds
    # The host may be two steps ahead of the device.
    slack = max(_LEAST_JUMP_SECONDS, 3 * own.max() + 2 * pause)
    is_true = np.abs(gaps - own) <= slack
    # Only the first gap can really be negative, since a row reaches the totals after a delay.
    is_true[1:] &= gaps[1:] >= 0
    return float(np.where(is_true, gaps, own).sum())


def _source_units(rows: pd.DataFrame, totals: Totals) -> NDArray[np.float64]:
    """Recover each step's source units from the running throughput, which is all a row has."""
    rates, before = floats(rows["wall_source_units_per_second"]), totals.source_units
    counted = ~np.isnan(rates)
    wall_ms = before.wall_ms + floats(rows["step_ms"])[counted].cumsum()
    amounts = np.full(len(rows), np.nan)
    amounts[counted] = np.diff(rates[counted] * wall_ms / 1e3, prepend=before.amount)
    return amounts


def _fields(rows: pd.DataFrame) -> Columns:
    return {name: floats(rows[each]) for name, each in _COLUMN_OF_FIELD.items() if each in rows}
