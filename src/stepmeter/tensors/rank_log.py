"""Brings the tensor log of a rank other than 0 to the step that training starts from.

No checkpoint holds such a log's length, so its place is found by reading it. Its header names the
run, which tells it from an earlier run's log at the same path.
"""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from stepmeter.store import aside
from stepmeter.store.log import LogWriter
from stepmeter.store.marks import Mark, Piece
from stepmeter.tensorlog import DamagedLogError, Observation, Spec, TruncatedLogWarning, read


class RankLog:
    """Holds just this run's earlier observations, and displaces nothing before `take_over`.

    The log is also looked for in `abandoned/`, and in `folders`, which are left as they are.
    """

    def __init__(
        self,
        path: Path,
        stamp: Spec,
        folders: Iterable[Path],
        is_later: Callable[[Observation], bool],
        warn: Callable[[str], None],
    ) -> None:
        self._path = path
        others = [folder / path.name for folder in (*aside.folders_in(path.parent), *folders)]
        self._source = next((f for f in (path, *others) if _stamp_of(f) == stamp), None)
        self.state: dict[str, Any] | None = None
        """A writer's, for the observations that are kept."""
        self._kept = Mark()
        if self._source is not None:
            self.state = read(self._source).state_before(is_later)
            self._kept = Mark().after_piece(Piece(self._source, 0, self.state["size_bytes"]))
        self._is_taken_over = self._is_rewound = False
        self.writer = LogWriter(self._place, warn)
        self.log = self.writer.log(path.name, self._kept)

    def take_over(self) -> None:
        self._is_taken_over = True

    def _place(self, name: str) -> Path | None:
        if self._is_taken_over and not self._is_rewound:
            self._rewind(self._path)
            self._is_rewound = True
        return self._path if self._is_rewound else None

    def _rewind(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if self._source == path:
            if path.stat().st_size > self._kept.length:
                aside.cut_off(path, self._kept, aside.new_folder(path.parent, path.stem))
            return
        if path.exists():
            path.rename(aside.new_folder(path.parent, path.stem) / path.name)
        if self._source is not None:
            aside.write_pieces([Piece(self._source, 0, self._kept.length)], path)


def _stamp_of(path: Path) -> Spec | None:
    if not path.is_file():
        return None
    try:
        with warnings.catch_warnings(action="ignore", category=TruncatedLogWarning):
            return read(path).advice
    except DamagedLogError:
        return None
