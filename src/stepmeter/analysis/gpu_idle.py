"""The verdicts `host` and `sync`: idle time of the GPU that no other cause explains."""

from collections.abc import Iterator, Mapping

from stepmeter.analysis.advice import advice
from stepmeter.analysis.cost import Cost
from stepmeter.records.gpu_idle import GpuIdle, Sync
from stepmeter.records.types import PASSES
from stepmeter.text import milliseconds, printable

_SYNC_MS = 0.035
"""What a sync costs with an empty queue: a launch, a copy to the host and the wake-up."""
_LEAST_EMPTY_SHARE = 0.15
_LEAST_NAMED_SHARE = 0.15
_MOST_NAMED_LINES = 4
_ORDER = ("data", "generation", "forward", "backward", "optimizer", "other")


class IdleTime:
    """The GPU's idle time in the steady steps. An unknown idle share gives no finding.

    Args:
        idle: The measurement.
        steps: The steady steps of the run, which can be more than were measured.
        free_ms: By part, the time in each step that the verdict on that part does not claim.
    """

    def __init__(self, idle: GpuIdle, steps: int, free_ms: Mapping[str, float]) -> None:
        self._idle = idle
        self._share = share = idle.share or 0.0
        self._queue = queue = idle.queue
        self._to_seconds = steps / max(queue.steps, 1) / 1e3
        self._syncs = idle.syncs or []
        # The GPUs of one process may take turns, and then only their sum shows a wait for the host.
        idle_ms = (1 - idle.gpus * (1 - share)) * queue.step_ms
        for part, free in free_ms.items():
            idle_ms -= max(queue.empty_ms.get(part, 0.0) - free * queue.steps, 0.0)
        self._idle_seconds = idle_ms * self._to_seconds

    @property
    def lead_seconds(self) -> float:
        """How much faster the GPU could get before the host is the limit in every part."""
        return self._queue.peak_lead_ms * self._to_seconds

    def costs(self, trainer: str, explained: float, least: float) -> Iterator[Cost]:
        """`explained` seconds belong to other causes. Less than `least` is not worth naming."""
        seconds = self._idle_seconds - explained
        waits_ms = sum(self._wait_ms(part) for part in {sync.part for sync in self._syncs})
        in_syncs = min(waits_ms * self._to_seconds, seconds)
        if in_syncs >= least:
            yield self._sync(trainer, in_syncs)
        if in_syncs >= min(least, seconds / 2):
            seconds -= in_syncs
        if seconds >= least:
            evidence = f"{self._idle_text()}, waiting for the host to launch kernels"
            if parts := [part for part in empty_parts(self._idle) if part in PASSES]:
                evidence += f" in {listed(parts)}"
            yield Cost("host", seconds, evidence, advice("host", trainer))

    def with_sync(self, cost: Cost) -> Cost:
        """A sync in the part that `cost` is about keeps queued work from hiding that time."""
        lines = [sync for sync in self._syncs if sync.part == cost.cause]
        waits_ms = self._queue.backlog_ms.get(cost.cause, 0.0)
        if not lines or waits_ms * self._to_seconds < _LEAST_NAMED_SHARE * cost.seconds:
            return cost
        named = listed([_name(sync) for sync in lines[:_MOST_NAMED_LINES]])
        return cost._replace(evidence=f"{cost.evidence}, with the GPU's queue emptied by {named}")

    def _sync(self, trainer: str, seconds: float) -> Cost:
        lines = self._costly_lines()
        names = [_name(sync) for sync in lines]
        each = milliseconds(seconds / self._to_seconds / self._queue.steps)
        evidence = (
            f"{self._idle_text()}; {each} ms of each step is lost to syncs at {listed(names)}"
        )
        topics = (f"sync in {sync.setting}" if sync.setting else "sync" for sync in lines)
        settings = [advice(topic, trainer) for topic in dict.fromkeys(topics)]
        return Cost("sync", seconds, evidence, ", and ".join(settings))

    def _costly_lines(self) -> list[Sync]:
        """A sync is to blame if it waits, or if the queue stays empty in its part after it."""
        blame = {
            sync.part: self._wait_ms(sync.part) + self._queue.empty_ms.get(sync.part, 0.0)
            for sync in self._syncs
        }
        most = {part: max(s.count for s in self._syncs if s.part == part) for part in blame}
        weights = {s: blame[s.part] * s.count / most[s.part] for s in self._syncs}
        least = _LEAST_NAMED_SHARE * max(weights.values())
        lines = [sync for sync, weight in weights.items() if weight >= least]
        lines.sort(key=lambda sync: (-weights[sync], sync.setting is not None))
        return lines[:_MOST_NAMED_LINES]

    def _wait_ms(self, part: str) -> float:
        count = sum(sync.count for sync in self._syncs if sync.part == part)
        return self._queue.backlog_ms.get(part, 0.0) + count * _SYNC_MS * self._queue.steps

    def _idle_text(self) -> str:
        gpu = f"the GPU of rank {self._idle.rank}" if self._idle.ranks > 1 else "the GPU"
        return f"{gpu} is idle {self._share:.0%} of the time"


def empty_parts(idle: GpuIdle) -> list[str]:
    """Where the GPU keeps up with the host for much of a step, if it is idle for that long."""
    if (idle.share or 0.0) < _LEAST_EMPTY_SHARE:
        return []
    queue = idle.queue
    least_ms = _LEAST_EMPTY_SHARE * queue.step_ms
    return [part for part in _ORDER if queue.empty_ms.get(part, 0.0) >= least_ms]


def listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _name(sync: Sync) -> str:
    inside = sync.inside or (sync.setting and sync.where)
    details = [inside and f"in {inside}", sync.count > 2 and f"{sync.count:,} times a step"]
    in_brackets = ", ".join(filter(None, details))
    return printable((sync.setting or sync.where) + f" ({in_brackets})" * bool(in_brackets))
