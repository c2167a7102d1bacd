"""Compares the throughput of two setups, and finds what else changed."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from stepmeter.analysis.intervals import measure_rate, ratio_interval, typical_rate
from stepmeter.analysis.options import differences
from stepmeter.analysis.reading import StoredRun
from stepmeter.analysis.rows import TIME_COLUMNS, part_times, so_far, steady, work, work_column
from stepmeter.records.reward import reward_name
from stepmeter.store.finding import find_runs
from stepmeter.store.mirror.copies import name_of
from stepmeter.store.tables import floats

SEPARATOR = "vs"

_COLUMNS: tuple[str, ...] = ("sequence_unit", "loss", "batch_size", "units", "mfu", *TIME_COLUMNS)
_COLUMNS += ("padded_units", "gpu_ms")
# The assumed run-to-run variation, when each side has one run. A CPU varies more, because it is
# shared with whatever else the machine does.
_CPU_DRIFT, _GPU_DRIFT = 0.2, 0.05
_LOSS_WINDOW = 0.1


def split_sides(arguments: Sequence[str]) -> tuple[list[Path], list[Path]]:
    """The runs meant by `A B` or `A1 A2 vs B1 B2`. A folder stands for the runs in it."""
    if len(arguments) == 2 and SEPARATOR not in arguments:
        arguments = [arguments[0], SEPARATOR, arguments[1]]
    if arguments.count(SEPARATOR) != 1 or SEPARATOR not in arguments[1:-1]:
        raise ValueError(
            f"compare takes two runs, A B, or two groups, A1 A2 {SEPARATOR} B1 B2; "
            f"got {' '.join(arguments)}"
        )
    place = arguments.index(SEPARATOR)
    # A run that is named twice counts once.
    a, b = (
        list({run.resolve(): run for name in names for run in find_runs(name)}.values())
        for names in (arguments[:place], arguments[place + 1 :])
    )
    return a, b


def compare(a_dirs: Sequence[Path], b_dirs: Sequence[Path]) -> dict[str, Any]:
    """Compare B with A, in JSON-safe values. Each pair holds A's value, then B's."""
    stored = [[StoredRun(path, _COLUMNS) for path in paths] for paths in (a_dirs, b_dirs)]
    measure = work_column([run.steps for side in stored for run in side])
    sides = a, b = [[_Run(run, measure) for run in side] for side in stored]
    rates = [[run.rate for run in side] for side in sides]
    per_second = [typical_rate(side) for side in rates]
    drift = _GPU_DRIFT if all(run.is_on_gpu for run in a + b) else _CPU_DRIFT
    interval = ratio_interval(rates[0], rates[1], drift)
    return {
        "verdict": _verdict(interval),
        "unit": measure[1] if measure else "step",
        "change_percent": _percent(per_second[1] / per_second[0]),
        "interval_percent": interval and [_percent(ratio) for ratio in interval],
        "assumed_drift_percent": 100 * drift if len(a + b) == 2 else None,
        "runs": [[name_of(run.path) for run in side] for side in stored],
        "per_second": per_second,
        "steady_steps": [sum(run.steady_steps for run in side) for side in sides],
        "step_ms": [fmean(run.step_ms for run in side) for side in sides],
        "work_per_step": [fmean(run.work_per_step for run in side) for side in sides],
        "padding": [_padding(side) for side in sides],
        **_parts(a, b),
        **_rewards(sides),
        "loss": _losses(sides),
        "options": differences(stored),
    }


def is_slower(comparison: dict[str, Any], allowed_percent: float) -> bool:
    """Whether B is significantly slower, and by more than is allowed."""
    if comparison["interval_percent"] is None:
        raise ValueError("the runs have too few steps after warm-up for --fail-if-slower to judge")
    loss_percent: float = -comparison["change_percent"]
    return comparison["verdict"] == "slower" and loss_percent > allowed_percent


class _Run:
    """One run's throughput, time by part and losses, in the shared measure of work."""

    def __init__(self, run: StoredRun, measure: tuple[str, str] | None) -> None:
        self._run, rows = run, run.steps
        all_work = work(rows, measure)
        used = steady(rows, run.events) & ~np.isnan(all_work)
        done, step_ms = all_work[used], floats(rows["step_ms"])[used]
        if not (done.sum() and step_ms.sum()):
            raise ValueError(
                f"{name_of(run.path)} has no step after warm-up, so it has no throughput to compare"
            )
        self.rate = measure_rate(done, step_ms)
        self.steady_steps = len(done)
        self.step_ms, self.work_per_step = float(step_ms.mean()), float(done.mean())
        self.ms_per_work = {
            part: float(ms[used].sum() / done.sum()) for part, ms in part_times(rows).items()
        }
        self.work_so_far = so_far(rows, all_work)
        self.is_on_gpu = bool(rows["gpu_ms"].count())
        real, padded = (floats(rows[name])[used] for name in ("units", "padded_units"))
        counted = ~np.isnan(real) & (padded > 0)
        self.padding = (
            1 - float(real[counted].sum() / padded[counted].sum()) if counted.any() else None
        )

    def training_loss(self, until: float) -> float | None:
        """The mean training loss over the last `_LOSS_WINDOW` fraction of the work to `until`."""
        assert self.work_so_far is not None
        weights = np.diff(self.work_so_far.clip((1 - _LOSS_WINDOW) * until, until))
        losses = self._run.steps["loss"]
        used = (weights > 0) & losses.notna().to_numpy()
        if not used.any():
            return None
        with np.errstate(invalid="ignore", over="ignore"):
            return float(np.average(floats(losses)[used], weights=weights[used]))

    def validation_losses(self) -> tuple[Any, Any]:
        """The work done at each validation, and its loss."""
        return self._by_work(self._run.validation_loss_name())

    def rewards(self) -> tuple[Any, Any]:
        return self._by_work(reward_name(self._run.metric_names))

    def _by_work(self, name: str | None) -> tuple[Any, Any]:
        assert self.work_so_far is not None
        steps, values = self._run.metric(name)
        logged = steps < len(self.work_so_far)
        return self.work_so_far[steps[logged]], values[logged]


def _percent(ratio: float) -> float:
    return 100 * (ratio - 1)


def _verdict(interval: tuple[float, float] | None) -> str:
    if interval is None:
        return "too few steps"
    return "faster" if interval[0] > 1 else "slower" if interval[1] < 1 else "no clear difference"


def _padding(side: list[_Run]) -> float | None:
    """The share of the computed positions that are padding."""
    shares = [run.padding for run in side if run.padding is not None]
    return fmean(shares) if len(shares) == len(side) else None


def _parts(a: list[_Run], b: list[_Run]) -> dict[str, Any]:
    """Return each side's milliseconds by part, and the part that changed most.

    Times are scaled to the work of one of A's steps, so that a larger batch is not penalized.
    """
    scale = fmean(run.work_per_step for run in a)
    shared = [part for part in a[0].ms_per_work if all(part in run.ms_per_work for run in a + b)]

    def ms(run: _Run, part: str) -> float:
        times = run.ms_per_work
        unshared = sum(times[name] for name in times if name not in shared)
        return scale * (times[part] + (unshared if part == "other" else 0.0))

    parts = {part: [fmean(ms(run, part) for run in side) for side in (a, b)] for part in shared}
    direction = 1 if sum(after - before for before, after in parts.values()) > 0 else -1
    moved = max(parts, key=lambda part: direction * (parts[part][1] - parts[part][0]))
    return {"parts_ms": parts, "moved": moved}


def _rewards(sides: list[list[_Run]]) -> dict[str, Any]:
    """Each side's recent mean reward, at the most work for which all runs have logged one."""
    runs = [run for side in sides for run in side]
    curves = {run: run.rewards() for run in runs if run.work_so_far is not None}
    if len(curves) < len(runs) or not all(len(done) for done, _ in curves.values()):
        return {}
    at = float(min(done[-1] for done, _ in curves.values()))
    if any(done[0] > at for done, _ in curves.values()):
        return {}

    def mean(done: Any, rewards: Any) -> float:
        recent = rewards[(done >= (1 - _LOSS_WINDOW) * at) & (done <= at)]
        return float(recent.mean() if len(recent) else np.interp(at, done, rewards))

    values = [sum(mean(*curves[run]) for run in side) / len(side) for side in sides]
    return {"reward": {"work": at, "values": values}}


def _losses(sides: list[list[_Run]]) -> dict[str, Any]:
    """Each side's mean losses at the largest amount of work that all the runs have reached."""
    runs = [run for side in sides for run in side]
    ends = [float(run.work_so_far[-1]) for run in runs if run.work_so_far is not None]
    if len(ends) < len(runs):
        return {}
    found = {"training": (min(ends), {run: run.training_loss(min(ends)) for run in runs})}
    curves = {run: run.validation_losses() for run in runs}
    if all(len(done) for done, _ in curves.values()):
        at = float(min(done[-1] for done, _ in curves.values()))
        if all(done[0] <= at for done, _ in curves.values()):
            found["validation"] = at, {run: float(np.interp(at, *curves[run])) for run in runs}
    return {
        kind: {
            "work": at,
            "values": [sum(losses[run] or 0.0 for run in side) / len(side) for side in sides],
        }
        for kind, (at, losses) in found.items()
        if None not in losses.values()
    }
