"""How long a save blocks training, against a plain copy of the state into existing buffers.

python -m benchmarks.saves [--megabytes 50 500 2000] [--trainers ...] [--device cuda]

`--mirror URL` adds a row with a mirror under each row. It leaves its checkpoints under that URL.
`--ranks 2` shards the model with FSDP2 on CPU ranks, and gives rank 0's times and shard.
"extra memory" is the growth of the process's peak since its first step, in copies of the state.
"borrowed MB" is the GPU memory that the saves have left in torch's cache.
The last column is how long torch's own `async_save` blocks for the same state.
"""

import argparse
import contextlib
import math
import os
import threading
import time
from functools import partial
from statistics import mean, median

from benchmarks.jobs import TRAINERS, Job, Stack, in_child, join_ranks, rows  # isort: skip

import psutil
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import stepmeter as sm
from stepmeter.checkpoint.weights import local_share

QUIET_STEPS = 4


class Probe(sm.Callback):
    """Asks for a save, trains beside the write, trains a few steps alone, and again."""

    def __init__(self, saves):
        self.saves = saves
        self.blocked_ms, self.copy_ms, self.beside_ms, self.alone_ms, self.events = (
            [] for _ in range(5)
        )
        self._writing, self._quiet_steps, self._paused_seconds = False, 0, 0.0
        self._buffers = self._began = self._bytes_before = None
        self._peak_bytes, self._done = 0, threading.Event()

    def on_train_begin(self, run):
        self._cuda = run.plan.device.type == "cuda"
        threading.Thread(target=self._watch_memory, daemon=True).start()

    def on_step_begin(self, run):
        self._synchronize()
        if (paused := run.totals.seconds["checkpoint"]) != self._paused_seconds:
            self.blocked_ms.append((paused - self._paused_seconds) * 1e3)
            self._paused_seconds = paused
        # Only rank 0 hears of a write's end.
        self._writing = run.ranks.on_first(lambda: len(self.events) < len(self.blocked_ms))
        self._began = time.perf_counter()

    def on_after_update(self, run):
        self._synchronize()
        step_ms = (time.perf_counter() - self._began) * 1e3
        (self.beside_ms if self._writing else self.alone_ms).append(step_ms)
        self._quiet_steps = 0 if self._writing else self._quiet_steps + 1
        if self._quiet_steps in (1, 2):
            self._time_a_copy(run)
        if self._bytes_before is None:
            # This probe has made its buffers, and the checkpoint makes its own after this step.
            self._bytes_before = self._peak_bytes = psutil.Process().memory_info().rss
        if self._quiet_steps == QUIET_STEPS:
            # With several ranks the request takes two steps.
            self._quiet_steps = -QUIET_STEPS * (run.plan.world_size > 1)
            if len(self.blocked_ms) < self.saves:
                run.request_save()
            else:
                self.extra_bytes = self._peak_bytes - self._bytes_before
                self.borrowed_bytes = self._cached_for_saves() if self._cuda else 0
                self._done.set()
                self.torch_ms = [self._time_async_save(run) for _ in range(3)]
                # Stopping would write one more checkpoint.
                raise FinishedError

    def on_event(self, event):
        if event["kind"] == "checkpoint":
            self.events.append(event)

    def _time_a_copy(self, run):
        moments = (t for state in run.plan.optimizers[0].state.values() for t in state.values())
        tensors = list(map(local_share, [*run.model.state_dict().values(), *moments]))
        self.state_bytes = sum(tensor.nbytes for tensor in tensors)
        if self._buffers is None:
            self._buffers = [torch.zeros(t.shape, pin_memory=self._cuda) for t in tensors]
        began = time.perf_counter()
        for buffer, tensor in zip(self._buffers, tensors, strict=True):
            buffer.copy_(tensor, non_blocking=self._cuda)
        self._synchronize()
        self.copy_ms.append((time.perf_counter() - began) * 1e3)

    def _time_async_save(self, run):
        """As torch's recipe calls it, with its defaults."""
        optimizer = run.plan.optimizers[0]
        folder = run.dir.with_name("async_save")
        run.ranks.gather(None)
        began = time.perf_counter()
        weights, moments = get_state_dict(run.model, getattr(optimizer, "optimizer", optimizer))
        written = dcp.async_save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
        blocked_ms = (time.perf_counter() - began) * 1e3
        written.result()
        return blocked_ms

    def _synchronize(self):
        if self._cuda:
            torch.cuda.synchronize()

    def _cached_for_saves(self):
        """The peak is training's own, and the current value includes what was borrowed."""
        return max(torch.cuda.memory_reserved() - torch.cuda.max_memory_reserved(), 0)

    def _watch_memory(self):
        process = psutil.Process()
        while not self._done.wait(0.01):
            self._peak_bytes = max(self._peak_bytes, process.memory_info().rss)


class FinishedError(Exception):
    pass


def measure(trainer, megabytes, options, mirror, run_dir):
    device, layers, ranks = options.device, options.layers, options.ranks
    if ranks > 1:
        rank = next((rank for rank in range(1, ranks) if os.fork() == 0), 0)
        join_ranks(rank, ranks, run_dir.with_name("store"))
    # Weights and Adam's two moments, at four bytes each.
    width = round(math.sqrt(megabytes * ranks * 1e6 / 12 / layers))
    mirror = mirror and f"{mirror}/{run_dir.parent.name}"
    probe, saving = (
        Probe(options.saves),
        sm.Checkpoint(every_seconds=1e9, keep_last=1, mirror=mirror),
    )
    optimizer = partial(torch.optim.AdamW, fused=True)
    job = Job(Stack(width, layers), rows(width, 4096, device), 10**7, optimizer, device)
    job.monitor, job.ranks, job.sharded = [probe, saving], ranks, ranks > 1
    with contextlib.suppress(FinishedError):
        TRAINERS[trainer](job, run_dir)
    if ranks > 1 and rank:
        os._exit(0)
    blocked, copy = median(probe.blocked_ms[1:]), median(probe.copy_ms[1:])
    beside = mean(probe.beside_ms) / mean(probe.alone_ms[1:]) if probe.beside_ms else math.nan
    return (
        f"{trainer:13}{probe.state_bytes / 1e6:9.0f}{copy:9.1f}{blocked:12.1f}{blocked / copy:7.2f}"
        f"{probe.blocked_ms[0]:10.0f}{median(e['write_seconds'] for e in probe.events):9.2f}"
        f"{beside:14.2f}{probe.extra_bytes / probe.state_bytes:14.2f}"
        + (f"{probe.borrowed_bytes / 1e6:13.0f}" if device == "cuda" else "")
        + f"{median(probe.torch_ms):15.1f}"
        + "  with a mirror" * bool(mirror)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--megabytes", type=int, nargs="+")
    parser.add_argument("--trainers", choices=TRAINERS, nargs="+", default=list(TRAINERS))
    parser.add_argument("--layers", type=int, default=24, help="each has 8 tensors of state")
    parser.add_argument("--saves", type=int, default=4)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--mirror", metavar="URL")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    print(
        "trainer       state MB  copy ms  blocked ms  ratio  first ms  write s  steps beside"
        "  extra memory" + "  borrowed MB" * on_gpu + "  async_save ms"
    )
    for megabytes in options.megabytes or ((50, 500) if on_gpu else (50, 500, 2000)):
        for trainer in options.trainers:
            for mirror in dict.fromkeys((None, options.mirror)):
                print(in_child(partial(measure, trainer, megabytes, options, mirror)), flush=True)


if __name__ == "__main__":
    main()
