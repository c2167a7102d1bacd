"""Temporary forward hooks that sample the layers' outputs, hidden from `torch.compile`.

Compiled code does not check whether a module has gained its first hook, so it runs on without
calling the hook. The hooks are removed during compilation, so they are never traced either.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.callback import callback_handler
from torch.utils._pytree import tree_leaves

from stepmeter.engine.model_hooks import HiddenHook

Listener = Callable[[str, dict[str, Any], Any], None]
"""Takes a module's name, its keyword arguments and its output."""

_WRAPPER_PARTS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


class LayerHooks:
    """Passes the modules' outputs to a listener.

    A listener's error must not break the forward pass, so `check` raises it afterwards.
    """

    def __init__(self, modules: Mapping[str, nn.Module], listener: Listener) -> None:
        self._modules = modules
        self._listener = listener
        self._placed = False
        self._handles: list[HiddenHook] = []
        self._error: Exception | None = None

    def place(self) -> None:
        if self._modules and not self._placed:
            self._placed = True
            callback_handler.register_start_callback(self._unhook)
            callback_handler.register_end_callback(self._hook)
            self._hook()

    def remove(self) -> None:
        if self._placed:
            self._placed = False
            self._unhook()
            # `torch.compiler.reset()` may have dropped them already.
            with contextlib.suppress(ValueError):
                callback_handler.remove_start_callback(self._unhook)
                callback_handler.remove_end_callback(self._hook)

    def check(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            self.remove()
            raise error

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def guarded(self, action: Callable[..., None], *args: Any) -> None:
        """Run `action` without gradients, and keep its error for `check`."""
        try:
            with torch.no_grad():
                action(*args)
        except Exception as error:
            self._error = self._error or error

    def _hook(self, *_: object) -> None:
        # These hooks go first, ahead of the one through which an adapter reports the batch's end.
        for name, module in self._modules.items():
            if _can_take_hook(module):
                self._handles.append(HiddenHook(module, partial(_hear, self, name), first=True))
                self._handles[-1].place()

    def _unhook(self, *_: object) -> None:
        while self._handles:
            self._handles.pop().remove()


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules by the names that they had before wrapping. A wrapper takes its module's name."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    modules: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        modules.setdefault(plain_name(name), module)
    return modules


def named_weights(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for name, parameter in named_modules(model)[""].named_parameters():
        yield plain_name(name), parameter


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


def float_tensors(value: Any) -> list[Tensor]:
    """The ordinary floating-point tensors in a module's output: not sharded, sparse or nested."""
    leaves = [value] if isinstance(value, Tensor) else tree_leaves(value)
    return [
        leaf
        for leaf in leaves
        if type(leaf) in (Tensor, nn.Parameter)
        and leaf.is_floating_point()
        and leaf.element_size() > 1
        and leaf.layout is torch.strided
        and not (leaf.is_nested or leaf.is_meta)
        and leaf.numel()
    ]


def main_output(output: Any) -> Tensor | None:
    """The first float tensor in `output` that is not a scalar such as a loss, or else the first."""
    return min(float_tensors(output), key=lambda tensor: tensor.ndim == 0, default=None)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _hear(
    hooks: LayerHooks, name: str, module: nn.Module, args: Any, *kwargs_and_output: Any
) -> None:
    # A hook that an earlier one has just removed is still called, without the keyword arguments.
    if len(kwargs_and_output) == 2:
        hooks.guarded(hooks._listener, name, *kwargs_and_output)


def _can_take_hook(module: nn.Module) -> bool:
    """Whether a hook can be added. Compiled code recompiles if a module's existing hooks change."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
        return True
    return torch._dynamo.config.skip_nnmodule_hook_guards and all(
        getattr(hook, "func", None) is _hear for hook in module._forward_hooks.values()
    )
