"""Plants hangs of eight kinds in all three adapters, and scores what `Watchdog` says of them.

python -m benchmarks.hangs [--count 100] [--seconds 3] [--timed 8]

A verdict is right if it names just the planted rank, and its line or state. The timed hangs run
under the default limits, with steps of 2 s.
"""

import argparse
import contextlib
import itertools
import os
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import stepmeter as sm
from support.hangs import KINDS, ON_ONE_RANK, Plant, end_all, verdict_in
from support.processes import wait_until
from support.trainers import ADAPTERS


def plants(count, seed, step_seconds=0.0):
    draw = random.Random(seed)
    # Eight and three have no common factor, so every pair comes once in 24.
    for kind, adapter in itertools.islice(zip(*map(itertools.cycle, (KINDS, ADAPTERS))), count):  # noqa: B905
        ranks = draw.choice((1, 2, 3) if kind in ON_ONE_RANK else (2, 3))
        # Only rank 0 writes these jobs' checkpoints.
        culprit = 0 if kind == "save" else draw.randrange(ranks)
        yield Plant(kind, adapter, ranks, culprit, draw.randint(4, 7), step_seconds)


class NoteProgress(sm.Callback):
    """Touches a file, whose time then tells independently when this rank last made progress."""

    def __init__(self, folder):
        self.folder = folder

    def note(self, *_):
        (self.folder / f"progress-{self.run.rank}").touch()

    on_batch_begin = on_after_update = note


def attempt(plant, seconds):
    """Whether the verdict was right, its text, and the seconds from the last progress to it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with quiet():
            children = plant.start(folder, sm.Watchdog(seconds), NoteProgress(folder))
        try:
            wait_until(lambda: verdict_in(folder / "run"), 40 if seconds else 120)
        except AssertionError:
            return False, "no report", float("inf")
        finally:
            now = time.time()
            end_all(children)
        verdict = verdict_in(folder / "run")
        stuck_at = (folder / f"progress-{plant.culprit}").stat().st_mtime
        is_right = verdict["suspects"] == [plant.culprit] and plant.evidence in verdict["text"]
        return is_right, verdict["text"], now - stuck_at


@contextlib.contextmanager
def quiet():
    """For the children that are started in here."""
    saved = [os.dup(1), os.dup(2)]
    with Path(os.devnull).open("w") as sink:
        os.dup2(sink.fileno(), 1), os.dup2(sink.fileno(), 2)
        yield
    for number, descriptor in enumerate(saved, 1):
        os.dup2(descriptor, number)
        os.close(descriptor)


def run_all(chosen, seconds):
    results = []
    for plant in chosen:
        is_right, text, waited = attempt(plant, seconds)
        results.append((is_right, waited))
        place = f"{plant.kind}, {plant.adapter}, rank {plant.culprit} of {plant.ranks}"
        print(f"{'right' if is_right else 'WRONG'} {waited:5.1f} s  {place}: {text}", flush=True)
    print(f"{sum(is_right for is_right, _ in results)} of {len(results)} right", flush=True)
    return [waited for _, waited in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=3.0, help="the limit for those")
    parser.add_argument("--timed", type=int, default=len(KINDS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    run_all(plants(options.count, options.seed), options.seconds)
    if waits := run_all(plants(options.timed, options.seed + 1, step_seconds=2.0), None):
        print(f"With steps of 2 s, a report came after {min(waits):.1f} to {max(waits):.1f} s")


if __name__ == "__main__":
    main()
