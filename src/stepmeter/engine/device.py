"""The engine's only use of CUDA streams and events. Tests pass a simulated `Queue` instead."""

from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def elapsed_time(self, end: Any, /) -> float: ...


class Queue(Protocol):
    """A device that runs asynchronously to the host. No method here waits for the device."""

    def new_event(self) -> Event: ...
    def record(self, event: Any) -> None: ...
    def new_slot(self, size: int, dtype: torch.dtype = torch.float64) -> Tensor: ...
    def own(self, value: Tensor) -> Tensor | None: ...
    def upload(self, values: list[float]) -> Tensor: ...
    def download(self, values: Tensor, slot: Tensor) -> None: ...


class CudaQueue:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self._device = self._stream.device

    def new_event(self) -> Event:
        return torch.cuda.Event(enable_timing=True)

    def record(self, event: torch.cuda.Event) -> None:
        event.record(self._stream)

    def new_slot(self, size: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=True)

    def own(self, value: Tensor) -> Tensor | None:
        """`value` on this queue's device and outside autograd, or `None` if the host has it."""
        if not value.is_cuda:
            return None
        if value.requires_grad:
            value = value.detach()
        return value if value.device == self._device else value.to(self._device, non_blocking=True)

    def upload(self, values: list[float]) -> Tensor:
        pinned = torch.tensor(values, dtype=torch.float64, device="cpu", pin_memory=True)
        return pinned.to(self._device, non_blocking=True)

    def download(self, values: Tensor, slot: Tensor) -> None:
        slot.copy_(values, True)

    def covering(self, devices: Iterable[torch.device]) -> "CudaQueue":
        """This queue, or one whose events also wait for the other GPUs among `devices`."""
        others = [each for each in devices if each.index not in (None, self._device.index)]
        return _MultiGpuQueue(self._device, others) if others else self


class _MultiGpuQueue(CudaQueue):
    """A queue whose events complete once all the GPUs have reached them.

    Only a separate timing stream waits for the GPUs, so their work is not held up.
    """

    def __init__(self, device: torch.device, others: list[torch.device]) -> None:
        super().__init__(device)
        self._timing_stream = torch.cuda.Stream(self._device)
        streams = (self._stream, *map(torch.cuda.current_stream, others))
        self._arrivals = [(stream, torch.cuda.Event()) for stream in streams]

    def record(self, event: torch.cuda.Event) -> None:
        for stream, arrival in self._arrivals:
            arrival.record(stream)
            self._timing_stream.wait_event(arrival)
        event.record(self._timing_stream)


def queue_of(device: torch.device) -> Queue | None:
    """The device's queue, or `None` to time on the host. MPS events block and have hung."""
    return CudaQueue(device) if device.type == "cuda" else None
