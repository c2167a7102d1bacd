"""Finds the checkpoint to resume from, without torch."""

import contextlib
import os
import warnings
from operator import itemgetter
from pathlib import Path

from stepmeter.checkpoint.mirror.fetch import fetch_latest
from stepmeter.checkpoint.mirror.settings import Mirror
from stepmeter.store import commit, layout
from stepmeter.store.damage import find_damage, is_checkpoint
from stepmeter.store.directory import local_path
from stepmeter.store.errors import CheckpointError as CheckpointError
from stepmeter.store.fits import newest_fit
from stepmeter.store.index import Index, checkpoints_in, step_of
from stepmeter.store.lock import DirectoryLock

_found: set[Path] = set()
"""The paths that `latest_checkpoint` has returned. Cleared when a run starts from a checkpoint."""


def latest_checkpoint(run_dir: str | os.PathLike[str], mirror: str | None = None) -> str | None:
    """Return the newest complete checkpoint in `run_dir`, or `None` if there is none yet.

    A damaged checkpoint is skipped with a warning. If all are damaged, it raises `CheckpointError`,
    so that a resume never turns into a restart.

    Args:
        run_dir: The run directory. It need not exist yet.
        mirror: The URL that `Checkpoint(mirror=...)` was given. If the mirror has a newer
            checkpoint, it is downloaded with the logs and verified. An unreachable mirror is an
            error.

    Example:
        ```python
        resume = sm.latest_checkpoint("runs/gpt")  # None at the first launch
        ```
    """
    if mirror is not None:
        return find_with_mirror(run_dir, Mirror(mirror))
    return find_latest(run_dir, or_earlier_run=True)


def find_with_mirror(run_dir: str | os.PathLike[str], mirror: Mirror) -> str | None:
    """Return the newest checkpoint, and download it first if the mirror's is newer.

    Every rank may call this. It needs no process group.
    """
    path = _run_path(run_dir)
    latest = fetch_latest(mirror.connect(), path, lambda: find_latest(path))
    if latest is None:
        return None
    _found.add(latest.resolve())
    return str(latest)


def find_latest(run_dir: str | os.PathLike[str], or_earlier_run: bool = False) -> str | None:
    """Return the newest undamaged checkpoint in `run_dir`, or `None`.

    `or_earlier_run` falls back on an earlier run's checkpoints there, as the trainers do.
    """
    path = _run_path(run_dir)
    own: list[tuple[int, Path]] = []
    earlier: list[tuple[int, Path]] = []
    for home in map(newest_fit, (path / layout.SUBDIRECTORY, path)):
        _finish_replacing(home)
        index = Index.read(home)
        if index.resumed is not None and (home / index.resumed).exists():
            own.append((index.resumed_step, home / index.resumed))
        for entry in checkpoints_in(home):
            if layout.CHECKPOINT.fullmatch(entry.name) and is_checkpoint(entry):
                (earlier if index.is_earlier(entry) else own).append((step_of(entry), entry))
    latest = _newest_whole(own)
    if latest is None and or_earlier_run and (latest := _newest_whole(earlier)):
        warnings.warn(
            f"The last run in {path} made no checkpoint. {latest} is an earlier run's.",
            stacklevel=3,
        )
    if latest is None:
        return None
    _found.add(latest.resolve())
    return str(latest)


def newer(ours: str | None, trainers: str | None) -> str | None:
    """Return whichever was written last: stepmeter's checkpoint or the trainer's own."""
    if ours is None or trainers is None or not Path(trainers).exists():
        return ours or trainers
    ours_path, theirs = Path(ours), Path(trainers)
    is_copy = ours_path.name == theirs.name
    return ours if is_copy or ours_path.stat().st_mtime >= theirs.stat().st_mtime else trainers


def was_looked_up(checkpoint: Path) -> bool:
    """Whether `checkpoint` came from a search for the latest, and was not named by the user."""
    found = checkpoint.resolve() in _found
    _found.clear()
    return found


def _run_path(run_dir: str | os.PathLike[str]) -> Path:
    path = local_path(run_dir)
    if layout.CHECKPOINT.fullmatch(path.name) or path.is_file():
        raise ValueError(f"latest_checkpoint takes the run's directory; got {os.fspath(path)!r}")
    return path


def _newest_whole(checkpoints: list[tuple[int, Path]]) -> Path | None:
    damages: list[str] = []
    for _, entry in sorted(checkpoints, key=itemgetter(0))[::-1]:
        if (damage := find_damage(entry)) is None:
            for text in damages:
                warnings.warn(f"Skipping the damaged checkpoint {text}", stacklevel=4)
            return entry
        damages.append(f"{entry}: {damage}")
    if damages:
        raise CheckpointError(
            f"Every checkpoint of the run is damaged, so it cannot resume ({'; '.join(damages)}). "
            "Restore one from a copy, or move them out of the directory to start over."
        )
    return None


def _finish_replacing(run_dir: Path) -> None:
    if commit.half_replaced(run_dir):
        # A live run holds the lock, and will finish the replacement itself.
        with contextlib.suppress(OSError):
            lock = DirectoryLock(run_dir)
            try:
                commit.recover(run_dir)
            finally:
                lock.release()
