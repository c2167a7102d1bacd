"""Decides which checkpoints to keep: any that a rule keeps, judging only by the run's record."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stepmeter.records.improvement import Mode


class Saved(NamedTuple):
    """The record of one checkpoint. It is stored by position, so add fields last, with defaults."""

    step: int
    score: float | None = None
    """The monitored value, if it was measured for this checkpoint and is finite."""
    elsewhere: str | None = None
    """The folder of a checkpoint that another run directory owns."""
    best_only: bool = False
    """Whether it holds only the weights that were scored, and not all that a resume needs."""
    for_trainer: bool = False
    """Whether the trainer's own settings asked for this checkpoint."""
    trainers_best: bool = False
    """Whether it was the trainer's best checkpoint when it was saved."""
    renamed: bool = False
    """Whether its name has `-stepmeter` added, because another file had the usual name."""
    holds_from: int = 0
    holds_to: int = 0
    """A run that continues from here may roll back to steps `holds_from` to `holds_to`."""

    @property
    def place(self) -> tuple[int, bool]:
        return self.step, self.best_only

    def name(self, suffix: str) -> str:
        return (
            f"checkpoint-{self.step}{'-best' * self.best_only}{'-stepmeter' * self.renamed}{suffix}"
        )


@dataclass(frozen=True)
class Retention:
    """Keeps the newest, the best, milestones, and those that the trainer or a rollback needs."""

    last: int | None
    """`None` keeps all."""
    best: int = 1
    mode: Mode = "min"
    every_steps: int | None = None
    spared: list[int] = field(default_factory=list)
    """Steps whose files are never deleted, because an earlier launch's settings kept them."""
    trainers_limit: int | None = None
    """How many of the checkpoints that the trainer asks for it would keep. `None` is all."""
    named: int | None = None
    """The step of the checkpoint that a command last named, and may name again."""

    def best_of(self, saved: Sequence[Saved]) -> list[Saved]:
        """Best first. Of two equal scores the earlier one wins."""
        sign = 1 if self.mode == "min" else -1
        scored = [each for each in saved if each.score is not None]
        return sorted(scored, key=lambda each: (sign * (each.score or 0), each.place))[: self.best]

    def is_milestone(self, step: int) -> bool:
        return self.every_steps is not None and step % self.every_steps == 0

    def kept(self, saved: Sequence[Saved]) -> list[Saved]:
        saved, whole = _in_order(saved), resumable(saved)
        keep = {*whole[-(self.last or 0) :], *self.best_of(saved), *self._kept_by_trainer(whole)}
        keep.update(each for each in whole if self.is_milestone(each.step))
        keep.update(each for each in saved if each.step == self.named)
        keep.update(held(whole))
        if whole:
            # A resume sets aside anything after the last full checkpoint, so keep the best up to
            # it.
            keep.update(self.best_of(saved[: saved.index(whole[-1]) + 1]))
        return [each for each in saved if each in keep]

    def deleted(self, saved: Sequence[Saved]) -> list[Saved]:
        released = _in_order({*saved} - {*self.kept(saved)})
        return [s for s in released if s.elsewhere is None and s.step not in self.spared]

    def after(self, earlier: "Retention", saved: Sequence[Saved], rescored: bool) -> "Retention":
        """Return this rule, extended to spare the checkpoints that `earlier` kept.

        `rescored` says that a different metric or mode now ranks the checkpoints.
        """
        steps = set(earlier.spared)
        if self.last is not None:
            ordered = [each.step for each in resumable(saved)]
            steps.update(ordered if earlier.last is None else ordered[-earlier.last : -self.last])
        if earlier.every_steps != self.every_steps:
            steps.update(each.step for each in saved if earlier.is_milestone(each.step))
        if rescored or self.best < earlier.best:
            steps.update(each.step for each in earlier.best_of(saved))
        return replace(self, spared=sorted(steps), named=earlier.named)

    def _kept_by_trainer(self, whole: Sequence[Saved]) -> list[Saved]:
        """Hugging Face keeps its newest and its best, and fills its limit with the next newest."""
        asked = [each for each in whole if each.for_trainer]
        if self.trainers_limit is None:
            return asked
        sure = {*asked[-1:], *[each for each in asked if each.trainers_best][-1:]}
        others = [each for each in reversed(asked) if each not in sure]
        return [*sure, *others[: max(self.trainers_limit - len(sure), 0)]]


def including(saved: Sequence[Saved], new: Saved) -> list[Saved]:
    return [*(each for each in saved if each.place != new.place), new]


def resumable(saved: Sequence[Saved]) -> list[Saved]:
    """Oldest first."""
    return _in_order(each for each in saved if not each.best_only)


def held(saved: Sequence[Saved]) -> list[Saved]:
    """Return the checkpoints that a run continuing from the newest one may roll back to."""
    whole = resumable(saved)
    return [each for each in whole if whole[-1].holds_from <= each.step <= whole[-1].holds_to]


def _in_order(saved: Iterable[Saved]) -> list[Saved]:
    """Sort by step. Checkpoints of the same step keep their order."""
    return sorted(saved, key=lambda each: each.step)
