"""The time that stepmeter and its peers add to each step of a model that does almost nothing.

The variants take short turns (see `turns.py`), in several rounds with new processes. A variant's
figure is its mean difference from the bare run of the same round, give or take two standard errors.
"""

import argparse
import contextlib
import importlib
import importlib.util
import operator
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.jobs import TRAINERS, Job  # isort: skip
from benchmarks.turns import ENDLESS, Estimate, Seconds, Turns, seconds_a_step  # isort: skip

import torch
from torch import nn

import stepmeter as sm
from stepmeter import monitor

WARM_UP = 300
TURN_SECONDS = 0.3
TRACEML_INTERVAL_SECONDS = 2.0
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


def variant_job(trainer: str, variant: str, device: str) -> Job:
    job = tiny_job(ENDLESS, device)
    if variant == "Monitor":
        job.monitor = []
    elif variant in LEFT_OUT:
        job.monitor = []
        monitor.DEFAULTS = tuple(each for each in monitor.DEFAULTS if each is not LEFT_OUT[variant])
    elif variant == "steered":
        job.monitor = [
            sm.EarlyStopping("loss"),
            sm.LearningRateScheduler(sm.schedules.WarmupCosine(0.01, 100)),
            sm.Phases(sm.Phase("a", steps=500), sm.Phase("b", steps=ENDLESS - 500)),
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
    return job


@contextlib.contextmanager
def traceml_server(variants: int) -> Iterator[None]:
    """TraceML's aggregator, on loopback. It ends after one run, so each run gets its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(TRACEML_AGGREGATOR_HOST="127.0.0.1", TRACEML_AGGREGATOR_PORT=str(port))
    # Its sampler goes by the wall clock, and so wakes as often for each step as if it ran alone.
    os.environ["TRACEML_INTERVAL"] = str(TRACEML_INTERVAL_SECONDS * variants)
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


def measure(trainer: str, variants: list[str], options: argparse.Namespace) -> dict[str, Seconds]:
    jobs = {name: partial(variant_job, trainer, name, options.device) for name in variants}
    with traceml_server(len(jobs)) if "TraceML" in jobs else contextlib.nullcontext():
        return seconds_a_step(trainer, jobs, Turns(options.turns, TURN_SECONDS, WARM_UP))


def report(trainer: str, rounds: list[dict[str, Seconds]], clock: str) -> None:
    def microseconds(variant: str, clock: str = clock) -> list[float]:
        return [getattr(each[variant], clock) * 1e6 for each in rounds]

    def added(variant: str, base: str = "bare") -> list[float]:
        return list(map(operator.sub, microseconds(variant), microseconds(base)))

    def ratio(variant: str, base: str) -> str:
        tops, bottoms = added(variant), added(base)
        share = sum(tops) / sum(bottoms)
        errors = [top - share * bottom for top, bottom in zip(tops, bottoms, strict=True)]
        return f"{share:.2f} ± {Estimate.of(errors).margin / abs(Estimate.of(bottoms).mean):.2f}"

    bare = microseconds("bare")
    spread = f"rounds: {min(bare):.0f} to {max(bare):.0f}"
    print(f"{trainer}: a bare step takes {Estimate.of(bare).mean:.0f} µs ({spread})")
    for variant in list(rounds[0])[1:]:
        note = ""
        if variant == "steered":
            note = f"{ratio(variant, 'Monitor')} times what Monitor adds (target: at most 1.15)"
        elif variant in LEFT_OUT:
            mean, margin = Estimate.of(added("Monitor", variant))
            note = f"{LEFT_OUT[variant].__name__} adds {mean:.1f} ± {margin:.1f} µs"
        elif variant in ("TraceML", "stock"):
            target = (TRACEML_SHARE if variant == "TraceML" else STOCK_SHARE)[trainer]
            note = f"Monitor adds {ratio('Monitor', variant)} of it (target: at most {target:.2f})"
        mean, margin = Estimate.of(added(variant))
        threads = Estimate.of(microseconds(variant, "other_threads")).mean
        figures = f"{mean:6.0f} ± {margin:3.0f} µs; other threads use {threads:4.1f} µs"
        print(f"  {variant:<9} adds {figures}  {note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--turns", type=int, default=13, help="of each variant in a round")
    parser.add_argument(
        "--clock", default="wall", choices=("wall", "cpu"), help="cpu is for a busy machine"
    )
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--trainers", nargs="+", default=list(TRAINERS), choices=TRAINERS)
    parser.add_argument("--variants", nargs="+", default=VARIANTS[2:], choices=VARIANTS)
    options = parser.parse_args()
    variants = list(dict.fromkeys(["bare", "Monitor", *options.variants]))
    if "TraceML" in variants and importlib.util.find_spec("traceml_ai") is None:
        sys.exit("TraceML is not installed: pip install '.[bench]', or leave it out of --variants")
    for trainer in options.trainers:
        usable = [v for v in variants if trainer in TRACEML or v not in ("TraceML", "stock")]
        rounds = [measure(trainer, usable, options) for _ in range(options.rounds)]
        report(trainer, rounds, options.clock)


if __name__ == "__main__":
    main()
