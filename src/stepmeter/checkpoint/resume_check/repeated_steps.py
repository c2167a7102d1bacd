"""Compares the steps that a resume repeats with the rows logged for them the first time."""

import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from stepmeter.records.types import Step
from stepmeter.store import layout

MOST_STEPS = 10_000
"""The most steps to compare. Their rows are read up front, so training never waits for the disk."""

# The Step's field for each column.
_COUNTS = {"batch_size": "samples", "units": "units", "padded_units": "padded_units"}
# About TF32's rounding error, and a few times that of bfloat16.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 2e-2
# The trainer's clipping and stepmeter add up the same norm in other orders.
_NORM_TOLERANCE = 1e-5
_LEAST_LOSS_DIFFERENCE = 1e-5
# Training amplifies a rounding error, so no tolerance holds for long after the first one.
_STEPS_AFTER_ROUNDING = 10


class Difference(NamedTuple):
    step: int
    column: str
    now: float
    before: float


class RepeatedSteps:
    """Call `compare` with each new step until `is_done`.

    Values missing on either side are skipped.
    """

    def __init__(
        self, rows: Iterable[bytes], same_kernels: bool, is_half: bool, same_counting: bool
    ) -> None:
        """`same_kernels` says that the loss must repeat to the last bit."""
        self._rows = deque(rows)
        self._same_kernels = same_kernels
        self._counts = _COUNTS if same_counting else {}
        self._tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
        self._rounded_steps = 0
        self._changes: list[tuple[int, float]] = []
        self.matched = 0
        """The number of steps whose loss was compared and matched."""
        self.difference: Difference | None = None

    @property
    def is_done(self) -> bool:
        return not self._rows

    @property
    def tolerance(self) -> float:
        """The relative tolerance that the loss needed, or 0 if it matched exactly."""
        return self._tolerance if self._rounded_steps else 0.0

    def note_change(self, step: int, time: float) -> None:
        """Training was changed on purpose after `step`, so rows from before `time` cannot match."""
        self._changes.append((step, time))

    def compare(self, step: Step) -> None:
        row = _parse(self._rows.popleft())
        is_changed = any(step.step > s and row.get("time", 0) < t for s, t in self._changes)
        if is_changed or row.get("step") != step.step:
            self._rows.clear()
            return
        fields = self._counts | {"lr": "lr", "loss": "loss"}
        if is_exact := self._same_kernels and step.gpu_ms is None:
            fields["grad_norm"] = "grad_norm"
        is_rounded = False
        for column, field in fields.items():
            now, before = getattr(step, field), row.get(column)
            if now is None or before is None or now == before or str(now) == str(before):
                continue
            if column == "grad_norm" and math.isclose(now, before, rel_tol=_NORM_TOLERANCE):
                continue
            if column != "loss" or is_exact or not self._is_close(now, before):
                self.difference = Difference(step.step, column, now, before)
                self._rows.clear()
                return
            is_rounded = True
        self.matched += step.loss is not None and "loss" in row
        self._rounded_steps += is_rounded or bool(self._rounded_steps)
        if self._rounded_steps >= _STEPS_AFTER_ROUNDING:
            self._rows.clear()

    def _is_close(self, now: float, before: float) -> bool:
        return math.isclose(now, before, rel_tol=self._tolerance, abs_tol=_LEAST_LOSS_DIFFERENCE)


def _parse(row: bytes) -> dict[str, float]:
    """Return the row's non-blank cells by column, or an empty dict for a damaged row."""
    cells, columns = row.split(b","), layout.STEP_COLUMNS
    # A unit's name may hold a comma, so the columns after the names count from the end.
    named = dict(zip(columns[::-1], cells[::-1], strict=False))
    named.update(zip(columns[: columns.index("sequence_unit")], cells, strict=False))
    try:
        counts = {name: int(named[name]) for name in ("step", *_COUNTS) if named[name]}
        numbers = ("lr", "loss", "grad_norm", "time")
        return counts | {name: float(named[name]) for name in numbers if named[name].strip()}
    except (KeyError, ValueError):
        return {}
