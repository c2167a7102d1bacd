"""Tracks how much of a step's loss and gradient norm is known at each of its several updates."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from stepmeter.engine.step_sums import Value
from stepmeter.records.types import Update

_UNKNOWN = object()


class Foresight:
    """A step's norm covers all optimizers, and its loss may be complete only after an update.

    Optimizers that share one backward pass are judged together, before the first one steps. Once a
    step has shown that the loss or the norms change between its updates, only the values that are
    already final are used.
    """

    def __init__(self) -> None:
        self._looks_ahead = True
        self._updates_before_loss = 0
        self.begin_step()

    def begin_step(self) -> None:
        self._norms: list[Value | None] = []
        self._ahead: dict[Optimizer, Value | None] = {}
        self._loss_counts: list[int] = []
        self._losses: Sequence[Tensor] = ()

    def add(self, update: Update) -> bool:
        """Record an update, and return whether it has a loss or norm that is not yet judged."""
        counts, self._losses = self._loss_counts, update.losses
        counts.append(len(update.losses))
        self._norms.append(update.grad_norm)
        if len(counts) == 1:
            if update.all_norms and self._looks_ahead:
                self._ahead = dict(update.all_norms)
                self._ahead.pop(update.optimizer, None)
            return True
        was_foreseen = self._ahead.pop(update.optimizer, _UNKNOWN) is update.grad_norm
        if not was_foreseen:
            self._looks_ahead, self._ahead = False, {}
        return not was_foreseen or counts[-1] != counts[-2] or update.grad_norm is None

    @property
    def norms(self) -> list[Value]:
        return [norm for norm in (*self._norms, *self._ahead.values()) if norm is not None]

    @property
    def has_whole_loss(self) -> bool:
        return len(self._loss_counts) > self._updates_before_loss

    def end_step(self) -> None:
        if any(norm is not None for norm in self._ahead.values()):
            self._looks_ahead = False
        early = sum(count < len(self._losses) for count in self._loss_counts)
        self._updates_before_loss = max(self._updates_before_loss, early)
