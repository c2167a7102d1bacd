"""Run directories with chosen step times, and the command that reads them."""

import json

import numpy as np
import pandas as pd
from typer.testing import CliRunner

from stepmeter.cli import app
from stepmeter.store import layout


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def write_run(path, step_ms, batch_size=4, events=(), **columns):
    """A run without a summary, of 8 tokens a sample, whose first step is a slow one."""
    step_ms = np.r_[900.0, step_ms]
    steps = np.arange(1, len(step_ms) + 1)
    given = {"epoch": 1, "step": steps, "batch_size": batch_size, "units": 8 * batch_size}
    given |= {"sequence_unit": "token", "source_unit": "byte", "loss": 1 / steps}
    given |= {"step_ms": step_ms, "time": 1.7e9 + step_ms.cumsum() / 1e3} | columns
    path.mkdir(parents=True)
    pd.DataFrame(given).reindex(columns=layout.STEP_COLUMNS).to_csv(path / "steps.csv", index=False)
    records = [{"kind": "start", "format_version": 1}, *events]
    records = [{"kind": None, "time": 1.7e9, "step": 0} | record for record in records]
    lines = (json.dumps(record, separators=(",", ":")) + "\n" for record in records)
    (path / "events.jsonl").write_text("".join(lines))
    return path
