"""Training FLOPs of any model, from counts of a few real micro-batches."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from stepmeter.mfu.description import FlopDescription
from stepmeter.mfu.observer import OperatorObserver
from stepmeter.mfu.operators import UnknownFlops

Sizes = tuple[int, ...]

_MAX_REMEMBERED_SIZES = 16_384
_FIT_TOLERANCE = 0.01
_REPEATS_THAT_CONFIRM = 3


class CountedFlops:
    """Learns FLOPs per sample as a function of a micro-batch's sizes.

    Sizes that were counted keep their count, once a few repeated counts have agreed. Other sizes
    are predicted when a quadratic fits more counts than it has terms. `unknown_reason` says why
    counting is of no use, if it is.
    """

    def __init__(self) -> None:
        self.unknown_reason: str | None = None
        self._counts: dict[Sizes, dict[str, float]] = {}
        self._repeats = 0
        self._flops_per_sample: dict[Sizes, float | None] = {}

    def __call__(self, samples: int, sizes: Sizes) -> float | None:
        """The training FLOPs of a micro-batch; None if the counts so far do not settle them."""
        try:
            per_sample = self._flops_per_sample[sizes]
        except KeyError:
            if len(self._flops_per_sample) >= _MAX_REMEMBERED_SIZES:
                self._flops_per_sample.clear()
            per_sample = self._flops_per_sample[sizes] = self._predict(sizes)
        return None if per_sample is None else per_sample * samples

    def learn(self, samples: int, sizes: Sizes, observer: OperatorObserver) -> float | None:
        """Take the count of one micro-batch, and give its FLOPs."""
        self._flops_per_sample.clear()
        try:
            parts = observer.flops_by_part()
        except UnknownFlops as error:
            self.unknown_reason = str(error)
            return None
        flops = float(sum(parts.values()))
        if not (samples and sizes):
            self.unknown_reason = "the batch shows no samples or no tensors"
        elif sizes not in self._counts:
            self._counts[sizes] = {part: each / samples for part, each in sorted(parts.items())}
        elif math.isclose(
            flops / samples, sum(self._counts[sizes].values()), rel_tol=_FIT_TOLERANCE
        ):
            self._repeats += 1
        else:
            self.unknown_reason = "batches of the same sizes take different work"
        if self._repeats >= _REPEATS_THAT_CONFIRM and not any(self._counts.values()):
            self.unknown_reason = "the step multiplied no matrices"
        return flops

    def describe(self, samples: int, positions: int, sizes: Sizes) -> FlopDescription | None:
        """FLOPs by part of a micro-batch that was counted; per token if it has positions."""
        parts = self._counts.get(sizes)
        if not parts:
            return None
        length = positions / samples if positions else 1
        per_unit = {part: flops / length for part, flops in parts.items()}
        return FlopDescription("operator count", "token" if positions else "sample", per_unit)

    def _predict(self, sizes: Sizes) -> float | None:
        if self.unknown_reason:
            return None
        totals = {
            counted: float(sum(parts.values()))
            for counted, parts in self._counts.items()
            if len(counted) == len(sizes)
        }
        if sizes in totals and self._repeats >= _REPEATS_THAT_CONFIRM:
            return totals[sizes]
        return _quadratic_estimate(totals, sizes) if len(totals) >= 3 else None


def _quadratic_estimate(totals: dict[Sizes, float], wanted: Sizes) -> float | None:
    """The value at `wanted` of the quadratic through `totals`, if they determine and confirm it."""
    points = np.array([*totals, wanted], dtype=float)
    points /= points[:-1].max(axis=0).clip(min=1)
    if points[-1].max() > 2:  # Too far beyond what was seen.
        return None
    points = np.unique(np.column_stack([np.ones(len(points)), points]), axis=1)
    rows, columns = np.triu_indices(points.shape[1])
    terms = points[:, rows] * points[:, columns]
    known, values = terms[:-1], np.array(list(totals.values()))
    coefficients, _, rank, _ = np.linalg.lstsq(known, values, rcond=None)
    determined = np.linalg.matrix_rank(terms) == rank
    confirmed = rank + 2 <= len(values) and np.allclose(
        known @ coefficients, values, _FIT_TOLERANCE
    )
    estimate = float(terms[-1] @ coefficients)
    return estimate if determined and confirmed and estimate > 0 else None


def sample_sizes(samples: int, batch: object) -> Sizes:
    """The dimensions of the batch's tensors in a row, with 1 for a leading one of `samples`."""
    if isinstance(batch, torch.Tensor):
        items: Iterable[object] = (batch,)
    elif isinstance(batch, tuple | list):
        items = batch
    elif isinstance(batch, Mapping):
        items = batch.values()
    else:  # such as a dataclass
        items = [each for each in getattr(batch, "__dict__", {}).values() if torch.is_tensor(each)]
    sizes: list[int] = []
    for item in items:
        if isinstance(item, torch.Tensor):
            if shape := item.shape:
                sizes += shape
                if shape[0] == samples:
                    sizes[-len(shape)] = 1
        elif not isinstance(item, str | int | float):
            sizes += sample_sizes(samples, item)
    return tuple(sizes)
