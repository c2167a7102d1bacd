"""How much the engine and its default callbacks grow between step 100,000 and step 1,000,000."""

import argparse
import random
from functools import partial
from pathlib import Path

from benchmarks.jobs import in_child  # isort: skip

import psutil
import torch

from stepmeter.loop import Loop


def resident_megabytes(steps: int, directory: Path) -> tuple[float, float]:
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    ids = torch.ones(4, 16, dtype=torch.long)
    batch = {"input_ids": ids, "attention_mask": ids}
    losses = [torch.tensor(random.random()) for _ in range(997)]
    sizes = []
    with Loop(model, optimizer, run_dir=directory) as loop:
        # The engine is driven directly: real updates would measure torch instead.
        for step, _ in enumerate(loop.batches((batch for _ in range(steps)), steps=steps), 1):
            loop.engine.recorder.add_loss(losses[step % len(losses)])
            loop.engine.recorder.before_update(optimizer, 1.0)
            loop.engine.recorder.after_update(optimizer)
            loop.record("accuracy", 0.5)
            if step in (steps // 10, steps):
                sizes.append(psutil.Process().memory_info().rss / 1e6)
    return sizes[0], sizes[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    early, late = in_child(partial(resident_megabytes, steps))
    print(f"step {steps // 10:,} to {steps:,}: {late - early:+.2f} MB (target: under 5 MB)")


if __name__ == "__main__":
    main()
