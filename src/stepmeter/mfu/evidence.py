"""What the micro-batches that were watched say about the FLOPs of the others."""

from collections.abc import Mapping
from typing import Any

import msgspec
from torch import Tensor

from stepmeter.mfu.counter import CountedFlops, Sizes, sample_sizes
from stepmeter.mfu.description import FlopDescription
from stepmeter.mfu.formula import TransformerFlops
from stepmeter.mfu.observer import OperatorObserver

Kind = tuple[int, int]
"""The autograd nodes that a micro-batch made, and a bit for each optimizer that it stepped."""

_NODES_MARGIN = 0.25
_MOST_COMPILED_NODES = 32
"""With fewer nodes than this, a single one may be a whole compiled pass."""


class MicroBatch(msgspec.Struct):
    samples: int
    positions: int
    batch: Any
    by_formula: Tensor | float | None
    sizes: Sizes
    kind: Kind = (0, 0)

    @property
    def key(self) -> Sizes:
        return (*self.kind, self.samples, *self.sizes) if self.sizes else ()


class Evidence:
    """The formula stands for the kinds of step that bore it out, and counts for the rest."""

    def __init__(self, formula: TransformerFlops | None, ranks_per_batch: int) -> None:
        self._formula = formula
        self._ranks_per_batch = ranks_per_batch
        self._has_fitted = False
        self._described: set[bool] = set()
        self.forget()

    def forget(self) -> None:
        self._counter = CountedFlops()
        self._fits_by_nodes: dict[int, bool] = {}
        self._needs_sizes = self._formula is None

    @property
    def unknown_reason(self) -> str | None:
        """Why no further count can help."""
        return self._counter.unknown_reason if self._needs_sizes else None

    def measure(self, samples: int, positions: int, batch: Any, watched: bool) -> MicroBatch:
        """What must be taken from a batch before the step can change it."""
        if watched and isinstance(batch, Mapping):
            batch = dict(batch)
        by_formula = self._formula(samples, positions, batch) if self._formula else None
        sizes = sample_sizes(samples, batch) if watched or self._needs_sizes else ()
        return MicroBatch(samples, positions, batch, by_formula, sizes)

    def flops(self, micro: MicroBatch) -> Tensor | float | None:
        if micro.by_formula is not None and self._formula_fits(micro):
            return micro.by_formula
        return self._counter(micro.samples, micro.key)

    def learn(self, micro: MicroBatch, seen: OperatorObserver) -> Tensor | float | None:
        """Take in a micro-batch that was watched, and give its own FLOPs."""
        counted = self._counter.learn(micro.samples, micro.key, seen)
        if self._formula is None:
            return counted
        shape = micro.samples, micro.positions, micro.batch
        fits = self._formula.check(*shape, seen, self._ranks_per_batch)
        if fits is None:  # as when a CUDA graph is replayed
            fits = self._has_fitted
        self._has_fitted |= fits
        nodes, _ = micro.kind
        self._fits_by_nodes[nodes] = fits and self._fits_by_nodes.get(nodes, True)
        self._needs_sizes |= not fits
        if fits:
            return self._formula(*shape)
        if counted and not self._formula.shows_its_blocks(micro.positions, seen):
            self._counter.unknown_reason = "some of the model's layers showed no matrix product"
            return None
        return counted

    def describe_if_new(self, micro: MicroBatch) -> FlopDescription | None:
        """FLOPs by part of a micro-batch that was watched, if it is the first of its method."""
        by_formula = self._formula if self._formula_fits(micro) else None
        if bool(by_formula) in self._described:
            return None
        if by_formula:
            description = by_formula.describe(micro.samples, micro.positions, micro.batch)
        elif self._counter.unknown_reason:
            return None
        else:
            description = self._counter.describe(micro.samples, micro.positions, micro.key)
        if description:
            self._described.add(bool(by_formula))
        return description

    def _formula_fits(self, micro: MicroBatch) -> bool:
        kinds, nodes = self._fits_by_nodes, micro.kind[0]
        if (fits := kinds.get(nodes)) is not None:
            return fits
        # Padding, a batch of one or a loop over experts changes the nodes, but not the formula.
        return not self._needs_sizes and any(
            fitted > _MOST_COMPILED_NODES and abs(nodes - fitted) <= _NODES_MARGIN * fitted
            for fitted in kinds
        )
