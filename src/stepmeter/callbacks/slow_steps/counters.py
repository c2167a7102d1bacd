"""Periodically reads the OS's and the CUDA allocator's counters, to explain slow steps."""

import time
from bisect import bisect
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import torch

from stepmeter.hardware.cpu_time import CpuCounters, CpuTime

_MOST_READINGS = 48
_LEAST_SECONDS = 0.05
# The interval once the counters' usual growth is known and no recent step was slow.
_CALM_SECONDS = 0.4
_ALERT_SECONDS = 10.0
_FIRST_READINGS = 8
# Reading the allocator's statistics takes far longer than the kernel's.
_ALLOCATOR_SECONDS = 2.0


class _Reading(NamedTuple):
    time: float
    counters: CpuCounters


class Counters:
    """Keeps recent readings, since a step is known to be slow only after it has ended."""

    def __init__(self, cpu: CpuTime, devices: Sequence[torch.device]) -> None:
        self._cpu = cpu
        self._gpus = [device for device in devices if device.type == "cuda"]
        self._readings: deque[_Reading] = deque(maxlen=_MOST_READINGS)
        self._retries: deque[tuple[float, int]] = deque(maxlen=_MOST_READINGS)
        self._slow: deque[tuple[float, float]] = deque(maxlen=_MOST_READINGS)
        self._read(time.time(), allocator=True)
        self.usual_rates = self._median_rates()
        """Each counter's usual increase per second, as of the last call of `excess`."""

    def refresh(self) -> None:
        now = time.time()
        was_slow = self._slow and now < self._slow[-1][1] + _ALERT_SECONDS
        is_calm = len(self._readings) >= _FIRST_READINGS and not was_slow
        if not 0 <= now - self._readings[-1].time < (_CALM_SECONDS if is_calm else _LEAST_SECONDS):
            self._read(now, not 0 <= now - self._retries[-1][0] < _ALLOCATOR_SECONDS)

    def excess(self, began: float, ended: float, lost_seconds: float) -> CpuCounters | None:
        """What the lost time added to each counter, beyond what the usual steps around it did."""
        if self._readings[-1].time < ended or self._retries[-1][0] < ended:
            self._read(time.time(), allocator=True)
        self._slow.append((began, ended))
        self.usual_rates = self._median_rates()
        # The reading for a step's beginning is taken a moment after the previous step ends.
        early = began + lost_seconds / 10
        first = next((each for each in reversed(self._readings) if each.time <= early), None)
        last = next((each for each in self._readings if each.time >= ended), None)
        if first is None or last is None:
            return None
        rest = max(last.time - first.time - lost_seconds, 0.0)
        columns = zip(first.counters, last.counters, self.usual_rates, strict=True)
        return CpuCounters(*(after - before - rate * rest for before, after, rate in columns))

    def allocator_retries(self, began: float, ended: float) -> int:
        """Count the allocator's retries in or shortly before a step. Call it after `excess`."""
        before = [count for time, count in self._retries if time <= (began + ended) / 2]
        after = [count for time, count in self._retries if time >= ended]
        return after[0] - before[-1] if before and after else 0

    def _median_rates(self) -> CpuCounters:
        middles = sorted((began + ended) / 2 for began, ended in self._slow)
        rates = [
            [(after - before) / seconds for before, after in zip(first, last, strict=True)]
            for (start, first), (end, last) in pairwise(self._readings)
            if (seconds := end - start) > 0 and bisect(middles, start) == bisect(middles, end)
        ]
        return CpuCounters(*map(median, zip(*rates or [[1.0, 0.0, 0.0, 0.0]], strict=True)))

    def _read(self, now: float, allocator: bool) -> None:
        self._readings.append(_Reading(now, self._cpu.read()))
        if allocator:
            stats = map(torch.cuda.memory_stats_as_nested_dict, self._gpus)
            self._retries.append((now, sum(each.get("num_alloc_retries", 0) for each in stats)))
