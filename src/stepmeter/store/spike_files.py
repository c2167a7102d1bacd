"""The files of a spike's batches: one for torch, and one in JSON that describes the samples."""

import contextlib
import math
import re
from pathlib import Path

import msgspec
from msgspec import Struct

from stepmeter.store import layout
from stepmeter.store.limits import read_json

_NAME = re.compile(r"step-(0|[1-9][0-9]*)-rank-(0|[1-9][0-9]*)\.(pt|json)")


class Sample(Struct):
    """One row of a micro-batch. `micro_batch` and `row` count from 0."""

    micro_batch: int
    row: int
    loss: float | None = None
    fields: dict[str, int | float | str] = {}
    """The batch's fields that have one value per row, such as an id, a label or a file name."""
    text: str | None = None
    label_text: str | None = None
    """The decoded labels, unless they repeat the input."""
    tokens: list[int] | None = None
    """The first token ids, where they could not be decoded."""
    token_count: int | None = None

    def worst_first(self) -> float:
        """A key for sorting."""
        if self.loss is None:
            return math.inf
        return -math.inf if math.isnan(self.loss) else -self.loss


class SpikeRecord(Struct, kw_only=True):
    """The loss and the gradient norm are the step's, over all ranks."""

    step: int
    rank: int
    burst: int
    """The first step in the run of consecutive spikes that this one belongs to."""
    ratio: float
    """The loss or the gradient norm over its limit, whichever is larger."""
    loss: float | None
    loss_limit: float | None
    grad_norm: float | None
    grad_norm_limit: float | None
    was_overwritten: bool
    """Something wrote to the batch between its forward pass and the save."""
    sample_count: int
    samples: list[Sample]


def paths(run_dir: Path, step: int, rank: int) -> tuple[Path, Path]:
    """Return the paths of the batches and of their JSON description."""
    stem = run_dir / layout.SPIKES / f"step-{step}-rank-{rank}"
    return stem.with_suffix(".pt"), stem.with_suffix(".json")


def saved_in(run_dir: Path) -> list[tuple[int, int]]:
    """The step and the rank of each save, even if only one of its two files is there."""
    with contextlib.suppress(OSError):
        matches = (_NAME.fullmatch(path.name) for path in (run_dir / layout.SPIKES).iterdir())
        return sorted({(int(match[1]), int(match[2])) for match in matches if match})
    return []


def read(run_dir: Path, step: int, rank: int) -> SpikeRecord:
    path = paths(run_dir, step, rank)[1]
    try:
        # Not strict, because a number that is not finite is written as text.
        return msgspec.convert(read_json(path, dict), SpikeRecord, strict=False)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
