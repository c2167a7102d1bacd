"""Reads what a module passed to `self.log`, without the GPU syncs of `callback_metrics`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from stepmeter.engine.patches import Patches
from stepmeter.engine.recorder import Recorder
from stepmeter.lightning._internals import Loop, Metric, Results
from stepmeter.store.secrets import safe_name


class LoggedValues:
    """Records each value of a training step as the module logs it."""

    def __init__(self, recorder: Recorder, trainer: Any, patches: Patches) -> None:
        self._record = recorder.scalars.record
        self._bar_metrics = recorder.status.bar_metrics
        self._trainer = trainer
        self._results = Loop.training_results.get(trainer)
        self._value_of = Results.value.get(self._results)
        self._epoch_metas: dict[str, Any] = {}
        Results.update.wrap(self._results, patches, self._take)

    def record_epoch(self) -> None:
        """Record the values that Lightning reduced over the epoch."""
        metas, self._epoch_metas = self._epoch_metas, {}
        names = dict.fromkeys(meta.forked_name(on_step=False) for meta in metas.values())
        reduced = self._trainer.callback_metrics if names else {}
        for name in names:
            if name in reduced:
                self._record(name, reduced[name])

    def _take(self, original: Callable[..., None], key: str, *args: Any) -> None:
        original(key, *args)
        result = self._results[key]
        meta = result.meta
        if meta.on_step:
            if result.is_tensor:
                value = self._value_of(result, True)
            else:
                # For a torchmetric that gives no tensor, Lightning's own reading would raise.
                value = Metric.last_value.get(result.value)
            if isinstance(value, Tensor) and value.numel() == 1:
                self._record(meta.name, value)
        if meta.on_epoch:
            self._epoch_metas[key] = meta
        if meta.prog_bar:
            self._bar_metrics[safe_name(meta.name)] = None


def validation_metrics(trainer: Any) -> tuple[dict[str, Tensor], list[str]]:
    """The metrics of the validation that is ending, and the names meant for the bar."""
    results = Loop.validation_results.get(trainer)
    value_of, name_of = Results.value.get(results), Results.name.get(results)
    metrics, shown = {}, []
    # `results.metrics()` would give those of one loader only.
    for result in results.values():
        if not result.has_reset and (value := value_of(result, False)) is not None:
            name, _ = name_of(result, False)
            metrics[name] = value
            if result.meta.prog_bar:
                shown.append(safe_name(name))
    return metrics, shown
