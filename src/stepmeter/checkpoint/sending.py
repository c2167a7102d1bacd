"""Lets every rank read a checkpoint that may lie on rank 0's disk alone."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from stepmeter.engine.ranks import Ranks
from stepmeter.engine.run import Run

_PIECE_BYTES = 32 << 20
_FOLDER = ".checkpoint-copy-{}.tmp"

_Listing = dict[Path, tuple[int, int]]
"""Each file's size and time, by its path from the folder that holds the checkpoint."""


class CopyError(OSError):
    """A checkpoint could not be copied between nodes. All ranks raise this together."""


@contextlib.contextmanager
def readable(run: Run, path: Path) -> Iterator[Path]:
    """`path`, or a temporary copy if this rank does not see rank 0's files. Enter it on all ranks.

    The ranks that share a disk share one copy.
    """
    ranks = run.ranks
    listing, token = ranks.on_first(lambda: (_listing(path), os.urandom(8).hex()))
    # Compare the files, since a mirror may have put a different checkpoint at this path.
    lacks = bool(run.rank and listing) and _listing(path) != listing
    if not any(ranks.gather(lacks)):
        yield path
        return
    folder = run.dir / _FOLDER.format(token)
    try:
        _copy(ranks, path, listing, folder if lacks else None)
        yield folder / path.name if lacks else path
        # Another rank may still be reading this rank's copy.
        ranks.gather(None)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _listing(path: Path) -> _Listing:
    try:
        found = ((each, each.stat()) for each in (path, *path.rglob("*")) if each.is_file())
        return {each.relative_to(path.parent): (s.st_size, s.st_mtime_ns) for each, s in found}
    except OSError:
        return {}


def _copy(ranks: Ranks, path: Path, listing: _Listing, folder: Path | None) -> None:
    """Send rank 0's files to `folder`. A rank that fails keeps receiving, to stay in step."""
    errors: list[OSError] = []
    try:
        folder = folder if folder is not None and _claim(folder) else None
    except OSError as error:
        errors.append(error)
    for name, (size, _) in listing.items():
        for offset in range(0, size or 1, _PIECE_BYTES):
            try:
                piece = ranks.on_first(partial(_read, path.parent / name, offset))
                if folder is not None and not errors:
                    _append(folder / name, piece)
            except OSError as error:
                errors.append(error)
    for rank, causes in enumerate(ranks.gather(errors[:1])):
        if causes:
            raise CopyError(f"copying {path} between nodes failed on rank {rank} ({causes[0]})")


def _claim(folder: Path) -> bool:
    """Create `folder`, and return whether this rank was the first on its disk to do so."""
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return False
    for left_by_a_kill in set(folder.parent.glob(_FOLDER.format("*"))) - {folder}:
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    return True


def _append(path: Path, piece: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(piece)


def _read(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(_PIECE_BYTES)
