"""Finds the requests in the control folder, and writes the answers and the heartbeat.

The helper thread says when to look. The file calls run on a second thread, so that a disk which
hangs holds up neither training nor the watchdog.
"""

import contextlib
import itertools
import os
import socket
import stat
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, TypeVar

from stepmeter.engine.helper_thread import HelperThread
from stepmeter.engine.run import Run
from stepmeter.store import control_files
from stepmeter.store.control_files import Answer, ControlFolder, Heartbeat, Request

POLL_SECONDS = 0.5
SILENT_COMMAND_SECONDS = 2.0
"""If a request's counter has not changed for this long, no command is waiting for it."""
DISK_WAIT_SECONDS = 5.0

_RECHECK_SECONDS = 0.02
_MOST_REQUESTS = 64
_IGNORED = "ignored a stale request: no stepmeter control command is waiting for it"
_T = TypeVar("_T")


class Launch(NamedTuple):
    """What every rank knows of the folder."""

    token: str
    owner: int


class _Sighting(NamedTuple):
    request: Request | None
    time: float


def open_folder(run: Run) -> Launch | None:
    """Create the control folder and the first heartbeat. Call it on rank 0."""
    folder, token = ControlFolder(run.dir), os.urandom(8).hex()
    try:
        owner = folder.create().st_uid
        control_files.write(folder.heartbeat, _heartbeat(run, folder, token, None))
    except OSError as error:
        run.warn(f"stepmeter control cannot reach this run: {error}")
        return None
    return Launch(token, owner)


class Listener:
    """Passes on each request once, after it has seen that a command is waiting for it."""

    def __init__(self, run: Run, launch: Launch, deliver: Callable[[str, Request], None]) -> None:
        """`deliver` is called on the disk thread. Ranks other than 0 receive only `stacks`."""
        self._run = run
        self._launch = launch
        self._deliver = deliver
        self._disk = HelperThread(
            lambda error: run.console.warn(f"stepmeter control failed: {error!r}"), "disk"
        )
        self._sightings: dict[str, _Sighting] = {}
        self._delivered: set[str] = set()
        self._hang: str | None = None
        self._beat_time = time.monotonic()
        self._is_closed = False
        self._disk.add(lambda: None)
        run.poll(self._poll)

    def note_hang(self, sentence: str | None) -> None:
        self._hang = sentence
        self._soon(self._beat)

    def take(self, key: str) -> bool:
        """Claim a request if its command is still waiting. It can then no longer be withdrawn."""
        try:
            return self._wait_for(partial(self._take, key))
        except OSError as error:
            self.answer(key, Answer("failed", f"the run could not take the request: {error}"))
            return False

    def answer(self, key: str, answer: Answer) -> None:
        self._soon(partial(self._write_answer, key, answer))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._wait_for(self._close)
        self._is_closed = True
        self._disk.stop()

    @property
    def _folder(self) -> ControlFolder:
        # The run directory can be renamed.
        return ControlFolder(self._run.dir)

    def _poll(self) -> float | None:
        self._disk.add(self._look)
        if self._run.rank:
            return control_files.other_ranks_poll_seconds(self._run.plan.world_size)
        return POLL_SECONDS

    def _soon(self, action: Callable[[], None]) -> None:
        def attempt() -> None:
            with contextlib.suppress(OSError):
                action()

        self._disk.add(attempt)

    def _wait_for(self, action: Callable[[], _T]) -> _T:
        result: Future[_T] = Future()

        def attempt() -> None:
            try:
                result.set_result(action())
            except OSError as error:
                result.set_exception(error)

        self._disk.add(attempt)
        try:
            return result.result(DISK_WAIT_SECONDS)
        except TimeoutError:
            raise TimeoutError("its disk does not answer") from None

    def _is_ours(self) -> bool:
        try:
            found = self._folder.path.lstat()
        except OSError:
            return False
        return stat.S_ISDIR(found.st_mode) and found.st_uid == self._launch.owner

    def _look(self) -> float | None:
        if time.monotonic() - self._beat_time > control_files.HEARTBEAT_SECONDS - POLL_SECONDS / 2:
            self._beat_time = time.monotonic()
            self._soon(self._beat)
        keys = self._folder.request_keys()
        new = (
            (key for key in keys if key not in self._delivered) if keys and self._is_ours() else ()
        )
        earlier, self._sightings = self._sightings, {}
        for key in itertools.islice(new, _MOST_REQUESTS):
            self._inspect(key, earlier.get(key))
        young = (time.monotonic() - each.time for each in self._sightings.values())
        return _RECHECK_SECONDS if any(age < POLL_SECONDS for age in young) else None

    def _inspect(self, key: str, before: _Sighting | None) -> None:
        path = self._folder.request(key)
        request = control_files.read(path, Request)
        if request is not None and request.launch != self._launch.token:
            request = None
        if before is None or (before.request is None and request is not None):
            before = _Sighting(request, time.monotonic())
        if request is not None and request != before.request:
            self._delivered.add(key)
            if request.command == "stacks" or not self._run.rank:
                self._deliver(key, request)
            return
        self._sightings[key] = before
        if time.monotonic() - before.time > SILENT_COMMAND_SECONDS and not self._run.rank:
            with contextlib.suppress(OSError):
                path.unlink()
                self._run.poll(partial(self._run.event, "message", text=_IGNORED))

    def _take(self, key: str) -> bool:
        path, deadline = self._folder.request(key), time.monotonic() + SILENT_COMMAND_SECONDS
        seen: set[Request | None] = {None}
        with contextlib.suppress(FileNotFoundError):
            while time.monotonic() < deadline and path.lstat():
                seen.add(control_files.read(path, Request))
                if len(seen) > 2:
                    path.rename(self._folder.taken(key))
                    return True
                time.sleep(_RECHECK_SECONDS / 4)
            path.unlink()
        # A command that was only slow or suspended writes its request again.
        self._delivered.discard(key)
        return False

    def _write_answer(self, key: str, answer: Answer) -> None:
        if self._is_ours():
            control_files.write(self._folder.answer(key, self._run.rank), answer)

    def _beat(self) -> None:
        run = self._run
        if run.directory is None or self._is_closed:
            return
        # If the directory was replaced, its path may be another run's by now.
        folder = ControlFolder(run.directory.prepare())
        if not self._is_ours():
            folder.create()
        folder.share()
        beat = _heartbeat(run, folder, self._launch.token, self._hang)
        control_files.write(folder.heartbeat, beat)

    def _close(self) -> None:
        self._is_closed, folder = True, self._folder
        if self._run.rank or not self._is_ours():
            return
        beat = control_files.read(folder.heartbeat, Heartbeat)
        if beat is None or beat.launch == self._launch.token:
            folder.heartbeat.unlink(missing_ok=True)
            for key in folder.request_keys():
                folder.request(key).unlink(missing_ok=True)
            folder.remove_if_empty()


def _heartbeat(run: Run, folder: ControlFolder, token: str, hang: str | None) -> Heartbeat:
    activity = run.activity
    return Heartbeat(
        launch=token,
        host=socket.gethostname(),
        pid=os.getpid(),
        inode=folder.path.stat().st_ino,
        world_size=run.plan.world_size,
        time=time.time(),
        step=activity.step,
        part=activity.part,
        hang=hang,
    )
