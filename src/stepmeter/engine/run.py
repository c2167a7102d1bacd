"""A run as its callbacks see it, and what they can ask of it."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from stepmeter.engine.adapter import Adapter, Plan
from stepmeter.engine.callback import Callback
from stepmeter.engine.console import Console, Verbosity
from stepmeter.engine.counting import Counting
from stepmeter.engine.hooks import Hooks
from stepmeter.engine.learning_rates import LearningRates
from stepmeter.engine.ranks import Ranks
from stepmeter.engine.scalars import Scalars
from stepmeter.engine.step_sums import Value
from stepmeter.logging import get_logger
from stepmeter.records.totals import Totals
from stepmeter.store.directory import RunDirectory
from stepmeter.store.secrets import hide_secrets

_log = get_logger(__name__)


class PhaseSpan(NamedTuple):
    name: str
    steps_before: int
    steps: int | None


class Run:
    def __init__(
        self,
        plan: Plan,
        adapter: Adapter,
        callbacks: Sequence[Callback],
        counting: Counting,
        verbosity: Verbosity,
        ranks: Ranks,
        scalars: Scalars,
    ) -> None:
        self.plan = plan
        self.adapter = adapter
        self.callbacks = callbacks
        self.counting = counting
        self.ranks = ranks
        self.console = Console(verbosity if plan.rank == 0 else "silent")
        self.hooks = Hooks(callbacks, self.warn)
        self.rates = LearningRates(plan, adapter)
        self.directory: RunDirectory | None = None
        """Open on rank 0 only."""

        self.step = plan.step
        """Steps completed so far. Records can be behind it."""
        self.epoch = 0
        self.epoch_open = False
        """Whether `epoch` has begun and not ended."""
        self.completed_epochs = 0
        self.phase: PhaseSpan | None = None
        self.totals = Totals()
        """Sums over the steps that have been delivered."""
        self.metrics: dict[str, float] = {}
        """The latest value of every validation metric and recorded scalar."""
        self.bar_metrics: dict[str, None] = {}
        """The names, in order, that the user wants on the progress bar."""

        self.validating = False
        self.validation_batches: tuple[int, int | None] = (0, None)
        """The running validation's batches so far, and in all."""
        self.unheard_validators: set[str] = set()
        """Sources of validation that have not reported yet in this attempt."""

        self.count_flops: Callable[[int, int, Any], Value | None] | None = None
        """A micro-batch's FLOPs from its rows, its positions and itself."""
        self.take_flops: Callable[[], list[Value]] | None = None
        """What to add to those as the step closes, when it is known what ran. NaN is unknown."""
        self.peak_flops: float | None = None
        """Of all ranks together."""

        self.stop_reasons: list[str] = []
        """Why this rank's callbacks want to stop, or why the ranks agreed to."""
        self.save_wanted = False
        self.earlier_seconds = 0.0
        """The wall time of earlier attempts."""
        self._scalars = scalars
        self._warnings: set[str] = set()

    @property
    def model(self) -> nn.Module:
        return self.plan.model

    @property
    def dir(self) -> Path:
        return self.plan.run_dir if self.directory is None else self.directory.path

    @property
    def rank(self) -> int:
        return self.plan.rank

    @property
    def total_steps(self) -> int | None:
        return self.plan.total_steps

    @property
    def wall_seconds(self) -> float:
        return self.earlier_seconds + time.perf_counter() - self.plan.began

    @property
    def may_stop(self) -> bool:
        """Whether the trainer's minimum steps and epochs are behind us."""
        return self.step >= self.plan.min_steps and self.completed_epochs >= self.plan.min_epochs

    def request_stop(self, reason: str = "a callback asked to stop") -> None:
        """Stop all ranks at one step, as soon as `may_stop`."""
        if (reason := hide_secrets(str(reason))) not in self.stop_reasons:
            self.stop_reasons.append(reason)

    def withdraw_stop(self, reason: str) -> None:
        """Take back a request that is still waiting for `may_stop`."""
        if (reason := hide_secrets(str(reason))) in self.stop_reasons:
            self.stop_reasons.remove(reason)

    def request_save(self) -> None:
        """Have `Checkpoint` save on all ranks at one step."""
        self.save_wanted = True

    def record(self, name: str, value: Any) -> None:
        self._scalars.record(name, value)

    def validation_batch(self, total: int | None) -> None:
        """Count a batch of the running validation, which has `total` of them."""
        self.validation_batches = (self.validation_batches[0] + 1, total)
        for hook in self.hooks.refresh:
            hook()

    def event(self, kind: str, /, **fields: Any) -> None:
        _log.debug("step %d: %s %s", self.step, kind, fields)
        event = {"kind": kind, "time": time.time(), "step": self.step, **fields}
        for hook in self.hooks.event:
            hook(event)

    def message(self, text: str) -> None:
        self.console.print(text)
        self.event("message", text=text)

    def warn(self, text: str) -> None:
        self.console.warn(text)
        self.event("warning", text=text)

    def warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self.warn(text)
