"""Decides when a save is due by step or epoch. Saves by time are in `timer.py`."""

from dataclasses import dataclass
from typing import Literal

from stepmeter.checks import Seconds, check_seconds


@dataclass(frozen=True)
class SavePolicy:
    """Without `every_steps` and `every_seconds`, a save is due at each epoch's end."""

    every_steps: int | None = None
    every_seconds: float | Literal["auto"] | None = None
    keep_every_steps: int | None = None

    def is_due_by_count(self, step: int, epoch_ended: bool, saved_step: int) -> bool:
        """All ranks get the same answer."""
        intervals = filter(None, (self.every_steps, self.keep_every_steps))
        if step != saved_step and any(step % interval == 0 for interval in intervals):
            return True
        return epoch_ended and self.every_steps is None and self.every_seconds is None


def check_interval(value: Seconds | None) -> float | Literal["auto"] | None:
    if value is None:
        return None
    try:
        return "auto" if value == "auto" else check_seconds("every_seconds", value)
    except ValueError as error:
        raise ValueError(f'{error}. It can also be "auto".') from None
