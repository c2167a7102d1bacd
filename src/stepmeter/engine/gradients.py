"""Computes the global gradient norm, for trainers that do not report it."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C._nn import flatten_dense_tensors
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer

_HALF_DTYPES = (torch.float16, torch.bfloat16)
# Below this many tensors on a CPU, reading each norm beats two more torch calls.
_FEW_TENSORS = 16
# Only gradients with up to this many elements are concatenated. For a larger one, the copy takes
# longer than the norm call that it saves.
_LARGEST_JOINED = 1024
# The most gradients to concatenate into one. A longer sum in float32 would lose precision.
_MOST_JOINED = 256


def gradient_norm(optimizer: Optimizer, scaler: Any = None) -> Tensor | float | None:
    """The L2 norm of the optimizer's gradients. Pass `scaler` while they are still scaled."""
    grads = [
        grad
        for group in optimizer.param_groups
        for parameter in group["params"]
        if (grad := parameter.grad) is not None
    ]
    if not grads:
        return None
    try:
        norm = _norm(grads)
    except (NotImplementedError, RuntimeError):
        # Sparse gradients, or gradients of several dtypes, devices or meshes.
        by_mesh: dict[object, list[Tensor]] = {}
        for grad in grads:
            dense = grad.coalesce().values() if grad.is_sparse else grad
            by_mesh.setdefault(getattr(grad, "device_mesh", None), []).append(dense)
        norm = get_total_norm([whole(get_total_norm(each)) for each in by_mesh.values()])
    if scaler is not None and scaler.is_enabled():
        # `get_scale()` would wait for the device.
        norm = norm / scaler._get_scale_async()
    return norm


def norm_of(grads: list[Tensor]) -> Tensor | None:
    """The L2 norm of gradients that no optimizer lists. Their dtypes may differ."""
    dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    if not dense:
        return None
    wide = torch.float64 if any(g.dtype is torch.float64 for g in dense) else torch.float32
    total: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense, 2, wide)))
    return total


def parameters_of(optimizers: Iterable[Optimizer]) -> Iterator[Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return (parameter for group in groups for parameter in group["params"])


def whole(value: Any) -> Any:
    """Gather a DTensor's full value. A sharded norm or loss may hold only this rank's share."""
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def _norm(grads: list[Tensor]) -> Tensor | float:
    first = grads[0]
    wide = torch.float32 if first.dtype in _HALF_DTYPES else None
    if len(grads) >= _FEW_TENSORS and type(first) is Tensor:
        grads = _with_small_ones_joined(grads)
    norms = torch._foreach_norm(grads, 2, wide)
    if type(first) is Tensor and first.is_cpu and len(norms) < _FEW_TENSORS:
        return math.hypot(*map(Tensor.item, norms))
    total: Tensor = whole(torch.linalg.vector_norm(torch.stack(norms)))
    return total


def _with_small_ones_joined(grads: list[Tensor]) -> list[Tensor]:
    """Concatenate the small gradients. That takes a quarter of the time of their separate norms."""
    small: list[Tensor] = []
    others: list[Tensor] = []
    for grad in grads:
        (small if grad.numel() <= _LARGEST_JOINED else others).append(grad)
    if len(small) < _FEW_TENSORS:
        return grads
    starts = range(0, len(small), _MOST_JOINED)
    return [*others, *(_joined(small[start : start + _MOST_JOINED]) for start in starts)]


def _joined(grads: list[Tensor]) -> Tensor:
    """Flatten and concatenate. Most are biases and normalization weights, which are already 1-D."""
    are_flat = set(map(Tensor.dim, grads)) == {1}
    return torch.cat(grads) if are_flat else flatten_dense_tensors(grads)
