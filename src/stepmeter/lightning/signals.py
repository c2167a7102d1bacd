"""Makes Lightning's own signal handlers work together with `Checkpoint`'s.

When Lightning requeues a SLURM job, it saves a checkpoint of its own, which any later job would
resume from too. stepmeter instead writes a note that names the run directory, for this job alone.
"""

import contextlib
import os
import signal
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from stepmeter.checkpoint.finding import latest_checkpoint
from stepmeter.checkpoint.signals import NOTHING_TO_SAVE
from stepmeter.engine.console import Verbosity, warn_unbuffered
from stepmeter.engine.patches import Patches
from stepmeter.engine.run import Run
from stepmeter.lightning._internals import Loop, Saving
from stepmeter.store.files import replace_file


class LightningSignals:
    """Wraps Lightning's handlers, which are set before training.

    `Checkpoint` calls them after its own.
    """

    def __init__(
        self, trainer: Any, numbers: Collection[int], verbosity: Verbosity, patches: Patches
    ) -> None:
        self._trainer = trainer
        self._numbers = numbers
        self._verbosity = verbosity
        self._held: list[int] | None = None
        self._run: Run | None = None
        # Lightning's handler would broadcast from one rank alone, and exit mid-step with status 0.
        Saving.sigterm.wrap(trainer, patches, self._terminate)
        Saving.requeue.wrap(trainer, patches, self._requeue)

    @contextlib.contextmanager
    def held(self, run: Run) -> Iterator[None]:
        """Hold back SIGTERM while `run` starts, until `Checkpoint` has installed its handlers."""
        self._held = []
        yield
        self._run = run
        for number in self._held:
            signal.raise_signal(number)

    def _terminate(self, original: object, number: int, frame: object) -> None:
        if self._held is None:
            # The signal came during the sanity check, or while the loaders start.
            if self._verbosity != "silent":
                warn_unbuffered(f"received {signal.Signals(number).name}: {NOTHING_TO_SAVE}")
            if callable(users := Saving.earlier_handlers.get(self._trainer).get(number)):
                users(number, frame)
            raise SystemExit(128 + number)
        if self._run is None:
            self._held.append(number)

    def _requeue(self, original: Callable[..., None], number: int, frame: object) -> None:
        """Requeue, but skip Lightning's save.

        It would save the same step as `Checkpoint` again, where retention never deletes it.
        """
        trainer, run, patches = self._trainer, self._run, Patches()
        if run is not None and number in self._numbers and _note_requeue(trainer, run.dir):
            Loop.save_checkpoint.replace(trainer, patches, lambda *args, **kwargs: None)
        try:
            original(number, frame)
        finally:
            patches.undo()


def _note_requeue(trainer: Any, run_dir: Path) -> bool:
    """Write the requeue note, and return whether the requeued job will find it."""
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
