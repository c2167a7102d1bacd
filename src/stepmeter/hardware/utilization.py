"""A GPU's idle share over chosen stretches of time, from frequent samples of its utilisation."""

import math
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from stepmeter.hardware.nvml import Gpu

SAMPLE_SECONDS = 0.1
"""Shorter than the driver's shortest sample period, so that no period is missed."""
MOST_WAITING_SAMPLES = 2**15

TOO_FEW_STEPS = "too few steady steps in a row"
SHARED = "another process uses the GPU"

_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.2, 1.0
_SAMPLES_PER_SHARING_CHECK = 10
_MOST_SHARED_SAMPLES = 0.1
_SATURATED_PERCENT = 95
_LEAST_SAMPLES = 5
# A part of a step can be far busier than the whole.
_LEAST_STEPS = 3


class Sample(NamedTuple):
    """The GPU and memory utilization in the driver's last sample period, read at Unix `time`."""

    time: float
    busy: int
    memory: int
    is_shared: bool


class SampleReader:
    """Takes one sample at each call, or `None`. It is for the poller's thread."""

    def __init__(self) -> None:
        self._calls = 0
        self._is_shared = False

    def __call__(self, gpu: Gpu) -> Sample | None:
        if self._calls % _SAMPLES_PER_SHARING_CHECK == 0:
            self._is_shared = gpu.is_shared()
        self._calls += 1
        percents = gpu.utilization()
        return percents and Sample(time.time(), *percents, self._is_shared)


class Utilization:
    """Adds up the samples whose period lies wholly inside a stretch of steady steps."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._waiting: deque[Sample] = deque(maxlen=MOST_WAITING_SAMPLES)
        self._latest: Sample | None = None
        self._changed = -math.inf
        self._period = math.inf
        self._samples = self._shared = self._busy = 0

    @property
    def seconds(self) -> float:
        return self._samples * SAMPLE_SECONDS

    def add(self, samples: Iterable[Sample | None]) -> None:
        for sample in filter(None, samples):
            latest, self._latest = self._latest, sample
            # NVML does not report its sample period, but a reading changes only when a period ends.
            if latest and (sample.busy, sample.memory) != (latest.busy, latest.memory):
                self._period = min(self._period, max(sample.time - self._changed, _SHORTEST_PERIOD))
                self._changed = sample.time
            self._waiting.append(sample)

    def count(self, steady_since: float, until: float) -> None:
        """Count the samples up to `until` that fall in steady steps.

        Both arguments are Unix times.
        """
        while self._waiting and self._waiting[0].time <= until:
            sample = self._waiting.popleft()
            # The period that a sample shows may have ended a whole period earlier.
            if sample.time >= steady_since + 2 * self._period_of(sample):
                self._samples += 1
                self._shared += sample.is_shared
                self._busy += sample.busy

    def why_unknown(self, step_seconds: float) -> str | None:
        if self._gpu.is_slice:
            return "NVML does not measure a MIG slice"
        if self._latest is None:
            return "NVML does not report this GPU's utilization"
        if self._shared > _MOST_SHARED_SAMPLES * self._samples:
            return SHARED
        if self._samples < _LEAST_SAMPLES or self.seconds < _LEAST_STEPS * step_seconds:
            return TOO_FEW_STEPS
        return None

    def idle_share(self) -> float:
        return 1 - min(self._busy / self._samples, 100) / 100

    def _period_of(self, sample: Sample) -> float:
        """The driver's sample period.

        A constantly saturated GPU reveals none, but its readings cannot be stale, so the shortest
        is assumed.
        """
        is_constant = self._period > 2 * _LONGEST_PERIOD and sample.busy >= _SATURATED_PERCENT
        return _SHORTEST_PERIOD if is_constant else min(self._period, _LONGEST_PERIOD)
