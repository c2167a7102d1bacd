"""Passes metrics to the loggers that a Hugging Face trainer already has.

The Trainer syncs with the GPU to read the loss that it logs, so by then the step's metrics have
arrived. They are added to that same log entry, for the `report_to` callbacks only: no logger is
called an extra time or with an older step, and `log_history` and the console do not change.
"""

from collections.abc import Callable
from typing import Any

from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from stepmeter.engine.patches import Patches
from stepmeter.engine.recorder import Recorder
from stepmeter.engine.run import TakeMetrics
from stepmeter.transformers._internals import Hook, Loop


def connect_loggers(
    trainer: Any, recorder: Recorder, take_metrics: TakeMetrics, patches: Patches
) -> bool:
    kinds = tuple(INTEGRATION_TO_CALLBACK.values())
    metrics: dict[str, float] = {}
    loggers = [each for each in trainer.callback_handler.callbacks if isinstance(each, kinds)]
    # A script may report from one rank only, but all ranks must read back at the same step.
    if not recorder.run.ranks.sum([len(loggers)])[0]:
        return False

    def log(
        original: Callable[..., Any], args: Any, state: Any, control: Any, *rest: Any, **kw: Any
    ) -> Any:
        # This flag is false for evaluations and a script's own `trainer.log` calls.
        if control.should_log and state.global_step == recorder.status.step:
            recorder.deliver_all()
            metrics.update(take_metrics())
        try:
            return original(args, state, control, *rest, **kw)
        finally:
            metrics.clear()

    def log_with_metrics(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if metrics:
            kwargs["logs"] = kwargs["logs"] | metrics
        return original(*args, **kwargs)

    Loop.log.wrap(trainer, patches, log)
    for logger in loggers:
        Hook.log.wrap(logger, patches, log_with_metrics)
    return True
