"""How long a GPU was idle in the steady steps, and where its queue ran empty."""

from itertools import pairwise

from msgspec import Struct, field

from stepmeter.records.types import Part, Step

_NAMES = {part: part.name.lower() for part in Part}


class Sync(Struct, frozen=True):
    """A line at which the host waits for the GPU, `count` times in each step."""

    where: str
    """`file.py:LINE`: the user's own line if one led to it, or else a library's."""
    part: str
    inside: str | None = None
    """The library's line, if that is not `where`."""
    setting: str | None = None
    """The setting behind it, if it is a trainer's or a library's own."""
    count: int = 1
    offset_ms: float = 0.0
    """From the start of that stretch of the part until the line's first sync returned."""


class QueueTimes(Struct):
    """Times derived from how far the host runs ahead of the GPU, in ms summed over steps."""

    steps: int = 0
    step_ms: float = 0.0
    peak_lead_ms: float = 0.0
    backlog_ms: dict[str, float] = {}
    """By part: the host's time while the GPU was in earlier parts. A sync waits that long."""
    empty_ms: dict[str, float] = {}
    """By part: the time for which the GPU kept up with the host, and so may have been idle."""

    def add(self, step: Step) -> None:
        self.steps += 1
        self.step_ms += step.step_ms
        leads, backlog, empty = step.leads_ms, self.backlog_ms, self.empty_ms
        self.peak_lead_ms += max(leads)
        # `min` and `max` would double the time of this loop, which runs in every step.
        for (part, gpu_ms), (before, after) in zip(step.spans, pairwise(leads), strict=False):
            name, host_ms, kept_up_ms = _NAMES[part], gpu_ms + before - after, gpu_ms - 2 * after
            backlog[name] = backlog.get(name, 0.0) + (before if before < host_ms else host_ms)
            empty[name] = empty.get(name, 0.0) + (kept_up_ms if kept_up_ms > 0 else 0.0)

    def mean(self) -> "QueueTimes":
        """The mean times per step."""
        steps = max(self.steps, 1)
        return QueueTimes(
            1,
            self.step_ms / steps,
            self.peak_lead_ms / steps,
            {part: ms / steps for part, ms in self.backlog_ms.items()},
            {part: ms / steps for part, ms in self.empty_ms.items()},
        )


class GpuIdle(Struct):
    """The idle time of the rank whose GPU idled longest. Without a `share`, `unknown` says why."""

    share: float | None = None
    unknown: str | None = None
    sampled_seconds: float = 0.0
    rank: int = 0
    ranks: int = 1
    gpus: int = 1
    """The number of that rank's GPUs, over which `share` is averaged."""
    queue: QueueTimes = field(default_factory=QueueTimes)
    syncs: list[Sync] | None = None
    """`None` if they were not looked for."""
