"""Keeps the weights that a validation scored, until it is known whether they are to be saved.

A moving average or an optimizer's evaluation mode is swapped in for the validation alone, and an
epoch's last hooks can change the weights too. Either way the save would find other weights.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from stepmeter.checkpoint.snapshot import Snapshot
from stepmeter.checkpoint.weights import Digest, digest, local_weights, trained_names
from stepmeter.engine.layer_hooks import LayerHooks
from stepmeter.engine.plan import Plan


class ScoredWeights:
    """A host copy of the trained weights, taken as a validation runs the model."""

    def __init__(self, plan: Plan, writes: bool) -> None:
        self._plan = plan
        self._is_needed = writes or plan.sharded
        self._snapshot = Snapshot()
        self._names: list[str] = []
        self._digest: Digest | None = None
        self._copy: dict[str, Tensor] | None = None
        self._is_awaited = False
        # The swap may last only for the forward pass, so copy when the first trained layer runs.
        trained = (
            (name, module)
            for name, module in plan.model.named_modules()
            if any(parameter.requires_grad for parameter in module.parameters(recurse=False))
        )
        first = [] if plan.sharded else [next(trained, None)]
        self._layer_hook = LayerHooks(dict(filter(None, first)), lambda *_: self._take())

    def begin_validation(self) -> None:
        self._digest = self._copy = None
        if self._is_needed:
            self._names, self._is_awaited = trained_names(self._plan), True
            self._layer_hook.place()

    def end_forward(self) -> None:
        """Copy the weights now if the validation never ran the hooked layer."""
        self._layer_hook.remove()
        self._take()

    def have_changed(self) -> bool:
        return self._digest is not None and digest(self._live()) != self._digest

    def can_be_put_back(self) -> bool:
        if self._copy is None:
            return self._digest is None
        return _shapes(self._live()) == _shapes(self._copy)

    @contextlib.contextmanager
    def put_back(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def release(self) -> None:
        self._layer_hook.remove()
        self._digest = self._copy = None
        self._snapshot.release()

    def _take(self) -> None:
        if self._is_awaited:
            self._is_awaited = False
            # A buffer made in inference mode would refuse writes outside it.
            with torch.inference_mode(False), torch.no_grad():
                weights = self._live()
                self._digest = digest(weights)
                self._copy = (load := self._snapshot.take(weights)) and load()

    def _live(self) -> dict[str, Tensor]:
        weights = local_weights(self._plan)
        return {name: weights[name] for name in self._names if name in weights}

    def _swap(self) -> None:
        if self._copy is not None:
            # Tied weights have one copy, which must be swapped once.
            pairs = {id(self._copy[n]): (self._copy[n], live) for n, live in self._live().items()}
            for held, live in pairs.values():
                current = live.to("cpu", copy=True)
                live.data.copy_(held)
                held.copy_(current)


def _shapes(weights: dict[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in weights.items()}
