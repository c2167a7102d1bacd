"""The size of every module's activations, weights and gradients, on sampled steps."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from stepmeter.checks import check_count
from stepmeter.engine.callback import Callback
from stepmeter.engine.layer_hooks import named_modules
from stepmeter.engine.run import Run
from stepmeter.records.types import Ending, Step, Update
from stepmeter.store.events import TENSOR_KINDS
from stepmeter.tensors.layer_sampler import LayerSampler, severity
from stepmeter.text import join, number


class TensorStats(Callback):
    """Write an `abs_max` event for step 1 and every `every_steps`, from rank 0.

    Args:
        modules: Patterns such as `"*.mlp"` for the names of the modules. The default is all.
    """

    optional = True
    passive = True

    _sampler: LayerSampler | None = None

    def __init__(self, every_steps: int = 500, modules: str | Sequence[str] = "*") -> None:
        self.every_steps = check_count("every_steps", every_steps)
        patterns = [modules] if isinstance(modules, str) else modules
        if not (
            isinstance(patterns, Sequence)
            and patterns
            and all(isinstance(pattern, str) for pattern in patterns)
        ):
            raise TypeError(f'modules must be patterns of names, such as "*.mlp"; got {modules!r}')
        self.modules = tuple(patterns)

    def on_train_begin(self, run: Run) -> None:
        if run.rank == 0:
            self._sampler = LayerSampler(
                run.plan, _matching(named_modules(run.model), self.modules)
            )

    def on_step_begin(self, run: Run) -> None:
        if self._sampler is not None:
            self._sampler.stop()
            if not run.step or (run.step + 1) % self.every_steps == 0:
                self._sampler.start(run.step + 1)

    def on_before_update(self, update: Update) -> None:
        if self._sampler is not None and self._sampler.step:
            self._sampler.send(update)

    def on_validation_begin(self, run: Run) -> None:
        if self._sampler is not None:
            self._sampler.stop()

    def on_step_end(self, step: Step) -> None:
        if self._sampler is not None and (modules := self._sampler.receive(step.step)):
            self.run.event("abs_max", step=step.step, modules=modules)
            self.run.console.print(_describe(step.step, modules), "verbose")

    def on_train_end(self, ending: Ending) -> None:
        if self._sampler is not None:
            self._sampler.stop()
        self._sampler = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sampler": None}


def _matching(modules: dict[str, nn.Module], patterns: Sequence[str]) -> dict[str, nn.Module]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in modules):
            raise ValueError(f"No module is named like {pattern!r}. Some are {list(modules)[1:9]}.")
    return {
        name: module
        for name, module in modules.items()
        if any(fnmatchcase(name, pattern) for pattern in patterns)
    }


def _describe(step: int, modules: dict[str, dict[str, float]]) -> str:
    fields = [f"step {step} abs-max"]
    for kind in TENSOR_KINDS:
        found = {name: row[f"{kind}_max"] for name, row in modules.items() if f"{kind}_max" in row}
        if found:
            name, largest = max(found.items(), key=lambda item: severity(item[1]))
            fields.append(f"{kind} {number(largest)} in {name or 'the model'}")
    return join(fields)
