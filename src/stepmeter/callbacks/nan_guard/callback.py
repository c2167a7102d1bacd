"""Keeps a non-finite loss or gradient from reaching the weights."""

import contextlib
import itertools
import math
from typing import Any, Literal

import torch
from torch import Tensor

from stepmeter.callbacks.batch_files import write_batch_file
from stepmeter.callbacks.nan_guard.culprit import Finding, find_culprit
from stepmeter.checks import check_count
from stepmeter.engine.callback import Callback
from stepmeter.engine.gradients import gradient_norm
from stepmeter.engine.plan import Plan
from stepmeter.engine.rng import set_rng_state, torch_rng_state
from stepmeter.engine.run import Replay, Run
from stepmeter.records.types import Ending, Update


class NonFiniteError(FloatingPointError):
    """A loss or gradient was not finite. The optimizer did not apply it."""


class NanGuard(Callback):
    """Check each update before the optimizer applies it. This waits for the device once a step.

    Args:
        action: `"raise"` names the step, rank and module, and saves the batch in the run
            directory. `"skip"` leaves such updates out.
        max_skips: With `"skip"`, raise all the same after this many in a row.

    Example:
        ```python
        guard = sm.NanGuard(action="skip", max_skips=5)
        ```
    """

    run_attributes = ("_window", "_statistics", "_healthy_statistics")

    def __init__(self, action: Literal["raise", "skip"] = "raise", max_skips: int = 10) -> None:
        if action not in ("raise", "skip"):
            raise ValueError(f'action must be "raise" or "skip"; got {action!r}')
        self.action = action
        self.max_skips = check_count("max_skips", max_skips)
        self._skips_in_a_row = self._last_skipped_step = 0

    def on_train_begin(self, run: Run) -> None:
        if (deepspeed := run.plan.deepspeed) and deepspeed.why_no_norm:
            raise ValueError(
                f"NanGuard cannot check the gradients, because {deepspeed.why_no_norm}. Change "
                "DeepSpeed's config, or remove NanGuard."
            )
        self._window: list[tuple[Any, Replay, dict[str, Any]]] = []
        # These change in the forward pass, before anything can be checked.
        self._statistics: list[Tensor] = [
            buffer
            for module in run.model.modules()
            if getattr(module, "track_running_stats", False)
            for buffer in module.buffers(recurse=False)
        ]
        self._healthy_statistics = [buffer.clone() for buffer in self._statistics]

    def on_step_begin(self, run: Run) -> None:
        self._window = []
        if self._statistics:
            torch._foreach_copy_(self._healthy_statistics, self._statistics)

    def on_batch_begin(self, batch: Any) -> None:
        run = self.run
        kept = dict(batch) if hasattr(batch, "keys") else batch
        self._window.append((kept, run.trainer.replayer(batch), torch_rng_state(run.plan.device)))

    def on_before_update(self, update: Update) -> None:
        run, scaler = self.run, self.run.plan.scaler
        if run.updates_in_backward:
            raise ValueError(
                "NanGuard cannot hold back an update that is made during the backward pass, as "
                "layer-wise optimizers and LOMO do. Remove NanGuard, or use an ordinary optimizer."
            )
        # Where the row's norm is blank, that of this rank's own gradients tells as much.
        norm = gradient_norm(update.optimizer) if update.grad_norm is None else update.grad_norm
        # A sum is finite only if all its terms are.
        total = 0.0 if norm is None else norm
        for loss in update.losses:
            total = total + (loss.item() if loss.is_cpu else loss.float())
        if math.isfinite(run.ranks.total(total)):
            return
        bad_losses = run.ranks.gather(not all(map(math.isfinite, update.losses)))
        scaling = scaler is not None and scaler.is_enabled()
        deepspeed = run.plan.deepspeed
        overflows = scaler.get_scale() > 1 if scaling else deepspeed and deepspeed.expects_overflows
        if overflows and not any(bad_losses):
            # An ordinary overflow: the update is skipped, and the scale lowered.
            return
        step = run.step + 1
        if step != self._last_skipped_step:
            in_a_row = self._skips_in_a_row if step == self._last_skipped_step + 1 else 0
            self._skips_in_a_row, self._last_skipped_step = in_a_row + 1, step
        what = "loss" if any(bad_losses) else "gradient"
        try:
            if self.action == "raise" or self._skips_in_a_row > self.max_skips:
                raise NonFiniteError(self._explain(what, step, bad_losses))
        finally:
            if self._statistics:
                torch._foreach_copy_(self._statistics, self._healthy_statistics)
        # A scaler skips by itself where it sees bad gradients, and needs them to notice.
        if not scaling or math.isfinite(run.ranks.total(0.0 if norm is None else norm)):
            if scaling:
                # It refuses to step without having looked at any gradient.
                with contextlib.suppress(RuntimeError):
                    scaler.unscale_(getattr(update.optimizer, "optimizer", update.optimizer))
            update.optimizer.zero_grad(set_to_none=True)
        run.console.warn(f"skipped the update of step {step}: its {what} is not finite")
        run.event("skip", step=step, cause=what)

    def on_train_end(self, ending: Ending) -> None:
        self._window, self._statistics, self._healthy_statistics = [], [], []

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self._skips_in_a_row, "last_step": self._last_skipped_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._skips_in_a_row, self._last_skipped_step = state["in_a_row"], state["last_step"]

    def _explain(self, what: str, step: int, bad_losses: list[bool]) -> str:
        run = self.run
        # Every rank replays every batch, in case the forward pass holds a collective.
        backward = _goes_backward(run.plan, any(bad_losses))
        findings = [self._replay(replay, rng, backward) for _, replay, rng in self._window]
        index = next((i for i, finding in enumerate(findings) if finding.recurred), 0)
        everyone = run.ranks.gather(findings[index])
        rank = max(range(len(everyone)), key=lambda r: (bad_losses[r], everyone[r].recurred))
        batches = [batch for batch, _, _ in self._window]
        saved = ""
        if rank == run.rank:
            saved = self._save(batches[index] if findings[index].recurred else _all(batches), step)
        saved = run.ranks.gather(saved)[rank]
        known = any(bad_losses) or everyone[rank].recurred or len(everyone) == 1
        where = f"on rank {rank}" if known else "once averaged over the ranks"
        skipped = f", after {self.max_skips} skipped in a row" if self.action == "skip" else ""
        return (
            f"The {what} is not finite at step {step} {where}{skipped}: {everyone[rank].text}. "
            f"The update was not applied. {saved}"
        )

    def _replay(self, replay: Replay, rng: dict[str, Any], backward: bool | None) -> Finding:
        set_rng_state(rng, self.run.plan.device)
        return find_culprit(self.run.model, replay, backward)

    def _save(self, batch: Any, step: int) -> str:
        stem = f"non-finite-step-{step}-rank-{self.run.rank}"
        names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        path = next(p for name in names if not (p := self.run.dir / f"{name}.pt").exists())
        if error := write_batch_file(path, batch):
            return f"The batch could not be saved ({error})."
        return f"The batch is saved in {path}."


def _goes_backward(plan: Plan, has_bad_loss: bool) -> bool | None:
    if not plan.shards_weights:
        return None
    # ZeRO-3 has no gradient to give for a weight that it has released.
    return not has_bad_loss and plan.deepspeed is None


def _all(batches: list[Any]) -> Any:
    return batches[0] if len(batches) == 1 else batches
