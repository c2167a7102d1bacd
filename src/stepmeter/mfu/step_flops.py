"""Gives each micro-batch its FLOPs once it has run, and chooses which ones to watch."""

import math
from collections.abc import Callable
from typing import Any

from stepmeter.engine.run import Run
from stepmeter.engine.step_sums import Value
from stepmeter.mfu.counting_pass import CountingPass, autograd_nodes
from stepmeter.mfu.description import FlopDescription
from stepmeter.mfu.evidence import Evidence, Kind, MicroBatch
from stepmeter.mfu.observer import OperatorObserver

IN_A_ROW = 5
"""Watching so many micro-batches meets whatever a step does on every n-th one, up to this n."""
_MOST_WATCHED = 48
_SHORT_RUN_STEPS = IN_A_ROW + 1
"""A run of so few steps would have none left that was not watched."""


class StepFlops:
    """For one choice of trained weights. `begin` and `end` go around each micro-batch."""

    def __init__(
        self,
        run: Run,
        evidence: Evidence,
        first_watched: int,
        described: Callable[[FlopDescription, OperatorObserver], None],
        gave_up: Callable[[str], None],
    ) -> None:
        self._run = run
        self._evidence = evidence
        self._described = described
        self._gave_up = gave_up
        self._micro: MicroBatch
        self._foreseen: Value | None = None
        self._pass: CountingPass | None = None
        self._through_updates = False
        self._index = self._watched = self._nodes_before = 0
        self._is_short = (run.total_steps or math.inf) - run.plan.step <= _SHORT_RUN_STEPS
        self._due = set(range(1, first_watched + (1 if self._is_short else 2)))
        self._last_kind: Kind = (0, 0)
        self._last_kind_by_samples: dict[int, Kind] = {}
        self._expects_last_kind = False
        self._missed_at: dict[Kind, int] = {}

    def begin(self, samples: int, positions: int, batch: Any) -> None:
        evidence = self._evidence
        self._index += 1
        watches = self._index in self._due and self.can_watch()
        micro = evidence.measure(samples, positions, batch, watches)
        self._foreseen = None
        if micro.sizes and self._expects_last_kind and not watches:
            # A short last batch can be of another kind than its neighbours.
            micro.kind = self._last_kind_by_samples.get(samples, self._last_kind)
            self._foreseen = evidence.flops(micro)
            if watches := self._foreseen is None and self.can_watch():
                micro = evidence.measure(samples, positions, batch, watches)
        self._micro = micro
        if watches:
            self._watched += 1
            self._pass = CountingPass(self._run, self._through_updates)
        self._nodes_before = autograd_nodes()

    def end(self, stepped: int) -> Value:
        """The FLOPs of the micro-batch, or NaN. `stepped` has a bit for each optimizer that did."""
        micro, kind = self._micro, (autograd_nodes() - self._nodes_before, stepped)
        flops = self._foreseen if kind == micro.kind else None
        micro.kind = kind
        if self._pass is not None:
            flops = self._learn(self._pass, micro)
        elif flops is None and (flops := self._evidence.flops(micro)) is None:
            self._watch_for(kind)
        micro.batch = None
        if micro.sizes:
            self._expects_last_kind = flops is None or kind == self._last_kind
            self._last_kind = self._last_kind_by_samples[micro.samples] = kind
        return math.nan if flops is None else flops

    def _learn(self, watched: CountingPass, micro: MicroBatch) -> Value | None:
        evidence, self._pass = self._evidence, None
        watched.finish()
        if watched.missed_passes:
            self._through_updates = True
            self._due.add(max(self._due) + 1)
            return None
        flops = evidence.learn(micro, watched.observer)
        if self._index == 1 and not self._is_short:
            evidence.forget()  # A first batch often does more, such as drawing samples to log.
            return None
        if description := evidence.describe_if_new(micro):
            self._described(description, watched.observer)
        if evidence.unknown_reason:
            self._gave_up(evidence.unknown_reason)
        # Watching slows a step, so its MFU would be low. A short run has no others to go by.
        return flops if self._is_short else None

    def _watch_for(self, kind: Kind) -> None:
        """A kind of step came unforeseen. Its second coming shows its period, if it has one."""
        index = self._index
        if not self.can_watch():
            reason = self._evidence.unknown_reason
            self._gave_up(reason or "the FLOPs do not follow from the sizes of the batch")
            return
        if (before := self._missed_at.get(kind)) is None:
            self._due.update(range(index + 1, index + IN_A_ROW + 1))
        else:
            self._due.add(2 * index - before)
        self._missed_at[kind] = index

    def can_watch(self) -> bool:
        return self._watched < _MOST_WATCHED and self._evidence.unknown_reason is None
