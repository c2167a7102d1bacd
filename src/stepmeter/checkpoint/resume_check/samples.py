"""Reduces a tensor to one number, at a cost that does not grow with the tensor."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

T = TypeVar("T")

_ELEMENTS = 256
# A constant that is computed at each launch may differ in its last bit on another machine.
_TOLERANCE = 1e-6


def checksum(tensor: object) -> float | None:
    return checksums([tensor])[0]


def checksums(tensors: Sequence[object]) -> list[float | None]:
    """Return a checksum of evenly spaced elements of each plain tensor, and `None` for the rest.

    It syncs with a GPU once per dtype, not once per tensor.
    """
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for place, tensor in enumerate(tensors):
        if isinstance(tensor, Tensor) and _is_plain(tensor):
            view = tensor.detach() if tensor.requires_grad else tensor
            shape, steps = _picks(view.shape)
            picked = view.as_strided(shape, tuple(map(operator.mul, view.stride(), steps)))
            groups[tensor.device, tensor.dtype][place] = picked.flatten()
    sums: dict[int, float] = {}
    for group in groups.values():
        joined = torch.cat(list(group.values())).cpu()
        values = (joined.abs() if joined.is_complex() else joined).double().numpy()
        sums.update(
            zip(group, _weighted_sums(values, [*map(Tensor.numel, group.values())]), strict=True)
        )
    return [sums.get(place) for place in range(len(tensors))]


def agree(first: float | None, second: float | None) -> bool:
    if first is None or second is None:
        return first is second
    return math.isclose(first, second, rel_tol=_TOLERANCE)


def spread(items: Sequence[T], most: int) -> Sequence[T]:
    """Return at most `most` items, evenly spaced from the first to the last."""
    if len(items) <= most:
        return items
    return [items[place * (len(items) - 1) // (most - 1)] for place in range(most)]


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_meta or tensor.is_quantized or tensor.is_nested)


@lru_cache(maxsize=256)
def _picks(shape: torch.Size) -> tuple[list[int], list[int]]:
    """How many elements to take in each dimension, and how far apart."""
    per_dimension = _ELEMENTS ** (1 / max(len(shape), 1))
    steps = [math.ceil(length / per_dimension) or 1 for length in shape]
    return [-(-length // step) for length, step in zip(shape, steps, strict=True)], steps


def _weighted_sums(values: Any, counts: Sequence[int]) -> Iterator[float]:
    """Yield one sum per tensor, weighted so that order matters and no two terms can cancel."""
    is_usable, weights = np.abs(values) < 1e30, np.arange(1.0, max(counts) + 1)
    with np.errstate(all="ignore"):
        terms = 2 * np.abs(values) + values
    for start, end in pairwise(accumulate(counts, initial=0)):
        usable = terms[start:end][is_usable[start:end]]
        yield float(usable.dot(weights[: len(usable)]))
