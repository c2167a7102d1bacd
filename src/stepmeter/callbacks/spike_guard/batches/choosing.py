"""Which ranks save a spike's batches, and which files stay within the cap."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_DEVIATIONS = 6


class SavedFile(NamedTuple):
    """One rank's batches of one step, with the description of their samples."""

    step: int
    rank: int
    size_bytes: int
    burst: int
    """The first step of its burst."""
    ratio: float
    """The step's loss or gradient norm, divided by its spike limit."""


def ranks_standing_out(losses: Sequence[float | None], limit: float) -> list[int]:
    """Return the ranks whose own loss is above the limit, or all ranks if none stands out."""
    known = [loss for loss in losses if loss is not None and math.isfinite(loss)]
    if len(known) < len(losses):
        return list(range(len(losses)))
    limits = [limit]
    if (middle := statistics.median_low(known)) <= limit:
        # The limit is for the mean of all ranks, which varies less than one rank's loss does.
        deviation = statistics.median_low(abs(loss - middle) for loss in known)
        limits.insert(0, max(limit, middle + _DEVIATIONS * deviation))
    above = ([rank for rank, loss in enumerate(known) if loss > each] for each in limits)
    return next(filter(None, above), list(range(len(losses))))


def ranks_with_bad_samples(worst_losses: Sequence[float], limit: float) -> list[int]:
    """Return the ranks whose worst sample has a loss nearer to the highest than to `limit`.

    A few bad samples may not raise a rank's mean, and good samples often exceed the limit too.
    """
    halfway = (limit + max(worst_losses)) / 2
    return [rank for rank, loss in enumerate(worst_losses) if loss > halfway]


def within_cap(files: Iterable[SavedFile], max_files: int, max_bytes: int) -> set[SavedFile]:
    """Choose the files to keep: one per burst before any gets two, and larger spikes first."""
    seen: Counter[int] = Counter()
    turns: list[tuple[int, int, SavedFile]] = []
    for file in sorted(files, key=lambda file: (-file.ratio, file.step, file.rank)):
        turns.append((seen[file.burst], len(turns), file))
        seen[file.burst] += 1
    kept: set[SavedFile] = set()
    for *_, file in sorted(turns):
        if len(kept) < max_files and file.size_bytes <= max_bytes:
            kept.add(file)
            max_bytes -= file.size_bytes
    return kept
