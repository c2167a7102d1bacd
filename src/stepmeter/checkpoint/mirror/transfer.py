"""Uploads checkpoints in a thread of its own, so that a long upload holds no log back.

It reads hard links to them, since retention may delete the originals meanwhile.
"""

import contextlib
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stepmeter.checkpoint.mirror.records import with_record
from stepmeter.checkpoint.retention import Saved
from stepmeter.store import commit
from stepmeter.store.damage import find_damage
from stepmeter.store.errors import MirrorError
from stepmeter.store.index import Index, signature
from stepmeter.store.mirror.manifest import Manifest, MirroredCheckpoint
from stepmeter.store.mirror.remote import Remote, new_key


class Local(NamedTuple):
    """A checkpoint on the disk, with only the files that stepmeter committed."""

    record: Saved
    path: Path
    signature: int
    files: frozenset[str]
    """By their paths in the run directory."""

    @classmethod
    def find(cls, record: Saved, path: Path, index: Index) -> "Local | None":
        try:
            if (made := index.maker_of(path)) is None:
                return None
            paths = [path / name for name in made.files] or [path]
            own = (each for each in paths if each.is_file() and not each.is_symlink())
            files = frozenset(each.relative_to(path.parent).as_posix() for each in own)
            return cls(record, path, signature(path), files)
        except FileNotFoundError:
            return None

    def is_same_as(self, mirrored: MirroredCheckpoint) -> bool:
        return mirrored.signature == self.signature and mirrored.files.keys() == self.files


class Transfer:
    """Uploads the `checkpoints` in their order, and calls `on_change` after each and at its end."""

    def __init__(
        self,
        remote: Remote,
        manifest: Manifest,
        checkpoints: Iterable[Local],
        on_change: Callable[[], None],
    ) -> None:
        self.keys = {each: new_key(manifest, each.path.name) for each in checkpoints}
        self.arrived: deque[tuple[MirroredCheckpoint, float]] = deque()
        """Each with the seconds that it took."""
        self.damaged: dict[Local, str] = {}
        self.error: Exception | None = None
        self.total_bytes = self.sent_bytes = 0
        self.projected_seconds = 0.0
        """For all of it, at the speed so far."""
        self.is_done = self.is_cancelled = False
        self._start = self._end = 0
        """Where the checkpoint that is being sent lies in `total_bytes`."""
        self._remote = remote
        self._on_change = on_change
        self._began = time.monotonic()
        run_dir = next(iter(self.keys)).path.parent
        self._links = commit.staging_path(run_dir / f"checkpoint-{os.urandom(4).hex()}").parent
        threading.Thread(target=self._serve, name="stepmeter-upload", daemon=True).start()

    @property
    def is_past_half(self) -> bool:
        """Of the checkpoint that is being sent."""
        return self._start < self._end and 2 * self.sent_bytes >= self._start + self._end

    def cancel(self) -> None:
        self.is_cancelled = True
        shutil.rmtree(self._links, ignore_errors=True)

    def _serve(self) -> None:
        try:
            for checkpoint in list(filter(self._link, self.keys)):
                if not self.is_cancelled:
                    self._upload(checkpoint)
        except Exception as error:
            self.error = None if self.is_cancelled else error
        finally:
            shutil.rmtree(self._links, ignore_errors=True)
            self.is_done = True
            self._on_change()

    def _link(self, checkpoint: Local) -> bool:
        """False if it was deleted or replaced meanwhile."""
        path = checkpoint.path
        try:
            before = path.stat()
            for name in checkpoint.files:
                (link := self._links / name).parent.mkdir(parents=True, exist_ok=True)
                commit.link_or_copy(path.parent / name, link)
                self.total_bytes += link.stat().st_size
            is_same = signature(self._links / path.name) == checkpoint.signature
            return is_same and os.path.samestat(before, path.stat())
        except FileNotFoundError:
            return False

    def _upload(self, checkpoint: Local) -> None:
        name, began, parts = checkpoint.path.name, time.monotonic(), {}
        top = self.keys[checkpoint]
        # It would push a whole checkpoint out of the mirror.
        if (damage := find_damage(self._links / name)) is not None:
            if not self.is_cancelled:
                self.damaged[checkpoint] = damage
            return
        self._end += sum((self._links / file).stat().st_size for file in checkpoint.files)
        try:
            for file in sorted(checkpoint.files):
                key, before = top + file.removeprefix(name), self.sent_bytes
                parts[file] = self._remote.put_file(
                    key, self._links / file, partial(self._sent, before)
                )
                self._sent(before, parts[file].size)
        except MirrorError:
            # On a full disk, the remains would leave no room for the manifest that prunes them.
            with contextlib.suppress(MirrorError):
                self._remote.delete(top, is_folder=name not in checkpoint.files)
            raise
        self._start = self._end
        mirrored = MirroredCheckpoint(name, parts, checkpoint.signature)
        self.arrived.append((with_record(mirrored, checkpoint.record), time.monotonic() - began))
        self._on_change()

    def _sent(self, before: int, of_file: int) -> None:
        self.sent_bytes = before + of_file
        # Some drivers report a file only once it is up, and then nothing is saved by giving up.
        if self.is_cancelled and self.sent_bytes < self._end:
            raise InterruptedError
        if self.sent_bytes:
            seconds = time.monotonic() - self._began
            self.projected_seconds = seconds * self.total_bytes / self.sent_bytes
