"""Many runs in one table, best first."""

import contextlib
import difflib
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from stepmeter.analysis.options import varied
from stepmeter.analysis.overview import DAMAGED, Overview, read_overview, validations
from stepmeter.records.improvement import Mode, improves, plain_mode
from stepmeter.records.reward import REWARD_NAMES
from stepmeter.store import layout

_COLUMNS: dict[str, Mode] = {"run": "min", "status": "min", "verdict": "min"}
_COLUMNS |= {"steps": "max", "throughput": "max"}
_PREFERRED = ("val_reward", "reward", "val_loss")
_MOST_SUGGESTIONS = 12


class Listing(NamedTuple):
    """The runs in their order, each with only the options that differ."""

    runs: list[Overview]
    metric: str | None
    """The metric that ranks the first of the runs with a result."""
    sort: str | None
    mode: Mode
    """`"min"` if the lowest value of `sort` comes first."""
    options: list[str]


def list_runs(paths: Sequence[Path], sort: str | None = None, mode: Mode | None = None) -> Listing:
    """`sort` names a metric, a column or an option. By default it is the most common metric."""
    runs = [read_overview(path) for path in paths]
    # Trainers spell the same metric differently, such as `val_loss` and `eval_loss`.
    spellings = [{shared_name(name): name for name in reversed(run.metrics)} for run in runs]
    metrics = dict.fromkeys(name for each in spellings for name in each)
    name = {"state": "status"}.get(sort or "", sort)
    by_metric = shared_name(name) if shared_name(name) in metrics and name not in _COLUMNS else None
    if name is None and mode is not None:
        raise ValueError("--mode needs --sort, as in: --sort val_bleu --mode max")
    if by_metric is not None:
        mode = _mode_of_metric(by_metric, mode)
        for path, run, names in zip(paths, runs, spellings, strict=True):
            if by_metric in names and mode != _plain_mode(by_metric):
                _find_best(path, run, names[by_metric], mode)
    ranked = _ranked(list(zip(runs, spellings, strict=True)), by_metric, mode)
    first = next((shared_name(run.metric) for run in ranked if run.best is not None), None)
    options = varied([run.options for run in runs])
    if name is None or by_metric is not None:
        name = by_metric or first
        mode = mode or _plain_mode(name or "") or "min"
    else:
        name = name if name in _COLUMNS else _option_named(name, runs, [*metrics, *options])
        mode = mode or _COLUMNS.get(name, "min")
        ranked = _sorted_by(ranked, name, mode)
    for run in runs:
        run.options = {each: run.options[each] for each in options if each in run.options}
    return Listing(ranked, first, name, mode, options)


def shared_name(metric: str | None) -> str:
    """Normalize a metric's name, so that `val_loss`, `eval_loss` and `val/loss` are equal."""
    return "reward" if metric in REWARD_NAMES else re.sub(r"^e?val[_/]", "val_", metric or "")


def leading_metric(results: Mapping[str, Mapping[str, Any]]) -> str | None:
    """The metric to show for a run when there is room for only one."""

    def order(name: str) -> tuple[bool, int]:
        return results[name]["best"] is None, _preference(shared_name(name))

    return min(results, key=order, default=None)


def short_names(runs: Sequence[str]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart."""
    paths = [PurePath(run).parts for run in runs]
    homes = [path[:-1] if path[-1:] == (layout.SUBDIRECTORY,) else path for path in paths]
    for length in range(1, max(map(len, paths))):
        names = ["/".join(home[-length:]).replace("//", "/") for home in homes]
        if all(names) and len(set(names)) == len(runs):
            return names
    return list(runs)


def _plain_mode(metric: str) -> Mode | None:
    return plain_mode(metric.removeprefix("val_"))


def _mode_of_metric(metric: str, mode: Mode | None) -> Mode:
    if (mode := mode or _plain_mode(metric)) is None:
        raise ValueError(
            f"cannot tell whether {metric} should fall or rise. Add --mode min or --mode max."
        )
    return mode


def _find_best(path: Path, run: Overview, name: str, mode: Mode) -> None:
    """Find the metric's best value for `mode` in the log of validations.

    The summary has the best value only for the mode that the metric's name implies.
    """
    result = run.metrics[name] = run.metrics[name] | {"best": None, "best_step": None}
    try:
        for step, metrics in validations(path):
            if name in metrics and improves(metrics[name], result["best"], mode):
                result |= {"best": metrics[name], "best_step": step}
    except (OSError, ValueError, LookupError, TypeError) as error:
        run.status, run.status_detail = DAMAGED, str(error)


def _ranked(
    runs: list[tuple[Overview, dict[str, str]]], first: str | None, mode: Mode | None
) -> list[Overview]:
    """Rank the runs in one group per metric, since different metrics cannot be compared."""
    pending = [
        (run, {name: own for name, own in names.items() if run.metrics[own]["best"] is not None})
        for run, names in runs
    ]
    ranked: list[Overview] = []
    while counts := Counter(name for _, names in pending for name in names):
        name = first if first in counts else min(counts, key=lambda n: (-counts[n], _preference(n)))
        assert name is not None
        group = [(run, names[name]) for run, names in pending if name in names]
        pending = [each for each in pending if name not in each[1]]
        for run, own in group:
            run.metric, result = own, run.metrics[own]
            run.best, run.best_step = result["best"], result["best_step"]
        is_max = (mode if name == first else _plain_mode(name)) == "max"
        ranked += sorted((run for run, _ in group), key=lambda run: run.best or 0, reverse=is_max)
    for run, _ in pending:
        run.metric = leading_metric(run.metrics)
    return ranked + sorted((run for run, _ in pending), key=lambda run: run.status == DAMAGED)


def _preference(metric: str) -> int:
    return _PREFERRED.index(metric) if metric in _PREFERRED else len(_PREFERRED)


def _option_named(name: str, runs: Sequence[Overview], others: Sequence[str]) -> str:
    """Return the full name of the option `name`: `lr` also finds `--lr` and `optimizer.lr`."""
    known = dict.fromkeys([*others, *(each for run in runs for each in run.options)])
    endings = (each for each in known if each.rpartition(".")[2].lstrip("-") == name)
    if found := name if name in known else next(endings, None):
        return found
    choices = [*_COLUMNS, *others]
    nearest = difflib.get_close_matches(name, [*choices, *known], n=1)
    advice = f"Choose from {', '.join(choices[:_MOST_SUGGESTIONS])}."
    advice = f"Did you mean {nearest[0]!r}?" if nearest else advice
    raise ValueError(f"no run has a column, metric or option {name!r} to sort by. {advice}")


def _sorted_by(runs: list[Overview], name: str, mode: Mode) -> list[Overview]:
    """Runs without a value go last, and equal ones stay best first."""

    def value(run: Overview) -> Any:
        return getattr(run, name) if name in _COLUMNS else run.options.get(name)

    found = [run for run in runs if value(run) is not None]
    found.sort(key=lambda run: natural_order(value(run)), reverse=mode == "max")
    if name == "throughput":
        # Tokens a second cannot be compared with samples a second.
        units = [unit for unit, _ in Counter(run.unit for run in found).most_common()]
        found.sort(key=lambda run: units.index(run.unit))
    return found + [run for run in runs if value(run) is None]


def natural_order(value: float | str) -> tuple[float, str]:
    """Numbers by their size, and then texts, in which `run-2` comes before `run-10`."""
    with contextlib.suppress(ValueError):
        if not math.isnan(number := float(value)):
            return number, ""
    return math.inf, re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(value))
