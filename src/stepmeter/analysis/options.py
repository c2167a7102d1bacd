"""A run's settings as flat text, and those in which runs differ."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stepmeter.analysis.reading import StoredRun
from stepmeter.store.events import attempts

_LOCATION_OPTIONS = ("output_dir", "logging_dir", "run_name", "default_root_dir")
"""These tell any two runs apart, and change nothing."""
_UNSET = "unset"


def options_of(run: StoredRun) -> dict[str, str]:
    """Those of the last attempt."""
    found: dict[str, Any] = {}
    for event in attempts(run.events)[-1:]:
        found["command"] = shlex.join(event.get("command") or ())
        names = ("trainer", "device", "world_size", "git_commit", "versions")
        found |= {name: event.get(name) for name in names}
    for event in run.events_of("gpu_model")[-1:]:
        found["gpu"] = event.get("name")
    for event in run.events_of("dataset"):
        sizes = ("length", "batch_size", "workers")
        found[f"{event.get('split')}_data"] = {name: event.get(name) for name in sizes}
    for event in run.events_of("options")[-1:]:
        found |= {name: event.get(name) for name in ("parameters", "trained_parameters")}
        found = (event.get("options") or {}) | found
        found |= {"model_class": event.get("model"), "model": event.get("hyperparameters")}
    return {name: text for name, text in _flat(found) if name not in _LOCATION_OPTIONS}


def differences(sides: Sequence[Sequence[StoredRun]]) -> dict[str, list[str]]:
    """For each option on which the sides do not agree, its values on each of them."""
    options = [[options_of(run) for run in side] for side in sides]
    found = {}
    for name in dict.fromkeys(name for side in options for each in side for name in each):
        values = [" or ".join(sorted({run.get(name, _UNSET) for run in side})) for side in options]
        if len(set(values)) > 1:
            found[name] = values
    return found


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield prefix + name, text
