"""Holds a signal back until the run has been saved."""

import os
import signal
import threading
import time
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from stepmeter.core.engine import Engine
from stepmeter.core.patches import Patches
from stepmeter.saving.workers import Workers

# A launcher forwards a signal that the process has just been sent too, which is no insistence.
_GRACE_SECONDS = 5.0


class Signals:
    def __init__(
        self,
        numbers: Collection[int],
        engine: Engine,
        shield_workers: Callable[[bool], None] | None,
    ) -> None:
        self.received: int | None = None
        self._on_signal = engine.run.request_save
        self._process = os.getpid()
        self._previous: dict[int, Any] = {}
        self._first_at: dict[int, float] = {}
        self._patches = Patches()
        self._shield_workers = shield_workers or Workers(numbers, self._patches).shield
        # Python lets no other thread handle signals.
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                self._replace(number, self._handle)
            self._shield_workers(True)

    def release(self) -> None:
        self._shield_workers(False)
        self._patches.undo()
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._previous = {}

    def exit(self, number: int) -> NoReturn:
        """Run the handler that was there before, which may itself end the process, and exit."""
        received, self.received = self.received, None
        if received is not None and callable(previous := self._previous.get(received)):
            previous(received, None)
        raise SystemExit(128 + number)

    def _replace(self, number: int, handler: Any) -> None:
        self._previous.setdefault(number, signal.signal(number, handler))

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() != self._process:
            # A forked worker inherited this handler, and its pool must be able to end it.
            if number == signal.SIGTERM:
                _take_default_action(number)
            return
        now = time.monotonic()
        if now - self._first_at.setdefault(number, now) > _GRACE_SECONDS:
            _take_default_action(number)
        self.received = self.received or number
        # If the signal ended older workers, torch would raise in the middle of the step.
        self._replace(signal.SIGCHLD, lambda number, frame: None)
        self._on_signal()


def _take_default_action(number: int) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
