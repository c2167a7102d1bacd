"""Finds the run that a user's path means."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from stepmeter.store import layout
from stepmeter.store.events import check_format
from stepmeter.store.fits import newest_fit
from stepmeter.store.lock import is_locked
from stepmeter.store.mirror.copies import copy_runs, has_run
from stepmeter.store.mirror.url import is_url

_MOST_SUGGESTIONS = 3
_MOST_DEPTH = 5
_SIGNS = (layout.SUMMARY, layout.STEPS, layout.EVENTS)
_NO_RUNS_IN = (layout.ABANDONED, layout.PROFILES)


def find_run(run_dir: str | os.PathLike[str]) -> Path:
    """`run_dir`, or the run inside it where it is a trainer's log directory.

    For a mirror's URL it is a temporary copy of the logs, whose URL `copies.name_of` gives.
    """
    path = copy_runs(str(run_dir))[0] if is_url(run_dir) else Path(run_dir).expanduser()
    if (found := _run_at(path)) is None:
        raise not_a_run(path)
    check_format(layout.locate(found, layout.EVENTS))
    return found


def find_runs(folder: str | os.PathLike[str]) -> list[Path]:
    """The run in `folder`, or else the runs in its subdirectories or below. It may be a URL."""
    if is_url(folder):
        return list(map(find_run, copy_runs(str(folder), or_inside=True)))
    path = Path(folder).expanduser()
    inside = [] if _run_at(path) else _runs_inside(path) or list(_walk(path, _MOST_DEPTH))
    return [find_run(each) for each in inside or [path]]


def all_runs(*folders: str | os.PathLike[str]) -> list[Path]:
    """Each run in or below these folders or URLs once, even if its files are damaged.

    That includes the later fits and trials inside a run's directory.
    """
    found: dict[object, Path] = {}
    for folder in folders:
        if is_url(folder):
            runs = copy_runs(str(folder), or_inside=True)
        elif not (runs := list(_walk(path := Path(folder).expanduser(), _MOST_DEPTH))):
            if not path.is_dir():
                raise not_a_run(path)
            raise FileNotFoundError(f"{path} holds no run, down to {_MOST_DEPTH} folders deep")
        for run in runs:
            status = run.stat()
            # Some bucket mounts have no inode numbers.
            found.setdefault((status.st_dev, status.st_ino) if status.st_ino else run, run)
    return list(found.values())


def is_yet_to_begin(run_dir: str | os.PathLike[str]) -> bool:
    """Whether there is no run there, and no sign that the user meant another path."""
    if is_url(run_dir):
        return not has_run(str(run_dir))
    path = Path(run_dir).expanduser()
    if not path.is_dir():
        return not path.exists()
    if _run_at(path) or _runs_inside(path) or _runs_inside(path / layout.SUBDIRECTORY):
        return False
    # A run that is starting may have written its events, and not yet its steps.
    events = layout.locate(path, layout.EVENTS)
    return bool(is_locked(path)) or not events.exists() or layout.is_foreign(events)


def not_a_run(path: Path) -> FileNotFoundError:
    if not path.exists():
        why = "it does not exist"
    elif not path.is_dir():
        why = f"it is a file. Pass the directory that holds {layout.STEPS}"
    else:
        why = f"it has no {layout.STEPS} or {layout.SUMMARY} written by stepmeter"
        if inside := _runs_inside(path) or _runs_inside(path / layout.SUBDIRECTORY):
            why += f". Try {' or '.join(map(str, inside[-_MOST_SUGGESTIONS:]))}"
    return FileNotFoundError(f"{path} is not a run directory: {why}")


def _run_at(path: Path) -> Path | None:
    places = (path, newest_fit(path / layout.SUBDIRECTORY))
    names = (layout.STEPS, layout.SUMMARY)
    files = (layout.locate(place, name) for name in names for place in places)
    return next((file.parent for file in files if file.is_file()), None)


def _walk(path: Path, depth: int) -> Iterator[Path]:
    names, folders = set(), []
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        for entry in entries:
            names.add(entry.name)
            if not entry.name.startswith((".", "checkpoint-")) and entry.is_dir():
                folders.append(entry.name)
    signs = (each for name in _SIGNS for each in (layout.hidden(name), name) if each in names)
    if any(_may_be_ours(path / name) for name in signs):
        yield path
    for name in sorted(folders) if depth else ():
        if name not in _NO_RUNS_IN:
            yield from _walk(path / name, depth - 1)


def _may_be_ours(file: Path) -> bool:
    try:
        return not layout.is_foreign(file)
    except OSError:
        return True


def _runs_inside(path: Path) -> list[Path]:
    return [found for child in sorted(path.glob("*")) if (found := _run_at(child))]
