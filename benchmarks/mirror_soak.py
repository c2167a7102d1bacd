"""Kills training at random moments, wipes its disk, and resumes it from a mirror on SeaweedFS.

python -m benchmarks.mirror_soak [--kills 100] [--outages] [--weed PATH] [--seed 0]
"""

import argparse
import contextlib
import gc
import io
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from functools import cache, partial
from pathlib import Path

from benchmarks.jobs import TRAINERS, Job, Stack, join_ranks, rows  # isort: skip

import botocore.loaders
import torch
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp
from accelerate.state import AcceleratorState

import stepmeter as sm
from benchmarks.seaweedfs import BUCKET, SeaweedFs
from benchmarks.soak import STEPS, WIDTH, attempt, result_in

MOST_KILLS_A_RUN = 13
STEP_SECONDS = 0.03
KILL_WITHIN_SECONDS = 0.6
OUTAGE_STEP_SECONDS = 0.5
MID_TRAINING_SHARE = 0.85
# Files, since a killed process may leave an event locked.
TRAINING, KILL_HELD = "training", "kill-held"


class Pace(sm.Callback):
    """Starts the clock of the kill, and makes steps slow enough for uploads to run beside them."""

    def __init__(self, started, folder):
        self.started, self.folder = started, folder

    def on_train_begin(self, run):
        if run.rank == 0:
            with (self.folder / "first-steps").open("a") as file:
                print(run.step, file=file)

    def on_step_begin(self, run):
        if run.rank == 0 and run.step == STEPS - 1:
            (self.folder / TRAINING).unlink(missing_ok=True)
        elif run.rank == 0 and run.step > run.first_step:
            (self.folder / TRAINING).touch()
        is_held = (self.folder / KILL_HELD).exists()
        time.sleep(OUTAGE_STEP_SECONDS if is_held else STEP_SECONDS)

    def on_event(self, event):
        if (self.folder / KILL_HELD).exists():
            return
        # Only then can the next launch be a resume.
        if event["kind"] == "mirror" or (self.run.first_step and event["kind"] == "checkpoint"):
            self.started.set()


def rank_main(url, trainer, folder, rank, ranks, store, started):
    with (folder / "output").open("a") as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    try:
        resume = sm.latest_checkpoint(folder / "run", mirror=url)
        if ranks > 1:
            join_ranks(rank, ranks, store)
        model = Stack(WIDTH, 4, dropout=0.1)
        job = Job(model, rows(WIDTH, 56), STEPS, torch.optim.AdamW, ranks=ranks, sharded=ranks > 1)
        saving = sm.Checkpoint(every_steps=3, keep_last=1, mirror=url)
        job.monitor, job.resume = [saving, Pace(started, folder)], resume
        TRAINERS[trainer](job, folder / "run")
    except sm.CheckpointError as error:
        (folder / "refused").write_text(str(error))
        raise
    weights = model.state_dict()
    if ranks > 1:
        weights = {name: value.full_tensor() for name, value in weights.items()}
    if rank == 0:
        torch.save(weights, folder / "weights.pt")


class Outages:
    """Kills the server in some attempts, and starts it again.

    Most stops fall between a launch's first step and its last, and the others in its start. Steps
    are slow and the kill is held until the server is down, or in half of the cases up again.
    """

    def __init__(self, server, chance, share):
        self._server, self._chance, self._share = server, chance, share

    @contextlib.contextmanager
    def maybe(self, folder, counts):
        chance, training, held = self._chance, folder / TRAINING, folder / KILL_HELD
        if chance.random() >= self._share:
            yield
            return
        waits_for_training = chance.random() < MID_TRAINING_SHARE
        is_outlasted = chance.random() < 0.5
        after_seconds, for_seconds = chance.uniform(0, 3), chance.uniform(0, 1)
        ended = threading.Event()

        def outage():
            while waits_for_training and not training.exists() and not ended.wait(0.01):
                pass
            if ended.wait(after_seconds):
                return
            self._server.stop()
            counts["server stops"] += 1
            counts["in the middle of training"] += training.exists() and not ended.is_set()
            if not is_outlasted:
                held.unlink(missing_ok=True)
            time.sleep(for_seconds)
            self._server.start()
            held.unlink(missing_ok=True)

        training.unlink(missing_ok=True)
        held.touch()
        (thread := threading.Thread(target=outage)).start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            held.unlink(missing_ok=True)


def launch(trainer, folder, ranks, url, outages, counts, kill_after_seconds=None):
    """As a scheduler would, it starts again a launch that finds the mirror unreachable."""
    while True:
        try:
            with outages.maybe(folder, counts):
                return attempt(trainer, folder, ranks, kill_after_seconds, partial(rank_main, url))
        except SystemExit:
            refused = folder / "refused"
            if not refused.exists() or "Cannot use the mirror" not in refused.read_text():
                print((folder / "output").read_text()[-4000:])
                raise
            refused.unlink()
            counts["launches refused in an outage"] += 1


def soak(trainer, ranks, kills, chance, outages, counts):
    with tempfile.TemporaryDirectory() as whole:
        attempt(trainer, Path(whole), ranks, target=partial(rank_main, None))
        expected = result_in(Path(whole))
    assert len(expected[0]) == STEPS
    while kills:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            url = f"s3://{BUCKET}/{folder.name}"
            start = partial(launch, trainer, folder, ranks, url, outages, counts)
            killed = 0
            while killed < min(kills, MOST_KILLS_A_RUN):
                if start(chance.uniform(0, KILL_WITHIN_SECONDS)) is not None:
                    break
                killed += 1
                counts["inside a save or an upload"] += any(folder.glob("run/.checkpoint-*"))
                shutil.rmtree(folder / "run")
            else:
                start()
            kills -= killed
            first_steps = list(map(int, (folder / "first-steps").read_text().split()))
            # The finished run, once more from the mirror alone.
            differs = result_in(folder) != expected
            shutil.rmtree(folder / "run")
            start()
            counts.update(
                {
                    "kills": killed,
                    "on two ranks with FSDP2": killed * (ranks > 1),
                    "resumes from the mirror": sum(map(bool, first_steps)),
                    "runs": 1,
                    "runs that went back": int(first_steps != sorted(first_steps)),
                    "runs that differ": int(differs or result_in(folder) != expected),
                }
            )


def warm_up(folder):
    """Do once what each child would repeat: late imports, and reading the S3 API's description."""
    loader = botocore.loaders.JSONFileLoader
    loader.load_file = staticmethod(cache(loader().load_file))
    environment = dict(os.environ)
    for index, train in enumerate(TRAINERS.values()):
        job = Job(Stack(WIDTH, 1), rows(WIDTH, 8), 2, torch.optim.AdamW)
        job.monitor = [sm.Checkpoint(mirror=f"s3://{BUCKET}/warm-up-{index}")]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            train(job, folder / f"warm-up-{index}")
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.clear()
    os.environ.update(environment)
    gc.collect()
    gc.freeze()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument(
        "--outages", type=float, nargs="?", const=0.15, default=0.0, metavar="SHARE"
    )
    parser.add_argument("--weed", default="weed")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # So that the server is stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    chance, counts, sharded = random.Random(options.seed), Counter(), options.kills // 4
    setups = [(TRAINERS, 1, options.kills - sharded), (TRAINERS, 2, sharded)]
    with tempfile.TemporaryDirectory() as folder, SeaweedFs(options.weed, Path(folder)) as server:
        warm_up(Path(folder))
        outages = Outages(server, chance, options.outages)
        for trainers, ranks, kills in setups:
            for index, trainer in enumerate(trainers):
                soak(
                    trainer, ranks, len(range(index, kills, len(trainers))), chance, outages, counts
                )
                so_far = ", ".join(f"{count} {name}" for name, count in counts.items())
                print(f"after {trainer} on {ranks}: {so_far}", flush=True)
    lost = counts["kills"] - counts["resumes from the mirror"]
    raise SystemExit(bool(lost > 0 or counts["runs that went back"] or counts["runs that differ"]))


if __name__ == "__main__":
    main()
