"""Gives each micro-batch its FLOPs once it has run, and chooses which ones to count."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from stepmeter.engine.run import Run
from stepmeter.engine.step_sums import Value
from stepmeter.mfu.counting_pass import CountingPass, autograd_nodes
from stepmeter.mfu.description import FlopDescription
from stepmeter.mfu.estimator import FlopEstimator, Kind, MicroBatch
from stepmeter.mfu.observer import OperatorObserver

COUNTS_IN_A_ROW = 5
"""Counting this many micro-batches in a row finds work done on every n-th one, up to this n."""
_MAX_COUNTS = 48
_SHORT_RUN_STEPS = COUNTS_IN_A_ROW + 1
"""In a run this short, every step would be slowed by counting."""


class StepFlops:
    """Schedules operator counts, for one set of trainable weights.

    `begin` and `end` go around each micro-batch. The first `initial_counts` are counted, after one
    for warm-up unless the run is short, and later ones where the estimator has no answer.
    `on_description` gets the first breakdown of each method; `on_unknown` gets the reason once
    no further count can help.
    """

    def __init__(
        self,
        run: Run,
        estimator: FlopEstimator,
        initial_counts: int,
        on_description: Callable[[FlopDescription, OperatorObserver], None],
        on_unknown: Callable[[str], None],
    ) -> None:
        self._run = run
        self._estimator = estimator
        self._on_description = on_description
        self._on_unknown = on_unknown
        self._micro: MicroBatch
        self._predicted: Value | None = None
        self._pass: CountingPass | None = None
        self._through_updates = False
        self._index = self._counts = self._nodes_before = 0
        self._is_short = (run.total_steps or math.inf) - run.plan.step <= _SHORT_RUN_STEPS
        self._scheduled = set(range(1, initial_counts + (1 if self._is_short else 2)))
        self._last_kind: Kind = (0, 0)
        self._last_kind_by_samples: dict[int, Kind] = {}
        self._expects_last_kind = False
        self._missed_at: dict[Kind, int] = {}

    def can_count(self) -> bool:
        """Whether another count is allowed, and could help."""
        return self._counts < _MAX_COUNTS and self._estimator.unknown_reason is None

    def begin(self, samples: int, positions: int, batch: Any) -> None:
        """Read the batch, and start counting if that is scheduled or its FLOPs are unknown."""
        self._index += 1
        counted = self._index in self._scheduled and self.can_count()
        self._micro = micro = self._estimator.read(samples, positions, batch, counted)
        self._predicted = None
        if micro.sizes and self._expects_last_kind and not counted:
            # A short last batch can be of another kind than its neighbours.
            micro.kind = self._last_kind_by_samples.get(samples, self._last_kind)
            self._predicted = self._estimator.flops(micro)
            counted = self._predicted is None and self.can_count()
        if counted:
            if isinstance(batch, Mapping):
                micro.batch = dict(batch)  # The step may pop its labels.
            self._counts += 1
            self._pass = CountingPass(self._run, self._through_updates)
        self._nodes_before = autograd_nodes()

    def end(self, stepped: int) -> Value:
        """The micro-batch's FLOPs, or NaN. `stepped` has a bit for each optimizer that stepped."""
        micro, kind = self._micro, (autograd_nodes() - self._nodes_before, stepped)
        flops = self._predicted if kind == micro.kind else None
        micro.kind = kind
        if self._pass is not None:
            flops = self._finish_count(self._pass, micro)
        elif flops is None and (flops := self._estimator.flops(micro)) is None:
            self._schedule_count(kind)
        micro.batch = None
        if micro.sizes:
            self._expects_last_kind = flops is None or kind == self._last_kind
            self._last_kind = self._last_kind_by_samples[micro.samples] = kind
        return math.nan if flops is None else flops

    def _finish_count(self, count: CountingPass, micro: MicroBatch) -> Value | None:
        estimator, self._pass = self._estimator, None
        count.finish()
        if count.missed_passes:
            self._through_updates = True
            self._scheduled.add(max(self._scheduled) + 1)
            return None
        flops = estimator.learn(micro, count.observer)
        if self._index == 1 and not self._is_short:
            estimator.reset()  # A first batch often does more, such as drawing samples to log.
            return None
        if description := estimator.describe_once(micro):
            self._on_description(description, count.observer)
        if estimator.unknown_reason:
            self._on_unknown(estimator.unknown_reason)
        # Counting slows a step, so its MFU would be low. A short run has no other steps to use.
        return flops if self._is_short else None

    def _schedule_count(self, kind: Kind) -> None:
        """Schedule a count for a `kind` whose FLOPs were unknown.

        Its second occurrence shows its period, if it has one.
        """
        index = self._index
        if not self.can_count():
            reason = self._estimator.unknown_reason
            self._on_unknown(reason or "the FLOPs cannot be predicted from the batch's shape")
            return
        if (before := self._missed_at.get(kind)) is None:
            self._scheduled.update(range(index + 1, index + COUNTS_IN_A_ROW + 1))
        else:
            self._scheduled.add(2 * index - before)
        self._missed_at[kind] = index
