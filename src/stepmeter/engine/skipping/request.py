"""What the guards ask of the engine, and what it tells them."""

from collections.abc import Callable, Sequence
from typing import Protocol

from stepmeter.engine.step_sums import Value
from stepmeter.records.types import Step

SpikeReport = Callable[[Step, bool], None]
"""Called with each step as it arrives, and whether all of the step's updates were skipped."""


class FaultPolicy(Protocol):
    """Says how many non-finite updates may be left out before training has to end."""

    def skips_left(self, step: int) -> int:
        """How many updates in a row may be skipped from `step` on, given the reports so far."""

    def report(self, step: int, is_fault: bool, losses: Sequence[Value] | None) -> None:
        """Record a step, and raise if no skip is left. If `losses` is `None`, run no collective."""


class SkipRequest:
    """Which updates are to be left out."""

    def __init__(self) -> None:
        self.owner: str | None = None
        self.faults: FaultPolicy | None = None
        self.spikes: SpikeReport | None = None

    def refuse_updates_in_backward(self) -> None:
        if self.owner is not None:
            raise ValueError(
                f"{self.owner} cannot hold back an update that is made during the backward pass, "
                f"as layer-wise optimizers and LOMO do. Remove {self.owner}, or use an ordinary "
                "optimizer."
            )
