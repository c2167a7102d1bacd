"""One `fit()`: reports Lightning's epochs, batches, validations and saves to the engine."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import ModuleType
from typing import Any

from torch.optim import Optimizer

from stepmeter.checkpoint.callback import find_checkpoint_callback
from stepmeter.engine.engine import Engine
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.patches import Patches
from stepmeter.engine.run import Evaluate, Replay, TakeMetrics
from stepmeter.lightning import _internals
from stepmeter.lightning._internals import Hook, Loop
from stepmeter.lightning.advice import advice_for
from stepmeter.lightning.logged import LoggedValues, validation_metrics
from stepmeter.lightning.loggers import LoggerFeed
from stepmeter.lightning.plan import Preview, describe, make_plan, scheduler_name
from stepmeter.lightning.requested_validation import RequestedValidation
from stepmeter.lightning.signals import LightningSignals
from stepmeter.lightning.state import LightningState
from stepmeter.lightning.steps import Steps
from stepmeter.monitor import BaseMonitor
from stepmeter.records.types import Part

_DATA = Part.DATA


class Fit:
    """The adapter. It lasts from the `Monitor`'s `setup` to its `teardown`."""

    engine: Engine
    _steps: Steps

    def __init__(self, monitor: BaseMonitor, trainer: Any, pl: ModuleType) -> None:
        self._monitor = monitor
        self.trainer = trainer
        self._pl = pl
        self.preview = Preview()
        self._requested = RequestedValidation(trainer, pl)
        self._patches = Patches()
        self._recording_patches = Patches()
        """The patches that must not be active during a trial of the Tuner."""
        self._optimizers: list[Optimizer] = []
        """The same list as `Plan.optimizers`, kept up to date."""
        self._data_ended: bool | None = None
        """Whether the epoch ran out of data. It is set only while the epoch's last hooks run."""

        saving = find_checkpoint_callback(monitor.callbacks)
        _internals.check(trainer, pl, saves=saving is not None)
        self._default_bar = _internals.default_bar(trainer, pl) if monitor.has_bar else None
        # First, so that other callbacks see this step's learning rate and cannot fail before us.
        others = [c for c in trainer.callbacks if c is not monitor and c is not self._default_bar]
        trainer.callbacks = [monitor, *others]
        self.state: LightningState | None = None
        self._signals: LightningSignals | None = None
        if saving is not None:
            self.state = LightningState(trainer, pl, saving.signals, self._patches)
            self._signals = LightningSignals(
                trainer, saving.signals, monitor.verbosity, self._patches
            )
            Loop.run.wrap(trainer, self._patches, self._run)
        # Only the launchers that spawn or fork have this method.
        if hasattr(trainer.strategy.launcher, "get_extra_results"):
            Loop.run.wrap(trainer, self._patches, self._run_in_spawned_rank)

    @property
    def has_started(self) -> bool:
        return hasattr(self, "engine")

    def start(self, state: Mapping[str, Any] | None) -> None:
        trainer, monitor = self.trainer, self._monitor
        self._ran_out = Loop.ran_out.get(trainer)
        self._optimizers[:] = trainer.optimizers
        wants_bar = self._default_bar is not None
        plan = make_plan(
            trainer, self._pl, monitor, self._optimizers, self.preview, wants_bar, state
        )
        self.engine = monitor.make_engine(plan, self)
        with self._signals.held(self.engine.run) if self._signals else nullcontext():
            monitor.begin_run(self.engine)
            self._hook()
        with WarnOnError(self.engine.run, "choosing the verdict's advice"):
            advice = advice_for(trainer, self._pl, has_checkpoint=self.state is not None)
            self.engine.run.record_summary(advice=advice)

    def release(self) -> None:
        self._unhook()
        self._patches.undo()
        if self.state is not None:
            self.state.position.release()
            self.state.release()
        if self._default_bar is not None:
            self.trainer.callbacks = [*self.trainer.callbacks, self._default_bar]

    def end_validation(self) -> None:
        if self._requested.is_running:
            self._requested.take_metrics()
        elif self.trainer.sanity_checking:
            self.preview.metrics.update(validation_metrics(self.trainer)[0])
        elif self.has_started and self.engine.run.validating:
            metrics, shown = validation_metrics(self.trainer)
            self.engine.status.bar_metrics.update(dict.fromkeys(shown))
            self.engine.end_validation(metrics)

    def state_dict(self) -> dict[str, Any]:
        """The monitor's state, for a checkpoint that Lightning is building."""
        if self.state is not None and self.state.is_capturing:
            return self.engine.run.state_dict()
        self._close_epoch()
        return self.engine.state_dict()

    @property
    def wants_to_stop(self) -> bool:
        return bool(self.trainer.should_stop)

    @property
    def stopped_early(self) -> bool:
        trainer = self.trainer
        steps_left = trainer.max_steps < 0 or trainer.global_step < trainer.max_steps
        epochs_left = not 0 <= trainer.max_epochs <= self.engine.run.completed_epochs
        return bool(trainer.should_stop and steps_left and epochs_left)

    def stop(self) -> None:
        self.trainer.should_stop = True

    def hand_over_rates(self, replace_scheduler: bool) -> None:
        """Lightning has no default scheduler, and logs the optimizer's own learning rates."""

    def replayer(self, batch: Any) -> Replay:
        return self._steps.replayer(batch)

    def tokenizer(self) -> Any:
        return getattr(self.trainer.datamodule, "tokenizer", None)

    def validator(self) -> Evaluate | None:
        return self._requested.evaluate if self.trainer.enable_validation else None

    def describe(self) -> Mapping[str, Any]:
        return describe(self.trainer)

    def connect_loggers(self, take_metrics: TakeMetrics) -> bool:
        trainer, run = self.trainer, self.engine.run
        logs = bool(trainer.loggers and trainer.log_every_n_steps and trainer.is_global_zero)
        if logs:
            run.add_callback(LoggerFeed(trainer, run, take_metrics))
        return logs

    def _hook(self) -> None:
        trainer, patches = self.trainer, self._recording_patches
        Loop.run.wrap(trainer, patches, self._run_trial)
        Loop.begin_epoch.wrap(trainer, patches, self._begin_epoch)
        Loop.end_epoch.wrap(trainer, patches, self._end_epoch)
        Loop.end_batch.wrap(trainer, patches, self._end_batch)
        Loop.validate.wrap(trainer, patches, self._validate)
        Loop.save_checkpoint.wrap(trainer, patches, self._save)
        for callback in trainer.callbacks:
            if isinstance(callback, self._pl.callbacks.LearningRateMonitor):
                Hook.log_learning_rates.wrap(callback, patches, self._with_coming_rates)
        self._steps = Steps(self.engine.recorder, trainer, self._pl, patches)
        self._logged = LoggedValues(self.engine.recorder, trainer, patches)

    def _unhook(self) -> None:
        if self.state is not None:
            # `sums` wraps one of the recording patches, so it must be undone first.
            self.state.position.sums.release()
        self._recording_patches.undo()
        if hasattr(self, "_steps"):
            self._steps.release()

    def _run(self, original: Callable[[], None]) -> None:
        trainer, module = self.trainer, self.trainer.lightning_module
        monitor: Any = self._monitor
        original()
        if self.has_started or not (trainer.ckpt_path and trainer.global_step):
            return
        # Lightning calls no hook when it resumes a finished run, but the earlier process may have
        # been killed before it ended the run.
        monitor.on_train_start(trainer, module)
        monitor.on_train_end(trainer, module)
        # It may also have been killed before the averaged weights were swapped in.
        averaging = getattr(self._pl.callbacks, "WeightAveraging", ())
        for callback in trainer.callbacks:
            is_swa = isinstance(callback, self._pl.callbacks.StochasticWeightAveraging)
            if isinstance(callback, averaging) or (
                is_swa and not callback.pl_module_contains_batch_norm(module)
            ):
                callback.on_train_end(trainer, module)

    def _run_in_spawned_rank(self, original: Callable[[], None]) -> None:
        """Lightning calls `on_exception` only in the process that has spawned the ranks."""
        monitor: Any = self._monitor
        try:
            original()
        except BaseException as error:
            monitor.on_exception(self.trainer, self.trainer.lightning_module, error)
            raise

    def _run_trial(self, original: Callable[[], None]) -> None:
        """Run a Tuner trial unrecorded. The Tuner nests it in the fit, and undoes its steps."""
        self._unhook()
        try:
            with self.engine.recorder.paused("startup"):
                original()
                self.engine.recorder.scalars.by_step.clear()
        finally:
            self._hook()

    def _begin_epoch(self, original: Callable[[], None]) -> None:
        self.engine.begin_epoch(self.trainer.current_epoch + 1)
        original()
        # The epoch's hooks may have brought in other optimizers or a scheduler.
        self._optimizers[:] = self.trainer.optimizers
        self._steps.follow_optimizers()
        self.engine.learning_rates.refuse_rival(scheduler_name(self.trainer, self._pl))
        self.engine.recorder.enter(_DATA)

    def _with_coming_rates(self, original: Callable[..., None], *args: Any) -> None:
        if self.engine.learning_rates.request.active:
            self.engine.learning_rates.prepare(self.engine.run.step)
        original(*args)
        self.engine.learning_rates.restore()

    def _end_batch(self, original: Callable[..., None], *args: Any) -> None:
        engine = self.engine
        engine.recorder.end_step()
        original(*args)
        engine.after_batch(self._ran_out())
        engine.recorder.enter(_DATA)

    def _end_epoch(self, original: Callable[[], None]) -> None:
        self.engine.recorder.enter(Part.OTHER)
        self._data_ended = data_ended = self._ran_out() or not self.trainer.fit_loop.epoch_loop.done
        try:
            with self.state.position.sums.ending_epoch() if self.state else nullcontext():
                original()
            self._report_epochs_values()
            self.engine.end_epoch(data_ended)
        finally:
            self._data_ended = None

    def _close_epoch(self) -> None:
        """A checkpoint made in an epoch-end hook resumes in the next epoch, so close this one."""
        if (data_ended := self._data_ended) is not None and not self.engine.is_interrupted:
            self._report_epochs_values()
            self.engine.close_epoch(data_ended)

    def _report_epochs_values(self) -> None:
        if self._data_ended is not None:
            self._data_ended = None
            # DeepSpeed continues the gradient accumulation in the next epoch.
            carries_on = self.engine.run.plan.deepspeed is not None
            if self.trainer.lightning_module.automatic_optimization and not carries_on:
                self.engine.recorder.abandon_step()
            self._logged.record_epoch()

    def _validate(self, original: Callable[[], Any]) -> Any:
        self.engine.begin_validation()
        outputs = original()
        if self.engine.run.validating:
            self.engine.leave_validation()
        return outputs

    def _save(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.engine.run.has_ended or (self.state and self.state.is_capturing):
            return original(*args, **kwargs)
        with self.engine.trainer_saving(before=self._close_epoch):
            return original(*args, **kwargs)
