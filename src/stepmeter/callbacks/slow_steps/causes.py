"""Gives a slow step the cause that accounts for most of its lost time, and the user's line."""

import mmap
from collections import defaultdict
from collections.abc import Iterable

import torch
from msgspec.structs import replace

from stepmeter.callbacks.slow_steps.counters import Counters
from stepmeter.callbacks.slow_steps.interpreter import (
    AUTOMATIC,
    Collections,
    Interruption,
    compilations,
    safe_reason,
)
from stepmeter.callbacks.slow_steps.sampler import Sample, StackSampler
from stepmeter.engine.run import Run
from stepmeter.hardware.cpu_time import CpuCounters, CpuTime
from stepmeter.records.stalls import SlowStep
from stepmeter.records.types import Step
from stepmeter.text import counted

_MOST = 0.5
_MUCH = 0.25
# Fractions of the lost time. A cause that explains less is only a side effect.
_DISK_BYTES_PER_SECOND = 20e6
_FRESH_BYTES_PER_SECOND = 1e6
_GIL_WAITS_PER_SECOND = 40

_Window = tuple[float, float]


class Evidence:
    """Records what this rank's host did recently, at almost no cost in normal steps."""

    def __init__(self, run: Run) -> None:
        cpu = CpuTime()
        self.counters = Counters(cpu, run.plan.devices)
        self.sampler = StackSampler(run, cpu)
        self.collections = Collections()
        self._has_peers = run.plan.world_size > 1

    def explain(self, slow: SlowStep, step: Step, began: float) -> tuple[SlowStep, bool]:
        """Return `slow` with its cause, and whether the host seems only to have waited.

        The host may wait for the device or for other ranks. `began` is when the host ended the
        previous step. A stall on the host leaves a gap in the same step on the device, while slow
        work on the device delays the host in a later step.
        """
        # Any validation or save since the step before is no part of this one.
        window = max(began, step.time - step.step_ms / 1e3), step.time
        lost = slow.lost / 1e3
        excess = self.counters.excess(*window, lost)
        sample = self._likeliest_sample(slow)
        where, inside, kind = sample[-3:] if sample else (None, None, None)

        def found(cause: str, detail: str | None, has_line: bool = True) -> tuple[SlowStep, bool]:
            if has_line and sample is None:
                self.sampler.stay_alert()
            explained = replace(slow, cause=cause, where=where if has_line else None, detail=detail)
            return explained, cause == "code" and kind == "collective"

        if compiled := _longest(compilations(), window, _MUCH * lost):
            return found("compile", safe_reason(compiled.detail))
        if collection := _longest(self.collections.since(window[0]), window, _MOST * lost):
            # The line at which an automatic collection happens to start is not to blame.
            return found("gc", collection.detail, has_line=collection.detail != AUTOMATIC)
        if retries := self.counters.allocator_retries(*window):
            return found("allocator", f"freed its cache for {counted(retries, 'request')}")
        if slow.cause == "batch":
            return slow, False
        if kind == "wait" or window[1] - window[0] < _MOST * lost:
            waited_for = "another rank or the device" if self._has_peers else "the device"
            return replace(slow, detail=f"the time went to {waited_for}"), True
        if kind == "storage" or (excess and excess.disk_bytes >= _DISK_BYTES_PER_SECOND * lost):
            return found("storage", inside and f"in {inside}")
        is_mapping = excess is not None and _is_mapping_memory(excess, self._least_work(lost))
        if excess and not is_mapping and (how := self._contention(slow, excess, window, sample)):
            return found("contention", how, has_line=False)
        if slow.part == "data":
            waiting = "waiting for the loader's workers" if kind == "workers" else None
            return found("data", "the epoch's first batch" if slow.begins_epoch else waiting)
        if is_mapping or kind == "allocator":
            return found("allocator", "page faults" if is_mapping else f"in {inside}")
        return found("code", inside and f"in {inside}")

    def _likeliest_sample(self, slow: SlowStep) -> Sample | None:
        # On a GPU the host can be in another part, which only waits for the slow one.
        samples = [
            each
            for each in self.sampler.samples.copy()
            if each.step == slow.step and each.part == slow.part
        ]
        # Samples taken after the lost time may show the part's normal work. Fall back to the first
        # sample, which a call that holds the GIL can delay.
        samples = [each for each in samples if each.age_ms <= slow.lost] or samples[:1]
        lines: dict[str | None, float] = defaultdict(float)
        kinds: dict[str | None, float] = defaultdict(float)
        for each in samples:
            lines[each.where] += each.weight
            kinds[each.kind] += each.weight
        return max(
            samples,
            key=lambda each: (lines[each.where], kinds[each.kind], each.weight),
            default=None,
        )

    def _least_work(self, lost_seconds: float) -> float:
        """The CPU time that explains `lost_seconds`, given training's usual share of a core."""
        return lost_seconds * max(_MOST * self.counters.usual_rates.running_seconds, 1 / 8)

    def _contention(
        self, slow: SlowStep, excess: CpuCounters, window: _Window, sample: Sample | None
    ) -> str | None:
        lost = slow.lost / 1e3
        # More work explains a slow step even on a busy machine, but torch's threads also spin
        # while they wait for one of them that has no CPU.
        may_spin = torch.get_num_threads() > 1 and excess.other_threads_seconds > 0
        is_in_users_code = sample is not None and sample.inside is None
        did_more = excess.running_seconds >= max(self._least_work(lost), slow.usual_ms / 1e3)
        if did_more and (not may_spin or (is_in_users_code and _runs_alone(excess))):
            return None
        if excess.throttled_seconds >= _MOST * lost:
            return "throttled by the cgroup's CPU quota"
        if excess.queued_seconds >= _MUCH * lost:
            return "waiting for a CPU core"
        if did_more:
            return None
        is_often_woken = excess.sleeps >= max(_GIL_WAITS_PER_SECOND * lost, 3)
        if is_often_woken and excess.other_threads_seconds >= _MUCH * lost:
            return "waiting for other threads of the process"
        if sum(_overlap(window, *each) for each in self.sampler.freezes()) >= _MOST * lost:
            return "the whole process was suspended"
        return None


def _runs_alone(excess: CpuCounters) -> bool:
    return excess.other_threads_seconds < excess.running_seconds / 10


def _is_mapping_memory(excess: CpuCounters, least_seconds: float) -> bool:
    """Whether the OS spent the time zeroing new memory pages. One fault may map a huge page."""
    in_kernel = excess.kernel_seconds >= max(_MOST * excess.running_seconds, least_seconds)
    return in_kernel and excess.page_faults * mmap.PAGESIZE >= (
        _FRESH_BYTES_PER_SECOND * excess.kernel_seconds
    )


def _longest(
    interruptions: Iterable[Interruption], window: _Window, least_seconds: float
) -> Interruption | None:
    """The longest interruption in `window`, if together they took at least `least_seconds`."""
    timed = [(_overlap(window, each.began, each.ended), each) for each in interruptions]
    return max(timed)[1] if timed and sum(each[0] for each in timed) >= least_seconds else None


def _overlap(window: _Window, began: float, ended: float) -> float:
    return max(min(window[1], ended) - max(window[0], began), 0.0)
