"""Runs a batch again under hooks, to find the first module that goes non-finite."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from stepmeter.engine.run import Replay
from stepmeter.store.secrets import describe_error


class Finding(NamedTuple):
    recurred: bool
    text: str


def find_culprit(model: nn.Module, replay: Replay, backward: bool | None = None) -> Finding:
    """Replay a batch, and describe where the first non-finite value appears.

    By default the backward pass runs only if the forward pass is finite. A sharded model's backward
    pass contains collectives, so all of its ranks must pass the same `backward`.
    """
    tracer = _Tracer()
    try:
        with torch.compiler.set_stance("force_eager"), torch.enable_grad(), tracer.watch(model):
            loss = replay()
            if loss is not None:
                if not loss.isfinite().all():
                    tracer.note(tracer.first_infinite or "the loss, computed outside any module,")
                if loss.requires_grad and (tracer.first is None if backward is None else backward):
                    tracer.differentiate(model, loss)
    except Exception as error:
        if tracer.first is None:
            return Finding(False, f"running the batch again failed with {describe_error(error)}")
    if tracer.first is None:
        what = "the batch's forward pass" if backward is False else "the batch"
        return Finding(False, f"it did not recur when {what} was run again")
    return Finding(True, f"{tracer.first} was the first to go non-finite")


class _Tracer:
    def __init__(self) -> None:
        self.first: str | None = None
        self.first_infinite: str | None = None
        self._running: list[str] = []
        self._owned: set[Any] = set()
        self._poisoned_inputs: list[bool] = []

    def note(self, place: str) -> None:
        self.first = self.first or place

    @contextlib.contextmanager
    def watch(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, module in model.named_modules():
                label = f"{name.replace('_orig_mod.', '') or 'the model'} ({type(module).__name__})"
                before, after = partial(self._before, label), partial(self._after, label)
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(after))
            yield

    def differentiate(self, model: nn.Module, loss: Tensor) -> None:
        self._claim(loss, "the loss")
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # Unlike `backward`, this leaves `.grad` alone and does not average over the ranks.
        grads = torch.autograd.grad(loss, trained, allow_unused=True)
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        for parameter, grad in zip(trained, grads, strict=True):
            if _holds_non_finite(grad):
                self.note(f"the gradient of {names[id(parameter)]}")

    def _before(self, label: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._claim((args, kwargs), self._running[-1] if self._running else "the step")
        self._running.append(label)
        self._poisoned_inputs.append(_is_poisoned((args, kwargs)))

    def _after(self, label: str, module: nn.Module, args: Any, output: Any) -> None:
        self._claim(output, label)
        self._running.pop()
        came_poisoned = self._poisoned_inputs.pop()
        if _is_poisoned(output):
            source = f"in {self._running[-1]}" if self._running else "from the batch"
            self.note(
                f"the input of {label}, {source}," if came_poisoned else f"the output of {label}"
            )
        elif _holds_non_finite(output):
            self.first_infinite = self.first_infinite or f"the output of {label}"

    def _claim(self, value: Any, label: str) -> None:
        """Give `label` the backward operations behind `value` that no module has claimed."""
        nodes = [tensor.grad_fn for tensor in _floats(value)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._owned:
                self._owned.add(node)
                # A parameter's accumulator outlives this graph, and would keep the hook.
                if node.next_functions:
                    node.register_hook(partial(self._check_gradient, label))
                nodes += [following for following, _ in node.next_functions]

    def _check_gradient(self, label: str, produced: Any, received: Any) -> None:
        if _holds_non_finite(produced):
            self.note(f"the gradient in {label}")


def _floats(value: Any) -> list[Tensor]:
    leaves = tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _holds_non_finite(value: Any) -> bool:
    dense = (t.coalesce().values() if t.is_sparse else t for t in _floats(value))
    return any(not tensor.isfinite().all() for tensor in dense)


def _is_poisoned(value: Any) -> bool:
    """Whether `value` holds a NaN or +inf. Masks and log-probabilities use -inf on purpose."""
    return any(not (tensor < math.inf).all() for tensor in _floats(value))
