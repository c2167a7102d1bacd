"""Stops a run that no longer improves."""

from typing import Any

from stepmeter.checks import check_count
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.engine.tracking import MetricTracker
from stepmeter.records.improvement import Mode, Monitored
from stepmeter.records.types import Epoch, Evaluation, Logged
from stepmeter.text import number


class EarlyStopping(Callback):
    """Stop training when a metric has stopped improving.

    A validation metric is checked after each validation, and a training metric each time that it is
    logged.

    Args:
        monitor: The metric to follow: a validation metric, a logged training metric such as
            `"reward"`, `"loss"` for each epoch's mean training loss, or a function that takes the
            `Run`.
        patience: Stop after this many checks in a row without improvement.
        min_delta: A value counts as an improvement only if it beats the best by more than this.
        mode: `"min"` if lower is better, or `"max"` if higher is better. By default it is inferred
            from the metric's name.

    Example:
        ```python
        stopping = sm.EarlyStopping("val_loss", patience=3)
        ```
    """

    def __init__(
        self,
        monitor: Monitored = "val_loss",
        patience: int = 5,
        min_delta: float = 0.0,
        mode: Mode | None = None,
    ) -> None:
        self.patience = check_count("patience", patience, least=0)
        self.tracker = MetricTracker(monitor, mode, min_delta)

    def on_train_begin(self, run: Run) -> None:
        self.tracker.begin(run)
        self._reason = ""
        self._stop_if_spent()

    def on_validation(self, evaluation: Evaluation) -> None:
        self.tracker.at_validation(self.run, evaluation)
        self._stop_if_spent()

    def on_validations_end(self, run: Run) -> None:
        if self.tracker.after_validations(run) is not None:
            self._stop_if_spent()

    def on_logged(self, logged: Logged) -> None:
        if self.tracker.at_logged(self.run, logged) is not None:
            self._stop_if_spent()

    def on_epoch_end(self, epoch: Epoch) -> None:
        self.tracker.at_epoch_end(self.run, epoch)
        self._stop_if_spent()

    def state_dict(self) -> dict[str, Any]:
        return self.tracker.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tracker.load_state_dict(state)

    def _stop_if_spent(self) -> None:
        tracker = self.tracker
        # A stop that waits for the trainer's minimum length is canceled if the metric improves.
        self.run.withdraw_stop(self._reason)
        if (checks := tracker.checks_since_best) < max(self.patience, 1):
            return
        best = "it was never finite"
        if tracker.best is not None:
            best = f"its best was {number(tracker.best)} at step {tracker.best_step}"
        plural = "" if checks == 1 else "s"
        if tracker.min_delta and tracker.best is not None:
            # Smaller gains may have followed, so this is not the best that the summary shows.
            best = f"it was {number(tracker.best)} at step {tracker.best_step}"
        by = f" by more than {tracker.min_delta:g}" if tracker.min_delta else ""
        self._reason = f"{tracker.name} did not improve{by} in {checks} check{plural}; {best}"
        self.run.request_stop(self._reason)
