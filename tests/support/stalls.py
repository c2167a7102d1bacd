"""Stalls planted in one part of a real job, which keep their own record of the time they took."""

import mmap
import sys
import time
from time import sleep

import torch
import torch.distributed as dist
from torch.utils.data import default_collate

# Loaded before any clock is installed, or it would keep the first one for good.
import stepmeter.engine.engine  # noqa: F401
from support.toy import Toy, sentences


class SimulatedClock:
    """Time that passes only in a `Stall`, and by a tick at each reading, however busy the machine.

    Child processes share it, so that a resumed job starts after the one that was killed.
    """

    TICK_SECONDS = 1e-5

    def __init__(self):
        # Apart, so that a reading from another thread cannot overwrite a stall.
        self._seconds = memoryview(mmap.mmap(-1, 16)).cast("d")
        self.unix_offset = time.time()

    def install(self, monkeypatch):
        ours = [module for name, module in sys.modules.items() if name.startswith("stepmeter.")]
        for name, reading in (("perf_counter", self.read), ("time", self.read_unix)):
            real = getattr(time, name)
            for module in (time, *ours):
                if vars(module).get(name) is real:
                    monkeypatch.setattr(module, name, reading)
        monkeypatch.setattr(f"{__name__}.sleep", self.advance)
        return self

    def read(self):
        self._seconds[0] += self.TICK_SECONDS
        return sum(self._seconds)

    def read_unix(self):
        return self.unix_offset + self.read()

    def advance(self, seconds):
        self._seconds[1] += seconds

    def become_a_ranks(self, model):
        """From now on it is this rank's own, and waits for the others' where DDP would."""
        self._seconds = [0.0, 0.0]
        group = dist.new_group()

        def wait_for_the_last(*_):
            latest = torch.tensor(now := self.read(), dtype=torch.float64)
            dist.all_reduce(latest, dist.ReduceOp.MAX, group)
            self.advance(latest.item() - now)

        def wait_after_backward(gradient):
            torch.autograd.Variable._execution_engine.queue_callback(wait_for_the_last)

        next(model.parameters()).register_hook(wait_after_backward)
        if list(model.buffers()):
            model.register_forward_pre_hook(wait_for_the_last)


class Stall:
    def __init__(self, seconds):
        self.seconds = seconds
        self.taken = 0.0

    def __call__(self, *_):
        began = time.perf_counter()
        sleep(self.seconds)
        self.taken += time.perf_counter() - began


def stalled(steps, model=None, data=None, forward=None, backward=None, optimizer=None):
    """A `Job`'s settings for `steps` unpadded steps, with a stall in each part that is given."""
    model = model or Toy()

    def collate(samples):
        if data is not None:
            data()
        return default_collate(samples)

    def tamper(model, loss):
        if model.training and forward is not None:
            forward()
        if model.training and backward is not None:
            loss.register_hook(backward)
        return loss

    class StalledSGD(torch.optim.SGD):
        def step(self, closure=None):
            loss = torch.optim.SGD.step.__wrapped__(self, closure)
            optimizer()
            return loss

    model.tamper = tamper
    settings = {"model": model, "data": sentences(4 * steps, real=8), "collate": collate}
    if optimizer is not None:
        torch.optim.SGD(model.parameters())
        settings["optimizer"] = lambda model: StalledSGD(model.parameters(), 0.1)
    return settings
