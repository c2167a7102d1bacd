"""A comparison as it is printed."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from stepmeter.analysis.summary_text import row
from stepmeter.text import amount, counted, join, milliseconds, number, plural, printable, rate

_Comparison = Mapping[str, Any]
_Rows = Iterator[tuple[str, str]]

_LONGEST_VALUE = 120
_LEAST_PADDING_CHANGE = 0.05


def render_comparison(comparison: _Comparison) -> str:
    rows = [*_sides(comparison), *_padding(comparison), *_parts(comparison)]
    rows += [*_losses(comparison), *_options(comparison), *_caveat(comparison)]
    return "\n".join([_title(comparison), *(row(label, printable(text)) for label, text in rows)])


def _title(comparison: _Comparison) -> str:
    verdict, change = comparison["verdict"], comparison["change_percent"]
    measure = f"{printable(plural(comparison['unit']))}/s"
    if comparison["interval_percent"] is None:
        return f"Too few steps after warm-up to tell: B's {measure} are {change:+.1f}%"
    interval = "95% interval {:+.1f}% to {:+.1f}%".format(*comparison["interval_percent"])
    if verdict in ("faster", "slower"):
        return f"B is {verdict} by {abs(change):.1f}% in {measure} ({interval})"
    return f"No clear difference: B's {measure} are {change:+.1f}% ({interval})"


def _sides(comparison: _Comparison) -> _Rows:
    unit = comparison["unit"]
    for side, label in enumerate("AB"):
        yield label, join(comparison["runs"][side])
        each = f"{amount(comparison['work_per_step'][side])} {plural(unit)}/step"
        fields = [
            rate(comparison["per_second"][side], unit),
            f"{milliseconds(comparison['step_ms'][side])} ms/step",
            each if unit != "step" else None,
            f"{counted(comparison['steady_steps'][side], 'step')} after warm-up",
        ]
        yield "", join(fields)


def _padding(comparison: _Comparison) -> _Rows:
    before, after = shares = comparison["padding"]
    if any(shares):
        text = " → ".join("unknown" if share is None else f"{share:.0%}" for share in shares)
        text += " of the positions computed"
        if None not in shares and abs(after - before) >= _LEAST_PADDING_CHANGE:
            worse = "A" if before > after else "B"
            text = join(
                [
                    text,
                    f"{worse} spends more of each step on padding, which is wasted work",
                ]
            )
        yield "padding", text


def _parts(comparison: _Comparison) -> _Rows:
    work = f"{amount(comparison['work_per_step'][0])} {plural(comparison['unit'])}"
    fields = [
        f"{part} {milliseconds(before)} → {milliseconds(after)}"
        for part, (before, after) in comparison["parts_ms"].items()
    ]
    if comparison["verdict"] in ("faster", "slower"):
        before, after = comparison["parts_ms"][moved := comparison["moved"]]
        change = f"{milliseconds(abs(after - before))} ms {'more' if after > before else 'less'}"
        yield "moved most", f"{moved}: {change} for each {work}"
    yield "parts", join([f"ms for each {work}: {fields[0]}", *fields[1:]])


def _losses(comparison: _Comparison) -> _Rows:
    def text(figure: Mapping[str, Any]) -> str:
        values = " → ".join(map(number, figure["values"]))
        return f"{values} after {amount(figure['work'])} {plural(comparison['unit'])}"

    if "reward" in comparison:
        yield "reward", text(comparison["reward"])
    for index, (kind, loss) in enumerate(comparison["loss"].items()):
        yield "" if index else "loss", f"{kind} {text(loss)}"


def _options(comparison: _Comparison) -> _Rows:
    if not comparison["options"]:
        yield "options", "no recorded option differs"
    for index, (name, values) in enumerate(comparison["options"].items()):
        shown = (textwrap.shorten(value, _LONGEST_VALUE) or '""' for value in values)
        yield "" if index else "options", f"{name}: {' → '.join(shown)}"


def _caveat(comparison: _Comparison) -> _Rows:
    a, b = map(len, comparison["runs"])
    if a + b == 2:
        assumed = f"about {comparison['assumed_drift_percent']:.0f}% is assumed"
        yield "interval", f"one run on each side cannot show the run-to-run variation, so {assumed}"
        yield "", "to measure it, compare several runs: A1 A2 vs B1 B2"
    else:
        assumption = (
            "; the single run is assumed to vary as the others do" if min(a, b) == 1 else ""
        )
        yield "interval", f"from the variation between runs, {a} of A and {b} of B{assumption}"
