"""Trains small GPTs on real text, with and without a burst of 30 bad batches, under three rules.

The rules are gradient clipping alone, OLMo's rule, and `sm.SpikeGuard()`; the last two clip as
well. The text is Python's reference manual and standard library, as bytes. Runs with one seed have
the same weights and batches, apart from the burst, which takes the place of good batches. The runs
are shared among children forked from this process. It needs Linux.
"""

import argparse
import math
import multiprocessing
import statistics
import sysconfig
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor, nn

import stepmeter as sm
from stepmeter.loop import Loop

ROWS, LENGTH, BYTES = 8, 64, 256
SIZES = {"small": (48, 2), "large": (96, 3)}
"""Width and layers."""
LEARNING_RATE, WARMUP_STEPS = 3e-3, 50
RULES = ("clipping", "OLMo", "SpikeGuard")
BURST_STEPS, RECOVERY_STEPS = 30, 100
VALIDATION_ROWS = 512


@cache
def text() -> dict[str, Tensor]:
    """Every twentieth document is held out for validation."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    documents = [*(topic.encode() for topic in topics.values()), *map(Path.read_bytes, sources)]
    parts = {"train": bytearray(), "validation": bytearray()}
    for index, document in enumerate(documents):
        parts["train" if index % 20 else "validation"] += document
    return {name: torch.frombuffer(part, dtype=torch.uint8) for name, part in parts.items()}


def passages(part: str, rows: int, generator: torch.Generator) -> Tensor:
    starts = torch.randint(len(text()[part]) - LENGTH, (rows, 1), generator=generator)
    return text()[part][starts + torch.arange(LENGTH + 1)].long()


def binary(batch: Tensor, generator: torch.Generator) -> Tensor:
    """A compressed file that was taken for text."""
    return torch.randint(BYTES, batch.shape, generator=generator)


def shuffled(batch: Tensor, generator: torch.Generator) -> Tensor:
    """The usual bytes, in no order."""
    return batch.flatten()[torch.randperm(batch.numel(), generator=generator)].view_as(batch)


def repeated(batch: Tensor, generator: torch.Generator) -> Tensor:
    """Four bytes of the text, over and over."""
    return batch[0, :4].repeat(batch.numel())[: batch.numel()].view_as(batch)


FAULTS = {fault.__name__: fault for fault in (binary, shuffled, repeated)}


class Gpt(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(BYTES, width), nn.Embedding(LENGTH, width)
        for embedding in (self.bytes, self.places):
            nn.init.normal_(embedding.weight, std=0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, width // 24, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))
        self.mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)

    def forward(self, batch: Tensor) -> Tensor:
        hidden = self.bytes(batch[:, :-1]) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), batch[:, 1:].flatten())


class OlmoRule:
    """As OLMo-core's `SkipStepOptimizer` decides. Skipped values enter its window too."""

    def __init__(self) -> None:
        self.window: deque[tuple[float, float]] = deque(maxlen=128)

    def skips(self, loss: float, norm: float) -> bool:
        skips = False
        if len(self.window) + 1 >= 64:
            deviations, means = torch.std_mean(torch.tensor(self.window), dim=0)
            skips = bool((torch.tensor([loss, norm]) - means > 6 * deviations).any())
        self.window.append((loss, norm))
        return skips


class Trial(NamedTuple):
    size: str
    seed: int
    rule: str
    fault: str | None
    steps: int

    @property
    def burst(self) -> range:
        return range(self.steps // 2 + 1, self.steps // 2 + 1 + BURST_STEPS)

    def batches(self) -> Iterator[Tensor]:
        good, bad = (torch.Generator().manual_seed(2 * self.seed + n) for n in range(2))
        for step in range(1, self.steps + 1):
            batch = passages("train", ROWS, good)
            yield FAULTS[self.fault](batch, bad) if self.fault and step in self.burst else batch


class Result(NamedTuple):
    skipped: list[int]
    """The steps that left the weights as they were."""
    soon_loss: float
    """On the validation text, `RECOVERY_STEPS` after the burst."""
    final_loss: float


@torch.no_grad()
def validation_loss(model: Gpt) -> float:
    batches = passages("validation", VALIDATION_ROWS, torch.Generator().manual_seed(0)).split(64)
    return statistics.fmean(model(batch).item() for batch in batches)


def train(trial: Trial) -> Result:
    torch.manual_seed(trial.seed)
    model, olmo = Gpt(*SIZES[trial.size]), OlmoRule()
    optimizer = torch.optim.AdamW(
        model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    guards = [sm.SpikeGuard()] if trial.rule == "SpikeGuard" else []
    skipped, soon_loss = [], math.nan
    with (
        tempfile.TemporaryDirectory() as run_dir,
        Loop(model, optimizer, *guards, run_dir=run_dir, verbosity="silent") as loop,
    ):
        for step, batch in enumerate(loop.batches([*trial.batches()]), 1):
            decay = 0.55 + 0.45 * math.cos(math.pi * step / trial.steps)
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(step / WARMUP_STEPS, decay)
            before = model.places.weight.clone()
            loop.backward(loss := model(batch))
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if trial.rule == "OLMo" and olmo.skips(loss.item(), norm.item()):
                # AdamW leaves a parameter without a gradient alone, and its moments too.
                optimizer.zero_grad()
            optimizer.step()
            optimizer.zero_grad()
            if torch.equal(before, model.places.weight):
                skipped.append(step)
            if step == trial.burst[-1] + RECOVERY_STEPS:
                soon_loss = validation_loss(model)
    return Result(skipped, soon_loss, validation_loss(model))


def mean_and_error(values: Sequence[float]) -> str:
    error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return f"{statistics.fmean(values):+.4f} ± {error:.4f}"


def report(results: dict[Trial, Result]) -> None:
    """A difference is from the clean run with the same size and seed that only clips."""

    def rows(size: str, fault: str | None) -> Iterator[tuple[str, dict[Trial, Result]]]:
        for rule in RULES:
            key = (size, fault, rule)
            yield rule, {t: r for t, r in results.items() if (t.size, t.fault, t.rule) == key}

    def rise(runs: dict[Trial, Result], name: str) -> list[float]:
        plain = (results[trial._replace(rule="clipping", fault=None)] for trial in runs)
        pairs = zip(runs.values(), plain, strict=True)
        return [getattr(own, name) - getattr(other, name) for own, other in pairs]

    for size in dict.fromkeys(trial.size for trial in results):
        count = sum(each.numel() for each in Gpt(*SIZES[size]).parameters())
        print(f"\n{size} model, {count:,} parameters; validation losses ± their standard error")
        print("  clean runs (targets: under 1 false skip in 1,000 steps, and no worse a loss)")
        for rule, runs in rows(size, None):
            skips = sum(len(result.skipped) for result in runs.values())
            loss = statistics.fmean(result.final_loss for result in runs.values())
            print(
                f"    {rule:<11} {skips} false skips in {sum(t.steps for t in runs):,} steps   "
                f"final loss {loss:.4f}, {mean_and_error(rise(runs, 'final_loss'))}"
            )
        for fault in dict.fromkeys(trial.fault for trial in results if trial.fault):
            print(
                f"  {fault} (targets: {BURST_STEPS} caught, and half of OLMo's damage at the end)"
            )
            for rule, runs in rows(size, fault):
                caught = [len({*t.burst} & {*r.skipped}) for t, r in runs.items()]
                others = sum(len(result.skipped) for result in runs.values()) - sum(caught)
                print(
                    f"    {rule:<11} caught {caught!s:<13} other skips {others:<3} damage after "
                    f"{RECOVERY_STEPS} steps {mean_and_error(rise(runs, 'soon_loss'))}, "
                    f"at the end {mean_and_error(rise(runs, 'final_loss'))}"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--sizes", nargs="+", default=list(SIZES), choices=SIZES)
    parser.add_argument("--faults", nargs="*", default=list(FAULTS), choices=FAULTS)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    if options.steps < (least := 2 * (BURST_STEPS + RECOVERY_STEPS)):
        parser.error(f"--steps must be at least {least}")
    torch.set_num_threads(1)
    print(f"{len(text()['train']):,} bytes of training text, in batches of {ROWS} x {LENGTH}")
    settings = product(options.sizes, options.seeds, RULES, [None, *options.faults])
    trials = [Trial(*each, options.steps) for each in settings]
    with multiprocessing.get_context("fork").Pool(options.workers) as pool:
        report(dict(zip(trials, pool.map(train, trials, chunksize=1), strict=True)))


if __name__ == "__main__":
    main()
