"""One launch's saves: whether one is due, and what happens before and after it."""

import time
from collections.abc import Set
from signal import SIGTERM
from signal import Signals as SignalName
from typing import NamedTuple, NoReturn

from stepmeter.checkpoint.final_weights import FinalWeights
from stepmeter.checkpoint.finding import CheckpointError
from stepmeter.checkpoint.manager import CheckpointManager
from stepmeter.checkpoint.mirror.callback import Mirroring
from stepmeter.checkpoint.mirror.publisher import Launch
from stepmeter.checkpoint.mirror.settings import Mirror
from stepmeter.checkpoint.overlap import saves_before_the_end
from stepmeter.checkpoint.policy import SavePolicy
from stepmeter.checkpoint.retention import Saved, resumable
from stepmeter.checkpoint.rollback import is_rollback_due, roll_back, with_holds
from stepmeter.checkpoint.save_history import SaveHistory
from stepmeter.checkpoint.scores import Scores
from stepmeter.checkpoint.signals import Signals
from stepmeter.checkpoint.stored_stop import StoredStop
from stepmeter.checkpoint.timer import SaveTimer
from stepmeter.checkpoint.trainer_state import TrainerState
from stepmeter.engine.pause import Paused
from stepmeter.engine.run import Run
from stepmeter.hardware.spare_memory import follow_peaks
from stepmeter.records.types import Boundary, SaveDecision


class SaveOptions(NamedTuple):
    """Those of `Checkpoint`."""

    policy: SavePolicy
    asynchronous: bool
    signals: Set[int]
    mirror: Mirror | None
    checks_room: bool


class Saver:
    """Make it and call it on all ranks."""

    def __init__(
        self,
        run: Run,
        state: TrainerState,
        options: SaveOptions,
        manager: CheckpointManager,
        scores: Scores,
        history: SaveHistory,
        final: FinalWeights | None,
    ) -> None:
        """There is no `final` in a run that ends by loading its best weights."""
        self._run = run
        self._state = state
        self._options = options
        self._manager = manager
        self._scores = scores
        self._history = history
        self._final = final
        self._caught: int | None = None
        """The signal that any rank had received at the last save."""
        settings = state.settings
        self._stored_stop = StoredStop(run, settings.callbacks)
        self._stored_stop.request_again(history.stop)
        if options.asynchronous:
            follow_peaks(run.plan.devices)
            if scores.ranking or saves_before_the_end(run, options.policy, settings):
                manager.overlap.prepare(settings)
        self._timer = SaveTimer(run, options.policy, manager, history.costs)
        if options.checks_room:
            manager.room.begin()
        self._mirroring = None if options.mirror is None else self._begin_mirror(options.mirror)
        # Last, since nothing would take its handlers off after an error here.
        self._signals = Signals(
            options.signals, run, settings.shield_workers, lambda: manager.is_writing
        )

    @property
    def costs(self) -> list[list[float]]:
        return self._timer.costs

    def is_due(self, boundary: Boundary) -> bool:
        """The answer is alike on all ranks."""
        manager, scores = self._manager, self._scores
        if boundary.inside_step:
            scores.after_validations()
            return scores.is_new_best(manager, best_only=True)
        manager.poll()
        return (
            self._timer.poll()
            or self._is_due_by_count(boundary)
            or scores.is_new_best(manager)
            or manager.owes_save
            or is_rollback_due(self._run)
        )

    def on_checkpoint(self, decision: SaveDecision) -> None:
        run, manager, began = self._run, self._manager, time.perf_counter()
        if decision.boundary.inside_step:
            self._save_inside_step(began)
            return
        received = manager.collect_and_gather(lambda: self._signals.received)
        if decision.after_error and manager.has_step(run.step):
            # That checkpoint resumes exactly, and this one might not.
            return
        self._caught = caught = next(filter(None, received), None)
        is_final, exits = decision.boundary.final, bool(caught or decision.pause_reason)
        manager.room.is_ending = is_final or exits or decision.after_error
        wait = manager.room.is_ending or not self._options.asynchronous

        if has_rolled_back := is_rollback_due(run) and roll_back(run, self._state, manager):
            began = time.perf_counter()
        self._note_for_resume(decision)
        began = self._scores.save_weights(manager, began, wait, inside_step=False)
        has_saved = self._save_step(decision, exits, has_rolled_back, wait, began)

        if is_final and self._final is not None:
            self._final.note_last_save(replace=has_saved)
        # The weights may change before this step's next boundary.
        self._scores.forget()
        if self._mirroring is not None:
            self._mirroring.after_save(exits, is_final, caught)
        if decision.after_error and manager.has_step(run.step):
            run.message(f"saved step {run.step} after the error, for a resume")
        elif exits and not (is_final or decision.after_error):
            self._exit(decision.pause_reason)

    def close(self, is_complete: bool, failed: bool) -> None:
        """A run that is complete exits here if a signal has come during its last step or save."""
        manager = self._manager
        try:
            self._scores.release()
            manager.close(failed)
            if is_complete and (caught := self._caught or self._signals.received):
                self._signals.exit(caught, manager.kept.last)
        finally:
            self._signals.release()
            self._history.saved, self._history.costs = manager.saved, self.costs

    def after_trainer(self) -> None:
        if self._mirroring is not None:
            self._mirroring.after_trainer()

    def _begin_mirror(self, mirror: Mirror) -> Mirroring:
        run, history, manager = self._run, self._history, self._manager
        launch = Launch.of(run, history.retention, history.scored_by, self._state.settings.suffix)
        mirroring = Mirroring(run, mirror, manager, launch, lambda: self._signals.first)
        self._timer.is_uploading = mirroring.is_uploading
        manager.room.drop_upload = mirroring.drop_upload
        return mirroring

    def _is_due_by_count(self, boundary: Boundary) -> bool:
        run, saved_step = self._run, self._history.place[0]
        return boundary.final or self._options.policy.is_due_by_count(
            run.step, not run.epoch_open, saved_step
        )

    def _save_inside_step(self, began: float) -> None:
        """During gradient accumulation, only the weights that a validation scored are whole."""
        self._manager.collect()
        wait = not self._options.asynchronous
        self._scores.save_weights(self._manager, began, wait, inside_step=True)
        if self._mirroring is not None:
            self._mirroring.after_save()

    def _note_for_resume(self, decision: SaveDecision) -> None:
        history = self._history
        history.stop = self._stored_stop.to_store(decision.stop_reasons)
        history.doubt = self._state.doubt
        history.note_pause(self._run, None if self._caught else decision.pause_reason)

    def _save_step(
        self, decision: SaveDecision, exits: bool, has_rolled_back: bool, wait: bool, began: float
    ) -> bool:
        """Returns whether it saved. An earlier boundary of this step may have done so already."""
        run, manager, history = self._run, self._manager, self._history
        boundary, (record, replaced) = decision.boundary, self._record_of_step(decision)
        place = [run.step, run.epoch_open, run.totals.validations.count, bool(history.stop)]
        is_new = place != history.place or (replaced and record.for_trainer > replaced.for_trainer)
        is_asked_for = self._timer.take() or decision.requested or exits
        is_due = is_new and (is_asked_for or self._is_due_by_count(boundary))
        if not (
            is_due or has_rolled_back or manager.owes_save or self._scores.is_new_best(manager)
        ):
            return False
        history.place = place
        with self._timer.saving():
            manager.save(with_holds(run, record, manager.saved), wait, began, boundary.final)
        return True

    def _record_of_step(self, decision: SaveDecision) -> tuple[Saved, Saved | None]:
        """This step's checkpoint, and the one that it replaces."""
        step, score, saved = self._run.step, self._scores.current, self._manager.saved
        replaced = next((each for each in resumable(saved) if each.step == step), None)
        record = replaced._replace(elsewhere=None) if replaced else Saved(step)
        if decision.for_trainer:
            record = record._replace(for_trainer=True, trainers_best=decision.trainers_best)
        elif self._caught == SIGTERM and self._state.settings.saves_on_signal:
            record = record._replace(for_trainer=True)
        return record if score is None else record._replace(score=score), replaced

    def _exit(self, reason: str | None) -> NoReturn:
        """Leave the script, after this step's save."""
        run, step = self._run, self._run.step
        if caught := self._caught:
            run.message(f"exiting at step {step} on {SignalName(caught).name}")
            self._signals.exit(caught, self._manager.kept.last)
        if not self._manager.has_step(step):
            # Status 75 would have a chain of jobs repeat the same steps for ever.
            raise CheckpointError(
                f"Could not pause at step {step} ({reason}), because its weights are not finite. "
                "Earlier checkpoints are untouched: remove the cause, and resume from the latest."
            )
        run.message(f"saved step {step}, and pausing: {reason}")
        raise Paused(str(reason))
