"""Which of the checkpoints in a run directory stepmeter made, and which are of this run.

A name proves nothing, since trainers and scripts choose the same ones. So each is known by a
signature of its content.
"""

import contextlib
import zlib
from pathlib import Path

import msgspec
from msgspec import Struct

from stepmeter.store import layout
from stepmeter.store.files import replace_file

_SIGNED_BYTES = 64 * 1024


class Made(Struct):
    """A checkpoint that stepmeter wrote."""

    signatures: list[int]
    """The newest is last. The one before stays, in case a kill interrupts a replacement."""
    for_trainer: bool
    """Whether the trainer's own settings asked for it, so that it would be there without us."""
    files: list[str] = []
    """The files in the checkpoint, if it is a folder."""


class Index(Struct):
    """The content of the index file."""

    made: dict[str, Made] = {}
    earlier: dict[str, int] = {}
    """The signatures of checkpoints that were left in place, but do not lead to this run."""
    resumed: str | None = None
    """The checkpoint that this run resumed from, if it has another folder or name than ours."""
    resumed_step: int = 0
    first_step: int | None = None
    """The lowest step that has ever been in `made`."""

    @classmethod
    def read(cls, run_dir: Path) -> "Index":
        """Read the index. A missing or damaged one counts as empty."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            return msgspec.json.decode((run_dir / layout.INDEX).read_bytes(), type=cls)
        return cls()

    def write(self, run_dir: Path) -> None:
        with replace_file(run_dir / layout.INDEX) as file:
            file.write(msgspec.json.encode(self))

    def maker_of(self, path: Path) -> Made | None:
        """The entry for `path`, if it is still what stepmeter wrote."""
        made = self.made.get(path.name)
        return made if made is not None and signature(path) in made.signatures else None

    def began_after(self, path: Path) -> bool:
        """Whether the index began after `path`'s step, so `path` may be ours without an entry.

        That happens in a run from a release without an index. At a later step, a name without an
        entry is one that stepmeter has deleted, and that others may use.
        """
        return self.first_step is None or step_of(path) < self.first_step

    def is_earlier(self, path: Path) -> bool:
        return path.name in self.earlier and self.earlier[path.name] == signature(path)

    def add(self, name: str, content: Path, for_trainer: bool) -> None:
        before = self.made[name].signatures[-1:] if name in self.made else []
        files = (path.relative_to(content).as_posix() for path in content.rglob("*"))
        self.made[name] = Made([*before, signature(content)], for_trainer, sorted(files))
        self.earlier.pop(name, None)
        if self.began_after(Path(name)):
            self.first_step = step_of(Path(name))


def signature(checkpoint: Path) -> int:
    """Return a checksum of the file's end, where torch keeps the checksums of all its parts."""
    parts = (checkpoint, checkpoint / "trainer_state.json", checkpoint / layout.UNSHARDED_STATE)
    for path in filter(Path.is_file, parts):
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - _SIGNED_BYTES, 0))
            return zlib.crc32(file.read())
    return 0


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    paths = (p for p in folder.glob("checkpoint-*") if layout.ANY_CHECKPOINT.fullmatch(p.name))
    return sorted(paths, key=lambda path: (step_of(path), path.name))


def step_of(checkpoint: Path) -> int:
    match = layout.ANY_CHECKPOINT.fullmatch(checkpoint.name)
    return int(match[1]) if match else 0
