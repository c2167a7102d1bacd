"""Saves a run so that it can be killed anywhere and resumed to the same result."""

import math
import time
from collections.abc import Iterable
from dataclasses import astuple, replace
from signal import SIGTERM
from signal import Signals as SignalName
from typing import Any, Literal

from stepmeter.checks import check_count, check_number, check_switch
from stepmeter.core.callback import Callback
from stepmeter.core.records import Boundary, Ending, Epoch, Evaluation
from stepmeter.core.run import Run
from stepmeter.core.saver import Kept
from stepmeter.core.watch import Watch
from stepmeter.improvement import Mode, Monitored, choose_mode, find_metric, name_of
from stepmeter.saving.cadence import Cadence
from stepmeter.saving.settings import settings_digest
from stepmeter.saving.shelf import Shelf
from stepmeter.saving.signals import Signals
from stepmeter.store.retention import Retention, Saved, including, resumable
from stepmeter.text import number

_OF_ONE_RUN = ("_shelf", "_saver", "_signals", "_watch")


class Checkpoint(Callback):
    """Save at each epoch's end, or on the cadence given; on a new best; and at the run's end.

    Args:
        every_steps: Save at the multiples of this step.
        every_seconds: Save when this much time has passed since the last save.
        keep_last: How many of the newest checkpoints to keep. `None` keeps all, and `"auto"`
            follows the trainer's settings, or else keeps two.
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
        self._shelf: Shelf | None = None
        self._saved: list[Saved] = []
        self._scored_by: list[str] | None = None
        self._retention = Retention(None)
        self._saved_place: list[Any] = [0]
        self._stop: list[Any] | None = None
        """Why the run stopped, and the digest of its settings."""

    def on_train_begin(self, run: Run) -> None:
        if sum(isinstance(callback, Checkpoint) for callback in run.callbacks) > 1:
            raise ValueError("Monitor takes one Checkpoint, which can combine several cadences")
        assert run.adapter.saving is not None
        self._saver = run.adapter.saving
        self._begin_watch(run)
        self._begin_retention()
        self._settings = settings_digest(run.plan, [*run.callbacks, *self._saver.trainer_callbacks])
        if self._stop is not None and self._stop[1] == self._settings and run.plan.checkpoint:
            run.request_stop(self._stop[0])
            run.message(
                f"this run stopped at step {run.step}; to train it further, change its length or "
                "the callback that stopped it"
            )
        self._score: float | None = None
        self._epoch_began = self._has_voted = False
        self._exit_signal: int | None = None
        self._saved_at = time.monotonic()
        self._shelf = Shelf(run, self._saver, self._retention, self._saved, self._watch is not None)
        self._signals = Signals(self.signals, self._saver.engine, self._saver.shield_workers)
        run.totals.saves.by_stepmeter = True

    def on_epoch_begin(self, run: Run) -> None:
        self._epoch_began = True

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
        if self._watch is not None and self._watch.checked_step != run.step:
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
        if self._is_best(shelf, inside_step=True):
            with self._saver.engine.pauses.during("checkpoint"):
                began = time.perf_counter()
                shelf.collect()
                if self._is_best(shelf, inside_step=True):
                    record = Saved(self.run.step, self._score, inside_step=True)
                    shelf.save(record, not self.asynchronous, began)
        self._score = None

    def on_train_end(self, ending: Ending) -> None:
        shelf, self._shelf = self._shelf, None
        assert shelf is not None
        try:
            shelf.close()
            if ending.error is None and (caught := self._exit_signal or self._signals.received):
                self._signals.exit(caught)
        finally:
            self._signals.release()
            self._saved, self.kept = shelf.saved, shelf.kept(shelf.saved)
        if self.restore_best and ending.error is None:
            self._restore(self.kept)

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

    def _begin_watch(self, run: Run) -> None:
        ours, trainers = self.monitored, self._saver.monitored
        if ours and trainers and not _alike([name_of(ours[0]), ours[1]], trainers):
            raise ValueError(
                f"Checkpoint keeps the {ours[1]} of {name_of(ours[0])!r}, but the trainer is to "
                f"load the {trainers[1]} of {trainers[0]!r} at the end. Name one metric in both."
            )
        monitored = ours or trainers
        self._watch = None if monitored is None else Watch(*monitored)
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
        rule = Retention(last, self.keep_best, (watch or earlier).mode, self.keep_every_steps)
        self._retention = rule.after(earlier, self._saved, rescored)
        if rescored:
            self._saved = [record._replace(score=None) for record in self._saved]

    def _note(self, watch: Watch, improved: bool | None) -> None:
        if improved is not None and watch.value is not None and math.isfinite(watch.value):
            self._score = watch.value

    def _is_due(self, boundary: Boundary, shelf: Shelf) -> bool:
        run, saver, saved_step = self.run, self._saver, self._saved_place[0]
        if boundary.final or saver.trainer_stopped:
            return True
        if self.cadence.is_due_by_count(run.step, not run.epoch_open, saved_step):
            return True
        default = saver.default_every_steps if self.cadence == Cadence() else None
        by_default = default is not None and run.step % default == 0
        if (by_default or self._retention.is_milestone(run.step)) and run.step != saved_step:
            return True
        if self.cadence.is_due_by_time(time.monotonic() - self._saved_at) and not shelf.is_writing:
            if run.plan.world_size == 1:
                return True
            if run.rank == 0 and not self._has_voted:
                self._has_voted = True
                run.request_save()
        return False

    def _is_best(self, shelf: Shelf, inside_step: bool = False) -> bool:
        if self._score is None:
            return False
        record = Saved(self.run.step, self._score, inside_step=inside_step)
        if record in shelf.expected:
            return False
        return record in self._retention.best_of(including(shelf.saved, record))

    def _save(self, boundary: Boundary, shelf: Shelf) -> None:
        run, saver, began = self.run, self._saver, time.perf_counter()
        # Votes that were on their way belong in this checkpoint.
        saver.engine.agree(boundary)
        due = boundary.save_requested or self._is_due(boundary, shelf)
        shelf.collect()
        news = run.ranks.gather((self._signals.received, run.stop_reason))
        caught = self._exit_signal = next((signal for signal, _ in news if signal), None)
        reason = next((reason for _, reason in news if reason), None)
        if reason is None and saver.trainer_stopped and not caught:
            reason = "a callback of the trainer asked to stop"
        self._stop = None if reason is None else [reason, self._settings]
        final = boundary.final or saver.trainer_stopped
        # What can change between two boundaries of one step.
        place = [run.step, run.epoch_open, run.totals.validations.count, bool(reason)]
        if self._is_best(shelf) or ((due or caught) and place != self._saved_place):
            self._saved_place = place
            wait = final or bool(caught) or not self.asynchronous
            shelf.save(Saved(run.step, self._score_of_step(shelf)), wait, began)
        self._has_voted, self._saved_at = False, time.monotonic()
        if caught and not final:
            run.message(f"exiting at step {run.step} on {SignalName(caught).name}")
            self._signals.exit(caught)

    def _score_of_step(self, shelf: Shelf) -> float | None:
        if self._score is not None:
            return self._score
        return next((s.score for s in resumable(shelf.saved) if s.step == self.run.step), None)

    def _restore(self, kept: Kept) -> None:
        if kept.best is None or kept.best_score is None:
            self.run.warn("there is no best checkpoint, so the model keeps its last weights")
            return
        self._saver.load_weights(kept.best)
        assert self._watch is not None
        score = f"{self._watch.name} {number(kept.best_score)}"
        self.run.message(f"restored the weights of step {kept.best_step} ({score})")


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
