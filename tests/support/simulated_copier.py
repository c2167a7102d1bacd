"""A device whose copies, like CUDA's, land late and out of order, and keep to CUDA's rules."""

import contextlib
import random
import threading

import torch

from stepmeter.checkpoint import device_copy, host_block, snapshot
from stepmeter.checkpoint.manager import CheckpointManager
from stepmeter.hardware import copier
from support.simulated_device import POISON

PIECE_BYTES = 4096


class SimulatedCopier:
    """Takes the CPU's tensors for a GPU's.

    A copy on training's stream reads its source at once, and its target holds `POISON` until a
    later mark is waited for. If `is_late`, the side stream runs only while training waits for it.
    """

    def __init__(self, room=0, is_late=True, seed=0):
        self.room = room
        self.is_late = is_late
        self.is_full = False
        self.most_pinned = float("inf")
        self.on_download = lambda: None
        self.pinned, self.pinning_threads = {}, []
        self.loans, self.lent_bytes = [], 0
        self.downloads = []
        """The bytes of each copy on the side stream."""
        self._random = random.Random(seed)
        self._queued = []
        self._marks = self._waits = 0
        self._changed = threading.Condition()

    def install(self, monkeypatch):
        monkeypatch.setattr(copier, "copier_of", lambda device: self)
        monkeypatch.setattr(host_block, "PIECE_BYTES", PIECE_BYTES)
        monkeypatch.setattr(device_copy, "LEAST_DEFERRED_BYTES", 0)
        for name in ("wait_for_live_state", "wait_for_device", "release"):
            self._run_during(monkeypatch, snapshot.Snapshot, name)
        for name in ("collect_and_gather", "close"):
            self._run_during(monkeypatch, CheckpointManager, name)
        return self

    @contextlib.contextmanager
    def running(self):
        with self._changed:
            self._waits += 1
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._waits -= 1

    def pin(self, address, size_bytes):
        assert size_bytes <= PIECE_BYTES
        assert not self._ranges_of(address, size_bytes), "that memory is pinned already"
        self.pinning_threads.append(threading.current_thread())
        if len(self.pinned) < self.most_pinned:
            self.pinned[address] = size_bytes
        return address in self.pinned

    def unpin(self, address):
        del self.pinned[address]

    def room_bytes(self):
        return self.room

    def borrow(self, storage, size_bytes):
        assert size_bytes <= self.room
        if self.is_full:
            raise torch.OutOfMemoryError("CUDA out of memory")
        storage.resize_(size_bytes)
        self.loans.append(size_bytes)
        self.lent_bytes += size_bytes

    def give_back(self, storage):
        assert not any(t.untyped_storage() is storage for _, t, _ in self._queued), "still in use"
        self.lent_bytes -= storage.nbytes()
        storage.resize_(0)

    def queue(self, targets, sources):
        for target, source in zip(targets, sources, strict=True):
            self._check_range(target)
            is_to_host = self._ranges_of(target.data_ptr(), target.nbytes)
            assert not (is_to_host and source.is_conj()), "torch conjugates before the copy lands"
            content = source.clone()
            target.fill_(POISON)
            with self._changed:
                self._queued.append((self._marks, target, content))

    def mark(self):
        self._marks += 1
        return self._marks

    def wait(self, mark):
        with self._changed:
            due = [each for each in self._queued if each[0] < mark]
            self._queued = [each for each in self._queued if each[0] >= mark]
            for _, target, content in self._random.sample(due, len(due)):
                target.copy_(content)

    def download(self, target, source, after):
        assert threading.current_thread() is not threading.main_thread()
        self._check_range(target)
        target.fill_(POISON)
        with self._changed:
            assert self._changed.wait_for(lambda: self._waits or not self.is_late, 60)
        self.wait(after)
        self.on_download()
        target.copy_(source)
        self.downloads.append(target.nbytes)

    def _ranges_of(self, address, size_bytes):
        ranges = ((start, start + size) for start, size in self.pinned.copy().items())
        return [(a, b) for a, b in ranges if a < address + size_bytes and address < b]

    def _check_range(self, target):
        address = target.data_ptr()
        for start, end in self._ranges_of(address, target.nbytes):
            assert start <= address <= end - target.nbytes, "CUDA error: invalid argument"

    def _run_during(self, monkeypatch, owner, name):
        original = getattr(owner, name)

        def waiting(*args, **kwargs):
            with self.running():
                return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, waiting)
