"""The report's charts as plotly.js traces, a few thousand points each however long the run."""

import html
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from stepmeter.analysis.curves import Floats, extremes, ratios
from stepmeter.analysis.notes import is_notable, is_pause, note
from stepmeter.analysis.reading import StoredRun
from stepmeter.analysis.rows import TIME_COLUMNS, part_times, so_far, steady, work, work_column
from stepmeter.records.reward import reward_name, validation_reward_name
from stepmeter.records.types import GENERATION_METRIC
from stepmeter.store import layout
from stepmeter.store.events import TENSOR_KINDS, Event, of_kept_steps
from stepmeter.store.tables import floats
from stepmeter.text import join, milliseconds, plural

COLUMNS = ("sequence_unit", "loss", "lr", "grad_norm", "batch_size", "units", "mfu", *TIME_COLUMNS)
COLORS = (
    *("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777"),
    *("#0891b2", "#ca8a04", "#7c2d12", "#94a3b8"),
)
# Strong colours stand for runs, and these muted ones for the parts of a run.
_MUTED = (
    *("#a8a29e", "#fcd34d", "#b5e3e0", "#74b9b8", "#427f85"),
    *("#d8b4fe", "#fda4af", "#57534e", "#e2e8f0"),
)
_PARTS = ("startup", "data", "forward", "backward", "optimizer", "validation", "checkpoint", "lost")
_PART_COLORS = dict(zip(_PARTS, _MUTED, strict=False))
_PART_COLORS |= {"hung": "#dc2626", "profiler": "#0f172a", "generation": "#bef264"}
_PART_COLORS |= {"other": _MUTED[-1]}
_CAUSES = ("gc", "data", "compile", "contention", "allocator", "batch", "storage", "code")
_CAUSE_COLORS = dict(zip(_CAUSES, _MUTED, strict=False))

_BUCKETS = 1000
_MOST_MARKS = 100
_MOST_METRICS = 16
_MOST_RANKS = 8
_SPIKE_FACTOR = 50
_MARKS = {
    "phase": {"symbol": "diamond", "color": "#7c3aed"},
    "save": {"symbol": "triangle-down", "color": "#64748b"},
    "restart": {"symbol": "triangle-right", "color": "#d97706"},
    "rollback": {"symbol": "triangle-left", "color": "#be123c", "size": 11},
    "spike": {"symbol": "triangle-up", "color": "#dc2626", "size": 10},
    "skipped": {"symbol": "line-ns-open", "color": "#ea580c"},
    "NaN or inf": {"symbol": "x", "color": "#dc2626"},
    "hang": {"symbol": "octagon", "color": "#991b1b", "size": 10},
    "pause": {"symbol": "square", "color": "#0891b2"},
    "control": {"symbol": "circle-open", "color": "#2563eb"},
    "profile": {"symbol": "star", "color": "#0f172a"},
}
_GPU = {
    "gpu_utilization_percent": "GPU utilization (%)",
    "sm_clock_mhz": "GPU clock (MHz)",
    "power_watts": "GPU power (W)",
    "temperature_celsius": "GPU temperature (°C)",
}
_MEMORY = ("weights", "gradients", "optimizer", "activations", "reserve", "other", "free")


class Charts:
    """Builds every chart of the report, with the traces of all `runs` overlaid."""

    def __init__(self, runs: dict[str, StoredRun]) -> None:
        self._charts: dict[str, dict[str, Any]] = {}
        self._several = len(runs) > 1
        # The runs share one budget of points.
        self._buckets = max(_BUCKETS // len(runs), 4)
        self._measure = work_column([run.steps for run in runs.values()])
        self._unit = _label(plural(self._measure[1] if self._measure else "step"))
        self._names = [_label(name) for name in runs]
        self._runs = list(runs.values())
        self._steady = [steady(run.steps, run.events) for run in self._runs]
        self._metric_names = _other_metrics(self._runs)[:_MOST_METRICS]
        self._marks = [self._marks_of(run) for run in self._runs]
        for index, run in enumerate(self._runs):
            self._reward(index, run)
        for add in (self._loss, self._optimizer, self._speed, self._step_time, self._slow_steps):
            for index, run in enumerate(self._runs):
                add(index, run)
        for add in (self._time_breakdown, self._memory, self._gpu, self._tensors, self._metrics):
            for index, run in enumerate(self._runs):
                add(index, run)

    def data(self) -> dict[str, Any]:
        """Return the chart data for page.js, where every label is read as plotly markup."""
        runs = [
            {"name": name, "marks": marks, "axes": self._axes(run)}
            for name, marks, run in zip(self._names, self._marks, self._runs, strict=True)
        ]
        return {"charts": list(self._charts.values()), "runs": runs, "unit": self._unit}

    def _add(self, title: str, **trace: Any) -> dict[str, Any]:
        chart = self._charts.setdefault(title, {"title": title, "traces": []})
        chart["traces"].append(trace)
        return chart

    def _line(
        self, title: str, run: int, steps: Any, values: Floats, what: str = "", **style: Any
    ) -> None:
        if not len(kept := extremes(values, style.pop("buckets", self._buckets))):
            return
        if "text" in style:
            style["text"] = [_label(style["text"][place]) for place in kept]
        name = " · ".join(filter(None, [self._names[run] * self._several, what]))
        style["line"] = {"color": COLORS[run % len(COLORS)], "width": 1.6} | style.get("line", {})
        style.setdefault("mode", "lines+markers" if len(kept) < 20 else "lines")
        x, y = np.asarray(steps)[kept].tolist(), values[kept]
        chart = self._add(title, run=run, name=name, x=x, y=_rounded(y), **style)
        if y.min() > 0 and y.max() > _SPIKE_FACTOR * np.median(y) and "stackgroup" not in style:
            chart["log"] = True

    def _bar(self, title: str, run: int, part: str, color: str, value: float) -> None:
        style = {"type": "bar", "orientation": "h", "marker": {"color": color}}
        self._add(title, name=part, x=[value], y=[self._names[run]], **style)["bars"] = True

    def _smoothed(self, steps: Any, top: Floats, bottom: Floats) -> tuple[Any, Floats]:
        reach = min(self._buckets, len(top)) // 60
        places, values = ratios(top, bottom, self._buckets, reach)
        return np.asarray(steps)[places], values

    def _reward(self, index: int, run: StoredRun) -> None:
        steps, rewards = run.metric(reward_name(run.metric_names))
        self._curve("Reward", index, steps, rewards)
        self._validated("Reward", index, *run.metric(validation_reward_name(run.metric_names)))

    def _loss(self, index: int, run: StoredRun) -> None:
        self._curve("Loss", index, run.steps["step"], floats(run.steps["loss"]))
        self._validated("Loss", index, *run.metric(run.validation_loss_name()))

    def _curve(self, title: str, index: int, steps: Any, values: Floats) -> None:
        raw = {"opacity": 0.3, "line": {"width": 1}, "showlegend": not self._several}
        self._line(title, index, steps, values, "raw", **raw)
        if len(values):
            smoothed = self._smoothed(steps, values, np.ones(len(values)))
            self._line(title, index, *smoothed, "smoothed", line={"width": 2.2})

    def _validated(self, title: str, index: int, steps: Any, values: Floats) -> None:
        line = {"dash": "dot"} | ({} if self._several else {"color": COLORS[1]})
        self._line(title, index, steps, values, "validation", line=line, mode="lines+markers")

    def _optimizer(self, index: int, run: StoredRun) -> None:
        for title, column in (("Learning rate", "lr"), ("Gradient norm", "grad_norm")):
            self._line(title, index, run.steps["step"], floats(run.steps[column]))

    def _speed(self, index: int, run: StoredRun) -> None:
        rows, used = run.steps, self._steady[index]
        ms = np.where(used & (rows["step_ms"] > 0), rows["step_ms"], np.nan)
        title = f"Throughput ({html.unescape(self._unit)}/s, without warm-up)"
        amounts = {
            title: work(rows, self._measure) * 1e3,
            "MFU (%)": floats(rows["mfu"]) * ms * 100,
        }
        for title, top in amounts.items():
            raw = {"opacity": 0.25, "line": {"width": 1}, "showlegend": False}
            self._line(title, index, rows["step"], top / ms, "raw", **raw)
            self._line(title, index, *self._smoothed(rows["step"], top, ms))

    def _step_time(self, index: int, run: StoredRun) -> None:
        rows, title = run.steps, "Step time (ms, without warm-up)"
        counted = self._steady[index].astype(np.float64)
        parts = {"": floats(rows["step_ms"])} if self._several else part_times(rows)
        for part, ms in parts.items():
            places, means = ratios(ms * counted, counted, self._buckets // 4)
            style: dict[str, Any] = {}
            if part:
                color = _PART_COLORS[part]
                style = {
                    "stackgroup": "parts",
                    "mode": "lines",
                    "line": {"color": color, "width": 0},
                }
            self._line(title, index, rows["step"].to_numpy()[places], means, part, **style)

    def _slow_steps(self, index: int, run: StoredRun) -> None:
        by_cause = defaultdict(list)
        for event in slow_steps(run)[: self._buckets]:
            by_cause[event["cause"]].append(event)
        for cause, events in by_cause.items():
            chart = self._add(
                "Slow steps (ms), by cause",
                run=index,
                name=join([self._names[index] * self._several, _label(cause)]),
                x=[event["step"] for event in events],
                y=_rounded(event["ms"] for event in events),
                text=[_wrapped(_slow_step_text(event)) for event in events],
                mode="markers",
                marker={"color": _CAUSE_COLORS.get(cause, _MUTED[-1]), "size": 9, "symbol": index}
                | {"line": {"color": "#334155", "width": 1}},
            )
            chart["sparse"] = True

    def _time_breakdown(self, index: int, run: StoredRun) -> None:
        by_part = run.summary["seconds"]
        for part in {**_PART_COLORS, **by_part}:
            if seconds := by_part.get(part):
                color = _PART_COLORS.get(part, _MUTED[-1])
                self._bar("Where the time went (s)", index, _label(part), color, seconds)

    def _memory(self, index: int, run: StoredRun) -> None:
        for place, part in enumerate(_MEMORY):
            if count := (run.summary["memory"] or {}).get(f"{part}_bytes"):
                color = _MUTED[-1 if part == "free" else place]
                self._bar("Memory (MiB)", index, part, color, count / 2**20)

    def _gpu(self, index: int, run: StoredRun) -> None:
        by_rank = defaultdict(list)
        for event in run.events_of("gpu_state"):
            by_rank[event["rank"]].append(event)
        # The rank that was throttled is the one to look at.
        throttled = (run.summary["throttling"] or {}).get("rank")
        ranks = sorted(by_rank, key=lambda rank: (rank != throttled, rank))
        ranks = ranks[: 1 if self._several else _MOST_RANKS]
        for place, rank in enumerate(ranks):
            events = by_rank[rank]
            steps = [event["step"] for event in events]
            text = [f"throttle: {event.get('throttle')}" for event in events]
            line = {"color": COLORS[(index + place) % len(COLORS)]}
            style = {"line": line, "text": text, "buckets": self._buckets // len(ranks)}
            for field, title in _GPU.items():
                values = np.array([event.get(field) for event in events], np.float64)
                self._line(title, index, steps, values, f"rank {rank}", **style)

    def _tensors(self, index: int, run: StoredRun) -> None:
        events = run.events_of("abs_max")
        for kind in TENSOR_KINDS:
            largest = [_largest(event["modules"], f"{kind}_max") for event in events]
            title = f"Largest {kind.replace('_grad', ' gradient')} of any module"
            steps, values = [e["step"] for e in events], np.array([v for v, _ in largest])
            self._line(title, index, steps, values, text=[name for _, name in largest])

    def _metrics(self, index: int, run: StoredRun) -> None:
        for name in self._metric_names:
            self._line(f"Metric: {name}", index, *run.metric(name))

    def _marks_of(self, run: StoredRun) -> list[dict[str, Any]]:
        loss = run.steps["loss"]
        is_bad = ~np.isfinite(floats(loss)) & loss.notna().to_numpy()
        kept = (layout.CHECKPOINT.fullmatch(entry.name) for entry in run.path.iterdir())
        saves = {event["step"] for event in run.events_of("checkpoint", "trainer_checkpoint")}
        events = list(of_kept_steps(run.events))
        notable = list(filter(is_notable, events))
        found = {
            "phase": [(e["first_step"], note(e)) for e in run.events_of("phase")],
            "save": [(s, "saved") for s in sorted(saves | {int(m[1]) for m in kept if m})],
            "restart": [(e["step"], "resumed") for e in run.events_of("resume")],
            "rollback": [(e["step"], note(e)) for e in events if e["kind"] == "rollback"],
            "spike": [(e["step"], note(e)) for e in notable if e["kind"] == "spike"],
            "skipped": [(e["step"], note(e)) for e in events if e["kind"] == "skip"],
            "hang": [(e["step"], note(e)) for e in run.events_of("hang")],
            "pause": [(e["step"], note(e)) for e in run.events if is_pause(e)],
            "control": [(e["step"], note(e)) for e in run.events_of("control")],
            "profile": [(e["step"], "profiled") for e in run.events_of("profile") if e["path"]],
            "NaN or inf": [
                (s, "not finite") for s in self._few(run.steps["step"][is_bad].tolist())
            ],
        }
        thinned = {name: self._few(each) for name, each in found.items() if each}
        return [
            {
                "name": name,
                "marker": _MARKS[name],
                "x": [step for step, _ in marks],
                "text": [_wrapped(text) for _, text in marks],
            }
            for name, marks in thinned.items()
        ]

    def _few(self, marks: list[Any]) -> list[Any]:
        return marks[:: len(marks) // (min(_MOST_MARKS, self._buckets) + 1) + 1]

    def _axes(self, run: StoredRun) -> dict[str, list[float]]:
        """The work and time so far, where known, at some steps for the page to interpolate."""
        rows = run.steps
        evenly = np.linspace(1, len(rows), min(len(rows), self._buckets)).astype(int)
        steps = np.append(0, evenly)
        totals = {"time": so_far(rows, floats(rows["step_ms"]) / 1e3)}
        if self._measure:
            totals["work"] = so_far(rows, work(rows, self._measure))
        known = {name: _rounded(sums[steps]) for name, sums in totals.items() if sums is not None}
        return known | {"step": steps.tolist()}


def slow_steps(run: StoredRun) -> list[Event]:
    """Return the `slow_step` events, with those that lost the most time first."""
    events = (event for event in of_kept_steps(run.events) if event["kind"] == "slow_step")
    return sorted(events, key=lambda event: event["usual_ms"] - event["ms"])


def _slow_step_text(event: Event) -> str:
    usual = f"usually {milliseconds(event['usual_ms'])} ms"
    return join([f"{event['cause']} in {event['part']}", event["where"], usual])


def _other_metrics(runs: list[StoredRun]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.metric_names)
    drawn = {GENERATION_METRIC, *(run.validation_loss_name() for run in runs)}
    for run in runs:
        drawn |= {reward_name(run.metric_names), validation_reward_name(run.metric_names)}
    return [name for name in names if name not in drawn]


def _largest(modules: dict[str, Any], field: str) -> tuple[float, str]:
    values = ((float(each[field]), name) for name, each in modules.items() if field in each)
    return max((pair for pair in values if math.isfinite(pair[0])), default=(np.nan, ""))


def _label(text: str) -> str:
    """Escape a label, since plotly interprets HTML tags in it."""
    return html.escape(text, quote=False)


def _wrapped(text: str) -> str:
    """plotly does not wrap a hover label by itself."""
    return "<br>".join(map(_label, textwrap.wrap(text, 45, max_lines=8)))


def _rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.6g}") for value in values]
