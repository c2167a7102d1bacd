"""A device queue that, like CUDA's, runs behind the host and refuses to be read early."""

import random
import time
from collections import deque

import torch

POISON = 113


class SimulatedQueue:
    """Queued work finishes in order, at random moments or when someone waits for it.

    A pinned slot holds `POISON` until its copy has finished.
    """

    def __init__(self, seed=0, eagerness=0.3, clock=time.perf_counter):
        self._random = random.Random(seed)
        self._eagerness = eagerness
        self._clock = clock
        self._work = deque()
        self.events_made = 0
        self.slots_made = 0
        self.recorded = 0
        self.on_wait = lambda event: None

    def install(self, monkeypatch):
        monkeypatch.setattr("stepmeter.engine.device.queue_of", lambda device: self)
        return self

    def new_event(self):
        self.events_made += 1
        return _Event(self)

    def record(self, event):
        assert event.done, "an event was reused while the device still had it"
        self.recorded += 1
        event.done, event.seconds, event.order = False, self._clock(), self.recorded
        self._enqueue(lambda: setattr(event, "done", True))

    def new_slot(self, size, dtype=torch.float64):
        self.slots_made += 1
        return torch.full((size,), POISON, dtype=dtype)

    def own(self, value):
        return value.detach()

    def upload(self, values):
        return torch.tensor(values, dtype=torch.float64)

    def download(self, values, slot):
        as_queued = values.clone()
        slot.fill_(POISON)
        self._enqueue(lambda: slot.copy_(as_queued))

    def run_until(self, event):
        self.on_wait(event)
        while not event.done:
            self.advance()

    def advance(self):
        if self._work:
            self._work.popleft()()

    def _enqueue(self, work):
        self._work.append(work)
        while self._work and self._random.random() < self._eagerness:
            self.advance()


class _Event:
    def __init__(self, queue):
        self._queue = queue
        self.done = True

    def query(self):
        self._queue.advance()
        return self.done

    def synchronize(self):
        self._queue.run_until(self)

    def elapsed_time(self, end):
        if not (self.done and end.done):
            raise RuntimeError("both events must be completed before their time is read")
        return (end.seconds - self.seconds) * 1e3
