"""A simulated GPU with a launch queue, in simulated time, and NVML's view of it.

    gpu = SimulatedGpu().install(monkeypatch)
    gpu.launch(host_ms=10, gpu_ms=30)  # The host is now 20 ms ahead.
    gpu.wait()                         # As `.item()` does.

The CPU computes the numbers, and takes no simulated time to do it.
"""

import math
import types
import warnings
from bisect import bisect_right
from collections import deque

import torch

from hardware.simulated_nvml import SimulatedNvml
from stepmeter.hardware import nvml, peaks
from support.simulated_device import SimulatedQueue
from support.stalls import SimulatedClock

SYNC_WARNING = "called a synchronizing CUDA operation (Triggered internally at CUDAFunctions.cpp.)"
NOTICE = "Synchronization debug mode is a prototype feature and does not yet detect all operations"
CUDA = torch.device("cuda", 0)
_LATENCY_SECONDS = 1e-5
_QUEUE_LENGTH = 1024


def _in_torch(function):
    """Its frames are torch's, where the real operation has none at all."""
    return types.FunctionType(
        function.__code__,
        function.__globals__ | {"__name__": "torch.simulated"},
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )


class SimulatedGpu(SimulatedQueue):
    """Kernels run in order, each when it has been launched and the one before it has ended.

    Args:
        period_seconds: Of NVML's utilisation, which shows the last whole period.
        clock_rate: Of the GPU's events, against the host's clock.
        mig: Whether the process is given a MIG slice.
    """

    def __init__(self, period_seconds=0.2, clock_rate=1.00005, mig=False):
        super().__init__(eagerness=0, clock=lambda: self._reached() * clock_rate)
        self.clock = _PollingClock()
        self.nvml = SimulatedNvml(mig)
        self.nvml.readings["UtilizationRates"] = self._utilization
        self.debug_mode = 0
        self.neighbour_percent = 0
        self._clock_rate = clock_rate
        self._period = period_seconds
        self._starts, self._ends, self._busy_before = [0.0], [0.0], [0.0]
        self._has_given_notice = False

    def install(self, monkeypatch):
        """The CPU's run takes this GPU, an H100, for its own."""
        super().install(monkeypatch)
        self.clock.install(monkeypatch)
        self.nvml.install(monkeypatch)
        matmul_dtype = peaks.matmul_dtype
        for name, value in {
            "stepmeter.callbacks.gpu_monitor.open_gpu": lambda device: nvml.open_gpu(CUDA),
            "stepmeter.callbacks.gpu_monitor.GpuPoller": self.clock.poller,
            "stepmeter.callbacks.gpu_idle.meter.GpuPoller": self.clock.poller,
            "stepmeter.hardware.peaks.device_name": lambda device: self.nvml.properties.name,
            "stepmeter.hardware.peaks.matmul_dtype": lambda autocast, weights, device, **kw: (
                matmul_dtype(autocast, weights, CUDA, **kw)
            ),
            "torch.cuda.get_device_capability": lambda device: (self.nvml.properties.major, 0),
            "torch.cuda.get_sync_debug_mode": lambda: self.debug_mode,
            "torch.cuda.set_sync_debug_mode": self._set_debug_mode,
        }.items():
            monkeypatch.setattr(name, value)
        monkeypatch.setattr(torch._C, "_cuda_synchronize", self._drain, raising=False)
        monkeypatch.setattr(OnGpu, "gpu", self)
        return self

    def launch(self, host_ms, gpu_ms, kernels=8):
        """The host takes `host_ms` to launch equal kernels that run for `gpu_ms` in all."""
        for _ in range(kernels):
            if len(self._ends) > _QUEUE_LENGTH:
                self._wait_until(self._ends[-_QUEUE_LENGTH])
            self.clock.advance(host_ms / kernels / 1e3)
            self.run_kernel(self._reached(), gpu_ms / kernels / 1e3)

    def run_kernel(self, start, seconds):
        self._busy_before.append(self._busy_before[-1] + self._ends[-1] - self._starts[-1])
        self._starts.append(start)
        self._ends.append(start + seconds)

    def work_on_host(self, milliseconds):
        self.clock.advance(milliseconds / 1e3)

    @_in_torch
    def wait(self):
        """A sync that the debug mode reports."""
        if self.debug_mode == 2:
            raise RuntimeError(SYNC_WARNING)
        self._drain()
        if self.debug_mode:
            warnings.warn(SYNC_WARNING, stacklevel=2)

    def busy_share(self, start, end):
        """The truth, between two readings of `time.perf_counter`."""
        return (self._busy_until(end) - self._busy_until(start)) / (end - start)

    def run_until(self, event):
        self._wait_until(event.seconds / self._clock_rate)
        super().run_until(event)

    def _reached(self):
        """When the GPU would get to what is launched now."""
        return max(self.clock.now + _LATENCY_SECONDS, self._ends[-1])

    def _drain(self):
        self._wait_until(self._reached() + _LATENCY_SECONDS)

    def _wait_until(self, moment):
        self.clock.advance(max(moment - self.clock.now, 0))

    def _busy_until(self, moment):
        last = max(bisect_right(self._starts, moment) - 1, 0)
        return self._busy_before[last] + max(min(moment, self._ends[last]) - self._starts[last], 0)

    def _utilization(self):
        end = math.floor(self.clock.now / self._period) * self._period
        percent = round(100 * self.busy_share(end - self._period, end))
        return {"gpu": min(percent + self.neighbour_percent, 100), "memory": percent // 2}

    def _set_debug_mode(self, mode):
        if not self._has_given_notice:
            self._has_given_notice = True
            warnings.warn(NOTICE, stacklevel=2)
        self.debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)


class OnGpu(torch.Tensor):
    """Reading it, or anything that is computed from it, waits for the simulated GPU."""

    gpu = None

    @classmethod
    @_in_torch
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func.__name__ in ("item", "tolist", "__bool__", "__float__"):
            cls.gpu.wait()
        return super().__torch_function__(func, types, args, kwargs or {})


class _PollingClock(SimulatedClock):
    """Takes each poller's samples at the simulated times at which its thread would."""

    def __init__(self):
        super().__init__()
        # No run starts just as one of NVML's periods does.
        self._seconds = [0.0, 0.07]
        self._pollers = []

    @property
    def now(self):
        return sum(self._seconds)

    def poller(self, gpu, every_seconds, capacity=1024, read=nvml.Gpu.state):
        samples = deque(maxlen=capacity)
        poller = types.SimpleNamespace(
            due=self.now,
            every_seconds=every_seconds,
            sample=lambda: samples.append(read(gpu)),
            take=lambda: [samples.popleft() for _ in range(len(samples))],
            start=lambda: self._pollers.append(poller),
            stop=lambda: setattr(poller, "due", math.inf),
        )
        return poller

    def advance(self, seconds):
        end = self.now + seconds
        while (poller := min(self._pollers, key=_due, default=None)) and poller.due <= end:
            super().advance(max(poller.due - self.now, 0))
            poller.sample()
            poller.due = self.now + poller.every_seconds
        super().advance(max(end - self.now, 0))


def _due(poller):
    return poller.due
