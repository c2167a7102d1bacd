"""Stops a run that no longer improves."""

from typing import Any

from stepmeter.checks import check_count
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.engine.tracking import MetricTracker
from stepmeter.records.improvement import Mode, Monitored
from stepmeter.records.types import Epoch, Evaluation
from stepmeter.text import number


class EarlyStopping(Callback):
    """Stop after `patience` checks in a row that do not beat the best by more than `min_delta`.

    Args:
        monitor: A validation metric, `"loss"` for the epoch's mean, or a function of the run.
        mode: `"min"` or `"max"`, where the name does not make it plain.
    """

    def __init__(
        self,
        monitor: Monitored = "val_loss",
        patience: int = 5,
        min_delta: float = 0.0,
        mode: Mode | None = None,
    ) -> None:
        self.patience = check_count("patience", patience, least=0)
        self.watch = MetricTracker(monitor, mode, min_delta)

    def on_train_begin(self, run: Run) -> None:
        self.watch.begin(run)
        self._reason = ""
        self._stop_if_spent()

    def on_validation(self, evaluation: Evaluation) -> None:
        self.watch.at_validation(self.run, evaluation)
        self._stop_if_spent()

    def after_validations(self) -> None:
        if self.watch.after_validations(self.run) is not None:
            self._stop_if_spent()

    def on_epoch_end(self, epoch: Epoch) -> None:
        self.watch.at_epoch_end(self.run, epoch)
        self._stop_if_spent()

    def state_dict(self) -> dict[str, Any]:
        return self.watch.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.watch.load_state_dict(state)

    def _stop_if_spent(self) -> None:
        watch = self.watch
        # A stop that waits for the trainer's minimum lapses if the value has recovered.
        self.run.withdraw_stop(self._reason)
        if (checks := watch.checks_since_best) < max(self.patience, 1):
            return
        best = "it was never finite"
        if watch.best is not None:
            best = f"its best was {number(watch.best)} at step {watch.best_step}"
        plural = "" if checks == 1 else "s"
        if watch.min_delta and watch.best is not None:
            # Smaller gains may have followed, so this is not the best that the summary shows.
            best = f"it was {number(watch.best)} at step {watch.best_step}"
        by = f" by more than {watch.min_delta:g}" if watch.min_delta else ""
        self._reason = f"{watch.name} did not improve{by} in {checks} check{plural}; {best}"
        self.run.request_stop(self._reason)
