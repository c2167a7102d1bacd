"""The one thread of a rank that watches and polls while the training thread is busy or stuck."""

import contextlib
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")
Task = Callable[[], float | None]
"""Returns the seconds until its next call, or `None` when it is done."""

_JOIN_SECONDS = 1.0


class HelperThread:
    """Calls each task when it is due. It starts with the first task, and sleeps between them.

    Every call takes the GIL from training, so a task asks to be called as rarely as it can.
    """

    def __init__(self, on_error: Callable[[Exception], None], name: str = "helper") -> None:
        self._on_error = on_error
        self._due: dict[Task, float] = {}
        self._changes: SimpleQueue[None] = SimpleQueue()
        """Wakes the thread. An `Event` would wait in Python code, and hold the GIL for longer."""
        self._is_stopped = False
        self._thread = threading.Thread(target=self._serve, name=f"stepmeter-{name}", daemon=True)

    def add(self, task: Task) -> None:
        """Have the thread call `task` now. A task that was already added is not added twice."""
        self._due[task] = 0.0
        self._changes.put(None)
        if self._thread.ident is None and not self._is_stopped:
            self._thread.start()

    def stop(self) -> None:
        """Wait for the task in progress, but not for one that hangs."""
        self._is_stopped = True
        self._changes.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

    def _serve(self) -> None:
        while not self._is_stopped:
            for task, due in self._due.copy().items():
                if due <= time.monotonic() and not self._is_stopped:
                    self._call(task)
            soonest = min(self._due.copy().values(), default=None)
            seconds = None if soonest is None else max(soonest - time.monotonic(), 0)
            with contextlib.suppress(Empty):
                self._changes.get(timeout=seconds)

    def _call(self, task: Task) -> None:
        del self._due[task]
        try:
            seconds = task()
        except Exception as error:
            self._on_error(error)
            return
        if seconds is not None:
            # If the task was added again during the call, that earlier due time wins.
            self._due.setdefault(task, time.monotonic() + seconds)


def call_within(seconds: float, action: Callable[[], T]) -> T | None:
    """Run `action` in a thread, and return its result, or `None` if it times out or fails.

    Use it for calls that a frozen disk or a full pipe can block.
    """
    results: list[T] = []

    def call() -> None:
        with contextlib.suppress(Exception):
            results.append(action())

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(seconds)
    return next(iter(results), None)
