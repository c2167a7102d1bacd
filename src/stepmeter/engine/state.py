"""What a checkpoint holds of a run, in JSON-safe values."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepmeter.engine.delivery import Delivery
from stepmeter.engine.run import Run
from stepmeter.records.totals import Totals
from stepmeter.store import layout
from stepmeter.store.history import Origin
from stepmeter.store.marks import Mark


def capture_state(run: Run, delivery: Delivery, early_step: int | None = None) -> dict[str, Any]:
    """Without `early_step`, every completed step must have been delivered.

    With it the state is of that step, although the logs and totals may not have got there.
    """
    is_early = early_step is not None
    return {
        "format_version": layout.FORMAT_VERSION,
        "step": early_step or run.step,
        "is_early": is_early,
        "epoch": run.epoch,
        "epoch_open": run.epoch_open,
        "time": time.time(),
        "run_dir": str(run.dir),
        "logs": run.directory.marks(on_disk=is_early) if run.directory else {},
        "totals": run.totals.state_dict(),
        "metrics": dict(run.metrics),
        "recent": delivery.state_dict(),
        "callbacks": run.hooks.state_dict(),
    }


def restore_state(run: Run, delivery: Delivery) -> None:
    """Load the plan's state, if it has one."""
    plan = run.plan
    if not (state := plan.state):
        run.hooks.load_state_dict({})
        return
    if state["format_version"] > layout.FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint holds stepmeter's format version {state['format_version']}, and "
            f"this release reads up to {layout.FORMAT_VERSION}. Upgrade stepmeter."
        )
    run.step, run.epoch, run.epoch_open = state["step"], state["epoch"], state["epoch_open"]
    run.completed_epochs = run.epoch - run.epoch_open
    run.totals = Totals.from_state(state["totals"])
    run.earlier_seconds = run.totals.wall_seconds
    run.metrics.update(state["metrics"])
    delivery.load_state_dict(state["recent"])
    run.hooks.load_state_dict(state["callbacks"])


def origin_of(state: Mapping[str, Any] | None, step: int, checkpoint: Path | None) -> Origin:
    """Where the logs are to go on from. `step` is the trainer's count."""
    if not state:
        return Origin(step, checkpoint)
    marks = {name: Mark(*mark) for name, mark in state["logs"].items()}
    is_early = state.get("is_early", False)
    return Origin(state["step"], checkpoint, marks, Path(state["run_dir"]), is_early)
