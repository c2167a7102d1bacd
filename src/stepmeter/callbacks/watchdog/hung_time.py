"""Moves a hang's time to `hung` in the time breakdown, from the part that it was counted in."""

import threading

from msgspec.structs import replace

from stepmeter.callbacks.watchdog.limits import STEP_PARTS
from stepmeter.callbacks.watchdog.timer import Standstill
from stepmeter.engine.run import Run
from stepmeter.records.hang import Hang

_IN_A_STEP = (*STEP_PARTS, "generation")
# A part must have grown by this fraction of a hang's time for the hang to be taken out of it.
_LEAST_SHARE = 0.8


class HungTime:
    """Corrects the run's totals after a hang. The step's row in `steps.csv` stays as measured."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._expected: list[tuple[int, Hang, Standstill]] = []
        self._lock = threading.Lock()

    def expect(self, hang: Hang, standstill: Standstill) -> None:
        run = self._run
        self._expected.append((run.step + 1, hang, standstill))
        if hang.part in _IN_A_STEP and run.activity == standstill.activity:
            # Or the verdict would count the same time again, as a stall.
            run.exclude_steps(1)

    def book(self, at_end: bool = False) -> None:
        """Record each hang once its step is delivered, which puts its time in the totals."""
        with self._lock:
            while self._expected and (at_end or self._run.totals.last_step >= self._expected[0][0]):
                _, hang, standstill = self._expected.pop(0)
                self._book(replace(hang, seconds=standstill.seconds), standstill.time_breakdown)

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
