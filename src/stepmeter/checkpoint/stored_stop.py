"""Keeps a run stopped over later launches, for as long as its settings stay the same."""

import inspect
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from stepmeter.engine.run import Run

# Format version 1 can give this as a reason to stay stopped, which it is not.
_TRAINERS_STOP = "a callback of the trainer asked to stop"
# A default that a later release adds must not undo a stored stop.
_UNCOUNTED = ("MemoryReport", "SlowRankDetector")


def stored_stop(run: Run, reasons: Sequence[str]) -> list[Any] | None:
    """The first reason, the digest of the settings, and any further reasons."""
    return [reasons[0], _digest(run, run.callbacks), *reasons[1:]] if reasons else None


def stay_stopped(run: Run, stored: list[Any] | None, trainer_callbacks: Iterable[object]) -> None:
    if stored is None or run.plan.checkpoint is None:
        return
    first, digest, *others = stored
    # Format version 1 can have the trainer's callbacks in its digest too.
    if digest not in (
        _digest(run, run.callbacks),
        _digest(run, [*run.callbacks, *trainer_callbacks]),
    ):
        return
    for reason in (first, *others):
        if reason != _TRAINERS_STOP:
            run.request_stop(reason)
    if run.stop_reasons and run.may_stop:
        run.message(
            f"this run stopped at step {run.step}; to train it further, change its length or "
            "the callback that stopped it"
        )


def _digest(run: Run, callbacks: Iterable[object]) -> int:
    """Changes with the run's length, with its callbacks, and with the numbers given to them."""
    names = ((type(each).__name__, each) for each in callbacks)
    settings = sorted(f"{name}{_numbers(each)}" for name, each in names if name not in _UNCOUNTED)
    return zlib.crc32(repr((run.plan.total_steps, run.plan.total_epochs, settings)).encode())


def _numbers(callback: object) -> list[float]:
    names = inspect.signature(type(callback).__init__).parameters
    values = (getattr(callback, name, None) for name in names)
    return [value for value in values if isinstance(value, int | float)]
