"""Writes `steps.csv` and `metrics.csv`."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Raw, json

from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.types import Ending, Evaluation, Step
from stepmeter.store import layout
from stepmeter.store.encoding import csv_cell
from stepmeter.store.log import AppendLog

_name_cell = lru_cache(maxsize=4096)(csv_cell)
_encode = json.Encoder().encode
_UNIT_NAME = Raw(b"%b")
"""A placeholder for a unit's name, filled in after `null` is removed: a name may contain `null`."""
_EXACT = [layout.STEP_COLUMNS.index(name) for name in ("loss", "lr", "grad_norm")]
_ROUNDED = [
    place
    for place, name in enumerate(layout.STEP_COLUMNS)
    if "_ms" in name or "_per_" in name or name == "sequence_length"
]


class CsvLogger(Callback):
    """Write a row for each step to `steps.csv`, and all other metrics to `metrics.csv`.

    It is a default callback, so you pass it only with `defaults=False`.

    Example:
        ```python
        from stepmeter.lightning import Monitor

        monitor = Monitor(sm.CsvLogger(), defaults=False)
        ```
    """

    passive = True
    run_attributes = ("_steps", "_metrics", "_unit_cells")

    _steps: AppendLog | None = None
    _metrics: Sequence[AppendLog] = ()
    _unit_cells: tuple[bytes, ...] = ()

    def on_train_begin(self, run: Run) -> None:
        if run.directory is not None:
            self._steps = run.directory.log(layout.STEPS)
            self._metrics = [run.directory.log(name) for name in layout.METRICS_FILES]
            names = (run.counting.unit, run.counting.source_unit)
            self._unit_cells = tuple(csv_cell(name).encode() for name in names)
            self._last_step, self._length_before = run.step, 0

    def on_step_end(self, step: Step) -> None:
        if self._steps is None:
            return
        # After Ctrl-C a step can come a second time, with or without its row in the log.
        length = self._steps.length
        if step.step == self._last_step and length > self._length_before:
            return
        self._last_step, self._length_before = step.step, length
        totals = self.run.totals
        samples, units, source_units = totals.samples, totals.units, totals.source_units
        cells: list[Any] = [
            step.epoch,
            step.step,
            step.samples,
            step.padded_units / step.samples if step.padded_units and step.samples else None,
            _UNIT_NAME,
            _UNIT_NAME,
            step.loss,
            step.gpu_ms,
            totals.steps.wall_ms / totals.steps.amount,
            samples.wall_rate,
            samples.gpu_rate,
            units.wall_rate,
            units.gpu_rate,
            source_units.wall_rate,
            source_units.gpu_rate,
            step.lr,
            step.grad_norm,
            step.units,
            step.padded_units,
            step.step_ms,
            step.data_ms,
            step.forward_ms,
            step.backward_ms,
            step.optimizer_ms,
            step.mfu,
            step.time,
        ]
        for place in _ROUNDED:
            if (cell := cells[place]) is not None:
                cells[place] = (cell * 1e6 + 0.5) // 1 / 1e6
        for place in _EXACT:
            if (cell := cells[place]) is not None and cell - cell:
                cells[place] = Raw(str(cell))
        # A JSON array of numbers is a CSV row in brackets, and is written three times as fast.
        row = _encode(cells)[1:-1].replace(b"null", b"") + b"\n"
        self._steps.write(row % self._unit_cells)

    def on_scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self._metrics:
            rows = [f"{step},{_name_cell(name)},{value!r}\n" for name, value in values.items()]
            content = "".join(rows).encode(errors="backslashreplace")
            for log in self._metrics:
                log.write(content)

    def on_validation(self, evaluation: Evaluation) -> None:
        self.on_scalars(evaluation.step, evaluation.metrics)

    def on_train_end(self, ending: Ending) -> None:
        self._steps, self._metrics, self._unit_cells = None, (), ()
