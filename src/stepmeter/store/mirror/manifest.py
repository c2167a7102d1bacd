"""What a mirror holds. An object counts only once a manifest names it.

Anyone who can write to the bucket can write a manifest, so each name is checked as it is decoded.
"""

import re
from pathlib import Path

from msgspec import Struct

from stepmeter.store import layout
from stepmeter.store.index import step_of

FORMAT_VERSION = 1
HEARTBEAT_SECONDS = 30.0
"""A live writer adds a manifest at least this often."""
SILENT_SECONDS = 5 * HEARTBEAT_SECONDS

OBJECT = re.compile(r"([0-9]{1,18})-[0-9a-f]{8}-[\w.-]+")
"""A file or folder in `objects/`. It starts with the number of its writer's manifest."""


class Part(Struct, frozen=True):
    """One object's key under `objects/`, and its content."""

    key: str
    size: int
    sha256: str

    def __post_init__(self) -> None:
        _require(bool(OBJECT.fullmatch(self.top)) and _stays_inside(self.key), self.key)

    @property
    def top(self) -> str:
        return self.key.partition("/")[0]


class MirroredCheckpoint(Struct, frozen=True):
    """A checkpoint, with what retention needs to know of it."""

    name: str
    files: dict[str, Part]
    """By their paths in the run directory."""
    signature: int
    score: float | None = None
    for_trainer: bool = False
    trainers_best: bool = False
    holds_from: int = 0
    holds_to: int = 0

    def __post_init__(self) -> None:
        _require(bool(layout.ANY_CHECKPOINT.fullmatch(self.name) and self.files), self.name)
        for path in self.files:
            _require(path.partition("/")[0] == self.name and _stays_inside(path), path)

    @property
    def step(self) -> int:
        return step_of(Path(self.name))

    @property
    def is_resumable(self) -> bool:
        return bool(layout.CHECKPOINT.fullmatch(self.name))


class Writer(Struct, frozen=True):
    """One launch, and its process."""

    launch: str
    host: str
    pid: int
    process_began: float


class Manifest(Struct, frozen=True, kw_only=True):
    """The whole run at one moment. The one with the highest number is the mirror's content."""

    format_version: int = FORMAT_VERSION
    number: int = 0
    run: str = ""
    """The same over all launches of one run."""
    lineage: dict[str, int] = {}
    """The launches that led to the checkpoints and logs, each with its last step that counts."""
    writer: Writer | None = None
    time: float = 0.0
    has_ended: bool = False
    checkpoints: list[MirroredCheckpoint] = []
    """Oldest first."""
    logs: dict[str, list[Part]] = {}
    """Each file is its parts in a row."""
    retention: dict[str, object] = {}
    scored_by: list[str] | None = None

    def __post_init__(self) -> None:
        for name in self.logs:
            _require(is_mirrored(name), name)

    @property
    def resumable(self) -> list[MirroredCheckpoint]:
        return [each for each in self.checkpoints if each.is_resumable]

    @property
    def step(self) -> int:
        """Of the newest checkpoint that a run can resume from, or 0."""
        return max((each.step for each in self.resumable), default=0)

    @property
    def objects(self) -> set[str]:
        groups = [*self.logs.values(), *(each.files.values() for each in self.checkpoints)]
        return {part.top for parts in groups for part in parts}


def is_mirrored(name: str) -> bool:
    """Whether a file of the run directory that is no checkpoint has a place in `logs`."""
    is_log = name in (layout.EVENTS, layout.SUMMARY) or layout.STEP_LOG.fullmatch(name)
    return name == layout.usual(name) and bool(is_log or layout.FINAL_WEIGHTS.fullmatch(name))


def _stays_inside(path: str) -> bool:
    """On Windows too, which parts names at a backslash."""
    return "\0" not in path and all(name.strip(". ") for name in re.split(r"[/\\]", path))


def _require(is_allowed: bool, name: str) -> None:
    if not is_allowed:
        raise ValueError(f"{name[:100]!r} is not the name of a run's file")
