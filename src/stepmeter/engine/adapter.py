"""What the engine asks of a trainer."""

from typing import Protocol

from stepmeter.engine.run import TrainerView


class Adapter(TrainerView, Protocol):
    """The facts that only the trainer knows, and the two things that the engine has it do."""

    @property
    def wants_to_stop(self) -> bool:
        """Whether the trainer has been told to take no further step."""

    @property
    def stopped_early(self) -> bool:
        """Whether the trainer, its timer or a callback of its own ends the run early."""

    def stop(self) -> None:
        """Make the trainer end before another step."""

    def hand_over_rates(self, replace_scheduler: bool) -> None:
        """Tell the trainer that the engine sets the learning rates, so its logs show them."""
