"""Which launch may write to a mirror.

A launch takes over, with no wait, from the manifest that it saw when it looked for its checkpoint.
If another process adds a manifest first, that one is live and keeps the mirror. The launch that is
fenced off takes over later only if the other has gone, and has left nothing newer than it has.
"""

import contextlib
import os
import socket
import time

import psutil

from stepmeter.store.errors import MirrorError
from stepmeter.store.mirror.manifest import SILENT_SECONDS, Manifest, Writer


class FencedError(MirrorError):
    """Another launch has the mirror."""


class Ownership:
    """The rule for one launch. It touches no network."""

    def __init__(self, url: str, seen: Manifest, run: str, first_number: int | None = None) -> None:
        """`first_number` is that of a manifest which it saw before `seen`."""
        self.run = run
        began = psutil.Process().create_time()
        self.writer = Writer(os.urandom(8).hex(), socket.gethostname(), os.getpid(), began)
        self._url = url
        self._first = seen.number if first_number is None else first_number
        self._seen = seen.number, time.monotonic()

    def check_start(self, seen: Manifest, starts_over: bool) -> None:
        """Before step 1."""
        if not seen.has_ended and seen.writer is not None and self._is_live_here(seen.writer):
            raise MirrorError(
                f"Another live run, process {seen.writer.pid}, is writing to the mirror "
                f"{self._url}. Wait for it to end, or give this run another mirror."
            )
        if seen.resumable and seen.run != self.run and not starts_over:
            raise MirrorError(
                f"The mirror {self._url} holds a run at step {seen.step}, which "
                "this launch does not continue. To resume it, start from "
                "sm.latest_checkpoint(run_dir, mirror=...). For a new run, use another mirror."
            )

    def check_takeover(self, newest: Manifest, step: int) -> None:
        """`newest` is another launch's, and `step` is that of this one's newest checkpoint."""
        if newest.number != self._seen[0]:
            self._seen = newest.number, time.monotonic()
        if newest.writer is None or newest.number == self._first:
            return
        is_gone = newest.has_ended or time.monotonic() - self._seen[1] > SILENT_SECONDS
        is_behind = not newest.resumable or (newest.run == self.run and newest.step <= step)
        if not (is_gone and is_behind):
            raise FencedError(
                f"Another launch, process {newest.writer.pid} on {newest.writer.host}, writes to "
                f"the mirror {self._url}, so this one is fenced off."
            )

    def _is_live_here(self, other: Writer) -> bool:
        if other.host == self.writer.host and other.pid != self.writer.pid:
            with contextlib.suppress(psutil.Error, ValueError, OverflowError):
                process = psutil.Process(other.pid)
                is_same = process.create_time() == other.process_began
                return is_same and process.status() != psutil.STATUS_ZOMBIE
        return False
