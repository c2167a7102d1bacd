"""The Hugging Face callback: finds its trainer, and begins and ends a training."""

import atexit
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import FrameType
from typing import Any

from transformers import Trainer, TrainerCallback

from stepmeter.checkpoint.callback import has_checkpoint
from stepmeter.engine.counting import length_of
from stepmeter.monitor import BaseMonitor
from stepmeter.transformers.hub import guard_pushes
from stepmeter.transformers.training import Training


class Monitor(BaseMonitor, TrainerCallback):
    __doc__ = BaseMonitor.__doc__

    _training: Training | None = None

    def attach(self, trainer: Trainer) -> None:
        """Add this monitor to a trainer that has already been built."""
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        guard_pushes(trainer)
        if getattr(trainer.train, "func", None) != self._train:
            # No hook tells of an exception, so `train` itself is wrapped.
            vars(trainer)["train"] = partial(self._train, trainer, trainer.train)

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        for trainer, _ in self._callers():
            self.attach(trainer)
            return

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        callers = list(self._callers())
        if self._training is not None and self._training.started:
            # `auto_find_batch_size` starts over after running out of memory.
            self._end(RuntimeError("the trainer started over"))
        if self._training is None:
            if not callers:
                raise RuntimeError(
                    "Monitor cannot find the Trainer that is calling it. Call "
                    "monitor.attach(trainer) before trainer.train()."
                )
            guard_pushes(callers[0][0])
            self._training = Training(self, callers[0][0])
            # Put straight into the trainer's list, we first hear of it when `train` is running.
            atexit.register(self._end_at_exit)
        # Hooks are not told which checkpoint was loaded.
        paths = (frame.f_locals.get("resume_from_checkpoint") for _, frame in callers)
        self._training.start(next(filter(None, paths), None))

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
            self.engine.run.validation_batch(length_of(kwargs["eval_dataloader"]))

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        if self.engine is not None and self._training is not None:
            self._training.record_logs(kwargs["logs"])

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._end(None)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_training": None}

    def _train(self, trainer: Trainer, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self not in trainer.callback_handler.callbacks:
            return train(*args, **kwargs)
        if has_checkpoint(self.callbacks):
            # The Trainer would take a damaged checkpoint, and raise on a first launch.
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
        self.after_training()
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

    def _callers(self) -> Iterator[tuple[Trainer, FrameType]]:
        """The frames of the trainer that is calling us, which no hook hands over."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            owner = frame.f_locals.get("self")
            if isinstance(owner, Trainer) and self in owner.callback_handler.callbacks:
                yield owner, frame


def attach_when_added() -> None:
    """`add_callback` calls no hook, and the first one comes too late for `train` to be wrapped."""
    original: Any = Trainer.add_callback

    @wraps(original)
    def add_callback(trainer: Trainer, callback: Any) -> None:
        original(trainer, callback)
        if isinstance(added := trainer.callback_handler.callbacks[-1], Monitor):
            added.attach(trainer)

    Trainer.add_callback = add_callback  # type: ignore[method-assign,assignment]
