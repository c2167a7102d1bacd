"""A run directory as pandas frames and plain records."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepmeter.analysis.curves import Floats
from stepmeter.analysis.rows import TOTALS_COLUMNS, catch_up, rl_metrics, with_generation
from stepmeter.analysis.status import CONFIRM_SECONDS
from stepmeter.analysis.stored import current_summary, read_status, read_summary, written_state
from stepmeter.analysis.summary import UNFINISHED
from stepmeter.records.improvement import find_metric
from stepmeter.store import layout
from stepmeter.store.events import Event, EventReader
from stepmeter.store.finding import find_run
from stepmeter.store.tables import StepReader, floats, read_metrics


class StoredRun:
    """A finished, live or killed run. Each file is read once, on first use.

    Get one from `read_run`, which also finds and checks the directory.

    Args:
        path: The run directory itself.
        columns: The columns of `steps.csv` to read. The default is all, and `step` and `time` are
            always read.

    Example:
        ```python
        def best_validation_loss(run_dir):
            run = sm.read_run(run_dir)
            steps, losses = run.metric(run.validation_loss_name())
            return steps[losses.argmin()], losses.min()
        ```
    """

    def __init__(self, path: Path, columns: Sequence[str] = layout.STEP_COLUMNS) -> None:
        self.path = path
        self._columns = columns

    def __repr__(self) -> str:
        return f"StoredRun({str(self.path)!r})"

    @cached_property
    def steps(self) -> pd.DataFrame:
        """`steps.csv` as a data frame, with one row for each optimizer step.

        In `loss`, `lr` and `grad_norm`, a value that was not measured is `pandas.NA`, and a
        measured NaN is `nan`. The steps of an RL run also have `generation_ms`.
        """
        rows = StepReader(self.path, self._columns).read(ended=True)
        metrics = rl_metrics(self.path)
        return rows if metrics is None else with_generation(rows, metrics)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """`metrics.csv` as a data frame, with the columns `step`, `name` and `value`."""
        return read_metrics(self.path, self._has_ended())

    @cached_property
    def events(self) -> list[Event]:
        """The records of `events.jsonl`, in order."""
        return EventReader(layout.locate(self.path, layout.EVENTS)).read()

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The run's summary, as `read_summary` returns it."""
        state = written_state(self.path)
        if state.time or not {*TOTALS_COLUMNS} <= {*self._columns} or self.steps.empty:
            return read_summary(self.path)
        catch_up(state, self.steps, self.path)
        return current_summary(state, self.path, read_status(self.path, CONFIRM_SECONDS))

    @property
    def metric_names(self) -> list[str]:
        """The names of the metrics, in the order in which they were first logged."""
        return self._metric_codes[1]

    def metric(self, name: str | None) -> tuple[NDArray[np.int64], Floats]:
        """Return the steps and the values of one metric, as two arrays.

        Args:
            name: The metric's name. If it was never logged, both arrays are empty.
        """
        codes, names = self._metric_codes
        places = np.flatnonzero(codes == (names.index(name) if name in names else -1))
        return self.metrics["step"].to_numpy()[places], floats(self.metrics["value"].iloc[places])

    def validation_loss_name(self) -> str | None:
        """The name under which the trainer logged the validation loss, if it did."""
        return find_metric("val_loss", self.metric_names)

    def events_of(self, *kinds: str) -> list[Event]:
        """Return the events of some kinds, in order.

        Args:
            kinds: The kinds to return, such as `"checkpoint"` or `"slow_step"`.
        """
        return [event for event in self.events if event["kind"] in kinds]

    @cached_property
    def _metric_codes(self) -> tuple[NDArray[np.intp], list[str]]:
        codes, names = self.metrics["name"].factorize()
        return codes, list(map(str, names))

    def _has_ended(self) -> bool:
        return written_state(self.path).cause != UNFINISHED


def read_run(run_dir: str | os.PathLike[str]) -> StoredRun:
    """Open a finished, live or killed run for analysis in pandas. It does not import torch.

    Args:
        run_dir: A run directory, or a trainer's log directory that holds one.

    Returns:
        The run, with the attributes `steps`, `metrics`, `events` and `summary`.

    Raises:
        FileNotFoundError: There is no run at `run_dir`.

    Example:
        ```python
        def recent_loss(run_dir):
            return sm.read_run(run_dir).steps["loss"].tail(100).mean()
        ```
    """
    return StoredRun(find_run(run_dir))
