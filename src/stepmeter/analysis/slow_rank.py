"""Finds the rank that the others wait for."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from statistics import median

from stepmeter.records.totals import SlowRank

PHASES = ("optimizer", "other", "data", "generation", "forward", "backward")
"""The phases in the order that follows the gradient all-reduce, which synchronizes the ranks."""

_LEAST_SHARE = 0.1
_LEAST_MS = 3.0


def find_slow_rank(ranks: Sequence[Mapping[str, float]], step_ms: float) -> SlowRank | None:
    """`ranks` holds each rank's milliseconds a step in each of `PHASES`.

    Every step is equally long on all ranks, since the early ones wait at the next collective,
    in whatever phase that is. So the slow rank is the one that is first to fall behind.
    """
    least_ms = max(_LEAST_SHARE * step_ms, _LEAST_MS)
    elapsed_ms = [0.0] * len(ranks)
    ranks = [{"generation": 0.0, **rank} for rank in ranks]
    for index, phase in enumerate(PHASES):
        elapsed_ms = [before + rank[phase] for before, rank in zip(elapsed_ms, ranks, strict=True)]
        last = elapsed_ms.index(max(elapsed_ms))
        if _excess(elapsed_ms, last) >= least_ms:
            excess = {name: _excess([rank[name] for rank in ranks], last) for name in PHASES}
            late_ms = max(list(accumulate(excess.values()))[index:])
            return SlowRank(last, max(excess, key=excess.__getitem__), late_ms)
    return None


def _excess(values: list[float], rank: int) -> float:
    return values[rank] - median(values[:rank] + values[rank + 1 :])
