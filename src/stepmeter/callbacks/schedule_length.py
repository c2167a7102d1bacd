"""Refuses a schedule that was fitted to a number of steps that the run will never reach."""

import itertools

from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.types import Part, Step
from stepmeter.schedules import Schedule

# One long step may be an exception.
_TELLING_STEPS = 3


def check_length_holds(run: Run, schedule: Schedule) -> None:
    """Code that accumulates by hand takes fewer steps than the data's length suggests."""
    if (assumed := run.plan.assumed_micro_batches) is not None and _needs_length(schedule):
        run.add_callback(_LengthCheck(schedule, assumed))


class _LengthCheck(Callback):
    """Looks at the first steps of a launch."""

    passive = True

    def __init__(self, schedule: Schedule, assumed_batches: int) -> None:
        self._schedule = schedule
        self._assumed = assumed_batches

    def on_step_end(self, step: Step) -> None:
        trained = _batches_with(Part.BACKWARD, step)
        taken = trained or _batches_with(Part.FORWARD, step)
        if taken > self._assumed and step.step < self.run.first_step + _TELLING_STEPS:
            return
        self.run.remove_callback(self)
        if taken <= self._assumed:
            return
        fault = (
            f"{self._schedule} was fitted to the run's length at {self._assumed} batch(es) a step, "
            f"but each step takes {taken}, so it would never reach its end. Give it total_steps, "
            "or set the run's length in steps."
        )
        if trained:
            raise ValueError(fault)
        # The code calls `backward()` itself, so it may only have passed over some batches.
        self.run.warn(fault)


def _batches_with(part: Part, step: Step) -> int:
    """A batch begins with its data, and may then go forward and backward any number of times."""
    parts = (each for each, _ in step.spans if each in (Part.DATA, part))
    return sum(each is part for each, _ in itertools.groupby(parts))


def _needs_length(schedule: Schedule) -> bool:
    try:
        schedule.resolve(None)
    except Exception:
        # A user's schedule need not expect `None` in a run whose length is known.
        return True
    return False
