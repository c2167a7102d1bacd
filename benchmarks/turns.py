"""Times several variants of a job in short turns, so that all of them see the same host.

A shared host's speed drifts by more, from one second to the next, than a callback costs. So each
variant trains in a child of its own, and all but one of them are suspended at any moment. A figure
is a plain mean over all of a child's steps, which leaves out no work that is done now and then.
What a timer missed while its process was suspended is done in the next turn, and counts there.
"""

import contextlib
import itertools
import math
import multiprocessing
import operator
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from benchmarks.jobs import TRAINERS, Job, enter_child  # isort: skip

import torch

import stepmeter as sm

ENDLESS = 1_000_000
"""For `Job.steps`. A child is killed after its last turn."""


class Seconds(NamedTuple):
    wall: float
    cpu: float
    """Of all the process's threads."""
    other_threads: float

    @classmethod
    def now(cls) -> "Seconds":
        cpu = time.process_time()
        return cls(time.perf_counter(), cpu, cpu - time.thread_time())


class Turns(NamedTuple):
    count: int
    seconds: float
    warm_up_steps: int


class Estimate(NamedTuple):
    mean: float
    margin: float
    """Two standard errors."""

    @classmethod
    def of(cls, figures: Sequence[float]) -> "Estimate":
        deviation = statistics.stdev(figures) if len(figures) > 1 else math.nan
        return cls(statistics.mean(figures), 2 * deviation / math.sqrt(len(figures)))


def seconds_a_step(
    trainer: str, variants: Mapping[str, Callable[[], Job]], turns: Turns
) -> dict[str, Seconds]:
    """One round. Each job is made in its child, which may then use a GPU."""
    taken: dict[str, list[tuple[float, ...]]] = {name: [] for name in variants}
    with contextlib.ExitStack() as stack:
        children = [
            (name, stack.enter_context(_child(trainer, make_job, turns)))
            for name, make_job in variants.items()
        ]
        for index in range(turns.count):
            for name, take_turn in children[:: -1 if index % 2 else 1]:
                taken[name].append(take_turn())
    sums = {name: map(sum, zip(*each, strict=True)) for name, each in taken.items()}
    return {
        name: Seconds(*(each / steps for each in seconds))
        for name, (steps, *seconds) in sums.items()
    }


@contextlib.contextmanager
def _child(
    trainer: str, make_job: Callable[[], Job], turns: Turns
) -> Iterator[Callable[[], tuple[float, ...]]]:
    """Gives a function that lets the child, which has warmed up, take one turn.

    It returns the turn's number of steps, followed by its `Seconds`.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def main(directory: Path) -> None:
        enter_child(directory)
        job = make_job()
        job.on_batch = _TurnTaker(job, turns, sender)
        TRAINERS[trainer](job, directory / "run")

    def await_turn() -> tuple[float, ...]:
        try:
            figures = receiver.recv()
        except EOFError:
            child.join()
            output = Path(directory, "output").read_text()[-3000:]
            raise RuntimeError(f"The child ended with status {child.exitcode}:\n{output}") from None
        os.waitpid(child.pid, os.WUNTRACED)
        return figures

    def take_turn() -> tuple[float, ...]:
        os.kill(child.pid, signal.SIGCONT)
        return await_turn()

    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as directory:
        child = context.Process(target=main, args=(Path(directory),))
        child.start()
        sender.close()
        try:
            await_turn()
            yield take_turn
        finally:
            child.kill()
            child.join()


class _TurnTaker:
    """Runs as each batch is fetched. It suspends the process when the turn is over."""

    def __init__(self, job: Job, turns: Turns, sender: Connection) -> None:
        self._job, self._turns, self._sender = job, turns, sender
        self._steps, self._least_steps = 0, turns.warm_up_steps
        self._begins_step = itertools.cycle([True] + [False] * (job.accumulate - 1))
        self._began, self._deadline = Seconds.now(), 0.0
        self._callback = sm.Callback()
        if job.monitor is not None:
            job.monitor = [*job.monitor, self._callback]

    def __call__(self) -> None:
        if not next(self._begins_step):
            return
        self._steps += 1
        if time.perf_counter() < self._deadline or self._steps < self._least_steps:
            return
        if self._job.device == "cuda":
            torch.cuda.synchronize()
        figures = self._steps, *map(operator.sub, Seconds.now(), self._began)
        if self._job.monitor is not None:
            # The wait would be taken for a stall, and each one would be explained.
            self._callback.run.exclude_steps(1)
        self._sender.send(figures)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._steps, self._least_steps = 0, 1
        self._began = Seconds.now()
        self._deadline = self._began.wall + self._turns.seconds
