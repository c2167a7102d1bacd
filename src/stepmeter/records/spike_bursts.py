"""Joins spikes that follow each other closely into one, and keeps the largest for the summary."""

from msgspec import Struct
from msgspec.structs import replace

from stepmeter.records.spikes import MOST_STEPS_APART, Spike

MOST_KEPT = 3


class Burst(Struct, frozen=True):
    """A burst of `steps` spikes. `step`, `name`, `value` and `usual` describe the highest one."""

    first_step: int
    last_step: int
    steps: int
    step: int
    name: str
    value: float
    usual: float


class Bursts(Struct):
    """The latest burst, which may still grow, and the largest of all, in descending order."""

    latest: Burst | None = None
    largest: list[Burst] = []

    def add(self, spike: Spike) -> bool:
        """Add a spike, and return whether it begins a new burst."""
        burst, before = Burst(spike.step, spike.step, 1, *spike), self.latest
        if before is not None and spike.step - before.last_step <= MOST_STEPS_APART:
            burst = replace(
                max(before, burst, key=_size),
                first_step=before.first_step,
                last_step=spike.step,
                steps=before.steps + (spike.step != before.last_step),
            )
        others = [each for each in self.largest if each.first_step != burst.first_step]
        self.largest = sorted([*others, burst], key=_size, reverse=True)[:MOST_KEPT]
        self.latest = burst
        return before is None or before.first_step != burst.first_step


def _size(burst: Burst) -> tuple[bool, float]:
    """A sort key. Loss and norm have no common scale, and a spike of the loss matters more."""
    return burst.name == "loss", burst.value - burst.usual
