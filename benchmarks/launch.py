"""The start-up of `stepmeter --help` against an empty typer program, and that of `run`."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_EMPTY = "import typer\napp = typer.Typer()\napp.command()(lambda: None)\napp()"
_ROUNDS = 9
_DEAD_RUN_STATUS = 3
"""What `watch` exits with for a run that was killed."""


def medians(actions: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Interleaved, so that drift falls on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(_ROUNDS):
        for name, action in actions.items():
            began = time.perf_counter()
            action()
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(times) for name, times in seconds.items()}


def python(*arguments: str) -> Callable[[], object]:
    def run() -> None:
        result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        if result.returncode not in (0, _DEAD_RUN_STATUS):
            raise RuntimeError(result.stderr)

    return run


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder) / "empty.py"
        script.touch()
        seconds = medians(
            {
                "typer": python("-c", _EMPTY, "--help"),
                "help": python("-m", "stepmeter", "--help"),
                "python": python(str(script)),
                "run": python("-m", "stepmeter", "run", str(script)),
            }
        )
    print(
        f"--help: {seconds['help'] * 1e3:.0f} ms, "
        f"{seconds['help'] / seconds['typer']:.2f} times an empty typer program (target 1.5)"
    )
    print(f"run adds {(seconds['run'] - seconds['python']) * 1e3:.0f} ms to a script's start")


if __name__ == "__main__":
    main()
