"""Whether a run's process is live, hung or gone. It writes nothing, and reads no log."""

import contextlib
import socket
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from stepmeter.store import control_files
from stepmeter.store.control_files import HEARTBEAT_SECONDS, ControlFolder, Heartbeat
from stepmeter.store.hangs import read_ongoing
from stepmeter.store.lock import has_fresh_lease, is_locked
from stepmeter.store.mirror import manifest
from stepmeter.store.mirror.copies import Copy, copy_at
from stepmeter.text import duration

LIVE, HUNG, DEAD = "live", "hung", "dead"
SILENT_SECONDS = 15.0
"""A heartbeat older than this counts as stopped."""
CONFIRM_SECONDS = 1.5 * HEARTBEAT_SECONDS
"""Long enough to see the next heartbeat."""

_MOST_CLOCK_ERROR_SECONDS = 27 * 3600
_POLL_SECONDS = 0.05


class Status(NamedTuple):
    """Whether a run is live, hung, dead or has ended."""

    state: str
    """`live`, `hung` or `dead`, or else the cause of its end."""
    detail: str = ""

    @property
    def is_running(self) -> bool:
        return self.state in (LIVE, HUNG)

    def sentence(self, step: int | None = None) -> str:
        verb = "was " if self.state == "interrupted" else "is " * (self.state in (LIVE, HUNG, DEAD))
        text = f"The run {verb}{self.state}"
        text += "" if step is None else f" after step {step}"
        return f"{text}: {self.detail}" if self.detail else f"{text}."


_GONE = Status(DEAD, "no process is writing to it, and it recorded no end")


def process_status(run_dir: Path, wait_seconds: float = 0.0) -> Status:
    """Return whether the run is live, hung or dead. A run that has ended is also `dead`.

    The run may be on a machine whose clock differs. So if the answer would depend on the age of the
    heartbeat, this waits up to `wait_seconds` for the next heartbeat.
    """
    if (copy := copy_at(run_dir)) is not None:
        return _by_manifests(copy)
    folder, deadline = ControlFolder(run_dir), time.monotonic() + wait_seconds
    first = beat = control_files.read(folder.heartbeat, Heartbeat)
    while True:
        locked = is_locked(run_dir)
        if beat is None:
            return Status(LIVE) if locked or has_fresh_lease(run_dir) else _GONE
        status, is_certain = _judge(folder, beat, locked, is_new=beat != first)
        if is_certain or time.monotonic() >= deadline:
            return status
        time.sleep(_POLL_SECONDS)
        beat = control_files.read(folder.heartbeat, Heartbeat)


def _by_manifests(copy: Copy) -> Status:
    if copy.manifest.has_ended:
        return _GONE
    if copy.silent_seconds > manifest.SILENT_SECONDS:
        silence = duration(copy.silent_seconds)
        return Status(DEAD, f"it has uploaded nothing for {silence}, or cannot reach its mirror")
    return Status(LIVE, copy.fault or "")


def _judge(
    folder: ControlFolder, beat: Heartbeat, locked: bool | None, is_new: bool
) -> tuple[Status, bool]:
    """Return the status, and whether it is certain without waiting for another heartbeat."""
    beating = Status(HUNG, beat.hang) if beat.hang else Status(LIVE)
    if is_new:
        return beating, True
    ages, is_copy = [abs(time.time() - beat.time)], True
    with contextlib.suppress(OSError):
        ages.append(abs(time.time() - folder.heartbeat.stat().st_mtime))
        is_copy = folder.path.stat().st_ino != beat.inode
    # On some cluster file systems a lock shows on its own machine only.
    if beat.host == socket.gethostname():
        process = _process_state(beat.pid)
        if locked is None:
            locked = not is_copy and process not in (None, psutil.STATUS_ZOMBIE)
        if not locked:
            return _GONE, True
        if process == psutil.STATUS_STOPPED:
            why = f"its process {beat.pid} is stopped"
            return Status(HUNG, _reported_hang(folder, beat) or why), True
    if min(ages) < SILENT_SECONDS and (locked or not is_copy):
        return beating, True
    silence = f"its process on {beat.host} has not answered for {duration(min(ages))}"
    if locked:
        why = f"{silence}. It holds Python's GIL, is stopped, or waits for its disk."
        return Status(HUNG, _reported_hang(folder, beat) or why), False
    status = _GONE if is_copy else Status(DEAD, silence)
    return status, min(ages) > _MOST_CLOCK_ERROR_SECONDS


def _reported_hang(folder: ControlFolder, beat: Heartbeat) -> str | None:
    """Describe the current hang, which another rank's watchdog reports if rank 0 cannot."""
    ongoing = read_ongoing(folder.path.parent, since=beat.time)
    return beat.hang if ongoing is None else ongoing.hang.text


def _process_state(pid: int) -> str | None:
    try:
        state: str = psutil.Process(pid).status()
    except psutil.Error:
        # Another user's process may be hidden.
        return psutil.STATUS_RUNNING if psutil.pid_exists(pid) else None
    return state
