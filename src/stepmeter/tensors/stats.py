"""The size of every module's activations, weights and gradients, on sampled steps."""

import math
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import OptState

from stepmeter.checks import check_count
from stepmeter.engine.callback import Callback
from stepmeter.engine.layer_hooks import LayerHooks, float_tensors, main_output, named_modules
from stepmeter.engine.plan import Plan
from stepmeter.engine.run import Run
from stepmeter.records.types import Ending, Step, Update
from stepmeter.store.events import TENSOR_KINDS
from stepmeter.tensors.transfer import HostTransfer
from stepmeter.text import join, number

_BUDGET_BYTES = 64 * 2**20

_Label = tuple[str, str, int]
"""A module's name, one of the kinds, and the number of elements measured."""
_Measured = tuple[_Label, Tensor, Tensor, Tensor]
"""A label, two values of which the larger in magnitude is the abs-max, and the norm."""


class TensorStats(Callback):
    """Record the magnitude of each module's activations, weights and gradients every N steps.

    Use it to find the layer where values explode or vanish. Rank 0 writes the results as an
    `abs_max` event.

    Args:
        every_steps: Measure every this many steps, and also at step 1.
        modules: Patterns for the names of the modules to measure, such as `"*.mlp"`. The default is
            all modules.

    Example:
        ```python
        from stepmeter.lightning import Monitor

        monitor = Monitor(sm.TensorStats(every_steps=200, modules=["*.attn", "*.mlp"]))
        ```
    """

    optional = True
    passive = True

    run_attributes = ("_sampler",)
    _sampler: "_LayerSampler | None" = None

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
            self._sampler = _LayerSampler(
                run.plan, _matching(named_modules(run.model), self.modules)
            )
            if left_out := _left_out(run.plan):
                run.warn(f"TensorStats leaves out {left_out}")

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


class _LayerSampler:
    """Measures the activations, weights and gradients of modules during one step."""

    def __init__(self, plan: Plan, modules: dict[str, nn.Module]) -> None:
        self.step = 0
        """The step being sampled, or 0."""
        self._plan = plan
        self._modules = modules
        self._knows_scale = not (plan.deepspeed and plan.deepspeed.may_not_scale_loss)
        self._hooks = LayerHooks(modules, self._measure_output)
        self._transfer = HostTransfer(plan.device, _BUDGET_BYTES, self._on_arrival)
        self._measured: list[_Measured] = []
        self._arrived: dict[tuple[str, str], tuple[float, float, int]] = {}

    def start(self, step: int) -> None:
        self._transfer.discard(step)
        self.step = step
        self._measure_all("weight", self._weights())
        self._hooks.place()

    def stop(self) -> None:
        if self.step:
            self.step = 0
            self._hooks.remove()
            self._measured = []

    def send(self, update: Update) -> None:
        """Start copying the measurements to the host.

        The last optimizer's update ends the sample.
        """
        step, optimizers = self.step, self._plan.optimizers
        try:
            self._hooks.check()
            updated = {id(p) for group in update.optimizer.param_groups for p in group["params"]}
            grads = [(name, p.grad) for name, p in self._weights() if id(p) in updated]
            self._measure_all("weight_grad", grads)
            if measured := self._measured:
                self._measured = []
                self._send(step, measured, update)
        except BaseException:
            self.stop()
            raise
        if len(optimizers) == 1 or update.optimizer is optimizers[-1]:
            self.stop()

    def receive(self, step: int) -> dict[str, dict[str, float]]:
        self._transfer.receive(step)
        if not self._arrived:
            return {}
        modules: dict[str, dict[str, float]] = {name: {} for name in self._modules}
        for (name, kind), (largest, squares, count) in self._arrived.items():
            values = modules[name]
            values[f"{kind}_max"] = _rounded(largest)
            # A mean square does not depend on the batch's size, nor on a pass being recomputed.
            if kind.startswith("activation"):
                values[f"{kind}_rms"] = _rounded(math.sqrt(squares / count))
            else:
                values[f"{kind}_norm"] = _rounded(math.sqrt(squares))
        self._arrived = {}
        return {name: values for name, values in modules.items() if values}

    def _weights(self) -> list[tuple[str, nn.Parameter]]:
        """The weights to measure.

        Sharded weights are left out, since one rank's shard says nothing about the whole.
        """
        return [
            (name, weight)
            for name, module in ({} if self._plan.shards_weights else self._modules).items()
            for weight in getattr(module, "_orig_mod", module).parameters(recurse=False)
        ]

    def _measure_output(self, name: str, kwargs: object, output: Any) -> None:
        if (tensor := main_output(output)) is not None:
            self._measure(name, "activation", tensor)
            # If a module returns a weight itself, a hook on that tensor would outlive the step.
            if tensor.grad_fn is not None and self._knows_scale:
                tensor.register_hook(partial(self._hooks.guarded, self._measure_grad, name))

    def _measure_grad(self, name: str, grad: Tensor | None) -> None:
        for tensor in float_tensors(grad) if self.step else ():
            self._measure(name, "activation_grad", tensor)

    def _measure(self, name: str, kind: str, tensor: Tensor) -> None:
        wide = torch.promote_types(tensor.dtype, torch.float32)
        if tensor.is_cpu:
            # On a CPU the infinity norm is several times slower than this.
            low, high = torch.aminmax(tensor)
        else:
            low = high = torch.linalg.vector_norm(tensor, math.inf, dtype=wide)
        norm = torch.linalg.vector_norm(tensor, dtype=wide)
        self._measured.append(((name, kind, tensor.numel()), low, high, norm))

    @torch.no_grad()
    def _measure_all(self, kind: str, tensors: Iterable[tuple[str, Tensor | None]]) -> None:
        for name, tensor in tensors:
            if tensor is not None and tensor.is_sparse:
                tensor = tensor.coalesce().values()
            for found in float_tensors(tensor):
                self._measure(name, kind, found)

    def _send(self, step: int, measured: list[_Measured], update: Update) -> None:
        device, scaler = self._plan.device, self._plan.scaler
        values = [
            value if value.device == device else value.to(device, non_blocking=True)
            for entry in measured
            for value in entry[1:]
        ]
        tensors = {"values": torch.stack(values).view(-1, 3)}
        scaled_kinds = []
        if scaler is not None and scaler.is_enabled():
            # `get_scale()` would wait for the device.
            tensors["scale"] = scaler.scale(torch.ones((), device=device))
            optimizer = getattr(update.optimizer, "optimizer", update.optimizer)
            stage = scaler._per_optimizer_states[id(optimizer)]["stage"]
            scaled_kinds = ["activation_grad", *(["weight_grad"] * (stage is OptState.READY))]
        elif (deepspeed := self._plan.deepspeed) and deepspeed.loss_scale != 1:
            tensors["scale"] = torch.full((), deepspeed.loss_scale, device=device)
            scaled_kinds = ["activation_grad", "weight_grad"]
        self._transfer.send(step, ([entry[0] for entry in measured], scaled_kinds), tensors)

    def _on_arrival(
        self, step: int, metadata: tuple[list[_Label], list[str]], tensors: dict[str, Tensor]
    ) -> None:
        labels, scaled_kinds = metadata
        for (name, kind, count), values in zip(labels, tensors["values"].tolist(), strict=True):
            scale = tensors["scale"].item() if kind in scaled_kinds else 1.0
            low, high, norm = (value / scale for value in values)
            earlier, squares, elements = self._arrived.get((name, kind), (0.0, 0.0, 0))
            largest = max(earlier, -low, high, key=_nan_as_largest)
            self._arrived[name, kind] = (largest, squares + norm * norm, elements + count)


def _left_out(plan: Plan) -> str | None:
    if plan.shards_weights:
        return "the weights and their gradients, which are sharded over the ranks"
    if plan.deepspeed and plan.deepspeed.may_not_scale_loss:
        return "the gradients, whose loss scale DeepSpeed does not show without ZeRO"
    if plan.deepspeed and plan.deepspeed.holds_gradients:
        return "the weights' gradients, which DeepSpeed keeps in its optimizer"
    return None


def _matching(modules: dict[str, nn.Module], patterns: Sequence[str]) -> dict[str, nn.Module]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in modules):
            raise ValueError(
                f"No module matches {pattern!r}. The model's modules include {list(modules)[1:9]}."
            )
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
            name, largest = max(found.items(), key=lambda item: _nan_as_largest(item[1]))
            fields.append(f"{kind} {number(largest)} in {name or 'the model'}")
    return join(fields)


def _nan_as_largest(value: float) -> tuple[bool, float]:
    return math.isnan(value), value


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")
