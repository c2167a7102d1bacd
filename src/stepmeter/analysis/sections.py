"""The user's sections in the summary, and as the evidence of a verdict."""

from collections.abc import Mapping
from typing import Any

from stepmeter.analysis.advice import advice
from stepmeter.analysis.cost import Cost
from stepmeter.records.sections import by_time
from stepmeter.records.totals import Totals
from stepmeter.text import counted, duration, join, milliseconds, printable

_MOST_SHOWN = 6
_LEAST_EXPLAINED_SHARE = 1 / 3
# An inner section is the better evidence if it holds this much of the longest one.
_INNER_SHARE = 0.75
_STEP_PARTS = ("data", "generation", "other")


def section_figures(totals: Totals) -> dict[str, dict[str, float]]:
    sections = totals.sections
    return {
        name: {"calls": sections[name].calls, "seconds": sections[name].seconds}
        for name in by_time(sections)
    }


def sections_text(figures: Mapping[str, Mapping[str, Any]]) -> str:
    fields = [
        f"{printable(name)} {duration(each['seconds'])}"
        + f" in {counted(each['calls'], 'call')}" * (each["calls"] > 1)
        for name, each in list(figures.items())[:_MOST_SHOWN]
    ]
    left_out = len(figures) - len(fields)
    return join([*fields, f"{left_out} more in summary.json" if left_out else None])


def with_section(cost: Cost, totals: Totals) -> Cost:
    """If one of the user's sections takes much of the time in `cost`, name it in the evidence."""
    part, steady = cost.cause, totals.pace.steady
    times = {name: each.parts[part] for name, each in totals.sections.items() if part in each.parts}
    if not times:
        return cost
    longest = max(times.values())
    near = (name for name, seconds in times.items() if seconds >= _INNER_SHARE * longest)
    name = max(near, key=lambda name: (name.count(" > "), times[name]))
    seconds, shown = times[name], printable(name)
    if part in _STEP_PARTS:
        whole = getattr(steady, part) / 1e3
        took = f"takes {milliseconds(seconds * 1e3 / steady.steps)} ms a step"
    else:
        whole, took = totals.seconds[part], f"took {duration(seconds)}"
    if seconds < _LEAST_EXPLAINED_SHARE * whole:
        return cost
    cost = cost._replace(evidence=f'{cost.evidence}; section "{shown}" {took}')
    if part != "other":
        return cost
    text = advice("other in a section", "", section=shown)
    return cost._replace(seconds=min(cost.seconds, seconds), advice=text)
