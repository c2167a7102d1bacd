"""Sets the learning rate from a schedule."""

from typing import Any

from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.engine.run_length import check_length_holds
from stepmeter.engine.tracking import MetricTracker
from stepmeter.records.types import Epoch, Evaluation
from stepmeter.schedules import ReduceOnPlateau, Schedule


class LearningRateScheduler(Callback):
    """Give the first parameter group the schedule's rate; the others keep their ratio to it.

    `ReduceOnPlateau` instead multiplies whatever sets the rate: another
    `LearningRateScheduler`, a phase's schedule, or the trainer's own scheduler.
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
            run.rates.claim(f"LearningRateScheduler({self.schedule})")
            run.rates.schedule = self.schedule.resolve(run.total_steps)
            check_length_holds(run, self.schedule)
        elif self._plateau is not None:
            self._plateau.watch.begin(run)
            run.rates.claim_factor()
            run.rates.factor, run.rates.floor = self._plateau.factor, self.schedule.min_lr

    def on_validation(self, evaluation: Evaluation) -> None:
        if self._plateau is not None:
            self._plateau.react(self.run, self._plateau.watch.at_validation(self.run, evaluation))

    def after_validations(self) -> None:
        if self._plateau is not None:
            self._plateau.react(self.run, self._plateau.watch.after_validations(self.run))

    def on_epoch_end(self, epoch: Epoch) -> None:
        if self._plateau is not None:
            self._plateau.react(self.run, self._plateau.watch.at_epoch_end(self.run, epoch))

    def state_dict(self) -> dict[str, Any]:
        if (plateau := self._plateau) is None:
            return {}
        watch = plateau.watch.state_dict()
        return {"factor": plateau.factor, "cooling": plateau.cooling, "watch": watch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (plateau := self._plateau) is not None:
            plateau.factor, plateau.cooling = state["factor"], state["cooling"]
            plateau.watch.load_state_dict(state["watch"])


class _Plateau:
    def __init__(self, rule: ReduceOnPlateau) -> None:
        self._rule = rule
        self.watch = MetricTracker(rule.monitor, rule.mode, rule.min_delta)
        self.factor = 1.0
        self.cooling = 0

    def react(self, run: Run, improved: bool | None) -> None:
        if improved is None:
            return
        if self.cooling:
            self.cooling -= 1
            self.watch.checks_since_best = 0
        if self.watch.checks_since_best > self._rule.patience:
            self.watch.checks_since_best = 0
            self.cooling = self._rule.cooldown
            run.rates.factor = self.factor = self.factor * self._rule.factor
            run.message(
                f"{self.watch.name} is on a plateau at step {run.step}: the learning rate is now "
                f"multiplied by {self.factor:.3g}"
            )
