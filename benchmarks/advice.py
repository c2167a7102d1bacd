"""Whether following the verdict's advice saves the time that it promises.

Each case plants one cost in a job, reads the verdict, follows the first choice of its advice, and
runs the job again. The saving is the difference between the two runs' times by a clock outside
stepmeter. It must be between half and twice the promise. With `--device cuda` the causes that need
a GPU are planted instead.
"""

import argparse
import gc
import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.jobs import in_child  # isort: skip

from support import planted_costs
from support.following import choices, follow_to_the_end
from support.planted_costs import CASES, GPU_CASES, STALL_CASES, Plant
from support.trainers import ADAPTERS

LEAST_RATIO, MOST_RATIO = 0.5, 2.0


def measure(plant: Plant, cause: str, directory: Path) -> tuple[float, float, str] | None:
    """The seconds promised and saved, and the advice. `None` if the verdict misses the cause."""
    # A process's first run also pays for imports.
    planted_costs.run(Plant(plant.kind, plant.device, compute=0), directory / "first")
    summary, seconds = planted_costs.run(plant, directory / "planted")
    findings: list[dict[str, Any]] = [summary["verdict"], *summary["verdict"]["also"]]
    if (found := next((each for each in findings if each["cause"] == cause), None)) is None:
        return None
    _, seconds_after = follow_to_the_end(plant, found, directory)
    return found["seconds"], seconds - seconds_after, choices(found["advice"])[0]


def report(name: str, plant: Plant, rounds: int) -> bool:
    """Print the round with the median ratio. Returns whether the promise was kept."""
    cause = name.partition(":")[0]
    results = [in_child(partial(measure, plant, cause)) for _ in range(rounds)]
    by_ratio = {result[1] / result[0]: result for result in results if result}
    label = f"{name:<44}{plant.kind:<13}"
    if 2 * len(by_ratio) <= rounds:
        print(f"{label}MISSED: the verdict did not name {cause}", flush=True)
        return False
    promised, saved, advice = by_ratio[ratio := statistics.median_low(by_ratio)]
    is_kept = LEAST_RATIO <= ratio <= MOST_RATIO
    figures = f"{promised:8.2f}{saved:7.2f}{ratio:7.2f}{'  ' if is_kept else ' !'}"
    print(f"{label}{figures}{advice[:60]}", flush=True)
    return is_kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--trainers", nargs="+", default=ADAPTERS, choices=ADAPTERS)
    parser.add_argument("--cases", nargs="+", default=[""], help="the beginnings of their names")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    cases = GPU_CASES if options.device == "cuda" else CASES | STALL_CASES
    # A full collection of the imports' objects would add a second to one run of a pair.
    gc.freeze()
    print(f"{'case':<44}{'trainer':<13}promised  saved  ratio  advice (times in seconds)")
    kept = [
        report(name, Plant(kind, options.device, **settings), options.rounds)
        for name, kinds in cases.items()
        for kind, settings in kinds.items()
        if kind in options.trainers and name.startswith(tuple(options.cases))
    ]
    print(f"{sum(kept)} of {len(kept)} saved {LEAST_RATIO} to {MOST_RATIO} times the promise")
    sys.exit(not all(kept))


if __name__ == "__main__":
    main()
