"""Measures the activations, weights and gradients of modules during one step."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import OptState

from stepmeter.engine.adapter import Plan
from stepmeter.engine.layer_hooks import LayerHooks, float_tensors, main_output
from stepmeter.records.types import Update
from stepmeter.tensors.transfer import HostTransfer

_BUDGET_BYTES = 64 * 2**20

Label = tuple[str, str, int]
"""A module's name, one of the kinds, and the number of elements measured."""
_Measured = tuple[Label, Tensor, Tensor, Tensor]
"""With two values, the wider of which is its abs-max, and its norm."""


class LayerSampler:
    def __init__(self, plan: Plan, modules: dict[str, nn.Module]) -> None:
        self.step = 0
        """The step being sampled, or 0."""
        self._plan = plan
        self._modules = modules
        self._taps = LayerHooks(modules, self._measure_output)
        self._ferry = HostTransfer(plan.device, _BUDGET_BYTES, self._unload)
        self._measured: list[_Measured] = []
        self._arrived: dict[tuple[str, str], tuple[float, float, int]] = {}

    def start(self, step: int) -> None:
        self._ferry.discard(step)
        self.step = step
        self._measure_all("weight", self._weights())
        self._taps.place()

    def stop(self) -> None:
        if self.step:
            self.step = 0
            self._taps.remove()
            self._measured = []

    def send(self, update: Update) -> None:
        """Send off what was measured so far. The last optimizer's update ends the sample."""
        step, optimizers = self.step, self._plan.optimizers
        try:
            self._taps.check()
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
        self._ferry.receive(step)
        if not self._arrived:
            return {}
        modules: dict[str, dict[str, float]] = {name: {} for name in self._modules}
        for (name, kind), (largest, squares, count) in self._arrived.items():
            figures = modules[name]
            figures[f"{kind}_max"] = _rounded(largest)
            # A mean square does not depend on the batch's size, nor on a pass being recomputed.
            if kind.startswith("activation"):
                figures[f"{kind}_rms"] = _rounded(math.sqrt(squares / count))
            else:
                figures[f"{kind}_norm"] = _rounded(math.sqrt(squares))
        self._arrived = {}
        return {name: figures for name, figures in modules.items() if figures}

    def _weights(self) -> list[tuple[str, nn.Parameter]]:
        """One rank's share of a sharded weight says nothing about the whole."""
        return [
            (name, weight)
            for name, module in ({} if self._plan.sharded else self._modules).items()
            for weight in getattr(module, "_orig_mod", module).parameters(recurse=False)
        ]

    def _measure_output(self, name: str, kwargs: object, output: Any) -> None:
        if (tensor := main_output(output)) is not None:
            self._measure(name, "activation", tensor)
            # A hook on a weight that a module returns as it is would outlive the step.
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(self._taps.guarded, self._measure_grad, name))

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
        figures = [
            figure if figure.device == device else figure.to(device, non_blocking=True)
            for entry in measured
            for figure in entry[1:]
        ]
        tensors = {"figures": torch.stack(figures).view(-1, 3)}
        scaled_kinds = []
        if scaler is not None and scaler.is_enabled():
            # `get_scale()` would wait for the device.
            tensors["scale"] = scaler.scale(torch.ones((), device=device))
            optimizer = getattr(update.optimizer, "optimizer", update.optimizer)
            stage = scaler._per_optimizer_states[id(optimizer)]["stage"]
            scaled_kinds = ["activation_grad", *(["weight_grad"] * (stage is OptState.READY))]
        self._ferry.send(step, ([entry[0] for entry in measured], scaled_kinds), tensors)

    def _unload(
        self, step: int, note: tuple[list[Label], list[str]], tensors: dict[str, Tensor]
    ) -> None:
        labels, scaled_kinds = note
        for (name, kind, count), figures in zip(labels, tensors["figures"].tolist(), strict=True):
            scale = tensors["scale"].item() if kind in scaled_kinds else 1.0
            low, high, norm = (figure / scale for figure in figures)
            earlier, squares, elements = self._arrived.get((name, kind), (0.0, 0.0, 0))
            largest = max(earlier, -low, high, key=severity)
            self._arrived[name, kind] = (largest, squares + norm * norm, elements + count)


def severity(value: float) -> tuple[bool, float]:
    return math.isnan(value), value


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")
