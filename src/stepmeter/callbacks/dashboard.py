"""Throughput, MFU and phase times for the loggers that the trainer already has."""

from typing import Any

from stepmeter.engine.board import Board
from stepmeter.engine.callback import Callback
from stepmeter.engine.counting import Counting
from stepmeter.engine.guard import attach
from stepmeter.engine.run import Run
from stepmeter.records.types import Ending, Step
from stepmeter.text import plural

_PREFIX = "stepmeter/"
_TIMES = ("step_ms", "data_ms", "forward_ms", "backward_ms", "optimizer_ms")
_MOST_WAITING_STEPS = 256


class Dashboard(Callback):
    """Send figures to the trainer's loggers at its logging interval, each over that interval."""

    optional = True

    _board: Board | None = None

    def on_train_begin(self, run: Run) -> None:
        self._board = run.adapter.dashboard()
        interval = _Interval(run.counting)
        if self._board is not None and self._board.connect(run, interval.take_figures):
            attach(run, "passive_step_end", interval.add)

    def on_train_end(self, ending: Ending) -> None:
        board, self._board = self._board, None
        if board is not None:
            board.close()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_board": None}


class _Interval:
    """Each figure is a sum over a sum, both of just the steps that measured it."""

    def __init__(self, counting: Counting) -> None:
        self._rates = {
            f"{plural(counting.source_unit)}_per_second": "source_units",
            f"{plural(counting.unit)}_per_second": "units",
            "samples_per_second": "samples",
        }
        self._waiting: list[Step] = []
        self._sums: dict[str, tuple[float, float]] = {}

    def add(self, step: Step) -> None:
        self._waiting.append(step)
        if len(self._waiting) >= _MOST_WAITING_STEPS:
            self._add_up()

    def take_figures(self) -> dict[str, float]:
        self._add_up()
        sums, self._sums = self._sums, {}
        return {_PREFIX + name: top / bottom for name, (top, bottom) in sums.items() if bottom}

    def _add_up(self) -> None:
        for name, field in self._rates.items():
            pairs = self._measured(field)
            self._add(name, sum(count for count, _ in pairs), sum(ms for _, ms in pairs) / 1e3)
        pairs = self._measured("mfu")
        self._add("mfu", sum(mfu * ms for mfu, ms in pairs), sum(ms for _, ms in pairs))
        for name in _TIMES:
            pairs = self._measured(name)
            self._add(name, sum(ms for ms, _ in pairs), len(pairs))
        self._waiting.clear()

    def _measured(self, field: str) -> list[tuple[float, float]]:
        """Each value, with its step's milliseconds."""
        steps = self._waiting
        return [(value, s.step_ms) for s in steps if (value := getattr(s, field)) is not None]

    def _add(self, name: str, top: float, bottom: float) -> None:
        earlier_top, earlier_bottom = self._sums.get(name, (0.0, 0.0))
        self._sums[name] = earlier_top + top, earlier_bottom + bottom
