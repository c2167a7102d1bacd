"""Finds the rank whose slow step made rank 0's slow, since all ranks wait for the last one."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stepmeter.engine.callback import Callback
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.run import Run
from stepmeter.records.stalls import SlowStep

# A gather causes a GPU sync, so it must cost little beside the lost time that triggers it.
_LEAST_LOST_MS = 250.0
_LEAST_STEPS = 5
_RANKS_FOR_EACH_STEP = 8
_MOST_STEPS = 200
_MOST_UNSENT = 512
_MOST_SIZES = 256
# When one rank is slow in a part, the others wait in a later part of this list, or in the next
# step.
_ORDER = ("data", "optimizer", "other", "forward", "backward")
_AFTER_ALL_REDUCE = ("optimizer", "other")


class Finding(NamedTuple):
    """One rank's view of a slow step."""

    slow: SlowStep
    only_waited: bool
    follows_pause: bool


class SlowStepsRequest(Struct, frozen=True):
    """Rank 0 has had slow steps, and asks the other ranks for theirs."""


class RankComparison(Callback):
    """Compares the ranks' slow steps. Add it on all ranks or on none.

    A run without slow steps gathers only at its end.
    """

    def __init__(
        self, run: Run, judged_step: Callable[[], int], report: Callable[[SlowStep], None]
    ) -> None:
        self.own_sizes: dict[int, int] = {}
        """This rank's batch size in each step. A `Step` has only the sum over the ranks."""
        self._judged_step = judged_step
        self._report = report
        self._guard = WarnOnError(run, "comparing the ranks' slow steps")
        self._unsent: deque[Finding] = deque(maxlen=_MOST_UNSENT)
        self._received: dict[int, list[Finding]] = defaultdict(list)
        self._open: list[Finding] = []
        self._asked_step = 0

    def add(self, finding: Finding) -> None:
        (self._unsent if self.run.rank else self._open).append(finding)

    def on_batch_begin(self, batch: Any) -> None:
        sizes, step, (rows, positions) = self.own_sizes, self.run.step + 1, self.run.batch_size
        sizes[step] = sizes.get(step, 0) + (positions or rows)
        sizes.pop(step - _MOST_SIZES, None)

    def on_refresh(self) -> None:
        run = self.run
        interval = max(_LEAST_STEPS, run.plan.world_size // _RANKS_FOR_EACH_STEP)
        if self._open and run.step >= self._asked_step + interval:
            lost_ms = sum(finding.slow.lost for finding in self._open)
            if lost_ms >= _LEAST_LOST_MS or run.step >= self._open[0].slow.step + _MOST_STEPS:
                self._asked_step = run.step
                run.request(SlowStepsRequest())

    def on_request(self, request: object) -> None:
        if isinstance(request, SlowStepsRequest):
            self._gather()

    def end(self, can_gather: bool) -> None:
        if can_gather:
            self._gather()
        self._resolve(self.run.step)

    def _gather(self) -> None:
        reports = self.run.ranks.gather((self._judged_step(), list(self._unsent)))
        self._unsent.clear()
        if self.run.rank == 0:
            for _, findings in reports[1:]:
                for finding in findings:
                    self._received[finding.slow.step].append(finding)
            # Steps reach the ranks in bursts, so one may not have seen the latest yet.
            self._resolve(min(step for step, _ in reports))

    def _resolve(self, last_step: int) -> None:
        with self._guard:
            while self._open and self._open[0].slow.step <= last_step:
                own = self._open.pop(0)
                culprit = self._take_culprit(own)
                # Ranks leave a save or a validation at different times.
                if not (own.follows_pause and _is_unexplained(culprit)):
                    self._report(replace(culprit.slow, lost_ms=own.slow.lost_ms))
        for step in [step for step in self._received if step < last_step]:
            del self._received[step]

    def _take_culprit(self, own: Finding) -> Finding:
        before = self._received.pop(own.slow.step - 1, [])
        others = [each for each in before if each.slow.part in _AFTER_ALL_REDUCE]
        others += self._received.pop(own.slow.step, [])
        return max(
            (each for each in (own, *others) if each.slow.lost >= own.slow.lost / 2),
            key=lambda each: (
                not each.only_waited,
                each.slow.cause != "code",
                each.slow.where is not None,
                -_ORDER.index(each.slow.part),
            ),
        )


def _is_unexplained(finding: Finding) -> bool:
    slow = finding.slow
    return finding.only_waited or (slow.cause == "code" and slow.where is None)
