"""The Hugging Face callback: finds its trainer, and begins and ends a training."""

import atexit
import sys
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from stepmeter.checkpoint.callback import has_checkpoint
from stepmeter.engine.counting import length_of
from stepmeter.engine.engine import Engine
from stepmeter.monitor import BaseMonitor
from stepmeter.transformers import _internals
from stepmeter.transformers.hub import guard_pushes
from stepmeter.transformers.training import Training


class Monitor(BaseMonitor, TrainerCallback):
    __doc__ = BaseMonitor.__doc__

    _training: Training | None = None
    _last_engine: Engine | None = None
    """The run's engine, kept from the end of training until `train` returns."""

    def attach(self, trainer: Trainer) -> None:
        """Add this monitor to a trainer that has already been built.

        Args:
            trainer: The trainer. A Lightning `Monitor` has the same method for its `Trainer`.
        """
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        guard_pushes(trainer)
        if getattr(trainer.train, "func", None) != self._train:
            # No hook reports an exception, so `train` itself is wrapped.
            _internals.wrap_train(trainer, self._train)

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        if (trainer := _internals.calling_trainer(self)) is not None:
            self.attach(trainer)

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if self._training is not None and self._training.started:
            # `auto_find_batch_size` starts over after running out of memory.
            self._end(RuntimeError("the trainer started over, as auto_find_batch_size does"))
        if self._training is None:
            if (trainer := _internals.calling_trainer(self)) is None:
                raise RuntimeError(
                    "Monitor cannot find the Trainer that is calling it. Call "
                    "monitor.attach(trainer) before trainer.train()."
                )
            guard_pushes(trainer)
            self._training = Training(self, trainer)
            # A monitor that was appended straight to the trainer's list first runs inside `train`.
            atexit.register(self._end_at_exit)
        self._training.start(_internals.resumed_checkpoint(self, self._training.trainer))

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        if self._training is not None:
            self._training.begin_epoch()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self._training is not None:
            self._training.steps.before_update()

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self._training is not None:
            self._training.steps.after_update()

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._training is not None:
            self._training.note_epoch_end()

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        if self.engine is not None and self.engine.run.validating:
            self.engine.run.record_validation_batch(length_of(kwargs["eval_dataloader"]))

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        if self.engine is not None and self._training is not None:
            self._training.record_logs(kwargs["logs"])

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._last_engine = self.engine
        self._end(None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_training": None, "_last_engine": None}

    def _train(self, trainer: Trainer, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self not in trainer.callback_handler.callbacks:
            return train(*args, **kwargs)
        if has_checkpoint(self.callbacks):
            # The Trainer would pick even a damaged checkpoint, and raise if there is none yet.
            if args and args[0] is True:
                args = (self.last_checkpoint(trainer.args.output_dir), *args[1:])
            elif kwargs.get("resume_from_checkpoint") is True:
                kwargs["resume_from_checkpoint"] = self.last_checkpoint(trainer.args.output_dir)
        self._training = Training(self, trainer)
        try:
            output = train(*args, **kwargs)
        except BaseException as error:
            self._end(error)
            raise
        if (engine := self._last_engine) is not None:
            self._last_engine = None
            engine.trainer_returns()
        return output

    def _end(self, error: BaseException | None) -> None:
        atexit.unregister(self._end_at_exit)
        if (training := self._training) is not None:
            try:
                training.finish(error)
            finally:
                self._training = None

    def _end_at_exit(self) -> None:
        self._end(getattr(sys, "last_value", None) or SystemExit())


def attach_if_monitor(trainer: Trainer, callback: TrainerCallback) -> None:
    if isinstance(callback, Monitor):
        callback.attach(trainer)
