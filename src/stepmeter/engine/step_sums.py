"""The numbers of one step, from its first micro-batch until they become a `Step`."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from stepmeter.engine.clock import Marks, Spans
from stepmeter.records.types import Part, Step

Value = Tensor | float
Keep = Callable[[Tensor], Value]

# Places in the vector that is summed over ranks. A NaN count means "could not be counted".
LOSS, LOSS_WEIGHT, NORM_SQUARED, NORM_WEIGHT = range(4)
SAMPLES, UNITS, PADDED_UNITS, SOURCE_UNITS, FLOPS = range(4, 9)
STOP_REQUESTS, SAVE_REQUESTS, OTHER_REQUESTS = range(9, 12)
VECTOR_SIZE = 12

_DATA, _FORWARD, _BACKWARD, _OPTIMIZER, _OTHER, _PAUSE, _GENERATION = Part
_PARTS = len(Part)


class Means:
    """Named running means, some of whose values may still be on their way from the device."""

    __slots__ = ("_counts", "_held", "_sums")

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._counts: dict[str, int] = {}
        self._held: list[tuple[str, Tensor]] = []

    def add(self, name: str, value: Value) -> None:
        self._counts[name] = self._counts.get(name, 0) + 1
        total = self._sums.setdefault(name, 0.0)
        if isinstance(value, float | int):
            self._sums[name] = total + value
        else:
            self._held.append((name, value))

    def __contains__(self, name: str) -> bool:
        return name in self._counts

    def settle(self) -> None:
        """Take in the values that were on their way, which must have arrived."""
        held, self._held = self._held, []
        for name, cell in held:
            self._sums[name] += cell.item()

    def read(self) -> dict[str, float]:
        self.settle()
        return {name: total / self._counts[name] for name, total in self._sums.items()}


class StepSums:
    """One step's numbers, as a vector that one all-reduce can add up over the ranks."""

    __slots__ = ("epoch", "held", "lr", "marks", "scalars", "split", "step", "sums", "time")

    step: int
    epoch: int
    time: float
    marks: Marks
    scalars: dict[int, Means] | None

    def __init__(self) -> None:
        self.sums = [0.0] * VECTOR_SIZE
        self.held: list[tuple[int, Tensor]] = []
        """What is still to be added to the sums, by place."""
        self.lr: Value | None = None
        self.split = True
        """Whether the boundary between forward and backward was seen."""

    def to_step(
        self, spans: Spans, repeats: Sequence[int], peak_flops: float | None, on_gpu: bool
    ) -> Step:
        """Every value must have reached the host. `repeats` is from `count_repeats`."""
        sums = self.sums
        loss, loss_weight, norm_squared, norm_weight = sums[:SAMPLES]
        counts = sums[SAMPLES:STOP_REQUESTS]
        if repeats:
            counts = [count / times for count, times in zip(counts, repeats, strict=True)]
        samples, units, padded_units, source_units, flops = counts
        spent = [0.0] * _PARTS
        for part, milliseconds in spans:
            spent[part] += milliseconds
        data_ms, forward_ms, backward_ms, optimizer_ms, other_ms, _, generation_ms = spent
        step_ms = data_ms + forward_ms + backward_ms + optimizer_ms + other_ms + generation_ms
        return Step(
            self.step,
            self.epoch,
            self.time,
            step_ms,
            loss / loss_weight if loss_weight else None,
            None if self.lr is None else float(self.lr),
            math.sqrt(norm_squared / norm_weight) if norm_weight else None,
            round(samples) if samples == samples else None,
            round(units) if units == units else None,
            round(padded_units) if padded_units == padded_units else None,
            source_units if source_units == source_units else None,
            data_ms,
            forward_ms if self.split else None,
            (backward_ms or None) if self.split else None,
            optimizer_ms or None,
            _forward_to_update_ms(spans) if on_gpu else None,
            flops if flops == flops else None,
            flops / peak_flops / step_ms * 1e3 if peak_flops and flops > 0 < step_ms else None,
            {},
            spans,
            generation_ms or None,
        )


def count_repeats(
    ranks_per_batch: int, ranks_per_token: int, source_is_per_sample: bool
) -> tuple[int, ...]:
    """How many ranks count the same samples, units, padded units, source units and FLOPs.

    It is empty if every rank has batches of its own.
    """
    if ranks_per_batch == 1:
        return ()
    # Ranks that split a sequence see the same samples, but different tokens.
    source = ranks_per_batch if source_is_per_sample else ranks_per_token
    return ranks_per_batch, ranks_per_token, ranks_per_token, source, ranks_per_token


def _forward_to_update_ms(spans: Spans) -> float:
    """Data and generation are left out, since only some trainers have them between batches."""
    running = total = 0.0
    for part, milliseconds in spans:
        if part is _OTHER:
            running += milliseconds if running else 0.0
        elif part is not _DATA and part < _PAUSE:
            total = running = running + milliseconds
    return total
