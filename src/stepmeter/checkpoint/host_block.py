"""One mapping of host memory, which is touched and pinned a piece at a time as it is needed."""

import bisect
import contextlib
import ctypes
import mmap
import os
import sys
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from stepmeter.hardware.copier import Copier

PIECE_BYTES = 32 * 2**20
"""Pinning or copying more in one call keeps training's own calls to CUDA waiting."""


class _Mapping(mmap.mmap):
    """Shared memory that returns to the OS once the last buffer in it is freed."""

    pid: int | None = None
    pinner: Copier | None = None
    pinned: list[int]

    def unpin(self) -> None:
        while self.pinner is not None and self.pinned:
            self.pinner.unpin(self.pinned.pop())

    def __del__(self) -> None:
        if self.pid != os.getpid() or sys.is_finalizing():
            return
        with contextlib.suppress(RuntimeError):
            # CUDA would go on copying to these pages, even for a new mapping at their address.
            self.unpin()
        with contextlib.suppress(AttributeError, OSError):
            # A loader's forked workers would keep the pages for as long as they live.
            self.madvise(mmap.MADV_REMOVE)


class HostBlock:
    """Host memory for a snapshot.

    Only the first `ready_bytes` use RAM, unless it is `populated`.
    """

    def __init__(self, capacity_bytes: int, pinner: Copier | None, populated: bool) -> None:
        self.capacity_bytes = round_up(capacity_bytes, mmap.PAGESIZE)
        self.pinner = pinner
        self._is_populated = populated and hasattr(mmap, "MAP_POPULATE")
        # A shared mapping, because each fork of a loader's workers makes private pages slow.
        if self._is_populated:
            # Linux then maps all the pages in one go, which is quicker than a fault for each.
            self._memory = _Mapping(-1, self.capacity_bytes, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        else:
            self._memory = _Mapping(-1, self.capacity_bytes)
        self._memory.pinned, self._memory.pinner, self._memory.pid = [], pinner, os.getpid()
        self.bytes = torch.frombuffer(self._memory, dtype=torch.uint8)
        self._edges = [0]
        self._is_refused = False

    @property
    def ready_bytes(self) -> int:
        return self._edges[-1]

    def add_piece(self, wanted_bytes: int) -> None:
        start = self.ready_bytes
        end = min(start + PIECE_BYTES, round_up(wanted_bytes, mmap.PAGESIZE))
        address = self.bytes.data_ptr() + start
        if not self._is_populated:
            # `memset` releases the GIL, unlike `mmap` and `madvise`, and starts no threads.
            ctypes.memset(address, 0, end - start)
        if self.pinner is not None and not self._is_refused:
            self._is_refused = not self.pinner.pin(address, end - start)
            self._memory.pinned += [] if self._is_refused else [address]
        self._edges.append(end)

    def buffer(self, like: Tensor, offset: int) -> Tensor:
        """Return a tensor shaped like `like` at `offset` in the block.

        It has its own storage, so saving it does not write the whole block.
        """
        flat = torch.frombuffer(self._memory, dtype=like.dtype, count=like.numel(), offset=offset)
        # With equal strides the device needs no temporary to copy from.
        return flat.as_strided(like.shape, torch.empty_like(like, device="meta").stride())

    def is_one_piece(self, offset: int, size_bytes: int) -> bool:
        return offset + size_bytes <= self._edges[bisect.bisect_right(self._edges, offset)]

    def pieces(self, source: Tensor, offset: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The `(target, source)` pairs that copy bytes to `offset`, each within one piece."""
        end, edges = offset + len(source), self._edges
        inner = edges[bisect.bisect_right(edges, offset) : bisect.bisect_left(edges, end)]
        for start, stop in pairwise((offset, *inner, end)):
            yield self.bytes[start:stop], source[start - offset : stop - offset]

    def unpin(self) -> None:
        """Unpin the memory. It is freed only when the last buffer is."""
        self._memory.unpin()


def round_up(size_bytes: int, unit_bytes: int) -> int:
    return -(-size_bytes // unit_bytes) * unit_bytes
