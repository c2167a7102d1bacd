"""Puts the verdicts, charts and plotly.js in one HTML file."""

import os
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from stepmeter.analysis.listing import leading_metric, short_names
from stepmeter.analysis.notes import is_notable, is_pause, note
from stepmeter.analysis.options import differences, options_of
from stepmeter.analysis.profile import SHORT_GAP_MS, latest_profile
from stepmeter.analysis.profile_text import headline, kernel_name
from stepmeter.analysis.reading import StoredRun
from stepmeter.analysis.rows import TOTALS_COLUMNS
from stepmeter.analysis.stored import written_state
from stepmeter.analysis.summary_text import render_summary
from stepmeter.cli.report.charts import COLORS, COLUMNS, Charts, slow_steps
from stepmeter.cli.report.code_spans import code_spans
from stepmeter.cli.report.table import table_of
from stepmeter.store.encoding import json_safe
from stepmeter.store.files import open_output, replace_file
from stepmeter.store.finding import find_runs
from stepmeter.store.mirror.copies import copy_at
from stepmeter.text import duration, milliseconds, number, printable, rate

_MOST_NOTES = 200
_MOST_SLOW_STEPS = 10
_MOST_INTERRUPTIONS = 5


def write_report(
    run_dirs: Sequence[str | os.PathLike[str]], output: Path | None, warn: Callable[[str], None]
) -> Path:
    paths = list(dict.fromkeys(run.resolve() for each in run_dirs for run in find_runs(each)))
    opened = replace_file if output is None else open_output
    if output is None:
        is_one_on_disk = len(paths) == 1 and copy_at(paths[0]) is None
        output = (paths[0] if is_one_on_disk else Path()) / "stepmeter-report.html"
    page = _render(_readable(paths, warn))
    output.parent.mkdir(parents=True, exist_ok=True)
    with opened(output) as file:
        file.write(page.encode(errors="backslashreplace"))
    return output


def _readable(paths: list[Path], warn: Callable[[str], None]) -> dict[str, StoredRun]:
    """One damaged run must not hide the rest of a sweep. It is an error only if none is left."""
    runs = {}
    for name, path in zip(map(printable, short_names(list(map(str, paths)))), paths, strict=True):
        try:
            runs[name] = _read(path)
        except (OSError, ValueError) as error:
            if path == paths[-1] and not runs:
                raise
            warn(f"leaving out {name}: {printable(str(error))}")
    return runs


def _read(path: Path) -> StoredRun:
    # Without a summary, one pass over `steps.csv` serves both the charts and the metrics.
    run = StoredRun(path, COLUMNS if written_state(path).time else (*COLUMNS, *TOTALS_COLUMNS))
    _ = run.summary, run.steps, run.metrics, run.events
    return run


def _render(runs: dict[str, StoredRun]) -> str:
    assets = files("stepmeter.cli.report")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"duration": duration, "ms": milliseconds}
    environment.filters |= {
        "headline": headline,
        "kernel_name": kernel_name,
        "code_spans": code_spans,
    }
    sides = [[run] for run in runs.values()]
    options = {name: [value] for name, value in options_of(sides[0][0]).items()}
    notes = [
        (name, event["step"], note(event)[:500])
        for name, run in runs.items()
        for event in [*filter(is_notable, run.events)][-(_MOST_NOTES // len(runs) + 1) :]
    ]
    return environment.from_string((assets / "page.html").read_text("utf-8")).render(
        runs=[_card(name, run) for name, run in runs.items()],
        table=table_of({name: run.path for name, run in runs.items()}) if len(runs) > 1 else None,
        colors=COLORS,
        data=json_safe(Charts(runs).data()),
        options=differences(sides) if len(runs) > 1 else options,
        notes=notes,
        short_gap_ms=SHORT_GAP_MS,
        plotly=get_plotlyjs(),
        script=(assets / "page.js").read_text("utf-8"),
    )


def _card(name: str, run: StoredRun) -> dict[str, Any]:
    summary = run.summary
    text, rates, loss = render_summary(summary), summary["wall_rates"], summary["loss"]["last"]
    step_ms, mfu = summary["steady"]["step_ms"], summary["mfu"]
    reward = summary["reward"] or {"last": None, "best": None}
    idle_share = (summary["gpu_idle"] or {}).get("share")
    figures = {
        "last reward": None if reward["last"] is None else number(reward["last"]),
        "best reward": None if reward["best"] is None else number(reward["best"]),
        **_best_validation(summary["validation"]),
        "last training loss": None
        if loss is None or summary["validation"]
        else number(float(loss)),
        "throughput": rate(rates["units"], summary["unit"]) or rate(rates["samples"], "sample"),
        "steady step": step_ms and f"{milliseconds(step_ms)} ms",
        "MFU": mfu and f"{mfu:.1%}",
        "GPU idle": None if idle_share is None else f"{idle_share:.0%}",
        "first non-finite step": summary["first_non_finite_step"],
        "skipped updates": summary["skipped_steps"],
        "rollbacks": len(summary["rollbacks"]),
        "resume": (resume := summary["earlier_resume"] or summary["resume"]) and resume["result"],
    }
    return {
        "name": name,
        "title": text.partition("\n")[0],
        "text": text,
        "findings": [summary["verdict"], *summary["verdict"]["also"]],
        "figures": {label: value for label, value in figures.items() if value},
        "interruptions": _interruptions(run)[-_MOST_INTERRUPTIONS:],
        "slow_steps": slow_steps(run)[:_MOST_SLOW_STEPS],
        "profile": latest_profile(run.path),
    }


def _best_validation(results: dict[str, Any]) -> dict[str, str]:
    if (name := leading_metric(results)) is None:
        return {}
    if (best := results[name]["best"]) is None:
        return {f"last {name}": number(float(results[name]["last"]))}
    return {f"best {name}, at step {results[name]['best_step']:,}": number(best)}


def _interruptions(run: StoredRun) -> list[tuple[int, str, str]]:
    """The hangs and pauses."""
    kinds = ("hang", "hang_recovered")
    found = (event for event in run.events if event["kind"] in kinds or is_pause(event))
    return [(event["step"], event["kind"], note(event)[:500]) for event in found]
