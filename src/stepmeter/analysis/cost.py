"""What each cause of the verdict reports."""

from typing import NamedTuple


class Cost(NamedTuple):
    """One avoidable cost, with the `seconds` that removing it could save."""

    cause: str
    seconds: float
    evidence: str
    advice: str | None
