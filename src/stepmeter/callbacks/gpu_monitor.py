"""Records the model and state of every rank's GPU, its energy, and whether it was held back."""

import math
import time
from collections import defaultdict, deque
from typing import NamedTuple

from msgspec.structs import asdict

from stepmeter.analysis.summary_text import row
from stepmeter.callbacks.periodic_gather import PeriodicGather
from stepmeter.checks import check_number
from stepmeter.engine.callback import Callback
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.run import Run
from stepmeter.hardware.nvml import Gpu, GpuModel, GpuPoller, GpuState, open_gpu
from stepmeter.records.totals import Throttling
from stepmeter.records.types import Ending
from stepmeter.text import join, size

_LONGEST_POLL_SECONDS = 2.0
_TOTALS_SECONDS = 10.0
_RANKS_AT_FULL_RATE = 8
_MOST_UNSENT_STATES = 1024
_LEAST_BUSY_SAMPLES = 3
_LEAST_SLOWDOWN = 0.05
# Under full load a healthy GPU sits at its power cap, well below its highest clock.
_LOWEST_HEALTHY_CLOCK = 0.6


class GpuMonitor(Callback):
    """GPU telemetry through NVML. Without an NVIDIA GPU and its driver it does nothing.

    Args:
        every_seconds: The time between a GPU's records. Beyond 8 ranks it grows in proportion.

    Example:
        ```python
        gpu_monitor = sm.GpuMonitor(every_seconds=60)
        ```
    """

    optional = True

    def __init__(self, every_seconds: float = 10.0) -> None:
        self.every_seconds = check_number("every_seconds", every_seconds)

    def on_train_begin(self, run: Run) -> None:
        sampler = None
        with WarnOnError(run, "opening the GPU's telemetry"):
            if (gpu := open_gpu(run.plan.device)) is not None:
                scale = max(run.plan.world_size / _RANKS_AT_FULL_RATE, 1)
                sampler = _Sampler(gpu, self.every_seconds * scale)
                run.add_callback(sampler)
        models = run.ranks.gather(sampler.gpu.model if sampler else None)
        if any(models):
            telemetry = _Telemetry(run, sampler, models)
            run.add_callback(telemetry)
            telemetry.announce()


class _Report(NamedTuple):
    """What a rank sends of its GPU."""

    states: list[GpuState]
    energy_joules: float | None
    slowdown: float
    reason: str


class _Sampler(Callback):
    """One rank's GPU: every sample counts towards its slowdown, and some are kept for the log."""

    def __init__(self, gpu: Gpu, log_seconds: float) -> None:
        self.gpu = gpu
        self._log_seconds = log_seconds
        self._logged = -math.inf
        self._unsent: deque[GpuState] = deque(maxlen=_MOST_UNSENT_STATES)
        self._busy_samples = 0
        self._lost_clock: dict[str, float] = defaultdict(float)
        poll_seconds = min(log_seconds, _LONGEST_POLL_SECONDS)
        self._poller = GpuPoller(gpu, poll_seconds)
        self._poller.start()

    def read(self) -> None:
        for state in self._poller.take():
            if state.time - self._logged >= self._log_seconds:
                self._logged = state.time
                self._unsent.append(state)
            clock, highest = state.sm_clock_mhz, state.max_sm_clock_mhz
            if clock and highest and state.throttle not in (None, "idle"):
                self._busy_samples += 1
                is_low = state.throttle != "none" and clock < _LOWEST_HEALTHY_CLOCK * highest
                if state.throttle == "thermal" or is_low:
                    self._lost_clock[str(state.throttle)] += max(1 - clock / highest, 0)

    def take_states(self) -> list[GpuState]:
        self.read()
        states = list(self._unsent)
        self._unsent.clear()
        return states

    def report(self) -> _Report:
        states = self.take_states()
        slowdown, reason = 0.0, "none"
        if self._lost_clock and self._busy_samples >= _LEAST_BUSY_SAMPLES:
            slowdown = sum(self._lost_clock.values()) / self._busy_samples
            reason = max(self._lost_clock, key=self._lost_clock.__getitem__)
        return _Report(states, self.gpu.energy_joules(), slowdown, reason)

    def stop(self) -> None:
        self._poller.stop()

    def on_train_end(self, ending: Ending) -> None:
        self.stop()
        self.gpu.close()


class _Telemetry(Callback):
    """Brings the samples of all ranks to rank 0's event log and totals."""

    def __init__(self, run: Run, sampler: _Sampler | None, models: list[GpuModel | None]) -> None:
        self._sampler = sampler
        self._models = models
        self._guard = WarnOnError(run, "GPU telemetry")
        self._gathered = time.monotonic()
        totals = run.totals
        self._earlier_joules = totals.energy_joules or 0.0
        self._unmetered_units = totals.units.amount - totals.energy_units
        self._gather = PeriodicGather(run, "GPU telemetry", self._report, self._receive)
        run.add_callback(self._gather)

    def on_train_end(self, ending: Ending) -> None:
        if self._sampler is not None:
            # Before the last gather, which then has the sample that is under way.
            self._sampler.stop()

    def announce(self) -> None:
        for rank, model in enumerate(self._models):
            if model is not None:
                self.run.event("gpu_model", rank=rank, **asdict(model))
                fields = [model.name, size(model.memory_bytes), f"{model.sm_count} SMs"]
                fields += [f"driver {model.driver_version}", f"CUDA {model.runtime_version}"]
                self.run.console.print(row(f"GPU {rank}", join(fields)), "verbose")

    def on_refresh(self) -> None:
        if self._sampler is None:
            return
        with self._guard:
            if self.run.rank:
                self._sampler.read()
            else:
                self._log(0, self._sampler.take_states())
        if self.run.plan.world_size == 1 and time.monotonic() - self._gathered > _TOTALS_SECONDS:
            self._gathered = time.monotonic()
            self._gather.gather()

    def _report(self) -> _Report | None:
        return self._sampler.report() if self._sampler else None

    def _receive(self, reports: list[_Report | None]) -> None:
        found = [(rank, report) for rank, report in enumerate(reports) if report is not None]
        for rank, report in found:
            self._log(rank, report.states)
        # Ranks that share a GPU read the same counter.
        by_gpu = {
            model and model.uuid: report and report.energy_joules
            for model, report in zip(self._models, reports, strict=True)
        }
        if None not in by_gpu.values():
            self.run.record_summary(
                energy_joules=self._earlier_joules + sum(filter(None, by_gpu.values())),
                energy_units=self.run.totals.units.amount - self._unmetered_units,
            )
        held_back = [Throttling(rank, report.reason, report.slowdown) for rank, report in found]
        worst = max(held_back, key=lambda each: each.slowdown, default=None)
        is_throttled = worst is not None and worst.slowdown >= _LEAST_SLOWDOWN
        self.run.record_summary(throttling=worst if is_throttled else None)

    def _log(self, rank: int, states: list[GpuState]) -> None:
        for state in states:
            self.run.event("gpu_state", rank=rank, **asdict(state))
