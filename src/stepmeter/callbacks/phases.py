"""Named stages of a run."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stepmeter.callbacks.schedule_length import check_length_holds
from stepmeter.checks import check_count
from stepmeter.engine.callback import Callback
from stepmeter.engine.plan import Plan
from stepmeter.engine.run import Run
from stepmeter.schedules import Schedule
from stepmeter.text import join


@dataclass(frozen=True)
class Phase:
    """One stage of a run, such as training only the head. Pass it to `Phases`.

    Args:
        name: The phase's name in the console, the progress bar and the event log.
        steps: The phase's length in optimizer steps.
        epochs: The phase's length in epochs. Pass either this or `steps`.
        schedule: The learning rate schedule for this phase. It counts steps from the phase's start.

    Example:
        ```python
        warm_up = sm.Phase("head only", steps=200, schedule=sm.schedules.Constant(1e-3))
        ```
    """

    name: str
    steps: int | None = None
    epochs: int | None = None
    schedule: Schedule | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError(f"A phase's name must be a non-empty string; got {self.name!r}")
        if (self.steps is None) == (self.epochs is None):
            raise ValueError(f"Give phase {self.name!r} either steps= or epochs=")
        unit = "steps" if self.epochs is None else "epochs"
        check_count(unit, getattr(self, unit))
        if self.schedule is not None and not isinstance(self.schedule, Schedule):
            raise TypeError(
                f"The schedule of phase {self.name!r} must come from sm.schedules, and "
                f"ReduceOnPlateau goes in a LearningRateScheduler; got {self.schedule!r}"
            )


class Phases(Callback):
    """Split a run into stages, each with its own learning rate schedule or frozen layers.

    Args:
        phases: The stages, in order. Their lengths must add up to the length of the run.
        on_enter: Called as `on_enter(phase, model, optimizer)` before a phase's first step, and
            again when a run resumes inside it.

    Example:
        ```python
        def unfreeze(phase, model, optimizer):
            model.encoder.requires_grad_(phase.name == "all")

        phases = sm.Phases(sm.Phase("head", epochs=1), sm.Phase("all", epochs=3), on_enter=unfreeze)
        ```
    """

    def __init__(self, *phases: Phase, on_enter: Callable[[Phase, Any, Any], object] | None = None):
        if not phases or not all(isinstance(phase, Phase) for phase in phases):
            raise TypeError(
                'Phases takes one or more phases, as in Phases(sm.Phase("warm", steps=100), '
                f'sm.Phase("main", steps=900)); got {phases!r}'
            )
        if len({phase.name for phase in phases}) < len(phases):
            raise ValueError(f"Each phase needs its own name; got {[p.name for p in phases]}")
        if on_enter is not None and not callable(on_enter):
            raise TypeError(
                f"on_enter must be a function (phase, model, optimizer); got {on_enter!r}"
            )
        self.phases = phases
        self.on_enter = on_enter
        self._index = self._steps_before = 0

    def on_train_begin(self, run: Run) -> None:
        self._lengths = [_steps_of(phase, run.plan) for phase in self.phases]
        _check_total(self.phases, self._lengths, run.plan)
        # An epoch's steps are only an estimate: a module may step less often than it is called.
        self._by_epoch = all(phase.epochs for phase in self.phases)
        spans = [phase.epochs for phase in self.phases] if self._by_epoch else self._lengths
        self._ends = list(itertools.accumulate(span or 0 for span in spans))
        self._schedules = [
            phase.schedule and phase.schedule.resolve(length)
            for phase, length in zip(self.phases, self._lengths, strict=True)
        ]
        for phase in self.phases:
            if phase.schedule is not None:
                run.request_schedule(None, f"the schedule of phase {phase.name!r}", after_steps=0)
                check_length_holds(run, phase.schedule)
        self._leave_at: float = 0

    def on_epoch_begin(self, run: Run) -> None:
        self.on_step_begin(run)

    def on_step_begin(self, run: Run) -> None:
        done = run.epoch - 1 if self._by_epoch else run.step
        if done >= self._leave_at:
            self._enter(run, sum(done >= end for end in self._ends[:-1]))

    def state_dict(self) -> dict[str, Any]:
        return {"index": self._index, "steps_before": self._steps_before}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._index, self._steps_before = state["index"], state["steps_before"]

    def _enter(self, run: Run, index: int) -> None:
        begins_unseen = not self._leave_at and run.plan.state is None and None not in self._lengths
        if not self._by_epoch or begins_unseen:
            self._steps_before = min(run.step, sum(n or 0 for n in self._lengths[:index]))
        elif index != self._index:
            self._steps_before = run.step
        self._index = index
        self._leave_at = self._ends[index] if index + 1 < len(self._ends) else float("inf")
        phase, schedule = self.phases[index], self._schedules[index]
        if any(self._schedules):
            run.request_schedule(schedule, "Phases", self._steps_before)
        length = f"{phase.steps} steps" if phase.steps else f"{phase.epochs} epochs"
        title = f"Phase {index + 1}/{len(self.phases)}: {phase.name}"
        run.console.print(f"=== {join([title, length, f'from step {run.step + 1}'])} ===")
        place = {"index": index + 1, "first_step": self._steps_before + 1}
        run.event("phase", name=phase.name, **place, steps=self._lengths[index])
        if self.on_enter is not None:
            optimizers = run.plan.optimizers
            self.on_enter(phase, run.model, optimizers[0] if len(optimizers) == 1 else optimizers)


def _steps_of(phase: Phase, plan: Plan) -> int | None:
    if phase.epochs is None:
        return phase.steps
    return plan.steps_per_epoch and phase.epochs * plan.steps_per_epoch


def _check_total(phases: tuple[Phase, ...], lengths: list[int | None], plan: Plan) -> None:
    """The phases must fill the run: in steps, or in epochs if an epoch's length is unknown."""
    unit, total = "steps", plan.total_steps
    if None in lengths:
        unit, total, lengths = "epochs", plan.total_epochs, [phase.epochs for phase in phases]
    if total is None or None in lengths:
        raise ValueError(
            "Phases must add up to the run's length, which the trainer does not know in "
            f"{unit}. Set its maximum steps, and give every phase in steps."
        )
    if (length := sum(n or 0 for n in lengths)) != total:
        parts = " + ".join(f"{n} ({phase.name})" for phase, n in zip(phases, lengths, strict=True))
        raise ValueError(
            f"The phases add up to {parts} = {length} {unit}, but the run has {total}. Change "
            "a phase's length, or the run's."
        )
