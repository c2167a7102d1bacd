"""Which checkpoints to keep: the union of rules that look at nothing but the run's own record."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stepmeter.records.improvement import Mode


class Saved(NamedTuple):
    """Checkpoints store these by position, so a new field goes last and has a default."""

    step: int
    score: float | None = None
    """The monitored value, if it was measured for this checkpoint and is finite."""
    elsewhere: str | None = None
    """The folder of a checkpoint that another run directory owns."""
    best_only: bool = False
    """It holds the weights that were scored, but not all that a resume needs."""
    for_trainer: bool = False
    """The trainer's own settings asked for it."""
    trainers_best: bool = False
    """It was the trainer's best when it was made."""
    renamed: bool = False
    """Someone else's file had its usual name."""
    holds_from: int = 0
    holds_to: int = 0
    """A run that goes on from here may roll back to a checkpoint of these steps."""

    @property
    def place(self) -> tuple[int, bool]:
        return self.step, self.best_only

    def name(self, suffix: str) -> str:
        return (
            f"checkpoint-{self.step}{'-best' * self.best_only}{'-stepmeter' * self.renamed}{suffix}"
        )


@dataclass(frozen=True)
class Retention:
    """Keeps the newest, the best, every so many steps, and what the trainer or a rollback needs."""

    last: int | None
    """`None` keeps all."""
    best: int = 1
    mode: Mode = "min"
    every_steps: int | None = None
    spared: list[int] = field(default_factory=list)
    """Steps whose files stay when the rule lets go of them, because another rule had kept them."""
    trainers_limit: int | None = None
    """How many the trainer keeps of those that it asks for. `None` is all."""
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
            # A resume sets aside what is newer than the last, and needs the best up to there.
            keep.update(self.best_of(saved[: saved.index(whole[-1]) + 1]))
        return [each for each in saved if each in keep]

    def deleted(self, saved: Sequence[Saved]) -> list[Saved]:
        released = _in_order({*saved} - {*self.kept(saved)})
        return [s for s in released if s.elsewhere is None and s.step not in self.spared]

    def after(self, earlier: "Retention", saved: Sequence[Saved], rescored: bool) -> "Retention":
        """This rule in place of `earlier`. `rescored` says that another value now ranks."""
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
    """Those that a run which goes on from the newest needs for a rollback."""
    whole = resumable(saved)
    return [each for each in whole if whole[-1].holds_from <= each.step <= whole[-1].holds_to]


def _in_order(saved: Iterable[Saved]) -> list[Saved]:
    """Two of one step stay in the order in which they were made."""
    return sorted(saved, key=lambda each: each.step)
