"""Copies a training state into host buffers that are kept from one save to the next."""

import contextlib
import io
import mmap
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepmeter.hardware.host_memory import free_host_bytes

_ALIGNMENT_BYTES = 64
# Room for the few small tensors that come and go, such as the latest metrics.
_SLACK_BYTES = 256 * 1024
_MOST_OF_FREE_MEMORY = 0.8

_Layout = tuple[torch.device, torch.dtype, torch.Size, tuple[int, ...]]


class Snapshot:
    """One block of host memory, pinned for a GPU, with a buffer for each tensor."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._pinned_address: int | None = None
        self._layouts: list[_Layout] = []
        self.buffers: list[Tensor] = []

    def take(self, state: Any) -> Callable[[], Any] | None:
        """Returns a function that gives the copy, or `None` if host memory has no room for one.

        The copy is good until the next `take`.
        """
        skeleton = io.BytesIO()
        packer = _Packer(skeleton)
        packer.dump(state)
        sources, layouts = packer.tensors, [layout for _, layout in packer.indices]
        if layouts != self._layouts:
            if not self._lay_out(sources):
                return None
            self._layouts = layouts
        buffers = self.buffers
        for buffer, source in zip(buffers, sources, strict=True):
            buffer.copy_(source, source.is_cuda)
        for device in {layout[0] for layout in layouts}:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
        skeleton.seek(0)
        return _Unpacker(skeleton, buffers).load

    def release(self) -> None:
        if self._pinned_address is not None:
            torch.cuda.cudart().cudaHostUnregister(self._pinned_address)
        self._memory = self._pinned_address = None
        self._layouts, self.buffers = [], []

    def _lay_out(self, sources: list[Tensor]) -> bool:
        sizes = [-(-source.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for source in sources]
        if self._memory is None or len(self._memory) < sum(sizes):
            self.release()
            if sum(sizes) > _MOST_OF_FREE_MEMORY * free_host_bytes():
                return False
            self._memory = _allocate(sum(sizes) + _SLACK_BYTES)
            if (device := next((s.device for s in sources if s.is_cuda), None)) is not None:
                self._pin(self._memory, device)
        self.buffers, offset = [], 0
        for source, size in zip(sources, sizes, strict=True):
            flat = torch.frombuffer(
                self._memory, dtype=source.dtype, count=source.numel(), offset=offset
            )
            # With equal strides the device needs no temporary to copy from.
            strides = torch.empty_like(source, device="meta").stride()
            self.buffers.append(flat.as_strided(source.shape, strides))
            offset += size
        return True

    def _pin(self, memory: mmap.mmap, device: torch.device) -> None:
        """Torch's own pinned allocator would round each buffer up to a power of two."""
        address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        with torch.cuda.device(device):
            if int(torch.cuda.cudart().cudaHostRegister(address, len(memory), 1)) == 0:
                self._pinned_address = address
                return
            # Unpinned memory is only slower, but CUDA reports the refusal at the next launch.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)


def _allocate(size_bytes: int) -> mmap.mmap:
    """A shared mapping, because each fork of a loader's workers makes private pages slow."""
    if hasattr(mmap, "MAP_POPULATE") and hasattr(mmap, "MAP_SHARED"):
        # Linux then maps all the pages in one go, which is quicker than a fault for each.
        return mmap.mmap(-1, size_bytes, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return mmap.mmap(-1, size_bytes)


def _buffer(index: int) -> None:
    """Stands for a tensor in the skeleton."""


class _Packer(pickle.Pickler):
    """Pickles all but the tensors, which is several times faster than a deep copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self.indices: dict[tuple[int, _Layout], int] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
            return NotImplemented
        if not (address := value.data_ptr()) or not value.numel():
            return NotImplemented
        # Tied weights are separate objects on the same memory, and must stay tied.
        key = address, (value.device, value.dtype, value.shape, value.stride())
        index = self.indices.setdefault(key, len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(value.detach() if value.requires_grad else value)
        return _buffer, (index,)


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, buffers: list[Tensor]) -> None:
        super().__init__(file)
        self._buffers = buffers

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _buffer.__name__):
            return self._buffers.__getitem__
        return super().find_class(module, name)
