"""Training FLOPs of a transformer, from its shape alone."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from stepmeter.engine.counting import IGNORED_LABEL
from stepmeter.mfu.description import TOLERANCE, FlopDescription
from stepmeter.mfu.layout import Layout, read_layout
from stepmeter.mfu.observer import OperatorObserver

_Skips = Callable[[int, int, object], Tensor | float]


class TransformerFlops:
    """FLOPs per token = 6 × matrix weights + 6 × layers × query heads × head size × length.

    The last term is doubled where attention is not causal. A frozen weight costs 4 instead of 6,
    and everything below the lowest trained layer costs 2.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._parameters = [each for layer in layout.layers for each in layer.parameters]
        self._trained: list[bool] | None = None
        self._head_skips: _Skips | None = None
        self.refresh()

    def __call__(self, samples: int, positions: int, batch: object) -> Tensor | float | None:
        """The training FLOPs of a micro-batch of `positions` positions, padding included.

        Where they depend on the lengths of packed samples, they stay on the batch's device.
        """
        if not (samples and positions):
            return None
        weights = self._layer_flops(samples, positions, batch)
        return weights + self._attention_flops(samples, positions, batch)

    def check(
        self, samples: int, positions: int, batch: object, seen: OperatorObserver, ranks: int
    ) -> bool | None:
        """Whether a micro-batch ran as the formula assumes; None if too little of it showed.

        It also notes which positions the head leaves out. Attention is not compared, since kernels
        differ in how much of a masked square they compute. `ranks` may share the batch.
        """
        if not (samples and positions):
            return False
        forward, total = seen.products.of_layers()
        spared = (
            positions * self._forward_flops + samples * self._forward_flops_per_sample - forward
        )
        if spared > self._head_forward_flops / 2 > 0:
            skipped = spared / self._head_forward_flops
            for skips in (self._head_skips, _last_of_each_row, _unlabelled):
                if skips and abs(float(skips(samples, positions, batch)) - skipped) < 0.5:
                    self._head_skips = skips
                    break
        expected = float(self._layer_flops(samples, positions, batch))
        if any(math.isclose(total * share, expected, rel_tol=TOLERANCE) for share in (1, ranks)):
            return True
        # A fused loss, such as Cut Cross-Entropy, runs the whole head in a kernel of its own.
        labels = _labels(batch)
        needs_head = labels is not None and labels.numel() == positions
        without_head = expected - positions * self._weight_flops_by_part["head"]
        if needs_head and math.isclose(total, without_head, rel_tol=TOLERANCE):
            return True
        if total > expected or not seen.blind_spot:
            return False
        looked_up = seen.looked_up.get(self._layout.vocabulary_size)
        return None if looked_up is None else looked_up == positions

    def shows_its_blocks(self, positions: int, seen: OperatorObserver) -> bool:
        """An extension's kernel multiplies without an operator, and a count would miss it."""
        positions = seen.looked_up.get(self._layout.vocabulary_size, positions)
        least = positions * (self._forward_flops - self._head_forward_flops)
        return seen.products.forward_flops() >= least * (1 - TOLERANCE)

    def describe(self, samples: int, positions: int, batch: object) -> FlopDescription | None:
        """FLOPs per token by part, at the lengths of this micro-batch."""
        if not (samples and positions):
            return None
        attention = float(self._attention_flops(samples, positions, batch)) / positions
        parts = {**self._weight_flops_by_part, "attention": attention}
        parts["head"] += (
            float(self._layer_flops(samples, positions, batch)) / positions - self._weight_flops
        )
        return FlopDescription("formula", "token", {k: v for k, v in parts.items() if v})

    def refresh(self) -> None:
        """Follow weights frozen or unfrozen since the last call."""
        trained = [parameter.requires_grad for parameter in self._parameters]
        if trained == self._trained:
            return
        self._trained = trained
        by_part = dict.fromkeys((layer.part for layer in self._layout.layers), 0.0)
        by_window: dict[int | None, float] = defaultdict(float)
        self._flops_per_sample = self._forward_flops_per_sample = 0.0
        forward = dict.fromkeys(by_part, 0.0)
        reached = False  # by the backward pass
        for layer in self._layout.layers:
            reached = reached or any(parameter.requires_grad for parameter in layer.parameters)
            for matrix in layer.matrices:
                is_trained = matrix.parameter is not None and matrix.parameter.requires_grad
                flops = matrix.weights * (6 if is_trained else 4 if reached else 2)
                if matrix.per_sample:
                    self._flops_per_sample += flops
                    self._forward_flops_per_sample += 2 * matrix.weights
                else:
                    by_part[layer.part] += flops
                    forward[layer.part] += 2 * matrix.weights
            if attention := layer.attention:
                sides = 1 if attention.causal else 2
                by_window[attention.window] += attention.width * sides * (6 if reached else 2)
        self._weight_flops_by_part = by_part
        self._weight_flops = sum(by_part.values())
        self._forward_flops, self._head_forward_flops = sum(forward.values()), forward["head"]
        self._attention_flops_by_window = list(by_window.items())

    def _layer_flops(self, samples: int, positions: int, batch: object) -> Tensor | float:
        flops = positions * self._weight_flops + samples * self._flops_per_sample
        if self._head_skips is None:
            return flops
        skipped = self._head_skips(samples, positions, batch)
        return flops - skipped * self._weight_flops_by_part["head"]

    def _attention_flops(self, samples: int, positions: int, batch: object) -> Tensor | float:
        places = _packed_places(batch) if self._layout.skips_across_packed_samples else None
        if places is None:
            return positions * self._attention_flops_per_token(positions / samples)
        # The first n odd numbers add up to n², so this sums the squares of the samples' lengths.
        odd = 2 * places.double() + 1
        flops = sum(
            (odd if window is None else odd.clamp(max=2 * window)).mean() * flops_per_length
            for window, flops_per_length in self._attention_flops_by_window
        )
        return positions * flops

    def _attention_flops_per_token(self, length: float) -> float:
        flops = 0.0
        for window, flops_per_length in self._attention_flops_by_window:
            if window is None or length <= window:
                flops += flops_per_length * length
            else:  # A band of the causal triangle.
                flops += flops_per_length * window * (2 - window / length)
        return flops


def transformer_flops(model: nn.Module) -> TransformerFlops | None:
    """The formula for the `transformers` model at or inside `model`; None where it does not fit."""
    layout = read_layout(model)
    return None if layout is None else TransformerFlops(layout)


def _last_of_each_row(samples: int, positions: int, batch: object) -> float:
    """It has no next token to predict."""
    return samples


def _unlabelled(samples: int, positions: int, batch: object) -> Tensor | float:
    if (labels := _labels(batch)) is None:
        return 0
    return positions - (labels[..., 1:] != IGNORED_LABEL).sum().double()


def _labels(batch: object) -> Tensor | None:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return labels if isinstance(labels, Tensor) else None


def _packed_places(batch: object) -> Tensor | None:
    if isinstance(batch, Mapping) and batch.get("attention_mask") is None:
        return places if isinstance(places := batch.get("position_ids"), Tensor) else None
    return None
