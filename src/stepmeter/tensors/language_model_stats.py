"""A language model's loss on early positions, and the size of its logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepmeter.checks import check_count, check_switch
from stepmeter.engine.callback import Callback
from stepmeter.engine.layer_hooks import named_modules
from stepmeter.engine.run import Run
from stepmeter.records.types import Ending, Update
from stepmeter.tensors.logit_reader import LogitReader
from stepmeter.tensors.logits import (
    LARGEST,
    merged,
)


class LanguageModelStats(Callback):
    """Record `loss_first_1024`, `logsumexp_max` and `logsumexp_mean`, over all ranks' tokens.

    They cover step 1 and every `every_steps`, and with the prefix `val_` each whole validation.

    Args:
        positions: How many of each sequence's first positions the loss covers.
        module: The name of the module that returns the logits, where it is not found.
        targets: A function of the batch that gives the token each position should predict, or a
            negative number for none. The default is the batch's labels.
    """

    optional = True

    _reader: LogitReader | None = None

    def __init__(
        self,
        every_steps: int = 100,
        *,
        positions: int = 1024,
        validation: bool = True,
        module: str | None = None,
        targets: Callable[[Any], Tensor] | None = None,
    ) -> None:
        if not isinstance(module, str | None):
            raise TypeError(f'module must be a name such as "lm_head"; got {module!r}')
        if targets is not None and not callable(targets):
            raise TypeError(f"targets must be a function of the batch; got {targets!r}")
        self.every_steps = check_count("every_steps", every_steps)
        self.positions = check_count("positions", positions)
        self.validation = check_switch("validation", validation)
        self.module = module
        self.targets = targets

    def on_train_begin(self, run: Run) -> None:
        self._reader = LogitReader(
            named_modules(run.model), self.module, self.positions, self.targets
        )
        self._sampling = False

    def on_step_begin(self, run: Run) -> None:
        self._begin(not run.step or (run.step + 1) % self.every_steps == 0)

    def on_validation_begin(self, run: Run) -> None:
        self._begin(self.validation)
        if self._sampling and self._reader is not None:
            self._reader.begin_batch(None)

    def on_batch_begin(self, batch: Any) -> None:
        if self._sampling and self._reader is not None:
            self._reader.begin_batch(batch)

    def on_batch_outputs(self, batch: Any, outputs: Any) -> None:
        if self._sampling and self._reader is not None:
            self._reader.end_batch(batch, outputs)

    def on_before_update(self, update: Update) -> None:
        self._record("")

    def on_validation_batches_end(self, run: Run) -> None:
        self._record("val_")

    def on_train_end(self, ending: Ending) -> None:
        self._begin(False)
        self._reader = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_reader": None}

    def _begin(self, sampling: bool) -> None:
        if self._reader is not None:
            if self._sampling:
                self._reader.take()
            self._sampling = sampling

    def _record(self, prefix: str) -> None:
        if not self._sampling or self._reader is None:
            return None
        self._sampling = False
        own, has_targets = self._reader.take()
        # A rank whose measuring failed must still join in, so its error is only a warning.
        loss, targets, logsumexp, tokens, largest = self._over_ranks(own)
        try:
            self._reader.taps.check()
        except Exception as error:
            return self._warn(f"failed, and leaves such batches out: {error!r}")
        if own is None:
            return self._warn(
                f"saw no logits in {'validation' if prefix else 'training'}. Name the module that "
                'gives them with module="...", or, from compiled code, return them as "logits".'
            )
        if has_targets:
            self.run.record(f"{prefix}loss_first_{self.positions}", loss / targets)
        else:
            self._warn("found no labels for the logits. Pass targets=lambda batch: ....")
        self.run.record(f"{prefix}logsumexp_max", largest)
        return self.run.record(f"{prefix}logsumexp_mean", logsumexp / tokens)

    def _over_ranks(self, own: Tensor | None) -> Tensor:
        """Each rank fills its own row, so that one sum carries the maximum too."""
        plan = self.run.plan
        table = torch.zeros(plan.world_size, LARGEST + 1, dtype=torch.float64, device=plan.device)
        if own is None:
            table[plan.rank, LARGEST:].fill_(-torch.inf)
        else:
            table[plan.rank].copy_(own, non_blocking=not table.is_cpu)
        if plan.world_size > 1:
            # With NCCL this makes the stream wait, not the host.
            self.run.ranks.start_sum(table).wait()
        return merged(table)

    def _warn(self, text: str) -> None:
        self.run.warn_once(f"LanguageModelStats {text}")
