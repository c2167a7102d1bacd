"""Runs the user's own validation function after each epoch or every N steps."""

import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from stepmeter.checks import check_count
from stepmeter.engine.batches import leaves_of
from stepmeter.engine.callback import Callback
from stepmeter.engine.counting import count_batch, length_of
from stepmeter.engine.gradients import whole
from stepmeter.engine.rng import rng_preserved
from stepmeter.engine.scalars import is_number
from stepmeter.records.types import Boundary


class Validation(Callback):
    """Run your own validation function after each epoch or every N steps, and at the run's end.

    The function runs in eval mode without gradients, and the RNG state is restored afterwards. It
    returns a loss, or a dict of metrics, whose names get the prefix `val_`.

    Args:
        function: With `data`, it is called as `function(model, batch)`, and its results are
            averaged with each batch weighted by its samples. Without `data`, it is called once as
            `function(model)`, and may also return the counts `"batches"` and `"samples"`.
        data: The validation batches, such as a `DataLoader`. They are iterated once for each
            validation, so a generator will not do.
        every_steps: Validate every this many steps, instead of after each epoch.

    Example:
        ```python
        def validation(loader):
            return sm.Validation(lambda model, batch: model(**batch).loss, loader, every_steps=500)
        ```
    """

    def __init__(
        self,
        function: Callable[..., Any],
        data: Iterable[Any] | None = None,
        every_steps: int | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"function must be a function that takes the model; got {function!r}")
        if data is not None and (isinstance(data, Iterator) or not isinstance(data, Iterable)):
            raise TypeError(f"data must be a DataLoader or a list of batches; got {data!r}")
        self.function = function
        self.data = data
        self.every_steps = None if every_steps is None else check_count("every_steps", every_steps)
        self._last_step = 0

    def validation_due(self, boundary: Boundary) -> Callable[[], Mapping[str, Any]] | None:
        step = self.run.step
        on_cadence = step % self.every_steps == 0 if self.every_steps else boundary.epoch_ended
        if step == self._last_step or not (on_cadence or boundary.final):
            return None
        self._last_step = step
        return self.evaluate

    def state_dict(self) -> dict[str, Any]:
        return {"last_step": self._last_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_step = state["last_step"]

    def evaluate(self) -> dict[str, Any]:
        """This rank's metrics, during a run."""
        plan = self.run.plan
        modes = [(module, module.training) for module in plan.model.modules()]
        autocast = torch.autocast(plan.device.type, plan.autocast_dtype, bool(plan.autocast_dtype))
        # A schedule-free optimizer keeps other weights for evaluation than for training.
        optimizers: list[Any] = [
            each
            for each in plan.optimizers
            if hasattr(each, "eval") and each.param_groups[0].get("train_mode", True)
        ]
        for part in (plan.model, *optimizers):
            part.eval()
        try:
            with rng_preserved(plan.device), torch.no_grad(), autocast:
                if self.data is None:
                    metrics = _named(self.function(plan.model))
                else:
                    metrics = self._average(self.data)
        finally:
            for module, training in modes:
                module.training = training
            for optimizer in optimizers:
                optimizer.train()
        # The ranks' samples are added up, and tensor-parallel ranks have the same ones.
        if "samples" in metrics and plan.ranks_per_token > 1:
            metrics["samples"] = metrics["samples"] / plan.ranks_per_token
        return metrics

    def _average(self, data: Iterable[Any]) -> dict[str, Any]:
        run = self.run
        sums: dict[str, Any] = {}
        weights: dict[str, Any] = {}
        samples: Any = 0
        are_counted, total = True, length_of(data)
        for batch in data:
            count = run.counting.samples(batch) if run.counting.samples else count_batch(batch)[0]
            batch = tree_map(self._to_device, batch)
            outputs = self.function(run.model, batch)
            run.record_validation_batch(total, batch, outputs)
            metrics = _named(outputs)
            metrics.pop("batches", None)
            if (count := float(metrics.pop("samples", count))) != count:
                are_counted, count = False, _weight_of(batch)
            for name, value in metrics.items():
                exact = value.double() if getattr(value, "is_cuda", False) else float(value)
                sums[name] = sums.get(name, 0.0) + exact * count
                weights[name] = weights.get(name, 0) + count
            samples += count
        means = {name: sums[name] / weights[name] for name in sums}
        if all(run.ranks.gather(are_counted)):
            return means | {"samples": round(samples)}
        return run.ranks.mean_by_name({name: float(means[name]) for name in means}, samples)

    def _to_device(self, leaf: Any) -> Any:
        return leaf.to(self.run.plan.device) if hasattr(leaf, "to") else leaf


def _weight_of(batch: Any) -> int:
    """The most common first dimension, for a batch whose parts do not agree on its samples."""
    leaves = (leaf for part in tree_leaves(batch) for _, leaf in leaves_of(part, None))
    if rows := [len(leaf) for leaf in leaves if hasattr(leaf, "ndim") and len(leaf)]:
        return statistics.mode(rows)
    raise ValueError(
        f"Cannot count the samples in a validation batch of type {type(batch).__name__}. "
        'Return "samples" beside the metrics, or pass Monitor(samples=...).'
    )


def _named(result: Any) -> dict[str, Any]:
    if is_number(result):
        result = {"loss": result}
    if not isinstance(result, Mapping):
        raise TypeError(
            f"The validation function must return a loss or a dict of metrics; got {result!r}"
        )
    return {
        name if re.match(r"e?val[_/]|(batches|samples)$", name) else f"val_{name}": whole(value)
        for name, value in result.items()
        if is_number(value)
    }
