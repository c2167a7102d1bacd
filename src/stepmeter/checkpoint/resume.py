"""Starts a launch from where its checkpoint left off. A fresh run is the case without one."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from stepmeter.analysis.attempts import add_earlier_attempts, with_logged_steps
from stepmeter.checkpoint.trainer_state import TrainerState
from stepmeter.engine.callback import Callback
from stepmeter.engine.engine import Engine
from stepmeter.engine.run import Run
from stepmeter.store import layout
from stepmeter.store.directory import RunDirectory
from stepmeter.store.history import Origin
from stepmeter.store.marks import Mark


def resume(engine: Engine) -> None:
    """Call it on every rank, once the trainer has loaded its weights and optimizers."""
    run, status = engine.run, engine.status
    state = run.plan.state and _readable(run, run.plan.state)

    # The step, the totals, and each callback's progress.
    if state:
        status.load_state_dict(state)
    engine.hooks.load_state_dict(state["callbacks"] if state else {})
    _require_one_step(run)

    # The logs. What lies beyond the checkpoint stays in place until a step has been taken.
    origin = origin_of(state, run.step, run.plan.checkpoint)
    run.ranks.on_first(partial(_open_directory, engine, origin))

    # The time that earlier launches spent after the checkpoint.
    if state:
        _count_earlier_launches(engine)

    # The callbacks, and whatever was still due at the checkpoint's step.
    engine.begin()

    # The place in the data and the RNG state come last, since every hook so far may draw numbers.
    if isinstance(trainer_state := run.trainer.state, TrainerState):
        run.add_callback(_RestoreAtFirstEpoch(trainer_state))


def origin_of(state: Mapping[str, Any] | None, step: int, checkpoint: Path | None) -> Origin:
    """Where the logs are to go on from. `step` is the trainer's count."""
    if not state:
        return Origin(step, checkpoint)
    marks = {name: Mark(*mark) for name, mark in state["logs"].items()}
    is_early = state.get("is_early", False)
    return Origin(state["step"], checkpoint, marks, Path(state["run_dir"]), is_early)


class _RestoreAtFirstEpoch(Callback):
    def __init__(self, state: TrainerState) -> None:
        self._state = state

    def on_epoch_begin(self, run: Run) -> None:
        run.remove_callback(self)
        self._state.restore(run)


def _readable(run: Run, state: Mapping[str, Any]) -> Mapping[str, Any]:
    if state["format_version"] > layout.FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint holds stepmeter's format version {state['format_version']}, and "
            f"this release reads up to {layout.FORMAT_VERSION}. Upgrade stepmeter."
        )
    return run.ranks.on_first(partial(with_logged_steps, state)) if state.get("is_early") else state


def _require_one_step(run: Run) -> None:
    if len(set(steps := run.ranks.gather(run.step))) > 1:
        raise RuntimeError(
            f"The ranks start from different steps: {steps}. Every node must find the same "
            "checkpoint, so put the run directory on a shared disk or copy it to each."
        )


def _open_directory(engine: Engine, origin: Origin) -> None:
    engine.status.directory = RunDirectory(engine.run.plan.run_dir, origin, engine.run.warn)


def _count_earlier_launches(engine: Engine) -> None:
    status, totals = engine.status, engine.status.totals
    if status.directory is not None and status.directory.history.continued:
        add_earlier_attempts(totals, status.directory.path)
        status.earlier_seconds = totals.wall_seconds
    totals.attempts += 1
    totals.pace.begin_attempt()
    totals.saves.seconds = totals.seconds["checkpoint"]
