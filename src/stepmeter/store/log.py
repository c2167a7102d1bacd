"""Logs that training appends to without waiting for a disk, and the thread that writes them.

Whatever the disk does, nothing here raises, and nothing waits for longer than it says. Rows that
cannot be written go to a temporary file, which a warning names.
"""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from stepmeter.store import layout
from stepmeter.store.backlog import Backlog
from stepmeter.store.files import replace_file
from stepmeter.store.log_file import LogFile
from stepmeter.store.marks import Mark

FLUSH_BYTES = 64 * 1024
MOST_MEMORY_BYTES = 16 * 1024 * 1024
FLUSH_WAIT_SECONDS = 0.5
CLOSE_WAIT_SECONDS = 10.0

Place = Callable[[str], Path | None]
"""Gives the path for a file's name, or `None` while it is not to be written. It may block."""


class AppendLog:
    """One log as the training thread sees it: a buffer that is handed to the `LogWriter`."""

    def __init__(self, name: str, mark: Mark, writer: "LogWriter") -> None:
        """`mark` describes what the file holds already."""
        self.name = name
        self.file = LogFile(mark, writer.notices.append)
        self.backlog = Backlog(name)
        self.is_lost = False
        """Whether there was no room for its rows anywhere."""
        self._wake = writer.wake
        self._handed_over = mark
        self._buffer = bytearray()
        # A watchdog writes from its own thread, and a signal handler from inside a write.
        self._lock = threading.RLock()

    @property
    def length(self) -> int:
        return self._handed_over.length + len(self._buffer)

    @property
    def is_empty(self) -> bool:
        return not self.length

    def write(self, data: bytes | memoryview) -> None:
        with self._lock:
            self._buffer += data
        if len(self._buffer) >= FLUSH_BYTES:
            self._wake()

    def mark(self) -> Mark:
        """Return the mark of everything written to this log, including what is not on disk yet."""
        with self._lock:
            return self._handed_over.after(self._buffer)

    def hand_over(self) -> None:
        with self._lock:
            if self._buffer:
                chunks, end = [] if self.is_lost else self.backlog.chunks, sys.maxsize
                mark, empty = self.mark(), bytearray()
                # In one statement without a call, so that no signal's handler runs in between.
                self._handed_over, self._buffer, chunks[end:] = mark, empty, [self._buffer]


class LogWriter:
    """Writes logs, and files that are replaced whole, from a thread of its own."""

    def __init__(
        self, place: Place, warn: Callable[[str], None], release: Callable[[], None] = lambda: None
    ) -> None:
        """`warn` is called in the caller's thread, and `release` as the writer thread ends."""
        self.logs: dict[str, AppendLog] = {}
        self.notices: deque[str] = deque()
        """Warnings from any thread, which the next flush reports."""
        self._place = place
        self._warn = warn
        self._release = release
        self._whole_files: dict[str, bytes] = {}
        self._paths: dict[str, Path | None] = {}
        self._failures: dict[str, OSError] = {}
        self._busy_since: float | None = None
        self._closing = False
        # Unlike an Event, this can be used again from a signal handler that interrupts it.
        self._requests: SimpleQueue[threading.Lock | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="stepmeter-logs", daemon=True)
        self._thread.start()

    def log(self, name: str, mark: Mark) -> AppendLog:
        if name not in self.logs:
            self.logs[name] = AppendLog(name, mark, self)
        return self.logs[name]

    def replace(self, name: str, content: bytes) -> None:
        self._whole_files[name] = content
        self.wake()

    def wake(self) -> None:
        """Start to write what the logs hold."""
        for log in list(self.logs.values()):
            log.hand_over()
            if log.backlog.memory_bytes > MOST_MEMORY_BYTES:
                self.wait()
                self._make_room(log)
        self._requests.put(None)

    def flush(self, wait: bool = True) -> None:
        self.wake()
        if wait:
            self.wait()
        if self.notices:
            self._give_notices()
            self.flush(wait)

    def wait(self, seconds: float | None = None) -> None:
        """Wait until the thread has caught up, or has been blocked on the disk for `seconds`."""
        seconds = FLUSH_WAIT_SECONDS if seconds is None else seconds
        done = threading.Lock()
        done.acquire()
        self._requests.put(done)
        began = time.monotonic()
        while self._thread.is_alive():
            left = (self._busy_since or began) + seconds - time.monotonic()
            if left <= 0 or done.acquire(timeout=min(left, 0.1)):
                return

    def sync(self) -> None:
        """Make what was flushed durable. Safe to call from another thread."""
        self.wait()
        for log in list(self.logs.values()):
            log.file.sync()

    def close(self) -> None:
        self.wake()
        self.wait(CLOSE_WAIT_SECONDS)
        self._give_notices()
        self.wake()
        self._closing = True
        self.wait(CLOSE_WAIT_SECONDS)
        for log in self.logs.values():
            if log.name in self._paths and self._paths[log.name] is None:
                log.backlog.clear()
            elif log.backlog and log.name != layout.METRICS:
                self._rescue(log)
        self._give_notices()

    def _give_notices(self) -> None:
        while self.notices:
            # Another thread may be flushing too.
            with contextlib.suppress(IndexError):
                self._warn(self.notices.popleft())

    def _make_room(self, log: AppendLog) -> None:
        if log.backlog.memory_bytes > MOST_MEMORY_BYTES:
            try:
                log.backlog.spill()
            except OSError as error:
                log.is_lost = True
                self.notices.append(
                    f"{log.name} gets no more rows: writes fail both on its disk and in the "
                    f"temporary folder ({error})"
                )

    def _rescue(self, log: AppendLog) -> None:
        path = self._paths.get(log.name) or log.name
        cause = self._failures.get(log.name, "its disk does not answer")
        try:
            where = f"in {log.backlog.spill()}"
        except OSError as error:
            where = f"lost, since the temporary folder cannot be written either ({error})"
            if not log.name.endswith(".log"):
                rows = b"".join(log.backlog.chunks).decode(errors="replace")
                where = f"in {log.backlog.path} and here" if log.backlog.path else "here"
                where += f":\n{rows}"
        self.notices.append(f"could not write the end of {path} ({cause}). Its rows are {where}")

    def _serve(self) -> None:
        while True:
            requests = [self._requests.get()]
            self._busy_since = time.monotonic()
            while not self._requests.empty():
                requests.append(self._requests.get())
            is_last = self._closing
            for name, log in list(self.logs.items()):
                if log.backlog or is_last or log.file.is_to_be_opened:
                    self._attempt(name, self._append)
            for name in list(self._whole_files):
                self._attempt(name, self._replace)
            if is_last:
                for close in (*(log.file.close for log in self.logs.values()), self._release):
                    with contextlib.suppress(OSError):
                        close()
            self._busy_since = None
            for done in filter(None, requests):
                done.release()
            if is_last:
                return

    def _attempt(self, name: str, write: Callable[[str, Path], None]) -> None:
        try:
            path = self._paths[name] = self._place(name)
            if path is not None:
                write(name, path)
                self._failures.pop(name, None)
        except OSError as error:
            if self._paths.get(name) is None:
                self._paths.pop(name, None)
            self._note_failure(name, error)

    def _append(self, name: str, path: Path) -> None:
        log = self.logs[name]
        if not log.backlog:
            # The file may have been removed since its last row.
            log.file.append(path, b"")
        while log.backlog:
            log.file.append(path, chunk := log.backlog.first())
            log.backlog.drop(len(chunk))
            self._busy_since = time.monotonic()

    def _replace(self, name: str, path: Path) -> None:
        content = self._whole_files.pop(name)
        try:
            with replace_file(path) as file:
                file.write(content)
        except OSError:
            self._whole_files.setdefault(name, content)
            raise

    def _note_failure(self, name: str, error: OSError) -> None:
        is_first, self._failures[name] = name not in self._failures, error
        # Do not warn about metrics.csv, since its hidden copy has the same rows.
        if name == layout.METRICS:
            return
        text = f"cannot write {self._paths.get(name) or name} ({error})"
        if (log := self.logs.get(name)) is not None and log.backlog:
            with contextlib.suppress(OSError):
                text += f". Its rows are buffered in {log.backlog.spill()}"
        if is_first:
            self.notices.append(text)
