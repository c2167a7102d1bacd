"""Training FLOPs of a transformer, from its shape alone."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

from torch import Tensor, nn

from stepmeter.engine.counting import IGNORED_LABEL
from stepmeter.mfu.description import TOLERANCE, FlopDescription
from stepmeter.mfu.layout import Layout, UnsupportedModel, read_layout
from stepmeter.mfu.observer import OperatorObserver, sum_flops

_SkippedPositions = Callable[[int, int, object], Tensor | float]


class TransformerFlops:
    """A transformer's training FLOPs as a function of the batch. See `transformer_flops`.

    FLOPs per token = 6 × matrix weights + 6 × layers × query heads × head size × length. The last
    term is doubled where attention is not causal. A frozen weight costs 4 instead of 6, and
    everything below the lowest trained layer costs 2.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.ranks_per_sequence = 1
        """Above 1, a batch holds one piece of each sequence, which attends to the whole."""
        self._parameters = [each for layer in layout.layers for each in layer.parameters]
        self._trained: list[bool] | None = None
        self._head_skips: _SkippedPositions | None = None
        self.refresh()

    def __call__(self, samples: int, positions: int, batch: object) -> Tensor | float | None:
        """The training FLOPs of a micro-batch; None if it has no samples or no positions.

        Where they depend on the batch's values, they are a tensor on the batch's device.

        Args:
            samples: The number of rows.
            positions: The number of tokens in all rows, padding included.
            batch: The micro-batch, read for packed `position_ids` and for `labels`; or None.
        """
        if not (samples and positions):
            return None
        linear = self._linear_flops(samples, positions, batch)
        return linear + self._attention_flops(samples, positions, batch)

    def matches(
        self, samples: int, positions: int, batch: object, observer: OperatorObserver, ranks: int
    ) -> bool | None:
        """Whether a counted micro-batch ran as the formula assumes; None if too little was visible.

        It also notes which positions the head leaves out. Attention is not compared, since kernels
        differ in how much of a masked square they compute. `ranks` may share the batch.
        """
        if not (samples and positions):
            return False
        if observer.missed_compiled_code:
            return None
        layout = self._layout
        head = 2 * layout.weights(part="head")
        forward = 2 * (positions * layout.weights() + samples * layout.weights(per_sample=True))
        missing = forward - sum_flops(observer.forward, "mm")
        if missing > head / 2 > 0:
            for skips in (self._head_skips, _last_of_each_row, _unlabelled):
                if skips and abs(float(skips(samples, positions, batch)) - missing / head) < 0.5:
                    self._head_skips = skips
                    break
        counted = observer.linear_flops()
        expected = float(self._linear_flops(samples, positions, batch))
        if any(math.isclose(counted * share, expected, rel_tol=TOLERANCE) for share in (1, ranks)):
            return True
        # A fused loss, such as Cut Cross-Entropy, runs the whole head in a kernel of its own.
        labels = _labels(batch)
        needs_head = labels is not None and labels.numel() == positions
        without_head = expected - positions * self._weight_flops_by_part["head"]
        if needs_head and math.isclose(counted, without_head, rel_tol=TOLERANCE):
            return True
        if counted > expected or not observer.incomplete_reason:
            return False
        embedded = observer.embedded_positions.get(layout.vocabulary_size)
        return None if embedded is None else embedded == positions

    def blocks_were_counted(self, positions: int, observer: OperatorObserver) -> bool:
        """Whether the count covers the blocks.

        An extension's matmul kernel can be invisible to it.
        """
        layout = self._layout
        positions = observer.embedded_positions.get(layout.vocabulary_size, positions)
        least = 2 * positions * (layout.weights() - layout.weights(part="head"))
        return sum_flops(observer.forward) >= least * (1 - TOLERANCE)

    def describe(self, samples: int, positions: int, batch: object) -> FlopDescription | None:
        """FLOPs per token by part, for the same arguments as a call."""
        if not (samples and positions):
            return None
        attention = float(self._attention_flops(samples, positions, batch)) / positions
        parts = {**self._weight_flops_by_part, "attention": attention}
        linear = float(self._linear_flops(samples, positions, batch)) / positions
        parts["head"] += linear - self._weight_flops
        return FlopDescription("formula", "token", {k: v for k, v in parts.items() if v})

    def refresh(self) -> None:
        """Update the formula for weights that were frozen or unfrozen since the last call."""
        trained = [parameter.requires_grad for parameter in self._parameters]
        if trained == self._trained:
            return
        self._trained = trained
        by_part = dict.fromkeys((layer.part for layer in self._layout.layers), 0.0)
        by_window: dict[int | None, float] = defaultdict(float)
        self._flops_per_sample = 0.0
        has_backward = False
        for layer in self._layout.layers:
            has_backward |= any(parameter.requires_grad for parameter in layer.parameters)
            for matrix in layer.matrices:
                is_trained = matrix.parameter is not None and matrix.parameter.requires_grad
                flops = matrix.weights * (6 if is_trained else 4 if has_backward else 2)
                if matrix.per_sample:
                    self._flops_per_sample += flops
                else:
                    by_part[layer.part] += flops
            if attention := layer.attention:
                sides = 1 if attention.causal else 2
                by_window[attention.window] += attention.width * sides * (6 if has_backward else 2)
        self._weight_flops_by_part = by_part
        self._weight_flops = sum(by_part.values())
        self._attention_flops_by_window = list(by_window.items())

    def _linear_flops(self, samples: int, positions: int, batch: object) -> Tensor | float:
        flops = positions * self._weight_flops + samples * self._flops_per_sample
        if self._head_skips is None:
            return flops
        skipped = self._head_skips(samples, positions, batch)
        return flops - skipped * self._weight_flops_by_part["head"]

    def _attention_flops(self, samples: int, positions: int, batch: object) -> Tensor | float:
        ids = _packed_position_ids(batch) if self._layout.skips_across_packed_samples else None
        flops: Tensor | float = 0.0
        if ids is None:
            length = positions / samples * self.ranks_per_sequence
            for window, flops_per_length in self._attention_flops_by_window:
                if window is None or length <= window:
                    flops += flops_per_length * length
                else:  # A band of the causal triangle.
                    flops += flops_per_length * window * (2 - window / length)
            return positions * flops
        # The first n odd numbers add up to n², so this sums the squares of the samples' lengths.
        odd = 2 * ids.double() + 1
        for window, flops_per_length in self._attention_flops_by_window:
            lengths = odd if window is None else odd.clamp(max=2 * window)
            flops = flops + lengths.mean() * flops_per_length
        return positions * flops


def transformer_flops(model: nn.Module) -> TransformerFlops | None:
    """The training FLOPs of a `transformers` text model, from its shape. The model is not run.

    Args:
        model: The model, or a module that holds it, such as a `LightningModule` or a PEFT, DDP,
            FSDP or `torch.compile` wrapper.

    Returns:
        The formula, or None where it would be wrong, as for an encoder-decoder or a vision model.

    Example:
        ```python
        from transformers import GPT2Config, GPT2LMHeadModel

        flops = transformer_flops(GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=64, n_head=4)))
        print(flops(samples=8, positions=8 * 128, batch=None))
        ```
    """
    try:
        return TransformerFlops(read_layout(model))
    except UnsupportedModel:
        return None


def _last_of_each_row(samples: int, positions: int, batch: object) -> float:
    """The positions skipped by a head that omits each row's last, which has no next token."""
    return samples


def _unlabelled(samples: int, positions: int, batch: object) -> Tensor | float:
    if (labels := _labels(batch)) is None:
        return 0
    return positions - (labels[..., 1:] != IGNORED_LABEL).sum().double()


def _labels(batch: object) -> Tensor | None:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return labels if isinstance(labels, Tensor) else None


def _packed_position_ids(batch: object) -> Tensor | None:
    if isinstance(batch, Mapping) and batch.get("attention_mask") is None:
        return ids if isinstance(ids := batch.get("position_ids"), Tensor) else None
    return None
