"""When a save is due. It is a pure question: the step and the time are passed in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SavePolicy:
    """Without `every_steps` and `every_seconds`, a save is due at each epoch's end."""

    every_steps: int | None = None
    every_seconds: float | None = None
    keep_every_steps: int | None = None

    def is_due_by_count(self, step: int, epoch_ended: bool, saved_step: int) -> bool:
        """All ranks get the same answer."""
        intervals = filter(None, (self.every_steps, self.keep_every_steps))
        if step != saved_step and any(step % interval == 0 for interval in intervals):
            return True
        return epoch_ended and self.every_steps is None and self.every_seconds is None

    def is_due_by_time(self, seconds_since_save: float) -> bool:
        """Ranks' clocks differ, so this can only be a reason to request a save."""
        return self.every_seconds is not None and seconds_since_save >= self.every_seconds
