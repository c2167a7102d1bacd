"""Saves a run so that it can be killed anywhere and resumed to the same result."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import astuple, replace
from functools import partial
from signal import SIGTERM
from signal import Signals as SignalName
from typing import Any, Literal

from stepmeter.checkpoint.data_order import say_inexact
from stepmeter.checkpoint.final_weights import BestWeights, FinalWeights
from stepmeter.checkpoint.finding import was_looked_up
from stepmeter.checkpoint.manager import CheckpointManager
from stepmeter.checkpoint.policy import Cadence
from stepmeter.checkpoint.retention import Retention, Saved, including, resumable
from stepmeter.checkpoint.scored import ScoredWeights
from stepmeter.checkpoint.settings import settings_digest
from stepmeter.checkpoint.signals import Signals
from stepmeter.checkpoint.trainer_state import Kept
from stepmeter.checks import check_count, check_number, check_switch
from stepmeter.engine.callback import Callback
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.run import Run
from stepmeter.engine.tracking import EPOCH_LOSS, MetricTracker
from stepmeter.records.improvement import Mode, Monitored, choose_mode, find_metric, name_of
from stepmeter.records.types import Boundary, Ending, Epoch, Evaluation
from stepmeter.store import layout
from stepmeter.store.index import checkpoints_in, step_of
from stepmeter.text import number

_OF_ONE_RUN = ("_shelf", "_saver", "_signals", "_watch", "_scored", "_final", "_after_training")
# Stored checkpoints can give this as a reason to stay stopped, which it is not.
_TRAINERS_STOP = "a callback of the trainer asked to stop"


class Checkpoint(Callback):
    """Save at each epoch's end, or on the cadence given; on a new best; and at the run's end.

    Args:
        every_steps: Save at the multiples of this step.
        every_seconds: Save when this much time has passed since the last save.
        keep_last: How many of the newest checkpoints to keep, beside those that the trainer's own
            settings keep. `None` keeps all. `"auto"` keeps two, or follows `save_total_limit`.
        monitor: A validation metric, `"loss"` for the epoch's mean, or a function of the run.
        mode: `"min"` or `"max"`, where the name does not make it plain.
        keep_best: How many of the best checkpoints to keep, beside the newest.
        restore_best: Whether to load the best weights into the model when training ends.
        keep_every_steps: Save at the multiples of this step, and keep those for good.
        asynchronous: Whether training goes on while a copy of its state is written.
        signal: A signal, such as `"SIGUSR1"`, that saves and exits as SIGTERM does.
    """

    def __init__(
        self,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep_last: int | Literal["auto"] | None = "auto",
        monitor: Monitored | None = None,
        mode: Mode | None = None,
        keep_best: int = 1,
        restore_best: bool = False,
        keep_every_steps: int | None = None,
        asynchronous: bool = True,
        signal: int | str | None = None,
    ) -> None:
        self.cadence = Cadence(
            _count_or_none("every_steps", every_steps),
            None if every_seconds is None else check_number("every_seconds", every_seconds),
        )
        self.restore_best = check_switch("restore_best", restore_best)
        self.asynchronous = check_switch("asynchronous", asynchronous)
        self.keep_last: int | Literal["auto"] | None = (
            keep_last if keep_last == "auto" else _count_or_none("keep_last", keep_last)
        )
        self.keep_best = check_count("keep_best", keep_best)
        self.keep_every_steps = _count_or_none("keep_every_steps", keep_every_steps)
        if monitor is None and (restore_best or mode is not None or keep_best != 1):
            raise ValueError(
                'restore_best, keep_best and mode need a value to go by: pass monitor="val_loss"'
            )
        self.monitored = None if monitor is None else (monitor, choose_mode(monitor, mode))
        self.signals = {SIGTERM, *([] if signal is None else [_signal_named(signal)])}
        self.kept = Kept()
        """The paths of the `last` and the `best` checkpoint, once training has ended."""
        self._shelf: CheckpointManager | None = None
        self._saved: list[Saved] = []
        self._scored_by: list[str] | None = None
        self._retention = Retention(None)
        self._saved_place: list[Any] = [0]
        self._stop: list[Any] | None = None
        """Why the run is to stop, the digest of its settings, and any further reasons."""
        self._after_training: Callable[[], None] | None = None

    def on_train_begin(self, run: Run) -> None:
        if sum(isinstance(callback, Checkpoint) for callback in run.callbacks) > 1:
            raise ValueError("Monitor takes one Checkpoint, which can combine several cadences")
        assert run.adapter.saving is not None
        self._saver = run.adapter.saving
        self._begin_watch(run)
        self._begin_retention()
        self._settings = settings_digest(run.plan, [*run.callbacks, *self._saver.trainer_callbacks])
        self._stay_stopped(run)
        name = layout.ANY_CHECKPOINT.fullmatch(
            run.plan.checkpoint.name if run.plan.checkpoint else ""
        )
        if name and name[2]:
            say_inexact(run, "it holds the weights that were scored, not all of a step's state")
        self._scored = ScoredWeights(run.plan, self._saver.writes)
        self._final = FinalWeights(run)
        self._after_training = None
        self._score: float | None = None
        self._epoch_began = self._has_voted = False
        self._exit_signal: int | None = None
        self._saved_at = time.monotonic()
        shelf = CheckpointManager(
            run, self._saver, self._retention, self._saved, self._watch is not None
        )
        self._shelf = shelf
        self._signals = Signals(
            self.signals, self._saver.engine, self._saver.shield_workers, lambda: shelf.is_writing
        )
        run.totals.saves.by_stepmeter = True

    def on_epoch_begin(self, run: Run) -> None:
        self._epoch_began = True

    def on_validation_begin(self, run: Run) -> None:
        # Once a validation has given the score, a later one at this step must not replace it.
        if self._watch is not None and self._watch.monitor != EPOCH_LOSS and not self._is_scored():
            self._scored.begin_validation()

    def on_refresh(self) -> None:
        self._scored.end_forward()

    def on_validation_batches_end(self, run: Run) -> None:
        self._scored.end_forward()

    def on_validation(self, evaluation: Evaluation) -> None:
        if self._watch is not None:
            self._note(self._watch, self._watch.at_validation(self.run, evaluation))

    def after_validations(self) -> None:
        if self._watch is not None:
            self._note(self._watch, self._watch.after_validations(self.run))

    def on_epoch_end(self, epoch: Epoch) -> None:
        if self._watch is not None:
            self._note(self._watch, self._watch.at_epoch_end(self.run, epoch))

    def save_if_due(self, boundary: Boundary) -> None:
        run, shelf = self.run, self._shelf
        # Before an epoch begins, the state is still that of the checkpoint which was resumed.
        if shelf is None or not self._epoch_began or not run.step:
            run.save_wanted |= boundary.save_requested
            return
        if not self._is_scored():
            # Weights that were validated where no save can come, as before the first step.
            self._score = None
        shelf.poll()
        if boundary.save_requested or self._is_due(boundary, shelf) or self._is_best(shelf):
            with self._saver.engine.pauses.during("checkpoint"):
                self._save(boundary, shelf)
        self._score = None

    def save_if_best_inside_step(self) -> None:
        """The trainer has validated in an accumulation window, whose update changes the weights."""
        if (shelf := self._shelf) is None:
            return
        self.after_validations()
        if self._is_best(shelf, best_only=True):
            with self._saver.engine.pauses.during("checkpoint"):
                began = time.perf_counter()
                shelf.collect()
                if self._is_best(shelf, best_only=True):
                    self._save_scored(shelf, began, not self.asynchronous, always=True)
        self._score = None

    def on_train_end(self, ending: Ending) -> None:
        shelf, self._shelf = self._shelf, None
        assert shelf is not None
        try:
            self._scored.release()
            shelf.close(failed=ending.error is not None)
            if ending.error is None and (caught := self._exit_signal or self._signals.received):
                self._signals.exit(caught)
        finally:
            self._signals.release()
            self._saved, self.kept = shelf.saved, shelf.kept(shelf.saved)
        if ending.error is None and self.restore_best:
            self._restore(self.kept)
        elif ending.error is None and not self._saver.loads_best:
            self._after_training = partial(self._final.settle, shelf.storage.folder)

    def after_training(self) -> None:
        """The trainer has run its last hook, and is about to return."""
        action, self._after_training = self._after_training, None
        if action is not None:
            with WarnOnError(self.run, "keeping the model's final weights"):
                action()
            if self.run.plan.sharded:
                self.run.ranks.part()

    def state_dict(self) -> dict[str, Any]:
        saved = self._saved if self._shelf is None else self._shelf.expected
        return {
            "saved": [list(record) for record in saved],
            "scored_by": self._scored_by,
            "retention": list(astuple(self._retention)),
            "place": self._saved_place,
            "stop": self._stop,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = [Saved(*record) for record in state["saved"]]
        self._scored_by, self._saved_place = state["scored_by"], state["place"]
        self._stop, self._retention = state["stop"], Retention(*state["retention"])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(_OF_ONE_RUN)

    def _stay_stopped(self, run: Run) -> None:
        if self._stop is None or self._stop[1] != self._settings or not run.plan.checkpoint:
            return
        for reason in (self._stop[0], *self._stop[2:]):
            if reason != _TRAINERS_STOP:
                run.request_stop(reason)
        if run.stop_reasons and run.may_stop:
            run.message(
                f"this run stopped at step {run.step}; to train it further, change its length or "
                "the callback that stopped it"
            )

    def _begin_watch(self, run: Run) -> None:
        ours, trainers = self.monitored, self._saver.monitored
        if (
            ours
            and trainers
            and self._saver.loads_best
            and not _alike([name_of(ours[0]), ours[1]], trainers)
        ):
            raise ValueError(
                f"Checkpoint keeps the {ours[1]} of {name_of(ours[0])!r}, but the trainer is to "
                f"load the {trainers[1]} of {trainers[0]!r} at the end. Name one metric in both."
            )
        monitored = ours or trainers
        self._watch = None if monitored is None else MetricTracker(*monitored)
        if self._watch is not None:
            self._watch.begin(run)

    def _begin_retention(self) -> None:
        """Take over what was kept so far, so that other settings delete none of it."""
        saver, watch = self._saver, self._watch
        earlier, scored_by = self._retention, self._scored_by
        rescored = False
        if watch is not None:
            self._scored_by = [watch.name, watch.mode]
            if scored_by is not None:
                rescored = not _alike(self._scored_by, scored_by)
            elif saver.earlier_best and _alike(self._scored_by, saver.earlier_best[1]):
                best = saver.earlier_best[0]
                self._saved = including(self._saved, best)
                earlier = replace(earlier, spared=[*earlier.spared, best.step])
        last = saver.keep_last if self.keep_last == "auto" else self.keep_last
        mode, limit = (watch or earlier).mode, saver.trainers_limit
        rule = Retention(last, self.keep_best, mode, self.keep_every_steps, trainers_limit=limit)
        self._retention = self.run.ranks.on_first(
            partial(self._keeping_named, rule.after(earlier, self._saved, rescored))
        )
        if rescored:
            self._saved = [record._replace(score=None) for record in self._saved]

    def _keeping_named(self, rule: Retention) -> Retention:
        """A command that names its checkpoint needs it again at the next launch."""
        run, checkpoint = self.run, self.run.plan.checkpoint
        if checkpoint is None or was_looked_up(checkpoint):
            return rule
        if any(step_of(each) > run.step for each in checkpoints_in(checkpoint.parent)):
            return replace(rule, spared=sorted({*rule.spared, run.step}))
        # A script may look for the newest by itself, and so name another at each launch.
        return replace(rule, named=run.step)

    def _is_scored(self) -> bool:
        watch = self._watch
        return self._score is not None and watch is not None and watch.checked_step == self.run.step

    def _note(self, watch: MetricTracker, improved: bool | None) -> None:
        if improved is not None and watch.value is not None and math.isfinite(watch.value):
            self._score = watch.value

    def _is_due(self, boundary: Boundary, shelf: CheckpointManager) -> bool:
        run, saver, saved_step = self.run, self._saver, self._saved_place[0]
        if boundary.final or saver.trainer_stopped:
            return True
        if self.cadence.is_due_by_count(run.step, not run.epoch_open, saved_step):
            return True
        if self._retention.is_milestone(run.step) and run.step != saved_step:
            return True
        if self.cadence.is_due_by_time(time.monotonic() - self._saved_at) and not shelf.is_writing:
            if run.plan.world_size == 1:
                return True
            if run.rank == 0 and not self._has_voted:
                self._has_voted = True
                run.request_save()
        return False

    def _is_best(self, shelf: CheckpointManager, best_only: bool = False) -> bool:
        step, score = self.run.step, self._score
        if score is None or any((s.step, s.score) == (step, score) for s in shelf.expected):
            return False
        record = Saved(step, score, best_only=best_only)
        return record in self._retention.best_of(including(shelf.saved, record))

    def _save(self, boundary: Boundary, shelf: CheckpointManager) -> None:
        run, saver, began = self.run, self._saver, time.perf_counter()
        # Votes that were on their way belong in this checkpoint.
        saver.engine.agree(boundary)
        due = boundary.save_requested or self._is_due(boundary, shelf)
        shelf.collect()
        news = run.ranks.gather((self._signals.received, run.stop_reasons))
        caught = self._exit_signal = next((signal for signal, _ in news if signal), None)
        requested = (reason for _, reasons in news for reason in reasons)
        reasons = list(filter(None, dict.fromkeys([saver.engine.stop_reason, *requested])))
        self._stop = [reasons[0], self._settings, *reasons[1:]] if reasons else None
        final = boundary.final or saver.trainer_stopped
        wait = final or bool(caught) or not self.asynchronous
        if self._score is not None:
            began = self._save_scored(shelf, began, wait)
        # What can change between two boundaries of one step.
        place = [run.step, run.epoch_open, run.totals.validations.count, bool(reasons)]
        record, before = self._record(shelf)
        is_new = place != self._saved_place or (before and record.for_trainer > before.for_trainer)
        if self._is_best(shelf) or ((due or caught) and is_new):
            self._saved_place = place
            shelf.collect()
            shelf.save(record, wait, began, is_last=final)
        if final and not self.restore_best and not saver.loads_best:
            self._final.note_last_save()
        self._has_voted, self._saved_at = False, time.monotonic()
        if caught and not final:
            run.message(f"exiting at step {run.step} on {SignalName(caught).name}")
            self._signals.exit(caught)

    def _save_scored(
        self, shelf: CheckpointManager, began: float, wait: bool, always: bool = False
    ) -> float:
        """Weights that have changed since they were scored get a file of their own, if best.

        Returns the time from which the next save has kept training waiting.
        """
        run, scored, score = self.run, self._scored, self._score
        states = run.ranks.gather((scored.have_changed(), scored.can_be_put_back()))
        has_changed = any(changed for changed, _ in states)
        if not has_changed and not always:
            return began
        is_best, self._score = self._is_best(shelf, best_only=True), None
        if is_best and has_changed and not all(possible for _, possible in states):
            run.warn_once(
                "a best score is left out, because the weights changed after the validation and "
                "could not be kept: the model's layers changed, or host memory has no room"
            )
        elif is_best:
            with scored.put_back() if has_changed else contextlib.nullcontext():
                shelf.save(Saved(run.step, score, best_only=True), wait, began)
        return time.perf_counter()

    def _record(self, shelf: CheckpointManager) -> tuple[Saved, Saved | None]:
        """This step's checkpoint, and the one that it replaces."""
        step, asked = self.run.step, self._saver.asked
        before = next((each for each in resumable(shelf.saved) if each.step == step), None)
        record = before._replace(elsewhere=None) if before else Saved(step)
        if asked is not None and asked.step == step:
            record = record._replace(for_trainer=True, trainers_best=asked.trainers_best)
        return record if self._score is None else record._replace(score=self._score), before

    def _restore(self, kept: Kept) -> None:
        run = self.run
        if kept.best is None or kept.best_score is None or not run.ranks.on_first(kept.best.exists):
            run.warn("there is no best checkpoint, so the model keeps its last weights")
            return
        assert self._watch is not None
        what = (
            f"the weights of step {kept.best_step} ({self._watch.name} {number(kept.best_score)})"
        )
        best = BestWeights(run, self._saver, kept.best, what)
        best.restore()
        self._after_training = best.settle


def has_checkpoint(callbacks: Iterable[Callback]) -> bool:
    return any(isinstance(callback, Checkpoint) for callback in callbacks)


def _alike(first: Iterable[str], second: Iterable[str]) -> bool:
    (name, mode), (other_name, other_mode) = first, second
    return find_metric(name, [other_name]) is not None and mode == other_mode


def _count_or_none(name: str, value: int | None) -> int | None:
    return None if value is None else check_count(name, value)


def _signal_named(name: int | str) -> SignalName:
    for known in SignalName:
        spellings = (known.value, known.name, known.name.removeprefix("SIG"))
        if name in spellings and name is not True and known.name not in ("SIGKILL", "SIGSTOP"):
            return known
    raise ValueError(f'signal must be one that can be caught, such as "SIGUSR1"; got {name!r}')
