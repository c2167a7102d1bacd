"""Gathers a report from every rank, at fixed and infrequent steps."""

from collections.abc import Callable
from typing import Generic, TypeVar

from stepmeter.engine.callback import Callback
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.run import Run
from stepmeter.records.types import Ending

Report = TypeVar("Report")

_FIRST_STEPS = 20
_LEAST_STEPS = 200
# A gather's cost grows with the ranks, so the interval does too.
_STEPS_PER_RANK = 8


class PeriodicGather(Callback, Generic[Report]):
    """Runs the gather. Add it on all ranks or on none.

    An error on one rank only causes a warning. That rank still joins the gather, so none hangs.

    `receive` runs on rank 0, and gets `None` for a rank that had no report.
    """

    def __init__(
        self,
        run: Run,
        task: str,
        report: Callable[[], Report | None],
        receive: Callable[[list[Report | None]], None],
    ) -> None:
        self._guard = WarnOnError(run, task)
        self._report = report
        self._receive = receive
        self._due_step = run.step + _FIRST_STEPS

    def gather(self) -> None:
        report = None
        with self._guard:
            report = self._report()
        reports = self.run.ranks.gather(report)
        if self.run.rank == 0:
            with self._guard:
                self._receive(reports)

    def on_step_begin(self, run: Run) -> None:
        if run.step >= self._due_step and run.plan.world_size > 1:
            self._due_step = run.step + max(_LEAST_STEPS, _STEPS_PER_RANK * run.plan.world_size)
            self.gather()

    def on_train_end(self, ending: Ending) -> None:
        if ending.error is None or self.run.plan.world_size == 1:
            self.gather()
