"""A run's settings as flat text, and those in which runs differ."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, Protocol

from stepmeter.store.events import Event, attempts

KINDS = ("start", "resume", "options", "dataset", "gpu_model")
"""The kinds of event that hold settings."""

_LOCATION_OPTIONS = ("output_dir", "logging_dir", "run_name", "default_root_dir", "run_dir")
"""These differ between any two runs, and do not affect training."""
_LAUNCH = ("trainer", "device", "world_size", "git_commit", "versions")
_SIZES = ("length", "batch_size", "workers")
_UNSET = "unset"
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_ASSIGNMENT = re.compile(r"([-+]{0,2}[A-Za-z][\w./-]*)=(.*)", re.DOTALL)

Options = dict[str, str]


class HasEvents(Protocol):
    """A stored run."""

    @property
    def events(self) -> list[Event]: ...


def options_of(run: HasEvents) -> Options:
    """The options of the last attempt."""
    found = _recorded(run.events)
    for event in attempts(run.events)[-1:]:
        found["command"] = shlex.join(event.get("command") or ())
    return found


def differences(sides: Sequence[Sequence[HasEvents]]) -> dict[str, list[str]]:
    """For each option on which the sides do not agree, its values on each of them."""
    options = [[options_of(run) for run in side] for side in sides]
    found = {}
    for name in dict.fromkeys(name for side in options for each in side for name in each):
        values = [" or ".join(sorted({run.get(name, _UNSET) for run in side})) for side in options]
        if len(set(values)) > 1:
            found[name] = values
    return found


def sweep_options(events: Sequence[Event], run_dir: Path) -> Options:
    """Like `options_of`, with each of the command's arguments as an option of its own."""
    # Lightning may describe its validation data only later, which would look like a difference.
    events = [e for e in events if not str(e.get("split", "")).startswith("validation")]
    script, *words = (attempts(events) or [{}])[-1].get("command") or [""]
    place = f"{run_dir.absolute().as_posix()}/"
    given = _arguments(script, [word for word in words if not _is_part_of(word, place)])
    named = {
        name: text for name, text in given.items() if _plain_name(name) not in _LOCATION_OPTIONS
    }
    return named | _recorded(events)


def varied(runs: Sequence[Options]) -> list[str]:
    """The names of the options that differ, without those that only repeat an earlier one.

    Trainers have few option names in common, so an option that only one trainer has does not count
    as a difference.
    """
    by_trainer: dict[str | None, list[Options]] = {}
    for run in filter(None, runs):
        by_trainer.setdefault(run.get("trainer"), []).append(run)
    values: dict[str, set[str | None]] = {}
    for group in by_trainer.values():
        # Whole rows are compared at once, since a sweep has thousands of runs and few changes.
        changes = set().union(*(run.items() ^ group[0].items() for run in group))
        for name, text in (*group[0].items(), *sorted(changes)):
            values.setdefault(name, set()).add(text)
        for name, _ in changes:
            values[name].add(None)
    names = (name for name, seen in values.items() if len(seen) > 1)
    columns = {name: [_comparable(run.get(name)) for run in runs] for name in names}

    def repeats(name: str, other: str) -> bool:
        pairs = zip(columns[name], columns[other], strict=True)
        return _is_same(name, other) and all(own in (None, theirs) for own, theirs in pairs)

    kept: list[str] = []
    for name in sorted(columns, key=lambda name: columns[name].count(None)):
        if not any(repeats(name, other) for other in kept):
            kept.append(name)
    return sorted(kept, key=_importance)


def _is_part_of(word: str, place: str) -> bool:
    """Whether an argument, such as `--out=runs/a`, says where the run goes."""
    path = word.rpartition("=")[2]
    return "/" in path and f"/{path.strip('./')}/" in place


def _importance(name: str) -> tuple[bool, bool]:
    """A sort key: the learning rate, then the user's other choices, then the environment."""
    is_chosen = name.partition(".")[0] not in (*_LAUNCH, "gpu", "parameters", "trained_parameters")
    return not is_chosen, _plain_name(name) != "lr"


def _is_same(name: str, other: str) -> bool:
    shorter, longer = sorted((_plain_name(name), _plain_name(other)), key=len)
    return f"_{longer}".endswith(f"_{shorter}")


def _plain_name(name: str) -> str:
    last = name.rpartition(".")[2].lstrip("-+").replace("-", "_")
    return last.replace("learning_rate", "lr")


def _comparable(text: str | None) -> float | str | None:
    try:
        return float(text or "")
    except ValueError:
        return text


def _arguments(script: str, arguments: Sequence[str]) -> Options:
    """Parse `--name value`, `--name=value`, `name=value` and `--switch` into options.

    Any other word goes into the option `command`.
    """
    words: dict[str, list[str]] = {"command": [PurePath(script).name] if script else []}
    owner = "command"
    for word in arguments:
        if assignment := _ASSIGNMENT.fullmatch(word):
            words[assignment[1]], owner = [assignment[2]], "command"
        elif _FLAG.fullmatch(word):
            words.setdefault(owner := word, [])
        else:
            words[owner].append(word)
    return {
        name: " ".join(values) if values else "true"
        for name, values in words.items()
        if values or name != "command"
    }


def _recorded(events: Iterable[Event]) -> Options:
    latest: dict[str, Event] = {}
    data = {}
    for event in events:
        if event["kind"] == "dataset":
            data[f"{event.get('split')}_data"] = {name: event.get(name) for name in _SIZES}
        else:
            latest["start" if event["kind"] == "resume" else event["kind"]] = event
    launch, described = latest.get("start", {}), latest.get("options", {})
    found = {
        **(described.get("options") or {}),
        "model": described.get("hyperparameters"),
        "optimizer": described.get("optimizer"),
        **data,
        "model_class": described.get("model"),
        **{name: described.get(name) for name in ("parameters", "trained_parameters")},
        "gpu": latest.get("gpu_model", {}).get("name"),
        **{name: launch.get(name) for name in _LAUNCH},
    }
    flat = _flat(found, "", {})
    for name in _LOCATION_OPTIONS:
        flat.pop(name, None)
    return flat


def _flat(values: Mapping[str, Any], prefix: str, into: Options) -> Options:
    # `json.dumps` for every value would be most of the time that a list of runs takes.
    for name, value in values.items():
        if (kind := type(value)) is dict:
            _flat(value, f"{prefix}{name}.", into)
        elif kind is list:
            into[prefix + name] = json.dumps(value, ensure_ascii=False) if value else "[]"
        elif value is not None:
            into[prefix + name] = str(value).lower() if kind is bool else str(value)
    return into
