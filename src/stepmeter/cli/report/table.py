"""The table of `stepmeter list`, with what the page needs to sort it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stepmeter.analysis.listing import list_runs, natural_order, shared_name
from stepmeter.analysis.listing_text import MOST_OPTIONS, cells, option_cell
from stepmeter.store.mirror.copies import name_of

_UP, _DOWN = "ascending", "descending"


def table_of(paths: dict[str, Path]) -> dict[str, Any]:
    """Build the table. A row's `index` is its run's position in `paths`, and sets its color."""
    listing = list_runs(list(paths.values()))
    index_of = {name_of(path): index for index, path in enumerate(paths.values())}
    runs, options, all_names = listing.runs, listing.options[:MOST_OPTIONS], list(paths)
    names = [all_names[index_of[run.run]] for run in runs]
    status, steps, result, throughput, verdict = zip(
        *(cells(run, listing.metric) for run in runs), strict=True
    )
    metrics = [shared_name(run.metric) for run in runs]
    head = f"Best {listing.metric}" if listing.metric else "Validation"
    best = _column(head, result, [run.best for run in runs], metrics)
    best |= {"first": _UP if listing.mode == "min" else _DOWN, "is_sorted": bool(listing.metric)}
    rates, units = [run.throughput for run in runs], [run.unit for run in runs]
    columns = [
        _column("Run", names, names),
        best | {"kind": "number"},
        _column("Status", status, status, details=[run.status_detail for run in runs]),
        _column("Steps", steps, [run.steps for run in runs]) | {"first": _DOWN, "kind": "number"},
        _column("Throughput", throughput, rates, units) | {"first": _DOWN, "kind": "number"},
        _column("Verdict", verdict, [run.verdict for run in runs]),
    ]
    for name in options:
        values = [run.options.get(name) for run in runs]
        columns.append(_column(name, [option_cell(r, name) for r in runs], values, details=values))
    rows = [
        {"index": index_of[run.run], "cells": [column["cells"][place] for column in columns]}
        for place, run in enumerate(runs)
    ]
    return {"heads": columns, "rows": rows}


def _column(
    head: str,
    texts: Sequence[str],
    values: Sequence[Any],
    kinds: Sequence[str | None] | None = None,
    details: Sequence[str | None] | None = None,
) -> dict[str, Any]:
    """Build a sortable column. Values are compared only within a kind, such as a metric or unit."""
    blanks = [None] * len(texts)
    ordered = sorted({value for value in values if value is not None}, key=natural_order)
    places = {value: place for place, value in enumerate(ordered)}
    groups = [kind for kind, _ in Counter(kinds or blanks).most_common()]
    found = zip(texts, values, kinds or blanks, details or blanks, strict=True)
    cells = [
        {"text": text, "place": places.get(value), "group": groups.index(kind), "detail": detail}
        for text, value, kind, detail in found
    ]
    return {"text": head, "cells": cells, "kind": "", "first": _UP, "is_sorted": False}
