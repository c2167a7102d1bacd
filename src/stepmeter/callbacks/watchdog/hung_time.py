"""Moves a hang's time to `hung`, from the part of the ledger that it went to."""

import threading

from msgspec.structs import replace

from stepmeter.callbacks.watchdog.limits import STEP_PARTS
from stepmeter.callbacks.watchdog.timer import Standstill
from stepmeter.engine.run import Run
from stepmeter.records.hang import Hang

_IN_A_STEP = (*STEP_PARTS, "generation")
# Of a hang's time, for a part to be the one that holds it.
_LEAST_SHARE = 0.8


class HungTime:
    """The step's own row stays as it was measured."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._expected: list[tuple[int, Hang, Standstill]] = []
        self._lock = threading.Lock()

    def expect(self, hang: Hang, standstill: Standstill) -> None:
        self._expected.append((self._run.step + 1, hang, standstill))

    def book(self, at_end: bool = False) -> None:
        """A step's time is in the ledger only once the step has been delivered."""
        with self._lock:
            while self._expected and (at_end or self._run.totals.last_step >= self._expected[0][0]):
                _, hang, standstill = self._expected.pop(0)
                self._book(replace(hang, seconds=standstill.seconds), standstill.ledger)

    def _book(self, hang: Hang, before: dict[str, float]) -> None:
        seconds = self._run.totals.seconds
        # On a GPU the time goes to the part that the device was in, and not the host.
        parts = _IN_A_STEP if hang.part in _IN_A_STEP else [hang.part]
        growth = {part: seconds[part] - before.get(part, 0.0) for part in parts if part in seconds}
        part = max(growth, key=growth.__getitem__, default=None)
        if part is None or growth[part] < _LEAST_SHARE * hang.seconds:
            self._run.record_hang(hang)
        else:
            self._run.record_hang(replace(hang, seconds=min(hang.seconds, growth[part])), part)
