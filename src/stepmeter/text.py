"""Formats numbers, units and names for display."""

import math
from collections.abc import Iterable


def join(fields: Iterable[str | None]) -> str:
    return " · ".join(field for field in fields if field)


def listed(names: list[str]) -> str:
    """`a, b and c`."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def amount(value: float) -> str:
    """`1.23M`, `4.56K` or a whole number; below ten, enough digits to tell it from zero."""
    for scale, suffix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "K")):
        if value >= scale * 0.9995:
            return f"{value / scale:.2f}{suffix}"
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


def rate(value: float | None, unit: str) -> str | None:
    return None if value is None else f"{amount(value)} {plural(unit)}/s"


def plural(unit: str) -> str:
    if unit.endswith(("ch", "sh", "x")):
        return f"{unit}es"
    return unit if unit.endswith("s") else f"{unit}s"


def number(value: float) -> str:
    if 10 <= abs(value) < 1e12 and value == round(value):
        return f"{value:.0f}"
    return f"{value:.4f}" if 0.01 <= abs(value) < 1000 else f"{value:.4g}"


def milliseconds(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def clock_time(seconds: float) -> str:
    minutes, second = divmod(math.floor(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds < 60 else clock_time(seconds)


def how_to_resume(step: int) -> str:
    return f"run the same command again, and resume from the checkpoint of step {step:,}"


def printable(text: str) -> str:
    """Spell out control codes, so that a user's text cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else plural(noun)}"


def size(count_bytes: float) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count_bytes >= 2**power:
            return f"{count_bytes / 2**power:.1f} {unit}"
    return f"{count_bytes:.0f} B"


def step_range(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"
