"""The verdicts `host` and `sync`: idle time of the GPU that no other cause explains."""

from collections.abc import Mapping

from stepmeter.analysis.advice import advice
from stepmeter.analysis.cost import Cost
from stepmeter.records.gpu_idle import GpuIdle, Sync
from stepmeter.records.totals import Totals
from stepmeter.records.types import PASSES
from stepmeter.text import listed, milliseconds, printable

_SYNC_MS = 0.035
"""What a sync costs with an empty queue: a launch, a copy to the host and the wake-up."""
_LEAST_EMPTY_SHARE = 0.15
_LEAST_NAMED_SHARE = 0.15
_MOST_NAMED_LINES = 4
_GPU_WORK = ("padding", "precision", "throttling")
_ORDER = ("data", "generation", "forward", "backward", "optimizer", "other")


class IdleTime:
    """Divides the GPU's idle time among the causes. Milliseconds are averages per step.

    Some parts of a step, such as `data`, have a verdict of their own. `free_ms` gives, for each
    such part, the time that its verdict treats as unavoidable and so does not count.
    """

    def __init__(
        self, idle: GpuIdle, totals: Totals, trainer: str, free_ms: Mapping[str, float]
    ) -> None:
        self._idle, self._totals, self._trainer = idle, totals, trainer
        self._syncs = idle.syncs or []
        self._queue = queue = idle.queue.mean()
        self._seconds_per_ms = totals.pace.steady.steps / 1e3
        self._claimed_ms = {
            part: max(queue.empty_ms.get(part, 0.0) - free, 0.0) for part, free in free_ms.items()
        }

    def add_to(self, found: list[Cost], stalled: float, least: float) -> list[Cost]:
        """Return `found` plus the costs `sync` and `host`, if they reach `least` seconds.

        `stalled` is the seconds that slow steps lost in forward, backward and the optimizer.
        """
        if self._idle.share is None:
            return found
        least_ms = least / self._seconds_per_ms
        idle_ms = self._unclaimed_ms(self._idle.share) - stalled / self._seconds_per_ms
        other_ms = self._claimed_ms["other"] if self._syncs_explain_other() else 0.0
        waits_ms = sum(map(self._wait_ms, {sync.part for sync in self._syncs}))
        sync_ms = min(waits_ms, max(idle_ms, 0.0) + other_ms)
        if sync_ms >= least_ms:
            kept = [cost for cost in found if not (other_ms and cost.cause == "other")]
            found = [*kept, self._sync(sync_ms)]
        # Small waits for syncs go away with the advice for `host` too.
        if sync_ms >= min(least_ms, idle_ms / 2):
            idle_ms -= max(sync_ms - other_ms, 0.0)
        if idle_ms >= least_ms:
            found = [*map(self._limited_by_host, found), self._host(idle_ms)]
        return [self._with_syncs(cost) for cost in found]

    def _unclaimed_ms(self, share: float) -> float:
        idle, slow = self._idle, self._totals.slow_rank
        # The GPUs of one process may take turns, so only the sum of their busy times shows whether
        # they wait for the host.
        idle_ms = (1 - idle.gpus * (1 - share)) * self._queue.step_ms
        if slow is not None and slow.rank == idle.rank and slow.phase in PASSES:
            idle_ms -= slow.late_ms
        return idle_ms - sum(self._claimed_ms.values())

    def _wait_ms(self, part: str) -> float:
        """The time that the host waits at a part's syncs, when it could be launching kernels."""
        syncs = [sync for sync in self._syncs if sync.part == part]
        if not syncs:
            return 0.0
        backlog_ms = self._queue.backlog_ms.get(part, 0.0)
        # If the host works long enough before the first sync, the GPU's queue is empty by then. In
        # forward, backward and the optimizer this cannot be measured, because `Mfu` slows them in
        # the steps that are watched for syncs.
        late_ms = min(sync.offset_ms for sync in syncs) - backlog_ms
        slack_ms = max(self._queue.empty_ms.get(part, 0.0), backlog_ms / 2) / 2
        if part not in PASSES and late_ms > slack_ms:
            backlog_ms = 0.0
        return backlog_ms + sum(sync.count for sync in syncs) * _SYNC_MS

    def _syncs_explain_other(self) -> bool:
        """Whether syncs in the user's code explain the time in `other`.

        A trainer's own sync does not count, since it would be blamed for any slow callback.
        """
        is_users = any(sync.part == "other" and not sync.setting for sync in self._syncs)
        return is_users and self._wait_ms("other") >= self._queue.empty_ms["other"] / 2

    def _host(self, idle_ms: float) -> Cost:
        evidence = f"{self._idle_text()}, waiting for the host to launch kernels"
        if parts := [part for part in empty_parts(self._idle) if part in PASSES]:
            evidence += f" in {listed(parts)}"
        return Cost("host", idle_ms * self._seconds_per_ms, evidence, None)

    def _sync(self, sync_ms: float) -> Cost:
        lines = self._costly_lines()
        evidence = (
            f"{self._idle_text()}; {milliseconds(sync_ms)} ms of each step is lost to syncs at "
            + listed([_name(sync) for sync in lines])
        )
        topics = (f"sync in {sync.setting}" if sync.setting else "sync" for sync in lines)
        text = "; and ".join(map(self._advice, dict.fromkeys(topics)))
        return Cost("sync", sync_ms * self._seconds_per_ms, evidence, text)

    def _costly_lines(self) -> list[Sync]:
        """The syncs to report, weighted by the host's wait and the GPU idle time in their part."""
        weights = {}
        for sync in self._syncs:
            most = max(each.count for each in self._syncs if each.part == sync.part)
            part_ms = self._wait_ms(sync.part) + self._queue.empty_ms.get(sync.part, 0.0)
            weights[sync] = part_ms * sync.count / most
        least = _LEAST_NAMED_SHARE * max(weights.values())
        lines = [sync for sync, weight in weights.items() if weight >= least]
        lines.sort(key=lambda sync: (sync.setting is not None, -weights[sync]))
        return lines[:_MOST_NAMED_LINES]

    def _limited_by_host(self, cost: Cost) -> Cost:
        """Cap a saving in GPU work at the time by which the host runs ahead of the GPU."""
        if cost.cause not in _GPU_WORK:
            return cost
        lead_seconds = self._queue.peak_lead_ms * self._seconds_per_ms
        return cost._replace(seconds=min(cost.seconds, lead_seconds))

    def _with_syncs(self, cost: Cost) -> Cost:
        """Add to the evidence for `data` or `other` the syncs in that part of the step.

        Without those syncs, work queued on the GPU would hide some of the part's time.
        """
        if self._wait_ms(cost.cause) * self._seconds_per_ms <= _LEAST_NAMED_SHARE * cost.seconds:
            return cost
        names = [_name(sync) for sync in self._syncs if sync.part == cost.cause]
        named = listed(names[:_MOST_NAMED_LINES])
        return cost._replace(evidence=f"{cost.evidence}, after a sync at {named}")

    def _advice(self, topic: str) -> str:
        return advice(topic, self._trainer, self._totals.advice)

    def _idle_text(self) -> str:
        gpu = f"the GPU of rank {self._idle.rank}" if self._idle.ranks > 1 else "the GPU"
        return f"{gpu} is idle {self._idle.share:.0%} of the time"


def empty_parts(idle: GpuIdle) -> list[str]:
    """The parts with an empty GPU queue for much of a step, if the GPU is idle that long."""
    if (idle.share or 0.0) < _LEAST_EMPTY_SHARE:
        return []
    least_ms = _LEAST_EMPTY_SHARE * idle.queue.step_ms
    return [part for part in _ORDER if idle.queue.empty_ms.get(part, 0.0) >= least_ms]


def _name(sync: Sync) -> str:
    name, inside = sync.where, sync.inside
    if sync.setting:
        name, inside = sync.setting, inside or name
    details = [f"in {inside}"] * bool(inside) + [f"{sync.count:,} times a step"] * (sync.count > 2)
    return printable(f"{name} ({', '.join(details)})" if details else name)
