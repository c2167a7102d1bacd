"""The one rule for "did it improve?", and how metric names are understood."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal

Mode = Literal["min", "max"]
Monitored = str | Callable[[Any], float]
"""A metric's name, `"loss"` for the epoch's mean, or a function of the run."""

_MODES: dict[str, Mode] = {
    **dict.fromkeys(("loss", "error", "perplexity", "ppl"), "min"),
    **dict.fromkeys(("accuracy", "acc", "f1", "auc", "auroc"), "max"),
}


def plain_mode(name: str) -> Mode | None:
    """Whether lower or higher is better, if `name` makes that certain."""
    words = re.findall(r"[a-z]+\d*", name.lower())
    modes = {_MODES[word] for word in words if word in _MODES}
    # "reward" counts only as the last word, since names such as reward_std have it too.
    if not modes and words[-1:] == ["reward"]:
        return "max"
    return modes.pop() if len(modes) == 1 else None


def choose_mode(monitor: Monitored, mode: Mode | None) -> Mode:
    if not callable(monitor) and (not isinstance(monitor, str) or not monitor.strip()):
        raise ValueError(
            'monitor must be a name such as "val_loss", or a function that takes the run; got '
            f"{monitor!r}"
        )
    if mode is None and isinstance(monitor, str):
        mode = plain_mode(monitor)
    if mode is None:
        raise ValueError(
            f"Cannot tell whether {name_of(monitor)!r} should fall or rise. Pass "
            'mode="min" or mode="max".'
        )
    if mode not in ("min", "max"):
        raise ValueError(f'mode must be "min" or "max"; got {mode!r}')
    return mode


def name_of(monitor: Monitored) -> str:
    return monitor if isinstance(monitor, str) else getattr(monitor, "__name__", "the function")


def improves(value: float, best: float | None, mode: Mode, min_delta: float = 0.0) -> bool:
    if not math.isfinite(value):
        return False
    if best is None:
        return True
    return value < best - min_delta if mode == "min" else value > best + min_delta


def find_metric(name: str, names: Iterable[str]) -> str | None:
    """The spelling of `name` among `names`: `val_loss` and `eval_loss` are the same thing."""
    known = set(names)
    twin = re.sub(r"^(e?)val(?=[_/])", lambda match: "val" if match[1] else "eval", name)
    return next((spelling for spelling in (name, twin) if spelling in known), None)
