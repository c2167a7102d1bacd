"""Kills training at random moments, starts it again, and compares it with an unbroken run.

python -m benchmarks.soak [--kills 100] [--trainers ...] [--seed 0]
"""

import argparse
import csv
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

from benchmarks.jobs import TRAINERS, Job, Stack, join_ranks, rows  # isort: skip

import torch

import stepmeter as sm

STEPS = 60
WIDTH = 128
MOST_KILLS_A_RUN = 10
FORK = multiprocessing.get_context("fork")


class Started(sm.Callback):
    def __init__(self, event):
        self.event = event

    def on_train_begin(self, run):
        self.event.set()


def rank_main(trainer, folder, rank, ranks, store, started):
    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    if ranks > 1:
        join_ranks(rank, ranks, store)
    model, saving = Stack(WIDTH, 4, dropout=0.1), sm.Checkpoint(every_steps=3, keep_last=1)
    job = Job(model, rows(WIDTH, 56), STEPS, torch.optim.AdamW, ranks=ranks)
    job.monitor, job.resume = [saving, Started(started)], sm.latest_checkpoint(folder / "run")
    TRAINERS[trainer](job, folder / "run")
    if rank == 0:
        torch.save(model.state_dict(), folder / "weights.pt")


def attempt(trainer, folder, ranks, kill_after_seconds=None, target=rank_main):
    """Returns how long it trained, or `None` if it was killed."""
    started = FORK.Event()
    with tempfile.TemporaryDirectory() as meeting:
        children = [
            FORK.Process(target=target, args=(trainer, folder, r, ranks, f"{meeting}/s", started))
            for r in range(ranks)
        ]
        for child in children:
            child.start()
        while children[0].is_alive() and not started.wait(0.01):
            pass
        began = time.monotonic()
        children[0].join(120 if kill_after_seconds is None else kill_after_seconds)
        killed = children[0].is_alive()
        for child in children if killed else ():
            child.kill()
        for child in children:
            child.join()
    if killed and kill_after_seconds is not None:
        return None
    if any(child.exitcode for child in children):
        raise SystemExit(f"{trainer}: an attempt failed")
    return time.monotonic() - began


def result_in(folder):
    with (folder / "run/steps.csv").open() as file:
        record = [(row["step"], row["loss"], row["lr"]) for row in csv.DictReader(file)]
    return record, [tensor.tolist() for tensor in torch.load(folder / "weights.pt").values()]


def soak(trainer, ranks, kills, chance, counts):
    with tempfile.TemporaryDirectory() as whole:
        seconds = attempt(trainer, Path(whole), ranks)
        expected = result_in(Path(whole))
    assert len(expected[0]) == STEPS
    while kills:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for _ in range(min(kills, MOST_KILLS_A_RUN)):
                if attempt(trainer, folder, ranks, chance.uniform(0, seconds / 4)) is not None:
                    break
                kills -= 1
                counts.update({"kills": 1, "with two ranks": int(ranks > 1)})
                counts["inside a save"] += any(folder.glob("run/.checkpoint-*"))
            attempt(trainer, folder, ranks)
            counts.update({"runs": 1, "runs that differ": int(result_in(folder) != expected)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--trainers", choices=TRAINERS, nargs="+", default=list(TRAINERS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    chance, differing = random.Random(options.seed), 0
    for trainer in options.trainers:
        counts, shared = Counter(), options.kills // 4
        soak(trainer, 1, options.kills - shared, chance, counts)
        soak(trainer, 2, shared, chance, counts)
        print(f"{trainer}: " + ", ".join(f"{n} {name}" for name, n in counts.items()), flush=True)
        differing += counts["runs that differ"]
    raise SystemExit(bool(differing))


if __name__ == "__main__":
    main()
