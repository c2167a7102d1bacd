"""A hang, as the event log and the summary report it."""

from msgspec import Struct


class Hang(Struct):
    """The fields of a `hang` event."""

    step: int
    part: str
    seconds: float
    """For how long the run has been stuck."""
    suspects: list[int]
    text: str
    """One sentence that names the suspects and says where they are."""
    action: str
