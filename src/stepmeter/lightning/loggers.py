"""Passes metrics to the loggers that a Lightning trainer already has.

Lightning may log without a GPU sync, so stepmeter's metrics follow once their step has reached the
host, under that step's number. `WandbLogger` sends the step as an ordinary field, so it accepts
late metrics.
"""

from collections import deque
from typing import Any

from stepmeter.engine.callback import Callback
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.run import Run, TakeMetrics
from stepmeter.lightning._internals import Loop
from stepmeter.records.types import Step


class LoggerFeed(Callback):
    """Logs `Dashboard`'s metrics for the steps that Lightning logs."""

    passive = True

    def __init__(self, trainer: Any, run: Run, take_metrics: TakeMetrics) -> None:
        self._trainer = trainer
        self._take_metrics = take_metrics
        self._loggers = [
            (logger, WarnOnError(run, f"sending metrics to {type(logger).__name__}"))
            for logger in trainer.loggers
        ]
        self._due: deque[tuple[int, int]] = deque()
        """Each step to log, as stepmeter's step number and the loggers' step number."""
        self._schedule(Loop.logger_step.get(trainer))

    def _schedule(self, batches_done: int) -> None:
        every = self._trainer.log_every_n_steps
        self._next = (batches_done // every + 1) * every - 1

    def on_after_update(self, run: Run) -> None:
        # Loggers count from 0, and in manual optimization count batches that update nothing.
        if (position := Loop.logger_step.get(self._trainer)) >= self._next:
            self._due.append((run.step + 1, position))
            self._schedule(position + 1)

    def on_step_end(self, step: Step) -> None:
        if not self._due or step.step < self._due[0][0]:
            return
        _, position = self._due.popleft()
        metrics = self._take_metrics()
        for logger, guard in self._loggers:
            with guard:
                logger.log_metrics(dict(metrics), position)
