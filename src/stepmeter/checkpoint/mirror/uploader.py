"""The thread that keeps a mirror up to date. No fault of the mirror reaches training."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from stepmeter.checkpoint.mirror.ownership import FencedError, Ownership
from stepmeter.checkpoint.mirror.publisher import Launch, Publisher
from stepmeter.checkpoint.mirror.transfer import Local, Transfer
from stepmeter.checkpoint.retention import Saved, resumable
from stepmeter.store.errors import MirrorError
from stepmeter.store.index import Index
from stepmeter.store.mirror.manifest import HEARTBEAT_SECONDS, MirroredCheckpoint
from stepmeter.store.mirror.remote import Remote
from stepmeter.store.secrets import describe_error
from stepmeter.text import duration

RETRY_SECONDS = 0.5
"""It doubles up to the heartbeat, except while the run waits."""


class Uploaded(NamedTuple):
    """A checkpoint that a manifest now names."""

    checkpoint: MirroredCheckpoint
    seconds: float


class Notice(NamedTuple):
    """For the training thread to print."""

    text: str
    is_warning: bool = True


class Uploader:
    """None of its public methods waits for the network."""

    def __init__(
        self,
        remote: Remote,
        ownership: Ownership,
        launch: Launch,
        prepare: Callable[[], Path],
    ) -> None:
        """`prepare` gives the run directory, once it holds this launch's history alone."""
        self.news: deque[Uploaded | Notice] = deque()
        self.fault: MirrorError | None = None
        """Why the last attempt failed."""
        self.transfer: Transfer | None = None
        self.saved: Sequence[Saved] = ()
        """The run's checkpoints, with the one that is being written."""
        self.publisher = Publisher(remote, ownership, launch, self._warn)
        self._remote = remote
        self._prepare = prepare
        self._suffix = launch.suffix
        self._arrived: list[Uploaded] = []
        self._damaged: set[Local] = set()
        self._is_claimed = self._has_ended = self._has_warned = False
        self._published_at = self._failed_at = -HEARTBEAT_SECONDS
        self._wake, self._stop = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._waiter: threading.Event | None = None

    def wake(self) -> None:
        """Have it look for what is new. The first call starts the thread."""
        with self._starting:
            if self._thread is None:
                self._stop = stop = threading.Event()
                self._thread = threading.Thread(
                    None, self._serve, "stepmeter-mirror", [stop], daemon=True
                )
                self._thread.start()
        self._wake.set()

    def flush(self, has_ended: bool) -> threading.Event:
        """The event is set once the mirror has all that the disk has now, or is another's."""
        self._has_ended, self._waiter = has_ended, (waiter := threading.Event())
        self.wake()
        return waiter

    def stop(self) -> None:
        self._stop.set()
        self._wake.set()
        self._thread = None
        if (transfer := self.transfer) is not None:
            transfer.cancel()

    def _serve(self, stop: threading.Event) -> None:
        retry_seconds = RETRY_SECONDS
        while not stop.is_set():
            self._wake.clear()
            waiter = self._waiter
            try:
                is_complete = self._advance(waiter is not None and not waiter.is_set(), stop)
            except Exception as error:
                is_complete = self._note_fault(error)
                seconds, retry_seconds = retry_seconds, min(2 * retry_seconds, HEARTBEAT_SECONDS)
            else:
                seconds = self._published_at + HEARTBEAT_SECONDS - time.monotonic()
                # To have begun a transfer again is not yet a success.
                retry_seconds = RETRY_SECONDS if self.fault is None else retry_seconds
            if waiter is not None and is_complete:
                waiter.set()
            elif waiter is not None and not waiter.is_set() and self.fault is not None:
                seconds = RETRY_SECONDS
            self._wake.wait(max(seconds, 0))

    def _advance(self, is_awaited: bool, stop: threading.Event) -> bool:
        """Returns whether nothing is left to upload."""
        publisher, run_dir = self.publisher, self._prepare()
        if not self._is_claimed:
            step = max((each.step for each in resumable(self.saved)), default=0)
            if publisher.claim(step):
                self._drop_uploads()
            self._is_claimed = True
        self._collect()
        is_due = time.monotonic() - self._published_at >= HEARTBEAT_SECONDS
        if has_published := bool(self._arrived or is_due):
            self._publish(run_dir)
        missing = publisher.missing(self._local(run_dir))
        if (transfer := self.transfer) is None and missing and not stop.is_set():
            self.transfer = Transfer(self._remote, publisher.manifest, missing, self._wake.set)
        elif transfer is None and is_awaited and not has_published:
            self._publish(run_dir)
        elif transfer is not None and is_awaited and missing and missing[0] not in transfer.keys:
            # Time is short, and a newer checkpoint is worth more than half of an older one.
            transfer.is_cancelled |= not transfer.is_past_half
        is_complete = self.transfer is None and not missing
        if is_complete:
            self._note_recovery()
        return is_complete

    def _collect(self) -> None:
        if (transfer := self.transfer) is None:
            return
        is_done = transfer.is_done
        while transfer.arrived:
            self._arrived.append(Uploaded(*transfer.arrived.popleft()))
        if is_done:
            self.transfer = None
            self._damaged.update(transfer.damaged)
            for checkpoint, damage in transfer.damaged.items():
                self._warn(f"not uploading {checkpoint.path}, which is damaged: {damage}")
            if transfer.error is not None:
                raise transfer.error

    def _publish(self, run_dir: Path) -> None:
        arrived, local = [each.checkpoint for each in self._arrived], self._local(run_dir)
        self.publisher.publish(run_dir, local, arrived, self._has_ended and self.transfer is None)
        self._published_at = time.monotonic()
        if self._arrived:
            self._note_recovery()
        self.news.extend(self._arrived)
        self._arrived = []
        self.publisher.prune(self.transfer.keys.values() if self.transfer else ())

    def _local(self, run_dir: Path) -> list[Local]:
        index, own = Index.read(run_dir), (each for each in self.saved if not each.elsewhere)
        found = (Local.find(each, run_dir / each.name(self._suffix), index) for each in own)
        return [each for each in found if each is not None and each not in self._damaged]

    def _drop_uploads(self) -> None:
        if self.transfer is not None:
            self.transfer.cancel()
        self.transfer, self._arrived = None, []

    def _note_fault(self, error: Exception) -> bool:
        """Returns whether it is no use to wait."""
        if not isinstance(error, MirrorError):
            error = MirrorError(f"Cannot upload to {self._remote.name} ({describe_error(error)}).")
        earlier, self.fault, self._is_claimed = self.fault, error, False
        if is_fenced := isinstance(error, FencedError):
            self._drop_uploads()
            if not isinstance(earlier, FencedError):
                self._warn(f"{error} The run is saved on this disk only.")
        # A first failure may be a refused manifest, which the next attempt shows to be fencing.
        elif earlier is not None and not self._has_warned:
            self._warn(f"{error} The upload will be retried.")
        self._has_warned |= is_fenced or earlier is not None
        if earlier is None:
            self._failed_at = time.monotonic()
        return is_fenced

    def _note_recovery(self) -> None:
        if self._has_warned:
            after = duration(time.monotonic() - self._failed_at)
            self.news.append(Notice(f"the mirror takes uploads again, after {after}", False))
        self.fault, self._has_warned = None, False

    def _warn(self, text: str) -> None:
        self.news.append(Notice(text))
