"""Each sample's loss, read from the tensors that autograd has saved for the backward pass.

Nothing is run again, so the losses are those of the step's own weights and dropout, wherever the
loss function was called.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stepmeter.engine.counting import IGNORED_LABEL
from stepmeter.engine.logits import find_targets, log_normalizers, named_inputs

# A loss function is a few scalar operations away from the loss.
_MOST_NODES = 24
_MOST_EDGES = 4
_MOST_POSITIONS = 2**20
_SUM = 2
_CROSS_ENTROPIES = ("NllLossBackward0", "NllLoss2DBackward0")
_ELEMENTWISE: dict[str, Callable[[Any, Tensor, Tensor], Tensor]] = {
    "BinaryCrossEntropyBackward0": lambda node, outputs, targets: functional.binary_cross_entropy(
        outputs, targets, node._saved_weight, reduction="none"
    ),
    "BinaryCrossEntropyWithLogitsBackward0": lambda node, outputs, targets: (
        functional.binary_cross_entropy_with_logits(
            outputs,
            targets,
            node._saved_weight,
            pos_weight=node._saved_pos_weight,
            reduction="none",
        )
    ),
    "MseLossBackward0": lambda node, outputs, targets: (outputs - targets).square_(),
}
_LOSS_FUNCTIONS = frozenset((*_CROSS_ENTROPIES, *_ELEMENTWISE))


class Terms(NamedTuple):
    """One value for each target of a loss function, in the order in which it got them."""

    values: Tensor
    targets: Tensor
    are_log_probabilities: bool
    is_summed: bool
    ignored: int | None = None
    class_weights: Tensor | None = None


class SampleLosses(NamedTuple):
    """The per-sample losses of one micro-batch. A sample without targets has no loss."""

    means: list[float | None]
    total: float
    weight: float
    is_summed: bool


def read_terms(loss: Tensor) -> Terms | None:
    """Read each target's loss from the autograd graph, without a sync. Call it before backward."""
    nodes = [loss.grad_fn]
    found: list[Any] = []
    for node in nodes:
        if type(node).__name__ in _LOSS_FUNCTIONS:
            found.append(node)
        elif node and len(nodes) < _MOST_NODES and len(edges := node.next_functions) <= _MOST_EDGES:
            nodes += [each for each, _ in edges if each is not None and each not in nodes]
    if len(found) != 1:
        return None
    (node,) = found
    try:
        node._raw_saved_target.register_hooks(_copy_if_small, Tensor.detach)
    except RuntimeError:
        # The saved target already has hooks, from activation checkpointing or offloading. Reading
        # it would trigger a recomputation or a copy back.
        return None
    outputs, targets = node._saved_self.detach(), node._saved_target.detach()
    if type(outputs) is not Tensor or targets.numel() > _MOST_POSITIONS:
        return None
    is_summed = node._saved_reduction == _SUM
    if elementwise := _ELEMENTWISE.get(type(node).__name__):
        with torch.no_grad():
            return Terms(elementwise(node, outputs, targets), targets, False, is_summed)
    places = targets.long().clamp(0, outputs.shape[1] - 1).unsqueeze(1)
    # Torch gives this signed number as an unsigned one.
    ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63
    return Terms(outputs.gather(1, places), targets, True, is_summed, ignored, node._saved_weight)


def terms_from_logits(batch: Any, outputs: Any) -> Terms | None:
    """Compute each target's loss from the logits, which costs a pass over them.

    This is for a loss function that the autograd graph does not show, as in compiled code.
    """
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else outputs
    if type(logits) is not Tensor or not logits.is_floating_point() or logits.ndim not in (2, 3):
        return None
    logits, inputs = logits.detach(), named_inputs(batch)
    if logits.ndim == 2 and isinstance(labels := inputs.get("labels"), Tensor):
        logits, inputs = logits.unsqueeze(1), {"labels": labels.unsqueeze(-1)}
    if logits.ndim == 2 or (targets := find_targets(inputs, logits)) is None:
        return None
    places = targets.long().clamp(0, logits.shape[2] - 1).unsqueeze(2)
    values = logits.gather(2, places).squeeze(2) - log_normalizers(logits)
    return Terms(
        values, targets.masked_fill(targets < 0, IGNORED_LABEL), True, False, IGNORED_LABEL
    )


def sample_losses(terms: Terms, columns: Sequence[Tensor], rows: int) -> SampleLosses | None:
    """Group `terms` by sample. Return `None` unless the targets match one of the `columns`."""
    values, targets = terms.values.cpu().double().flatten(), terms.targets.cpu().flatten()
    if not rows or len(targets) % rows or len(values) != len(targets):
        return None
    counted = torch.ones_like(targets, dtype=torch.bool)
    if terms.ignored is not None:
        counted = targets.long() != terms.ignored
    weights = counted.double()
    if terms.class_weights is not None:
        weights *= terms.class_weights.detach().cpu()[targets.long() * counted]
    losses = (-values if terms.are_log_probabilities else values).masked_fill(~counted, 0) * weights
    for order in _row_orders(len(targets), rows):
        if any(_holds(column, targets[order], counted[order]) for column in columns):
            sums, counts = losses[order].sum(1).tolist(), weights[order].sum(1).tolist()
            means = [total / n if n else None for total, n in zip(sums, counts, strict=True)]
            return SampleLosses(means, sum(sums), sum(counts), terms.is_summed)
    return None


def possible_losses(ranks: Sequence[Sequence[SampleLosses]]) -> list[float]:
    """What the step's loss would be, by each way in which trainers average micro-batches."""
    batches = [batch for batches in ranks for batch in batches]
    total, weight = sum(each.total for each in batches), sum(each.weight for each in batches)
    if not weight:
        return []
    own = [each.total / (1 if each.is_summed else each.weight or 1) for each in batches]
    # Older Trainers also count each row's first label, which a causal model never predicts.
    rows = sum(len(each.means) for each in batches) if all(b.is_summed for b in batches) else 0
    return [total / weight, total / (weight + rows), sum(own) / len(own)]


def _copy_if_small(targets: Tensor) -> Tensor:
    """Copy small targets, since they may be a view of a buffer that the loader will reuse."""
    return targets.clone() if targets.numel() <= _MOST_POSITIONS else targets.detach()


def _row_orders(count: int, rows: int) -> Iterator[Tensor]:
    """Yield each row's indices in the flattened targets, for batch-first and then batch-last."""
    places = torch.arange(count, device="cpu")
    yield places.view(rows, -1)
    yield places.view(-1, rows).T


def _holds(column: Tensor, targets: Tensor, counted: Tensor) -> bool:
    """Whether `column` holds the targets, perhaps shifted by one or offset by a soft prompt."""
    column = column.reshape(len(targets), -1).to(targets.dtype)
    width = targets.shape[1]
    for shift in {0, 1, column.shape[1] - width, column.shape[1] - width + 1}:
        start, stop = max(0, -shift), min(width, column.shape[1] - shift)
        checked = counted[:, start:stop]
        if start < stop and checked.sum() == counted.sum():
            same = column[:, start + shift : stop + shift] == targets[:, start:stop]
            if same[checked].all():
                return True
    return False
