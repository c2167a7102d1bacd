"""The GPU memory that training leaves unused, lent for a while and kept out of training's peak.

Torch's peak cannot be lowered, only reset. So it is reset after each loan, and what training had
reached until then is remembered here.
"""

import threading
from typing import NamedTuple

import torch
from torch import UntypedStorage

# For a longer batch than any so far, and for what NCCL and other processes may still take.
_UNTOUCHED_SHARE_OF_DEVICE = 0.1
_LENT_SHARE_OF_REST = 0.5


class Peak(NamedTuple):
    allocated_bytes: int = 0
    reserved_bytes: int = 0


class _Reading(NamedTuple):
    peak: Peak
    allocated_bytes: int
    reserved_bytes: int
    released_bytes: int
    """All that the allocator has ever returned to the driver."""


class SpareMemory:
    """Lend on a stream that training does not use: torch then keeps the memory in its own segment.

    After a loan that segment stays in the allocator's cache, where the next loan finds it. Torch
    releases it when an allocation would fail otherwise, and at `empty_cache()`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._peak = Peak()
        self._excess = Peak()
        """What loans have added to torch's peak since it was last reset."""
        self._cached_bytes = self._released_bytes = 0

    def peak(self) -> Peak:
        """Training's own."""
        with self._lock:
            self._read()
            return self._peak

    def room_bytes(self) -> int:
        with self._lock:
            reserved_bytes = self._read().reserved_bytes
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._device)
        share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)
        available_bytes = min(free_bytes + reserved_bytes, share(self._device) * total_bytes)
        unused_bytes = available_bytes - self._peak.reserved_bytes
        room = int(_LENT_SHARE_OF_REST * (unused_bytes - _UNTOUCHED_SHARE_OF_DEVICE * total_bytes))
        # A loan that outgrows the cached segment needs another beside it.
        return max(min(room, self._cached_bytes), room - self._cached_bytes, 0)

    def lend(self, storage: UntypedStorage, size_bytes: int) -> None:
        """Give an empty storage that size, or raise `torch.OutOfMemoryError`."""
        with self._lock:
            before = self._read()
            storage.resize_(size_bytes)
            after = _reading(self._device)
            released_bytes = after.released_bytes - before.released_bytes
            grown_bytes = after.reserved_bytes - before.reserved_bytes + released_bytes
            self._cached_bytes = grown_bytes + (0 if released_bytes else self._cached_bytes)
            self._released_bytes = after.released_bytes
            self._excess = Peak(
                after.allocated_bytes - before.allocated_bytes,
                max(self._excess.reserved_bytes, self._cached_bytes),
            )

    def take_back(self, storage: UntypedStorage) -> None:
        with self._lock:
            self._released_bytes = self._read().released_bytes
            storage.resize_(0)
            torch.cuda.reset_peak_memory_stats(self._device)
            self._excess = Peak(0, self._cached_bytes)

    def _read(self) -> _Reading:
        now, peak, excess = _reading(self._device), self._peak, self._excess
        if now.released_bytes > self._released_bytes and not excess.allocated_bytes:
            self._cached_bytes = 0
        allocated_bytes = max(
            peak.allocated_bytes, now.peak.allocated_bytes - excess.allocated_bytes
        )
        reserved_bytes = max(
            peak.reserved_bytes,
            now.peak.reserved_bytes - excess.reserved_bytes,
            # Once the cache has been emptied, training can grow into the segment's place.
            now.reserved_bytes - self._cached_bytes,
            allocated_bytes,
        )
        self._peak = Peak(allocated_bytes, reserved_bytes)
        return now


_BY_DEVICE: dict[torch.device, SpareMemory] = {}


def spare_memory_of(device: torch.device) -> SpareMemory:
    return _BY_DEVICE.setdefault(device, SpareMemory(device))


def peak_without_loans(device: torch.device) -> Peak | None:
    """`None` if nothing has asked for spare memory, so that torch's own peak is right."""
    return spare.peak() if (spare := _BY_DEVICE.get(device)) else None


def forget_peaks() -> None:
    """A script may have reset torch's peak since its last run."""
    _BY_DEVICE.clear()


def _reading(device: torch.device) -> _Reading:
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    peak = Peak(allocated["peak"], reserved["peak"])
    return _Reading(peak, allocated["current"], reserved["current"], reserved["freed"])
