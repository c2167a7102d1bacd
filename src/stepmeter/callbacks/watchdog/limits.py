"""How long each kind of work may make no progress, learned from how long it has taken."""

from collections import defaultdict

from stepmeter.records.types import PARTS

LEAST_SECONDS = 20.0
FIRST_TIME_SECONDS = 1200.0
STEP_PARTS = (*PARTS, "other")
FIRST_STEP = "first step"
FIRST_VALIDATION = "first validation"
EPOCH_TURN = "epoch turn"
"""From an epoch's last step to the next one's first, when loaders start and users' hooks run."""

_TIMES_LONGEST = 5
_TIMES_STEP = 3
_IRREGULAR = (EPOCH_TURN, "generation")
_TIMES_LEAST_IF_IRREGULAR = 3


class Limits:
    """A time limit for each part of the time breakdown, and for rare work like the first step."""

    def __init__(self, fixed_seconds: float | None) -> None:
        self.fixed_seconds = fixed_seconds
        self.least_seconds = fixed_seconds or LEAST_SECONDS
        self.known = set(STEP_PARTS)
        """The kinds of work that have finished at least once."""
        self._longest: defaultdict[str, float] = defaultdict(float)

    def learn(self, kind: str, seconds: float) -> None:
        kind = "validation" if kind == FIRST_VALIDATION else kind
        self._longest[kind] = max(self._longest[kind], seconds)

    def of(self, kind: str, step_seconds: float = 0.0) -> float:
        """Return the limit for `kind`, in seconds.

        It also grows with `step_seconds`, since on a GPU the host may wait for whole steps in any
        part.
        """
        if self.fixed_seconds is not None:
            return self.fixed_seconds
        if kind not in self.known:
            least = FIRST_TIME_SECONDS
        else:
            least = LEAST_SECONDS * (_TIMES_LEAST_IF_IRREGULAR if kind in _IRREGULAR else 1)
        return max(least, _TIMES_LONGEST * self._longest[kind], _TIMES_STEP * step_seconds)

    def of_second_step(self) -> float:
        """The second step's limit, from the first step's time, which later limits ignore."""
        return self.fixed_seconds or _TIMES_LONGEST * self._longest[FIRST_STEP]
