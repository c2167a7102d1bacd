"""Follows one value through a run, for early stopping, the plateau schedule and checkpoints."""

import difflib
import re
from collections.abc import Collection
from typing import Any

from stepmeter.checks import check_number
from stepmeter.engine.run import Run
from stepmeter.engine.status import TRAINER
from stepmeter.records.improvement import (
    Mode,
    Monitored,
    choose_mode,
    find_metric,
    improves,
    name_of,
)
from stepmeter.records.types import Epoch, Evaluation
from stepmeter.store.secrets import safe_name

EPOCH_LOSS = "loss"
# Above the likeness of val_acc and val_auc, and below that of val_loss and val_lsos.
_MISSPELLING_LIKENESS = 0.87


class MetricTracker:
    """Knows the best of a monitored value, and how many checks ago that was.

    `at_validation`, `after_validations` and `at_epoch_end` say whether the value improved, or
    `None` if it was not checked. They give the same answer on every rank.
    """

    def __init__(self, monitor: Monitored, mode: Mode | None, min_delta: float = 0.0) -> None:
        self.mode = choose_mode(monitor, mode)
        self.name = safe_name(name_of(monitor))
        self.monitor = self.name if isinstance(monitor, str) else monitor
        self.min_delta = check_number("min_delta", min_delta, zero_allowed=True)
        self.value: float | None = None
        self.best: float | None = None
        self.best_step: int | None = None
        self.checked_step: int | None = None
        self.checks_since_best = 0
        self.spelling: str | None = None
        """The metric that was checked last: `monitor`, or its other spelling."""
        self.due_step: int | None = None
        """The step of a validation for which the function is still to be checked."""

    def begin(self, run: Run) -> None:
        """Refuse a name as early as it can be known to be wrong."""
        self._validators = set(run.unheard_validators)
        self._names: set[str] = set()
        if not isinstance(self.monitor, str) or self.monitor == EPOCH_LOSS:
            return
        if not self._validators:
            raise ValueError(
                f"{self.monitor!r} is monitored, but this run has no validation. Turn on the "
                f'trainer\'s, add sm.Validation, or monitor "{EPOCH_LOSS}".'
            )
        # A module may leave a metric out of a trial, so its absence alone proves nothing.
        names = [safe_name(name) for name in run.plan.previewed_metrics or ()]
        if self._validators == {TRAINER} and any(_misspells(self.monitor, name) for name in names):
            self._require(self.monitor, names)

    def at_validation(self, run: Run, evaluation: Evaluation) -> bool | None:
        if not isinstance(self.monitor, str):
            if not run.unheard_validators:
                self.due_step = evaluation.step
            return None
        if self.monitor == EPOCH_LOSS:
            return None
        if (name := find_metric(self.monitor, evaluation.metrics)) is not None:
            self._names.add(name)
            return self._check_metric(name, evaluation)
        self._names.update(evaluation.metrics)
        all_heard = evaluation.source in self._validators and not run.unheard_validators
        if all_heard and self.checked_step is None:
            self._require(self.monitor, self._names)
        return None

    def after_validations(self, run: Run) -> bool | None:
        step, self.due_step = self.due_step, None
        return None if step is None else self._check_function(run, step)

    def at_epoch_end(self, run: Run, epoch: Epoch) -> bool | None:
        if not epoch.complete:
            return None
        if self.monitor == EPOCH_LOSS and epoch.loss is not None:
            return self._check(epoch.loss, epoch.step)
        if callable(self.monitor) and not self._validators:
            return self._check_function(run, epoch.step)
        return None

    def state_dict(self) -> dict[str, Any]:
        names = ("name", "value", "best", "best_step", "checked_step", "checks_since_best")
        return {name: getattr(self, name) for name in (*names, "spelling", "due_step")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Another metric's best would be a meaningless bar to clear.
        if find_metric(self.name, [safe_name(state["name"])]):
            vars(self).update(state, name=self.name)
            self.spelling = self.spelling and safe_name(self.spelling)

    def _check_metric(self, name: str, evaluation: Evaluation) -> bool | None:
        if self.spelling not in (None, name):
            # Both spellings are produced, so they are two metrics, and the exact one is meant.
            if name != self.monitor:
                return None
            self.best = self.best_step = self.checked_step = None
            self.checks_since_best = 0
        self.spelling = name
        return self._check(evaluation.metrics[name], evaluation.step)

    def _check_function(self, run: Run, step: int) -> bool | None:
        assert callable(self.monitor)
        return self._check(run.ranks.mean_by_name({"": float(self.monitor(run))})[""], step)

    def _check(self, value: float, step: int) -> bool | None:
        # Trainers sometimes validate the same weights twice, which must not use up patience.
        if step == self.checked_step:
            return None
        self.checked_step, self.value = step, value
        if improves(value, self.best, self.mode, self.min_delta):
            self.best, self.best_step, self.checks_since_best = value, step, 0
            return True
        self.checks_since_best += 1
        return False

    @staticmethod
    def _require(name: str, names: Collection[str]) -> None:
        if find_metric(name, names) is None:
            near = difflib.get_close_matches(name, names, n=1)
            raise ValueError(
                f"{name!r} is monitored, but validation produced {sorted(names) or 'no metrics'}."
                + (f" Did you mean {near[0]!r}?" if near else "")
            )


def _misspells(name: str, other: str) -> bool:
    name, other = (re.sub(r"^eval", "val", each.lower()) for each in (name, other))
    if re.findall(r"\d+", name) != re.findall(r"\d+", other):
        return False
    return difflib.SequenceMatcher(None, name, other).ratio() >= _MISSPELLING_LIKENESS
