"""Saves a run so that it can be killed anywhere and resumed to the same result."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from signal import SIGTERM
from typing import Any, Literal

from stepmeter.checkpoint.final_weights import BestWeights, FinalWeights
from stepmeter.checkpoint.manager import CheckpointManager
from stepmeter.checkpoint.mirror.settings import Mirror
from stepmeter.checkpoint.policy import SavePolicy, check_interval
from stepmeter.checkpoint.retention import Retention
from stepmeter.checkpoint.rollback import require_rollback
from stepmeter.checkpoint.save_history import SaveHistory
from stepmeter.checkpoint.saver import SaveOptions, Saver
from stepmeter.checkpoint.scores import Scores
from stepmeter.checkpoint.signals import signal_named
from stepmeter.checkpoint.trainer_state import Kept, TrainerState
from stepmeter.checks import Seconds, check_count, check_switch
from stepmeter.engine.callback import Callback
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.run import Run
from stepmeter.records.improvement import Mode, Monitored, choose_mode
from stepmeter.records.types import Boundary, Ending, Epoch, Evaluation, Logged, SaveDecision
from stepmeter.text import number


class Checkpoint(Callback):
    """Save checkpoints in the background, so that a killed run can resume exactly.

    It saves after each epoch, unless you pass `every_steps` or `every_seconds`. It also saves on a
    new best value of `monitor`, on SIGTERM, and at the run's end.

    Args:
        every_steps: Save every this many optimizer steps.
        every_seconds: Save when this long has passed since the last save, such as `"30m"`. `"auto"`
            saves as often as 1% of the run's time allows.
        keep_last: How many of the newest checkpoints to keep, in addition to those that the
            trainer's own settings keep. `None` keeps all. `"auto"` keeps two, or follows
            `save_total_limit`.
        monitor: The metric that decides which checkpoint is best: a validation metric, a logged
            training metric such as `"reward"`, `"loss"` for each epoch's mean training loss, or a
            function that takes the `Run`.
        mode: `"min"` if lower is better, or `"max"` if higher is better. By default it is inferred
            from the metric's name.
        keep_best: How many of the best checkpoints to keep, in addition to the newest.
        restore_best: Whether to load the best weights into the model when training ends.
        keep_every_steps: Also save every this many steps, and never delete those checkpoints.
        asynchronous: Whether training continues while the checkpoint is written.
        signal: Another signal, such as `"SIGUSR1"`, on which to save and exit, as on SIGTERM.
        mirror: An fsspec URL, such as `"s3://bucket/runs/gpt"`, that gets a copy of the checkpoints
            and logs in the background.
        mirror_wait_seconds: The longest wait for the last upload. The default depends on whether
            the run ends, pauses or has received a signal.
        check_disk_space: Whether to check that a checkpoint fits, before it is written.

    Example:
        ```python
        saving = sm.Checkpoint(every_steps=500, monitor="val_loss", restore_best=True)
        ```
    """

    run_attributes = ("_state", "_manager", "_scores", "_saver", "_final", "_settle")

    _manager: CheckpointManager | None = None
    """Set only while training runs."""
    _settle: Callable[[], None] | None = None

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
        self._history = SaveHistory()

    @property
    def is_saving(self) -> bool:
        """Whether a save has begun whose `checkpoint` event, warning or error is yet to come."""
        return self._manager is not None and self._manager.is_saving

    def on_train_begin(self, run: Run) -> None:
        if sum(isinstance(callback, Checkpoint) for callback in run.callbacks) > 1:
            raise ValueError(
                "Monitor takes one Checkpoint, which can have both every_steps and every_seconds"
            )
        history, state = self._history, run.trainer.state
        history.stay_paused(run)
        assert isinstance(state, TrainerState)
        self._state, settings = state, state.settings
        self._scores = scores = Scores(run, settings, self.monitored)
        last = settings.keep_last if self.keep_last == "auto" else self.keep_last
        rule = Retention(last, self.keep_best, every_steps=self.keep_every_steps)
        history.begin_retention(run, settings, rule, scores.ranking)
        history.warn_if_inexact(run)
        ranked = scores.ranking is not None
        manager = CheckpointManager(run, state, history.retention, history.saved, ranked)
        self._final = None if self.restore_best or settings.loads_best else FinalWeights(run)
        options = SaveOptions(
            self.policy, self.asynchronous, self.signals, self.mirror, self._checks_room
        )
        self._saver = Saver(run, state, options, manager, scores, history, self._final)
        self._manager, self._settle = manager, None

    def on_epoch_begin(self, run: Run) -> None:
        # By the first epoch, every callback has run `on_train_begin` and made its requests.
        require_rollback(run, self._state)

    def on_validation_begin(self, run: Run) -> None:
        self._scores.begin_validation()

    def on_refresh(self) -> None:
        self._scores.end_forward()

    def on_validation_batches_end(self, run: Run) -> None:
        self._scores.end_forward()

    def on_validation(self, evaluation: Evaluation) -> None:
        self._scores.at_validation(evaluation)

    def on_validations_end(self, run: Run) -> None:
        self._scores.after_validations()

    def on_logged(self, logged: Logged) -> None:
        self._scores.at_logged(logged)

    def on_epoch_end(self, epoch: Epoch) -> None:
        self._scores.at_epoch_end(epoch)

    def checkpoint_due(self, boundary: Boundary) -> bool:
        return self._saver.is_due(boundary)

    def on_checkpoint(self, decision: SaveDecision) -> None:
        self._saver.on_checkpoint(decision)

    def on_train_end(self, ending: Ending) -> None:
        manager, self._manager = self._manager, None
        assert manager is not None
        is_complete = ending.cause in ("finished", "stopped")
        try:
            self._saver.close(is_complete, failed=ending.error is not None)
        finally:
            self.kept = manager.kept
        if is_complete and self.restore_best:
            self._restore_best(self.kept)
        elif is_complete and self._final is not None:
            self._settle = partial(self._final.settle, manager.storage.folder)

    def on_trainer_return(self, run: Run) -> None:
        if self._settle is not None:
            with WarnOnError(run, "keeping the model's final weights"):
                self._settle()
            if run.plan.sharded or self.restore_best:
                run.ranks.part()
        self._saver.after_trainer()

    def state_dict(self) -> dict[str, Any]:
        history = self._history
        if self._manager is not None:
            history = replace(history, saved=self._manager.expected, costs=self._saver.costs)
        return history.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._history = SaveHistory.from_state(state)

    def _restore_best(self, kept: Kept) -> None:
        run = self.run
        if kept.best is None or kept.best_score is None or not run.ranks.on_first(kept.best.exists):
            run.warn("there is no best checkpoint, so the model keeps its last weights")
            return
        assert self._scores.ranking is not None
        score = f"{self._scores.ranking.name} {number(kept.best_score)}"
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


def _count_or_none(name: str, value: int | None) -> int | None:
    return None if value is None else check_count(name, value)
