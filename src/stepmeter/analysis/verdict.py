"""The largest avoidable cost of a run, its evidence, and what to try."""

from collections.abc import Iterator
from typing import Any

from stepmeter.analysis.advice import advice
from stepmeter.analysis.cost import Cost
from stepmeter.analysis.gpu_idle import IdleTime
from stepmeter.analysis.no_finding import LEAST_ONE_OFF_SECONDS, no_finding
from stepmeter.analysis.precision import precision
from stepmeter.analysis.remedies import FAIR_PAUSE_SHARE, Remedies
from stepmeter.analysis.sections import with_section
from stepmeter.analysis.stalls import StallAnalysis
from stepmeter.records.totals import PauseTimes, Totals
from stepmeter.text import counted, duration, milliseconds

LEAST_SHARE = 0.15
"""A fraction of the time after start-up and warm-up. A smaller gain is not worth reporting."""
LEAST_STEPS = 3

# Smaller losses of time can be noise from a busy machine in a short run.
_LEAST_STALL_SECONDS = 0.25
_LEAST_PAUSE_SECONDS = 0.5
# What a trainer itself may spend on a micro-batch, which is much of a tiny model's step.
_FREE_DATA_MS = 1.0
_FREE_OTHER_MS = 5.0
_LEAST_PADDING = 0.3
# RL needs generation, so this much of it, relative to the training time, is unavoidable.
_FAIR_GENERATION_SHARE = 0.5
_LEAST_LONE_VALIDATION_SHARE = 1 / 3


def verdict(totals: Totals, trainer: str) -> dict[str, Any]:
    """Return the largest cost, with the `seconds` it could save and smaller costs in `also`."""
    if totals.pace.usual.steps < LEAST_STEPS:
        cause = "unknown" if totals.steps.amount else "startup"
        findings = [Cost(cause, 0.0, "too few steps after warm-up to judge", None)]
    else:
        findings = _CostAnalysis(totals, trainer).findings()
    first, *others = (finding._asdict() for finding in findings)
    return {**first, "also": others}


class _CostAnalysis:
    """Estimates each kind of avoidable cost from a run's totals."""

    def __init__(self, totals: Totals, trainer: str) -> None:
        self._totals = totals
        self._trainer = trainer
        self._stalls = StallAnalysis(totals)
        self._usual = usual = self._stalls.usual
        self._steps = totals.pace.steady.steps
        self._step_ms = usual.step / usual.steps
        self._seconds_per_ms = self._steps / usual.steps / 1e3
        """Turns milliseconds of the usual steps into seconds of all the steady ones."""
        self._stepping_seconds = usual.step * self._seconds_per_ms
        self._validating_seconds = _validating_seconds(totals)
        pauses = self._validating_seconds + totals.saves.recurring_seconds
        self._all_seconds = self._stepping_seconds + pauses + totals.restart_seconds
        self._all_seconds += self._stalls.seconds
        self._remedies = Remedies(totals, trainer, self._stalls)

    def findings(self) -> list[Cost]:
        totals = self._totals
        found = [
            *self._stalls.costs(),
            *self._stall("data", _FREE_DATA_MS, "waiting for data"),
            *self._generation(),
            *self._padding(),
            *self._pause("validation", totals.validations, self._validating_seconds, "validation"),
            *self._pause("checkpoint", totals.saves, totals.saves.recurring_seconds, "save"),
            *self._lost(),
            *self._hardware(),
            *precision(totals, self._trainer, self._usual),
        ]
        # If forward and backward could not be timed separately, their time is in `other`.
        if self._usual.backward > 0:
            found += self._stall("other", _FREE_OTHER_MS, "outside the loader, model and optimizer")
        found = self._with_idle_time(found)
        found = [each for each in found if each.seconds >= LEAST_SHARE * self._all_seconds > 0]
        found = [with_section(self._remedies.apply(each), totals) for each in found]
        return sorted(found, key=lambda each: -each.seconds) or [no_finding(totals, self._usual)]

    def _with_idle_time(self, found: list[Cost]) -> list[Cost]:
        totals, batches = self._totals, self._totals.pace.micro_batches
        if totals.gpu_idle is None:
            return found
        free_ms = {"data": _FREE_DATA_MS * batches, "other": _FREE_OTHER_MS * batches}
        idle = IdleTime(totals.gpu_idle, totals, self._trainer, free_ms | {"generation": 0.0})
        stalled = totals.pace.steady.compute / 1e3 - self._usual.compute * self._seconds_per_ms
        least = max(LEAST_SHARE * self._all_seconds, _LEAST_STALL_SECONDS)
        return idle.add_to(found, stalled, least)

    def _stall(self, part: str, free_ms: float, doing: str) -> Iterator[Cost]:
        stall_ms = getattr(self._usual, part) / self._usual.steps
        avoidable_ms = stall_ms - free_ms * self._totals.pace.micro_batches
        slow = self._stalls.slow_rank
        if slow is not None and (slow.rank, slow.phase) == (0, part):
            # These times are rank 0's, and its delay is reported as a straggler instead.
            avoidable_ms -= slow.late_ms
        if (seconds := avoidable_ms * self._steps / 1e3) >= _LEAST_STALL_SECONDS:
            evidence = f"{self._of_a_step(stall_ms)} is spent {doing}"
            yield Cost(part, seconds, evidence, None)

    def _generation(self) -> Iterator[Cost]:
        totals, usual = self._totals, self._usual
        avoidable_ms = usual.generation - _FAIR_GENERATION_SHARE * usual.compute
        if (seconds := avoidable_ms * self._seconds_per_ms) < _LEAST_STALL_SECONDS:
            return
        evidence = (
            f"{self._of_a_step(usual.generation / usual.steps)} is spent generating and scoring"
        )
        scoring = min(totals.scoring_seconds / totals.seconds["generation"], 1.0)
        if scoring >= 0.005:
            evidence += f", {scoring:.0%} of that in the reward functions"
        yield Cost("generation", seconds, evidence, None)

    def _padding(self) -> Iterator[Cost]:
        totals, usual = self._totals, self._usual
        if totals.units.total is None or not totals.padded_units:
            return
        if (share := 1 - totals.units.total / totals.padded_units) >= _LEAST_PADDING:
            passes_ms = usual.forward + usual.backward if usual.backward > 0 else usual.other
            evidence = f"{share:.0%} of the positions computed are padding"
            seconds = share * passes_ms * self._seconds_per_ms
            yield Cost("padding", seconds, evidence, None)

    def _pause(self, cause: str, pauses: PauseTimes, recurring: float, noun: str) -> Iterator[Cost]:
        seconds = recurring - FAIR_PAUSE_SHARE * self._stepping_seconds
        if seconds < _LEAST_PAUSE_SECONDS or not self._step_ms:
            return
        share = pauses.seconds / self._totals.wall_seconds
        evidence = (
            f"{counted(pauses.count, noun)} took {duration(pauses.seconds)}, {share:.0%} of the run"
        )
        yield Cost(cause, seconds, evidence, None)

    def _lost(self) -> Iterator[Cost]:
        totals = self._totals
        if (seconds := totals.restart_seconds) >= _LEAST_PAUSE_SECONDS:
            restarts = counted(totals.attempts - 1, "restart")
            evidence = f"{restarts} threw away {duration(seconds)} of work"
            yield Cost("lost", seconds, evidence, None)

    def _hardware(self) -> Iterator[Cost]:
        slow, throttling = self._stalls.slow_rank, self._totals.throttling
        if throttling is not None:
            seconds = throttling.slowdown * self._usual.compute * self._seconds_per_ms
            evidence = (
                f"the GPU of rank {throttling.rank} lost {throttling.slowdown:.0%} of its clock "
                f"speed (reason: {throttling.reason})"
            )
            setting = advice(f"{throttling.reason} throttling", self._trainer)
            yield Cost("throttling", seconds, evidence, setting)
            explains_it = slow is not None and slow.rank == throttling.rank
            if explains_it and seconds >= LEAST_SHARE * self._all_seconds:
                return
        if slow and (seconds := slow.late_ms * self._steps / 1e3) >= _LEAST_STALL_SECONDS:
            evidence = (
                f"rank {slow.rank} holds the others up in {slow.phase}, "
                f"by {self._of_a_step(slow.late_ms)}"
            )
            topic = f"straggler in {slow.phase if slow.phase in ('data', 'other') else 'compute'}"
            setting = advice(topic, self._trainer, rank=slow.rank)
            yield Cost("straggler", seconds, evidence, setting)

    def _of_a_step(self, part_ms: float) -> str:
        return f"{milliseconds(part_ms)} ms of each {milliseconds(self._step_ms)} ms step"


def _validating_seconds(totals: Totals) -> float:
    """The validation time to judge. A run's only validation counts only if it is long."""
    validations = totals.validations
    steady_seconds = validations.seconds + totals.pace.steady.step / 1e3
    least = max(LEAST_ONE_OFF_SECONDS, _LEAST_LONE_VALIDATION_SHARE * steady_seconds)
    is_large = validations.count == 1 and validations.seconds >= least
    return validations.seconds if is_large else validations.recurring_seconds
