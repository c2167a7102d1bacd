"""Gives a Trainer a `Monitor` for `report_to="stepmeter"`, or when the environment opts in."""

import inspect
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from stepmeter.engine.ranks import Ranks
from stepmeter.launch import auto_resume, environment
from stepmeter.transformers import _internals
from stepmeter.transformers.monitor import Monitor

_TRAIN = inspect.signature(Trainer.train)


def register() -> None:
    _internals.register(ReportTo, OptIn if environment.opted_in() else None)


class OptIn(TrainerCallback):
    """Adds a `Monitor` only when training starts, since a script can add its own until then."""

    def __init__(self) -> None:
        self.monitor = Monitor(**environment.chosen_options())
        self._attached = False

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        if (trainer := _internals.calling_trainer(self)) is None:
            return
        handler = trainer.callback_handler
        # A new list, because the Trainer is going through the old one.
        handler.callbacks = [each for each in handler.callbacks if not isinstance(each, OptIn)]
        _internals.wrap_train(trainer, self._train)

    def _train(self, trainer: Trainer, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        monitor = self.monitor
        if self._attached or auto_resume.has_own_monitor(
            trainer.callback_handler.callbacks, monitor
        ):
            return train(*args, **kwargs)
        run_dir = monitor.run_directory(lambda: str(trainer.args.output_dir))
        run_dir /= (subdirectory := auto_resume.claim(run_dir, monitor))
        given = dict(zip(list(_TRAIN.parameters)[1:], args, strict=False)) | kwargs
        if not given.get("resume_from_checkpoint") and given.get("trial") is None:
            ranks = Ranks(trainer.args.process_index, trainer.args.world_size, trainer.args.device)
            checkpoint = auto_resume.resume_point(monitor, run_dir, ranks, subdirectory)
            if checkpoint is not None and args:
                args = (checkpoint, *args[1:])
            elif checkpoint is not None:
                kwargs["resume_from_checkpoint"] = checkpoint
        monitor.run_dir, self._attached = run_dir, True
        monitor.attach(trainer)
        return trainer.train(*args, **kwargs)


class ReportTo(OptIn):
    """A separate class, because the Trainer warns about two callbacks of the same class."""
