"""`abandoned/`: what a fresh start or a resume took out of a run, and how to put a log together
again from there."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from stepmeter.store import layout
from stepmeter.store.files import replace_file
from stepmeter.store.marks import Mark, Piece


def new_folder(run_dir: Path, label: str = "") -> Path:
    """In `abandoned/`. The names sort by time."""
    stamp = "-".join(filter(None, (time.strftime("%Y%m%d-%H%M%S"), label)))
    names = itertools.chain([stamp], (f"{stamp}-{count}" for count in itertools.count(2)))
    folders = (run_dir / layout.ABANDONED / name for name in names)
    folder = next(folder for folder in folders if not folder.exists())
    folder.mkdir(parents=True)
    return folder


def folders_in(run_dir: Path) -> list[Path]:
    """Newest first."""
    return sorted((run_dir / layout.ABANDONED).glob("*"), reverse=True)


def size_bytes(run_dir: Path) -> int:
    walk = os.walk(run_dir / layout.ABANDONED)
    return sum(Path(folder, name).lstat().st_size for folder, _, names in walk for name in names)


def write_pieces(pieces: Sequence[Piece], target: Path) -> None:
    with replace_file(target) as file:
        for piece in pieces:
            file.writelines(piece.chunks())


def cut_off(path: Path, kept: Mark, folder: Path) -> None:
    """Move what follows `kept` to `folder`, under a header if it is a CSV."""
    name, header = layout.usual(path.name), layout.header(path.name)
    with replace_file(folder / path.name) as aside:
        aside.write(header)
        aside.writelines(Piece(path, kept.length, path.stat().st_size).chunks())
    cuts = _cuts_in(folder) | {name: kept}
    with replace_file(folder / layout.CUTS) as file:
        file.write(json.dumps(cuts).encode())
    os.truncate(path, kept.length)


def find_log(name: str, mark: Mark, folders: Sequence[Path]) -> list[Piece] | None:
    """The pieces that make up the log as it was at `mark`."""
    for path in _files(name, folders):
        if mark.starts(path):
            return [Piece(path, 0, mark.length)]
    for path in _files(name, folders):
        kept = _cuts_in(path.parent).get(layout.usual(name))
        if kept is not None and kept.length < mark.length:
            piece = Piece(path, len(layout.header(name)), mark.length - kept.length)
            if kept.after_piece(piece) == mark and (start := find_log(name, kept, folders)):
                return [*start, piece]
    return None


def _files(name: str, folders: Sequence[Path]) -> Iterator[Path]:
    paths = (folder / each(name) for folder in folders for each in (layout.hidden, layout.usual))
    return filter(Path.is_file, paths)


def _cuts_in(folder: Path) -> dict[str, Mark]:
    """For each log whose end is in `folder`, what came before that end."""
    with contextlib.suppress(OSError, ValueError):
        cuts = json.loads((folder / layout.CUTS).read_bytes())
        return {name: Mark(*mark) for name, mark in cuts.items()}
    return {}
