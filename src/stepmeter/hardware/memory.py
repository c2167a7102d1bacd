"""Where a training process's memory is."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import psutil
import torch


class MemoryBreakdown(msgspec.Struct, frozen=True):
    """Bytes on one device, then on the host. What only CUDA reports is None elsewhere.

    The first three fields are held now. The next four split the rest of the device as it was at the
    allocator's peak, so that the seven add up to `total_bytes`.
    """

    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int | None = None
    reserve_bytes: int | None = None
    free_bytes: int | None = None
    other_bytes: int | None = None
    total_bytes: int | None = None
    peak_bytes: int | None = None
    pinned_bytes: int | None = None
    host_bytes: int | None = None


def memory_breakdown(
    model: torch.nn.Module,
    optimizers: Iterable[torch.optim.Optimizer],
    device: torch.device,
    least_gradients_bytes: int = 0,
) -> MemoryBreakdown:
    """Break down the memory of `device`. Once the gradients are cleared, pass their bytes.

    Allocates nothing on the device, does not wait for it and resets no statistic, so it is also
    safe after an out-of-memory error. Buffers count as weights, and shared storage counts once.
    """
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    seen_addresses: set[int] = set()

    def unseen_bytes(holder: object) -> int:
        total = 0
        for tensor in _plain_tensors(holder):
            storage = tensor.untyped_storage()
            here = tensor.device.type == device.type and tensor.device.index in (None, device.index)
            if here and storage.data_ptr() not in seen_addresses:
                seen_addresses.add(storage.data_ptr())
                total += storage.nbytes()
        return total

    parameters = list(model.parameters())
    held = MemoryBreakdown(
        weights_bytes=unseen_bytes([parameters, list(model.buffers())]),
        gradients_bytes=max(unseen_bytes([p.grad for p in parameters]), least_gradients_bytes),
        # The groups hold the master copies of mixed-precision optimizers.
        optimizer_bytes=unseen_bytes([(each.state, each.param_groups) for each in optimizers]),
        host_bytes=psutil.Process().memory_info().rss,
    )
    return _with_cuda_stats(held, device) if device.type == "cuda" else held


def over_devices(breakdowns: Sequence[MemoryBreakdown]) -> MemoryBreakdown:
    """The sums over one process's devices. A value that any of them lacks is None."""
    columns = zip(*map(msgspec.structs.astuple, breakdowns), strict=True)
    sums: list[Any] = [None if None in column else sum(column) for column in columns]
    host = breakdowns[0]
    return msgspec.structs.replace(
        MemoryBreakdown(*sums), pinned_bytes=host.pinned_bytes, host_bytes=host.host_bytes
    )


def _with_cuda_stats(held: MemoryBreakdown, device: torch.device) -> MemoryBreakdown:
    stats = torch.cuda.memory_stats(device)
    held_bytes = held.weights_bytes + held.gradients_bytes + held.optimizer_bytes
    peak_bytes = stats["allocated_bytes.all.peak"]
    peak_reserved_bytes = stats["reserved_bytes.all.peak"]
    free_bytes = other_bytes = total_bytes = None
    # The only call to the driver, which may refuse all calls after a failure.
    with contextlib.suppress(RuntimeError):
        free_now_bytes, total_bytes = torch.cuda.mem_get_info(device)
        beyond_allocator_bytes = total_bytes - peak_reserved_bytes
        other_now_bytes = total_bytes - free_now_bytes - stats["reserved_bytes.all.current"]
        other_bytes = min(other_now_bytes, beyond_allocator_bytes)
        free_bytes = beyond_allocator_bytes - other_bytes
    return msgspec.structs.replace(
        held,
        activations_bytes=max(0, peak_bytes - held_bytes),
        reserve_bytes=peak_reserved_bytes - peak_bytes,
        free_bytes=free_bytes,
        other_bytes=other_bytes,
        total_bytes=total_bytes,
        peak_bytes=peak_bytes,
        pinned_bytes=_pinned_bytes(),
    )


def _pinned_bytes() -> int | None:
    """None where torch keeps no statistics of pinned memory."""
    stats = torch.cuda.host_memory_stats() if hasattr(torch.cuda, "host_memory_stats") else {}
    return stats.get("allocated_bytes.current")


def _plain_tensors(holder: object) -> Iterator[torch.Tensor]:
    """The tensors with storage inside containers, DTensors, quantised and sparse tensors."""
    if isinstance(holder, Mapping):
        holder = list(holder.values())
    elif isinstance(holder, torch.Tensor):
        if hasattr(holder, "__tensor_flatten__"):
            holder = [getattr(holder, name) for name in holder.__tensor_flatten__()[0]]
        elif holder.is_sparse:
            holder = [holder._indices(), holder._values()]
        elif holder.layout == torch.strided and not torch.nn.parameter.is_lazy(holder):
            yield holder
    if isinstance(holder, list | tuple):
        for item in holder:
            yield from _plain_tensors(item)
