"""Schedules a snapshot's background work around training."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from stepmeter.checkpoint.policy import SavePolicy
from stepmeter.checkpoint.retention import Retention, Saved
from stepmeter.checkpoint.snapshot import Snapshot
from stepmeter.checkpoint.trainer_state import SaveSettings
from stepmeter.checkpoint.weights import local_share, local_weights
from stepmeter.engine.callback import Callback
from stepmeter.engine.gradients import parameters_of
from stepmeter.engine.plan import Plan
from stepmeter.engine.run import Run
from stepmeter.records.types import Boundary, Update

# A loss scaler leaves out the first updates, and plain SGD never has a state.
_MOST_STEPS_WITHOUT_STATE = 20
# The first step's peak lacks the optimizer's state, which its update has only just made.
_STEPS_TO_PEAK = 2


class Overlap(Callback):
    """Owns the run's `Snapshot`. Its hooks are called only while a background copy is running."""

    def __init__(self, run: Run, retention: Retention) -> None:
        self.run = run
        self._retention = retention
        self._snapshot = Snapshot(lambda: _state_addresses(run.plan))
        self._may_defer = True

    def prepare(self, settings: SaveSettings) -> None:
        """Have the host buffers made in the background, once the optimizer has its state."""
        copies = settings.writes or settings.in_shards
        if copies and not (settings.own_writer_reason or settings.wait_reason):
            self.run.add_callback(_Preparation(self._snapshot, settings), last=True)

    def take(self, state: Any, record: Saved) -> Callable[[], Any] | None:
        """Call `Snapshot.take`, allowing only the kinds of background copy that are safe now."""
        run = self.run
        run.remove_callback(self)
        may_defer = self._may_defer and not run.updates_in_backward and self._is_passing(record)
        # A new epoch may unfreeze layers or bring larger inputs, and outgrow the peak so far.
        may_borrow = run.epoch_open and run.step - run.first_step >= _STEPS_TO_PEAK
        load_copy = self._snapshot.take(state, may_defer, may_borrow)
        if self._snapshot.is_copying:
            run.add_callback(self)
        return load_copy

    def stop_deferring(self) -> None:
        """Stop deferring copies of optimizer state, since something besides updates changes it."""
        self._may_defer = False

    def release(self) -> None:
        self.run.remove_callback(self)
        self._snapshot.release()

    def on_before_update(self, update: Update) -> None:
        self._snapshot.wait_for_live_state()

    def on_validation_begin(self, run: Run) -> None:
        # Validation may need more device memory than anything before it.
        self._snapshot.wait_for_device()

    def on_step_close(self, run: Run) -> None:
        if not self._snapshot.is_copying:
            run.remove_callback(self)

    def _is_passing(self, record: Saved) -> bool:
        """Whether newer checkpoints will replace this one, so that saving a later step would do."""
        rule = self._retention
        return not (
            rule.last is None
            or record.score is not None
            or rule.is_milestone(record.step)
            or record.trainers_best
            or (record.for_trainer and rule.trainers_limit is None)
        )


class _Preparation(Callback):
    optional = True

    def __init__(self, snapshot: Snapshot, settings: SaveSettings) -> None:
        self._snapshot = snapshot
        self._settings = settings

    def on_boundary(self, boundary: Boundary) -> None:
        run, settings = self.run, self._settings
        if run.step == run.first_step or boundary.final:
            return
        state = list(_optimizer_state(run.plan))
        if state or run.step - run.first_step >= _MOST_STEPS_WITHOUT_STATE:
            run.remove_callback(self)
            self._snapshot.prepare(
                _saved_weights(run.plan, settings) + state * settings.saves_optimizer
            )


def saves_before_the_end(run: Run, policy: SavePolicy, settings: SaveSettings) -> bool:
    """Whether the save schedule includes a save before the final one, which needs no snapshot."""
    plan = run.plan
    if policy.every_seconds is not None:
        return True
    for interval in filter(
        None, (policy.every_steps, policy.keep_every_steps, settings.every_steps)
    ):
        if plan.total_steps is None or (run.step // interval + 1) * interval < plan.total_steps:
            return True
    return policy.every_steps is None and (plan.total_epochs or 0) > run.completed_epochs + 1


def _saved_weights(plan: Plan, settings: SaveSettings) -> list[Tensor]:
    if settings.saves_frozen:
        return list(local_weights(plan).values())
    shares = (local_share(each) for each in parameters_of(plan.optimizers) if each.requires_grad)
    return [share for share in shares if share is not None]


def _optimizer_state(plan: Plan) -> Iterator[Tensor]:
    for optimizer in plan.optimizers:
        for state in getattr(optimizer, "state", {}).values():
            for value in state.values() if isinstance(state, dict) else ():
                if isinstance(value, Tensor) and (share := local_share(value)) is not None:
                    yield share


def _state_addresses(plan: Plan) -> set[int]:
    """Return the addresses of the optimizer state's tensors.

    Weights are left out, because many things besides an update change them.
    """
    weights = map(local_share, parameters_of(plan.optimizers))
    addresses = {share.data_ptr() for share in _optimizer_state(plan)}
    return addresses - {share.data_ptr() for share in weights if share is not None}
