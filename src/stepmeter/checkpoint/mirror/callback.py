"""The training thread's side of a mirror: the checks before step 1, the news, and the last wait."""

import dataclasses
import os
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stepmeter.checkpoint.manager import CheckpointManager
from stepmeter.checkpoint.mirror.fetch import number_at_lookup
from stepmeter.checkpoint.mirror.lineage import continued
from stepmeter.checkpoint.mirror.note import Note
from stepmeter.checkpoint.mirror.ownership import Ownership
from stepmeter.checkpoint.mirror.publisher import Launch
from stepmeter.checkpoint.mirror.settings import Mirror
from stepmeter.checkpoint.mirror.uploader import Notice, Uploader
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.store import layout
from stepmeter.store.errors import MirrorError
from stepmeter.text import duration, size

END_SECONDS = 600.0
# Inside the default margin of a TimeLimit, which allows for the upload itself.
PAUSE_SECONDS = 45.0
# torchrun, SLURM and Kubernetes send SIGKILL 30 seconds after SIGTERM.
SIGTERM_SECONDS = 25.0
OTHER_SIGNAL_SECONDS = 90.0
_POLL_SECONDS = 0.25
_SAVE_POLL_SECONDS, _LONGEST_COPY_SECONDS = 0.02, 1.0
_FIRST_PROGRESS_SECONDS, _PROGRESS_SECONDS = 1.0, 5.0
_DROP_SECONDS = 30.0

Received = Callable[[], tuple[int, float] | None]
"""Gives the signal that this rank has received, and when by `time.monotonic`."""


class Mirroring(Callback):
    """Make it on all ranks. Rank 0 uploads."""

    def __init__(
        self,
        run: Run,
        mirror: Mirror,
        manager: CheckpointManager,
        launch: Launch,
        received: Received,
    ) -> None:
        self.run = run
        self._received = received
        self._mirror = mirror
        self._manager = manager
        self._uploader: Uploader | None = None
        self._has_begun = self._has_given_up = self._is_waiting = False
        self._upload_seconds = 0.0
        is_disk_shared = _is_disk_shared(run)
        if manager.needs_shared_disk and not is_disk_shared:
            raise MirrorError(
                f"The ranks do not all see {run.dir}, and the trainer's own writer has each put "
                "its part of a checkpoint there. Use a disk that the nodes share, or FSDP2 or "
                "DeepSpeed with settings that stepmeter can save in the background."
            )
        run.ranks.on_first(lambda: self._connect(launch, is_disk_shared))
        run.add_callback(self, last=True)

    def on_refresh(self) -> None:
        if not self._has_begun:
            self._offer()
        self._tell_news()

    def on_event(self, event: Mapping[str, Any]) -> None:
        if event["kind"] == "end" and self.run.has_ended:
            self._end(event["cause"])

    def is_uploading(self) -> bool:
        return self._uploader is not None and self._uploader.transfer is not None

    def drop_upload(self) -> None:
        """Free the disk of deleted checkpoints that are being uploaded. The newest goes up next."""
        if self._uploader is not None and (transfer := self._uploader.transfer) is not None:
            transfer.cancel()
            # A file that is still open keeps its room.
            deadline, self._is_waiting = time.monotonic() + _DROP_SECONDS, True
            while not transfer.is_done and time.monotonic() < deadline:
                time.sleep(_SAVE_POLL_SECONDS)
            self._is_waiting = False

    def after_trainer(self) -> None:
        """`Checkpoint` has just written the weights that the trainer's last hooks changed."""
        names = (path.name for path in self.run.dir.glob("stepmeter-*")) if self._has_begun else ()
        if any(map(layout.FINAL_WEIGHTS.fullmatch, names)):
            self._finish(END_SECONDS)

    def after_save(
        self, exits: bool = False, is_final: bool = False, caught: int | None = None
    ) -> None:
        """Call it on all ranks. They wait together, since a launcher ends all when one exits."""
        self._offer(is_sure=exits or is_final)
        if exits or is_final:
            usual = END_SECONDS if is_final else PAUSE_SECONDS
            self._wait(usual, caught, lambda waits: all(self.run.ranks.gather(waits)))

    def _connect(self, launch: Launch, is_disk_shared: bool) -> None:
        run, directory = self.run, self.run.directory
        assert directory is not None
        remote = self._mirror.connect()
        if remote.set_aside_number is not None:
            raise MirrorError(f"{remote.name} was set aside and is read-only. Use another mirror.")
        seen, resumed = remote.newest_or_empty(), run.plan.checkpoint if run.step else None
        # A second `fit` goes on in place, from no checkpoint.
        home = run.dir if launch.is_in_place else resumed and resumed.parent
        known = Note.read(home) if home else Note()
        identity = known.run or os.urandom(8).hex()
        ownership = Ownership(remote.name, seen, identity, number_at_lookup(remote, resumed))
        ownership.check_start(seen, self._mirror.starts_over)
        remote.probe()
        if resumed and resumed.name in known.fetched:
            run.console.print(f"{resumed.name} was downloaded from the mirror {remote.name}")
        remote.before_request = self._let_save_pass
        lineage = continued(known.lineage, run.step, ownership.writer.launch)
        launch = dataclasses.replace(launch, saved=list(self._manager.saved), lineage=lineage)
        note, noted = Note(identity, is_disk_shared=is_disk_shared, lineage=lineage), set()

        def prepare() -> Path:
            if (folder := directory.prepare()) not in noted:
                note.write(folder)
                noted.add(folder)
            return folder

        self._url = remote.name
        self._uploader = Uploader(remote, ownership, launch, prepare)

    def _let_save_pass(self) -> None:
        """Delay the upload during a save, whose copy would compete with it for the GIL and cores.

        A save that takes longer than a copy is waiting for a disk, and must not stop the upload.
        """
        while not self._is_waiting and (activity := self.run.activity).part == "checkpoint":
            if time.perf_counter() - activity.time > _LONGEST_COPY_SECONDS:
                return
            time.sleep(_SAVE_POLL_SECONDS)

    def _offer(self, is_sure: bool = False) -> None:
        """A launch that takes no step moves nothing, in the mirror as on the disk."""
        run, directory = self.run, self.run.directory
        if self._uploader is None or directory is None:
            return
        if is_sure and not directory.history.moves_steps:
            directory.take_over()
        elif run.step == run.first_step:
            return
        if directory.is_taken_over:
            self._has_begun = True
            self._uploader.saved = list(self._manager.expected)
            self._manager.when_written(self._uploader.wake)

    def _end(self, cause: str) -> None:
        run = self.run
        if run.directory is None:
            return
        is_complete = cause in ("finished", "stopped")
        self._offer(is_sure=is_complete)
        if is_complete or (cause == "failed" and run.plan.world_size == 1):
            self._finish(END_SECONDS)
        else:
            # A launcher or a person is waiting for the process to end.
            self._finish(PAUSE_SECONDS, None if cause == "paused" else signal.SIGTERM)

    def _finish(self, usual_seconds: float, caught: int | None = None) -> None:
        if self._uploader is not None:
            try:
                self._wait(usual_seconds, caught, bool)
            finally:
                self._uploader.stop()

    def _wait(
        self, usual_seconds: float, caught: int | None, agree: Callable[[bool], bool]
    ) -> None:
        run, began, done = self.run, time.monotonic(), None
        if self._uploader is not None and self._has_begun and not self._has_given_up:
            assert run.directory is not None
            run.directory.flush()
            done = self._uploader.flush(run.has_ended)
        shown_at = began + _FIRST_PROGRESS_SECONDS - _PROGRESS_SECONDS
        waits = self._is_waiting = True
        while waits:
            is_done = run.rank == 0 and (done is None or done.wait(_POLL_SECONDS))
            now = time.monotonic()
            left = self._deadline(began, usual_seconds, caught) - now
            # The others know of no upload, so only a signal ends their wait.
            waits = agree(not is_done and (left > 0 or bool(run.rank and not self._received())))
            self._tell_news()
            if waits and done is not None and now - shown_at >= _PROGRESS_SECONDS:
                shown_at = now
                run.console.print(f"{self._progress()}; waiting {duration(left)} more at most")
        self._is_waiting = False
        if done is not None and not done.is_set():
            self._give_up(time.monotonic() - began)

    def _deadline(self, began: float, usual_seconds: float, caught: int | None) -> float:
        number, received_at = self._received() or (caught, began)
        if (given := self._mirror.wait_seconds) is not None:
            return min(began, received_at) + given
        if number is not None:
            is_sigterm = number == signal.SIGTERM
            return received_at + (SIGTERM_SECONDS if is_sigterm else OTHER_SIGNAL_SECONDS)
        if self._uploader is not None and (transfer := self._uploader.transfer) is not None:
            self._upload_seconds = max(self._upload_seconds, transfer.projected_seconds)
        return began + usual_seconds + 2 * self._upload_seconds

    def _progress(self) -> str:
        assert self._uploader is not None
        if (transfer := self._uploader.transfer) is not None:
            sent = f"{size(transfer.sent_bytes)} of {size(transfer.total_bytes)}"
            return f"uploading to {self._url}: {sent}"
        return (
            f"{'uploading the logs to' if self._uploader.fault is None else 'retrying'} {self._url}"
        )

    def _give_up(self, seconds: float) -> None:
        assert self._uploader is not None
        self._has_given_up = True
        manifest, fault = self._uploader.publisher.manifest, self._uploader.fault
        holds = f"Its newest checkpoint is of step {manifest.step}. " * bool(manifest.step)
        self._say(
            Notice(
                f"gave up waiting for the mirror {self._url} after {duration(seconds)}. "
                f"{f'{fault} ' if fault else ''}{holds}The run is whole in {self.run.dir}, and "
                "the same command uploads the rest from there."
            )
        )

    def _tell_news(self) -> None:
        while self._uploader is not None and self._uploader.news:
            if isinstance(news := self._uploader.news.popleft(), Notice):
                self._say(news)
            elif not self.run.has_ended:
                checkpoint, self._upload_seconds = news
                self.run.event(
                    "mirror",
                    step=checkpoint.step,
                    url=self._url,
                    name=checkpoint.name,
                    bytes=sum(part.size for part in checkpoint.files.values()),
                    seconds=news.seconds,
                )

    def _say(self, notice: Notice) -> None:
        run = self.run
        # Nothing follows the `end` event.
        if notice.is_warning:
            (run.console.warn if run.has_ended else run.warn)(notice.text)
        else:
            (run.console.print if run.has_ended else run.message)(notice.text)


def _is_disk_shared(run: Run) -> bool:
    if run.plan.world_size == 1:
        return True

    def leave_mark() -> str:
        (run.dir / (name := f".stepmeter-{os.urandom(8).hex()}.tmp")).touch()
        return name

    mark = run.dir / run.ranks.on_first(leave_mark)
    is_shared = all(run.ranks.gather(mark.exists()))
    if run.rank == 0:
        mark.unlink()
    return is_shared
