"""Passes figures to the loggers that a Hugging Face trainer already has.

The Trainer waits for the device to read the loss that it logs, so by then the step's numbers have
arrived. They join that very entry, for the `report_to` callbacks alone: no logger is called an
extra time or with an older step, and `log_history` and the console stay as they were.
"""

from collections.abc import Callable
from typing import Any

from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from stepmeter.engine.board import Board, TakeFigures
from stepmeter.engine.patches import Patches
from stepmeter.engine.run import Run


def sender(trainer: Any) -> Board | None:
    return _Reporters(trainer)


class _Reporters:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._patches = Patches()
        self._figures: dict[str, float] = {}

    def connect(self, run: Run, take_figures: TakeFigures) -> bool:
        handler, kinds = self._trainer.callback_handler, tuple(INTEGRATION_TO_CALLBACK.values())
        reporters = [callback for callback in handler.callbacks if isinstance(callback, kinds)]
        # A script may report from one rank only, but all must take delivery at the same step.
        if not run.ranks.sum([len(reporters)])[0]:
            return False
        self._training: Any = run.adapter
        self._take_figures = take_figures
        self._patches.wrap(handler, "on_log", self._log)
        for reporter in reporters:
            self._patches.wrap(reporter, "on_log", self._report)
        return True

    def close(self) -> None:
        self._patches.undo()

    def _log(
        self,
        original: Callable[..., Any],
        args: Any,
        state: Any,
        control: Any,
        *rest: Any,
        **kw: Any,
    ) -> Any:
        # Evaluations and a script's own `trainer.log` calls come with this flag down.
        if control.should_log and state.global_step == self._training.engine.run.step:
            self._training.engine.deliver_all()
            self._figures = self._take_figures()
        try:
            return original(args, state, control, *rest, **kw)
        finally:
            self._figures = {}

    def _report(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._figures:
            kwargs["logs"] = kwargs["logs"] | self._figures
        return original(*args, **kwargs)
