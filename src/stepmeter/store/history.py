"""Brings a run directory to the step that training starts from.

It deletes nothing, and moves only what stepmeter made. Planning only repairs a torn last line of
the event log, so a launch that fails before its first step leaves the run as it was.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from stepmeter.store import aside, commit, layout
from stepmeter.store.damage import find_damage, is_checkpoint
from stepmeter.store.events import is_whole_record, saved_names
from stepmeter.store.index import Index, checkpoints_in, signature, step_of
from stepmeter.store.marks import Mark, Piece
from stepmeter.text import size

_TAIL_BYTES = 1 << 20
_FOLDERS_OF_ONE_RUN = (layout.PROFILES, layout.SPIKES)


@dataclass(frozen=True)
class Origin:
    """Where training starts. The default is a fresh run."""

    step: int = 0
    checkpoint: Path | None = None
    marks: dict[str, Mark] = field(default_factory=dict)
    """The logs as they were when the checkpoint was made."""
    run_dir: Path | None = None
    """The directory that held the logs at that time."""
    marks_are_early: bool = False
    """Whether rows up to `step` may have been written after the marks."""

    def continues(self, run_dir: Path) -> bool:
        """Whether `run_dir` holds the run that this resumes."""
        if self.lies_in(run_dir) and not Index.read(run_dir).is_earlier(self.checkpoint or run_dir):
            return True
        # The other logs can be just a header, which every run shares.
        marks = ((name, self.marks.get(name)) for name in (layout.EVENTS, layout.STEPS))
        return any(
            mark
            and mark.length > len(layout.header(name))
            and mark.starts(layout.locate(run_dir, name))
            for name, mark in marks
        )

    def lies_in(self, folder: Path) -> bool:
        return self.checkpoint is not None and self.checkpoint.parent.resolve() == folder.resolve()


class History:
    """The plan for one launch: which logs go on, and what is cut, copied or set aside."""

    def __init__(self, path: Path, origin: Origin) -> None:
        self._path = path
        self._origin = origin
        self.continued = bool(origin.step) and origin.continues(path)
        """Whether the directory already held the run that is resumed."""
        self.marks: dict[str, Mark] = {}
        """What each log holds once the plan has been applied."""
        self.notices: list[str] = []
        """The messages to show the user once the plan has been applied."""
        self.keeps_events = False
        """Whether the existing event log is continued."""
        self._copies: dict[str, list[Piece]] = {}
        self._cuts: dict[str, Mark] = {}
        self._strays: list[str] = []
        self._checkpoints = {each.name: signature(each) for each in checkpoints_in(path)}
        self._actions: deque[Callable[[], object]] | None = None
        self._aside: Path | None = None

        self._plan_logs()
        if origin.step and layout.STEPS not in self.marks:
            self.notices.append(
                f"found no log of steps 1 to {origin.step}; the log starts after them"
            )

    @property
    def moves_anything(self) -> bool:
        later = any(map(self._is_outdated, self._checkpoints))
        return bool(self._strays or self._cuts or later)

    @property
    def moves_steps(self) -> bool:
        """Whether it would take completed steps out of the directory."""
        files = {*map(layout.usual, (*self._strays, *self._cuts))}
        later = any(map(self._is_outdated, self._checkpoints))
        return not self.continued or later or layout.STEPS in files

    def name_for(self, name: str, folder: Path | None = None) -> str | None:
        """Return the file name to use for `name`.

        If someone else's file has the usual name, this is the hidden name, or `None` for
        `metrics.csv`.
        """
        if not layout.is_foreign((folder or self._path) / name):
            return layout.hidden(name) if self._stays_hidden(name) else name
        # The hidden copy of metrics.csv is always written anyway.
        return None if name == layout.METRICS else layout.hidden(name)

    def rows_after(self, mark: Mark, saved_at: float) -> Iterator[bytes]:
        """Return the rows that the checkpoint's launch logged after it.

        Read them before `apply`.
        """
        return aside.rows_after(mark, saved_at, self._folders())

    def leave(self, name: str) -> None:
        """Do not set this file aside, because another rank handles it."""
        self._strays = [each for each in self._strays if each != name]

    def take_checkpoints(self) -> None:
        """Plan to set aside the outdated checkpoints that only stepmeter asked for."""
        index, logged = Index.read(self._path), None
        for name in filter(self._is_outdated, self._checkpoints):
            path = self._path / name
            if (made := index.made.get(name)) is not None:
                is_ours = not made.for_trainer and bool(index.maker_of(path) or find_damage(path))
            else:
                # From a release without an index. A folder may be one that the Trainer asked for.
                logged = saved_names(self._path) if logged is None else logged
                is_ours = name in logged and index.began_after(path)
                is_ours = is_ours and not (path / "trainer_state.json").exists()
            if is_ours:
                self._strays.append(name)

    def apply(self, path: Path) -> None:
        """Carry out the plan. If called again after an error, it continues where it failed."""
        self._path = path
        if self._actions is None:
            self._actions = deque(
                [
                    *(partial(self._copy, name) for name in self._copies),
                    # Write the index first, or a kill part-way could make the wrong checkpoint the
                    # latest.
                    self._write_index,
                    *(partial(self._set_aside, name) for name in self._strays),
                    *(partial(self._cut, name) for name in self._cuts),
                    *(partial(self._place_copy, name) for name in self._copies),
                    self._tell,
                ]
            )
        while self._actions:
            self._actions[0]()
            self._actions.popleft()

    def _plan_logs(self) -> None:
        marks = {layout.usual(name): mark for name, mark in self._origin.marks.items()}
        # Ignore any name in the checkpoint that is not a log's.
        wanted = {name: mark for name, mark in marks.items() if _is_log(name) and mark.length}
        if layout.METRICS in wanted:
            wanted[layout.hidden(layout.METRICS)] = wanted[layout.METRICS]
        kept = {self.name_for(layout.SUMMARY)} if self.continued else set()
        events = self._path / (self.name_for(layout.EVENTS) or "")
        if self.continued and events.exists():
            # The event log is never rewound, so that it records every attempt.
            wanted.pop(layout.EVENTS, None)
            self.marks[layout.EVENTS] = _without_torn_line(events)
            self.keeps_events = True
            kept.add(events.name)
        for name, mark in wanted.items():
            if (own := self.name_for(name)) is not None and self._plan_log(name, own, mark):
                kept.add(own)
        for entry in sorted(self._path.iterdir()):
            name = layout.usual(entry.name)
            is_of_one_run = layout.FINAL_WEIGHTS.fullmatch(name) or name in _FOLDERS_OF_ONE_RUN
            if is_of_one_run and not self.continued:
                self._strays.append(name)
            elif entry.name == layout.MIRROR and not self.continued:
                self._strays.append(layout.MIRROR)
            elif layout.HANG_FILES.fullmatch(entry.name) and not self.continued:
                self._strays.append(entry.name)
            elif _is_log(name) or name == layout.SUMMARY:
                # When the hidden log is the one that continues, the usual name has someone else's
                # file.
                theirs = layout.is_foreign(entry) or (
                    name == entry.name and self._stays_hidden(name)
                )
                if entry.name not in kept and not theirs:
                    self._strays.append(entry.name)

    def _plan_log(self, name: str, own: str, mark: Mark) -> bool:
        """Returns whether the existing file is continued."""
        path = self._path / own
        is_here = self.continued and mark.starts(path)
        pieces = [Piece(path, 0, mark.length)] if is_here else self._find(name, mark)
        if pieces is None:
            return False
        if self._origin.marks_are_early and layout.header(name):
            pieces[-1], mark = self._extended(name, pieces[-1], mark)
        self.marks[name] = mark
        if not is_here:
            self._copies[own] = pieces
        elif path.stat().st_size > mark.length:
            self._cuts[own] = mark
        return is_here

    def _find(self, name: str, mark: Mark) -> list[Piece] | None:
        return aside.find_log(name, mark, self._folders())

    def _folders(self) -> list[Path]:
        """Where this run's logs may be."""
        checkpoint, run_dir = self._origin.checkpoint, self._origin.run_dir
        beside = list(checkpoint.resolve().parents)[:3] if checkpoint else []
        homes = list(dict.fromkeys([self._path, *beside, *([run_dir] if run_dir else [])]))
        set_aside = [folder for home in homes for folder in aside.folders_in(home)]
        return [*homes, *set_aside]

    def _extended(self, name: str, piece: Piece, mark: Mark) -> tuple[Piece, Mark]:
        """Extend `piece` and `mark` by the rows that follow, up to the origin's step."""
        column, last_step = (1 if name == layout.STEPS else 0), 0
        with piece.path.open("rb") as file, contextlib.suppress(ValueError, IndexError):
            file.seek(piece.start + piece.length)
            for row in file:
                if not row.endswith(b"\n") or int(row.split(b",")[column]) > self._origin.step:
                    break
                piece, mark = piece._replace(length=piece.length + len(row)), mark.after(row)
        if name == layout.STEPS:
            length = min(piece.length, 4096)
            tail = Piece(piece.path, piece.start + piece.length - length, length)
            with contextlib.suppress(ValueError, IndexError):
                last_step = int(b"".join(tail.chunks()).splitlines()[-1].split(b",")[column])
            if last_step < self._origin.step:
                self.notices.append(f"found no log of steps {last_step + 1} to {self._origin.step}")
        return piece, mark

    def _stays_hidden(self, name: str) -> bool:
        is_copied = name == layout.METRICS
        return self.continued and not is_copied and (self._path / layout.hidden(name)).exists()

    def _is_outdated(self, name: str) -> bool:
        """Whether a checkpoint is of another run, or of steps that this one will take again."""
        origin = self._origin
        if origin.checkpoint is not None and name == origin.checkpoint.name:
            is_copy = self.continued and self._checkpoints[name] == signature(origin.checkpoint)
            return not (origin.lies_in(self._path) or is_copy)
        return not self.continued or step_of(Path(name)) > origin.step

    def _write_index(self) -> None:
        index, origin = Index.read(self._path), self._origin
        earlier = {
            name: found
            for name, found in self._checkpoints.items()
            if self._is_outdated(name) or index.earlier.get(name) == found
            if is_checkpoint(self._path / name)
        }
        resumed = None
        if origin.step and origin.checkpoint is not None:
            checkpoint, home = origin.checkpoint.resolve(), self._path.resolve()
            if origin.lies_in(home) and layout.CHECKPOINT.fullmatch(checkpoint.name):
                earlier.pop(checkpoint.name, None)
            elif checkpoint.exists():
                is_inside = checkpoint.is_relative_to(home)
                resumed = str(checkpoint.relative_to(home) if is_inside else checkpoint)
        if (earlier, resumed) != (index.earlier, index.resumed):
            index.earlier, index.resumed, index.resumed_step = earlier, resumed, origin.step
            index.write(self._path)

    def _copy(self, name: str) -> None:
        # Use a temporary name, since a piece may come from the file that the copy replaces.
        aside.write_pieces(self._copies[name], self._path / f".{name}.tmp")

    def _place_copy(self, name: str) -> None:
        (self._path / f".{name}.tmp").replace(self._path / name)

    def _set_aside(self, name: str) -> None:
        path = self._path / name
        # The script may have written its own file in that place since the plan was made.
        is_log = _is_log(name) or name == layout.SUMMARY
        if os.path.lexists(path) and not (is_log and layout.is_foreign(path)):
            made = Index.read(self._path).made.get(name)
            commit.move(path, self._folder() / name, made.files if made else None)

    def _cut(self, name: str) -> None:
        aside.cut_off(self._path / name, self._cuts[name], self._folder())

    def _folder(self) -> Path:
        if self._aside is None or not self._aside.exists():
            self._aside = aside.new_folder(self._path)
        return self._aside

    def _tell(self) -> None:
        if self._aside is not None:
            what = (
                f"the data from after step {self._origin.step}"
                if self.continued
                else "an earlier run"
            )
            self.notices.append(
                f"moved {what} to {self._aside}. {layout.ABANDONED}/ now holds "
                f"{size(aside.size_bytes(self._path))}, which stays until you delete it."
            )


def _is_log(name: str) -> bool:
    return name == layout.EVENTS or bool(layout.STEP_LOG.fullmatch(name))


def _without_torn_line(path: Path) -> Mark:
    """Repair the event log's last line, and return the log's mark.

    Half a record from a kill is removed. A complete record that lacks its newline gets one.
    """
    length = path.stat().st_size
    tail = b"".join(Piece(path, max(length - _TAIL_BYTES, 0), _TAIL_BYTES).chunks())
    if is_whole_record(last := tail.rpartition(b"\n")[2]):
        with path.open("ab") as file:
            length += file.write(b"\n")
    elif last:
        os.truncate(path, length := length - len(last))
    return Mark().after_piece(Piece(path, 0, length))
