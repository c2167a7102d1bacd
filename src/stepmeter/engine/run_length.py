"""Refuses a schedule that was fitted to a number of steps that the run will never reach."""

import itertools

from stepmeter.engine.guard import attach, detach
from stepmeter.engine.run import Run
from stepmeter.records.types import Part, Step
from stepmeter.schedules import Schedule

# One long step may be an exception.
_TELLING_STEPS = 3


def check_length_holds(run: Run, schedule: Schedule) -> None:
    """Code that accumulates by hand takes fewer steps than the data's length suggests."""
    assumed, first_step = run.plan.assumed_micro_batches, run.step + 1
    if assumed is None or not _needs_length(schedule):
        return

    def check(step: Step) -> None:
        trained = _batches_with(Part.BACKWARD, step)
        taken = trained or _batches_with(Part.FORWARD, step)
        if taken > assumed and step.step < first_step + _TELLING_STEPS - 1:
            return
        detach(run, "passive_step_end", check)
        if taken <= assumed:
            return
        fault = (
            f"{schedule} was fitted to the run's length at {assumed} batch(es) a step, but each "
            f"step takes {taken}, so it would never reach its end. Give it total_steps, or set "
            "the run's length in steps."
        )
        if trained:
            raise ValueError(fault)
        # The code calls `backward()` itself, so it may only have passed over some batches.
        run.warn(fault)

    attach(run, "passive_step_end", check)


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
