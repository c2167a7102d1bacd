"""A summary as it is printed."""

import shlex
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stepmeter.analysis.sections import sections_text
from stepmeter.analysis.stalls import slow_steps_text
from stepmeter.analysis.status import DEAD, HUNG, LIVE
from stepmeter.records.reward import leading_metrics
from stepmeter.text import (
    amount,
    counted,
    duration,
    how_to_resume,
    join,
    listed,
    milliseconds,
    number,
    plural,
    printable,
    rate,
    size,
    step_range,
)

_Record = Mapping[str, Any]
_Rows = Iterator[tuple[str, str]]

_WIDTH = 100
_INDENT = " " * 14
_MOST_VALIDATION_LINES = 6
_MEMORY_PARTS = ("weights", "gradients", "optimizer", "activations")
_SPARE_MEMORY_PARTS = ("reserve", "other", "free", "pinned", "host")


def render_summary(summary: _Record, run_dir: Path | str | None = None) -> str:
    """Format a summary. With `run_dir`, add the command that shows any saved spike samples."""
    rows = [*_results(summary), *_speed(summary), *_hardware(summary), *_time(summary)]
    rows.append(("sections", sections_text(summary["sections"])))
    rows.append(("slow steps", slow_steps_text(summary)))
    rows += _verdict(summary["verdict"])
    if summary["status"] == "paused":
        rows.append(("to resume", how_to_resume(summary["steps"])))
    lines = [_title(summary), *(row(label, text) for label, text in rows if text)]
    if summary["saved_spike_steps"] and run_dir is not None:
        # On one line however long, so that it can be copied.
        command = printable(f"stepmeter spikes {shlex.quote(str(run_dir))}")
        lines.append(f"See the samples behind the spikes with: {command}")
    return "\n".join(lines)


def row(label: str, text: str) -> str:
    """Format `text` beside `label`, wrapping between its fields where possible."""
    room = _WIDTH - len(_INDENT)
    lines: list[str] = []
    for field in text.split(" · "):
        if lines and len(longer := join([lines[-1], field])) <= room:
            lines[-1] = longer
        else:
            lines += textwrap.wrap(field, room, break_on_hyphens=False)
    return f"  {label:<11} " + f"\n{_INDENT}".join(lines)


def memory_text(memory: _Record, spare: bool = False) -> str:
    names = ("peak", *_MEMORY_PARTS, *(_SPARE_MEMORY_PARTS if spare else ()))
    sizes = ((name, memory[f"{name}_bytes"]) for name in names)
    return join(f"{name} {size(count)}" for name, count in sizes if count is not None)


def speed_of_light_text(ideal: _Record) -> str:
    flops, peak, per = ideal["flops"], ideal["peak_flops"], ideal["per"]
    source = {"datasheet": "dense", "measured": "measured", "user": "given"}
    return join(
        [
            flops and f"{amount(flops)} FLOPs/{per} ({ideal['method']})",
            peak
            and f"{source[ideal['peak_source']]} {ideal['dtype'] or 'device'} peak "
            f"{amount(peak)} FLOP/s",
            ideal["ideal_per_second"] and f"ideal {rate(ideal['ideal_per_second'], per)}",
        ]
    )


def _title(summary: _Record) -> str:
    state, detail = summary["status"], summary["status_detail"]
    state = f"is {state}" if state in (LIVE, HUNG, DEAD) else state
    title = f"Run {state} after {counted(summary['steps'], 'step')}"
    title += f" in {duration(summary['wall_seconds'])}"
    if summary["attempts"] > 1:
        title += f" over {summary['attempts']} attempts"
    if not detail:
        return title
    line = f"{title}: {detail}"
    return line if len(line) <= _WIDTH else f"{title}\n{row('because', detail)}"


def _results(summary: _Record) -> _Rows:
    if reward := summary["reward"]:
        fields = [f"{name} {number(float(reward[name]))}" for name in ("first", "last")]
        if reward["best"] is not None:
            fields.append(f"best {number(reward['best'])} at step {reward['best_step']}")
        yield "reward", join(fields)
    losses = summary["loss"].items()
    yield "loss", join(f"{name} {number(float(v))}" for name, v in losses if v is not None)
    if first := summary["first_non_finite_step"]:
        count = summary["non_finite_steps"]
        yield "non-finite", f"first at step {first} · {count:,} in all, left out of the mean"
    if summary["spikes"]:
        yield "spikes", join(_spike_fields(summary))
    if skipped := summary["skipped_steps"]:
        yield "skipped", f"{counted(skipped, 'update')} of {summary['steps']:,}"
    if saved := summary["saved_spike_steps"]:
        yield "bad batches", f"saved for {counted(saved, 'step')}"
    if hang := summary["last_hang"]:
        stuck = f"{duration(hang['seconds'])} at step {hang['step']} ({hang['part']})"
        count = summary["hangs"] > 1 and f"the last of {summary['hangs']:,}"
        yield "hang", join([stuck, hang["text"], count or None])
    for rollback in summary["rollbacks"]:
        undone = counted(rollback["step"] - rollback["to_step"], "step")
        lost = f"{undone} undone, {duration(rollback['seconds'])} lost"
        yield "rollback", f"at step {rollback['step']}, to step {rollback['to_step']} · {lost}"
    if earlier := summary["earlier_resume"]:
        yield "resume", f"earlier, at step {earlier['from_step']}: {earlier['text']}"
    if resume := summary["resume"]:
        yield "resume", resume["text"]
    names, others = leading_metrics(summary["validation"], _MOST_VALIDATION_LINES)
    for name in names:
        metric = summary["validation"][name]
        last = f"{name} last {number(float(metric['last']))}"
        if metric["best"] is not None:
            last = join([last, f"best {number(metric['best'])} at step {metric['best_step']}"])
        yield "validation", last
    yield "", others or ""


def _spike_fields(summary: _Record) -> Iterator[str]:
    largest = summary["largest_spikes"]
    for burst in largest:
        first, last, steps = burst["first_step"], burst["last_step"], burst["steps"]
        some = f"{steps:,} of " if steps <= last - first else ""
        rise = f"{burst['name']} {number(burst['usual'])} to {number(burst['value'])}"
        yield f"{rise} at {some}{step_range(first, last)}"
    if summary["spikes"] > len(largest):
        yield f"{summary['spikes']:,} in all, the first at step {summary['first_spike_step']}"


def _speed(summary: _Record) -> _Rows:
    yield "batch", join(_batch_fields(summary))
    if (step_ms := summary["wall_ms_per_step"]) is not None:
        yield "wall", join([f"{milliseconds(step_ms)} ms/step", *_rates(summary)])
    if times := summary.get("step_ms"):
        yield "step ms", join(_times(times))
    if times := summary.get("gpu_ms"):
        yield "GPU ms", join([*_times(times), "idle time included"])
    if idle := summary["gpu_idle"]:
        yield "GPU", join(_idle_fields(idle))


def _times(times: _Record) -> list[str]:
    return [f"{name} {milliseconds(value)}" for name, value in times.items()]


def _idle_fields(idle: _Record) -> Iterator[str]:
    if idle["share"] is None:
        yield f"idle time unknown: {idle['unknown']}"
        return
    yield f"idle {idle['share']:.0%} of the steady steps"
    if idle["ranks"] > 1:
        yield f"on rank {idle['rank']}, the most of {idle['ranks']} ranks"
    if idle["gpus"] > 1:
        yield f"the mean of {idle['gpus']} GPUs"
    if parts := idle["queue_empty_in"]:
        yield f"its queue is empty in {listed(parts)}"


def _hardware(summary: _Record) -> _Rows:
    if (mfu := summary["mfu"]) is not None:
        ideal = summary["speed_of_light"]
        yield "MFU", join([f"{mfu:.1%}", ideal and speed_of_light_text(ideal)])
    if (memory := summary["memory"]) and memory["peak_bytes"] is not None:
        yield "memory", memory_text(memory)
    if joules := summary["energy_joules"]:
        each = summary["joules_per_unit"]
        yield (
            "energy",
            join([f"{joules / 3600:,.2f} Wh", each and f"{each:.3g} J/{summary['unit']}"]),
        )


def _time(summary: _Record) -> _Rows:
    wall, warmup, steady = summary["wall_seconds"], summary["warmup"], summary["steady"]
    # A part that rounds to nothing would only make the line longer.
    parts = [(name, s) for name, s in summary["seconds"].items() if s and s >= 0.005 * wall > 0]
    parts.sort(key=lambda part: -part[1])
    yield "time", join(f"{name} {duration(s)} ({s / wall:.0%})" for name, s in parts)
    if interval := summary["save_interval"]:
        yield "saves", join(_interval_fields(interval))
    if steady["steps"]:
        first = f"{counted(warmup['steps'], 'step')} in {duration(warmup['seconds'])}"
        yield "warm-up", f"{first}, then a steady {milliseconds(steady['step_ms'])} ms/step"


def _interval_fields(interval: _Record) -> Iterator[str]:
    yield f"every {duration(interval['seconds'])} (auto)"
    if (blocked := interval["blocked_seconds"]) is None:
        yield "their cost is not measured yet"
    else:
        yield f"each blocks for {duration(blocked)}"
        yield f"slows the steps by {duration(interval['slowdown_seconds'] or 0)}"


def _verdict(verdict: _Record) -> _Rows:
    if verdict["advice"] is None:
        yield "verdict", verdict["evidence"]
        return
    for label, found in [("verdict", verdict), *(("also", each) for each in verdict["also"])]:
        gain = f"could save {duration(found['seconds'])}"
        yield label, join([f"{found['cause']}: {found['evidence']}", gain])
        yield "", f"try {found['advice']}"


def _batch_fields(summary: _Record) -> Iterator[str]:
    if summary["batch_size"] is not None:
        yield f"{round(summary['batch_size'], 1):.10g} samples"
    if summary["sequence_length"] is not None:
        yield f"length {round(summary['sequence_length'], 1):.10g}"
    if (units := summary["units"]) is not None:
        yield f"{amount(units)} {plural(summary['unit'])} in all"
        if (padded := summary["padded_units"]) and padded > units:
            yield f"{1 - units / padded:.0%} padding"


def _rates(summary: _Record) -> list[str | None]:
    names = {"samples": "sample", "units": summary["unit"], "source_units": summary["source_unit"]}
    return [rate(value, names[kind]) for kind, value in summary["wall_rates"].items()]
