"""One `train()`: reports the Trainer's epochs, steps, evaluations and saves to the engine."""

import copy
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stepmeter.checkpoint.callback import has_checkpoint
from stepmeter.checkpoint.sending import readable
from stepmeter.engine.engine import Engine
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.patches import Patches
from stepmeter.engine.run import Evaluate, Replay, TakeMetrics
from stepmeter.engine.status import TRAINER
from stepmeter.monitor import BaseMonitor
from stepmeter.records.reward import reward_name
from stepmeter.transformers import _internals
from stepmeter.transformers._internals import Evaluating, Loop, Rates, Saving
from stepmeter.transformers.advice import LONGEST_COMPLETION, advice_for
from stepmeter.transformers.bars import silence_default_bar
from stepmeter.transformers.deepspeed import DeepSpeedSteps
from stepmeter.transformers.generations import warn_if_lost
from stepmeter.transformers.hub import guard_later_pushes
from stepmeter.transformers.loggers import connect_loggers
from stepmeter.transformers.logs import is_step_entry, users_values
from stepmeter.transformers.optimizer_loading import given_settings, watch_loading
from stepmeter.transformers.plan import describe, is_stepped_by_deepspeed, make_plan
from stepmeter.transformers.rotation import rotate_ours_first
from stepmeter.transformers.short_epochs import planned_step, resume_in_saved_epoch
from stepmeter.transformers.state import (
    TransformersState,
    load_as_best,
    load_prompt_encoders,
    store_run_state,
)
from stepmeter.transformers.steps import Steps


class Training:
    """The adapter. It lasts for one call of `train`."""

    engine: Engine
    steps: Steps

    def __init__(self, monitor: BaseMonitor, trainer: Any) -> None:
        monitor.require_only_one(trainer.callback_handler.callbacks)
        self._monitor = monitor
        self.trainer = trainer
        self._began = time.perf_counter()
        self._patches = Patches()
        self._bar_patches = Patches()
        watch_loading(monitor, trainer, self._patches)
        self.started = False
        self.state: TransformersState | None = None
        self._wants_bar = monitor.has_bar and silence_default_bar(trainer, self._bar_patches)
        if has_checkpoint(monitor.callbacks):
            load_prompt_encoders(trainer, self._patches)
            resume_in_saved_epoch(trainer, self._patches)
        self._has_unreported_step = False
        self._data_ended: bool | None = None
        """Whether the epoch ran out of data.

        Set from `on_epoch_end` until the engine has been told.
        """
        self._logged_in_evaluation: dict[str, Any] = {}

    def start(self, checkpoint: str | None) -> None:
        self.started = True
        trainer, monitor, patches = self.trainer, self._monitor, self._patches
        _internals.check(trainer, saves := has_checkpoint(monitor.callbacks))
        plan = make_plan(
            trainer, monitor, self._began, self._wants_bar, Path(checkpoint) if checkpoint else None
        )
        Loop.between_steps.wrap(trainer, patches, self._between_steps)
        Loop.evaluate.wrap(trainer, patches, self._evaluate)
        Loop.predict.wrap(trainer, patches, self._predict)
        if saves:
            self.state = TransformersState(trainer, plan, patches)
            Saving.load_best.wrap(trainer, patches, self._end_with_best)
        else:
            rotate_ours_first(trainer, patches)
        Loop.save_checkpoint.wrap(trainer, patches, self._save)
        self._steps_per_epoch = plan.steps_per_epoch
        self._epoch = (
            planned_step(trainer) // plan.steps_per_epoch if plan.steps_per_epoch else None
        )
        # A resumed epoch began before the checkpoint, unless the Trainer starts it over.
        self._step_before_epoch = plan.step
        if plan.steps_per_epoch and not trainer.args.ignore_data_skip:
            self._step_before_epoch -= planned_step(trainer) % plan.steps_per_epoch
        monitor.given = monitor.given or given_settings(trainer)
        self.engine = monitor.make_engine(plan, self)
        if trainer.args.logging_strategy != "no":
            self.engine.status.trainer_has_logged = False
        monitor.begin_run(self.engine)
        self._advising = WarnOnError(self.engine.run, "choosing the verdict's advice")
        self._record_advice()
        if not saves and not self.engine.is_over:
            warn_if_lost(trainer, self.engine.run)
        guard_later_pushes(self.engine.run, trainer.args.output_dir)
        if self.engine.is_over:
            # The Trainer would take one step more.
            self.stop()
        steps = Steps if plan.deepspeed is None else DeepSpeedSteps
        self.steps = steps(self.engine.recorder, trainer, patches)

    def finish(self, error: BaseException | None) -> None:
        try:
            self._monitor.end_run(error)
        finally:
            if self.state is not None:
                self.state.release()
            self._patches.undo()
            if error is not None:
                self._bar_patches.undo()
            if hasattr(self, "engine"):
                guard_later_pushes(self.engine.run, self.trainer.args.output_dir)

    def begin_epoch(self) -> None:
        if self.wants_to_stop:
            return
        if self._epoch is None:
            self._epoch = self.engine.run.completed_epochs
        self._epoch += 1
        self.engine.begin_epoch(self._epoch)

    def note_epoch_end(self) -> None:
        """The Trainer evaluates after this hook, so the engine ends the epoch later."""
        self._data_ended = self._has_run_out() or not self.wants_to_stop
        if self._data_ended:
            # A callback can end an epoch early, so the next need not start at a multiple of the
            # epoch length.
            self._step_before_epoch = self.trainer.state.global_step

    def record_logs(self, logs: Mapping[str, Any]) -> None:
        if self.engine.run.validating:
            self._logged_in_evaluation |= users_values(logs)
            return
        for name, value in users_values(logs).items():
            self.engine.run.record(name, value)
        if LONGEST_COMPLETION in logs:
            self._record_advice()
        if is_step_entry(logs):
            if self.engine.status.trainer_has_logged is False:
                self.engine.status.trainer_has_logged = True
            if reward_name(logs) and not self.engine.run.step_open:
                self.engine.recorder.show_reward()

    @property
    def wants_to_stop(self) -> bool:
        return bool(self.trainer.control.should_training_stop)

    @property
    def stopped_early(self) -> bool:
        return self.wants_to_stop and self.trainer.state.global_step < self.trainer.state.max_steps

    def stop(self) -> None:
        self.trainer.control.should_training_stop = True

    def hand_over_rates(self, replace_scheduler: bool) -> None:
        def rate_used(original: Callable[[], float]) -> float:
            if self.engine.run.step_open and not self.engine.recorder.updated:
                # LOMO is passed its learning rate with the loss.
                return float(trainer.optimizer.param_groups[0]["lr"])
            return original() if (rate := self.steps.rate_used) is None else rate

        trainer, patches = self.trainer, self._patches
        Rates.logged.wrap(trainer, patches, rate_used)
        # A scheduler that DeepSpeed steps keeps running, and its learning rate is overwritten as
        # each step begins.
        if replace_scheduler and not is_stepped_by_deepspeed(trainer):
            idle = _IdleScheduler(trainer.lr_scheduler)
            Rates.scheduler.replace(trainer, patches, idle)
            Rates.callbacks_scheduler.replace(trainer, patches, idle)

    def replayer(self, batch: Any) -> Replay:
        return self.steps.replayer(batch)

    def tokenizer(self) -> Any:
        given = self.trainer.processing_class
        return getattr(self.trainer.data_collator, "tokenizer", None) if given is None else given

    def validator(self) -> Evaluate | None:
        return None if self.trainer.eval_dataset is None else self._evaluate_on_request

    def describe(self) -> Mapping[str, Any]:
        return describe(self.trainer)

    def connect_loggers(self, take_metrics: TakeMetrics) -> bool:
        return connect_loggers(self.trainer, self.engine.recorder, take_metrics, self._patches)

    def _record_advice(self) -> None:
        with self._advising:
            advice = advice_for(self.trainer, has_checkpoint=self.state is not None)
            self.engine.run.record_summary(advice=advice)

    def _has_run_out(self) -> bool:
        steps_in_epoch: int = self.trainer.state.global_step - self._step_before_epoch
        return steps_in_epoch == self._steps_per_epoch

    def _between_steps(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The Trainer comes here after each step, and again after each epoch."""
        control = self.trainer.control
        if control.should_training_stop and not self.steps.trained:
            # A finished run was resumed: its last evaluation and save must not be repeated.
            return
        self.engine.recorder.end_step()
        self._has_unreported_step = True
        original(*args, **kwargs)
        # After its last step the Trainer still ends the epoch, and may evaluate then.
        control = self.trainer.control
        self._report(control.should_training_stop or control.should_epoch_stop)

    def _report(self, epoch_ends_next: bool = False) -> None:
        if self._has_unreported_step:
            data_ended, self._data_ended, self._has_unreported_step = self._data_ended, None, False
            if data_ended is None:
                self.engine.after_batch(epoch_ends_next or self._has_run_out())
            else:
                self.engine.end_epoch(data_ended)

    def _save(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """With a `Checkpoint`, turn the loop's save into a request. Any other save runs at once."""
        state = self.trainer.state
        if self.state is not None and _internals.is_called_by_loop():
            self.engine.trainer_wants_save(is_best=state.best_global_step == state.global_step)
            return
        with self.engine.trainer_saving(before=self._report):
            store_run_state(self.trainer, self.engine.state_dict(), by_checkpoint=False)
            original(*args, **kwargs)

    def _end_with_best(self, original: Callable[[], None]) -> None:
        # The last checkpoint must hold the last weights.
        self.engine.wrap_up()
        if (best := self.trainer.state.best_model_checkpoint) is not None:
            with readable(self.engine.run, Path(best)) as path:
                load_as_best(self.trainer, original, path)

    def _evaluate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        engine = self.engine
        if engine.run.validating:
            # One of several evaluation sets.
            engine.status.validation_batches = (0, None)
            return original(*args, **kwargs)
        prefix = args[2] if len(args) > 2 else kwargs.get("metric_key_prefix", "eval")
        self._logged_in_evaluation = {}
        engine.begin_validation()
        try:
            with self.steps.watching_evaluation():
                metrics = original(*args, **kwargs)
        except BaseException:
            # The caller may catch the error and continue training.
            engine.leave_validation()
            raise
        values = self._logged_in_evaluation | users_values(metrics or {})
        engine.end_validation(values, TRAINER if prefix == "eval" else "evaluate")
        return metrics

    def _evaluate_on_request(self) -> dict[str, Any]:
        """The Trainer's other callbacks, such as early stopping, are not called for it."""
        trainer, patches = self.trainer, Patches()
        ignore_keys = _internals.keys_ignored_in_evaluation(self._monitor)
        Evaluating.callbacks.replace(trainer, patches, [self._monitor])
        Evaluating.control.replace(trainer, patches, copy.copy(trainer.control))
        Evaluating.history.replace(trainer, patches, [])
        # With persistent workers, the Trainer's next evaluation would not draw a seed, which would
        # change the RNG state.
        Evaluating.keeps_workers.replace(trainer, patches, False)
        self._logged_in_evaluation = {}
        try:
            with self.steps.watching_evaluation():
                metrics = trainer.evaluate(ignore_keys=ignore_keys)
        finally:
            patches.undo()
        return self._logged_in_evaluation | users_values(metrics or {})

    def _predict(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.engine.recorder.paused("validation"):
            return original(*args, **kwargs)


class _IdleScheduler:
    """Replaces the default scheduler, and is saved like it so that any Trainer can resume."""

    def __init__(self, default: Any) -> None:
        self._default = default

    def step(self) -> None:
        self._default.last_epoch += 1

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self._default.optimizer.param_groups]

    def state_dict(self) -> Any:
        return self._default.state_dict()
