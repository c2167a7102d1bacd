"""Lets a job that Lightning has requeued find its run again.

Lightning goes by a checkpoint of its own, which any later job would resume from too. In its place
comes a note that names the run directory, for this job alone.
"""

import contextlib
import os
from pathlib import Path
from typing import Any

from stepmeter.checkpoint.finding import latest_checkpoint
from stepmeter.store.files import replace_file


def note_requeue(trainer: Any, run_dir: Path) -> bool:
    """Returns whether the requeued job will find the note."""
    if (note := _note(trainer)) is None:
        return False
    if trainer.is_global_zero:
        note.parent.mkdir(parents=True, exist_ok=True)
        with replace_file(note) as file:
            file.write(os.fsencode(run_dir))
    return True


def checkpoint_before_requeue(trainer: Any) -> str | None:
    note = _note(trainer)
    if note is None or os.environ.get("SLURM_RESTART_COUNT", "0") == "0" or not note.exists():
        return None
    return latest_checkpoint(os.fsdecode(note.read_bytes()))


def prefer(requeued: str, given: Any) -> Any:
    """The script's own choice wins, but not a checkpoint that another job's requeue left."""
    return requeued if not given or Path(given).name.startswith("hpc_ckpt_") else given


def forget_requeue(trainer: Any) -> None:
    if (note := _note(trainer)) is not None and trainer.is_global_zero:
        with contextlib.suppress(OSError):
            note.unlink()


def _note(trainer: Any) -> Path | None:
    job = os.environ.get("SLURM_JOB_ID", "")
    if not job.isdecimal() or "://" in str(trainer.default_root_dir):
        return None
    return Path(trainer.default_root_dir, f".stepmeter.requeued-{job}")
