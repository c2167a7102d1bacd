"""The time that went to garbage collection and to compilation."""

import gc
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from stepmeter.callbacks.stacks import Stack, stack_of
from stepmeter.store.secrets import hide_secrets

_LEAST_COLLECTION_SECONDS = 0.002
_MOST_COLLECTIONS = 128
_MOST_REASON_CHARACTERS = 160
_COMPILE_ID = re.compile(r"^\d+/\d+: ")
# A guard on a string quotes it, and it may be a sample.
_COMPARED_TEXT = re.compile(r"""== ['"].*""")


class Interruption(NamedTuple):
    began: float
    ended: float
    """Both in Unix seconds."""
    detail: str
    stack: Stack = ()


class Collections:
    """No stack sample can see a collection, which holds the GIL from start to end."""

    def __init__(self) -> None:
        self.recent: deque[Interruption] = deque(maxlen=_MOST_COLLECTIONS)
        self._thread = threading.get_ident()
        self._began = 0.0
        self._is_automatic = True
        gc.callbacks.append(self._note)

    def close(self) -> None:
        if self._note in gc.callbacks:
            gc.callbacks.remove(self._note)

    def _note(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._began = time.time()
            self._is_automatic = gc.isenabled() and gc.get_count()[0] >= gc.get_threshold()[0]
        elif (now := time.time()) - self._began >= _LEAST_COLLECTION_SECONDS:
            detail, stack = "gc.collect()", Stack()
            if self._is_automatic:
                # The line at which it happens to start is not to blame.
                detail = f"automatic collection of generation {info['generation']}"
            elif threading.get_ident() == self._thread:
                stack = stack_of(sys._getframe())
            self.recent.append(Interruption(self._began, now, detail, stack))


def compilations() -> Iterator[Interruption]:
    """The latest ones, which torch.compile keeps by itself."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    for metrics in dynamo.get_compilation_metrics() if dynamo else ():
        if metrics.start_time_us and metrics.end_time_us:
            detail = f"compiled {metrics.co_name or 'a backward pass'}"
            # Older versions of torch do not keep the reason.
            if reason := getattr(metrics, "recompile_reason", None):
                reason = _COMPILE_ID.sub("", reason).partition("\n")[0].partition("  #")[0]
                detail = f"re{detail}: " + _COMPARED_TEXT.sub("changed", reason).strip()
            yield Interruption(metrics.start_time_us / 1e6, metrics.end_time_us / 1e6, detail)


def printable_reason(detail: str) -> str:
    return hide_secrets(detail)[:_MOST_REASON_CHARACTERS]
