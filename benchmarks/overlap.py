"""The wall time that training loses to a save, against a blocking copy of the same state.

python -m benchmarks.overlap [--device cuda] [--models ...] [--trainers ...]

The time lost is that of three steps that begin with a save, less that of three without one, each
between two waits for the device. It includes what the file's write costs those steps. The goals on
a GPU are at most 5 ms for GPT-2 small, and half a blocking copy for the 1.1B Llama. On a CPU the
copy does not overlap, and the first save is what to read.
"""

import argparse
import contextlib
import math
import time
from functools import partial
from statistics import median
from unittest import mock

from benchmarks.jobs import TRAINERS, Job, Stack, in_child, rows  # isort: skip

import torch
import transformers

import stepmeter as sm
from stepmeter.checkpoint.snapshot import Snapshot
from stepmeter.hardware.copier import CudaCopier

WINDOW_STEPS = 3
STACK_LAYERS = 24
VARIANTS = {
    "as shipped": contextlib.nullcontext,
    "not prepared": partial(mock.patch.object, Snapshot, "prepare", lambda *_: None),
    "no spare memory": partial(mock.patch.object, CudaCopier, "room_bytes", lambda _: 0),
}


class FinishedError(Exception):
    """Stopping would write one more checkpoint."""


class Probe(sm.Callback):
    """`_script` gives way to one training step at each `yield`."""

    def __init__(self, options):
        self._options = options
        self._steps = self._script()
        self.events, self.warm_up_ms, self.copy_ms, self.alone_ms, self.saving_ms = (
            [] for _ in range(5)
        )

    def on_step_close(self, run):
        next(self._steps)

    def on_event(self, event):
        if event["kind"] == "checkpoint":
            self.events.append(event)

    def _script(self):
        ends = time.perf_counter() + self._options.warm_up_seconds
        while (began := self._now()) < ends or len(self.warm_up_ms) < WINDOW_STEPS:
            yield
            self.warm_up_ms.append((self._now() - began) * 1e3)
        moments = (t for each in self.run.plan.optimizers[0].state.values() for t in each.values())
        tensors = [*self.run.model.parameters(), *moments]
        self.state_bytes = sum(tensor.nbytes for tensor in tensors)
        buffers = [torch.zeros(t.shape, dtype=t.dtype, pin_memory=t.is_cuda) for t in tensors]

        for count in range(1, self._options.saves + 2):
            began = self._now()
            for buffer, tensor in zip(buffers, tensors, strict=True):
                buffer.copy_(tensor.detach(), non_blocking=True)
            self.copy_ms.append((self._now() - began) * 1e3)
            yield from self._window(self.alone_ms)
            self.run.request_save()
            yield from self._window(self.saving_ms)
            while len(self.events) < count:
                yield
        raise FinishedError

    def _window(self, times_ms):
        began = self._now()
        for _ in range(WINDOW_STEPS):
            yield
        times_ms.append((self._now() - began) * 1e3)

    def _now(self):
        if self._options.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def job_of(name, device):
    optimizer = partial(torch.optim.AdamW, lr=1e-5, fused=True)
    if name.isdecimal():
        # Weights and Adam's two moments, at four bytes each.
        width = round(math.sqrt(int(name) * 1e6 / 12 / STACK_LAYERS))
        return Job(Stack(width, STACK_LAYERS), rows(width, 4096, device), 10**7, optimizer, device)
    if name == "gpt2":
        config, shape = transformers.GPT2Config(use_cache=False), (16, 1024)
    else:
        sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=4, use_cache=False)
        shape = (4, 2048)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config)
        ids = torch.randint(config.vocab_size, shape)
    return Job(model, {"input_ids": ids, "labels": ids}, 10**7, optimizer, device, bf16=True)


def measure(name, trainer, variant, options, run_dir):
    job, probe = job_of(name, options.device), Probe(options)
    job.monitor = [probe, sm.Checkpoint(every_seconds=1e9, keep_last=1)]
    with VARIANTS[variant](), contextlib.suppress(FinishedError):
        TRAINERS[trainer](job, run_dir)
    alone, copy = median(probe.alone_ms), median(probe.copy_ms)
    lost = median(probe.saving_ms[1:]) - alone
    first, *later = (event["seconds"] * 1e3 for event in probe.events)
    return (
        f"{name:9}{trainer:13}{variant:16}{probe.state_bytes / 1e6:9.0f}{alone / WINDOW_STEPS:9.1f}"
        f"{copy:9.1f}{lost:9.1f}{lost / copy:11.2f}{median(later):12.1f}{first:18.1f}"
        f"{max(probe.warm_up_ms):22.0f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--models", nargs="+", help="gpt2, llama-1b, or a state's size in MB")
    parser.add_argument("--trainers", choices=TRAINERS, nargs="+", default=["Loop"])
    parser.add_argument("--saves", type=int, default=3, help="after the first")
    parser.add_argument("--warm-up-seconds", type=float, help="of training before the first save")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    if options.warm_up_seconds is None:
        options.warm_up_seconds = 30 if on_gpu else 8
    models = options.models or (["gpt2", "llama-1b"] if on_gpu else ["500", "2000"])
    if unknown := [m for m in models if m not in ("gpt2", "llama-1b") and not m.isdecimal()]:
        parser.error(f"--models takes gpt2, llama-1b or a number of MB; got {unknown[0]!r}")
    print(
        f"{'model':9}{'trainer':13}{'variant':17}state MB  step ms  copy ms  lost ms  lost/copy"
        "  blocked ms  first blocked ms  slowest warm-up step"
    )
    for name in models:
        for trainer in options.trainers:
            for variant in list(VARIANTS)[: None if on_gpu else 2]:
                print(in_child(partial(measure, name, trainer, variant, options)), flush=True)


if __name__ == "__main__":
    main()
