"""One capture, from the wait for its first step to the `profile` event.

Every rank pauses and gathers at the same points, whatever fails on one of them.
"""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from stepmeter.callbacks.profiler.trace import Trace, another_profiler_runs
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.types import Boundary, Ending
from stepmeter.store import layout
from stepmeter.text import step_range

_TIME_PART = "profiler"
_AFTERWARDS = "A CPU-bound job may stay 11 to 36% slower after a profile, until it is restarted."


class Capture(Callback):
    """Profiles one range of steps, and then removes itself. Add it on every rank."""

    def __init__(self, first_step: int, steps: int) -> None:
        self._first, self._last = first_step, first_step + steps - 1
        self._trace: Trace | None = None
        self._thread = threading.current_thread()

    def on_epoch_begin(self, run: Run) -> None:
        if self._trace is None:
            self.on_boundary(Boundary())

    def on_boundary(self, boundary: Boundary) -> None:
        run = self.run
        if self._trace is not None and (boundary.final or run.step >= self._last):
            self._finish("the end of the run")
        elif self._trace is None and run.step + 1 >= self._first and not boundary.final:
            with run.exclude_time(_TIME_PART):
                self._start()

    def on_step_close(self, run: Run) -> None:
        if self._trace is not None:
            self._trace.end_step(run.step + 1, run.step_parts)

    def on_validation_begin(self, run: Run) -> None:
        # The trace is held in memory, and a validation can be thousands of batches long.
        if self._trace is not None:
            self._finish("a validation")

    def on_train_end(self, ending: Ending) -> None:
        run = self.run
        if self._trace is None:
            # A run that is resumed may still reach a later step.
            if ending.cause in ("finished", "stopped") or run.step + 1 >= self._first:
                self._report_failure(f"the run ended before step {self._first}")
        # Only the thread that started torch.profiler can stop it.
        elif threading.current_thread() is self._thread:
            path = self._path(run.dir, _stamp())
            self._report(path, [_failure_of(lambda: self._save(path))], "the end of the run")

    def _start(self) -> None:
        run = self.run
        if any(run.ranks.gather(another_profiler_runs())):
            self._report_failure("another torch.profiler is running, and there can be only one")
        elif failure := _first_failure(run.ranks.gather(_failure_of(self._begin_trace))):
            _failure_of(lambda: self._save(None))
            self._report_failure(failure)
        else:
            run.message(f"Profiling {step_range(self._first, self._last)}. {_AFTERWARDS}")
            run.exclude_steps(self._last - run.step)

    def _begin_trace(self) -> None:
        self._trace = Trace(self.run.plan.device)

    def _finish(self, cut_by: str) -> None:
        run = self.run
        with run.exclude_time(_TIME_PART):
            run.exclude_steps(0)
            path = self._path(*run.ranks.on_first(lambda: (run.dir, _stamp())))
            # The gather also keeps a rank's slow disk out of the others' next step.
            self._report(path, run.ranks.gather(_failure_of(lambda: self._save(path))), cut_by)

    def _path(self, run_dir: Path, stamp: str) -> Path:
        return run_dir / layout.PROFILES / f"step-{self._first}-{stamp}-rank-{self.run.rank}.json"

    def _save(self, path: Path | None) -> None:
        trace, self._trace = self._trace, None
        if trace is not None:
            trace.stop()
            if self.run.step < self._first:
                raise RuntimeError("no step was completed")
            if path is not None:
                trace.write(path)

    def _report(self, path: Path, failures: list[str | None], cut_by: str) -> None:
        run = self.run
        if failures[0] is not None:
            self._report_failure(failures[0])
            return
        run.remove_callback(self)
        text = f"Profiled {step_range(self._first, run.step)}"
        text += f", until {cut_by}." if run.step < self._last else "."
        text += f" The trace is {path}."
        run.console.print(text)
        fields = {"first_step": self._first, "last_step": run.step, "path": str(path)}
        run.event("profile", **fields, error=None, text=text)
        if failure := _first_failure(failures):
            run.warn(f"a trace is missing: {failure}")

    def _report_failure(self, error: str) -> None:
        self.run.remove_callback(self)
        report_failure(self.run, error)


def report_failure(run: Run, error: str) -> None:
    text = f"no profile was captured: {error}"
    run.console.warn(text)
    run.event("profile", first_step=None, last_step=None, path=None, error=error, text=text)


def _failure_of(action: Callable[[], None]) -> str | None:
    """Run `action` and return any error as text, since a failed profile must not end the run."""
    try:
        action()
    except Exception as error:
        return str(error) or repr(error)
    return None


def _first_failure(by_rank: list[str | None]) -> str | None:
    named = (
        f"{failure} (rank {rank})" if len(by_rank) > 1 else failure
        for rank, failure in enumerate(by_rank)
        if failure is not None
    )
    return next(named, None)


def _stamp() -> str:
    """A timestamp for the file name, so that a step repeated after a resume keeps both traces."""
    return time.strftime("%Y%m%d-%H%M%S")
