"""Records each GPU's model, state, energy and idle time, and whether it was throttled."""

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import asdict, replace

from stepmeter.analysis.summary_text import row
from stepmeter.callbacks.gpu_idle.meter import IdleMeter
from stepmeter.callbacks.periodic_gather import PeriodicGather
from stepmeter.checks import Seconds, check_seconds
from stepmeter.engine import device as engine_device
from stepmeter.engine.callback import Callback
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.run import Run
from stepmeter.hardware.nvml import Gpu, GpuModel, GpuPoller, GpuState, open_gpu
from stepmeter.hardware.throttling import ClockLoss
from stepmeter.hardware.utilization import SHARED, TOO_FEW_STEPS
from stepmeter.records.gpu_idle import GpuIdle
from stepmeter.records.totals import Throttling
from stepmeter.records.types import Ending
from stepmeter.text import join, size

_LONGEST_POLL_SECONDS = 2.0
_TOTALS_SECONDS = 10.0
_GPUS_AT_FULL_RATE = 8
_MOST_UNSENT_STATES = 1024
_LEAST_SLOWDOWN = 0.05

_T = TypeVar("_T")
_Place = tuple[int, str]
"""A rank, and one of its devices."""


class GpuMonitor(Callback):
    """Record GPU utilization, memory, power, temperature and throttling through NVML.

    It is a default callback, and does nothing without an NVIDIA GPU and its driver. It also
    measures the GPU's idle time and finds the lines of code that cause a GPU sync, for the verdicts
    `host`, `sync` and `compute`.

    Args:
        every_seconds: The time between two records of one GPU. With more than 8 GPUs it grows in
            proportion to their number.

    Example:
        ```python
        gpu_monitor = sm.GpuMonitor(every_seconds=60)
        ```
    """

    optional = True

    def __init__(self, every_seconds: Seconds = 10.0) -> None:
        self.every_seconds = check_seconds("every_seconds", every_seconds)

    def on_train_begin(self, run: Run) -> None:
        samplers: dict[str, _Sampler] = {}
        devices = run.plan.devices
        scale = max(run.plan.world_size * len(devices) / _GPUS_AT_FULL_RATE, 1)
        with WarnOnError(run, "opening the GPU's telemetry"):
            for device in devices:
                if (gpu := open_gpu(device)) is not None:
                    samplers[str(device)] = sampler = _Sampler(gpu, self.every_seconds * scale)
                    run.add_callback(sampler)
        here: dict[str, GpuModel | None] = dict.fromkeys(map(str, devices))
        here |= {device: sampler.gpu.model for device, sampler in samplers.items()}
        models = _by_place(run.ranks.gather(here))
        if any(models.values()):
            telemetry = _Telemetry(run, samplers, models)
            run.add_callback(telemetry)
            telemetry.announce()


def _by_place(on_ranks: Sequence[dict[str, _T] | None]) -> dict[_Place, _T]:
    return {
        (rank, device): value
        for rank, by_device in enumerate(on_ranks)
        for device, value in (by_device or {}).items()
    }


class _Report(NamedTuple):
    """What a rank sends to rank 0 about one GPU."""

    states: list[GpuState]
    energy_joules: float | None
    slowdown: float
    reason: str


_RankReport = tuple[dict[str, _Report], GpuIdle | None]


class _Sampler(Callback):
    """Polls one GPU. Every sample is used to measure throttling, and some are kept for the log."""

    def __init__(self, gpu: Gpu, log_seconds: float) -> None:
        self.gpu = gpu
        self._log_seconds = log_seconds
        self._logged = -math.inf
        self._unsent: deque[GpuState] = deque(maxlen=_MOST_UNSENT_STATES)
        self._clock_loss = ClockLoss(gpu)
        poll_seconds = min(log_seconds, _LONGEST_POLL_SECONDS)
        self._poller = GpuPoller(gpu, poll_seconds)
        self._poller.start()

    def read(self) -> None:
        for state in self._poller.take():
            if state.time - self._logged >= self._log_seconds:
                self._logged = state.time
                self._unsent.append(state)
            self._clock_loss.add(state)

    def take_states(self) -> list[GpuState]:
        self.read()
        states = list(self._unsent)
        self._unsent.clear()
        return states

    def report(self) -> _Report:
        states = self.take_states()
        return _Report(states, self.gpu.energy_joules(), *self._clock_loss.slowdown())

    def stop(self) -> None:
        self._poller.stop()

    def on_train_end(self, ending: Ending) -> None:
        self.stop()
        self.gpu.close()


class _Telemetry(Callback):
    """Brings the samples of all ranks to rank 0's event log and totals."""

    def __init__(
        self, run: Run, samplers: dict[str, _Sampler], models: dict[_Place, GpuModel | None]
    ) -> None:
        self._samplers = samplers
        self._models = models
        self._guard = WarnOnError(run, "GPU telemetry")
        self._gathered = time.monotonic()
        totals = run.totals
        self._earlier_joules = totals.energy_joules or 0.0
        self._unmetered_units = totals.units.amount - totals.energy_units
        self._gather = PeriodicGather(run, "GPU telemetry", self._report, self._receive)
        run.add_callback(self._gather)
        self._earlier_idle = totals.gpu_idle
        self._idle_meter = None
        if samplers and engine_device.queue_of(run.plan.device) is not None:
            self._idle_meter = IdleMeter(run, [sampler.gpu for sampler in samplers.values()])
            run.add_callback(self._idle_meter)

    def on_train_end(self, ending: Ending) -> None:
        # Stop before the last gather, so that the gather includes the sample being taken now.
        for sampler in self._samplers.values():
            sampler.stop()

    def announce(self) -> None:
        for (rank, device), model in self._models.items():
            if model is not None:
                self.run.event("gpu_model", rank=rank, device=device, **asdict(model))
                fields = [device, model.name, size(model.memory_bytes), f"{model.sm_count} SMs"]
                fields += [f"driver {model.driver_version}", f"CUDA {model.runtime_version}"]
                self.run.console.print(row(f"rank {rank} GPU", join(fields)), "verbose")

    def on_refresh(self) -> None:
        with self._guard:
            for device, sampler in self._samplers.items():
                if self.run.rank:
                    sampler.read()
                else:
                    self._log((0, device), sampler.take_states())
        if self.run.plan.world_size == 1 and time.monotonic() - self._gathered > _TOTALS_SECONDS:
            self._gathered = time.monotonic()
            self._gather.gather()

    def _report(self) -> _RankReport:
        gpus = {device: sampler.report() for device, sampler in self._samplers.items()}
        return gpus, self._idle_meter.report() if self._idle_meter else None

    def _receive(self, on_ranks: list[_RankReport | None]) -> None:
        self._record_idle([report[1] for report in on_ranks if report and report[1]])
        reports = _by_place([report and report[0] for report in on_ranks])
        for place, report in reports.items():
            self._log(place, report.states)
        # Ranks that share a GPU read the same counter.
        by_gpu = {
            model and model.uuid: reports[place].energy_joules if place in reports else None
            for place, model in self._models.items()
        }
        if None not in by_gpu.values():
            self.run.record_summary(
                energy_joules=self._earlier_joules + sum(filter(None, by_gpu.values())),
                energy_units=self.run.totals.units.amount - self._unmetered_units,
            )
        held_back = [
            Throttling(rank, report.reason, report.slowdown)
            for (rank, _), report in reports.items()
        ]
        worst = max(held_back, key=lambda each: each.slowdown, default=None)
        is_throttled = worst is not None and worst.slowdown >= _LEAST_SLOWDOWN
        self.run.record_summary(throttling=worst if is_throttled else None)

    def _record_idle(self, on_ranks: list[GpuIdle]) -> None:
        """Record the most idle rank. The others wait for it in NCCL kernels, and so look busy."""
        if not on_ranks:
            return
        # A rank without a measurement may be the most idle one.
        idle = max(on_ranks, key=lambda each: math.inf if each.share is None else each.share)
        uuids = [model.uuid for model in self._models.values() if model]
        if len(set(uuids)) < len(uuids):
            idle = replace(idle, share=None, unknown=SHARED)
        if idle.unknown == TOO_FEW_STEPS:
            idle = self._earlier_idle or idle
        self.run.record_summary(gpu_idle=idle)

    def _log(self, place: _Place, states: list[GpuState]) -> None:
        rank, device = place
        for state in states:
            self.run.event("gpu_state", rank=rank, device=device, **asdict(state))
