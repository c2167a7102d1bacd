"""The time that stepmeter and its peers add to each step of a model that does almost nothing.

Every variant runs in a child forked from this process, in interleaved rounds. A run's figure is
its mean after 300 steps, since a median of blocks would miss work that is done now and then. A
variant's is the median difference from the bare run of the same round.
"""

import argparse
import contextlib
import importlib
import importlib.util
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.jobs import TRAINERS, Job, batch_times, in_child  # isort: skip

import torch
from torch import nn

import stepmeter as sm
from stepmeter import monitor

WARM_UP = 300
STOCK_SHARE = {"Lightning": 1 / 10, "Hugging Face": 1 / 3}
TRACEML_SHARE = {"Lightning": 0.4, "Hugging Face": 0.3}
TRACEML = {
    "Lightning": ("lightning", "TraceMLCallback"),
    "Hugging Face": ("huggingface", "TraceMLTrainerCallback"),
}
LEFT_OUT = {"no-stalls": sm.SlowStepDetector, "no-hangs": sm.Watchdog}
VARIANTS = ("bare", "Monitor", "steered", "NanGuard", "guards", "TraceML", "stock", *LEFT_OUT)


class TwoLayers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, 16), nn.Linear(16, 64)

    def forward(self, input_ids: Any, attention_mask: Any, labels: Any) -> dict[str, Any]:
        logits = self.head(self.embedding(input_ids))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def tiny_job(steps: int, device: str) -> Job:
    ids = torch.randint(64, (4, 16), device=device)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    return Job(TwoLayers(), batch, steps, partial(torch.optim.SGD, lr=0.01), device)


def microseconds_a_step(trainer: str, variant: str, steps: int, device: str, path: Path) -> float:
    job = tiny_job(steps, device)
    if variant == "Monitor":
        job.monitor = []
    elif variant in LEFT_OUT:
        job.monitor = []
        monitor.DEFAULTS = tuple(each for each in monitor.DEFAULTS if each is not LEFT_OUT[variant])
    elif variant == "steered":
        job.monitor = [
            sm.EarlyStopping("loss"),
            sm.LearningRateScheduler(sm.schedules.WarmupCosine(0.01, 100)),
            sm.Phases(sm.Phase("a", steps=500), sm.Phase("b", steps=steps - 500)),
        ]
    elif variant == "NanGuard":
        job.monitor = [sm.NanGuard()]
    elif variant == "guards":
        job.monitor = [sm.NanGuard(), sm.SpikeGuard()]
    elif variant == "TraceML":
        name, callback = TRACEML[trainer]
        integration = importlib.import_module(f"traceml_ai.integrations.{name}")
        integration.init()
        job.extras = [getattr(integration, callback)()]
    job.stock = variant == "stock"
    marks = batch_times(job, TRAINERS[trainer], path)[WARM_UP:]
    return (marks[-1] - marks[0]) / (len(marks) - 1) * 1e6


@contextlib.contextmanager
def traceml_server() -> Iterator[None]:
    """TraceML's aggregator, on loopback. It ends after one run, so each run gets its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(TRACEML_AGGREGATOR_HOST="127.0.0.1", TRACEML_AGGREGATOR_PORT=str(port))
    command = [sys.executable, "-c", "from traceml_ai.launcher.cli import main; main()", "serve"]
    command += ["--mode", "summary", "--aggregator-port", str(port)]
    command += ["--aggregator-host", "127.0.0.1", "--aggregator-bind-host", "127.0.0.1"]
    with tempfile.TemporaryDirectory() as directory:
        quiet = subprocess.DEVNULL
        server = subprocess.Popen(command, cwd=directory, stdout=quiet, stderr=quiet)
        try:
            for _ in range(600):
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            else:
                raise RuntimeError("TraceML's server did not start")
            yield
        finally:
            server.kill()
            server.wait()


def measure(trainer: str, variants: list[str], options: argparse.Namespace) -> dict[str, float]:
    rounds = []
    for _ in range(options.rounds):
        figures = {}
        for variant in variants:
            run = partial(microseconds_a_step, trainer, variant, options.steps, options.device)
            with traceml_server() if variant == "TraceML" else contextlib.nullcontext():
                figures[variant] = in_child(run)
        rounds.append(figures)
    added = {v: statistics.median(r[v] - r["bare"] for r in rounds) for v in variants}
    return added | {"bare": statistics.median(r["bare"] for r in rounds)}


def report(trainer: str, added: dict[str, float]) -> None:
    print(f"{trainer}: a bare step takes {added.pop('bare'):.0f} µs")
    ours = added["Monitor"]
    for variant, microseconds in added.items():
        note = ""
        if variant == "steered":
            note = f"{microseconds / ours - 1:+.0%} on Monitor (target: at most +15%)"
        elif variant in LEFT_OUT:
            note = f"{LEFT_OUT[variant].__name__} adds {ours - microseconds:.1f} µs"
        elif variant in ("TraceML", "stock"):
            target = (TRACEML_SHARE if variant == "TraceML" else STOCK_SHARE)[trainer]
            note = f"Monitor adds {ours / microseconds:.2f} of this (target: at most {target:.2f})"
        print(f"  {variant:<9} adds {microseconds:6.0f} µs  {note}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--trainers", nargs="+", default=list(TRAINERS), choices=TRAINERS)
    parser.add_argument("--variants", nargs="+", default=VARIANTS[2:], choices=VARIANTS)
    options = parser.parse_args()
    variants = list(dict.fromkeys(["bare", "Monitor", *options.variants]))
    if "TraceML" in variants and importlib.util.find_spec("traceml_ai") is None:
        sys.exit("TraceML is not installed: pip install '.[bench]', or leave it out of --variants")
    for trainer in options.trainers:
        usable = [v for v in variants if trainer in TRACEML or v not in ("TraceML", "stock")]
        report(trainer, measure(trainer, usable, options))


if __name__ == "__main__":
    main()
