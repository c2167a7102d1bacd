"""Everything that callbacks ask of a run. The engine reads it, and nothing calls the engine."""

from collections import deque
from dataclasses import dataclass

from stepmeter.engine.skipping.request import SkipRequest
from stepmeter.records.rollback import RollbackRequest
from stepmeter.schedules import Schedule


@dataclass(slots=True)
class RateRequest:
    """How the learning rates are to be set. Every rank asks for the same, so it needs no vote."""

    active: bool = False
    owner: str | None = None
    """What asked for a schedule, which replaces the trainer's default scheduler."""
    schedule: Schedule | None = None
    override: tuple[Schedule, int] | None = None
    """A schedule that stands in for `schedule`, and the steps done before it began."""
    factor: float = 1.0
    min_lr: float = 0.0
    """The factor takes the first group's learning rate no lower than this."""
    scale: float = 1.0
    """Multiplies the result of all that."""


class Requests:
    """This rank's requests, and which of them any rank is known to have made."""

    def __init__(self) -> None:
        self.stop_reasons: list[str] = []
        self.save = False
        self.pause_reason: str | None = None
        """It travels as a vote to save."""
        self.rate = RateRequest()
        self.rollback: RollbackRequest | None = None
        """Every rank asks for the same, so it needs no vote."""
        self.skips = SkipRequest()
        self.metrics: list[str] = []
        self.others: deque[object] = deque()
        """Those for `on_request`. Any thread may add one."""
        self.agreed_stop = False
        self.agreed_save = False
        self.agreed_others = False

    def take_votes(self) -> list[float]:
        """For an all-reduce. A save is voted for once, and the rest for as long as they stand."""
        if save := self.save:
            self.save = False
        return [float(bool(self.stop_reasons)), float(save), float(bool(self.others))]

    def count_votes(self, stops: float, saves: float, others: float) -> None:
        self.agreed_stop = bool(stops)
        self.agreed_save |= bool(saves)
        self.agreed_others |= bool(others)

    def take_others(self) -> list[object]:
        self.agreed_others = False
        return [self.others.popleft() for _ in range(len(self.others))]
