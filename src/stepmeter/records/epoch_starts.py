"""Remembers the loss and gradient norm at an epoch's start, for the next epoch's spike limits."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from stepmeter.records.spike_limit import WINDOW
from stepmeter.records.types import LAG, Step


class _Start(NamedTuple):
    epoch: int
    step: int
    highs: Sequence[float | None]
    """The highest loss and gradient norm of the epoch's first `LAG + 1` steps, except spikes."""


class EpochStarts:
    """With data in a fixed order, an epoch's first losses can exceed the previous epoch's last.

    The recent steps that spike detection compares with include an epoch's start only if epochs are
    short.
    """

    def __init__(self, state: Iterable[Sequence[Any]] = ()) -> None:
        self._starts = deque((_Start(*start) for start in state), 2)

    def add(self, step: Step) -> int:
        """Return how many steps of its epoch came before this one."""
        starts = self._starts
        if not starts or starts[-1].epoch != step.epoch:
            starts.append(_Start(step.epoch, step.step, (None, None)))
        if (age := step.step - starts[-1].step) <= LAG and not step.spike:
            highs = map(_highest, starts[-1].highs, (step.loss, step.grad_norm))
            starts[-1] = starts[-1]._replace(highs=[*highs])
        return age

    def highs_before(self, step: int, epoch: int) -> Sequence[float | None] | None:
        """For the first `LAG + 1` steps after a long epoch, the values at which that one began.

        The answer is the same whether or not the `LAG` steps before `step` have been added.
        """
        for start in reversed(self._starts):
            if start.epoch != epoch:
                return start.highs if step - start.step > WINDOW else None
            if step - start.step > LAG:
                break
        return None

    def state_dict(self) -> list[list[Any]]:
        return [[epoch, step, [*highs]] for epoch, step, highs in self._starts]


def _highest(*values: float | None) -> float | None:
    return max((each for each in values if each is not None and math.isfinite(each)), default=None)
