"""When a save is due. Time is passed in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cadence:
    every_steps: int | None = None
    every_seconds: float | None = None

    def is_due_by_count(self, step: int, epoch_ended: bool, saved_step: int) -> bool:
        """All ranks get the same answer."""
        if self.every_steps is not None:
            return step % self.every_steps == 0 and step != saved_step
        return epoch_ended and self.every_seconds is None

    def is_due_by_time(self, seconds_since_save: float) -> bool:
        """Ranks' clocks differ, so this can only be a reason to call a vote."""
        return self.every_seconds is not None and seconds_since_save >= self.every_seconds
