"""Reads what a module passed to `self.log`, without the waits of `callback_metrics`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from stepmeter.engine.engine import Engine
from stepmeter.engine.patches import Patches, require
from stepmeter.store.secrets import safe_name


class LoggedValues:
    def __init__(self, engine: Engine, trainer: Any, patches: Patches) -> None:
        self._engine = engine
        self._trainer = trainer
        self._results = training_results(trainer)
        self._epoch_metas: dict[str, Any] = {}
        for name in ("_get_cache", "_forked_name"):
            require(self._results, name)
        patches.wrap(self._results, "update_metrics", self._take)

    def record_epoch(self) -> None:
        """Record the values that Lightning reduced over the epoch."""
        metas, self._epoch_metas = self._epoch_metas, {}
        names = dict.fromkeys(meta.forked_name(on_step=False) for meta in metas.values())
        reduced = self._trainer.callback_metrics if names else {}
        for name in names:
            if name in reduced:
                self._engine.scalars.record(name, reduced[name])

    def _take(self, original: Callable[..., None], key: str, *args: Any) -> None:
        original(key, *args)
        result = self._results[key]
        meta = result.meta
        if meta.on_step:
            if result.is_tensor:
                value = self._results._get_cache(result, True)
            else:
                # For a torchmetric that gives no tensor, `_get_cache` would raise.
                value = require(result.value, "_forward_cache")
            if isinstance(value, Tensor) and value.numel() == 1:
                self._engine.scalars.record(meta.name, value)
        if meta.on_epoch:
            self._epoch_metas[key] = meta
        if meta.prog_bar:
            self._engine.run.bar_metrics[safe_name(meta.name)] = None


def training_results(trainer: Any) -> Any:
    return _results(trainer.fit_loop.epoch_loop)


def validation_metrics(trainer: Any) -> tuple[dict[str, Tensor], list[str]]:
    """The metrics of the validation that is ending, and the names meant for the bar."""
    results = _results(trainer.fit_loop.epoch_loop.val_loop)
    metrics, shown = {}, []
    # `results.metrics()` would give those of one loader only.
    for result in results.values():
        if not result.has_reset and (value := results._get_cache(result, False)) is not None:
            name, _ = results._forked_name(result, False)
            metrics[name] = value
            if result.meta.prog_bar:
                shown.append(safe_name(name))
    return metrics, shown


def _results(loop: Any) -> Any:
    return require(loop, "_results")
