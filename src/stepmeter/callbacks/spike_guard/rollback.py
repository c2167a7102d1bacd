"""Tells a lasting rise of the loss from a burst of spikes, and asks for a rollback.

It uses only delivered steps, and schedules the rollback `LAG` steps after the deciding step, when
every rank has seen that step. So all ranks, all devices and any resume roll back at the same step.
"""

import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any

from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.rollback import RollbackRequest
from stepmeter.records.types import LAG, Step
from stepmeter.text import number

_USUAL_STEPS = 30
_CHECKED_STEPS = 8
"""This many steps after a rollback show whether it has removed the rise."""


class RiseWatch(Callback):
    """Follows the loss, and keeps the run's `RollbackRequest` up to date.

    A step is normal if its loss is at most the median of the recent steps that were not spikes. A
    rise begins after the last normal step, so it includes any slow climb below the spike limit.
    """

    def __init__(self, max_skips: int, max_rollbacks: int, margin_steps: int) -> None:
        self._max_skips = max_skips
        self._max_rollbacks = max_rollbacks
        self._margin_steps = margin_steps
        self._losses: deque[float] = deque(maxlen=_USUAL_STEPS)
        self._normal_step = self._non_finite_in_a_row = 0
        self._due_step: int | None = None
        self._high_loss: float | None = None
        """Halfway between the usual and the risen loss, kept until the rollback is checked."""

    def on_train_begin(self, run: Run) -> None:
        # Only a Checkpoint lets a run pause.
        if not run.can_pause:
            raise ValueError(
                'SpikeGuard(action="rollback") needs a checkpoint to go back to. Add '
                'sm.Checkpoint(every_steps=...) to the Monitor, or use action="skip".'
            )
        self._request()

    def on_step_end(self, step: Step) -> None:
        if self._due_step is not None:
            return
        loss, losses = step.loss, self._losses
        usual = statistics.median(losses) if losses else math.inf
        is_finite = loss is None or math.isfinite(loss)
        self._non_finite_in_a_row = 0 if is_finite else self._non_finite_in_a_row + 1
        if loss is None or (is_finite and loss <= usual):
            self._normal_step = step.step
        if loss is not None and is_finite and not step.spike:
            losses.append(loss)
        if step.new_level or self._non_finite_in_a_row == self._max_skips:
            self._judge_rise(step, usual)
        elif self._high_loss is not None and len(losses) == _CHECKED_STEPS:
            self._check_rollback(self._high_loss)
        self._request()

    def on_event(self, event: Mapping[str, Any]) -> None:
        if event["kind"] == "rollback":
            self._normal_step, self._non_finite_in_a_row = event["step"], 0
        elif event["kind"] == "no_rollback":
            self._high_loss = None
        else:
            return
        self._due_step = None
        self._request()

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": list(self._losses),
            "normal_step": self._normal_step,
            "non_finite_in_a_row": self._non_finite_in_a_row,
            "due_step": self._due_step,
            "high_loss": self._high_loss,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses = deque(state["losses"], _USUAL_STEPS)
        self._normal_step, self._due_step = state["normal_step"], state["due_step"]
        self._non_finite_in_a_row = state["non_finite_in_a_row"]
        self._high_loss = state["high_loss"]

    @property
    def _is_capped(self) -> bool:
        return len(self.run.totals.rollbacks) >= self._max_rollbacks

    def _judge_rise(self, step: Step, usual: float) -> None:
        if step.loss is None or step.step - self._normal_step < self._max_skips:
            # Only the gradient norm has reached a new level, and not the loss.
            return
        # With or without a rollback, the next steps set the usual loss anew.
        self._losses.clear()
        self._high_loss = None
        if self._is_capped:
            reason = f"the run has reached max_rollbacks={self._max_rollbacks}"
            self.run.console.warn(f"not rolling back at step {step.step}: {reason}")
            self.run.event("no_rollback", step=step.step, reason=reason)
            return
        self._due_step = step.step + LAG
        if math.isfinite(halfway := (usual + step.loss) / 2):
            self._high_loss = halfway

    def _check_rollback(self, high_loss: float) -> None:
        self._high_loss = None
        if (loss := statistics.median(self._losses)) > high_loss:
            self.run.warn(
                f"the loss is still about {number(loss)} after the rollback at step "
                f"{self.run.totals.rollbacks[-1].step}, so the rise may come from the data; "
                "training goes on at this level"
            )

    def _request(self) -> None:
        if self._is_capped:
            self.run.request_rollback(None)
            return
        # A step's loss comes from the weights after the previous step.
        step, margin = self._normal_step - 1, self._margin_steps
        self.run.request_rollback(RollbackRequest(step - margin, step + margin, self._due_step))
