"""Compares the ranks' times, to name one that holds the others up."""

from collections import deque
from statistics import median

import msgspec
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepmeter.analysis.slow_rank import PHASES, find_slow_rank
from stepmeter.analysis.verdict import LEAST_STEPS
from stepmeter.callbacks.periodic_gather import PeriodicGather
from stepmeter.engine import device
from stepmeter.engine.callback import Callback
from stepmeter.engine.clock import EventClock, HostClock, Marks
from stepmeter.engine.run import Run
from stepmeter.records.pace import Pace
from stepmeter.records.types import Ending, Part, Step, Update

_PROBE_EVERY_STEPS = 4
_PROBES_KEPT = 64

_Report = dict[str, float]


class SlowRankDetector(Callback):
    """Find the straggler: the rank that the others wait for, and the part of the step that is slow.

    It is a default callback, and does nothing in a single process. It writes a `slow_rank` event,
    and the verdict `straggler` comes from it.

    Example:
        ```python
        from stepmeter.lightning import Monitor

        monitor = Monitor(sm.Summary(), sm.SlowRankDetector(), defaults=False)
        ```
    """

    optional = True
    keeps_stop = True

    def on_train_begin(self, run: Run) -> None:
        if run.plan.world_size > 1:
            times, waits = _RankTimes(), _AllReduceWaits(run)
            run.add_callback(times)
            # Sharded ranks wait for each other in every layer.
            if not run.plan.sharded:
                run.add_callback(waits)
            gather = PeriodicGather(
                run, "comparing the ranks", lambda: times.report(waits.usual_ms()), self._compare
            )
            run.add_callback(gather)

    def _compare(self, reports: list[_Report | None]) -> None:
        ranks = [report for report in reports if report is not None]
        if len(ranks) == len(reports):
            self.run.record_summary(slow_rank=(slow := find_slow_rank(ranks, ranks[0]["step"])))
            if slow is not None:
                self.run.event("slow_rank", **msgspec.structs.asdict(slow))


class _RankTimes(Callback):
    """Tracks this rank's own step times, since after a resume `run.totals` holds rank 0's."""

    passive = True

    def __init__(self) -> None:
        self._pace = Pace()

    def on_step_end(self, step: Step) -> None:
        # Ranks leave a save or a validation at different times, which is no fault of the next step.
        if not step.follows_pause:
            self._pace.add(step)

    def report(self, all_reduce_ms: float) -> _Report | None:
        usual = self._pace.usual
        if usual.steps < LEAST_STEPS:
            return None
        report = {name: getattr(usual, name) / usual.steps for name in ("step", *PHASES)}
        report["backward"] -= all_reduce_ms
        return report


class _AllReduceWaits(Callback):
    """In some steps, times the wait for other ranks at the end of the backward pass.

    Unless that wait is subtracted, one rank's slow backward pass looks the same on all ranks.
    """

    passive = True

    def __init__(self, run: Run) -> None:
        queue = device.queue_of(run.plan.device)
        self._clock = HostClock() if queue is None else EventClock(queue)
        self._marks: dict[int, Marks] = {}
        self._waits_ms: deque[float] = deque(maxlen=_PROBES_KEPT)
        self._handle: RemovableHandle | None = None

    def usual_ms(self) -> float:
        return median(self._waits_ms) if self._waits_ms else 0.0

    def on_step_begin(self, run: Run) -> None:
        if run.step % _PROBE_EVERY_STEPS == 1 and self._handle is None:
            # The backward pass reaches the first trained weight last.
            first = next((each for each in run.model.parameters() if each.requires_grad), None)
            if first is not None:
                self._clock.marks = []
                self._handle = first.register_hook(self._gradient_ready)

    def on_before_update(self, update: Update) -> None:
        if self._handle is not None:
            self._release()
            if self._clock.marks:
                self._clock.enter(Part.OPTIMIZER)
                self._marks[self.run.step + 1] = self._clock.marks

    def on_step_end(self, step: Step) -> None:
        if marks := self._marks.pop(step.step, None):
            self._waits_ms.append(self._clock.spans(marks)[-1][1])

    def on_train_end(self, ending: Ending) -> None:
        self._release()

    def _gradient_ready(self, gradient: Tensor) -> None:
        self._clock.enter(Part.BACKWARD)

    def _release(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None
