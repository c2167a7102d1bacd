"""Counts the matmul FLOPs of a real forward and backward pass, without changing its results.

Torch's `FlopCounterMode` will not do: it decomposes operators, which changes their rounding, and it
leaves a compiled model eager forever. A pass on meta tensors would run the user's step twice.
"""

import sys
import threading
import traceback
from collections import Counter, defaultdict
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode

from stepmeter.mfu.description import TOLERANCE
from stepmeter.mfu.dispatch_mode import HarmlessDispatchMode
from stepmeter.mfu.operators import Matmul, UnknownFlops, as_matmul

# Under any dispatch mode, autograd differentiates these in another way.
_MODE_SENSITIVE = {
    getattr(torch.ops.aten, name)
    for name in (
        *("prod", "cumprod", "_linalg_det"),  # with other rounding
        *("gather", "index", "index_select", "masked_select"),  # with a second copy of the input
        "embedding",  # with a second copy of a tied table
    )
}


class OperatorObserver(HarmlessDispatchMode):
    """A dispatch mode that adds up matmul FLOPs, less those that checkpointing recomputes.

    `ignores_cpu` leaves out what a loader does on the host beside a model on a device.
    """

    def __init__(self, ignores_cpu: bool = False) -> None:
        super().__init__()
        self.updating = False
        """While an optimizer steps, only the passes of its closure count."""
        self.embedded_positions: Counter[int] = Counter()
        """The positions that went through embedding tables, by a table's number of entries."""
        self.flops_by_dtype: dict[torch.dtype, float] = defaultdict(float)
        self.forward: Counter[Matmul] = Counter()
        self._backward: Counter[Matmul] = Counter()
        self._custom_backward: Counter[Matmul] = Counter()  # compiled, or an `autograd.Function`
        self._ignores_cpu = ignores_cpu
        self._unknown: str | None = None
        # Several GPUs have a thread each, in a backward pass and in `nn.DataParallel`.
        self._sensitive_results: dict[int, torch.Tensor] = {}
        self._counting = threading.RLock()

    @property
    def incomplete_reason(self) -> str | None:
        """Why some matmuls may be missing from the count."""
        if self.missed_compiled_code:
            return "this version of torch cannot count the operators of compiled code"
        if self._unknown is None and (hidden := _hidden_kernels()):
            return f"there is no FLOP formula for {hidden}"
        return self._unknown

    def flops_by_part(self) -> dict[str, float]:
        """The total so far. Raises `UnknownFlops` rather than give a wrong one."""
        if reason := self.incomplete_reason:
            raise UnknownFlops(reason)
        if not self.forward and (self._backward or self._custom_backward):
            raise UnknownFlops("the forward pass ran in another thread")
        gradients = self._custom_gradients()
        parts: dict[str, float] = defaultdict(float)
        for matmul, times in (self.forward + self._backward + gradients).items():
            parts[matmul.part] += matmul.flops * times
        # A bmm looks the same in both passes. It has two gradients, and one recomputation at most.
        bmm = sum_flops(gradients, "bmm")
        most = min(bmm, 2 * sum_flops(self.forward, "bmm"))
        if most < bmm:
            parts["matmul"] -= bmm - most
        ambiguous = most - bmm * 2 / 3 + sum_flops(gradients & self.forward, "mm")
        if gradients != self._custom_backward and ambiguous > TOLERANCE * sum(parts.values()):
            raise UnknownFlops("the backward pass does not show how much of it is recomputation")
        return dict(parts)

    def linear_flops(self) -> float:
        """The forward and backward FLOPs of the matmuls with weight matrices."""
        return sum_flops(self.forward + self._backward + self._custom_gradients(), "mm")

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # A result gets its `grad_fn` only after its operator returns, so it is hooked one call
        # later.
        previous = self._sensitive_results.pop(thread := threading.get_ident(), None)
        if previous is not None and previous.grad_fn is not None:
            previous.grad_fn.register_prehook(self._exit_for_this_node)
        del previous  # It must not hold memory while the next operator runs.
        result = func(*args, **kwargs)
        # A backward pass is compiled when first needed. Operators that the compiler traces do not
        # count.
        if torch._guards.TracingContext.try_get() is not None:
            return result
        # Without grad mode, the result may get the node of a whole custom function.
        if getattr(func, "overloadpacket", None) in _MODE_SENSITIVE and torch.is_grad_enabled():
            self._sensitive_results[thread] = result[0] if isinstance(result, tuple) else result
        try:
            with self._counting:
                self._count(func, args, kwargs, result)
        except Exception as error:  # A formula that fails must not fail the user's step.
            if self._pass_of(args) is not None:
                known = isinstance(error, UnknownFlops)
                self._unknown = str(error) if known else f"the FLOP formula for {func} failed"
        return result

    def _count(self, func: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        if func is torch.ops.aten.embedding.default and self._pass_of(args) is self.forward:
            self.embedded_positions[len(args[0])] += args[1].numel()
        elif (matmul := as_matmul(func, args, kwargs, result)) and (
            (calls := self._pass_of(args)) is not None
        ):
            calls[matmul] += 1
            self.flops_by_dtype[args[0].dtype] += matmul.flops

    def _pass_of(self, args: tuple[Any, ...]) -> Counter[Matmul] | None:
        """Where the current call is counted; None if it is no part of the model's work."""
        if self._ignores_cpu and _is_on_cpu(args):
            return None
        node = torch._C._current_autograd_node()
        if node is None:
            return None if self.updating and not torch.is_grad_enabled() else self.forward
        if _is_recomputing():
            return None
        return self._custom_backward if isinstance(node, BackwardCFunction) else self._backward

    def _custom_gradients(self) -> Counter[Matmul]:
        """The calls of custom backward functions, minus those that are surely recomputation.

        Such functions do not mark what they recompute, but the shapes show it: a gradient
        multiplies by the transposed weight, and a recomputation by the weight as it was.
        """
        transposed = {each.shape.transposed() for each in self.forward if each.shape}
        recomputed = {
            each: times
            for each, times in self.forward.items()
            if each.kind != "bmm" and each.shape not in transposed
        }
        return self._custom_backward - Counter(recomputed)

    def _exit_for_this_node(self, gradients: object) -> None:
        # Autograd restores the mode stack after each node.
        if _get_current_dispatch_mode() is self:
            _pop_mode()


def sum_flops(calls: Counter[Matmul], kind: str | None = None) -> float:
    """The FLOPs of all calls, or of those of one `kind`."""
    return sum(each.flops * times for each, times in calls.items() if kind in (None, each.kind))


def _is_on_cpu(args: tuple[Any, ...]) -> bool:
    return {each.is_cpu for each in args if isinstance(each, torch.Tensor)} == {True}


def _is_recomputing() -> bool:
    """Whether activation checkpointing is recomputing, and not running a nested backward pass."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module in ("torch.utils.checkpoint", "torch.autograd.graph"):
            return bool(module == "torch.utils.checkpoint")
    return False


def _hidden_kernels() -> str | None:
    """Describe any compiled code in this process whose matmuls call no operator, or give None."""
    if code_cache := sys.modules.get("torch._inductor.codecache"):
        names = (name for module in code_cache.PyCodeCache.modules for name in vars(module))
        if any(name.startswith("triton_tem_") for name in names):
            return "a compiled Triton matrix kernel"
    return "a CUDA graph" if uses_cuda_graphs() else None


def uses_cuda_graphs() -> bool:
    """Whether `torch.compile` uses CUDA graphs. True from the first such function's warm-up run."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not torch.cuda.is_initialized():
        return False
    return trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False) is not None
