"""Notices a schedule that was fitted to a number of steps that the run will never reach."""

import itertools

from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.types import Epoch, Part, Step
from stepmeter.schedules import Schedule

# Check this many steps, since a single step with extra batches may be an exception.
_TELLING_STEPS = 3
# A few batches that are skipped leave a schedule as good as complete.
_LEAST_SHARE_OF_STEPS = 0.95


def check_length_holds(run: Run, schedule: Schedule) -> None:
    """Add checks that the run will really take the number of steps that `schedule` assumes.

    With manual gradient accumulation or a short sampler, it takes fewer steps than planned.
    """
    plan = run.plan
    if not _needs_length(schedule):
        return
    if plan.assumed_micro_batches is not None:
        run.add_callback(_LengthCheck(schedule, plan.assumed_micro_batches))
    # Hugging Face turns even `max_steps` into a number of epochs.
    ends_by_epochs = plan.trainer == "transformers" or plan.steps_per_epoch is None
    if ends_by_epochs or plan.total_is_estimate or plan.assumed_micro_batches is not None:
        run.add_callback(_EpochCheck())


class _EpochCheck(Callback):
    """Warns if the first complete epoch shows that the run will have fewer steps than planned."""

    passive = True

    def on_epoch_end(self, epoch: Epoch) -> None:
        run = self.run
        if not epoch.complete:
            return
        run.remove_callback(self)
        if run.total_steps is None or run.plan.total_epochs is None:
            return
        steps = round(epoch.step / epoch.epoch * run.plan.total_epochs)
        planned = run.plan.steps_per_epoch
        is_short = planned is None or epoch.step < planned * epoch.epoch
        if is_short and steps < _LEAST_SHARE_OF_STEPS * run.total_steps:
            run.warn_once(
                f"the learning rate schedule was fitted to {run.total_steps} steps, but the epochs "
                f"are shorter than planned, so the run will end at about step {steps}. Give the "
                f"schedule total_steps={steps}, or correct the length of the loader."
            )


class _LengthCheck(Callback):
    """Checks that the first steps of a launch take no more batches each than were assumed."""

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
        # The user's code calls `backward()` itself, so it may just have skipped some batches.
        self.run.warn(fault)


def _batches_with(part: Part, step: Step) -> int:
    """Count the step's batches that ran `part`. A batch counts once, however often it did so."""
    parts = (each for each, _ in step.spans if each in (Part.DATA, part))
    return sum(each is part for each, _ in itertools.groupby(parts))


def _needs_length(schedule: Schedule) -> bool:
    try:
        schedule.resolve(None)
    except Exception:
        # A user's schedule need not expect `None` in a run whose length is known.
        return True
    return False
