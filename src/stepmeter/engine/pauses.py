"""The time that belongs to no step, such as validations and saves."""

import contextlib
import time
from collections.abc import Iterator

from stepmeter.engine.recorder import Recorder
from stepmeter.records.types import Part


class Pauses:
    """Pauses nest. Each moment is charged to the innermost one's account in the ledger."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._accounts: list[str] = []
        self._charged = 0.0
        self._interrupted = Part.OTHER

    def begin(self, account: str) -> None:
        """Drain, and charge the time until `end` to `account` instead of a step."""
        recorder = self._recorder
        if not self._accounts:
            recorder.end_step()
            self._interrupted = recorder.read_back.clock.marks[-1][0]
            recorder.enter(Part.PAUSE)
        recorder.drain()
        self.charge()
        self._accounts.append(account)

    def end(self) -> None:
        self.charge()
        self._accounts.pop()
        if not self._accounts:
            self._recorder.enter(self._interrupted)

    @contextlib.contextmanager
    def during(self, account: str) -> Iterator[None]:
        self.begin(account)
        try:
            yield
        finally:
            self.end()

    def charge(self) -> None:
        """Bring the ledger up to now."""
        now = time.perf_counter()
        if self._accounts:
            self._recorder.run.totals.seconds[self._accounts[-1]] += now - self._charged
        self._charged = now
