"""This rank's share of a model's weights, reached without collectives, and a digest of them."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stepmeter.checkpoint.device_copy import WIDEST_ROW_BYTES, WORD_BYTES, checksum
from stepmeter.engine.gradients import parameters_of
from stepmeter.engine.plan import Plan

Digest = dict[str, int]


def live_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters and persistent buffers. Unlike `state_dict`, it runs no collective."""
    yield from model.named_parameters(remove_duplicate=False)
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                yield name, buffer


def local_share(tensor: Any) -> Tensor | None:
    """Return this rank's shard as a plain detached tensor on the same memory, or `None`."""
    tensor = getattr(tensor, "ds_tensor", tensor)
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return None
    if tensor.is_meta or tensor.is_quantized or not tensor.numel():
        return None
    share: Tensor = tensor.detach()
    return torch.view_as_real(share) if share.is_complex() else share


def local_weights(plan: Plan) -> dict[str, Tensor]:
    # A sharded module shows whole weights after a forward pass. The optimizer has the shards.
    named = enumerate(parameters_of(plan.optimizers)) if plan.sharded else live_weights(plan.model)
    shares = ((str(name), local_share(tensor)) for name, tensor in named)
    return {name: share for name, share in shares if share is not None}


def trained_names(plan: Plan) -> list[str]:
    """Return the names of the `local_weights` that training can change, so not a frozen base."""
    if plan.sharded:
        return list(local_weights(plan))
    optimized = set(map(id, parameters_of(plan.optimizers)))
    return [
        name
        for name, tensor in live_weights(plan.model)
        if local_share(tensor) is not None
        if tensor.requires_grad or id(tensor) in optimized or _is_statistic(tensor)
    ]


def digest(weights: Mapping[str, Tensor]) -> Digest:
    """A checksum of each tensor's bits, which is the same on every device."""
    return {name: _checksum(tensor) for name, tensor in weights.items()}


def first_difference(saved: Mapping[str, Any], loaded: Mapping[str, Any]) -> str | None:
    """The name of a tensor in `saved` that `loaded` lacks, or has with other values."""
    for name, tensor in saved.items():
        if (theirs := local_share(tensor)) is None:
            continue
        if name not in loaded:
            return name
        ours = local_share(loaded[name])
        if ours is not None and not torch.equal(ours, theirs.to(ours.device, ours.dtype)):
            return name
    return None


def _checksum(tensor: Tensor) -> int:
    """Checksum a tensor on its device. Only the sums and the leftover bytes go to the host."""
    content = tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    end = len(content) - len(content) % WIDEST_ROW_BYTES
    if end and content.storage_offset() % WORD_BYTES:
        content = content.clone()
    sums = [each.view(torch.uint8) for each in checksum(content[:end])] if end else []
    return zlib.crc32(torch.cat([*sums, content[end:]]).cpu().numpy().data)


def _is_statistic(tensor: Tensor) -> bool:
    """Whether it is a float or scalar buffer. Integer buffers can hold a whole quantized model."""
    return not isinstance(tensor, nn.Parameter) and (tensor.is_floating_point() or not tensor.ndim)
