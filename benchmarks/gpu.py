"""How much `Monitor` slows GPT-2 small on a GPU: bf16, batch 16 x 1024, AdamW, with clipping.

Runs with and without it alternate in one process. A run's figure is its mean step time between
two waits for the device, after warm-up. A variant's is the median ratio to its round's bare run.
"""

import argparse
import copy
import io
import statistics
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from benchmarks.jobs import TRAINERS, Job  # isort: skip

import torch
import transformers

import stepmeter as sm

WARM_UP = 9
"""Past the steps that `Mfu` watches at the start."""
VARIANTS = {
    "bare": lambda: None,
    "Monitor": list,
    "NanGuard": lambda: [sm.NanGuard()],
    "guards": lambda: [sm.NanGuard(), sm.SpikeGuard()],
}


def milliseconds_a_step(job: Job, trainer: str, directory: Path) -> float:
    fetched, times = 0, []

    def on_batch() -> None:
        nonlocal fetched
        fetched += 1
        if fetched in (WARM_UP, job.steps):
            torch.cuda.synchronize()
            times.append(time.perf_counter())

    job.on_batch = on_batch
    TRAINERS[trainer](job, directory)
    return (times[1] - times[0]) / (job.steps - WARM_UP) * 1e3


def measure(untrained: torch.nn.Module, trainer: str, options: argparse.Namespace) -> None:
    ids = torch.randint(untrained.config.vocab_size, (16, 1024), device="cuda")
    batch = {"input_ids": ids, "labels": ids}
    optimizer = partial(torch.optim.AdamW, lr=1e-5, fused=options.fused or None)
    # Under mixed precision, Lightning refuses to clip for a fused optimizer.
    clip = None if options.fused and trainer == "Lightning" else 1.0
    rounds = []
    for index in range(options.rounds):
        figures = {}
        for name in ["bare", *options.variants][:: -1 if index % 2 else 1]:
            # A new model, since Accelerate gives mixed precision only to one that it has not seen.
            model = copy.deepcopy(untrained)
            job = Job(model, batch, options.steps, optimizer, "cuda", bf16=True, clip=clip)
            job.monitor = VARIANTS[name]()
            with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
                figures[name] = milliseconds_a_step(job, trainer, Path(directory))
        rounds.append(figures)
    print(f"{trainer}: a bare step takes {statistics.median(r['bare'] for r in rounds):.1f} ms")
    for name in options.variants:
        ratios = [r[name] / r["bare"] - 1 for r in rounds]
        spread = f"{min(ratios):+.2%} to {max(ratios):+.2%}"
        print(f"  {name:<9} {statistics.median(ratios):+.2%} (rounds: {spread})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=46)
    parser.add_argument("--trainers", nargs="+", default=list(TRAINERS), choices=TRAINERS)
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS)[1:], choices=VARIANTS)
    parser.add_argument("--fused", action="store_true", help="the guards then do not wait")
    options = parser.parse_args()
    targets = "Monitor: at most +0.5%" + ("; for the guards: +0.2%" if options.fused else "")
    print(f"{torch.cuda.get_device_name()}; target for {targets}", flush=True)
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    for trainer in options.trainers:
        measure(model, trainer, options)


if __name__ == "__main__":
    main()
