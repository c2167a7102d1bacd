"""Carries out `run.request_rollback` for `Checkpoint`.

A rollback runs just before a save, so every checkpoint from that step on includes its result. A run
that resumes from an earlier checkpoint repeats the steps, and rolls back at the same step.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from stepmeter.checkpoint.finding import CheckpointError
from stepmeter.checkpoint.in_place import unwrapped, why_not_in_place
from stepmeter.checkpoint.manager import CheckpointManager
from stepmeter.checkpoint.retention import Saved, resumable
from stepmeter.checkpoint.sending import CopyError, readable
from stepmeter.checkpoint.sharded.loading import has_shards
from stepmeter.checkpoint.trainer_state import SaveSettings, TrainerState
from stepmeter.engine.plan import Plan
from stepmeter.engine.rng import rng_preserved
from stepmeter.engine.run import Run
from stepmeter.records.totals import Totals
from stepmeter.store.damage import find_damage

_INSTEAD = 'Use SpikeGuard(action="skip") instead.'


def require_rollback(run: Run, state: TrainerState) -> None:
    """Raise if the run asks for rollbacks but cannot roll back."""
    if run.rollback_request is None:
        return
    plan, settings = run.plan, state.settings
    reason = _why_sharded(plan, settings) or settings.no_rollback_reason or why_not_in_place(plan)
    if reason:
        raise ValueError(f"This run cannot roll back, because {reason}. {_INSTEAD}")


def is_rollback_due(run: Run) -> bool:
    request = run.rollback_request
    return request is not None and request.due_step is not None and run.step >= request.due_step


def with_holds(run: Run, record: Saved, saved: Sequence[Saved]) -> Saved:
    """Return `record` with the range of steps that a later rollback may need."""
    if (request := run.rollback_request) is None:
        return record._replace(holds_from=0, holds_to=0)
    first = max((each.step for each in _targets(run, saved)), default=_last_rollback_step(run))
    return record._replace(holds_from=first, holds_to=max(first, request.held_step))


def roll_back(run: Run, state: TrainerState, manager: CheckpointManager) -> bool:
    """Roll back if possible, and return whether it did.

    Call it on all ranks, with no write in flight.
    """
    why_not = "no checkpoint is old enough to predate the rise of the loss"
    for record in reversed(_targets(run, manager.saved)):
        path = manager.storage.path(record)
        try:
            with readable(run, path) as seen:
                damages = run.ranks.gather(_unreadable(run, seen))
                if damage := next(filter(None, damages), None):
                    why_not = damage
                    continue
                then = _load(run, state, seen)
        except CopyError as error:
            why_not = str(error)
            continue
        rollback = run.record_rollback(then)
        run.console.warn(
            f"the loss stayed high, so rolled back to step {record.step} after step {run.step}; "
            "training goes on with new data"
        )
        run.event("rollback", to_step=record.step, path=str(path), seconds=rollback.seconds)
        return True
    run.console.warn(f"accepting the higher loss at step {run.step} without a rollback: {why_not}")
    run.event("no_rollback", reason=why_not)
    return False


def _why_sharded(plan: Plan, settings: SaveSettings) -> str | None:
    if plan.deepspeed is not None:
        return "DeepSpeed keeps the optimizer's state itself"
    if plan.sharded and not settings.in_shards:
        cause = settings.own_writer_reason or settings.wait_reason or "it is saved whole"
        return f"a sharded model must be saved as FSDP2's shards, but {cause}"
    return None


def _targets(run: Run, saved: Sequence[Saved]) -> list[Saved]:
    """Return the checkpoints that are safe to roll back to, oldest first.

    The checkpoint that the last rollback saved is safe, and earlier ones are not.
    """
    assert run.rollback_request is not None
    first = _last_rollback_step(run)
    last = max(first, run.rollback_request.safe_step)
    return [each for each in resumable(saved) if first <= each.step <= last]


def _last_rollback_step(run: Run) -> int:
    return max((each.step for each in run.totals.rollbacks), default=0)


def _unreadable(run: Run, path: Path) -> str | None:
    try:
        damage = find_damage(path) if path.exists() else "it is not there"
    except OSError as error:
        damage = str(error)
    if not damage and run.plan.sharded and not has_shards(path):
        damage = "it was not saved as shards"
    return damage and f"rank {run.rank} cannot read {path} ({damage})"


def _load(run: Run, state: TrainerState, path: Path) -> Totals:
    """Load the checkpoint and return its totals. If any rank fails, all ranks raise."""
    loaded, failure, cause = None, None, None
    try:
        with rng_preserved(run.plan.device), _optimizer_mode_preserved(run.plan):
            before = _parameter_ids(run.plan)
            loaded = state.load_training_state(run, path)
        if loaded.differing is not None:
            failure = f"after the load, {loaded.differing} differs from the file's"
        elif before != _parameter_ids(run.plan):
            failure = "the load has replaced the model's parameters"
    except Exception as error:
        failure, cause = f"{type(error).__name__}: {error}", error
    if failure := next(filter(None, run.ranks.gather(failure)), None):
        raise CheckpointError(
            f"Could not roll back to {path} ({failure}). The checkpoints are untouched: resume "
            f"from the latest. {_INSTEAD}"
        ) from cause
    assert loaded is not None
    return Totals.from_state(loaded.totals)


def _parameter_ids(plan: Plan) -> list[int]:
    """Empty for a sharded model, which swaps its parameter objects in a forward pass."""
    return [] if plan.sharded else [id(each) for each in plan.model.parameters()]


@contextmanager
def _optimizer_mode_preserved(plan: Plan) -> Iterator[None]:
    """Keep each schedule-free optimizer's mode, since it may have been saved in eval mode."""
    optimizers = (each for each in map(unwrapped, plan.optimizers) if each.param_groups)
    modes = [(each, each.param_groups[0].get("train_mode")) for each in optimizers]
    yield
    for optimizer, was_training in modes:
        if optimizer.param_groups[0].get("train_mode") != was_training:
            (optimizer.train if was_training else optimizer.eval)()
