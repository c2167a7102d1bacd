"""Sums over a language model's logits, computed on the device a few rows at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from stepmeter.engine.counting import IGNORED_LABEL

LARGEST = 4
"""The index of the largest log-sum-exp in the result of `logit_sums`. All before it are sums."""

# A CPU wants a chunk that stays in its cache, a GPU few kernels.
_CPU_CHUNK_ELEMENTS = 2**18
_GPU_CHUNK_ELEMENTS = 2**24


def logit_sums(
    logits: Tensor, targets: Tensor | None, real: Tensor | None, places: Tensor | None, first: int
) -> Tensor:
    """Stack the loss sum, target count, log-sum-exp sum, token count and largest log-sum-exp.

    `real` marks the tokens that are not padding. The loss covers the positions before `first`.
    """
    normalizers = log_normalizers(logits)
    real = torch.ones_like(normalizers, dtype=torch.bool) if real is None else real != 0
    loss = count = normalizers.new_zeros((), dtype=torch.float64)
    if targets is not None:
        places = real.cumsum(1) - 1 if places is None else places
        known = targets.long().clamp(0, logits.shape[2] - 1)
        counted = real & (known == targets) & (places < first)
        losses = normalizers - logits.gather(2, known.unsqueeze(2)).squeeze(2)
        loss, count = losses.masked_fill(~counted, 0).double().sum(), counted.sum()
    total = normalizers.masked_fill(~real, 0).double().sum()
    largest = normalizers.masked_fill(~real, -torch.inf).amax()
    return torch.stack([part.double() for part in (loss, count, total, real.sum(), largest)])


def log_normalizers(logits: Tensor) -> Tensor:
    """The log-sum-exp at each position."""
    sums = torch.cat([_logsumexp(chunk).flatten() for chunk in _chunks(logits)])
    return sums.view(logits.shape[:2])


def merged(sums: Tensor) -> Tensor:
    """Reduce a stack of `logit_sums` results to one."""
    return torch.cat([sums[:, :LARGEST].sum(0), sums[:, LARGEST:].amax(0)])


def named_inputs(batch: Any) -> dict[str, Any]:
    """A batch under the names that tokenizers use. A pair is taken as inputs and labels."""
    if isinstance(batch, list | tuple) and len(batch) == 2:
        return {"input_ids": batch[0], "labels": batch[1]}
    return dict(batch) if isinstance(batch, Mapping) else {}


def per_position(value: Any, logits: Tensor) -> Tensor | None:
    """`value` on the device of `logits`, if it has one entry for each of their positions."""
    if isinstance(value, Tensor) and value.shape == logits.shape[:2]:
        return value.to(logits.device, non_blocking=not logits.is_cpu)
    return None


def find_targets(inputs: Mapping[str, Any], logits: Tensor) -> Tensor | None:
    """The token that each position should predict."""
    if (shifted := per_position(inputs.get("shift_labels"), logits)) is not None:
        return shifted
    labels = per_position(inputs.get("labels"), logits)
    if labels is None or labels.is_floating_point() or labels.dtype is torch.bool:
        return None
    if (ids := per_position(inputs.get("input_ids"), logits)) is None:
        return labels
    # Labels that repeat the input are meant for a model that shifts them itself.
    repeats = ((labels == ids) | (labels < 0)).all()
    return torch.where(repeats, functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL), labels)


def _chunks(logits: Tensor) -> Iterator[Tensor]:
    most = _CPU_CHUNK_ELEMENTS if logits.is_cpu else _GPU_CHUNK_ELEMENTS
    rows = max(1, most // logits.shape[2])
    for sequences in logits.split(max(1, rows // logits.shape[1])):
        yield from sequences.split(rows, dim=1)


def _logsumexp(chunk: Tensor) -> Tensor:
    """In float32 or wider, with one temporary where `chunk.float().logsumexp()` has two."""
    peak = chunk.amax(2, keepdim=True).to(torch.promote_types(chunk.dtype, torch.float32))
    peak = peak.nan_to_num_(0.0, 0.0, 0.0)
    return (chunk - peak).exp_().sum(2).log_() + peak.squeeze(2)
