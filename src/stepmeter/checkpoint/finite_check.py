"""Finds weights that training has made non-finite, which must not replace a good checkpoint."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from stepmeter.checkpoint.weights import live_weights, local_share


class FiniteCheck:
    """Ignores weights that start out infinite, and buffers such as a mask or a 0/0 metric."""

    def __init__(self, model: nn.Module) -> None:
        self._excused = [name for name, tensor in live_weights(model) if _is_exempt(name, tensor)]

    def first_non_finite(self, weights: Iterable[tuple[str, Any]]) -> str | None:
        for name, tensor in weights:
            if _non_finite(tensor) is not None and not self._is_excused(name):
                return name
        return None

    def _is_excused(self, name: str) -> bool:
        # A saved name lacks the prefix of a wrapper such as DDP's.
        return any(f".{known}".endswith(f".{name}") for known in self._excused)


def _is_exempt(name: str, tensor: Any) -> bool:
    if not isinstance(tensor, nn.Parameter) and not name.endswith(("running_mean", "running_var")):
        return True
    return (extreme := _non_finite(tensor)) is not None and not math.isnan(extreme)


def _non_finite(tensor: Any) -> float | None:
    """Return a non-finite value from this rank's shard, or `None`. It needs no large temporary."""
    share = local_share(tensor)
    if share is None or not share.is_floating_point():
        return None
    extremes = torch.aminmax(share.half() if share.element_size() == 1 else share)
    return next((value for value in map(float, extremes) if not math.isfinite(value)), None)
