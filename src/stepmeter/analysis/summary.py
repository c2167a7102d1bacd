"""The metrics of a run's summary, as a pure function of its state."""

from typing import Any

import msgspec
from msgspec import Struct

from stepmeter.analysis.gpu_idle import empty_parts
from stepmeter.analysis.sections import section_figures
from stepmeter.analysis.stalls import slow_step_figures
from stepmeter.analysis.verdict import verdict
from stepmeter.records.gpu_idle import GpuIdle
from stepmeter.records.totals import Totals
from stepmeter.records.types import PARTS, PASSES

UNFINISHED = "unfinished"
"""The `cause` of a run that is still going, or was killed."""


class RunState(Struct):
    """All that a summary is made from, in JSON-safe values."""

    totals: dict[str, Any]
    time: float
    """Unix seconds at which the wall time in `totals` was read."""
    trainer: str = "loop"
    unit: str = "token"
    source_unit: str = "byte"
    cause: str = UNFINISHED
    detail: str = ""
    steps_bytes: int = 0
    """How much of `steps.csv` the totals cover."""


def summarize(state: RunState) -> dict[str, Any]:
    totals = Totals.from_state(state.totals)
    totals.count_save()
    return {
        "ended": {"cause": state.cause, "detail": state.detail},
        "status": state.cause,
        "status_detail": state.detail,
        "steps": totals.last_step,
        "unit": state.unit,
        "source_unit": state.source_unit,
        **_work(totals),
        **_losses(totals),
        **_step_times(totals),
        **_time_breakdown(totals),
        "slow_steps": slow_step_figures(totals),
        "sections": section_figures(totals),
        **_hardware(totals),
        "verdict": verdict(totals, state.trainer),
    }


def validation_results(totals: Totals) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "last": last.value,
            "last_step": last.step,
            "best": (best := totals.best_validation.get(name)) and best.value,
            "best_step": best and best.step,
        }
        for name, last in totals.last_validation.items()
    }


def _work(totals: Totals) -> dict[str, Any]:
    work = {"samples": totals.samples, "units": totals.units, "source_units": totals.source_units}
    samples = totals.samples.total
    return {
        **{name: None if w.total is None else round(w.total) for name, w in work.items()},
        "padded_units": totals.padded_units or None,
        "batch_size": samples and samples / totals.steps.amount,
        "sequence_length": totals.padded_units / totals.sequences if totals.sequences else None,
        "wall_rates": {name: w.wall_rate for name, w in work.items()},
        "gpu_rates": {name: w.gpu_rate for name, w in work.items()},
    }


def _losses(totals: Totals) -> dict[str, Any]:
    return {
        "reward": totals.reward and msgspec.structs.asdict(totals.reward),
        "loss": {
            "first": totals.first_loss,
            "last": totals.last_loss,
            "mean": totals.finite_loss.value,
        },
        "first_non_finite_step": totals.first_non_finite_step,
        "non_finite_steps": totals.non_finite_steps,
        "first_spike_step": totals.first_spike_step,
        "spikes": totals.spikes,
        "skipped_steps": totals.skipped_steps,
        "saved_spike_steps": totals.saved_spike_steps,
        "largest_spikes": msgspec.to_builtins(totals.bursts.largest),
        "validation": validation_results(totals),
    }


def _step_times(totals: Totals) -> dict[str, Any]:
    steps = totals.steps
    on_gpu = steps.gpu_rate is not None
    times = totals.gpu_ms if on_gpu else totals.step_ms
    gap = None
    if steps.wall_rate and steps.gpu_rate:
        gap = min(max(100 * (1 - steps.wall_rate / steps.gpu_rate), 0.0), 100.0)
    return {
        "wall_ms_per_step": steps.wall_rate and 1e3 / steps.wall_rate,
        "gpu_ms" if on_gpu else "step_ms": steps.total
        and {
            "mean": 1e3 / (steps.gpu_rate or steps.wall_rate or 1e3),
            "p50": times.quantile(0.5),
            "p95": times.quantile(0.95),
            "min": times.min,
            "max": times.max,
        },
        "wall_gpu_gap_percent": gap,
    }


def _time_breakdown(totals: Totals) -> dict[str, Any]:
    warmup, steady = totals.pace.warmup, totals.pace.steady
    untimed = [name for name in PASSES if totals.steps.amount and not totals.seconds[name]]
    seconds = {**totals.seconds, "other": totals.wall_seconds - sum(totals.seconds.values())}
    generation = ["generation"] if "generation" in seconds else []
    return {
        "wall_seconds": totals.wall_seconds,
        "seconds": seconds | dict.fromkeys(untimed),
        "attempts": totals.attempts,
        "hangs": totals.hangs,
        "last_hang": msgspec.to_builtins(totals.last_hang),
        "rollbacks": msgspec.to_builtins(totals.rollbacks),
        "resume": msgspec.to_builtins(totals.resume),
        "earlier_resume": msgspec.to_builtins(totals.earlier_resume),
        "validations": totals.validations.count,
        "saves": totals.saves.count,
        "save_interval": msgspec.to_builtins(totals.save_interval),
        "warmup": {"steps": warmup.steps, "seconds": warmup.step / 1e3},
        "steady": {
            "steps": steady.steps,
            **{
                f"{name}_ms": getattr(steady, name) / steady.steps
                if steady.steps and name not in untimed
                else None
                for name in ("step", *PARTS, *generation, "other")
            },
        },
    }


def _hardware(totals: Totals) -> dict[str, Any]:
    joules, units = totals.energy_joules, totals.energy_units
    return {
        "mfu": totals.pace.mfu,
        "gpu_idle": totals.gpu_idle and _idle(totals.gpu_idle),
        "speed_of_light": totals.speed_of_light,
        "memory": totals.memory,
        "energy_joules": joules,
        "joules_per_unit": joules / units if joules and units else None,
        "slow_rank": msgspec.to_builtins(totals.slow_rank),
        "throttling": msgspec.to_builtins(totals.throttling),
    }


def _idle(idle: GpuIdle) -> dict[str, Any]:
    figures: dict[str, Any] = msgspec.to_builtins(idle)
    del figures["queue"]
    return figures | {"queue_empty_in": empty_parts(idle)}
