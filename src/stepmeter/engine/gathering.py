"""Gathers a report from every rank, at fixed and infrequent steps."""

from collections.abc import Callable
from typing import Generic, TypeVar

from stepmeter.engine.guard import WarnOnError, attach
from stepmeter.engine.run import Run
from stepmeter.records.types import Ending

Report = TypeVar("Report")

_FIRST_STEPS = 20
_LEAST_STEPS = 200
# A gather's cost grows with the ranks, so the interval does too.
_STEPS_PER_RANK = 8


class PeriodicGather(Generic[Report]):
    """Make it on all ranks or on none. It goes on, whatever fails on one, so that none hangs.

    `receive` runs on rank 0, and gets `None` for a rank that had no report.
    """

    def __init__(
        self,
        run: Run,
        task: str,
        report: Callable[[], Report | None],
        receive: Callable[[list[Report | None]], None],
    ) -> None:
        self._run = run
        self._guard = WarnOnError(run, task)
        self._report = report
        self._receive = receive
        self._due_step = run.step + _FIRST_STEPS
        attach(run, "train_end", self._at_end)
        if run.plan.world_size > 1:
            attach(run, "step_begin", self._at_step)

    def gather(self) -> None:
        report = None
        with self._guard:
            report = self._report()
        reports = self._run.ranks.gather(report)
        if self._run.rank == 0:
            with self._guard:
                self._receive(reports)

    def _at_step(self, run: Run) -> None:
        if run.step >= self._due_step:
            self._due_step = run.step + max(_LEAST_STEPS, _STEPS_PER_RANK * run.plan.world_size)
            self.gather()

    def _at_end(self, ending: Ending) -> None:
        if ending.error is None or self._run.plan.world_size == 1:
            self.gather()
