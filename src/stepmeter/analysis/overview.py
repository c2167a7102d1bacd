"""One run's row in a list of runs, read from small parts of its files and without pandas."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from stepmeter.analysis import options
from stepmeter.analysis.status import process_status
from stepmeter.analysis.stored import read_summary, written_state
from stepmeter.analysis.summary import UNFINISHED, RunState, validation_results
from stepmeter.analysis.verdict import LEAST_STEPS, verdict
from stepmeter.records.totals import Totals
from stepmeter.store import layout
from stepmeter.store.events import Event, EventReader, check_format, of_kept_steps, stream_events
from stepmeter.store.limits import open_regular
from stepmeter.store.mirror.copies import name_of

DAMAGED = "damaged"
"""The status of a run whose files cannot be read."""

# A run's first launch logs its settings within this many lines of `events.jsonl`.
_OPENING_LINES = 200
_TAIL_BYTES = 4096
_RATES = {"units": "wall_units_per_second", "samples": "wall_samples_per_second"}


class Overview(msgspec.Struct):
    """One run's row. A field is `None` if it was not measured or cannot be read."""

    run: str
    status: str
    status_detail: str = ""
    steps: int | None = None
    metric: str | None = None
    """The name of the metric that ranks this run, as the run spells it."""
    best: float | None = None
    best_step: int | None = None
    throughput: float | None = None
    unit: str | None = None
    verdict: str | None = None
    metrics: dict[str, dict[str, Any]] = {}
    """The `last` and `best` of each validation metric, and of an RL run's reward."""
    options: dict[str, str] = {}


def read_overview(run_dir: Path) -> Overview:
    """One unreadable run must not hide the others, so its error becomes its status."""
    try:
        return _read(run_dir)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        return Overview(name_of(run_dir), DAMAGED, str(error))
    except (LookupError, TypeError, AttributeError) as error:
        return Overview(name_of(run_dir), DAMAGED, f"a record is malformed: {error!r}")


def validations(run_dir: Path) -> Iterator[tuple[int, dict[str, float]]]:
    """The step and metrics of each validation that no resume threw away."""
    path = layout.locate(run_dir, layout.EVENTS)
    return _validations(_events(path, ("start", "resume", "validation")))


def _events(log: Path, kinds: tuple[str, ...], most_lines: int | None = None) -> list[Event]:
    """Read the events of `kinds`, with a full parse if the fast reader finds none.

    The fast reader can miss events in a log that another program has reformatted.
    """
    return list(stream_events(log, kinds, most_lines)) or [
        event for event in EventReader(log).read() if event["kind"] in kinds
    ]


def _read(run_dir: Path) -> Overview:
    check_format(log := layout.locate(run_dir, layout.EVENTS))
    # Check the process first, or a run that ends between the two reads would look dead.
    status, state = process_status(run_dir), written_state(run_dir)
    has_ended = state.cause != UNFINISHED
    shown = (state.cause, state.detail) if has_ended and not status.is_running else status
    run, totals = Overview(name_of(run_dir), *shown), Totals.from_state(state.totals)

    is_summed_up = has_ended and bool(state.time)
    kinds = options.KINDS if is_summed_up else (*options.KINDS, "validation")
    lines = _OPENING_LINES if is_summed_up and totals.attempts == 1 else None
    events = _events(log, kinds, lines)
    run.options = options.sweep_options(events, run_dir)

    if is_summed_up:
        _add_totals(run, state, totals)
    elif state.time and (row := _last_row(run_dir, totals.last_step)) is not None:
        _add_totals(run, state, totals)
        _add_last_row(run, state, totals, row)
    elif layout.locate(run_dir, layout.STEPS).is_file() or not status.is_running:
        _add_summary(run, read_summary(run_dir))
    if not is_summed_up:
        for step, metrics in _validations(events):
            totals.add_validation(step, metrics)
        run.metrics |= validation_results(totals)
    return run


def _validations(events: Iterable[Event]) -> Iterator[tuple[int, dict[str, float]]]:
    for event in of_kept_steps(events):
        if event["kind"] == "validation":
            yield event["step"], {name: float(value) for name, value in event["metrics"].items()}


def _add_totals(run: Overview, state: RunState, totals: Totals) -> None:
    totals.count_save()
    run.steps, run.verdict = totals.last_step, verdict(totals, state.trainer)["cause"]
    run.metrics = _reward(msgspec.structs.asdict(totals.reward) if totals.reward else None)
    run.metrics |= validation_results(totals)
    _add_throughput(run, {name: getattr(totals, name).wall_rate for name in _RATES}, state.unit)


def _add_last_row(run: Overview, state: RunState, totals: Totals, row: dict[str, str]) -> None:
    """A live or killed run's summary is some seconds old. Its rows have the latest throughput."""
    if row and (steps := int(row["step"])) > totals.last_step:
        run.steps = steps
        rates = {name: float(row[column] or 0) for name, column in _RATES.items()}
        _add_throughput(run, rates, state.unit)
        if totals.pace.usual.steps < LEAST_STEPS:
            run.verdict = None


def _add_summary(run: Overview, summary: dict[str, Any]) -> None:
    run.steps, run.verdict = summary["steps"], summary["verdict"]["cause"]
    run.metrics = _reward(summary["reward"]) | summary["validation"]
    _add_throughput(run, summary["wall_rates"], summary["unit"])


def _add_throughput(run: Overview, rates: Mapping[str, float | None], unit: str) -> None:
    if rates["units"] or rates["samples"]:
        run.throughput = rates["units"] or rates["samples"]
        run.unit = unit if rates["units"] else "sample"


def _reward(reward: dict[str, Any] | None) -> dict[str, dict[str, Any]]:
    fields = ("last", "last_step", "best", "best_step")
    return {reward["name"]: {name: reward[name] for name in fields}} if reward else {}


def _last_row(run_dir: Path, least_step: int) -> dict[str, str] | None:
    """Return the last row of `steps.csv`, or `{}` if it has no rows.

    Return `None` if the file is missing, looks edited, or ends before `least_step`.
    """
    header, path = layout.header(layout.STEPS), layout.locate(run_dir, layout.STEPS)
    with contextlib.suppress(FileNotFoundError, ValueError), open_regular(path) as file:
        if file.read(len(header)) != header:
            return None
        file.seek(start := max(file.seek(0, 2) - _TAIL_BYTES, len(header)))
        *lines, torn = file.read(_TAIL_BYTES).decode(errors="replace").split("\n")
        if torn.count(",") == len(layout.STEP_COLUMNS) - 1 and not torn.endswith(","):
            lines.append(torn)
        whole = lines[start > len(header) :][-2:]
        rows = [dict(zip(layout.STEP_COLUMNS, line.split(","), strict=True)) for line in whole]
        steps = [int(row["step"]) for row in rows]
        is_in_order = all(later == step + 1 for step, later in itertools.pairwise(steps))
        if is_in_order and max(steps, default=0) >= least_step:
            return rows[-1] if rows else {}
    return None
