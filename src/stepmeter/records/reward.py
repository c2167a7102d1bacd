"""The reward of an RL run, which says more of its progress than its loss does."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from stepmeter.records.improvement import find_metric, improves

REWARD_NAMES = ("reward", "train_reward", "train/reward", "objective/scores")
"""The last is what online DPO calls it."""


class Reward(Struct):
    """The first, last and highest reward logged under `name`."""

    name: str
    first: float
    last: float
    last_step: int
    best: float | None = None
    best_step: int | None = None

    def add(self, value: float, step: int) -> None:
        self.last, self.last_step = value, step
        if improves(value, self.best, "max"):
            self.best, self.best_step = value, step


def validation_reward_name(names: Iterable[str]) -> str | None:
    return find_metric("val_reward", names)


def leading_metrics(names: Collection[str], most: int) -> tuple[list[str], str | None]:
    """The validation metrics to print, the reward first, and a note on any that are left out."""
    reward, loss = validation_reward_name(names), find_metric("val_loss", names)
    if len(names) <= most:
        return sorted(names, key=lambda name: name != reward), None
    leading = sorted(names, key=lambda name: (name != reward, name != loss))[:most]
    return leading, f"{len(names) - most:,} more in metrics.csv"


def reward_name(names: Iterable[str]) -> str | None:
    known = set(names)
    return next((name for name in REWARD_NAMES if name in known), None)
