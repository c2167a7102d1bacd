"""The small JSON files through which a live run and the command talk.

The run makes the folder and keeps a heartbeat in it. A command writes `request-ID`, and rewrites a
counter in it for as long as it waits, which shows that it is alive without a shared clock. The run
takes a request by renaming it to `taken-ID`, and the command withdraws one by deleting it, so only
one of the two can succeed. Rank R answers in `answer-ID-R`.
"""

import contextlib
import os
import re
import shutil
import stat
import sys
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from stepmeter.store import layout
from stepmeter.store.files import replace_file
from stepmeter.store.limits import is_too_deep

HEARTBEAT_SECONDS = 2.0
MOST_REQUEST_BYTES = 1024
MOST_ANSWER_BYTES = 1_000_000
MOST_PROFILE_STEPS = 100
LR_FACTORS = (1e-9, 1e9)

_HEARTBEAT = "heartbeat.json"
_ACCESS_LIST = "system.posix_acl_access"
_REQUEST = re.compile(r"request-([0-9a-f]{16})")
_ANSWER = re.compile(r"answer-([0-9a-f]{16})-([0-9]+)")
_Record = TypeVar("_Record")


class Request(Struct, frozen=True, forbid_unknown_fields=True):
    """What a command asks for."""

    launch: str
    """The launch id from the heartbeat, so that no later launch acts on the request."""
    command: Literal["save", "pause", "stop", "validate", "stacks", "profile", "scale-lr"]
    factor: Annotated[float, Meta(ge=LR_FACTORS[0], le=LR_FACTORS[1])] | None = None
    steps: Annotated[int, Meta(ge=1, le=MOST_PROFILE_STEPS)] | None = None
    counter: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        if (self.factor is not None) != (self.command == "scale-lr"):
            raise ValueError("scale-lr needs a factor, and no other command takes one")


class Answer(Struct, frozen=True):
    """What came of a request."""

    outcome: Literal["done", "refused", "failed"]
    text: str


class Heartbeat(Struct, frozen=True):
    """Rank 0's sign of life. It is deleted when the run ends."""

    launch: str
    host: str
    pid: Annotated[int, Meta(ge=1, lt=2**31)]
    inode: int
    """The control folder's inode, which tells the folder from a copy of it."""
    world_size: Annotated[int, Meta(ge=1, le=1_000_000)]
    time: float
    step: int
    part: str
    hang: str | None = None
    """The watchdog's description of a hang, until the run recovers."""


class ControlFolder:
    """Names and reads the files. Each method may wait for the disk."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / layout.CONTROL
        self.heartbeat = self.path / _HEARTBEAT

    def request(self, key: str) -> Path:
        return self.path / f"request-{key}"

    def taken(self, key: str) -> Path:
        return self.path / f"taken-{key}"

    def answer(self, key: str, rank: int) -> Path:
        return self.path / f"answer-{key}-{rank}"

    def request_keys(self) -> list[str]:
        return [found[1] for found in map(_REQUEST.fullmatch, self._names()) if found]

    def is_taken(self, key: str) -> bool:
        return self.taken(key).name in self._names()

    def answering_ranks(self, key: str) -> list[int]:
        answers = filter(None, map(_ANSWER.fullmatch, self._names()))
        return sorted(int(found[2]) for found in answers if found[1] == key)

    def clear(self) -> None:
        """Delete what an earlier launch left. Call it with the run directory's lock."""
        # This follows no link, not even one that is put there meanwhile.
        shutil.rmtree(self.path, ignore_errors=True)

    def create(self) -> os.stat_result:
        """Create the folder. Raises `FileExistsError` if it exists, as it may be another user's."""
        self.path.mkdir(0o700)
        self.share()
        return self.path.lstat()

    def share(self) -> None:
        """Give write access to the users who may replace files in the run directory."""
        if sys.platform == "win32":
            return
        outer = self.path.parent.stat()
        mode = stat.S_IMODE(outer.st_mode)
        if mode & stat.S_ISVTX:
            mode &= ~(stat.S_IWGRP | stat.S_IWOTH)
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
            folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, folder)
            try:
                os.fchown(folder, -1, outer.st_gid)
            except OSError:
                mode &= ~stat.S_IWGRP
            if mode & stat.S_IWGRP and sys.platform == "linux":
                # With an ACL, the group write bit is only a mask, so copy the ACL too.
                with contextlib.suppress(OSError):
                    os.setxattr(folder, _ACCESS_LIST, os.getxattr(self.path.parent, _ACCESS_LIST))
            os.fchmod(folder, mode | stat.S_IRWXU)

    def remove_if_empty(self) -> None:
        """Called by whichever exits last: the run, or a command that waited for it to end."""
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def _names(self) -> list[str]:
        # On NFS, a listing shows new files at once, while a lookup by name may not for a minute.
        try:
            return os.listdir(self.path)  # noqa: PTH208
        except OSError:
            return []


def other_ranks_poll_seconds(world_size: int) -> float:
    """Return the poll interval of ranks other than 0, which look only for `stacks` requests.

    Together they poll at most a hundred times a second.
    """
    return max(1.0, world_size / 100)


def write(path: Path, record: Struct) -> None:
    with replace_file(path) as file:
        if isinstance(record, Request) and sys.platform != "win32":
            # The run may be another user's, whatever this one's umask.
            with contextlib.suppress(OSError):
                os.fchmod(file.fileno(), 0o644)
        file.write(msgspec.json.encode(record))


def read(path: Path, kind: type[_Record]) -> _Record | None:
    """Return the record, or `None` unless `path` is a small regular file with a valid one."""
    most_bytes = MOST_REQUEST_BYTES if kind is Request else MOST_ANSWER_BYTES
    try:
        with open(path, "rb", buffering=0, opener=_open_plainly) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                return None
            content = file.read(most_bytes + 1)
        if len(content) > most_bytes or is_too_deep(content):
            return None
        return msgspec.json.decode(content, type=kind)
    except (OSError, msgspec.DecodeError, UnicodeError):
        return None


def count_up(path: Path, request: Request) -> None:
    """Rewrite a request in place. Replacing one that was just taken would submit it again."""
    with open(path, "r+b", buffering=0, opener=_open_plainly) as file:
        file.write(msgspec.json.encode(request))


def _open_plainly(path: str, flags: int) -> int:
    """Open without following a symlink, and without blocking on a pipe."""
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0))
