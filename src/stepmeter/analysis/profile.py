"""What a run's latest profile shows: the top kernels, and the gaps in which nothing ran.

A trace without kernels is of a CPU, whose operators then take the place of kernels.
"""

import heapq
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stepmeter.analysis.kineto import KinetoTrace, Span, Stretch, read_trace
from stepmeter.store import layout
from stepmeter.store.events import events_of_kinds

SHORT_GAP_MS = 0.1
"""Below this, a gap is the host's ordinary cost of launching the next kernel."""
_MOST_KERNELS = 15
_MOST_GAPS = 8


def latest_profile(run_dir: Path) -> dict[str, Any] | None:
    """Analyze rank 0's latest trace. An unreadable trace gives only its `path` and `error`."""
    folder = run_dir / layout.PROFILES
    events = events_of_kinds(run_dir, ("profile",)) if folder.is_dir() else []
    if not (paths := [str(event["path"]) for event in events if event.get("path")]):
        return None
    # The run directory may have been moved since.
    path = folder / Path(paths[-1]).name
    try:
        return {"path": str(path), "error": None, **analyze(read_trace(path))}
    except (OSError, ValueError) as error:
        return {"path": str(path), "error": str(error)}


def analyze(trace: KinetoTrace) -> dict[str, Any]:
    """Summarize a trace. Times and counts are means per step, except for the entries in `gaps`."""
    stretches, on_gpu = trace.stretches, bool(trace.device_work)
    steps = len({stretch.step for stretch in stretches})
    work = _work_of_steps(trace)
    busy = _merged(work)
    gaps = list(_gaps(busy, stretches))
    idle_by_part: defaultdict[str, float] = defaultdict(float)
    for gap in gaps:
        idle_by_part[gap.part] += (gap.end - gap.start) / 1e3 / steps
    busy_ms, idle_ms = sum(end - start for start, end in busy) / 1e3, sum(map(_ms, gaps))
    return {
        "first_step": stretches[0].step,
        "last_step": stretches[-1].step,
        "on_gpu": on_gpu,
        "busy_ms": busy_ms / steps,
        "idle_ms": idle_ms / steps,
        "short_gaps_ms": sum(ms for ms in map(_ms, gaps) if ms < SHORT_GAP_MS) / steps,
        "idle_ms_by_part": dict(sorted(idle_by_part.items(), key=lambda item: -item[1])),
        "calls": len(work) / steps,
        "kernels": _top(trace, work, steps),
        "gaps": [
            {"step": gap.step, "part": gap.part, "ms": _ms(gap), "host": _host_during(gap, trace)}
            for gap in heapq.nlargest(_MOST_GAPS, gaps, key=_ms)
        ],
    }


def _ms(stretch: Stretch) -> float:
    return (stretch.end - stretch.start) / 1e3


def _work_of_steps(trace: KinetoTrace) -> list[Span]:
    """A kernel belongs to the step that launched it, however much later it runs."""
    launched = {call.ids.launch_id: call.start for call in trace.driver_calls}
    launched.pop(None, None)
    starts = [stretch.start for stretch in trace.stretches]

    def is_in_step(time: float) -> bool:
        place = bisect_right(starts, time)
        return bool(place) and time < trace.stretches[place - 1].end

    work = trace.device_work or trace.operators
    return [span for span in work if is_in_step(launched.get(span.ids.launch_id, span.start))]


def _merged(spans: list[Span]) -> list[tuple[float, float]]:
    """The intervals in which at least one of `spans` ran, on any stream or thread."""
    merged: list[tuple[float, float]] = []
    for span in spans:
        if not merged or span.start > merged[-1][1]:
            merged.append((span.start, span.end))
        elif span.end > merged[-1][1]:
            merged[-1] = (merged[-1][0], span.end)
    return merged


def _gaps(busy: list[tuple[float, float]], stretches: list[Stretch]) -> Iterator[Stretch]:
    """Yield the idle intervals, split wherever the host enters another part of the step."""
    ends = [end for _, end in busy]
    for stretch in stretches:
        time, place = stretch.start, bisect_right(ends, stretch.start)
        while time < stretch.end:
            start, end = busy[place] if place < len(busy) else (math.inf, math.inf)
            if start > time:
                yield stretch._replace(start=time, end=min(start, stretch.end))
            time, place = end, place + 1


def _top(trace: KinetoTrace, work: list[Span], steps: int) -> list[dict[str, Any]]:
    operators = {span.ids.operator_id: span.name for span in trace.operators}
    operators.pop(None, None)
    times = [span.length for span in work] if trace.device_work else _self_times(work)
    totals: defaultdict[str, float] = defaultdict(float)
    launchers: defaultdict[str, Counter[str | None]] = defaultdict(Counter)
    for span, time in zip(work, times, strict=True):
        totals[span.name] += time
        launchers[span.name][operators.get(span.ids.operator_id)] += 1
    whole = sum(totals.values())
    return [
        {
            "name": name,
            "operator": launchers[name].most_common(1)[0][0] if trace.device_work else None,
            "calls": launchers[name].total() / steps,
            "ms": totals[name] / 1e3 / steps,
            "share": totals[name] / whole if whole else 0.0,
        }
        for name in heapq.nlargest(_MOST_KERNELS, totals, key=totals.__getitem__)
    ]


def _self_times(operators: list[Span]) -> list[float]:
    """Each operator's time, less that of the operators which it called."""
    times = [span.length for span in operators]
    callers: defaultdict[int | str, list[int]] = defaultdict(list)
    for place, span in enumerate(operators):
        stack = callers[span.track]
        # Test nesting by the span's midpoint, since its start and end are rounded.
        while stack and operators[stack[-1]].end <= span.start + span.length / 2:
            stack.pop()
        if stack:
            times[stack[-1]] -= span.length
        stack.append(place)
    return times


def _host_during(gap: Stretch, trace: KinetoTrace) -> str:
    """Describe what the host did during a gap.

    The text names the outermost and innermost calls that fill most of the gap, and any sync that
    caused it.
    """
    threads = {span.track for span in (*trace.operators, *trace.labels)}
    calls = [call for call in trace.driver_calls if call.track in threads]
    # Lightning runs the forward and backward passes inside `optimizer.step`.
    labels = [
        label
        for label in trace.labels
        if gap.part == "optimizer" or not label.name.startswith("Optimizer.step")
    ]

    def around(start: float, end: float) -> list[Span]:
        spans = (
            span
            for span in (*labels, *trace.operators, *calls)
            if min(span.end, end) - max(span.start, start) > (end - start) / 2
        )
        return sorted(spans, key=lambda span: -span.length)

    filling = around(gap.start, gap.end)
    names = [span.name for span in filling]
    # A label that is much longer than the gap does not say what happened during the gap.
    if not filling or (filling[-1] in labels and filling[-1].length > 2 * (gap.end - gap.start)):
        middle = (gap.start + gap.end) / 2
        following = (span.name for span in trace.operators if span.start > middle)
        names.append(f"Python code before {next(following, 'the end of the step')}")
    text = " > ".join(dict.fromkeys((names[0], names[-1])))
    for wait in calls:
        if "Synchronize" in wait.name and wait.start < gap.start <= wait.end < gap.end:
            callers = around(wait.start, wait.end)
            operator = next((span for span in callers if span.category == "cpu_op"), wait)
            return f"{text}, after {operator.name} waited for the GPU"
    return text
