"""Tracks the current step's score, and saves the scored weights if they change afterwards."""

import contextlib
import math
import time
from collections.abc import Iterable
from typing import NamedTuple

from stepmeter.checkpoint.manager import CheckpointManager
from stepmeter.checkpoint.retention import Saved
from stepmeter.checkpoint.scored import ScoredWeights
from stepmeter.checkpoint.trainer_state import SaveSettings
from stepmeter.engine.run import Run
from stepmeter.engine.tracking import EPOCH_LOSS, MetricTracker
from stepmeter.records.improvement import Mode, Monitored, find_metric, name_of
from stepmeter.records.types import Epoch, Evaluation, Logged


class Ranking(NamedTuple):
    """The metric that says which checkpoint is best."""

    name: str
    mode: Mode

    def is_like(self, other: Iterable[str]) -> bool:
        name, mode = other
        return find_metric(self.name, [name]) is not None and self.mode == mode


class Scores:
    """Tracks the monitored metric. Without one, it does nothing."""

    def __init__(
        self, run: Run, settings: SaveSettings, ours: tuple[Monitored, Mode] | None
    ) -> None:
        """Without `ours`, it follows the metric by which the trainer picks its best model."""
        trainers = settings.monitored
        if ours and trainers and settings.loads_best:
            _require_alike(Ranking(name_of(ours[0]), ours[1]), Ranking(*trainers))
        self._run = run
        self._weights = ScoredWeights(run.plan, settings.writes)
        self._score: float | None = None
        self._tracker = (
            None if (monitored := ours or trainers) is None else MetricTracker(*monitored)
        )
        if self._tracker is not None:
            self._tracker.begin(run)

    @property
    def ranking(self) -> Ranking | None:
        return None if self._tracker is None else Ranking(self._tracker.name, self._tracker.mode)

    @property
    def current(self) -> float | None:
        """This step's score, or `None`. An earlier step's score belongs to other weights."""
        is_current = self._tracker is not None and self._tracker.checked_step == self._run.step
        return self._score if is_current else None

    def begin_validation(self) -> None:
        # Once a validation has given the score, a later one at this step must not replace it.
        tracker = self._tracker
        is_validated = tracker and tracker.monitor != EPOCH_LOSS and not tracker.is_logged
        if is_validated and self.current is None:
            self._weights.begin_validation()

    def end_forward(self) -> None:
        self._weights.end_forward()

    def at_validation(self, evaluation: Evaluation) -> None:
        if self._tracker is not None:
            self._note(self._tracker.at_validation(self._run, evaluation))

    def after_validations(self) -> None:
        if self._tracker is not None:
            self._note(self._tracker.after_validations(self._run))

    def at_logged(self, logged: Logged) -> None:
        if self._tracker and (improved := self._tracker.at_logged(self._run, logged)) is not None:
            self._weights.release()
            self._note(improved)

    def at_epoch_end(self, epoch: Epoch) -> None:
        if self._tracker is not None:
            self._note(self._tracker.at_epoch_end(self._run, epoch))

    def forget(self) -> None:
        self._score = None

    def release(self) -> None:
        self._weights.release()

    def is_new_best(self, manager: CheckpointManager, best_only: bool = False) -> bool:
        step, score = self._run.step, self.current
        if score is None or any((s.step, s.score) == (step, score) for s in manager.expected):
            return False
        return manager.would_be_best(Saved(step, score, best_only=best_only))

    def save_weights(
        self, manager: CheckpointManager, began: float, wait: bool, inside_step: bool
    ) -> float:
        """Save the best scored weights separately, if this step's checkpoint will not hold them.

        Returns the time from which the next save counts as blocking training.
        """
        run, scored, score = self._run, self._weights, self.current
        if score is None:
            return began
        states = run.ranks.gather((scored.have_changed(), scored.can_be_put_back()))
        has_changed = any(changed for changed, _ in states)
        if not has_changed and not inside_step:
            return began
        if has_changed:
            # This step's checkpoint may be about to be replaced by one with other weights.
            manager.saved = [
                each._replace(score=None)
                if each.place == (run.step, False) and not inside_step
                else each
                for each in manager.saved
            ]
        is_best, self._score = self.is_new_best(manager, best_only=True), None
        if is_best and has_changed and not all(possible for _, possible in states):
            run.warn_once(
                "a best checkpoint was not saved, because the weights changed after the "
                "validation and could not be kept: the model's layers changed, or host memory "
                "has no room"
            )
        elif is_best:
            with scored.put_back() if has_changed else contextlib.nullcontext():
                manager.save(Saved(run.step, score, best_only=True), wait, began)
        return time.perf_counter()

    def _note(self, improved: bool | None) -> None:
        assert self._tracker is not None
        if improved is not None:
            value = self._tracker.value
            self._score = value if value is not None and math.isfinite(value) else None


def _require_alike(ours: Ranking, trainers: Ranking) -> None:
    if not ours.is_like(trainers):
        raise ValueError(
            f"Checkpoint keeps the {ours.mode} of {ours.name!r}, but the trainer is to load the "
            f"{trainers.mode} of {trainers.name!r} at the end. Name one metric in both."
        )
