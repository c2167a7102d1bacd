"""Tells whether a resumed run still has the settings under which it was stopped."""

import inspect
import zlib
from collections.abc import Iterable

from stepmeter.engine.adapter import Plan


def settings_digest(plan: Plan, callbacks: Iterable[object]) -> int:
    """Changes with the run's length, with its callbacks, and with the numbers given to them."""
    settings = sorted(f"{type(each).__name__}{_numbers(each)}" for each in callbacks)
    return zlib.crc32(repr((plan.total_steps, plan.total_epochs, settings)).encode())


def _numbers(callback: object) -> list[float]:
    names = inspect.signature(type(callback).__init__).parameters
    values = (getattr(callback, name, None) for name in names)
    return [value for value in values if isinstance(value, int | float)]
