"""Sets the learning rate from a schedule."""

from typing import Any

from stepmeter.callbacks.schedule_length import check_length_holds
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.engine.tracking import MetricTracker
from stepmeter.records.types import Epoch, Evaluation, Logged
from stepmeter.schedules import ReduceOnPlateau, Schedule


class LearningRateScheduler(Callback):
    """Set the learning rate from a schedule before each step.

    The schedule gives the first parameter group's learning rate, and the other groups keep their
    ratio to it. `ReduceOnPlateau` instead multiplies the learning rate that comes from another
    `LearningRateScheduler`, a phase's schedule, or the trainer's scheduler.

    Args:
        schedule: A schedule from `sm.schedules`, or your own subclass of `Schedule`.

    Example:
        ```python
        scheduler = sm.LearningRateScheduler(sm.schedules.WarmupCosine(3e-4, warmup_steps=100))
        ```
    """

    def __init__(self, schedule: Schedule | ReduceOnPlateau) -> None:
        if not isinstance(schedule, Schedule | ReduceOnPlateau):
            raise TypeError(
                "schedule must come from sm.schedules, as in "
                f"sm.schedules.WarmupCosine(3e-4, warmup_steps=100); got {schedule!r}"
            )
        self.schedule = schedule
        self._plateau = _Plateau(schedule) if isinstance(schedule, ReduceOnPlateau) else None

    def on_train_begin(self, run: Run) -> None:
        others = [
            c for c in run.callbacks if isinstance(c, LearningRateScheduler) and c is not self
        ]
        for other in others:
            if (other._plateau is None) == (self._plateau is None):
                raise ValueError(
                    f"Both {self.schedule} and {other.schedule} would set the learning rate. "
                    "Keep one, or join schedules with sm.schedules.Sequential."
                )
        if isinstance(self.schedule, Schedule):
            owner = f"LearningRateScheduler({self.schedule})"
            run.request_schedule(self.schedule.resolve(run.total_steps), owner)
            check_length_holds(run, self.schedule)
        elif self._plateau is not None:
            self._plateau.tracker.begin(run)
            run.request_lr_factor(self._plateau.factor, self.schedule.min_lr)

    def on_validation(self, evaluation: Evaluation) -> None:
        if self._plateau is not None:
            self._plateau.react(self.run, self._plateau.tracker.at_validation(self.run, evaluation))

    def on_validations_end(self, run: Run) -> None:
        if self._plateau is not None:
            self._plateau.react(self.run, self._plateau.tracker.after_validations(self.run))

    def on_logged(self, logged: Logged) -> None:
        if self._plateau is not None:
            self._plateau.react(self.run, self._plateau.tracker.at_logged(self.run, logged))

    def on_epoch_end(self, epoch: Epoch) -> None:
        if self._plateau is not None:
            self._plateau.react(self.run, self._plateau.tracker.at_epoch_end(self.run, epoch))

    def state_dict(self) -> dict[str, Any]:
        if (plateau := self._plateau) is None:
            return {}
        tracker = plateau.tracker.state_dict()
        return {"factor": plateau.factor, "cooling": plateau.cooling, "watch": tracker}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (plateau := self._plateau) is not None:
            plateau.factor, plateau.cooling = state["factor"], state["cooling"]
            plateau.tracker.load_state_dict(state["watch"])


class _Plateau:
    """The progress of a `ReduceOnPlateau`."""

    def __init__(self, rule: ReduceOnPlateau) -> None:
        self._rule = rule
        self.tracker = MetricTracker(rule.monitor, rule.mode, rule.min_delta)
        self.factor = 1.0
        self.cooling = 0

    def react(self, run: Run, improved: bool | None) -> None:
        if improved is None:
            return
        if self.cooling:
            self.cooling -= 1
            self.tracker.checks_since_best = 0
        if self.tracker.checks_since_best > self._rule.patience:
            self.tracker.checks_since_best = 0
            self.cooling = self._rule.cooldown
            self.factor *= self._rule.factor
            run.request_lr_factor(self.factor, self._rule.min_lr)
            run.message(
                f"{self.tracker.name} is on a plateau at step {run.step}: the learning rate is now "
                f"multiplied by {self.factor:.3g}"
            )
