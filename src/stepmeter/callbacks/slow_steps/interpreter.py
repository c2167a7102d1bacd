"""The time that went to garbage collection and to compilation."""

import gc
import re
import sys
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from operator import getitem, itemgetter
from typing import Any, NamedTuple

from stepmeter.store.secrets import hide_secrets

AUTOMATIC = "automatic collection"

_MOST_COLLECTIONS = 2048
_MOST_REASON_CHARACTERS = 160
_COMPILE_ID = re.compile(r"^\d+/\d+: ")
# A torch.compile guard on a string quotes the string, which may be training data.
_COMPARED_TEXT = re.compile(r"""== ['"].*""")


class Interruption(NamedTuple):
    began: float
    ended: float
    """Both in Unix seconds."""
    detail: str


class Collections:
    """Times each garbage collection, which holds the GIL and so hides from stack samples.

    The callback runs no Python code. A signal that arrives during a collection would be handled
    inside it, and the collector ignores exceptions, so Ctrl-C would be lost.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[Any, float]] = deque(maxlen=_MOST_COLLECTIONS)
        started = deque([(time.time(), 0)], maxlen=1)
        now, young = iter(time.time, None), map(itemgetter(0), iter(gc.get_count, None))
        latest = iter(partial(getitem, started, 0), None)
        phases = {
            "start": map(started.append, zip(now, young, strict=False)),
            "stop": map(self._recent.append, zip(latest, now, strict=False)),
        }
        # `callback(phase, info)` reads the property named `phase`, which advances its iterator.
        properties = {name: property(partial(next, each)) for name, each in phases.items()}
        self._callback = partial(getattr, type("Phases", (), properties)())
        gc.callbacks.append(self._callback)

    def close(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)

    def since(self, earliest: float) -> Iterator[Interruption]:
        threshold = gc.get_threshold()[0] if gc.isenabled() else 0
        for (began, young), ended in reversed(self._recent.copy()):
            if ended < earliest:
                return
            is_automatic = 0 < threshold <= young
            yield Interruption(began, ended, AUTOMATIC if is_automatic else "gc.collect()")


def compilations() -> Iterator[Interruption]:
    """Yield the recent compilations, from the metrics that torch.compile keeps."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    for metrics in dynamo.get_compilation_metrics() if dynamo else ():
        if metrics.start_time_us and metrics.end_time_us:
            detail = f"compiled {metrics.co_name or 'a backward pass'}"
            # Older versions of torch have neither of these fields.
            if getattr(metrics, "is_runtime", False):
                detail = "autotuned kernels or recorded a CUDA graph"
            if reason := getattr(metrics, "recompile_reason", None):
                reason = _COMPILE_ID.sub("", reason).partition("\n")[0].partition("  #")[0]
                detail = f"re{detail}: " + _COMPARED_TEXT.sub("changed", reason).strip()
            yield Interruption(metrics.start_time_us / 1e6, metrics.end_time_us / 1e6, detail)


def safe_reason(detail: str) -> str:
    return hide_secrets(detail)[:_MOST_REASON_CHARACTERS]
