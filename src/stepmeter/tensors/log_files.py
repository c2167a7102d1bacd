"""Opens each rank's tensor log at the step that training starts from.

A checkpoint holds the length of rank 0's log only, so the other ranks read theirs to find where to
continue. The header of such a log names the run, which tells it from an earlier run's log at the
same path.
"""

import uuid
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from stepmeter.engine.run import Run
from stepmeter.store import aside, layout
from stepmeter.store.log import LogWriter
from stepmeter.store.marks import Mark, Piece
from stepmeter.tensorlog import (
    DamagedLogError,
    Observation,
    Spec,
    TruncatedLogWarning,
    Writer,
    read,
)

TRAIN, VALIDATION = "train", "val"
_FILE = "tensors.log"
STEP = "step"


def rank_file(rank: int) -> str:
    return f"tensors-rank{rank}.log"


def run_id(run: Run, progress: Mapping[str, Any]) -> str:
    """The run ID for the other ranks' logs: the saved one if rank 0's log continues, else new.

    Only rank 0's log has a checksum. If it does not match the checkpoint, nor do the others.
    """
    assert run.directory is not None
    is_continued = progress["run"] and not run.directory.log(_FILE).is_empty
    return str(progress["run"]) if is_continued else uuid.uuid4().hex


def open_log(run: Run, progress: Mapping[str, Any]) -> tuple[Writer, "RankLog | None"]:
    """Open this rank's log, with a writer that continues after its data from before `run.step`."""
    saved, run_tag, rank_log = progress["writer"], None, None
    if run.directory is not None:
        log = run.directory.log(_FILE)
        state = None if log.is_empty else saved
        if not log.is_empty and (saved is None or saved["size_bytes"] != log.mark().length):
            # The attempt that made the checkpoint ran without a TensorLogger.
            run.directory.take_over()
            state = read(layout.locate(run.directory.prepare(), _FILE)).state_before(
                lambda observation: False
            )
    else:

        def is_later(observation: Observation) -> bool:
            step = int(observation.features[STEP])
            is_redone = observation.context == VALIDATION and step != progress["validated_step"]
            return step > run.step or (step == run.step and is_redone)

        path, run_tag = run.dir / rank_file(run.rank), Spec(progress["run"], "uint8", (0,))
        folders = list(run.plan.checkpoint.resolve().parents)[:2] if run.plan.checkpoint else []
        folders += [Path(progress["directory"])] if progress["directory"] else []
        rank_log = RankLog(path, run_tag, folders, is_later)
        log, state = rank_log.log, rank_log.state
    if saved is not None and saved["size_bytes"] and log.is_empty:
        text = f"found no {log.name} with steps 1 to {run.step}, so a new log starts after them"
        (warnings.warn if run.rank else run.warn)(text)
    return Writer(log, advice=run_tag, state=state), rank_log


class RankLog:
    """The tensor log of a rank other than 0, cut back to this run's earlier observations.

    Nothing on disk is moved or cut before `take_over`. The log is also looked for in `abandoned/`,
    and in `folders`, which are left as they are.
    """

    def __init__(
        self,
        path: Path,
        run_tag: Spec,
        folders: Iterable[Path],
        is_later: Callable[[Observation], bool],
    ) -> None:
        self._path = path
        others = [folder / path.name for folder in (*aside.folders_in(path.parent), *folders)]
        self._source = next((f for f in (path, *others) if _run_tag_of(f) == run_tag), None)
        self.state: dict[str, Any] | None = None
        """The writer's state for the observations that are kept."""
        self._kept = Mark()
        if self._source is not None:
            self.state = read(self._source).state_before(is_later)
            self._kept = Mark().after_piece(Piece(self._source, 0, self.state["size_bytes"]))
        self._is_taken_over = self._is_rewound = False
        # The console of the other ranks is silent.
        self.writer = LogWriter(self._place, warnings.warn)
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


def _run_tag_of(path: Path) -> Spec | None:
    if not path.is_file():
        return None
    try:
        with warnings.catch_warnings(action="ignore", category=TruncatedLogWarning):
            return read(path).advice
    except DamagedLogError:
        return None
