"""What one rank keeps of a step, and the files that it makes of it after a spike."""

import contextlib
import io
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepmeter.callbacks.spike_guard.batches.choosing import (
    ranks_standing_out,
    ranks_with_bad_samples,
)
from stepmeter.callbacks.spike_guard.batches.holding import HeldBatches
from stepmeter.callbacks.spike_guard.batches.losses import (
    SampleLosses,
    Terms,
    possible_losses,
    sample_losses,
)
from stepmeter.callbacks.spike_guard.batches.samples import columns_of, dense, describe_samples
from stepmeter.records.spikes import Limits
from stepmeter.records.types import Step
from stepmeter.store.encoding import to_json
from stepmeter.store.spike_files import Sample, SpikeRecord

# An auxiliary loss, label smoothing and half precision all move the step's loss a little.
_LOSS_TOLERANCE = 0.05
_MOST_SAMPLES = 4096
_MOST_CHARS_IN_FILE = 500_000
_MOST_CHARS = 20_000


@dataclass
class OpenStep:
    """A step whose record has not arrived. Its tensors are wherever the trainer put them."""

    held: HeldBatches
    limits: Limits
    rows: list[int] = field(default_factory=list)
    terms: dict[int, Terms] = field(default_factory=dict)
    """The per-target losses, by the index of their micro-batch."""
    losses: list[Tensor] = field(default_factory=list)


class RankLoss(NamedTuple):
    total: float | None
    """The sum of the losses passed to backward, which all ranks have scaled in the same way."""
    batches: list[SampleLosses] | None

    @property
    def worst(self) -> float:
        means = (mean for batch in self.batches or () for mean in batch.means)
        return max((mean for mean in means if mean is not None), default=-math.inf)


class Spike:
    """This rank's part of a step that spiked, on the host."""

    def __init__(self, step: Step, kept: OpenStep, burst: int) -> None:
        self.step, self.limits, self.burst = step, kept.limits, burst
        values = ((step.loss, kept.limits.loss), (step.grad_norm, kept.limits.grad_norm))
        ratios = (value / limit for value, limit in values if value and limit > 0)
        self.ratio = max(filter(math.isfinite, ratios), default=1.0)
        self._rows, self._is_intact = kept.rows, kept.held.is_intact
        self._batches = kept.held.on_host()
        self._columns = list(map(columns_of, self._batches, kept.rows))
        self._losses = [
            sample_losses(terms, list(dense(self._columns[place]).values()), kept.rows[place])
            for place, terms in sorted(kept.terms.items())
        ]
        known = [each for each in self._losses if each is not None]
        self.own_loss = RankLoss(
            sum(loss.cpu().item() for loss in kept.losses) if kept.losses else None,
            known if known and len(known) == len(kept.rows) else None,
        )

    def is_due_to(self, rank: int, ranks: Sequence[RankLoss]) -> bool:
        """Whether that rank may have had the batch behind the spike."""
        loss, limit = self.step.loss, self.limits.loss
        if loss is None or not loss > limit:
            return True
        return rank in ranks_standing_out(losses_by_rank(ranks, loss), limit) or (
            explains(ranks, loss)
            and rank in ranks_with_bad_samples([each.worst for each in ranks], limit)
        )

    def contents(self, rank: int, has_losses: bool, tokenizer: Any) -> tuple[bytes, bytes]:
        """The file of the batches, and the one that describes their samples."""
        torch.save(self._batches, batches := io.BytesIO())
        count = min(sum(self._rows), _MOST_SAMPLES)
        most_chars = min(_MOST_CHARS_IN_FILE // max(count, 1), _MOST_CHARS)
        samples: list[Sample] = []
        for place, (columns, rows) in enumerate(zip(self._columns, self._rows, strict=True)):
            found = self._losses[place] if has_losses else None
            losses = [None] * rows if found is None else found.means
            samples += describe_samples(columns, losses, place, tokenizer, most_chars)
        samples.sort(key=Sample.worst_first)
        step, limits = self.step, self.limits
        record = SpikeRecord(
            step=step.step,
            rank=rank,
            burst=self.burst,
            ratio=self.ratio,
            loss=step.loss,
            loss_limit=limits.loss if math.isfinite(limits.loss) else None,
            grad_norm=step.grad_norm,
            grad_norm_limit=limits.grad_norm if math.isfinite(limits.grad_norm) else None,
            was_overwritten=not self._is_intact,
            sample_count=len(samples),
            samples=samples[:_MOST_SAMPLES],
        )
        return batches.getvalue(), to_json(record)


def explains(ranks: Sequence[RankLoss], step_loss: float | None) -> bool:
    """Whether the samples' losses add up to the step's."""
    batches = [rank.batches for rank in ranks if rank.batches is not None]
    return len(batches) == len(ranks) and _agrees(possible_losses(batches), step_loss)


def losses_by_rank(ranks: Sequence[RankLoss], step_loss: float | None) -> list[float | None]:
    """Return each rank's loss, on the same scale as the step's loss."""
    batches = [rank.batches for rank in ranks if rank.batches is not None]
    if len(batches) == len(ranks) and _agrees(possible_losses(batches)[:2], step_loss):
        # If the trainer averaged over all ranks' tokens, a rank's `total` is only its share of the
        # loss, so use the samples' losses.
        return [next(iter(possible_losses([each])), 0.0) for each in batches]
    totals = [rank.total for rank in ranks if rank.total is not None]
    if len(totals) < len(ranks) or not step_loss or not sum(totals) * step_loss > 0:
        return [None] * len(ranks)
    return [total * len(totals) / sum(totals) * step_loss for total in totals]


def beside_training(device: torch.device) -> AbstractContextManager[object]:
    """Use a side stream, so that reading a finished step does not wait for later queued steps."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    return torch.cuda.stream(torch.cuda.Stream(device))


def _agrees(possible: Sequence[float], step_loss: float | None) -> bool:
    return step_loss is not None and any(
        math.isclose(each, step_loss, rel_tol=_LOSS_TOLERANCE) for each in possible
    )
