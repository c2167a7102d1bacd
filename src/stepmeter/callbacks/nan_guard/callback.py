"""Keeps a non-finite loss or gradient from reaching the weights."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

from stepmeter.callbacks.batch_files import write_batch_file
from stepmeter.callbacks.nan_guard.culprit import Finding, find_culprit
from stepmeter.checks import check_count
from stepmeter.engine.callback import Callback
from stepmeter.engine.plan import Plan
from stepmeter.engine.rng import set_rng_state, torch_rng_state
from stepmeter.engine.run import Replay, Run
from stepmeter.engine.step_sums import Value
from stepmeter.records.types import LAG, Ending

_MicroBatch = tuple[Any, Replay, dict[str, Any]]
"""The batch, a function that runs it again, and the RNG state from before it ran."""


class NonFiniteError(FloatingPointError):
    """A loss or gradient was not finite. The optimizer did not apply it."""


class NanGuard(Callback):
    """Stop on a NaN or infinite loss or gradient before it reaches the weights, or skip it.

    This causes one GPU sync in each step, unless the optimizer is fused.

    Args:
        action: `"raise"` raises `NonFiniteError` with the step, rank and module, and saves the
            batch in the run directory. `"skip"` skips the update and continues.
        max_skips: With `"skip"`, raise the error anyway after this many skipped updates in a row.

    Example:
        ```python
        guard = sm.NanGuard(action="skip", max_skips=5)
        ```
    """

    run_attributes = ("_windows",)

    def __init__(self, action: Literal["raise", "skip"] = "raise", max_skips: int = 10) -> None:
        if action not in ("raise", "skip"):
            raise ValueError(f'action must be "raise" or "skip"; got {action!r}')
        self.action = action
        self.max_skips = check_count("max_skips", max_skips)
        self._skips_in_a_row = self._last_skipped_step = 0

    def on_train_begin(self, run: Run) -> None:
        run.request_skips("NanGuard", faults=self)
        self._windows: dict[int, list[_MicroBatch]] = {}
        """The micro-batches of the steps that may yet end in an error."""
        self._reported_step = 0

    def on_step_begin(self, run: Run) -> None:
        step = run.step + 1
        self._windows = {s: kept for s, kept in self._windows.items() if s > self._reported_step}
        in_a_row = self._skips_in_a_row if self._last_skipped_step >= step - LAG - 1 else 0
        if self.action == "raise" or in_a_row + LAG >= self.max_skips:
            self._windows[step] = []

    def on_batch_begin(self, batch: Any) -> None:
        run = self.run
        if (window := self._windows.get(run.step + 1)) is not None:
            kept = dict(batch) if hasattr(batch, "keys") else batch
            window.append((kept, run.trainer.replayer(batch), torch_rng_state(run.plan.device)))

    def skips_left(self, step: int) -> int:
        """How many updates in a row may still be skipped, starting at `step`."""
        in_a_row = self._skips_in_a_row if step == self._last_skipped_step + 1 else 0
        return 0 if self.action == "raise" else max(self.max_skips - in_a_row, 0)

    def report(self, step: int, is_fault: bool, losses: Sequence[Value] | None) -> None:
        """Count a non-finite step, and raise if it may not be skipped. The engine calls this."""
        self._reported_step = step
        if not is_fault:
            return
        if step != self._last_skipped_step:
            in_a_row = self._skips_in_a_row if step == self._last_skipped_step + 1 else 0
            self._skips_in_a_row, self._last_skipped_step = in_a_row + 1, step
        if self.action == "skip" and self._skips_in_a_row <= self.max_skips:
            return
        if losses is None or not self._windows.get(step):
            raise NonFiniteError(
                f"The loss or a gradient is not finite at step {step}. The update was not applied."
            )
        raise NonFiniteError(self._explain(step, losses))

    def on_train_end(self, ending: Ending) -> None:
        self._windows = {}

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self._skips_in_a_row, "last_step": self._last_skipped_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._skips_in_a_row, self._last_skipped_step = state["in_a_row"], state["last_step"]

    def _explain(self, step: int, losses: Sequence[Value]) -> str:
        run, window = self.run, self._windows[step]
        bad_losses = run.ranks.gather(not all(map(math.isfinite, losses)))
        what = "loss" if any(bad_losses) else "gradient"
        # Every rank replays every batch, in case the forward pass contains a collective.
        backward = _goes_backward(run.plan, any(bad_losses))
        findings = [self._replay(replay, rng, backward) for _, replay, rng in window]
        index = next((i for i, finding in enumerate(findings) if finding.recurred), 0)
        everyone = run.ranks.gather(findings[index])
        rank = max(range(len(everyone)), key=lambda r: (bad_losses[r], everyone[r].recurred))
        batches = [batch for batch, _, _ in window]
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
