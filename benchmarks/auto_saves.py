"""The share of a run that saves really cost under `every_seconds="auto"`.

python -m benchmarks.auto_saves [--seconds 75] [--megabytes 100] [--trainer Loop] [--device cuda]

A save's real cost is the wall time of the steps from its start to well after its write, less that
of as many steps just before and just after. It reads the clock itself.
"""

import argparse
import contextlib
import math
import time
from bisect import bisect_left
from functools import partial
from itertools import pairwise
from statistics import stdev

from benchmarks.jobs import TRAINERS, Job, Stack, in_child, rows  # isort: skip

import torch

import stepmeter as sm

LAYERS = 24
# The first save makes the buffers.
UNMEASURED_SAVES = 1


class FinishedError(Exception):
    pass


class Probe(sm.Callback):
    """Notes when each update ends, and ends the run without a last save."""

    def __init__(self, seconds):
        self.seconds = seconds
        self.updated_at, self.saves, self.intervals = [time.perf_counter()], [], []
        self.uploads = {}

    def on_after_update(self, run):
        if run.plan.device.type == "cuda":
            torch.cuda.synchronize()
        self.updated_at.append(time.perf_counter())

    def on_step_begin(self, run):
        if self.updated_at[-1] - self.updated_at[0] >= self.seconds:
            raise FinishedError

    def on_event(self, event):
        if event["kind"] == "checkpoint":
            self.saves.append(event)
        elif event["kind"] == "save_interval":
            self.intervals.append(event)
        elif event["kind"] == "mirror":
            self.uploads[event["step"]] = event["seconds"]


def measure(options, run_dir):
    # Weights and Adam's two moments, at four bytes each.
    width = round(math.sqrt(options.megabytes * 1e6 / 12 / LAYERS))
    probe, data = Probe(options.seconds), rows(width, 4096, options.device)
    optimizer = partial(torch.optim.AdamW, fused=True)
    job = Job(Stack(width, LAYERS), data, 10**7, optimizer, options.device)
    mirror = options.mirror and f"{options.mirror}/{run_dir.parent.name}"
    saving = sm.Checkpoint(every_seconds="auto", asynchronous=not options.blocking, mirror=mirror)
    job.monitor = [probe, saving]
    with contextlib.suppress(FinishedError):
        TRAINERS[options.trainer](job, run_dir)
    return probe.updated_at, probe.saves, probe.uploads, probe.intervals


def report(updated_at, saves, uploads, intervals):
    print("save at step  seconds to the next  blocked ms  write ms  real cost ms")
    costs, seconds, blocked = [], 0.0, 0.0
    for save, following in list(pairwise(saves))[UNMEASURED_SAVES:]:
        first, last = save["step"], following["step"]
        busy = save["seconds"] + save["write_seconds"] + uploads.get(first, 0)
        count = bisect_left(updated_at, updated_at[first] + 2 * busy) - first + 2
        if 3 * count > last - first:
            print(f"{first:12}  left out, since too few steps lie between two saves")
            continue
        before, during, after = (
            updated_at[start + count] - updated_at[start]
            for start in (first - count, first, first + count)
        )
        costs.append(during - (before + after) / 2)
        seconds += (stretch := updated_at[last] - updated_at[first])
        blocked += save["seconds"]
        print(
            f"{first:12}{stretch:21.1f}{save['seconds'] * 1e3:12.1f}"
            f"{save['write_seconds'] * 1e3:10.0f}{costs[-1] * 1e3:14.1f}"
        )
    if len(costs) < 2:
        print("Too few saves to judge. Pass more --seconds, or fewer --megabytes.")
        return
    error = stdev(costs) / math.sqrt(len(costs)) / (seconds / len(costs))
    chosen = intervals[-1]
    believed = (chosen["blocked_seconds"] + chosen["slowdown_seconds"]) / chosen["seconds"]
    print(
        f"{len(costs)} saves of {saves[-1]['bytes'] / 1e6:.0f} MB cost {sum(costs) / seconds:.2%} "
        f"± {error:.2%} of the time, and blocked for {blocked / seconds:.2%}.\n"
        f"stepmeter last chose {chosen['seconds']:.1f} s, for a cost of {believed:.2%}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--trainer", choices=TRAINERS, default="Loop")
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=75)
    parser.add_argument("--blocking", action="store_true", help="asynchronous=False")
    parser.add_argument("--mirror", metavar="URL", help="it leaves its checkpoints there")
    report(*in_child(partial(measure, parser.parse_args())))


if __name__ == "__main__":
    main()
