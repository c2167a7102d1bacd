"""One `train()`: turns the Trainer's epochs, evaluations and saves into engine calls."""

import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stepmeter.checkpoint.callback import has_checkpoint
from stepmeter.engine.adapter import Replay
from stepmeter.engine.board import Board
from stepmeter.engine.engine import TRAINER, Engine
from stepmeter.engine.patches import Patches
from stepmeter.monitor import BaseMonitor
from stepmeter.transformers import dashboard
from stepmeter.transformers.bars import take_stock_bar
from stepmeter.transformers.hub import guard_later_pushes
from stepmeter.transformers.logs import users_values
from stepmeter.transformers.plan import STATE_KEY, describe, make_plan
from stepmeter.transformers.rates import hand_over_rates
from stepmeter.transformers.saving import Saving
from stepmeter.transformers.steps import Steps

_BY_CHECKPOINT = "by_checkpoint"


class Training:
    engine: Engine
    steps: Steps

    def __init__(self, monitor: BaseMonitor, trainer: Any) -> None:
        monitor.require_only_one(trainer.callback_handler.callbacks)
        self.monitor = monitor
        self.trainer = trainer
        self.began = time.perf_counter()
        self.patches = Patches()
        self._bar_patches = Patches()
        self.started = False
        self._unsettled = self._epoch_over = self._evaluated = self._in_epoch = False
        self.wants_bar = monitor.has_bar and take_stock_bar(trainer, self._bar_patches)
        self.saving: Saving | None = None
        self._logged_in_evaluation: dict[str, Any] = {}

    def start(self, checkpoint: str | None) -> None:
        self.started = True
        trainer, wrap = self.trainer, self.patches.wrap
        wrap(trainer, "_maybe_log_save_evaluate", self._between_steps)
        wrap(trainer, "evaluate", self._evaluate)
        wrap(trainer, "predict", self._predict)
        plan = make_plan(self, Path(checkpoint) if checkpoint else None)
        # A Trainer that saves over one of our folders leaves our files in it.
        self.resumes_own_checkpoint = bool(plan.state and plan.state.get(_BY_CHECKPOINT, True))
        if has_checkpoint(self.monitor.callbacks):
            self.saving = Saving(self, plan.checkpoint)
        else:
            wrap(trainer, "_save_checkpoint", self.save)
        self._steps_per_epoch = plan.steps_per_epoch
        self._epoch = plan.step // plan.steps_per_epoch if plan.steps_per_epoch else None
        # A resumed epoch began before the checkpoint, unless the Trainer starts it over.
        self._step_before_epoch = plan.step
        if plan.steps_per_epoch and not trainer.args.ignore_data_skip:
            self._step_before_epoch -= plan.step % plan.steps_per_epoch
        self.engine = self.monitor.begin_run(plan, self)
        guard_later_pushes(self.engine.run, trainer.args.output_dir)
        if self.engine.is_over:
            # The Trainer would take one step more.
            self.stop()
        self.steps = Steps(self.engine, trainer, self.patches)

    def finish(self, error: BaseException | None) -> None:
        try:
            self.monitor.end_run(error)
        finally:
            if self.saving is not None:
                self.saving.position.release()
            self.patches.undo()
            if error is not None:
                self._bar_patches.undo()
            if hasattr(self, "engine"):
                guard_later_pushes(self.engine.run, self.trainer.args.output_dir)

    def begin_epoch(self) -> None:
        if self.trainer.control.should_training_stop:
            return
        if self.saving is not None:
            self.saving.position.before_epoch()
        self._in_epoch = True
        if self._epoch is None:
            self._epoch = self.engine.run.completed_epochs
        self._epoch += 1
        self.engine.begin_epoch(self._epoch)

    def note_epoch_end(self) -> None:
        """The Trainer evaluates after this hook, so the engine hears of it later."""
        self._in_epoch = False
        self._epoch_over = self._ends_epoch() or not self.trainer.control.should_training_stop
        if self._epoch_over:
            # A callback can end an epoch early, so the next need not start at a round step.
            self._step_before_epoch = self.trainer.state.global_step

    def record_logs(self, logs: Mapping[str, Any]) -> None:
        if self.engine.run.validating:
            self._logged_in_evaluation |= users_values(logs)
        else:
            for name, value in users_values(logs).items():
                self.engine.scalars.record(name, value)

    def state_dict(self, by_checkpoint: bool = True) -> dict[str, Any]:
        """Put our state where the Trainer saves it, and return it."""
        state = self.engine.state_dict()
        state |= {"global_step": self.trainer.state.global_step, _BY_CHECKPOINT: by_checkpoint}
        self.trainer.state.stateful_callbacks[STATE_KEY] = state
        return state

    def save(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The Trainer saves by itself, perhaps from a signal handler."""
        with self.engine.trainer_saving(sys._getframe(), before=self._settle):
            self.state_dict(by_checkpoint=False)
            original(*args, **kwargs)

    @property
    def stopped_early(self) -> bool:
        state, control = self.trainer.state, self.trainer.control
        return bool(control.should_training_stop and state.global_step < state.max_steps)

    def stop(self) -> None:
        self.trainer.control.should_training_stop = True

    def hand_over_rates(self, replace_scheduler: bool) -> None:
        hand_over_rates(self, replace_scheduler)

    def replayer(self, batch: Any) -> Replay:
        return self.steps.replayer(batch)

    def describe(self) -> Mapping[str, Any]:
        return describe(self.trainer)

    def dashboard(self) -> Board | None:
        return dashboard.sender(self.trainer)

    def _ends_epoch(self) -> bool:
        steps_in_epoch: int = self.trainer.state.global_step - self._step_before_epoch
        return steps_in_epoch == self._steps_per_epoch

    def _between_steps(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The Trainer comes here after each step, and again after each epoch."""
        if not self.steps.trained and self.trainer.control.should_training_stop:
            # A finished run was resumed: its last evaluation and save must not be repeated.
            return
        self.engine.end_step()
        self._unsettled = True
        original(*args, **kwargs)
        # After its last step the Trainer still ends the epoch, and may evaluate then.
        if not (self._in_epoch and self.trainer.control.should_training_stop):
            self._settle()

    def _settle(self) -> None:
        if not self._unsettled:
            return
        evaluated, epoch_over = self._evaluated, self._epoch_over
        self._unsettled = self._evaluated = self._epoch_over = False
        if epoch_over:
            self.engine.end_epoch()
        elif not self._ends_epoch():
            self.engine.settle(self.trainer.control.should_training_stop, evaluated)

    def _evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        engine = self.engine
        if engine.run.validating:
            # One of several evaluation sets.
            engine.run.validation_batches = (0, None)
            return original(*args, **kwargs)
        prefix = args[2] if len(args) > 2 else kwargs.get("metric_key_prefix", "eval")
        self._logged_in_evaluation = {}
        engine.begin_validation()
        try:
            with self.steps.watching_evaluation():
                metrics = original(*args, **kwargs)
        except BaseException:
            # The caller may catch it and train on.
            engine.leave_validation()
            raise
        values = self._logged_in_evaluation | users_values(metrics or {})
        engine.end_validation(values, TRAINER if prefix == "eval" else "evaluate")
        self._evaluated = True
        return metrics

    def _predict(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.engine.pauses.during("validation"):
            return original(*args, **kwargs)
