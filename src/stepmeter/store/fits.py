"""Gives each fit a directory of its own, where the trainer's default is the same for all.

The first has the default itself, and the later ones have `fit-2`, `fit-3` and so on inside it.
"""

import contextlib
import itertools
from pathlib import Path

from stepmeter.store import layout
from stepmeter.store.events import launches
from stepmeter.store.history import Origin
from stepmeter.store.index import checkpoints_in


def claim_fit(home: Path, origin: Origin) -> Path:
    """The directory of the run that `origin` continues, or else an unused one."""
    for folder in _fits(home) if origin.step else ():
        if origin.continues(folder):
            return folder
    later = (home / f"fit-{count}" for count in itertools.count(2))
    return next(filter(_claim, itertools.chain([home], later)))


def newest_fit(home: Path) -> Path:
    """Return the most recently launched fit directory, preferring those that have taken a step."""
    if len(fits := _fits(home)) == 1:
        return home
    return max(fits, key=_recency)


def _recency(fit: Path) -> tuple[bool, float]:
    steps = layout.locate(fit, layout.STEPS)
    has_rows = steps.is_file() and steps.stat().st_size > len(layout.header(layout.STEPS))
    time = max((launch["time"] for launch in launches(fit)), default=0)
    return has_rows or bool(checkpoints_in(fit)), time


def _fits(home: Path) -> list[Path]:
    return [home, *(index.parent for index in sorted(home.glob(f"fit-*/{layout.INDEX}")))]


def _claim(folder: Path) -> bool:
    """Claim `folder` if it is unused. Of two processes that try at once, only one succeeds."""
    logs = (layout.locate(folder, name) for name in (layout.EVENTS, layout.STEPS))
    if any(log.exists() and not layout.is_foreign(log) for log in logs):
        return False
    # Opening the run directory explains any other fault.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            (folder / layout.INDEX).touch(exist_ok=False)
        except FileExistsError:
            return False
    return True
