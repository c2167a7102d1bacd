"""One `fit()`: turns Lightning's epochs and validations into engine calls."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import ModuleType
from typing import Any

from torch.optim import Optimizer

from stepmeter.checkpoint.callback import has_checkpoint
from stepmeter.engine.adapter import Replay
from stepmeter.engine.board import Board
from stepmeter.engine.engine import Engine
from stepmeter.engine.patches import Patches, require
from stepmeter.lightning import dashboard
from stepmeter.lightning.bars import stock_bar
from stepmeter.lightning.logged import LoggedValues, validation_metrics
from stepmeter.lightning.plan import describe, make_plan, scheduler_name
from stepmeter.lightning.saving import Saving
from stepmeter.lightning.steps import Steps
from stepmeter.monitor import BaseMonitor
from stepmeter.records.types import Part

_DATA = Part.DATA


class Fit:
    engine: Engine
    steps: Steps

    def __init__(self, monitor: BaseMonitor, trainer: Any, pl: ModuleType, began: float) -> None:
        self.monitor = monitor
        self.trainer = trainer
        self.pl = pl
        self.began = began
        self.patches = Patches()
        self.hooks = Patches()
        """Those that record, which a trial must not meet."""
        self.optimizers: list[Optimizer] = []
        """The plan's list, kept up to date."""
        self.previewed_metrics: set[str] = set()
        self.preview_seconds = 0.0
        self._validated = False
        self._closing_epoch = False

        self._stock_bar = stock_bar(trainer, pl) if monitor.has_bar else None
        self.wants_bar = self._stock_bar is not None
        # First, so that the other callbacks see this step's rate and cannot fail before us.
        others = [c for c in trainer.callbacks if c is not monitor and c is not self._stock_bar]
        trainer.callbacks = [monitor, *others]
        self.saving = Saving(self) if has_checkpoint(monitor.callbacks) else None

    def start(self, state: Mapping[str, Any] | None) -> None:
        self._epoch_loop = self.trainer.fit_loop.epoch_loop
        self._ran_out: Callable[[], bool] = require(self._epoch_loop, "_num_ready_batches_reached")
        self.optimizers[:] = self.trainer.optimizers
        self.engine = self.monitor.begin_run(make_plan(self, state), self)
        self._hook()
        if self.saving is not None:
            self.saving.started()

    def _hook(self) -> None:
        trainer, wrap = self.trainer, self.hooks.wrap
        fit_loop = trainer.fit_loop
        wrap(fit_loop, "run", self._run_trial)
        wrap(fit_loop, "on_advance_start", self._begin_epoch)
        wrap(fit_loop, "on_advance_end", self._end_epoch)
        wrap(self._epoch_loop, "on_advance_end", self._after_batch)
        wrap(self._epoch_loop.val_loop, "run", self._validate)
        wrap(trainer, "save_checkpoint", self._save)
        for callback in trainer.callbacks if self.engine.run.rates.active else ():
            if isinstance(callback, self.pl.callbacks.LearningRateMonitor):
                wrap(callback, "on_train_epoch_start", self._with_coming_rates)
        self.steps = Steps(self.engine, trainer, self.pl, self.hooks)
        self._logged = LoggedValues(self.engine, trainer, self.hooks)

    def _unhook(self) -> None:
        self.hooks.undo()
        if hasattr(self, "steps"):
            self.steps.release()

    def release(self) -> None:
        self._unhook()
        self.patches.undo()
        if self.saving is not None:
            self.saving.shield_workers(False)
        if self._stock_bar is not None:
            self.trainer.callbacks = [*self.trainer.callbacks, self._stock_bar]

    def end_validation(self) -> None:
        if self.trainer.sanity_checking:
            self.previewed_metrics.update(validation_metrics(self.trainer)[0])
        elif self.monitor.engine is not None and self.engine.run.validating:
            metrics, shown = validation_metrics(self.trainer)
            self.engine.run.bar_metrics.update(dict.fromkeys(shown))
            self.engine.end_validation(metrics)
            self._validated = True

    def catch_up(self) -> None:
        """A checkpoint made in an epoch-end hook resumes in the next epoch, so end this one."""
        if self._closing_epoch and not self.engine.is_interrupted:
            self._close_epoch(save=False)

    @property
    def stopped_early(self) -> bool:
        trainer, run = self.trainer, self.engine.run
        steps_left = trainer.max_steps < 0 or trainer.global_step < trainer.max_steps
        epochs_left = not 0 <= trainer.max_epochs <= run.completed_epochs
        return bool(trainer.should_stop and steps_left and epochs_left)

    def stop(self) -> None:
        self.trainer.should_stop = True

    def hand_over_rates(self, replace_scheduler: bool) -> None:
        """Lightning has no default scheduler, and logs the optimizer's own rates."""

    def replayer(self, batch: Any) -> Replay:
        return self.steps.replayer(batch)

    def describe(self) -> Mapping[str, Any]:
        return describe(self.trainer)

    def dashboard(self) -> Board | None:
        return dashboard.sender(self.trainer)

    def _begin_epoch(self, original: Callable[[], None]) -> None:
        if self.saving is not None:
            self.saving.position.before_epoch()
        self.engine.begin_epoch(self.trainer.current_epoch + 1)
        original()
        # The epoch's hooks may have brought in other optimizers or a scheduler.
        self.optimizers[:] = self.trainer.optimizers
        self.steps.follow_optimizers()
        self.engine.run.rates.refuse_rival(scheduler_name(self))
        self.engine.enter(_DATA)

    def _with_coming_rates(self, original: Callable[..., None], *args: Any) -> None:
        run = self.engine.run
        run.rates.prepare(run.step)
        original(*args)
        run.rates.restore()

    def _run_trial(self, original: Callable[[], None]) -> None:
        """The Tuner runs the loop from inside itself, and then undoes those steps."""
        self._unhook()
        try:
            with self.engine.pauses.during("startup"):
                original()
                self.engine.scalars.by_step.clear()
        finally:
            self._hook()

    def _after_batch(self, original: Callable[..., None], *args: Any) -> None:
        engine = self.engine
        engine.end_step()
        original(*args)
        wanted = self._validated or engine.has_business
        if wanted and not engine.step_open and not self._ran_out():
            validated, self._validated = self._validated, False
            engine.settle(self.is_ending(), validated)
        engine.enter(_DATA)

    def is_ending(self) -> bool:
        trainer = self.trainer
        return bool(trainer.should_stop and self.engine.run.may_stop)

    def _end_epoch(self, original: Callable[[], None]) -> None:
        self.engine.enter(Part.OTHER)
        self._complete = self._ran_out() or not (self._epoch_loop.done or self.engine.stopping)
        self._closing_epoch = True
        try:
            with self.saving.position.sums.ending_epoch() if self.saving else nullcontext():
                original()
            if self._closing_epoch:
                self._close_epoch(save=True)
            else:
                self.engine.settle(self.is_ending(), drained=True)
        finally:
            self._closing_epoch = False

    def _close_epoch(self, save: bool) -> None:
        self._closing_epoch = self._validated = False
        if self.trainer.lightning_module.automatic_optimization:
            self.engine.abandon_step()
        self._logged.record_epoch()
        if self._complete:
            self.engine.end_epoch(save)
        elif self.engine.is_over:
            # Now, so that the bar is closed before Lightning prints why it stopped.
            self.engine.cut_epoch()

    def _validate(self, original: Callable[[], Any]) -> Any:
        self.engine.begin_validation()
        outputs = original()
        if self.engine.run.validating:
            self.engine.leave_validation()
        if self.saving is not None and self.engine.step_open:
            self.saving.callback.save_if_best_inside_step()
        return outputs

    def _save(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.monitor.engine is None or (self.saving and self.saving.is_capturing):
            return original(*args, **kwargs)
        with self.engine.trainer_saving(sys._getframe(), before=self.catch_up):
            return original(*args, **kwargs)
