"""Estimates the FLOPs of any micro-batch from the few whose operators were counted."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
from torch import Tensor

from stepmeter.mfu.description import FlopDescription
from stepmeter.mfu.formula import TransformerFlops
from stepmeter.mfu.observer import OperatorObserver
from stepmeter.mfu.operators import UnknownFlops

Sizes = tuple[int, ...]
Kind = tuple[int, int]
"""The number of autograd nodes that a micro-batch made, and a bit per optimizer it stepped."""

_NODES_MARGIN = 0.25
_MAX_COMPILED_NODES = 32
"""With fewer nodes than this, a single one may be a whole compiled pass."""
_MAX_CACHED_SIZES = 16_384
_FIT_TOLERANCE = 0.01
_REPEATS_THAT_CONFIRM = 3


class MicroBatch(msgspec.Struct):
    """What is read from a batch before the step can change it, and its `kind` once it has run."""

    samples: int
    positions: int
    batch: Any
    formula_flops: Tensor | float | None
    sizes: Sizes
    """Empty while the formula is enough, which saves walking the batch."""
    kind: Kind = (0, 0)

    @property
    def key(self) -> Sizes:
        return (*self.kind, self.samples, *self.sizes) if self.sizes else ()


class FlopEstimator:
    """Uses the formula for the kinds of micro-batch that matched it, and counts for the rest."""

    def __init__(self, formula: TransformerFlops | None, ranks_per_batch: int) -> None:
        self._formula = formula
        self._ranks_per_batch = ranks_per_batch
        self._ever_matched = False
        self._described_methods: set[str] = set()
        self.reset()

    def reset(self) -> None:
        """Drop the counts so far."""
        self._counts = CountedFlops()
        if self._ranks_per_batch > 1:
            self._counts.refuse("one rank's operators do not show which work the ranks share")
        self._matched_by_nodes: dict[int, bool] = {}
        self._needs_counts = self._formula is None

    @property
    def unknown_reason(self) -> str | None:
        """Why no further count can help."""
        return self._counts.unknown_reason if self._needs_counts else None

    def read(self, samples: int, positions: int, batch: Any, counted: bool) -> MicroBatch:
        """Read a batch before its step. `counted` says that its operators will be counted."""
        formula_flops = self._formula(samples, positions, batch) if self._formula else None
        sizes = sample_sizes(samples, batch) if counted or self._needs_counts else ()
        return MicroBatch(samples, positions, batch, formula_flops, sizes)

    def flops(self, micro: MicroBatch) -> Tensor | float | None:
        """The micro-batch's FLOPs, or None if the counts so far do not determine them."""
        if micro.formula_flops is not None and self._formula_applies(micro):
            return micro.formula_flops
        return self._counts(micro.samples, micro.key)

    def learn(self, micro: MicroBatch, observer: OperatorObserver) -> Tensor | float | None:
        """Learn from a micro-batch's operator count, and return that micro-batch's FLOPs."""
        counted = self._counts.learn(micro.samples, micro.key, observer)
        if self._formula is None:
            return counted
        arguments = micro.samples, micro.positions, micro.batch
        matched = self._formula.matches(*arguments, observer, self._ranks_per_batch)
        if matched is None:  # as when a CUDA graph is replayed
            matched = self._ever_matched
        nodes, _ = micro.kind
        self._matched_by_nodes[nodes] = matched and self._matched_by_nodes.get(nodes, True)
        if matched:
            self._ever_matched = True
            return self._formula(*arguments)
        self._needs_counts = True
        if counted and not self._formula.blocks_were_counted(micro.positions, observer):
            self._counts.unknown_reason = "some of the model's layers ran no visible matmul"
            return None
        return counted

    def describe_once(self, micro: MicroBatch) -> FlopDescription | None:
        """FLOPs by part of a counted micro-batch. Once per method, as it may wait for the GPU."""
        description = None
        if self._formula and self._formula_applies(micro):
            if "formula" not in self._described_methods:
                description = self._formula.describe(micro.samples, micro.positions, micro.batch)
        elif "operator count" not in self._described_methods and not self._counts.unknown_reason:
            description = self._counts.describe(micro.samples, micro.positions, micro.key)
        if description:
            self._described_methods.add(description.method)
        return description

    def _formula_applies(self, micro: MicroBatch) -> bool:
        nodes = micro.kind[0]
        if (matched := self._matched_by_nodes.get(nodes)) is not None:
            return matched
        # Padding, a batch of one or a loop over experts changes the nodes, but not the formula.
        return not self._needs_counts and any(
            known > _MAX_COMPILED_NODES and abs(nodes - known) <= _NODES_MARGIN * known
            for known in self._matched_by_nodes
        )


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
        self._is_refused = False
        self._cache: dict[Sizes, float | None] = {}  # FLOPs per sample

    def __call__(self, samples: int, sizes: Sizes) -> float | None:
        """The training FLOPs of a micro-batch; None if the counts so far do not determine them."""
        try:
            per_sample = self._cache[sizes]
        except KeyError:
            if len(self._cache) >= _MAX_CACHED_SIZES:
                self._cache.clear()
            per_sample = self._cache[sizes] = self._predict(sizes)
        return None if per_sample is None else per_sample * samples

    def refuse(self, reason: str) -> None:
        """Stop counting, because no count would give the model's FLOPs."""
        self.unknown_reason, self._is_refused = reason, True

    def learn(self, samples: int, sizes: Sizes, observer: OperatorObserver) -> float | None:
        """Learn from one micro-batch's operator count, and return its FLOPs."""
        self._cache.clear()
        if self._is_refused:
            return None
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
            self.unknown_reason = "batches of the same shape take different FLOPs"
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
    """The dimensions of all the batch's tensors, with each leading batch dimension set to 1."""
    if isinstance(batch, Tensor):
        items: Iterable[object] = (batch,)
    elif isinstance(batch, tuple | list):
        items = batch
    elif isinstance(batch, Mapping):
        items = batch.values()
    else:  # such as a dataclass
        items = [v for v in getattr(batch, "__dict__", {}).values() if isinstance(v, Tensor)]
    sizes: list[int] = []
    for item in items:
        if isinstance(item, Tensor):
            if shape := item.shape:
                sizes += shape
                if shape[0] == samples:
                    sizes[-len(shape)] = 1
        elif not isinstance(item, str | int | float):
            sizes += sample_sizes(samples, item)
    return tuple(sizes)
