"""What the kernel counts of a thread's time: on a CPU, waiting for one, and waiting for a disk."""

import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

from stepmeter.hardware.host_memory import cgroup_folders

try:
    from resource import RUSAGE_THREAD, getrusage
except ImportError:
    # Only Linux counts by thread.
    getrusage = None  # type: ignore[assignment]

_BLOCK_BYTES = 512
# A FUSE file system, such as a mounted bucket, leaves its caller in an ordinary sleep.
_FUSE_WAIT = b"request_wait_answer"


class CpuCounters(NamedTuple):
    """A thread's counters. Each only grows, and stays 0 where the system does not count it."""

    running_seconds: float
    other_threads_seconds: float
    queued_seconds: float
    """The time spent ready to run but waiting for a CPU."""
    throttled_seconds: float
    """The time for which the whole cgroup was throttled for using up its CPU quota."""
    kernel_seconds: float = 0.0
    page_faults: float = 0.0
    disk_bytes: float = 0.0
    sleeps: float = 0.0


class CpuTime:
    """Reads the CPU counters of the thread that creates it."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._task = f"{root}/proc/self/task/{threading.get_native_id()}"
        stats = (f"{folder}/cpu.stat" for folder in cgroup_folders(root, "cpu"))
        # Periods are counted only under a quota.
        self._quota = next((path for path in stats if _fields(path).get(b"nr_periods")), None)

    def read(self) -> CpuCounters:
        """Read the counters. Call it in the thread that created this object."""
        running, schedstat = time.thread_time(), _read(f"{self._task}/schedstat").split()
        quota = _fields(self._quota) if self._quota else {}
        return CpuCounters(
            running,
            time.process_time() - running,
            int(schedstat[1]) / 1e9 if schedstat else 0.0,
            quota.get(b"throttled_usec", 0) / 1e6 + quota.get(b"throttled_time", 0) / 1e9,
            *_usage(),
        )

    def waits_for_disk(self) -> bool:
        """Whether that thread is waiting for a disk now. Any thread may call this."""
        state = _read(f"{self._task}/stat").rpartition(b") ")[2][:1]
        return state == b"D" or (state == b"S" and _read(f"{self._task}/wchan") == _FUSE_WAIT)


def own_sleeps() -> float:
    """How often the calling thread has given up its CPU, or 0 if that is not counted."""
    return usage[-1] if (usage := _usage()) else 0.0


def _usage() -> tuple[float, ...]:
    if getrusage is None:
        return ()
    usage = getrusage(RUSAGE_THREAD)
    blocks = usage.ru_inblock + usage.ru_oublock
    return usage.ru_stime, usage.ru_minflt, blocks * _BLOCK_BYTES, usage.ru_nvcsw


def _fields(path: str) -> dict[bytes, int]:
    words = _read(path).split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=False))


def _read(path: str) -> bytes:
    """Read with `os.read`.

    A file object costs several times as much, and this runs between steps.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    except OSError:
        return b""
