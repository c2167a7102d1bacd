"""Tracks one metric through a run, for early stopping, the plateau schedule and checkpoints."""

import difflib
import functools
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
from stepmeter.records.reward import REWARD_NAMES
from stepmeter.records.types import Boundary, Epoch, Evaluation, Logged
from stepmeter.store.secrets import safe_name

EPOCH_LOSS = "loss"
# Above the similarity of val_acc and val_auc, and below that of val_loss and val_lsos.
_MISSPELLING_LIKENESS = 0.87
_VALIDATION_NAME = re.compile(r"e?val(id|idation)?[_/]")
_STEPS_BEFORE_WARNING = 100


class MetricTracker:
    """Knows the best of a monitored value, and how many checks ago that was.

    `at_validation`, `after_validations`, `at_logged` and `at_epoch_end` say whether the value
    improved, or `None` if it was not checked. They give the same answer on every rank.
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
        self.is_logged = False
        """Whether the name has turned out to be that of a training metric."""

    def begin(self, run: Run) -> None:
        """Prepare for a run, and raise if the metric's name is already known to be wrong."""
        self._validators = set(run.unheard_validators)
        self._names: set[str] = set()
        self._may_be_logged = self._has_requested = self._has_warned = False
        if not isinstance(self.monitor, str) or self.monitor == EPOCH_LOSS:
            return
        is_validations = bool(_VALIDATION_NAME.match(self.monitor))
        if is_validations and not self._validators:
            raise ValueError(
                f"{self.monitor!r} is monitored, but this run has no validation. Turn on the "
                f'trainer\'s, add sm.Validation, or monitor "{EPOCH_LOSS}" or a training metric.'
            )
        # A module may leave a metric out of the sanity check, so its absence alone proves nothing.
        names = [safe_name(name) for name in run.plan.previewed_metrics or ()]
        misspells = _misspells if is_validations else _misspells_a_word
        is_near = any(misspells(self.monitor, name) for name in names)
        if self._validators == {TRAINER} and is_near and not self.is_logged:
            self._require(self.monitor, names)
        was_validated = bool(self._validators) and (self.spelling or self.monitor in names)
        self._may_be_logged = self.is_logged or not (is_validations or was_validated)
        # Only in Lightning can a validation metric have the same name as a training metric. The
        # validation metric is then the one that is monitored.
        may_be_both = run.plan.trainer == "lightning" and TRAINER in self._validators and not names
        if self.is_logged or _is_trainings(self.monitor) or not may_be_both:
            self._request(run)

    def at_validation(self, run: Run, evaluation: Evaluation) -> bool | None:
        if evaluation.requested:
            return None
        if not isinstance(self.monitor, str):
            if not run.unheard_validators:
                self.due_step = evaluation.step
            return None
        if self.monitor == EPOCH_LOSS or self.is_logged:
            return None
        if (name := find_metric(self.monitor, evaluation.metrics)) is not None:
            self._names.add(name)
            if self._has_requested:
                run.withdraw_metric(self.monitor)
            self._may_be_logged = self._has_requested = False
            return self._check_metric(name, evaluation)
        self._names.update(evaluation.metrics)
        all_heard = evaluation.source in self._validators and not run.unheard_validators
        if all_heard and self._may_be_logged:
            self._request(run)
        elif all_heard and self.checked_step is None:
            self._require(self.monitor, self._names)
        return None

    def at_logged(self, run: Run, logged: Logged) -> bool | None:
        if not self._has_requested:
            return None
        if self.name in logged.values:
            self.is_logged = True
            return self._check(logged.values[self.name], run.step)
        if self.name not in logged.names and run.step > run.first_step and logged.boundary:
            self._doubt(run, logged, logged.boundary)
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
        return {name: getattr(self, name) for name in (*names, "spelling", "due_step", "is_logged")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The best value of another metric would be meaningless for this one.
        if find_metric(self.name, [safe_name(state["name"])]):
            vars(self).update({"is_logged": False} | state, name=self.name)
            self.spelling = self.spelling and safe_name(self.spelling)

    def _request(self, run: Run) -> None:
        if self._may_be_logged and not self._has_requested:
            self._has_requested = True
            run.request_metric(self.name)

    def _doubt(self, run: Run, logged: Logged, boundary: Boundary) -> None:
        """Handle a metric that has not been logged: raise once it is overdue, and warn before."""
        name = self.name
        is_near = any(_misspells_a_word(name, other) for other in logged.names)
        is_overdue = logged.trainer_has_logged
        if is_overdue is None:
            has_validated = bool(self._validators) and not _is_trainings(name)
            is_overdue = boundary.epoch_ended or has_validated
        if (is_near or is_overdue) and not run.unheard_validators:
            raise ValueError(
                f"{name!r} is monitored, but the run has logged {_listed(name, logged.names)}"
            )
        is_late = run.step - run.first_step >= _STEPS_BEFORE_WARNING and not run.unheard_validators
        is_late &= logged.trainer_has_logged is None
        if (is_near or is_late or boundary.final) and not self._has_warned:
            self._has_warned = True
            run.warn(f"{name!r} is monitored, but so far there are {_listed(name, logged.names)}")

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
            raise ValueError(
                f"{name!r} is monitored, but validation produced {_listed(name, names)}"
            )


def _listed(name: str, names: Collection[str]) -> str:
    near = difflib.get_close_matches(name, names, n=1)
    return f"{sorted(names) or 'no metrics'}." + (f" Did you mean {near[0]!r}?" if near else "")


def _is_trainings(name: str) -> bool:
    return name.startswith("train") or name in REWARD_NAMES


@functools.lru_cache(maxsize=1024)
def _misspells_a_word(name: str, other: str) -> bool:
    """Long names of different metrics share most of their letters, so each word is compared."""
    words, others = (re.findall(r"[a-z]+|\d+", each.lower()) for each in (name, other))
    return len(words) == len(others) and all(map(_may_mean, words, others))


def _may_mean(word: str, twin: str) -> bool:
    # A prefix makes another metric, as in rmse and miou.
    if not word.isalpha() or word.endswith(twin) or twin.endswith(word):
        return word == twin
    likeness = difflib.SequenceMatcher(None, word, twin).ratio()
    return sorted(word) == sorted(twin) or likeness >= _MISSPELLING_LIKENESS


def _misspells(name: str, other: str) -> bool:
    name, other = (re.sub(r"^eval", "val", each.lower()) for each in (name, other))
    if re.findall(r"\d+", name) != re.findall(r"\d+", other):
        return False
    return difflib.SequenceMatcher(None, name, other).ratio() >= _MISSPELLING_LIKENESS
