"""Saves a run so that it can be killed anywhere and resumed to the same result."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import astuple, replace
from functools import partial
from signal import SIGTERM
from signal import Signals as SignalName
from typing import Any, Literal, NoReturn

from stepmeter.checkpoint.data_order import say_inexact
from stepmeter.checkpoint.final_weights import BestWeights, FinalWeights
from stepmeter.checkpoint.finding import CheckpointError, was_looked_up
from stepmeter.checkpoint.manager import CheckpointManager
from stepmeter.checkpoint.mirror.callback import Mirroring
from stepmeter.checkpoint.mirror.publisher import Launch
from stepmeter.checkpoint.mirror.settings import Mirror
from stepmeter.checkpoint.overlap import saves_before_the_end
from stepmeter.checkpoint.policy import SavePolicy, check_interval
from stepmeter.checkpoint.retention import Retention, Saved, including, resumable
from stepmeter.checkpoint.rollback import is_rollback_due, require_rollback, roll_back, with_holds
from stepmeter.checkpoint.scored import ScoredWeights
from stepmeter.checkpoint.signals import Signals, signal_named
from stepmeter.checkpoint.stored_stop import StoredStop
from stepmeter.checkpoint.timer import SaveTimer
from stepmeter.checkpoint.torchrun import torchrun_id
from stepmeter.checkpoint.trainer_state import Kept, SaveSettings, TrainerState
from stepmeter.checks import Seconds, check_count, check_switch
from stepmeter.engine.callback import Callback
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.pause import Paused
from stepmeter.engine.run import Run
from stepmeter.engine.tracking import EPOCH_LOSS, MetricTracker
from stepmeter.records.improvement import Mode, Monitored, choose_mode, find_metric, name_of
from stepmeter.records.types import Boundary, Ending, Epoch, Evaluation, Logged, SaveDecision
from stepmeter.store import layout
from stepmeter.store.index import checkpoints_in, step_of
from stepmeter.text import number


class Checkpoint(Callback):
    """Save at each epoch's end, or on the cadence given; on a new best; and at the run's end.

    Args:
        every_steps: Save at the multiples of this step.
        every_seconds: Save when this long has passed since the last save, such as `"30m"`.
            `"auto"` saves as often as 1% of the run's time allows.
        keep_last: How many of the newest checkpoints to keep, beside those that the trainer's own
            settings keep. `None` keeps all. `"auto"` keeps two, or follows `save_total_limit`.
        monitor: A validation metric, a logged training metric such as `"reward"`, `"loss"` for
            the epoch's mean, or a function of the run.
        mode: `"min"` or `"max"`, where the name does not make it plain.
        keep_best: How many of the best checkpoints to keep, beside the newest.
        restore_best: Whether to load the best weights into the model when training ends.
        keep_every_steps: Save at the multiples of this step, and keep those for good.
        asynchronous: Whether training goes on while a copy of its state is written.
        signal: A signal, such as `"SIGUSR1"`, that saves and exits as SIGTERM does.
        mirror: An fsspec URL, such as `"s3://bucket/runs/gpt"`, that gets a copy of the
            checkpoints and logs in the background.
        mirror_wait_seconds: The longest wait for the last upload. The default depends on whether
            the run ends, pauses or has received a signal.
        check_disk_space: Whether to check that a checkpoint fits, before it is written.

    Example:
        ```python
        saving = sm.Checkpoint(every_steps=500, monitor="val_loss", restore_best=True)
        ```
    """

    run_attributes = (
        "_state",
        "_manager",
        "_tracker",
        "_scored",
        "_final",
        "_signals",
        "_stored_stop",
        "_settle",
        "_mirroring",
        "_timer",
    )

    _manager: CheckpointManager | None = None
    _settle: Callable[[], None] | None = None
    _mirroring: Mirroring | None = None

    def __init__(
        self,
        every_steps: int | None = None,
        every_seconds: Seconds | Literal["auto"] | None = None,
        keep_last: int | Literal["auto"] | None = "auto",
        monitor: Monitored | None = None,
        mode: Mode | None = None,
        keep_best: int = 1,
        restore_best: bool = False,
        keep_every_steps: int | None = None,
        asynchronous: bool = True,
        signal: int | str | None = None,
        mirror: str | None = None,
        mirror_wait_seconds: Seconds | None = None,
        check_disk_space: bool = True,
    ) -> None:
        self.policy = SavePolicy(
            _count_or_none("every_steps", every_steps),
            check_interval(every_seconds),
            _count_or_none("keep_every_steps", keep_every_steps),
        )
        self.restore_best = check_switch("restore_best", restore_best)
        self.asynchronous = check_switch("asynchronous", asynchronous)
        self.keep_last: int | Literal["auto"] | None = (
            keep_last if keep_last == "auto" else _count_or_none("keep_last", keep_last)
        )
        self.keep_best = check_count("keep_best", keep_best)
        self.keep_every_steps = self.policy.keep_every_steps
        if monitor is None and (restore_best or mode is not None or keep_best != 1):
            raise ValueError(
                "restore_best, keep_best and mode need a metric to rank checkpoints by: pass "
                'monitor="val_loss"'
            )
        self.monitored = None if monitor is None else (monitor, choose_mode(monitor, mode))
        self.signals = {SIGTERM, *([] if signal is None else [signal_named(signal)])}
        self.mirror = Mirror.given(mirror, mirror_wait_seconds)
        self._checks_room = check_switch("check_disk_space", check_disk_space)
        self.kept = Kept()
        """The paths of the `last` and the `best` checkpoint, once training has ended."""
        self._saved: list[Saved] = []
        self._scored_by: list[str] | None = None
        self._retention = Retention(None)
        self._saved_place: list[Any] = [0]
        self._stop: list[Any] | None = None
        self._pause: list[Any] | None = None
        """The reason for the pause that made the checkpoint, and the torchrun that ran it."""
        self._doubt: str | None = None
        self._costs: list[list[float]] = []

    @property
    def is_saving(self) -> bool:
        """Whether a save has begun whose `checkpoint` event, warning or error is yet to come."""
        return self._manager is not None and self._manager.is_unreported

    def on_train_begin(self, run: Run) -> None:
        if sum(isinstance(callback, Checkpoint) for callback in run.callbacks) > 1:
            raise ValueError("Monitor takes one Checkpoint, which can combine several cadences")
        reason, torchrun = self._pause or (None, None)
        if torchrun is not None and torchrun == run.ranks.on_first(torchrun_id):
            # torchrun takes any status for a failure, and its restart would undo the pause.
            raise Paused(str(reason))
        state = run.trainer.state
        assert isinstance(state, TrainerState)
        self._state, settings = state, state.settings
        self._begin_tracking(settings)
        self._begin_retention(settings)
        self._stored_stop = StoredStop(run, settings.callbacks)
        self._stored_stop.request_again(self._stop)
        resumed = run.plan.checkpoint and layout.ANY_CHECKPOINT.fullmatch(run.plan.checkpoint.name)
        if resumed and resumed[2]:
            say_inexact(run, "it holds the weights that were scored, not all of a step's state")
        elif self._doubt and run.plan.checkpoint:
            say_inexact(run, self._doubt)
        self._doubt = None
        self._scored = ScoredWeights(run.plan, settings.writes)
        self._final = FinalWeights(run)
        self._score: float | None = None
        self._exit_signal: int | None = None
        self._settle = None
        ranked = self._tracker is not None
        self._manager = manager = CheckpointManager(
            run, state, self._retention, self._saved, ranked
        )
        if self.asynchronous and (ranked or saves_before_the_end(run, self.policy, settings)):
            manager.overlap.prepare(settings)
        self._timer = SaveTimer(run, self.policy, manager, self._costs)
        if self._checks_room:
            manager.room.begin()
        if self.mirror is not None:
            launch = Launch.of(run, self._retention, self._scored_by, settings.suffix)
            self._mirroring = Mirroring(
                run, self.mirror, manager, launch, lambda: self._signals.first
            )
            self._timer.is_uploading = self._mirroring.is_uploading
            manager.room.drop_upload = self._mirroring.drop_upload
        self._signals = Signals(
            self.signals, run, settings.shield_workers, lambda: manager.is_writing
        )

    def on_epoch_begin(self, run: Run) -> None:
        # Only now has every callback begun, and made its requests.
        require_rollback(run, self._state)

    def on_validation_begin(self, run: Run) -> None:
        # Once a validation has given the score, a later one at this step must not replace it.
        tracker = self._tracker
        is_validated = tracker and tracker.monitor != EPOCH_LOSS and not tracker.is_logged
        if is_validated and self._step_score() is None:
            self._scored.begin_validation()

    def on_refresh(self) -> None:
        self._scored.end_forward()

    def on_validation_batches_end(self, run: Run) -> None:
        self._scored.end_forward()

    def on_validation(self, evaluation: Evaluation) -> None:
        if self._tracker is not None:
            self._note_score(self._tracker.at_validation(self.run, evaluation))

    def on_validations_end(self, run: Run) -> None:
        if self._tracker is not None:
            self._note_score(self._tracker.after_validations(run))

    def on_logged(self, logged: Logged) -> None:
        if self._tracker and (improved := self._tracker.at_logged(self.run, logged)) is not None:
            self._scored.release()
            self._note_score(improved)

    def on_epoch_end(self, epoch: Epoch) -> None:
        if self._tracker is not None:
            self._note_score(self._tracker.at_epoch_end(self.run, epoch))

    def checkpoint_due(self, boundary: Boundary) -> bool:
        manager = self._manager
        assert manager is not None
        if boundary.inside_step:
            self.on_validations_end(self.run)
            return self._is_new_best(manager, best_only=True)
        manager.poll()
        return (
            self._timer.poll()
            or self._is_due(boundary)
            or self._is_new_best(manager)
            or manager.owes_save
            or is_rollback_due(self.run)
        )

    def on_checkpoint(self, decision: SaveDecision) -> None:
        run, manager, began = self.run, self._manager, time.perf_counter()
        assert manager is not None
        boundary = decision.boundary
        manager.collect()
        if boundary.inside_step:
            self._save_scored_weights(manager, began, not self.asynchronous, inside_step=True)
            if self._mirroring is not None:
                self._mirroring.after_save()
            return
        if decision.after_error and self._has_saved_step(manager):
            # That checkpoint resumes exactly, and this one might not.
            return
        if has_rolled_back := is_rollback_due(run) and roll_back(run, self._state, manager):
            began = time.perf_counter()
        caught = self._exit_signal = next(
            filter(None, run.ranks.gather(self._signals.received)), None
        )
        self._stop = self._stored_stop.to_store(decision.stop_reasons)
        exits = bool(caught or decision.pause_reason)
        self._pause, self._doubt = None, self._state.doubt
        if decision.pause_reason and not caught:
            self._pause = [decision.pause_reason, run.ranks.on_first(torchrun_id)]
        manager.room.is_ending = boundary.final or exits or decision.after_error
        wait = manager.room.is_ending or not self.asynchronous
        began = self._save_scored_weights(manager, began, wait, inside_step=False)

        record, replaced = self._record_of_step(manager, decision)
        # What can change between two boundaries of one step.
        place = [run.step, run.epoch_open, run.totals.validations.count, bool(self._stop)]
        is_new = place != self._saved_place or (
            replaced and record.for_trainer > replaced.for_trainer
        )
        is_due = self._timer.take() or decision.requested or exits or self._is_due(boundary)
        is_needed = has_rolled_back or manager.owes_save or self._is_new_best(manager)
        if saves := is_needed or bool(is_due and is_new):
            self._saved_place, record = place, with_holds(run, record, manager.saved)
            with self._timer.saving():
                manager.save(record, wait, began, is_last=boundary.final)
        if boundary.final and not self.restore_best and not self._state.settings.loads_best:
            self._final.note_last_save(replace=saves)
        # The weights may change before this step's next boundary.
        self._score = None
        if self._mirroring is not None:
            self._mirroring.after_save(exits, boundary.final, caught)
        if decision.after_error and self._has_saved_step(manager):
            run.message(f"saved step {run.step} after the error, for a resume")
        elif exits and not (boundary.final or decision.after_error):
            self._exit(manager, caught, decision.pause_reason)

    def on_train_end(self, ending: Ending) -> None:
        manager, self._manager = self._manager, None
        assert manager is not None
        is_complete = ending.cause in ("finished", "stopped")
        try:
            self._scored.release()
            manager.close(failed=ending.error is not None)
            if is_complete and (caught := self._exit_signal or self._signals.received):
                self._signals.exit(caught, manager.kept.last)
        finally:
            self._signals.release()
            self._saved, self.kept, self._costs = manager.saved, manager.kept, self._timer.costs
        if is_complete and self.restore_best:
            self._restore_best(self.kept)
        elif is_complete and not self._state.settings.loads_best:
            self._settle = partial(self._final.settle, manager.storage.folder)

    def on_trainer_return(self, run: Run) -> None:
        if self._settle is not None:
            with WarnOnError(run, "keeping the model's final weights"):
                self._settle()
            if run.plan.sharded or self.restore_best:
                run.ranks.part()
        if self._mirroring is not None:
            self._mirroring.after_trainer()

    def state_dict(self) -> dict[str, Any]:
        saved = self._saved if self._manager is None else self._manager.expected
        return {
            "saved": [list(record) for record in saved],
            "scored_by": self._scored_by,
            "retention": list(astuple(self._retention)),
            "place": self._saved_place,
            "stop": self._stop,
            "pause": self._pause,
            "doubt": self._doubt,
            "costs": self._costs if self._manager is None else self._timer.costs,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = [Saved(*record) for record in state["saved"]]
        self._scored_by, self._saved_place = state["scored_by"], state["place"]
        self._stop, self._retention = state["stop"], Retention(*state["retention"])
        self._pause, self._doubt = state.get("pause"), state.get("doubt")
        self._costs = state.get("costs", [])

    def _has_saved_step(self, manager: CheckpointManager) -> bool:
        return any(record.step == self.run.step for record in resumable(manager.saved))

    def _exit(self, manager: CheckpointManager, caught: int | None, reason: str | None) -> NoReturn:
        """Leave the script, after this step's save."""
        step = self.run.step
        if caught:
            self.run.message(f"exiting at step {step} on {SignalName(caught).name}")
            self._signals.exit(caught, manager.kept.last)
        if not self._has_saved_step(manager):
            # Status 75 would have a chain of jobs repeat the same steps for ever.
            raise CheckpointError(
                f"Could not pause at step {step} ({reason}), because its weights are not finite. "
                "Earlier checkpoints are untouched: remove the cause, and resume from the latest."
            )
        self.run.message(f"saved step {step}, and pausing: {reason}")
        raise Paused(str(reason))

    def _begin_tracking(self, settings: SaveSettings) -> None:
        ours, trainers = self.monitored, settings.monitored
        if (
            ours
            and trainers
            and settings.loads_best
            and not _alike([name_of(ours[0]), ours[1]], trainers)
        ):
            raise ValueError(
                f"Checkpoint keeps the {ours[1]} of {name_of(ours[0])!r}, but the trainer is to "
                f"load the {trainers[1]} of {trainers[0]!r} at the end. Name one metric in both."
            )
        monitored = ours or trainers
        self._tracker = None if monitored is None else MetricTracker(*monitored)
        if self._tracker is not None:
            self._tracker.begin(self.run)

    def _begin_retention(self, settings: SaveSettings) -> None:
        """Take over what was kept so far, so that other settings delete none of it."""
        tracker, earlier, scored_by = self._tracker, self._retention, self._scored_by
        rescored = False
        if tracker is not None:
            self._scored_by = [tracker.name, tracker.mode]
            if scored_by is not None:
                rescored = not _alike(self._scored_by, scored_by)
            elif settings.earlier_best and _alike(self._scored_by, settings.earlier_best[1]):
                best = settings.earlier_best[0]
                self._saved = including(self._saved, best)
                earlier = replace(earlier, spared=[*earlier.spared, best.step])
        last = settings.keep_last if self.keep_last == "auto" else self.keep_last
        mode = (tracker or earlier).mode
        rule = Retention(last, self.keep_best, mode, self.keep_every_steps, [], settings.limit)
        rule = rule.after(earlier, self._saved, rescored)
        self._retention = self.run.ranks.on_first(partial(_keeping_named, self.run, rule))
        if rescored:
            self._saved = [record._replace(score=None) for record in self._saved]

    def _note_score(self, improved: bool | None) -> None:
        assert self._tracker is not None
        if improved is not None:
            value = self._tracker.value
            self._score = value if value is not None and math.isfinite(value) else None

    def _step_score(self) -> float | None:
        """A score from an earlier step is of other weights."""
        is_current = self._tracker is not None and self._tracker.checked_step == self.run.step
        return self._score if is_current else None

    def _is_due(self, boundary: Boundary) -> bool:
        run, saved_step = self.run, self._saved_place[0]
        return boundary.final or self.policy.is_due_by_count(
            run.step, not run.epoch_open, saved_step
        )

    def _is_new_best(self, manager: CheckpointManager, best_only: bool = False) -> bool:
        step, score = self.run.step, self._step_score()
        if score is None or any((s.step, s.score) == (step, score) for s in manager.expected):
            return False
        return manager.would_be_best(Saved(step, score, best_only=best_only))

    def _save_scored_weights(
        self, manager: CheckpointManager, began: float, wait: bool, inside_step: bool
    ) -> float:
        """Weights that will not be in the step's checkpoint get a file of their own, if best.

        Returns the time from which the next save has kept training waiting.
        """
        run, scored, score = self.run, self._scored, self._step_score()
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
        is_best, self._score = self._is_new_best(manager, best_only=True), None
        if is_best and has_changed and not all(possible for _, possible in states):
            run.warn_once(
                "a best score is left out, because the weights changed after the validation and "
                "could not be kept: the model's layers changed, or host memory has no room"
            )
        elif is_best:
            with scored.put_back() if has_changed else contextlib.nullcontext():
                manager.save(Saved(run.step, score, best_only=True), wait, began)
        return time.perf_counter()

    def _record_of_step(
        self, manager: CheckpointManager, decision: SaveDecision
    ) -> tuple[Saved, Saved | None]:
        """This step's checkpoint, and the one that it replaces."""
        step, score = self.run.step, self._step_score()
        replaced = next((each for each in resumable(manager.saved) if each.step == step), None)
        record = replaced._replace(elsewhere=None) if replaced else Saved(step)
        if decision.for_trainer:
            record = record._replace(for_trainer=True, trainers_best=decision.trainers_best)
        elif self._exit_signal == SIGTERM and self._state.settings.saves_on_signal:
            record = record._replace(for_trainer=True)
        return record if score is None else record._replace(score=score), replaced

    def _restore_best(self, kept: Kept) -> None:
        run = self.run
        if kept.best is None or kept.best_score is None or not run.ranks.on_first(kept.best.exists):
            run.warn("there is no best checkpoint, so the model keeps its last weights")
            return
        assert self._tracker is not None
        score = f"{self._tracker.name} {number(kept.best_score)}"
        best = BestWeights(
            run, self._state, kept.best, f"the weights of step {kept.best_step} ({score})"
        )
        best.restore()
        self._settle = best.settle


def find_checkpoint_callback(callbacks: Iterable[object]) -> Checkpoint | None:
    return next((callback for callback in callbacks if isinstance(callback, Checkpoint)), None)


def has_checkpoint(callbacks: Iterable[object]) -> bool:
    return find_checkpoint_callback(callbacks) is not None


def mirror_of(callbacks: Iterable[object]) -> Mirror | None:
    return None if (saving := find_checkpoint_callback(callbacks)) is None else saving.mirror


def _keeping_named(run: Run, rule: Retention) -> Retention:
    """A command that names its checkpoint needs it again at the next launch."""
    checkpoint = run.plan.checkpoint
    if checkpoint is None or was_looked_up(checkpoint):
        return rule
    if any(step_of(each) > run.step for each in checkpoints_in(checkpoint.parent)):
        return replace(rule, spared=sorted({*rule.spared, run.step}))
    # A script may look for the newest by itself, and so name another at each launch.
    return replace(rule, named=run.step)


def _alike(first: Iterable[str], second: Iterable[str]) -> bool:
    (name, mode), (other_name, other_mode) = first, second
    return find_metric(name, [other_name]) is not None and mode == other_mode


def _count_or_none(name: str, value: int | None) -> int | None:
    return None if value is None else check_count(name, value)
