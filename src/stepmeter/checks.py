"""Checks of constructor arguments. Each `check_` returns the value that it was given."""

import math
import re
from datetime import timedelta
from numbers import Integral, Real
from typing import Any

Seconds = float | str | timedelta
"""A number of seconds, or a duration such as `"30m"`, `"1h30m"` or `"4:00:00"`."""

_AMOUNT = r"[0-9]+(?:\.[0-9]+)?|\.[0-9]+"
_SIXTIETHS = r"[0-5][0-9]"
# The forms with a colon or a dash are SLURM's. YAML 1.1 gives those that it knows the same value.
_DURATIONS = (
    rf"(?P<s>{_AMOUNT})",
    " ?".join(rf"(?:(?P<{unit}>{_AMOUNT}) ?{unit})?" for unit in "dhms"),
    rf"(?P<m>[0-9]+):(?P<s>{_SIXTIETHS})",
    rf"(?P<h>[0-9]+):(?P<m>{_SIXTIETHS}):(?P<s>{_SIXTIETHS})",
    rf"(?P<d>[0-9]+)-(?P<h>[01]?[0-9]|2[0-3])(?::(?P<m>{_SIXTIETHS})(?::(?P<s>{_SIXTIETHS}))?)?",
)
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def is_amount(value: object) -> bool:
    """Whether it is a finite number, 0 or more."""
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf


def check_count(name: str, value: Any, least: int = 1) -> int:
    if not is_count(value, least):
        raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}")
    return int(value)


def check_switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return value


def check_number(name: str, value: Any, zero_allowed: bool = False) -> float:
    if not is_amount(value) or not (value or zero_allowed):
        wanted = "a finite number, 0 or more" if zero_allowed else "a finite number above 0"
        raise ValueError(f"{name} must be {wanted}; got {value!r}")
    return float(value)


def check_seconds(name: str, value: Any, zero_allowed: bool = False) -> float:
    """Returns the seconds in any form of `Seconds`."""
    seconds: Any = _parse_duration(value) if isinstance(value, str) else value
    if isinstance(seconds, timedelta):
        seconds = seconds.total_seconds()
    if not is_amount(seconds) or not (seconds or zero_allowed):
        least = ", 0 or more," if zero_allowed else " above 0,"
        raise ValueError(
            f"{name} must be a finite number of seconds{least} or a duration such as 30m, 1h30m "
            f"or 4:00:00; got {value!r}"
        )
    return float(seconds)


def _parse_duration(text: str) -> float | None:
    for form in _DURATIONS:
        if (found := re.fullmatch(form, text.strip().lower())) and any(found.groups()):
            parts = found.groupdict().items()
            return sum(float(amount) * _UNIT_SECONDS[unit] for unit, amount in parts if amount)
    return None
