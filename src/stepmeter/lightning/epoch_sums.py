"""Carries the sums behind an epoch's metrics over a resume. Lightning starts them from zero."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from stepmeter.engine.patches import Patches
from stepmeter.lightning import _internals
from stepmeter.lightning._internals import Loop, Results
from stepmeter.store.secrets import safe_name

_LOG_ARGUMENTS = ("fx", "name", "prog_bar", "logger", "on_step", "metric_attribute")


class EpochSums:
    """One rank's values logged with `on_epoch=True`, and the states of its torchmetrics."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._unclaimed: dict[str, dict[str, Any]] = {}
        """The saved sums of names that have not been logged since."""
        self._calls: dict[str, dict[str, Any] | None] = {}
        """How each name was logged in this epoch before the resume."""
        self._is_resumed = False
        self._patches = Patches()

    def release(self) -> None:
        self._patches.undo()

    def state_dict(self) -> dict[str, Any]:
        results = {
            safe_name(key): result
            for key, result in Loop.training_results.get(self._trainer).items()
            if result.meta.on_epoch and not result.has_reset
        }
        logged = {key: _copy(result.metric_state, "cpu") for key, result in results.items()}
        calls = {key: _call_of(result.meta) for key, result in results.items()}
        metrics = {
            name: (metric.update_count, _copy(metric.metric_state, "cpu"))
            for name, metric in self._metrics()
            if metric.update_count
        }
        return {
            "logged": self._unclaimed | logged,
            "calls": self._calls | calls,
            "metrics": metrics,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, metric in self._metrics():
            count, sums = state["metrics"].get(name, (0, {}))
            if count and sums.keys() == metric.metric_state.keys():
                _internals.Metric.update_count.set(metric, count)
                _restore(metric, sums)
        self._unclaimed = {safe_name(key): sums for key, sums in state["logged"].items()}
        self._calls = {key: c for key, c in state.get("calls", {}).items() if key == safe_name(key)}
        self._is_resumed = True
        if self._unclaimed:
            # Lightning makes a name's sums only when the name is first logged.
            Results.update.wrap(
                Loop.training_results.get(self._trainer), self._patches, self._claim
            )

    @contextlib.contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """Has Lightning also reduce the metrics that were logged only before the resume."""
        results = Loop.training_results.get(self._trainer)
        lent = [key for key in list(self._unclaimed) if self._log_again(key)]
        # Ranks synchronise values in the order of first logging, which a resume can make differ.
        for key in sorted(results) if self._is_resumed else ():
            results[key] = results.pop(key)
        self._unclaimed, self._calls = {}, {}
        yield
        for key in lent:
            # Lightning would refuse the name if the script now logs it with other arguments.
            del results[key]

    def _log_again(self, key: str) -> bool:
        if (call := self._calls.get(key)) is None:
            return False
        sums, strategy = self._unclaimed[key], self._trainer.strategy
        metric = dict(self._metrics()).get(call["metric_attribute"])
        if (value := torch.zeros((), device=strategy.root_device) if sums else metric) is None:
            return False
        results = Loop.training_results.get(self._trainer)
        # Without `on_step` at first, or `value` would be recorded as the last step's.
        arguments = call | {"on_step": False, "sync_dist_fn": strategy.reduce}
        results.log(value=value, batch_size=0, **arguments)
        results[key].meta.on_step = call["on_step"]
        _restore(results[key], sums, strategy.root_device)
        return True

    def _claim(self, original: Callable[..., None], key: str, *args: Any) -> None:
        if (sums := self._unclaimed.pop(safe_name(key), None)) is not None:
            result = Loop.training_results.get(self._trainer)[key]
            if result.is_tensor and sums.keys() == result.metric_state.keys():
                _restore(result, sums, args[0].device)
        original(key, *args)

    def _metrics(self) -> Iterator[tuple[str, Metric]]:
        for name, module in self._trainer.lightning_module.named_modules():
            if isinstance(module, Metric):
                yield safe_name(name), module


def _call_of(meta: Any) -> dict[str, Any] | None:
    """The arguments with which a name was logged, unless one is a process group or a secret."""
    sync = meta.sync
    if sync.group is not None or safe_name(meta.name) != meta.name:
        return None
    return {name: getattr(meta, name) for name in _LOG_ARGUMENTS} | {
        "reduce_fx": meta.reduce_fx.__name__,
        "sync_dist": sync.should,
        "rank_zero_only": sync.rank_zero_only,
    }


def _restore(metric: Metric, sums: dict[str, Any], device: Any = None) -> None:
    for name, value in _copy(sums, device or metric.device).items():
        setattr(metric, name, value)


def _copy(sums: dict[str, Any], device: Any) -> dict[str, Any]:
    def copied(value: Any) -> Any:
        if isinstance(value, list):
            return [copied(each) for each in value]
        return value.detach().to(device, copy=True) if isinstance(value, Tensor) else value

    return {name: copied(value) for name, value in sums.items()}
