"""Watches the operators of a real forward and backward pass, and changes none of them.

Torch's `FlopCounterMode` will not do: it decomposes operators, which changes their rounding, and it
leaves a compiled model eager for good. A pass on meta tensors would run the user's step twice.
"""

import sys
import traceback
from collections import defaultdict
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode

from stepmeter.mfu.operators import UnknownFlops, product_of
from stepmeter.mfu.products import Products, Stage

# Under any dispatch mode, autograd differentiates these in another way.
_SHY_OPERATORS = {
    getattr(torch.ops.aten, name)
    for name in (
        *("prod", "cumprod", "_linalg_det"),  # with other rounding
        *("gather", "index", "index_select", "masked_select"),  # with a second copy of the input
        "embedding",  # with a second copy of a tied table
    )
}


class OperatorObserver(TorchDispatchMode):
    """A context in which matrix FLOPs are added up, without those recomputed by checkpointing."""

    supports_higher_order_operators = True

    def __init__(self, ignores_cpu: bool = False) -> None:
        """`ignores_cpu` leaves out what a loader does on the host beside a model on a device."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._ignores_cpu = ignores_cpu
        self.updating = False
        """While an optimizer steps, only the passes of its closure count."""
        self.products = Products()
        self.looked_up: dict[int, int] = defaultdict(int)
        """The positions that went through embedding tables, by a table's number of entries."""
        self.flops_by_dtype: dict[torch.dtype, float] = defaultdict(float)
        self._unknown: str | None = None
        self._shy_result: torch.Tensor | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code stays compiled; the library kernels that it calls are still seen."""
        return True

    @property
    def blind_spot(self) -> str | None:
        """Why some products may be missing."""
        if self._unknown is None and (hidden := _hidden_kernels()):
            return f"there is no FLOP formula for {hidden}"
        return self._unknown

    def flops_by_part(self) -> dict[str, float]:
        """The total so far. Raises `UnknownFlops` rather than give a part of it."""
        if reason := self.blind_spot:
            raise UnknownFlops(reason)
        return self.products.by_part()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self._step_aside_for_shy_gradient()
        result = func(*args, **kwargs)
        # A backward pass is compiled when first needed; what the compiler tries is not training.
        if torch._guards.TracingContext.try_get() is not None:
            return result
        # Without grad mode, the result may get the node of a whole custom function.
        if getattr(func, "overloadpacket", None) in _SHY_OPERATORS and torch.is_grad_enabled():
            self._shy_result = result[0] if isinstance(result, tuple) else result
        try:
            if func is torch.ops.aten.embedding.default and self._stage(args) == "forward":
                self.looked_up[len(args[0])] += args[1].numel()
            elif (product := product_of(func, args, kwargs, result)) and (
                stage := self._stage(args)
            ):
                self.products.add(stage, product)
                self.flops_by_dtype[args[0].dtype] += product.flops
        except Exception as error:  # A formula that fails must not fail the user's step.
            if self._stage(args):
                known = isinstance(error, UnknownFlops)
                self._unknown = str(error) if known else f"the FLOP formula for {func} failed"
        return result

    def _stage(self, args: tuple[Any, ...]) -> Stage | None:
        """None for a call that is no part of the model's work."""
        if self._ignores_cpu and _is_on_cpu(args):
            return None
        node = torch._C._current_autograd_node()
        if node is None:
            return None if self.updating and not torch.is_grad_enabled() else "forward"
        if _is_recomputing():
            return None
        return "opaque backward" if isinstance(node, BackwardCFunction) else "backward"

    def _step_aside_for_shy_gradient(self) -> None:
        # A result has its node only once its operator has returned, so this runs one call later.
        result, self._shy_result = self._shy_result, None
        if result is not None and result.grad_fn is not None:
            result.grad_fn.register_prehook(self._leave_for_this_node)

    def _leave_for_this_node(self, gradients: object) -> None:
        # Autograd restores the mode stack after each node.
        if _get_current_dispatch_mode() is self:
            _pop_mode()


def _is_on_cpu(args: tuple[Any, ...]) -> bool:
    return {each.is_cpu for each in args if isinstance(each, torch.Tensor)} == {True}


def _is_recomputing() -> bool:
    """Whether activation checkpointing, rather than a backward pass that it began, called here."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module in ("torch.utils.checkpoint", "torch.autograd.graph"):
            return bool(module == "torch.utils.checkpoint")
    return False


def _hidden_kernels() -> str | None:
    """What the compiler has made in this process that multiplies without calling an operator."""
    if code_cache := sys.modules.get("torch._inductor.codecache"):
        names = (name for module in code_cache.PyCodeCache.modules for name in vars(module))
        if any(name.startswith("triton_tem_") for name in names):
            return "a compiled Triton matrix kernel"
    return "a CUDA graph" if uses_cuda_graphs() else None


def uses_cuda_graphs() -> bool:
    """True from the warm-up run of the first compiled function that is to become one."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not torch.cuda.is_initialized():
        return False
    return trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False) is not None
