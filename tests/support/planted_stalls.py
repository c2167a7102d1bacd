"""Forward pre-hooks that make every tenth step really slow, each for another cause."""

import gc
import threading
import time

import torch


class Sleep:
    """The others change `stall`. `remedy` is what the user did on the verdict's advice."""

    def __init__(self, remedy, directory):
        self.remedy, self.directory, self.steps = remedy, directory, 0

    def __call__(self, *_):
        self.steps += 1
        if self.remedy == "never" or self.steps % (50 if self.remedy == "seldom" else 10):
            return
        if self.remedy == "thread":
            threading.Thread(target=self.stall).start()
        else:
            self.stall()

    def stall(self):
        time.sleep(0.4)


class Collect(Sleep):
    def __init__(self, remedy, directory):
        super().__init__(remedy, directory)
        gc.collect()
        self.heap = [[] for _ in range(4_000_000)]

    def stall(self):
        gc.collect()


class Garbage(Collect):
    """Objects that live for a step or two make Python start full collections by itself."""

    def __call__(self, *_):
        self.recent = [[] for _ in range(100_000)]


class Recompile(Sleep):
    def __init__(self, remedy, directory):
        super().__init__(remedy, directory)
        torch.compiler.reset()
        self.function = torch.compile(_chain, backend="aot_eager", dynamic=remedy == "dynamic")
        self.function(torch.ones(2))

    def stall(self):
        self.function(torch.ones(self.steps))


def _chain(values):
    for _ in range(100):
        values = values.sin()
    return values


class Save(Sleep):
    def stall(self):
        self.directory.mkdir(exist_ok=True)
        is_fast = self.remedy == "local disk"
        torch.save(torch.empty(5 * 10**6 if is_fast else 5 * 10**7), self.directory / "tensor.pt")


class Allocate(Sleep):
    def stall(self):
        torch.ones(10**8)


class Contend(Sleep):
    """A second thread keeps taking the GIL from training."""

    def stall(self):
        end = time.perf_counter() + 0.4

        def spin():
            while time.perf_counter() < end:
                pass

        (thread := threading.Thread(target=spin)).start()
        while thread.is_alive():
            time.sleep(0.001)


BY_NAME = {
    "code": Sleep,
    "gc.collect()": Collect,
    "automatic collections": Garbage,
    "recompiles": Recompile,
    "torch.save": Save,
    "large allocations": Allocate,
    "another thread": Contend,
}
