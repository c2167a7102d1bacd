"""What `Monitor()` asks of a GPU in each step. Where the host is the limit, every call counts."""

import contextlib
import sys
import traceback
from collections import Counter

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate

from support.launch_queue import SimulatedGpu
from support.toy import Toy, sentences
from support.trainers import ADAPTERS, train

# Past the steps that `Mfu` and the search for syncs watch.
FIRST_STEP, STEPS = 14, 4
EVENTS = {
    1: {"lightning": 7, "transformers": 8, "loop": 7},
    3: {"lightning": 18, "transformers": 14, "loop": 17},
}
"""By the number of micro-batches in a step."""


class CountingGpu(SimulatedGpu):
    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.pinned = set()

    def record(self, event):
        self.counts["events"] += 1
        super().record(event)

    def new_slot(self, *args):
        self.counts["pinned allocations"] += 1
        slot = super().new_slot(*args)
        self.pinned.add(slot.data_ptr())
        return slot

    def download(self, values, slot):
        self.counts["copies"] += 1
        slot.copy_(values)

    def upload(self, values):
        self.counts["uploads"] += 1
        return super().upload(values)

    def run_until(self, event):
        self.counts["waits"] += 1
        super().run_until(event)


class Kernels(TorchDispatchMode):
    """Counts the operators that launch a kernel. Those of the gradient norm are only noted."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu
        self.computes_norm = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        stack = traceback.walk_stack(sys._getframe())
        modules = {frame.f_globals.get("__name__") for frame, _ in stack}
        is_on_host = any(torch.is_tensor(a) and a.data_ptr() in self.gpu.pinned for a in args)
        if "stepmeter.engine.gradients" in modules:
            self.computes_norm = True
        elif not (is_on_host or func.is_view or func is torch.ops.aten._local_scalar_dense.default):
            self.gpu.counts[func.__name__] += 1
        return func(*args, **(kwargs or {}))


def work_of_a_step(kind, directory, monitored, accumulate=1, clip=None):
    gpu, fetched, counts = CountingGpu(), [], Counter()
    kernels = Kernels(gpu)

    def collate(samples):
        fetched.append(None)
        gpu.launch(host_ms=13, gpu_ms=2)
        if len(fetched) == FIRST_STEP * accumulate:
            gpu.counts.clear()
            counting.enter_context(kernels)
        elif len(fetched) == (FIRST_STEP + STEPS) * accumulate:
            counting.close()
            counts.update({name: count / STEPS for name, count in gpu.counts.items()})
        return default_collate(samples)

    with pytest.MonkeyPatch.context() as patches, contextlib.ExitStack() as counting:
        gpu.install(patches)
        job = train(
            kind,
            directory / str(monitored),
            model=Toy(keeps_truth=False),
            data=sentences(4 * accumulate * (FIRST_STEP + STEPS + 3), real=8),
            collate=collate,
            monitored=monitored,
            accumulate=accumulate,
            clip=clip,
        )
    if monitored:
        assert job.rows[FIRST_STEP]["mfu"]
        assert job.summary["gpu_idle"]
    return counts, kernels.computes_norm


@pytest.mark.parametrize(("accumulate", "clip"), [(1, None), (3, 1.0)])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_step_launches_no_kernel_but_the_gradient_norms(kind, accumulate, clip, tmp_path):
    bare, _ = work_of_a_step(kind, tmp_path, False, accumulate, clip)
    monitored, computes_norm = work_of_a_step(kind, tmp_path, True, accumulate, clip)
    assert bare["mm.default"]
    assert monitored - bare == {
        "events": EVENTS[accumulate][kind],
        # Each mask and loss, and the norm. On a CPU a norm of our own is already a Python float.
        "copies": 2 * accumulate + (not computes_norm),
        "waits": 1,
    }
    # Where a trainer has the norm already, it is taken from there.
    always_has_norm = kind == "transformers" and hasattr(transformers.Trainer, "_get_grad_norm")
    assert computes_norm == (kind == "loop" or not (clip or always_has_norm))
