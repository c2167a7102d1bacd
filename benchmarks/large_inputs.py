"""What each callback adds to a step when one thing about the run is large, and ten times larger.

A cost that grows more than tenfold between the two sizes, or that is a large share of the bare
step, is a fault. The variants take short turns (see `turns.py`), except on two ranks. Each figure
is the median over the rounds.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.jobs import TRAINERS, Job, batch_times, in_child, join_ranks  # isort: skip
from benchmarks.turns import ENDLESS, Turns, seconds_a_step  # isort: skip

import torch
from torch import nn

import stepmeter as sm
from benchmarks.step_cost import TwoLayers, tiny_job

TURNS = Turns(count=6, seconds=0.25, warm_up_steps=6)


class ManyTensors(TwoLayers):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.extras = nn.ParameterList(torch.zeros(8) for _ in range(count))

    def forward(self, input_ids: Any, attention_mask: Any, labels: Any) -> dict[str, Any]:
        loss = super().forward(input_ids, attention_mask, labels)["loss"]
        return {"loss": loss + torch.stack(list(self.extras)).sum()}


class ManyModules(TwoLayers):
    def __init__(self, count: int) -> None:
        super().__init__()
        norms = (nn.LayerNorm(16) for _ in range(count))
        self.embedding = nn.Sequential(self.embedding, *norms)


class Recording(sm.Callback):
    def __init__(self, count: int) -> None:
        self.values = {f"layer_{index}/scale": torch.rand(()) for index in range(count)}

    def on_step_begin(self, run: sm.Run) -> None:
        for name, value in self.values.items():
            run.record(name, value)


def tensors(job: Job, count: int) -> None:
    job.model = ManyTensors(count)


def modules(job: Job, count: int) -> None:
    job.model = ManyModules(count)


def names(job: Job, count: int) -> None:
    if job.monitor is not None:
        job.monitor.append(Recording(count))


def micro_batches(job: Job, count: int) -> None:
    job.accumulate, job.steps = count, job.steps // count


def positions(job: Job, count: int) -> None:
    ids = torch.randint(64, (1, count))
    job.data = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


SHAPES: dict[str, tuple[Callable[[Job, int], None], int]] = {
    "parameter tensors": (tensors, 500),
    "modules": (modules, 100),
    "recorded names": (names, 200),
    "micro-batches": (micro_batches, 16),
    "positions": (positions, 8192),
}
"""How to make a job large, and the smaller size."""

VARIANTS: dict[str, Callable[[], list[Any] | None]] = {
    "bare": lambda: None,
    "Monitor": list,
    "+steering": lambda: [
        sm.EarlyStopping("loss"),
        sm.LearningRateScheduler(sm.schedules.Cosine(0.01)),
        sm.Checkpoint(every_seconds=600),
    ],
    "+NanGuard": lambda: [sm.NanGuard()],
    "+stats": lambda: [sm.TensorStats(every_steps=1)],
    "+logits": lambda: [sm.LanguageModelStats(every_steps=1)],
    "+tensors": lambda: [sm.TensorLogger(["input_ids", "labels", "loss"])],
}
"""The last three sample every step here. By default the first two sample one in 500 and in 100."""


def large_job(variant: str, shape: str, size: int) -> Job:
    job = tiny_job(ENDLESS, "cpu")
    job.monitor = VARIANTS[variant]()
    SHAPES[shape][0](job, size)
    return job


def in_turns(trainer: str, variants: list[str], shape: str, size: int) -> dict[str, float]:
    jobs = {variant: partial(large_job, variant, shape, size) for variant in variants}
    return {name: each.wall * 1e3 for name, each in seconds_a_step(trainer, jobs, TURNS).items()}


def on_two_ranks(trainer: str, variant: str) -> float:
    def rank_main(rank: int, store: str, path: Path) -> float:
        join_ranks(rank, 2, store)
        job = tiny_job(400, "cpu")
        job.monitor, job.ranks = VARIANTS[variant](), 2
        times = batch_times(job, TRAINERS[trainer], path)[50:]
        return (times[-1] - times[0]) / (len(times) - 1) * 1e3

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        mains = [partial(rank_main, rank, f"{folder}/store") for rank in (0, 1)]
        return max(pool.map(in_child, mains))


def report(label: str, figures: list[dict[str, float]]) -> None:
    bare = statistics.median(each["bare"] for each in figures)
    added = [statistics.median(f[v] - f["bare"] for f in figures) for v in list(figures[0])[1:]]
    print(f"{label:<40}{bare:>9.2f}", *(f"{ms:>+10.2f}" for ms in added), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trainers", nargs="+", default=list(TRAINERS), choices=TRAINERS)
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
    options = parser.parse_args()
    variants = list(dict.fromkeys(["bare", *options.variants]))
    print(f"{'ms a step':<39}", *(f"{variant:>10}" for variant in variants))
    rounds = range(options.rounds)
    for trainer in options.trainers:
        for shape in options.shapes:
            for size in (SHAPES[shape][1], 10 * SHAPES[shape][1]):
                figures = [in_turns(trainer, variants, shape, size) for _ in rounds]
                report(f"{trainer}, {size:,} {shape}", figures)
        figures = [{each: on_two_ranks(trainer, each) for each in variants} for _ in rounds]
        report(f"{trainer}, 2 ranks", figures)


if __name__ == "__main__":
    main()
