"""The verdict `stalls`: what the slow steps lost, by cause, and what the other steps were like."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from statistics import median, median_low
from typing import Any

import msgspec
from msgspec.structs import replace

from stepmeter.analysis.cost import Cost
from stepmeter.records.pace import Times
from stepmeter.records.stalls import (
    Group,
    SlowStep,
    Stalls,
    lost_by_part,
    slow_limit_ms,
    worst_of,
)
from stepmeter.records.totals import SlowRank, Totals
from stepmeter.store.events import events_of_kinds, of_kept_steps
from stepmeter.text import counted, duration, join, milliseconds, printable

# Smaller losses of time can be noise from a busy machine in a short run.
_LEAST_SECONDS = 1.0
_LEAST_RECURRING_SECONDS = 0.5
_LEAST_RECURRENCES = 3
# Waits that come at least this often, or on top of this share of every step, are a steady cost.
_STEADY_EVERY_STEPS = 4.5
_STEADY_SHARE = 0.15
_STEADY_CAUSES = {"data": ("data", "storage"), "other": ("code",)}
_LEAST_REGULAR_SHARE = 0.7
_LEAST_SHOWN_SHARE = 0.05


class StallAnalysis:
    """Splits the slow steps' lost time between the verdict `stalls` and the steady causes."""

    def __init__(self, totals: Totals) -> None:
        self._totals = totals
        self._stalls = totals.stalls or _from_slowest(totals)
        # A large batch is more work, so its extra time is not lost.
        self._groups = [g for g in self._stalls.groups.values() if g.worst.cause != "batch"]
        steady = totals.pace.steady
        calm = steady - sum((_times(group.lost_ms) for group in self._groups), Times())
        self._lost: list[Group] = []
        self.usual = calm
        """The steady steps as they would have been without the stalls."""
        for group in self._groups:
            if self._is_steady(group, calm):
                self.usual += _times({group.worst.part: group.lost})
            else:
                self._lost.append(group)
        self.seconds = sum(group.lost for group in self._lost) / 1e3
        self.causes = _by_cause(self._lost)

    def longest_seconds(self, cause: str) -> float:
        """The most time that one step lost to this cause, on any rank."""
        return max(group.worst.lost for group in self._lost if group.worst.cause == cause) / 1e3

    @property
    def slow_rank(self) -> SlowRank | None:
        """The straggler, with only the part of its delay that its slow steps do not explain."""
        if (slow := self._totals.slow_rank) is None:
            return None
        stalled_ms = sum(group.ranks_ms.get(str(slow.rank), 0.0) for group in self._groups)
        # The ranks were compared without their few slowest steps.
        stalled_ms -= sum(each.lost for each in self._stalls.worst if each.rank == slow.rank)
        each_ms = max(stalled_ms, 0.0) / self._totals.pace.steady.steps
        return replace(slow, late_ms=max(slow.late_ms - each_ms, 0.0))

    def costs(self) -> Iterator[Cost]:
        steps = sum(group.steps for group in self._lost)
        recurs = steps >= _LEAST_RECURRENCES
        if self.seconds < (_LEAST_RECURRING_SECONDS if recurs else _LEAST_SECONDS):
            return
        share = self.seconds * 1e3 / self._totals.pace.steady.step
        fields = [
            f"{counted(steps, 'slow step')} lost {duration(self.seconds)}, "
            f"{share:.0%} of the steps' time"
        ]
        least = _LEAST_SHOWN_SHARE * self.seconds
        fields += [_cause_text(each) for each in self.causes if each["seconds"] >= least]
        if steps > 1 and self._totals.stalls is not None:
            kinds = {(group.worst.cause, group.worst.part) for group in self._lost}
            worst = {each.step: each for each in self._stalls.worst}
            worst |= {group.worst.step: group.worst for group in self._lost}
            named = worst_of(each for each in worst.values() if (each.cause, each.part) in kinds)
            times = (f"step {each.step} ({milliseconds(each.ms)} ms)" for each in named)
            fields.append(f"worst: {', '.join(times)}")
        yield Cost("stalls", self.seconds, join(fields), None)

    def _is_steady(self, group: Group, calm: Times) -> bool:
        slow = group.worst
        if slow.cause not in _STEADY_CAUSES.get(slow.part, ()):
            return False
        # If forward and backward could not be timed separately, their time is in `other`.
        if slow.part == "other" and not calm.backward > 0:
            return False
        # A loader's workers deliver in turn, so the wait for them can come once in each round.
        workers = (self._totals.loader_workers or 0) if slow.part == "data" else 0
        every = max(_STEADY_EVERY_STEPS, 1.5 * workers)
        is_frequent = group.steps >= max(calm.steps / every, _LEAST_RECURRENCES)
        is_slow_anyway = getattr(calm, slow.part) >= max(_STEADY_SHARE * calm.step, group.lost)
        # Without a `SlowStepDetector` it is not known which waits began an epoch.
        may_begin_epochs = self._totals.stalls is None and group.steps > 1
        return slow.begins_epoch or may_begin_epochs or is_frequent or is_slow_anyway


def slow_step_figures(totals: Totals) -> dict[str, Any] | None:
    """The summary's slow-step metrics. All slow steps count, whichever verdict gets their time."""
    if totals.stalls is None:
        return None
    causes = _by_cause(totals.stalls.groups.values())
    return {
        "steps": sum(each["steps"] for each in causes),
        "seconds": sum(each["seconds"] for each in causes),
        "causes": causes,
        "worst": msgspec.to_builtins(totals.stalls.worst),
    }


def slow_steps_text(summary: Mapping[str, Any]) -> str:
    """Describe the slow steps by cause, or return "" if the verdict already reports them."""
    figures, verdict = summary["slow_steps"], summary["verdict"]
    if figures is None or any(each["cause"] == "stalls" for each in (verdict, *verdict["also"])):
        return ""
    return join(map(_cause_text, figures["causes"]))


def add_logged_slow_steps(totals: Totals, run_dir: Path) -> None:
    """Add the events that are newer than the slow steps in `totals`, up to its last step."""
    counted_step = totals.stalls.last_step if totals.stalls else 0
    for event in of_kept_steps(events_of_kinds(run_dir, ("start", "resume", "slow_step"))):
        if event["kind"] == "slow_step" and counted_step < event["step"] <= totals.last_step:
            # A user's callback may write a record of this kind, with other fields.
            with contextlib.suppress(msgspec.ValidationError):
                slow = msgspec.convert(event, SlowStep)
                totals.stalls = totals.stalls or Stalls()
                totals.stalls.add(slow)


def _from_slowest(totals: Totals) -> Stalls:
    """Build `Stalls` from the few slowest steps, for a run without a `SlowStepDetector`."""
    stalls, usual = Stalls(), totals.pace.usual
    usual_ms = (usual.step - usual.generation) / usual.steps
    for times in totals.pace.left_out:
        if (ms := times.step - times.generation) > slow_limit_ms(usual_ms):
            lost = lost_by_part(times, usual, 1 / usual.steps)
            part = max(lost, key=lost.__getitem__)
            stalls.add(
                SlowStep(0, ms, usual_ms, part, lost, "data" if part == "data" else "unknown")
            )
    return stalls


def _times(parts_ms: Mapping[str, float]) -> Times:
    timed = (parts_ms.get(part, 0.0) for part in ("data", "forward", "backward", "optimizer"))
    return Times(0, sum(parts_ms.values()), *timed)


def _by_cause(groups: Iterable[Group]) -> list[dict[str, Any]]:
    """Merge the groups by cause, with the cause that lost the most time first."""
    causes: dict[str, list[Group]] = {}
    for group in groups:
        causes.setdefault(group.worst.cause, []).append(group)
    return sorted(map(_cause_figures, causes.values()), key=lambda each: -each["seconds"])


def _cause_figures(groups: list[Group]) -> dict[str, Any]:
    lost_ms = sum(group.lost for group in groups)
    largest = max(groups, key=lambda group: group.lost)
    where = _largest([group.lines_ms for group in groups], lost_ms / 4)
    rank = _largest([group.ranks_ms for group in groups], lost_ms * 0.9)
    recent = sorted((each for group in groups for each in group.recent), key=lambda each: each[0])
    # Random delays with the same cause can fall between the periodic ones.
    typical_ms = largest.lost / largest.steps
    large = [each for each in recent if each[1] >= typical_ms / 2]
    period = _period([each for each in large if each[2] == where]) or _period(large)
    return {
        "cause": largest.worst.cause,
        "steps": sum(group.steps for group in groups),
        "seconds": lost_ms / 1e3,
        "part": largest.worst.part,
        "where": where,
        "rank": rank and int(rank),
        "detail": largest.worst.detail if where in (None, largest.worst.where) else None,
        "worst_step": largest.worst.step or None,
        "period": period,
    }


def _largest(tallies: list[dict[str, float]], least_ms: float) -> str | None:
    sums = sum(map(Counter, tallies), Counter[str]())
    return next((name for name, ms in sums.most_common(1) if ms >= least_ms), None)


def _period(recent: list[tuple[int, float, str | None]]) -> dict[str, Any] | None:
    # With gradient accumulation, a callback that acts at every Nth step slows two steps in a row.
    bursts: list[tuple[int, float]] = []
    for step, ms, _ in recent:
        in_burst = bursts and step == bursts[-1][0] + 1
        bursts.append((step, ms + (bursts.pop()[1] if in_burst else 0.0)))
    if len(bursts) < _LEAST_RECURRENCES:
        return None
    gaps = [later[0] - earlier[0] for earlier, later in pairwise(bursts)]
    steps = median_low(gaps)
    least = _LEAST_REGULAR_SHARE * len(gaps)
    is_exact = gaps.count(steps) >= least
    if not is_exact and sum(abs(gap - steps) <= steps / 10 for gap in gaps) < max(least, 3):
        return None
    return {"steps": steps, "exact": is_exact, "ms": median(ms for _, ms in bursts)}


def _cause_text(figures: Mapping[str, Any]) -> str:
    """Describe one cause, such as `every 50th step, gc, 290 ms: 2.9 s in 10 steps`."""
    text = figures["cause"]
    if figures["where"] is not None:
        text += f" at {figures['where']}"
    elif text in ("code", "unknown"):
        text += f" in {figures['part']}"
    if figures["rank"]:
        text += f" on rank {figures['rank']}"
    if period := figures["period"]:
        every = "every" if period["exact"] else "about every"
        text = f"{every} {_ordinal(period['steps'])} step, {text}, {milliseconds(period['ms'])} ms"
    is_lone = figures["steps"] == 1 and figures["worst_step"]
    steps = f"step {figures['worst_step']}" if is_lone else counted(figures["steps"], "step")
    text += f": {duration(figures['seconds'])} in {steps}"
    return printable(text + (f" ({figures['detail']})" if figures["detail"] else ""))


def _ordinal(count: int) -> str:
    endings = {} if 10 < count % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}
    return f"{count}{endings.get(count % 10, 'th')}"
