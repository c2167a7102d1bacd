"""Plants faults in real runs of each trainer, and checks the cause and line of each slow step.

Then it trains healthy runs, half of them on batches of varying length, which must not get the
verdict `stalls`. Every run is a child forked from this process. It needs Linux.
"""

import argparse
import contextlib
import gc
import inspect
import json
import mmap
import multiprocessing
import os
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.jobs import TRAINERS, Job, in_child  # isort: skip

import torch
from torch import nn

FIRST_FAULT, PERIOD = 15, 12
ROWS, LENGTH, WIDTH = 4, 64, 128
HOGS = 8


def sleep() -> None:
    time.sleep(0.25)  # planted


def compute() -> None:
    sum(index * index for index in range(5_000_000))  # planted


def hold_the_gil() -> None:
    sum(range(20_000_000))  # planted


def collect() -> None:
    gc.collect()  # planted


def write() -> None:
    block = os.urandom(2**16) * 16
    with Path("written").open("wb", buffering=0) as file:
        began = time.monotonic()
        while time.monotonic() - began < 0.25:
            os.fsync(file.write(block) and file.fileno())  # planted


def allocate() -> None:
    began = time.monotonic()
    while time.monotonic() - began < 0.25:
        torch.ones(2**25)  # planted


def layers(hidden: torch.Tensor, mode: str) -> torch.Tensor:
    for _ in range(100 + len(mode)):
        hidden = hidden.sin() + 1
    return hidden


def recompile(compiled: Callable[..., Any], mode: str) -> None:
    compiled(torch.ones(1), mode)  # planted


@contextlib.contextmanager
def hogs() -> Iterator[Callable[[bool], None]]:
    """Processes that share this one's core while they are switched on."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    context, is_on = multiprocessing.get_context("fork"), mmap.mmap(-1, 1)
    start = context.Semaphore(0)

    def spin() -> None:
        while start.acquire():
            while is_on[0]:
                pass

    def switch(on: bool) -> None:
        is_on[0] = on
        for _ in range(HOGS * on):
            start.release()

    processes = [context.Process(target=spin) for _ in range(HOGS)]
    for process in processes:
        process.start()
    try:
        yield switch
    finally:
        for process in processes:
            process.kill()
            process.join()


class Fault(NamedTuple):
    cause: str
    part: str
    action: Callable[..., None] | None = None
    """Its planted line is the right one. Without it there is none."""


FAULTS = {
    "sleep in forward": Fault("code", "forward", sleep),
    "Python in backward": Fault("code", "backward", compute),
    "held GIL in optimizer": Fault("code", "optimizer", hold_the_gil),
    "slow sample": Fault("data", "data", sleep),
    "gc.collect()": Fault("gc", "forward", collect),
    "automatic gc": Fault("gc", "forward"),
    "recompile": Fault("compile", "forward", recompile),
    "fsync": Fault("storage", "forward", write),
    "fresh memory": Fault("allocator", "forward", allocate),
    "long batch": Fault("batch", "data"),
    "busy core": Fault("contention", "data"),
}


class Attention(nn.Module):
    def __init__(self, at: Callable[[str], None]) -> None:
        super().__init__()
        self.at = at
        self.embedding, self.head = nn.Embedding(64, WIDTH), nn.Linear(WIDTH, 64)
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True)

    def forward(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        self.at("forward")
        logits = self.head(self.block(self.embedding(input_ids)))
        logits.register_hook(lambda _: self.at("backward"))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), input_ids.flatten())}


class Planted(Job):
    """Calls `at(part, step)` in each part, and asks `length(step)` for each batch."""

    def __init__(
        self, steps: int, at: Callable[[str, int], None], length: Callable[[int], int]
    ) -> None:
        self.at, self.length, self.step, self.fetched = at, length, 1, 0
        super().__init__(Attention(lambda part: at(part, self.step)), {}, steps, self.sgd)

    def collate(self, samples: Any) -> dict[str, torch.Tensor]:
        # A trainer may fetch a batch ahead, and the wait then belongs to the step under way.
        self.at("data", self.step)
        self.fetched += 1
        return {"input_ids": torch.randint(64, (ROWS, self.length(self.fetched)))}

    def sgd(self, parameters: Any) -> torch.optim.Optimizer:
        job = self

        class Sgd(torch.optim.Optimizer):
            def step(self, closure: Any = None) -> Any:
                loss = closure and closure()
                job.at("optimizer", job.step)
                for parameter in self.param_groups[0]["params"]:
                    parameter.data.sub_(parameter.grad, alpha=0.01)
                job.step += 1
                return loss

        return Sgd(parameters, {"lr": 0.01})


def train(job: Job, trainer: str, directory: Path) -> tuple[dict[int, Any], dict[str, Any]]:
    job.monitor = []
    TRAINERS[trainer](job, directory)
    events = map(json.loads, (directory / "events.jsonl").read_text().splitlines())
    slow = {event["step"]: event for event in events if event["kind"] == "slow_step"}
    return slow, json.loads((directory / "summary.json").read_text())["verdict"]


def planted_run(trainer: str, name: str, count: int, directory: Path) -> list[Any]:
    """The event of each planted step, or `None`."""
    fault, steps = FAULTS[name], range(FIRST_FAULT, FIRST_FAULT + count * PERIOD, PERIOD)
    compiled, thresholds = torch.compile(layers, backend="eager"), gc.get_threshold()
    if name == "recompile":
        torch._dynamo.config.cache_size_limit = count + 2
        recompile(compiled, "")

    def at(part: str, step: int) -> None:
        if part != fault.part:
            return
        if name == "busy core":
            switch(step in steps)
        if step not in steps:
            return
        if name == "recompile":
            recompile(compiled, "x" * steps.index(step) + "x")
        elif name == "automatic gc":
            # A full collection is due once the long-lived objects have grown by a quarter.
            full = gc.get_stats()[2]["collections"]
            gc.set_threshold(20_000, 0, 0)
            while gc.get_stats()[2]["collections"] == full:
                kept.extend([] for _ in range(20_000))
            gc.set_threshold(*thresholds)
        elif fault.action is not None:
            fault.action()

    def length(step: int) -> int:
        return LENGTH * (8 if name == "long batch" and step in steps else 1)

    kept: list[list[None]] = []
    with hogs() if name == "busy core" else contextlib.nullcontext() as switch:
        slow, _ = train(Planted(steps[-1] + 5, at, length), trainer, directory)
    return [slow.get(step) for step in steps]


def healthy_run(trainer: str, seed: int, steps: int, directory: Path) -> tuple[int, Any]:
    draw = random.Random(seed)
    lengths = [
        lambda step: LENGTH,
        lambda step: draw.randint(8, 4 * LENGTH),
        lambda step: 3 * LENGTH,
        lambda step: min(round(LENGTH * draw.lognormvariate(0, 0.8)) + 2, 12 * LENGTH),
    ]
    job = Planted(steps, lambda part, step: None, lengths[seed % len(lengths)])
    slow, verdict = train(job, trainer, directory)
    return len(slow), verdict


def planted_line(action: Callable[..., None] | None) -> str | None:
    if action is None:
        return None
    lines, first = inspect.getsourcelines(action)
    number = next(n for n, line in enumerate(lines, first) if line.endswith("# planted\n"))
    return f"{Path(__file__).name}:{number}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=4, help="of each fault in each trainer")
    parser.add_argument("--healthy", type=int, default=20, help="the number of healthy runs")
    parser.add_argument("--healthy-steps", type=int, default=200)
    parser.add_argument("--trainers", nargs="+", default=list(TRAINERS), choices=TRAINERS)
    parser.add_argument("--faults", nargs="*", default=list(FAULTS), choices=FAULTS)
    options = parser.parse_args()
    score: Counter[str] = Counter()
    for name in options.faults:
        cause, line, before = FAULTS[name].cause, planted_line(FAULTS[name].action), score.copy()
        for trainer in options.trainers:
            for event in in_child(partial(planted_run, trainer, name, options.count)):
                found = (event["cause"], event["where"]) if event else (None, None)
                score.update(planted=1, causes=found[0] == cause, with_line=line is not None)
                score.update(lines=line is not None and found[1] == line)
                if found != (cause, line):
                    print(f"  {trainer}: expected {cause} at {line}, got {event}")
        here = score - before
        print(f"{name:<22} cause {here['causes']}/{here['planted']}", end="")
        print(f"  line {here['lines']}/{here['with_line']}" if line else "")
    print(f"Right cause: {score['causes']} of {score['planted']} (target: 99 of 100)")
    print(f"Right line: {score['lines']} of {score['with_line']}")
    for seed in range(options.healthy):
        trainer = options.trainers[seed % len(options.trainers)]
        events, verdict = in_child(partial(healthy_run, trainer, seed, options.healthy_steps))
        alarms = [each for each in (verdict, *verdict["also"]) if each["cause"] == "stalls"]
        score.update(alarms=len(alarms), events=events)
        for alarm in alarms:
            print(f"  healthy run {seed} in {trainer}: {alarm['evidence']}")
    print(
        f"Verdict stalls: {score['alarms']} of {options.healthy} healthy runs (target: 0), "
        f"which had {score['events']} slow steps"
    )


if __name__ == "__main__":
    main()
