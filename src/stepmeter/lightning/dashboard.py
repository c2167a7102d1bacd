"""Passes figures to the loggers that a Lightning trainer already has.

Lightning may log without waiting for the device, so the figures follow when their step has
arrived, under that step's number. Its `WandbLogger` sends the step as a field, which may be late.
"""

from collections import deque
from typing import Any

from stepmeter.engine.board import Board, TakeFigures
from stepmeter.engine.guard import WarnOnError, attach
from stepmeter.engine.run import Run
from stepmeter.lightning.plan import logger_step
from stepmeter.records.types import Step


def sender(trainer: Any) -> Board | None:
    logs = trainer.loggers and trainer.log_every_n_steps and trainer.is_global_zero
    return _Loggers(trainer) if logs else None


class _Loggers:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._due: deque[tuple[int, int]] = deque()
        """Our number of each step to log, and the loggers' number of it."""
        self._schedule(logger_step(trainer))

    def connect(self, run: Run, take_figures: TakeFigures) -> bool:
        self._take_figures = take_figures
        self._loggers = [
            (logger, WarnOnError(run, f"sending figures to {type(logger).__name__}"))
            for logger in self._trainer.loggers
        ]
        attach(run, "after_update", self._note_update)
        attach(run, "passive_step_end", self._send_if_due)
        return True

    def close(self) -> None:
        """The hooks end with the run, and the trainer flushes its loggers after that."""

    def _schedule(self, batches_done: int) -> None:
        every = self._trainer.log_every_n_steps
        self._next = (batches_done // every + 1) * every - 1

    def _note_update(self, run: Run) -> None:
        # Loggers count from 0, and in manual optimization count batches that update nothing.
        if (position := logger_step(self._trainer)) >= self._next:
            self._due.append((run.step + 1, position))
            self._schedule(position + 1)

    def _send_if_due(self, step: Step) -> None:
        if not self._due or step.step < self._due[0][0]:
            return
        _, position = self._due.popleft()
        figures = self._take_figures()
        for logger, guard in self._loggers:
            with guard:
                logger.log_metrics(dict(figures), position)
