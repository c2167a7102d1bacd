"""Runs Lightning's validation between two steps, with no effect on training."""

import copy
import math
from types import ModuleType
from typing import Any

from stepmeter.engine.patches import Patches
from stepmeter.lightning import _internals
from stepmeter.lightning._internals import Validating
from stepmeter.lightning.logged import validation_metrics


class RequestedValidation:
    """Runs as a sanity check over all the validation data.

    Early stopping, checkpoints, pruning and loggers ignore a sanity check, while weight averaging
    still swaps in its averaged weights.
    """

    def __init__(self, trainer: Any, pl: ModuleType) -> None:
        self._trainer = trainer
        self._pl = pl
        self._metrics: dict[str, Any] = {}
        self.is_running = False

    def evaluate(self) -> dict[str, Any]:
        trainer, patches = self._trainer, Patches()
        # Work on copies, so that the loop's progress, loaders and logged values stay unchanged.
        loop, metrics = (copy.copy(p.get(trainer)) for p in (Validating.loop, Validating.metrics))
        loop.batch_progress = type(loop.batch_progress)()
        vars(metrics).update({k: dict(v) for k, v in vars(metrics).items() if isinstance(v, dict)})
        Validating.loop.replace(trainer, patches, loop)
        Validating.metrics.replace(trainer, patches, metrics)
        Validating.stage.replace(trainer, patches, type(trainer.state.stage).SANITY_CHECKING)
        Validating.batches.replace(trainer, patches, math.inf)
        # Lightning's progress bars cannot continue after a sanity check.
        bar = self._pl.callbacks.ProgressBar
        callbacks = [each for each in trainer.callbacks if not isinstance(each, bar)]
        Validating.callbacks.replace(trainer, patches, callbacks)
        self._metrics, self.is_running = {}, True
        try:
            with _internals.validation_time_kept(trainer):
                loop.run()
        finally:
            self.is_running = False
            metrics.reset_results()
            patches.undo()
        return self._metrics

    def take_metrics(self) -> None:
        """Call it in `on_validation_end`, after which Lightning resets the metrics."""
        self._metrics = validation_metrics(self._trainer)[0]
