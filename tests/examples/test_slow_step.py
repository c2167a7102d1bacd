"""The example of a slow run."""

import runpy
import sys
from pathlib import Path

from stepmeter.analysis.stored import read_summary
from stepmeter.loop import Loop
from support.processes import Child

EXAMPLE = Path(__file__).parents[2] / "examples/slow_step.py"


def test_its_slow_line_is_named(tmp_path):
    def run():
        batches = Loop.batches
        Loop.batches = lambda loop, loader, epochs: batches(loop, loader, epochs=epochs // 2)
        sys.argv = [str(EXAMPLE), str(tmp_path)]
        runpy.run_path(str(EXAMPLE))

    Child(run).result()
    lines = EXAMPLE.read_text().splitlines()
    number = next(n for n, line in enumerate(lines, 1) if "float(weights[index])" in line)
    causes = read_summary(tmp_path)["slow_steps"]["causes"]
    assert f"slow_step.py:{number}" in [each["where"] for each in causes]
