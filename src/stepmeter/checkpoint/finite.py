"""Tells weights that training has poisoned from those that were never finite, such as a mask."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from stepmeter.checkpoint.weights import live_weights, local_share


class FiniteCheck:
    def __init__(self, model: nn.Module) -> None:
        self._never_finite = [
            name
            for name, tensor in live_weights(model)
            if (extreme := _non_finite(tensor)) is not None
            and not (isinstance(tensor, nn.Parameter) and math.isnan(extreme))
        ]

    def first_poisoned(self, weights: Iterable[tuple[str, Any]]) -> str | None:
        for name, tensor in weights:
            if _non_finite(tensor) is not None and not self._is_excused(name):
                return name
        return None

    def _is_excused(self, name: str) -> bool:
        # A saved name lacks the prefix of a wrapper such as DDP's.
        return any(f".{known}".endswith(f".{name}") for known in self._never_finite)


def _non_finite(tensor: Any) -> float | None:
    """A non-finite value of this rank's share of `tensor`, found without a large temporary."""
    share = local_share(tensor)
    if share is None or not share.is_floating_point():
        return None
    extremes = torch.aminmax(share.half() if share.element_size() == 1 else share)
    return next((value for value in map(float, extremes) if not math.isfinite(value)), None)
