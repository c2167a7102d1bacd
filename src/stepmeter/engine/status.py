"""The state of a run. The engine changes it, and callbacks read it through `Run`."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from stepmeter.engine.plan import Plan
from stepmeter.engine.step_sums import Value
from stepmeter.records.reward import REWARD_NAMES
from stepmeter.records.spikes import SpikeRule
from stepmeter.records.totals import Totals
from stepmeter.store import layout
from stepmeter.store.directory import RunDirectory

TRAINER = "trainer"
"""The source of the trainer's own validations."""


class Status:
    """Where training stands. `Run` explains the fields that it shows."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.directory: RunDirectory | None = None
        self.step = self.first_step = plan.step
        self.step_open = False
        self.epoch = self.completed_epochs = 0
        self.epoch_open = False
        self.has_ended = self.can_pause = False
        self.totals = Totals()
        self.earlier_seconds = 0.0
        """The wall time of earlier launches."""
        self.metrics: dict[str, float] = {}
        self.followed_metrics = set(REWARD_NAMES)
        """The scalars of which more than the latest value is needed."""
        self.unchecked_metrics: dict[str, float] = {}
        """The followed metrics that have arrived since the ranks last averaged them."""
        self.trainer_has_logged: bool | None = None
        self.bar_metrics: dict[str, None] = {}
        self.spike_rule = SpikeRule()
        self.launch_record: Callable[[bool], dict[str, Any]] = lambda between_steps: {}
        """Returns the record of this launch that a resume is checked against."""

        self.pauses: list[str] = []
        """The part of the time breakdown for each pause that is under way, the innermost last."""
        self.excluded_steps: list[range] = []
        self.is_idle = False
        """Whether a script has left a `Loop`'s batches, and not yet its `with`."""
        self.checked_in = 0.0
        """When a pause last began, ended or made progress."""
        self.validating = self.updates_in_backward = False
        self.hides_lr = False
        """Whether gradient hooks update the weights without an optimizer."""
        self.validation_batches: tuple[int, int | None] = (0, None)
        self.unheard_validators: set[str] = set()

        self.batch_size: tuple[int, float] = (0, 0)
        self.flops: list[Value] = []
        self.peak_flops: float | None = None

    @property
    def wall_seconds(self) -> float:
        return self.earlier_seconds + time.perf_counter() - self.plan.began

    def state_dict(self, early_step: int | None = None) -> dict[str, Any]:
        """The state to save. `early_step` is saved as the step, though logs and totals may lag."""
        directory, is_early = self.directory, early_step is not None
        if not self.has_ended:
            self.totals.wall_seconds = self.wall_seconds
        return {
            "format_version": layout.FORMAT_VERSION,
            "step": early_step or self.step,
            "is_early": is_early,
            "epoch": self.epoch,
            "epoch_open": self.epoch_open,
            "time": time.time(),
            "run_dir": str(directory.path if directory else self.plan.run_dir),
            "logs": directory.marks(on_disk=is_early) if directory else {},
            "totals": self.totals.state_dict(),
            "metrics": dict(self.metrics),
            "launch": self.launch_record(not (is_early or self.has_ended)),
            "recent": self.spike_rule.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step = self.first_step = state["step"]
        self.epoch, self.epoch_open = state["epoch"], state["epoch_open"]
        self.completed_epochs = self.epoch - self.epoch_open
        self.totals = Totals.from_state(state["totals"])
        self.earlier_seconds = self.totals.wall_seconds
        self.metrics.update(state["metrics"])
        self.spike_rule = SpikeRule(state["recent"])
