"""Finds the lines that wait for the GPU in every step, by watching two early steps."""

import sys
import threading
import time
from collections import Counter
from itertools import takewhile
from types import FrameType

import torch
from msgspec.structs import replace

from stepmeter.callbacks.gpu_idle.sync_lines import sync_at
from stepmeter.callbacks.stacks import Stack, stack_of
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.hardware.sync_watch import SyncWatch
from stepmeter.records.gpu_idle import Sync
from stepmeter.records.types import PARTS, Ending

# In the second step DDP rebuilds its buckets, and torch would print those syncs itself.
_FIRST_WATCHED_STEP, LAST_WATCHED_STEP = 3, 4
_MOST_LINES = 32
_PARTS = (*PARTS, "other")


class SyncFinder(Callback):
    """Records the lines that sync in both watched steps, which leaves out setup and compilation."""

    optional = True

    def __init__(self) -> None:
        self.found: list[Sync] | None = None
        self._watch = SyncWatch(self._note)
        self._thread = threading.get_ident()
        self._steps_begun = 0
        self._by_step: list[Counter[tuple[str, Stack]]] = []
        self._offsets_ms: dict[tuple[str, Stack], float] = {}
        self._outer: Stack = ()

    def on_step_begin(self, run: Run) -> None:
        self._steps_begun += 1
        if self._steps_begun > LAST_WATCHED_STEP:
            self._stop()
            self.found = self._in_every_step()
        elif self._steps_begun >= _FIRST_WATCHED_STEP:
            self._by_step.append(Counter())
            if self._steps_begun == _FIRST_WATCHED_STEP:
                self._outer = stack_of(sys._getframe())
                if not self._watch.start():
                    self._stop()

    def on_train_end(self, ending: Ending) -> None:
        self._stop()

    def _stop(self) -> None:
        self._watch.stop()
        self.run.remove_callback(self)

    def _note(self, frame: FrameType) -> None:
        # On a GPU, autograd runs the backward pass in a thread of its own.
        in_backward = torch._C._current_autograd_node() is not None
        is_training = in_backward or threading.get_ident() == self._thread
        if is_training and (activity := self.run.activity).part in _PARTS:
            offset_ms = (time.perf_counter() - activity.time) * 1e3
            place = activity.part, stack_of(frame)
            self._by_step[-1][place] += 1
            self._offsets_ms[place] = min(offset_ms, self._offsets_ms.get(place, offset_ms))

    def _in_every_step(self) -> list[Sync]:
        first, second = Counter[Sync](), Counter[Sync]()
        offsets_ms: dict[Sync, float] = {}
        for place, offset_ms in sorted(self._offsets_ms.items(), key=lambda item: item[1]):
            part, stack = place
            # A frame that has not moved since the step began, such as `trainer.fit`, is not the
            # cause.
            inner = tuple(takewhile(lambda line: line not in self._outer, stack))
            offsets_ms.setdefault(sync := sync_at(inner or stack[:1], part), offset_ms)
            first[sync] += self._by_step[0][place]
            second[sync] += self._by_step[1][place]
        common = (first & second).most_common(_MOST_LINES)
        return [replace(sync, count=count, offset_ms=offsets_ms[sync]) for sync, count in common]
