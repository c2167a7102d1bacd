"""Measures one rank's GPU idle time over the steady steps."""

import copy
import math
from collections.abc import Sequence
from statistics import fmean

from stepmeter.callbacks.gpu_idle.sync_finder import LAST_WATCHED_STEP, SyncFinder
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.hardware.nvml import Gpu, GpuPoller
from stepmeter.hardware.utilization import (
    MOST_WAITING_SAMPLES,
    SAMPLE_SECONDS,
    TOO_FEW_STEPS,
    SampleReader,
    Utilization,
)
from stepmeter.records.gpu_idle import GpuIdle, QueueTimes
from stepmeter.records.pace import OPENING_STEPS, Pace
from stepmeter.records.types import Ending, Step


class IdleMeter(Callback):
    """Measures idle time, without warm-up, profiled steps and steps around a validation or save."""

    optional = True
    passive = True

    def __init__(self, run: Run, gpus: Sequence[Gpu]) -> None:
        self._utilizations = [Utilization(gpu) for gpu in gpus]
        self._pollers = [
            GpuPoller(gpu, SAMPLE_SECONDS, MOST_WAITING_SAMPLES, SampleReader()) for gpu in gpus
        ]
        self._queue = QueueTimes()
        self._opening: list[Step] | None = []
        """The first steps, until it is known which of them are warm-up."""
        self._steady_since, self._steady_until = math.inf, -math.inf
        self._syncs = SyncFinder()
        run.add_callback(self._syncs)
        for poller in self._pollers:
            poller.start()

    def on_step_end(self, step: Step) -> None:
        if self._opening is None:
            self._add(step)
            return
        self._opening.append(step)
        if len(self._opening) == OPENING_STEPS:
            self._end_opening()

    def on_refresh(self) -> None:
        if self._opening is None:
            self._count_samples()

    def on_train_end(self, ending: Ending) -> None:
        for poller in self._pollers:
            poller.stop()
        self._end_opening()

    def report(self) -> GpuIdle:
        self.on_refresh()
        queue, each_gpu = self._queue, self._utilizations
        step_seconds = queue.step_ms / max(queue.steps, 1) / 1e3
        reasons = (each.why_unknown(step_seconds) for each in each_gpu)
        unknown = TOO_FEW_STEPS if self._opening is not None else next(filter(None, reasons), None)
        return GpuIdle(
            None if unknown else fmean(each.idle_share() for each in each_gpu),
            unknown,
            min(each.seconds for each in each_gpu),
            self.run.rank,
            self.run.plan.world_size,
            len(each_gpu),
            copy.deepcopy(queue),
            self._syncs.found,
        )

    def _end_opening(self) -> None:
        steps, self._opening, pace = self._opening or [], None, Pace()
        for step in steps:
            pace.add(step)
        warm_up = max(pace.warmup.steps, LAST_WATCHED_STEP)
        for count, step in enumerate(steps, 1):
            self._add(step, is_warm_up=count <= warm_up)

    def _add(self, step: Step, is_warm_up: bool = False) -> None:
        if is_warm_up or step.excluded or step.follows_pause:
            self._count_samples()
            self._steady_since = step.time
        else:
            self._queue.add(step)
        self._steady_until = step.time

    def _count_samples(self) -> None:
        for poller, utilization in zip(self._pollers, self._utilizations, strict=True):
            utilization.add(poller.take())
            utilization.count(self._steady_since, self._steady_until)
