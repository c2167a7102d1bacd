"""Computes and checks the loss and the gradient norm that will be logged for a step.

The logged values' arithmetic is repeated in float64, so that a value close to a limit falls on the
same side of it here.
"""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stepmeter.engine.device import Queue
from stepmeter.engine.ranks import Ranks
from stepmeter.engine.step_sums import Value
from stepmeter.records.spikes import Limits

_LOWEST = -sys.float_info.max


class Terms(NamedTuple):
    """This rank's part of a step's loss and gradient norm."""

    host_loss: float
    """The sum of the losses that the host already has."""
    losses: Sequence[Tensor]
    loss_weight: float
    norms: Sequence[Value]


def read_values(terms: Terms, queue: Queue | None, ranks: Ranks) -> list[float]:
    """The loss and the gradient norm over all ranks, in one GPU sync. An unknown one is 0."""
    if queue is not None:
        return device_values(terms, queue, ranks)[0].tolist()
    squares = sum(norm * norm for norm in map(float, terms.norms))
    sums = [terms.host_loss, squares, terms.loss_weight, float(bool(terms.norms))]
    loss, squares, loss_weight, norm_weight = ranks.sum(sums)
    return [loss / (loss_weight or 1), math.sqrt(squares / (norm_weight or 1))]


def device_values(terms: Terms, queue: Queue, ranks: Ranks) -> tuple[Tensor, Value]:
    """Like `read_values`, but on the device and without a GPU sync.

    It also returns a copy of the sum of this rank's losses that are on the device.
    """
    losses = [own.reshape(()) for loss in terms.losses if (own := queue.own(loss)) is not None]
    norms, host_squares = [], 0.0
    for norm in terms.norms:
        if isinstance(norm, Tensor) and (own := queue.own(norm)) is not None:
            norms.append(own.reshape(()))
        else:
            host_squares += float(norm) * float(norm)
    if ranks.world_size == len(terms.losses) == len(losses) == len(terms.norms) == len(norms) == 1:
        values = torch.stack(losses + norms).double()
        return values, values[0]
    weights = [terms.loss_weight, float(bool(terms.norms))]
    sums = queue.upload([terms.host_loss, host_squares, *weights])
    own_loss: Value = 0.0
    if losses or norms:
        stacked = torch.stack(losses + norms).double()
        sums[0].add_(own_loss := stacked[: len(losses)].sum())
        sums[1].add_(stacked[len(losses) :].square().sum())
    if ranks.world_size > 1:
        # With NCCL this makes the stream wait, not the host.
        ranks.start_sum(sums).wait()
    values = sums[:2] / sums[2:].clamp(min=1)
    values[1].sqrt_()
    return values, own_loss


class DeviceChecks:
    """`Limits.are_exceeded` and `math.isfinite` for values on the device, in few kernels."""

    def __init__(self, values: Tensor) -> None:
        self._values = values
        self._finite = values.nan_to_num(_LOWEST, _LOWEST, _LOWEST)

    def is_spike(self, limits: Limits) -> Tensor:
        loss, norm = self._finite.unbind()
        return (loss > limits.loss) | (norm > limits.grad_norm)

    def is_fault(self, loss_scale: Tensor | None) -> Tensor:
        """While a scaler can still lower its scale, a non-finite norm is an ordinary overflow."""
        is_bad = self._finite != self._values
        if loss_scale is None:
            return is_bad.any()
        return is_bad[0] | (is_bad[1] & (loss_scale.reshape(()) <= 1))
