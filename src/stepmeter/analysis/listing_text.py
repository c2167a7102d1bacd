"""A list of runs as it is printed, and the cells that the report's table shares."""

import math
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, chop_cells

from stepmeter.analysis.listing import Listing, shared_name, short_names
from stepmeter.analysis.overview import DAMAGED, Overview
from stepmeter.text import counted, number, printable, rate

BLANK = "-"
MOST_OPTIONS = 8

_LONGEST_VALUE = 24
_MOST_NAMED = 12
_GAP = "  "
_NUMBERS = (2, 3, 4)
"""The indices of the columns that are aligned to the right."""


def render_listing(listing: Listing, width: int | None) -> str:
    """Format the table. What exceeds `width` goes below each run, and `None` means no limit."""
    runs, options = listing.runs, listing.options[:MOST_OPTIONS]
    names = short_names([run.run for run in runs])
    result = f"best {listing.metric}" if listing.metric else "validation"
    heads = ["run", "status", "steps", result, "throughput", "verdict"]
    fixed = [[name, *cells(run, listing.metric)] for name, run in zip(names, runs, strict=True)]
    values = [[option_cell(run, name) for name in options] for run in runs]
    lines = _table([[*heads, *options], *(a + b for a, b in zip(fixed, values, strict=True))])
    if width is not None and max(map(cell_len, lines)) > width:
        settings = [
            [f"{name}={value}" for name, value in zip(options, row, strict=True) if value != BLANK]
            for row in values
        ]
        lines = list(_narrow([heads, *fixed], settings, width))
    notes = [f"{n} is damaged: {run.status_detail}" for n, run in _damaged(names, runs)]
    if hidden := listing.options[MOST_OPTIONS:]:
        more = ", ".join(hidden[:_MOST_NAMED]) + ", ..." * (len(hidden) > _MOST_NAMED)
        notes.append(f"Also different, and shown by --json: {more}")
    below = [line for note in notes for line in _wrapped(note.split(" "), width, " ")]
    above = _wrapped(_title(listing).split(" "), width, " ")
    return "\n".join([*above, *lines, *[""] * bool(below), *below])


def _title(listing: Listing) -> str:
    text = counted(len(listing.runs), "run")
    if listing.sort is not None:
        order = "lowest" if listing.mode == "min" else "highest"
        best = "best " * (listing.sort == listing.metric)
        return f"{text}, by {best}{listing.sort} ({order} first)"
    unranked = (run.metric for run in listing.runs if run.metric and not _is_nan(run))
    if metric := next(unranked, None):
        return f"{text}. To rank them, add --sort {shared_name(metric)} with --mode min or max."
    return f"{text}, with no validation result to rank by"


def cells(run: Overview, metric: str | None) -> list[str]:
    """The status, steps, result, throughput and verdict. Another metric's result is named."""
    result = None
    if run.best is not None:
        result = number(run.best)
    elif run.metric is not None:
        result = f"last {number(run.metrics[run.metric]['last'])}"
    if result and shared_name(run.metric) != metric:
        result = f"{_shortened(run.metric or '')} {result}"
    steps = None if run.steps is None else f"{run.steps:,}"
    found = run.status, steps, result, rate(run.throughput, run.unit or ""), run.verdict
    return [each or BLANK for each in found]


def option_cell(run: Overview, name: str) -> str:
    if (text := run.options.get(name)) is None:
        return BLANK
    if name == "git_commit":
        return text[:8]
    # A hyperparameter search samples values such as 0.00031622776601683794.
    if len(text) > 10 and "." in text and text.replace(".", "", 1).replace("e-", "", 1).isdecimal():
        return f"{float(text):.4g}"
    return _shortened(text) or '""'


def _is_nan(run: Overview) -> bool:
    return not math.isfinite(run.metrics[run.metric or ""]["last"])


def _damaged(names: Sequence[str], runs: Sequence[Overview]) -> list[tuple[str, Overview]]:
    return [(name, run) for name, run in zip(names, runs, strict=True) if run.status == DAMAGED]


def _shortened(text: str) -> str:
    """Cut the middle out of a long text, since paths and model names differ at either end."""
    half = _LONGEST_VALUE // 2 - 1
    return text if len(text) <= _LONGEST_VALUE else f"{text[:half]}..{text[-half:]}"


def _table(rows: Sequence[Sequence[str]], first: int = 0) -> list[str]:
    """Aligned lines of the columns from `first` on."""
    columns = []
    for place, column in enumerate(zip(*rows, strict=True)):
        texts = [(text, cell_len(text)) for text in map(printable, column)]
        width = max(length for _, length in texts)
        pads = ((text, " " * (width - length)) for text, length in texts)
        columns.append([pad + text if place in _NUMBERS else text + pad for text, pad in pads])
    return [_GAP.join(row).rstrip() for row in zip(*columns[first:], strict=True)]


def _narrow(rows: list[list[str]], settings: list[list[str]], width: int) -> Iterator[str]:
    """To fit the width, drop the options from the table first, then the names, then the columns."""
    whole, unnamed = _table(rows), [_GAP + line for line in _table(rows, first=1)]
    fits, fits_unnamed = (max(map(cell_len, lines)) <= width for lines in (whole, unnamed))
    if fits or fits_unnamed:
        yield whole[0] if fits else unnamed[0]
    for place, (name, status, steps, *others) in enumerate(rows[1:], 1):
        yield from [whole[place]] if fits else _wrapped([name], width)
        if not fits and fits_unnamed:
            yield unnamed[place]
        elif not fits:
            fields = [status, steps if steps == BLANK else f"{steps} steps", *others]
            yield from _wrapped((each for each in fields if each != BLANK), width, indent=_GAP)
        yield from _wrapped(settings[place - 1], width, indent=2 * _GAP)


def _wrapped(
    fields: Iterable[str], width: int | None, gap: str = _GAP, indent: str = ""
) -> list[str]:
    """Wrap `fields` into lines. A field is split only if it is longer than a line."""
    room = max((width or 10**9) - len(indent), 2)
    lines: list[str] = []
    for field in map(printable, fields):
        if lines and cell_len(longer := lines[-1] + gap + field) <= room:
            lines[-1] = longer
        else:
            lines += chop_cells(field, room) if cell_len(field) > room else [field]
    return [indent + line for line in lines]
