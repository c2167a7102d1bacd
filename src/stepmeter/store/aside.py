"""Manages `abandoned/`, which holds what a fresh start or a resume moved out of a run.

It also reassembles a log from the pieces there.
"""

import contextlib
import itertools
import json
import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from stepmeter.store import layout
from stepmeter.store.events import launches
from stepmeter.store.files import replace_file
from stepmeter.store.marks import Mark, Piece

_MOST_ROW_BYTES = 16_384


def new_folder(run_dir: Path, label: str = "") -> Path:
    """Create a new folder in `abandoned/`. The names sort by time."""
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


def rows_after(mark: Mark, saved_at: float, folders: Sequence[Path]) -> Iterator[bytes]:
    """Return the `steps.csv` rows after `mark` from the launch that was running at `saved_at`.

    A later launch's rows would show only that two resumes agree, and not that a resume is exact.
    """
    header = len(layout.header(layout.STEPS))
    for path in _files(layout.STEPS, folders):
        kept = _cuts_in(path.parent).get(layout.STEPS)
        before = Piece(path, 0, mark.length)
        if kept is not None:
            before = Piece(path, header, mark.length - kept.length)
        if not 0 <= before.length < path.stat().st_size - before.start:
            continue
        home = path.parent if kept is None else path.parents[2]
        later = (event["time"] for event in launches(home) if event["time"] > saved_at)
        rows = _rows(path, before.start + before.length, min(later, default=math.inf))
        if (first := next(rows, None)) and (kept or Mark()).after_piece(before) == mark:
            return itertools.chain([first], rows)
    return iter(())


def _rows(path: Path, offset: int, until: float) -> Iterator[bytes]:
    with path.open("rb") as file, contextlib.suppress(ValueError):
        file.seek(offset)
        while (row := file.readline(_MOST_ROW_BYTES)).endswith(b"\n"):
            if float(row.rpartition(b",")[2]) >= until:
                return
            yield row


def _files(name: str, folders: Sequence[Path]) -> Iterator[Path]:
    paths = (folder / each(name) for folder in folders for each in (layout.hidden, layout.usual))
    return filter(Path.is_file, paths)


def _cuts_in(folder: Path) -> dict[str, Mark]:
    """For each log whose end was moved to `folder`, return the mark at which it was cut."""
    with contextlib.suppress(OSError, ValueError):
        cuts = json.loads((folder / layout.CUTS).read_bytes())
        return {name: Mark(*mark) for name, mark in cuts.items()}
    return {}
