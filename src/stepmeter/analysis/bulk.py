"""A vectorized `Totals.add_step` for whole columns. A test checks that the two agree."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepmeter.analysis.curves import Floats
from stepmeter.records.pace import MOST_SLOW_STEPS, OPENING_STEPS, Pace, Times
from stepmeter.records.totals import Totals, Work
from stepmeter.records.types import PARTS, Step

Columns = Mapping[str, Floats]
"""One array for each field name of `Step`, with NaN for what was not measured."""


def add_steps(totals: Totals, columns: Columns, has_loss: NDArray[np.bool_]) -> None:
    """Add one or more steps to `totals`. `has_loss` tells a NaN loss from an unmeasured one."""
    steps, step_ms, gpu_ms = columns["step"], columns["step_ms"], columns["gpu_ms"]
    totals.last_step = int(steps[-1])
    _add_work(totals.steps, np.ones(len(steps)), step_ms, gpu_ms)
    for name in ("samples", "units", "source_units"):
        _add_work(getattr(totals, name), columns[name], step_ms, gpu_ms)
    totals.padded_units += int(_sum(columns["padded_units"]))
    totals.sequences += int(_sum(columns["samples"], columns["padded_units"]))
    totals.step_ms.add_sorted(np.sort(step_ms).data)
    totals.gpu_ms.add_sorted(np.sort(gpu_ms[~np.isnan(gpu_ms)]).data)
    for part in PARTS:
        totals.seconds[part] += _sum(columns[f"{part}_ms"]) / 1e3
    if "generation_ms" in columns and (seconds := _sum(columns["generation_ms"]) / 1e3):
        totals.seconds["generation"] = totals.seconds.get("generation", 0.0) + seconds
    _add_pace(totals.pace, columns)
    totals.count_save()
    if has_loss.any():
        _add_losses(totals, columns["loss"][has_loss], steps[has_loss])


def step_at(columns: Columns, place: int) -> Step:
    """Build the `Step` at index `place`.

    Use only its times, since its counts are floats and a measured NaN is treated as missing.
    """
    cells = ((name, values.item(place)) for name, values in columns.items())
    fields: dict[str, Any] = {"epoch": 0, "time": 0.0}
    fields |= {name: cell for name, cell in cells if not math.isnan(cell)}
    return Step(**fields)


def _add_work(work: Work, amounts: Floats, step_ms: Floats, gpu_ms: Floats) -> None:
    work.amount += _sum(amounts)
    work.wall_ms += _sum(step_ms, amounts)
    work.gpu_amount += _sum(amounts, gpu_ms)
    work.gpu_ms += _sum(gpu_ms, amounts)


def _add_pace(pace: Pace, columns: Columns) -> None:
    if len(excluded := np.flatnonzero(np.greater(columns.get("excluded", ()), 0))):
        for place in excluded.tolist():
            pace.add(step_at(columns, place))
        columns = {name: np.delete(values, excluded) for name, values in columns.items()}
    step_ms, mfu = columns["step_ms"], columns["mfu"]
    timed = (part for part in ("step", *PARTS, "generation") if f"{part}_ms" in columns)
    parts = {part: _sum(columns[f"{part}_ms"]) for part in timed}
    total = pace.total + Times(
        len(step_ms), **parts, rated=_sum(step_ms, mfu), ideal=_sum(step_ms * mfu)
    )
    # Of all the steps, `Pace` can keep only the first few and the slowest few.
    places = list(range(min(OPENING_STEPS, len(step_ms))))
    later_ms = step_ms[OPENING_STEPS:].copy()
    for _ in range(min(MOST_SLOW_STEPS, len(later_ms))):
        places.append(OPENING_STEPS + (slowest := int(later_ms.argmax())))
        later_ms[slowest] = -1.0
    for place in places:
        pace.add(step_at(columns, place))
    pace.total = total


def _add_losses(totals: Totals, losses: Floats, steps: Floats) -> None:
    if totals.first_loss is None:
        totals.first_loss = float(losses[0])
    totals.last_loss = float(losses[-1])
    finite = np.isfinite(losses)
    if len(not_finite := steps[~finite]):
        totals.non_finite_steps += len(not_finite)
        totals.first_non_finite_step = totals.first_non_finite_step or int(not_finite[0])
    means = totals.epoch_loss, totals.loss_since_validation, totals.finite_loss
    for mean, values in zip(means, (losses, losses, losses[finite]), strict=True):
        # Losses are stored exactly, so adding them in the engine's order gives the same rounding.
        with np.errstate(invalid="ignore", over="ignore"):
            mean.total = float(np.append(mean.total, values).cumsum()[-1])
        mean.count += len(values)


def _sum(values: Floats, beside: Floats | None = None) -> float:
    """Sum `values` over the steps in which both `values` and `beside` were measured."""
    blank = np.isnan(values) if beside is None else np.isnan(values) | np.isnan(beside)
    return float((values[~blank] if blank.any() else values).sum())
