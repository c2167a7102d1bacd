"""Tracks a DeepSpeed engine's weight updates, which the trainer's hooks do not see.

DeepSpeed decides by itself when to update, and clips, skips and clears the gradients in that one
call. Every name of DeepSpeed's that stepmeter relies on is in this file.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepmeter.engine.gradients import norm_of
from stepmeter.engine.patches import Patches
from stepmeter.engine.step_sums import Value

# By class, since the subclasses for ZenFlow and SuperOffload update in other ways.
_ZERO_NORM_METHODS = {
    "DeepSpeedZeroOptimizer": "scaled_global_norm",
    "DeepSpeedZeroOptimizer_Stage3": "_get_norm_groups",
}
_WHOLE_OPTIMIZERS = ("BF16_Optimizer", "FP16_Optimizer", "FP16_UnfusedOptimizer")
_GROUP_NORM_METHODS = ("get_grad_norm_direct", "complete_grad_norm_calculation_for_cpu_offload")


class DeepSpeed:
    """What a run needs to know of a DeepSpeed engine."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.shards_weights: bool = engine.zero_optimization_stage() == 3
        self.holds_gradients: bool = engine.optimizer is not engine.basic_optimizer
        """Whether its optimizer updates copies of the weights, from gradients of its own."""
        self.loss_scale = 1.0
        """The loss scale by which DeepSpeed divides the gradients of the latest update."""
        self.may_not_scale_loss = type(engine.optimizer).__name__.startswith("FP16_")
        """Without ZeRO, some releases divide the gradients by a scale that they never applied."""
        self.why_no_norm = _why_no_norm(engine)
        """Set if the gradients cannot be checked before they reach the weights."""
        scaler = getattr(engine.optimizer, "torch_autocast_gradscaler", None)
        self._scaler = scaler or getattr(engine, "torch_autocast_z0_gradscaler", None)

    @property
    def expects_overflows(self) -> bool:
        """Whether non-finite gradients only mean that the loss scale was too high."""
        return bool(self._scaler or self.engine.fp16_enabled()) and self.loss_scale > 1

    @property
    def why_saves_block(self) -> str | None:
        """Why the writes of a checkpoint cannot be taken over by `defer_writes`."""
        engine = self.engine
        if (name := type(engine.checkpoint_engine).__name__) != "TorchCheckpointEngine":
            return f"DeepSpeed's {name} writes them"
        if engine.zero_nvme_offload_optimizer():
            return "DeepSpeed copies the optimizer's NVMe files"
        return "use_node_local_storage is on" if engine.use_node_local_storage() else None

    def defer_writes(
        self, patches: Patches, defer: Callable[[str, Callable[[Any], object]], None]
    ) -> None:
        """In place of writing a file, `defer` is given its path and a function that writes it."""

        def save(original: Callable[..., object], state_dict: Any, path: str) -> None:
            defer(path, partial(original, state_dict))

        patches.wrap(self.engine.checkpoint_engine, "save", save)

    def read_loss_scale(self) -> None:
        if self._scaler is not None:
            self.loss_scale = self._scaler.get_scale()
        else:
            self.loss_scale = float(getattr(self.engine.optimizer, "loss_scale", 1))


class DeepSpeedUpdates:
    """Calls `begin`, `before` with the gradient norm, and `after`, once for each update.

    If `before` calls `optimizer.zero_grad`, the update is left out, as it would be without
    DeepSpeed.
    """

    def __init__(
        self,
        deepspeed: DeepSpeed,
        optimizer: Any,
        patches: Patches,
        begin: Callable[[], None],
        before: Callable[[Value | None], None],
        after: Callable[[], None],
    ) -> None:
        self._deepspeed = deepspeed
        self._begin, self._before, self._after = begin, before, after
        self._optimizer = own = deepspeed.engine.optimizer
        self._is_due = self._is_reporting = False
        self._group_norms: list[Value] = []
        self._skipping = Patches()
        patches.wrap(deepspeed.engine, "_take_model_step", self._update)
        patches.wrap(optimizer, "zero_grad", self._zero_grad)
        norm_method = _ZERO_NORM_METHODS.get(type(own).__name__)
        self._waits_for_zero = norm_method is not None and deepspeed.why_no_norm is None
        if norm_method and self._waits_for_zero:
            # ZeRO computes the norm anyway, so it costs no further pass or collective.
            patches.wrap(own, norm_method, self._zero_norm)
            for name in _GROUP_NORM_METHODS:
                patches.wrap(own, name, self._group_norm)

    def _update(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._begin()
        self._deepspeed.read_loss_scale()
        self._is_due, self._group_norms = True, []
        try:
            if not self._waits_for_zero:
                self._report(None if self._deepspeed.why_no_norm else self._whole_norm())
            original(*args, **kwargs)
            if self._is_due:
                # ZeRO saw an overflow, and left before it computed a norm or moved a weight.
                self._report(math.inf if self._optimizer.overflow else None)
        finally:
            self._is_due = False
            self._skipping.undo()
        self._after()

    def _report(self, scaled_norm: Value | None) -> None:
        self._is_due, self._is_reporting = False, True
        try:
            self._before(None if scaled_norm is None else scaled_norm / self._deepspeed.loss_scale)
        finally:
            self._is_reporting = False

    def _whole_norm(self) -> Value | None:
        """The norm of all gradients. Without ZeRO's partitions, each rank has all of them."""
        if hasattr(self._optimizer, "fp32_groups_gradients_flat"):
            return norm_of(self._optimizer.fp32_groups_gradients_flat)
        weights = self._deepspeed.engine.module.parameters()
        return norm_of([weight.grad for weight in weights if weight.grad is not None])

    def _group_norm(self, original: Callable[..., Value], *args: Any, **kwargs: Any) -> Value:
        norm = original(*args, **kwargs)
        if self._is_due:
            self._group_norms.append(norm)
        return norm

    def _zero_norm(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        if self._is_due:
            norm = torch.linalg.vector_norm(self._stack(found if type(found) is list else [found]))
            # ZeRO gives -1 for a group that is not finite, and some releases then square that.
            is_marked = (self._stack([*self._group_norms, norm]) < 0).any()
            self._report(norm.masked_fill(is_marked, math.inf))
        return found

    def _stack(self, norms: list[Value]) -> Tensor:
        device = self._deepspeed.engine.device
        return torch.stack([torch.as_tensor(n, device=device).double().reshape(()) for n in norms])

    def _zero_grad(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._is_reporting or self._deepspeed.why_no_norm:
            return original(*args, **kwargs)
        own = self._optimizer
        if not self._waits_for_zero and not self._deepspeed.engine.fp16_enabled():
            return self._skipping.set(own, "step", lambda *args, **kwargs: own.zero_grad())
        # DeepSpeed's own step has to run, to clear its buffers and to lower the loss scale.
        for inner in filter(None, (own.optimizer, getattr(own, "backup_optimizer", None))):
            self._skipping.set(inner, "step", lambda *args, **kwargs: None)
        return None


def _why_no_norm(engine: Any) -> str | None:
    optimizer = engine.optimizer
    name = type(optimizer).__name__
    if name in _ZERO_NORM_METHODS:
        if not getattr(optimizer, "compute_grad_norm", True):
            return "compute_grad_norm is off in DeepSpeed's config"
        if all(hasattr(optimizer, m) for m in (_ZERO_NORM_METHODS[name], *_GROUP_NORM_METHODS)):
            return None
    elif name in _WHOLE_OPTIMIZERS or optimizer is engine.basic_optimizer:
        is_split = engine.mp_world_size > 1 or engine.has_moe_layers
        return "DeepSpeed splits the model's layers over ranks without ZeRO" if is_split else None
    return f"stepmeter does not know how DeepSpeed's {name} updates the weights"
