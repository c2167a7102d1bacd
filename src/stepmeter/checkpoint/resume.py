"""Starts a launch from where its checkpoint left off. A fresh run is the case without one."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from stepmeter.analysis.attempts import add_earlier_attempts, with_logged_steps
from stepmeter.checkpoint.callback import has_checkpoint
from stepmeter.checkpoint.last_boundary import LastBoundary
from stepmeter.checkpoint.resume_check.callback import Doubts, StateCheck, Verdict
from stepmeter.checkpoint.resume_check.given import GivenSettings
from stepmeter.checkpoint.resume_check.record import LaunchRecord
from stepmeter.checkpoint.resume_check.repeated_steps import MOST_STEPS, RepeatedSteps
from stepmeter.checkpoint.resume_check.settings import kernels, uses_half_precision
from stepmeter.checkpoint.trainer_state import TrainerState
from stepmeter.engine.callback import Callback
from stepmeter.engine.engine import Engine
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.plan import Override
from stepmeter.engine.run import Run
from stepmeter.store import layout
from stepmeter.store.directory import RunDirectory
from stepmeter.store.history import Origin
from stepmeter.store.marks import Mark


def resume(engine: Engine, given: GivenSettings | None = None) -> None:
    """Call it on every rank, once the trainer has loaded its weights and optimizers."""
    run, status = engine.run, engine.status
    state = run.plan.state and _readable(run, run.plan.state)

    # The step, the totals, and each callback's progress.
    if state:
        status.load_state_dict(state)
    engine.hooks.load_state_dict(state["callbacks"] if state else {})
    _require_one_step(run)

    # The logs. Rows after the checkpoint stay in place until the first new step is complete.
    origin = origin_of(state, run.step, run.plan.checkpoint)
    run.ranks.on_first(partial(_open_directory, engine, origin))

    # The time that earlier launches spent after the checkpoint.
    if state:
        _count_earlier_launches(engine)

    # What this launch's checkpoints will record, and the check against the resumed one's.
    record = LaunchRecord(run, given or GivenSettings(run.plan.optimizers, ()))
    status.launch_record = record.state_dict
    is_resumed = bool(run.step) and run.plan.checkpoint is not None
    check = _add_checks(engine, record, state or {}) if is_resumed else None

    # The callbacks, and whatever was still due at the checkpoint's step.
    status.can_pause = has_checkpoint(run.callbacks)
    engine.begin()
    request = engine.learning_rates.request
    record.schedule = request.schedule
    if check is not None:
        with WarnOnError(run, "checking the resume"):
            # A Monitor without a Checkpoint leaves training as it would have been.
            check.begin(request.owner is not None, may_change_lr=has_checkpoint(run.callbacks))

    # The data position and RNG state come last, since any earlier hook may draw random numbers.
    if isinstance(trainer_state := run.trainer.state, TrainerState):
        run.add_callback(_RestoreAtFirstEpoch(trainer_state))
        if run.can_pause and run.plan.world_size == 1:
            last_boundary = LastBoundary(run, trainer_state, engine.leave_epoch)
            run.add_callback(last_boundary, last=True)
            engine.rewind = last_boundary.rewind


def origin_of(state: Mapping[str, Any] | None, step: int, checkpoint: Path | None) -> Origin:
    """Return the point from which the logs continue. `step` is the trainer's step count."""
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


def _add_checks(engine: Engine, record: LaunchRecord, state: Mapping[str, Any]) -> StateCheck:
    run, status, totals = engine.run, engine.status, engine.status.totals
    if totals.resume is not None and "differ" in totals.resume.result:
        totals.earlier_resume = totals.earlier_resume or totals.resume
    totals.resume = None

    def note_overrides(overrides: Iterable[Override]) -> None:
        status.plan = dataclasses.replace(status.plan, overrides=tuple(overrides))

    saved, doubts = state.get("launch", {}), Doubts()
    check = StateCheck(record, saved, doubts, note_overrides)
    rows, made_by = _rows_to_repeat(run, record, state)
    same_kernels = made_by is not None and made_by == kernels(run.plan)
    # An earlier release may have counted a batch in another way.
    repeated = RepeatedSteps(rows, same_kernels, uses_half_precision(run.plan), bool(saved))
    for callback in (doubts, check, Verdict(repeated, check, doubts, record)):
        run.add_callback(callback)
    return check


def _rows_to_repeat(
    run: Run, record: LaunchRecord, state: Mapping[str, Any]
) -> tuple[list[bytes], int | None]:
    """Return the rows logged after the checkpoint, and the `kernels` value of their launch.

    Only rank 0 has any rows. If the checkpoint was saved while steps were being repeated, the
    comparison continues with the first attempt's rows.
    """
    logs = {layout.usual(name): mark for name, mark in state.get("logs", {}).items()}
    if run.directory is None or layout.STEPS not in logs:
        return [], None
    saved = state.get("launch", {})
    own = {"mark": logs[layout.STEPS], "time": state["time"], "kernels": saved.get("kernels")}
    for source in filter(None, (saved.get("unfinished"), own)):
        with contextlib.suppress(OSError, ValueError, IndexError):
            rows = run.directory.history.rows_after(Mark(*source["mark"]), source["time"])
            later = itertools.dropwhile(lambda row: int(row.split(b",")[1]) <= run.step, rows)
            if found := list(itertools.islice(later, MOST_STEPS)):
                record.unfinished = source
                return found, source["kernels"]
    return [], None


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
            "checkpoint, so put the run directory on a shared disk, copy it to each, or call "
            "sm.latest_checkpoint(run_dir, mirror=...) on every rank."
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
