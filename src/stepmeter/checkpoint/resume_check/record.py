"""What a checkpoint holds about its launch, for a resume to compare with."""

import contextlib
from collections.abc import Callable
from functools import cache
from typing import Any

from stepmeter.checkpoint.resume_check.attributes import Attributes
from stepmeter.checkpoint.resume_check.given import GivenSettings
from stepmeter.checkpoint.resume_check.parameters import sample_state, trained_flags
from stepmeter.checkpoint.resume_check.settings import Settings, kernels
from stepmeter.engine.run import Run
from stepmeter.schedules import Schedule


class LaunchRecord:
    """Collects the record. Any part that cannot be read is left out, and so is not checked."""

    def __init__(self, run: Run, given: GivenSettings) -> None:
        self._run = run
        self.given = given
        self.holding = dict(given.values)
        """The settings in effect: the script's, except where a checkpoint's value overrides one."""
        self.schedule: Schedule | None = None
        """The stepmeter schedule that sets the learning rate."""
        self.unfinished: dict[str, Any] | None = None
        """The checkpoint whose later rows this launch has yet to repeat."""
        self.settings: Settings | None = None
        self.attributes: Attributes | None = None
        with contextlib.suppress(Exception):
            # With a Checkpoint, `DataOrder` already reports a change in the number of ranks.
            self.settings = Settings(run.plan, run.trainer.describe(), run.trainer.state is None)
        with contextlib.suppress(Exception):
            self.attributes = None if run.plan.sharded else Attributes(run.plan)

    def state_dict(self, between_steps: bool) -> dict[str, Any]:
        """Return the record. Inside a step or after an error, it reads neither model nor device."""
        plan = self._run.plan
        state = {
            "kernels": kernels(plan),
            "length": plan.total_steps,
            "given": dict(self.holding),
            "unfinished": self.unfinished,
        }
        parts: dict[str, Callable[[], Any]] = {"next_lr": self.next_lr}
        if self.settings is not None:
            parts["settings"] = self.settings.read
        named = cache(lambda: list(plan.model.named_parameters()))
        if between_steps:
            parts["trained"] = lambda: trained_flags(parameter for _, parameter in named())
        if between_steps and self.attributes is not None:
            parts["parameters"] = lambda: sample_state(plan, named())
            parts["attributes"] = self.attributes.sample
        for name, read in parts.items():
            with contextlib.suppress(Exception):
                state[name] = read()
        return state

    def next_lr(self) -> float | None:
        return None if self.schedule is None else float(self.schedule(self._run.step))
