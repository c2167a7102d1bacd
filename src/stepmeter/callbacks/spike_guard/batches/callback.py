"""The part of `SpikeGuard` that saves the batches behind a spike."""

import shlex
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from stepmeter.callbacks.spike_guard.batches.choosing import SavedFile
from stepmeter.callbacks.spike_guard.batches.folder import Gather, Outcome, SpikeFolder
from stepmeter.callbacks.spike_guard.batches.holding import Holder
from stepmeter.callbacks.spike_guard.batches.losses import Terms, read_terms, terms_from_logits
from stepmeter.callbacks.spike_guard.batches.spike import (
    OpenStep,
    RankLoss,
    Spike,
    beside_training,
    explains,
)
from stepmeter.checks import check_count
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.types import Boundary, Ending, Step
from stepmeter.store.secrets import describe_error
from stepmeter.text import counted, size

MAX_FILES = 100
MAX_BYTES = 2**30
# So that a few steps fit within the cap, and holding them takes a bounded amount of memory.
_LEAST_STEPS_IN_CAP = 4


class SpikeBatches(Callback):
    """Saves the batches of spikes. Its errors never end the run or make a rank miss a gather."""

    run_attributes = ("_holder", "_folder", "_open", "_current", "_spikes")

    def __init__(self, max_files: int, max_bytes: int, tokenizer: Any) -> None:
        if tokenizer is not None and not _can_decode(tokenizer):
            raise TypeError(
                "tokenizer must have a decode method, as AutoTokenizer.from_pretrained(name) does; "
                f"got a {type(tokenizer).__name__}"
            )
        self.max_files = check_count("max_files", max_files, least=0)
        self.max_bytes = check_count("max_bytes", max_bytes)
        self.tokenizer = tokenizer

    def on_train_begin(self, run: Run) -> None:
        self._holder = Holder(self.max_bytes // _LEAST_STEPS_IN_CAP)
        self._folder = SpikeFolder(run, self.max_files, self.max_bytes)
        self._open: dict[int, OpenStep] = {}
        self._current: OpenStep | None = None
        self._spikes: list[tuple[Step, Spike | None]] = []
        self._reads_logits = self._has_hinted = False
        self._training_thread = threading.get_ident()

    def on_step_begin(self, run: Run) -> None:
        step = run.step + 1
        kept = OpenStep(self._holder.begin_step(), run.spike_rule.limits(step, run.epoch))
        self._current = self._open[step] = kept

    def on_batch_begin(self, batch: Any) -> None:
        if (kept := self._current) is None:
            return
        rows = self.run.batch_size[0]
        try:
            kept.held.add(batch)
        except Exception as error:
            kept.held.add(f"<{type(batch).__name__}, which gave {describe_error(error)}>")
        kept.rows.append(rows)

    def on_batch_outputs(self, batch: Any, outputs: Any) -> None:
        if self._reads_logits and not self.run.validating:
            self._keep_terms(terms_from_logits, batch, outputs)

    def on_before_backward(self, loss: Tensor) -> None:
        if (kept := self._current) is None or type(loss) is not Tensor or loss.numel() != 1:
            return
        if self.run.plan.world_size > 1:
            kept.losses.append(loss.detach().clone())
        self._keep_terms(read_terms, loss)

    def on_step_close(self, run: Run) -> None:
        self._current = None

    def on_step_end(self, step: Step) -> None:
        kept, spike = self._open.pop(step.step, None), None
        # Reading the logits costs a pass over them, so it starts only after a spike. The first
        # steps of a burst then have no per-sample losses.
        self._reads_logits = step.spike and (self._reads_logits or not (kept and kept.terms))
        # Another thread comes here only to end a run whose device may be stuck.
        if threading.get_ident() != self._training_thread:
            return
        try:
            if kept is not None:
                self._holder.release(kept.held)
            if kept is not None and step.spike and (burst := self.run.totals.bursts.latest):
                with beside_training(self.run.plan.device):
                    spike = Spike(step, kept, burst.first_step)
        except Exception as error:
            self.run.warn_once(f"SpikeGuard cannot read a batch: {describe_error(error)}")
        if step.spike:
            self._spikes.append((step, spike))

    def on_boundary(self, boundary: Boundary) -> None:
        """Save pending spikes. `on_step_end` cannot gather, since it also runs after an error."""
        if self._spikes:
            self._save_all(self.run.ranks.gather)

    def on_train_end(self, ending: Ending) -> None:
        if self._spikes and threading.get_ident() == self._training_thread:
            has_failed = ending.error is not None and ending.cause != "paused"
            self._save_all(self._as_if_all_alike if has_failed else self.run.ranks.gather)
        self._open, self._current, self._spikes = {}, None, []

    def _keep_terms(self, read: Callable[..., Terms | None], *args: Any) -> None:
        if (kept := self._current) is None or not kept.rows or len(kept.rows) - 1 in kept.terms:
            return
        try:
            if terms := read(*args):
                kept.terms[len(kept.rows) - 1] = terms
        except Exception as error:
            self.run.warn_once(f"SpikeGuard cannot read samples' losses: {describe_error(error)}")

    def _as_if_all_alike(self, value: Any) -> list[Any]:
        """Stand in for a gather after an error, when another rank may be gone.

        Each rank then saves its own batches, and leaves room under the cap for the others.
        """
        return [value] * self.run.plan.world_size

    def _save_all(self, gather: Gather) -> None:
        while self._spikes:
            step, spike = self._spikes.pop(0)
            self._report(step.step, self._save(step, spike, gather))

    def _save(self, step: Step, spike: Spike | None, gather: Gather) -> Outcome:
        rank = self.run.rank
        losses = gather(RankLoss(None, None) if spike is None else spike.own_loss)
        contents: tuple[bytes, ...] = ()
        offer: SavedFile | str | None = "its batch cannot be read" if spike is None else None
        if spike is not None and spike.is_due_to(rank, losses):
            try:
                contents = spike.contents(rank, explains(losses, step.loss), self._tokenizer())
                size_bytes = sum(map(len, contents))
                offer = SavedFile(step.step, rank, size_bytes, spike.burst, spike.ratio)
            except Exception as error:
                offer = describe_error(error)
        offers = list(enumerate(gather(offer)))
        new = [each._replace(rank=of) for of, each in offers if isinstance(each, SavedFile)]
        outcome = self._folder.save(new, contents, gather)
        outcome.errors.update((of, each) for of, each in offers if isinstance(each, str))
        return outcome

    def _tokenizer(self) -> Any:
        known = (self.tokenizer, self.run.trainer.tokenizer())
        known += tuple(getattr(each, "tokenizer", None) for each in self.run.model.modules())
        return next(filter(_can_decode, known), None)

    def _report(self, step: int, outcome: Outcome) -> None:
        run = self.run
        dropped = sorted({file.step for file in outcome.over_cap})
        run.event("spike_batches", step=step, ranks=outcome.saved, over_cap=dropped)
        run.record_summary(saved_spike_steps=self._folder.step_count)
        if outcome.saved and not self._has_hinted:
            self._has_hinted = True
            run.console.warn(
                f"saving the batches of each spike, from step {step} on. See their samples with: "
                f"stepmeter spikes {shlex.quote(str(run.dir))}"
            )
        if dropped:
            run.warn_once(
                f"the batches behind spikes exceed the cap of {counted(self.max_files, 'file')} or "
                f"{size(self.max_bytes)}, so only those of each burst's largest spikes are kept. "
                "Raise SpikeGuard's max_files or max_bytes to keep more."
            )
        for error in outcome.errors.values():
            run.warn_once(f"cannot save the batches behind a spike: {error}. Training goes on.")


def _can_decode(tokenizer: Any) -> bool:
    return callable(getattr(tokenizer, "decode", None)) and not isinstance(tokenizer, bytes)
