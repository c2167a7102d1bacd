"""Compares the ranks' times, to name one that holds the others up."""

from collections import deque
from statistics import median

import msgspec
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from stepmeter.analysis.slow_rank import PHASES, find_slow_rank
from stepmeter.analysis.verdict import LEAST_STEPS
from stepmeter.engine import device
from stepmeter.engine.clock import EventClock, HostClock, Marks
from stepmeter.engine.gathering import PeriodicGather
from stepmeter.engine.guard import attach, detach
from stepmeter.engine.run import Run
from stepmeter.records.pace import Pace
from stepmeter.records.types import Ending, Part, Step

_PROBE_EVERY_STEPS = 4
_PROBES_KEPT = 64

_Report = dict[str, float]


class SlowRankDetector:
    def __init__(self, run: Run) -> None:
        self._run = run
        # Not the run's: after a resume every rank holds rank 0's totals.
        self._pace = Pace()
        attach(run, "passive_step_end", self._add)
        PeriodicGather(run, "comparing the ranks", self._report, self._compare)
        self._waits = _AllReduceWaits(run)

    def _add(self, step: Step) -> None:
        # Ranks leave a save or a validation at different times, which is no fault of the next step.
        if all(part is not Part.PAUSE for part, _ in step.spans):
            self._pace.add(step)

    def _report(self) -> _Report | None:
        usual = self._pace.usual
        if usual.steps < LEAST_STEPS:
            return None
        report = {name: getattr(usual, name) / usual.steps for name in ("step", *PHASES)}
        report["backward"] -= self._waits.usual_ms()
        return report

    def _compare(self, reports: list[_Report | None]) -> None:
        ranks = [report for report in reports if report is not None]
        if len(ranks) == len(reports):
            slow = self._run.totals.slow_rank = find_slow_rank(ranks, ranks[0]["step"])
            if slow is not None:
                self._run.event("slow_rank", **msgspec.structs.asdict(slow))


class _AllReduceWaits:
    """Times, in some steps, the end of the backward pass that only waits for other ranks.

    Without that a slow backward pass would look the same on all ranks.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        queue = device.queue_of(run.plan.device)
        self._clock = HostClock() if queue is None else EventClock(queue)
        self._marks: dict[int, Marks] = {}
        self._waits_ms: deque[float] = deque(maxlen=_PROBES_KEPT)
        self._handle: RemovableHandle | None = None
        # Sharded ranks wait for each other in every layer.
        if not run.plan.sharded:
            attach(run, "step_begin", self._begin)
            attach(run, "passive_step_end", self._read)
            attach(run, "train_end", self._release)

    def usual_ms(self) -> float:
        return median(self._waits_ms) if self._waits_ms else 0.0

    def _begin(self, run: Run) -> None:
        if run.step % _PROBE_EVERY_STEPS == 1 and self._handle is None:
            # The backward pass reaches the first trained weight last.
            first = next((each for each in run.model.parameters() if each.requires_grad), None)
            if first is not None:
                self._clock.marks = []
                self._handle = first.register_hook(self._gradient_ready)
                attach(run, "before_update", self._end)

    def _gradient_ready(self, gradient: Tensor) -> None:
        self._clock.enter(Part.BACKWARD)

    def _end(self, update: object) -> None:
        self._release()
        if self._clock.marks:
            self._clock.enter(Part.OPTIMIZER)
            self._marks[self._run.step + 1] = self._clock.marks

    def _release(self, ending: Ending | None = None) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None
            detach(self._run, "before_update", self._end)

    def _read(self, step: Step) -> None:
        if marks := self._marks.pop(step.step, None):
            self._waits_ms.append(self._clock.spans(marks)[-1][1])
