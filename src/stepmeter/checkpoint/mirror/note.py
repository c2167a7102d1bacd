"""The file by which a run directory and a mirror are known to hold the same run."""

import contextlib
from pathlib import Path

import msgspec

from stepmeter.checkpoint.mirror.lineage import Lineage
from stepmeter.store import layout
from stepmeter.store.files import replace_file


class Note(msgspec.Struct, frozen=True):
    """It holds no URL."""

    run: str = ""
    """As in the manifest."""
    fetched: dict[str, int] = {}
    """The signatures of checkpoints that were downloaded here, and that no run here has used."""
    is_disk_shared: bool = True
    """Whether all the ranks of the last launch saw this directory."""
    lineage: Lineage = {}

    @classmethod
    def read(cls, run_dir: Path) -> "Note":
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            return msgspec.json.decode((run_dir / layout.MIRROR).read_bytes(), type=cls)
        return cls()

    def write(self, run_dir: Path) -> None:
        with replace_file(run_dir / layout.MIRROR) as file:
            file.write(msgspec.json.encode(self))
