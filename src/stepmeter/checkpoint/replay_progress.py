"""Shows how far a resume has come while it loads batches that training has already used."""

import sys
import time
from collections.abc import Iterator

from stepmeter.engine.bar import Bar
from stepmeter.engine.run import Run
from stepmeter.text import clock_time, join

_MANY_BATCHES = 100
_QUIET_SECONDS = 2.0
_LINE_SECONDS = 10.0
_BAR = "|{bar:9}| loaded {n:,}/{total:,} used batches, ETA {remaining}"


def with_progress(run: Run, numbers: Iterator[int], total: int, why: str) -> Iterator[int]:
    """Yield from `numbers` and show progress. A replay that is short and quick prints nothing."""
    began, done = time.monotonic(), 0
    while total < _MANY_BATCHES and time.monotonic() - began < _QUIET_SECONDS:
        if not (done := next(numbers, 0)):
            return
        yield done
    run.message(f"To resume exactly, loading the {total:,} batches that this epoch has used: {why}")
    if sys.stdout.isatty() and run.plan.wants_bar and run.console.shows("default"):
        yield from Bar(
            numbers, total=total, initial=done, bar_format=_BAR, file=sys.stdout, miniters=1
        )
        return
    shown_at = began
    for done in numbers:
        yield done
        if (now := time.monotonic()) - shown_at >= _LINE_SECONDS or done == total:
            shown_at, left = now, (now - began) * (total - done) / done
            eta = f"ETA {clock_time(left)}" if done < total else None
            run.console.print(join([f"loaded {done:,}/{total:,} used batches", eta]))
