"""Lends GPU memory that training leaves unused, without adding it to the reported peak.

Torch's peak statistics cannot be lowered, only reset. So they are reset after each loan, and the
functions through which Python reads and resets them are wrapped, to give what they would without
loans. The wrappers stay for the life of the process, because scripts read the peak after training.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any

import torch
from torch import UntypedStorage

# Kept free for a longer batch than any so far, and for what NCCL and other processes may still
# take.
_UNTOUCHED_SHARE_OF_DEVICE = 0.1
_LENT_SHARE_OF_REST = 0.5

# In `torch._C`, behind all of `torch.cuda`'s and `torch.accelerator`'s memory statistics.
_READERS = ("_cuda_memoryStats", "_accelerator_getDeviceStats")
_RESETTERS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")
_STATISTICS = ("allocated_bytes", "active_bytes", "requested_bytes", "reserved_bytes")
_ALLOCATED, _RESERVED = ("allocated_bytes", "all"), ("reserved_bytes", "all")

_Stats = dict[str, Any]
_Key = tuple[str, str]
"""A statistic and a pool."""


class SpareMemory:
    """Lend on a stream that training does not use: torch then keeps the memory in its own segment.

    After a loan that segment stays in the allocator's cache, where the next loan finds it. Torch
    releases it when an allocation would fail otherwise, and at `empty_cache()`.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        # A signal handler may read the statistics too.
        self._lock = threading.RLock()
        self.most_reserved_bytes = 0
        """Training's peak of reserved memory, even if the script has reset the statistics."""
        self._peaks: dict[_Key, int] = {}
        """Training's own peaks, since the script last reset them."""
        self._excess: dict[_Key, int] = {}
        """What loans have added to torch's peaks since those were last reset."""
        self._cached_bytes = self._released_bytes = 0
        self._is_lent = False

    def room_bytes(self) -> int:
        reserved_bytes = self._read()[_RESERVED]["current"]
        free_bytes, total_bytes = torch.cuda.mem_get_info(self._index)
        share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)
        available_bytes = min(free_bytes + reserved_bytes, share(self._index) * total_bytes)
        unused_bytes = available_bytes - self.most_reserved_bytes
        room = int(_LENT_SHARE_OF_REST * (unused_bytes - _UNTOUCHED_SHARE_OF_DEVICE * total_bytes))
        # A loan that outgrows the cached segment needs another beside it.
        return max(min(room, self._cached_bytes), room - self._cached_bytes, 0)

    def lend(self, storage: UntypedStorage, size_bytes: int) -> None:
        """Give an empty storage that size, or raise `torch.OutOfMemoryError`."""
        with self._lock:
            before, excess_bytes = self._read(), self._excess.get(_RESERVED, 0)
            storage.resize_(size_bytes)
            after = _entries(_originals()[_READERS[0]](self._index))
            self._excess = {key: after[key]["current"] - before[key]["current"] for key in after}
            released_bytes = after[_RESERVED]["freed"] - before[_RESERVED]["freed"]
            self._cached_bytes = self._excess[_RESERVED] + (released_bytes or self._cached_bytes)
            self._excess[_RESERVED] = max(excess_bytes, self._cached_bytes)
            self._released_bytes, self._is_lent = after[_RESERVED]["freed"], True

    def take_back(self, storage: UntypedStorage) -> None:
        with self._lock:
            self._released_bytes = self._read()[_RESERVED]["freed"]
            storage.resize_(0)
            _originals()[_RESETTERS[0]](self._index)
            self._excess, self._is_lent = {_RESERVED: self._cached_bytes}, False

    def read_for_script(self, read: Callable[[int], _Stats]) -> _Stats:
        """Torch's statistics with training's own peaks. The current values are not changed."""
        with self._lock:
            stats = read(self._index)
            if self._excess:
                self._correct(_entries(stats))
            return stats

    def reset_for_script(self, reset: Callable[[int], None]) -> None:
        with self._lock:
            self._read()
            reset(self._index)
            self._peaks = {}
            if self._excess:
                self._excess[_RESERVED] = self._cached_bytes

    def _read(self) -> dict[_Key, dict[str, int]]:
        with self._lock:
            entries = _entries(_originals()[_READERS[0]](self._index))
            self._correct(entries)
            return entries

    def _correct(self, entries: dict[_Key, dict[str, int]]) -> None:
        reserved = entries[_RESERVED]
        if reserved["freed"] > self._released_bytes and not self._is_lent:
            self._cached_bytes = 0
        for key, entry in entries.items():
            entry["peak"] = max(self._peaks.get(key, 0), entry["peak"] - self._excess.get(key, 0))
        # Once the cache has been emptied, training can grow into the segment's place.
        reserved["peak"] = max(
            reserved["peak"], reserved["current"] - self._cached_bytes, entries[_ALLOCATED]["peak"]
        )
        self._peaks = {key: entry["peak"] for key, entry in entries.items()}
        self.most_reserved_bytes = max(self.most_reserved_bytes, reserved["peak"])


_BY_INDEX: dict[int, SpareMemory] = {}


def spare_memory_of(device: torch.device) -> SpareMemory:
    _originals()
    index = torch.cuda.current_device() if device.index is None else device.index
    return _BY_INDEX.setdefault(index, SpareMemory(index))


def follow_peaks(devices: Iterable[torch.device]) -> None:
    """Start tracking the peaks as a run begins, so that a script's resets cannot hide them."""
    for device in devices:
        if device.type == "cuda":
            spare_memory_of(device).most_reserved_bytes = 0


@cache
def _originals() -> dict[str, Callable[[int], Any]]:
    """Torch's own functions. The first call puts the wrappers in their place."""
    originals = {}
    for name in (*_READERS, *_RESETTERS):
        with contextlib.suppress(AttributeError):
            originals[name] = original = getattr(torch._C, name)
            is_reader = name in _READERS
            method = SpareMemory.read_for_script if is_reader else SpareMemory.reset_for_script
            setattr(torch._C, name, _wrapped(original, method))
    return originals


def _wrapped(original: Callable[[int], Any], method: Callable[..., Any]) -> Callable[[int], Any]:
    @wraps(original)
    def wrapper(index: int) -> Any:
        spare = _BY_INDEX.get(index)
        return original(index) if spare is None else method(spare, original)

    return wrapper


def _entries(stats: _Stats) -> dict[_Key, dict[str, int]]:
    pools = ((name, stats.get(name, {})) for name in _STATISTICS)
    return {(name, pool): entry for name, each in pools for pool, entry in each.items()}
