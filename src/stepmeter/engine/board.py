"""A trainer's own loggers, as `Dashboard` sees them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from stepmeter.engine.run import Run

TakeFigures = Callable[[], dict[str, float]]
"""Gives the figures of the steps delivered since the last call."""


class Board(Protocol):
    def connect(self, run: "Run", take_figures: TakeFigures) -> bool:
        """Log the figures whenever the trainer logs. False if this rank never will.

        Call it on every rank.
        """

    def close(self) -> None:
        """Leave the trainer as it was."""
