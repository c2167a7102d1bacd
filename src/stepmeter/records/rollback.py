"""What a callback asks of a rollback, and what the summary keeps of one."""

from msgspec import Struct


class RollbackRequest(Struct, frozen=True):
    """Which checkpoints a rollback may need, and when one is due. It is the same on every rank."""

    safe_step: int
    """A rollback goes to the newest checkpoint at or before this step."""
    held_step: int
    """Checkpoints up to this step are kept too, since `safe_step` may soon pass them."""
    due_step: int | None = None
    """Roll back after this step."""


class Rollback(Struct, frozen=True):
    """The updates after `to_step` were undone, up to and including that of `step`."""

    step: int
    to_step: int
    seconds: float
    """The time of those steps."""
