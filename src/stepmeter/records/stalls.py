"""Slow steps, and their sums by cause in memory that does not grow."""

from collections.abc import Iterable

from msgspec import Struct

from stepmeter.records.pace import Times

TIMED_PARTS = ("data", "forward", "backward", "optimizer", "other")
"""Generation is left out, since its time varies by nature."""
LEAST_LOST_MS = 30.0

_MOST_WORST = 3
_MOST_LINES = 8
_MOST_RECENT = 16


class SlowStep(Struct):
    """The fields of a `slow_step` event."""

    step: int
    ms: float
    usual_ms: float
    part: str
    lost_ms: dict[str, float]
    """The lost time by part. It is rank 0's, like the time breakdown."""
    cause: str = "code"
    where: str | None = None
    detail: str | None = None
    rank: int = 0
    begins_epoch: bool = False

    @property
    def lost(self) -> float:
        return sum(self.lost_ms.values())


class Group(Struct):
    """The slow steps that have one cause in one part."""

    worst: SlowStep
    steps: int = 0
    lost_ms: dict[str, float] = {}
    lines_ms: dict[str, float] = {}
    """The lost milliseconds of the few source lines that lost most."""
    ranks_ms: dict[str, float] = {}
    recent: list[tuple[int, float, str | None]] = []
    """The step number, lost milliseconds and source line of the last few slow steps."""

    @property
    def lost(self) -> float:
        return sum(self.lost_ms.values())

    def add(self, slow: SlowStep) -> None:
        self.steps += 1
        self.worst = max(self.worst, slow, key=lambda each: each.lost)
        for part, milliseconds in slow.lost_ms.items():
            self.lost_ms[part] = self.lost_ms.get(part, 0.0) + milliseconds
        _tally(self.ranks_ms, str(slow.rank), slow.lost)
        if slow.where is not None:
            _tally(self.lines_ms, slow.where, slow.lost)
        self.recent = [*self.recent, (slow.step, round(slow.lost, 1), slow.where)][-_MOST_RECENT:]


class Stalls(Struct):
    """All the slow steps of a run."""

    groups: dict[str, Group] = {}
    worst: list[SlowStep] = []
    last_step: int = 0

    def add(self, slow: SlowStep) -> None:
        key = f"{slow.cause} in {slow.part}" + " at an epoch's start" * slow.begins_epoch
        self.groups.setdefault(key, Group(slow)).add(slow)
        self.worst = worst_of([*self.worst, slow])
        self.last_step = max(self.last_step, slow.step)


def worst_of(steps: Iterable[SlowStep]) -> list[SlowStep]:
    return sorted(steps, key=lambda slow: -slow.lost)[:_MOST_WORST]


def slow_limit_ms(usual_ms: float) -> float:
    """A step that takes longer than this is slow."""
    return 2 * usual_ms + LEAST_LOST_MS


def lost_by_part(times: Times, usual: Times, scale: float) -> dict[str, float]:
    """How much longer each part of one step took than `scale` times that of `usual`."""
    return {
        part: round(getattr(times, part) - scale * getattr(usual, part), 3) for part in TIMED_PARTS
    }


def _tally(sums: dict[str, float], name: str, milliseconds: float) -> None:
    if name not in sums and len(sums) == _MOST_LINES:
        del sums[min(sums, key=sums.__getitem__)]
    sums[name] = sums.get(name, 0.0) + milliseconds
