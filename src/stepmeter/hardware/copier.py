"""Every CUDA call that copying a checkpoint makes. Tests pass a simulated `Copier` instead."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from stepmeter.hardware.spare_memory import spare_memory_of

_PORTABLE = 1
"""`cudaHostRegisterPortable`: pinned for every GPU of the process."""
_RELAXED = 2
"""`CU_STREAM_CAPTURE_MODE_RELAXED`: this thread's calls do not end another thread's capture."""


class Copier(Protocol):
    """Copies from one device. No copy to the host may span two pinned ranges."""

    def pin(self, address: int, size_bytes: int) -> bool:
        """Pin host memory. Return False if the driver refuses, which only makes copies slower."""

    def unpin(self, address: int) -> None: ...

    def room_bytes(self) -> int:
        """How much device memory can safely be borrowed now."""

    def borrow(self, storage: UntypedStorage, size_bytes: int) -> None:
        """Give an empty storage that size, or raise `torch.OutOfMemoryError`."""

    def give_back(self, storage: UntypedStorage) -> None:
        """Free a borrowed storage. No queued operation may still use it."""

    def queue(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Copy on training's stream, without a wait."""

    def mark(self) -> Any:
        """Record an event after all the work that training has queued."""

    def wait(self, mark: Any) -> None: ...

    def download(self, target: Tensor, source: Tensor, after: Any) -> None:
        """Copy on a side stream after a mark, and wait for that."""


class CudaCopier:
    """Each call selects its device, or a new thread would create a CUDA context on GPU 0."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with torch.cuda.device(device):
            self._side_stream = torch.cuda.Stream(device)

    def pin(self, address: int, size_bytes: int) -> bool:
        """Pin in place, since torch's pinned allocator rounds each buffer up to a power of two."""
        with self._on_device():
            if int(torch.cuda.cudart().cudaHostRegister(address, size_bytes, _PORTABLE)) == 0:
                return True
            # CUDA reports the error again at this thread's next kernel launch, so absorb it here.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self._device)
        return False

    def unpin(self, address: int) -> None:
        with self._on_device():
            torch.cuda.cudart().cudaHostUnregister(address)

    def room_bytes(self) -> int:
        try:
            return spare_memory_of(self._device).room_bytes()
        except (RuntimeError, KeyError):
            # A pluggable allocator keeps no statistics.
            return 0

    def borrow(self, storage: UntypedStorage, size_bytes: int) -> None:
        with self._on_side_stream():
            spare_memory_of(self._device).lend(storage, size_bytes)
        # Torch reuses streams from a pool, so other code may have used this block on the same
        # stream.
        torch.cuda.current_stream(self._device).wait_stream(self._side_stream)

    def give_back(self, storage: UntypedStorage) -> None:
        with self._on_device():
            spare_memory_of(self._device).take_back(storage)

    def queue(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        if len(targets) == 1:
            targets[0].copy_(sources[0], True)
        else:
            torch._foreach_copy_(list(targets), list(sources), True)

    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self._device))
        return event

    def wait(self, mark: torch.cuda.Event) -> None:
        # Unlike a stream's wait, an event's is not reported by torch's sync debug mode.
        with self._on_device():
            mark.synchronize()

    def download(self, target: Tensor, source: Tensor, after: torch.cuda.Event) -> None:
        with self._on_side_stream():
            self._side_stream.wait_event(after)
            target.copy_(source, True)
            self._side_stream.record_event().synchronize()

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        with self._on_device(), torch.cuda.stream(self._side_stream):
            yield

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        """Select the device, and relax the stream capture mode for this thread.

        By default, a sync or pinning memory in any thread ends a script's CUDA graph capture.
        """
        exchange, mode = _capture_mode_exchange(), ctypes.c_int(_RELAXED)
        with torch.cuda.device(self._device):
            is_exchanged = exchange is not None and exchange(ctypes.byref(mode)) == 0
            try:
                yield
            finally:
                if exchange is not None and is_exchanged:
                    exchange(ctypes.byref(mode))


@cache
def copier_of(device: torch.device) -> Copier | None:
    """The device's copier, or `None` if only a plain `copy_` is available.

    Runs share one copier, because only its stream can reuse the memory that it left cached.
    """
    return CudaCopier(device) if device.type == "cuda" else None


@cache
def _capture_mode_exchange() -> Callable[[Any], int] | None:
    """The driver's `cuThreadExchangeStreamCaptureMode`, or `None` without it, as on ROCm.

    Torch has no binding for it.
    """
    try:
        # Unlike `CDLL` it keeps the GIL, which would take longer to get back than the call takes.
        exchange: Callable[[Any], int] = ctypes.PyDLL(
            "libcuda.so.1"
        ).cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):
        return None
    return exchange
