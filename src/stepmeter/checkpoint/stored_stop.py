"""Keeps a run stopped over later launches, for as long as its settings stay the same."""

import inspect
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from stepmeter.engine.run import Run

# Format version 1 may store this reason, but it must not keep a run stopped.
_TRAINERS_STOP = "a callback of the trainer asked to stop"


class StoredStop:
    """Compares a stored stop with the settings that this launch began with."""

    def __init__(self, run: Run, trainer_callbacks: Sequence[object]) -> None:
        self._run = run
        ours = [_described(each) for each in run.callbacks if not each.keeps_stop]
        # Use only the names of the trainer's callbacks, since a setting such as a deadline may
        # change at each launch.
        self._digest = _digest(run, [*ours, *map(_name, trainer_callbacks)])
        self._version_1_digest = _digest(run, [*ours, *map(_described, trainer_callbacks)])

    def to_store(self, reasons: Sequence[str]) -> list[Any] | None:
        """The first reason, the digest of the settings, and any further reasons."""
        return [reasons[0], self._digest, *reasons[1:]] if reasons else None

    def request_again(self, stored: list[Any] | None) -> None:
        run = self._run
        if stored is None or run.plan.checkpoint is None:
            return
        first, digest, *others = stored
        if digest not in (self._digest, self._version_1_digest):
            return
        for reason in (first, *others):
            if reason != _TRAINERS_STOP:
                run.request_stop(reason)
        if run.stop_reasons and run.may_stop:
            run.message(
                f"this run stopped at step {run.step}; to train it further, change its length or "
                "the callback that stopped it"
            )


def _digest(run: Run, callbacks: Iterable[str]) -> int:
    settings = (run.plan.total_steps, run.plan.total_epochs, sorted(callbacks))
    return zlib.crc32(repr(settings).encode())


def _name(callback: object) -> str:
    return type(callback).__name__


def _described(callback: object) -> str:
    """Return the callback's class name and its numeric constructor arguments."""
    names = inspect.signature(type(callback).__init__).parameters
    values = (getattr(callback, name, None) for name in names)
    return f"{_name(callback)}{[value for value in values if isinstance(value, int | float)]}"
