"""Prints each validation and the run's summary, and keeps `summary.json` up to date."""

import time
from collections.abc import Mapping
from typing import Any

from stepmeter.analysis.stored import summary_file
from stepmeter.analysis.summary import RunState, summarize
from stepmeter.analysis.summary_text import render_summary
from stepmeter.callbacks.summary_setup import record_setup
from stepmeter.engine.callback import Callback
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.run import Run
from stepmeter.records.reward import leading_metrics
from stepmeter.records.types import Ending, Evaluation
from stepmeter.store import layout
from stepmeter.store.secrets import Redactor, quote_error
from stepmeter.text import join, number

_WRITE_SECONDS = 10.0
_ALREADY_FINISHED = "The run had no steps left to train. To start over, use another run directory."
_MOST_METRICS = 12
# Writing the summary after every validation or save would add noticeably to a very short one.
_MOST_UNWRITTEN_PAUSE_SECONDS = 0.1


class Summary(Callback):
    """Print each validation's result, and the run's metrics, time breakdown and verdict at its end.

    It is a default callback, and also keeps `summary.json` up to date.

    Example:
        ```python
        from stepmeter.lightning import Monitor

        monitor = Monitor(sm.CsvLogger(), sm.Summary(), defaults=False)
        ```
    """

    optional = True
    run_attributes = ("_writing", "_printing")

    _last_state: RunState | None = None

    def on_train_begin(self, run: Run) -> None:
        self._written = self._written_pauses = 0.0
        self._validation_began: float | None = None
        self._writing = WarnOnError(run, f"writing {layout.SUMMARY}")
        self._printing = WarnOnError(run, "printing the summary")
        if run.directory is not None:
            with self._printing:
                run.console.print(f"Recording the run in {run.dir}")
        if run.rank == 0:
            with WarnOnError(run, "reading the training loader's settings"):
                record_setup(run)
        self._write(current_state(run, startup=time.perf_counter() - run.plan.began))

    def on_refresh(self) -> None:
        now = time.perf_counter()
        unwritten_pauses = self.run.totals.paused_seconds - self._written_pauses
        if (
            now - self._written > _WRITE_SECONDS
            or unwritten_pauses > _MOST_UNWRITTEN_PAUSE_SECONDS
            or self.run.totals.resume is not self._written_resume
        ):
            began = self._validation_began if self.run.validating else None
            self._write(current_state(self.run, validation=0.0 if began is None else now - began))

    def on_validation_begin(self, run: Run) -> None:
        self._validation_began = time.perf_counter()

    def on_validation(self, evaluation: Evaluation) -> None:
        fields = [f"validation at step {evaluation.step}"]
        metrics = evaluation.metrics
        names, others = leading_metrics(metrics, _MOST_METRICS)
        fields += [*(f"{name} {number(metrics[name])}" for name in names), others or ""]
        if evaluation.train_loss is not None:
            fields.append(f"train loss {number(evaluation.train_loss)}")
        with self._printing:
            self.run.console.print(join(fields), "quiet")
        self.on_refresh()

    def on_train_end(self, ending: Ending) -> None:
        self._last_state = state = self._write_end(ending.cause, ending.detail)
        if ending.error is not None:
            state.detail = self._without_secrets(quote_error(ending.error))

    def on_event(self, event: Mapping[str, Any]) -> None:
        if event["kind"] != "end" or not self.run.has_ended or not hasattr(self, "_writing"):
            return
        state, self._last_state = self._last_state, None
        # Only now is it known whether a later callback's `on_train_end` has failed or hung.
        if state is None or state.cause != event["cause"]:
            state = self._write_end(event["cause"], event["detail"])
        if self.run.console.shows("quiet"):
            with self._printing:
                if event["cause"] == "finished" and 0 < self.run.step == self.run.first_step:
                    self.run.console.print(_ALREADY_FINISHED, "quiet")
                if self.run.directory is not None:
                    self.run.console.print(f"The run's files are in {self.run.dir}", "quiet")
                self.run.console.print(render_summary(summarize(state), self.run.dir), "quiet")
        del self._writing, self._printing

    def _write_end(self, cause: str, detail: str) -> RunState:
        state = current_state(self.run)
        state.cause, state.detail = cause, self._without_secrets(detail)
        self._write(state)
        return state

    def _write(self, state: RunState) -> None:
        self._written, self._written_pauses = time.perf_counter(), self.run.totals.paused_seconds
        self._written_resume = self.run.totals.resume
        if (directory := self.run.directory) is not None:
            with self._writing:
                state.steps_bytes = directory.marks().get(layout.STEPS, [0])[0]
                directory.replace(layout.SUMMARY, summary_file(state))

    def _without_secrets(self, text: str) -> str:
        if not text:
            return text
        redactor = Redactor()
        with WarnOnError(self.run, "reading the trainer's options"):
            redactor.options(self.run.trainer.describe())
        return redactor.text(text)


def current_state(run: Run, **uncharged_seconds: float) -> RunState:
    """Return the run's state. `uncharged_seconds` is ongoing work that the totals lack so far."""
    totals = run.totals.state_dict()
    totals["wall_seconds"] = run.wall_seconds
    for part, seconds in uncharged_seconds.items():
        totals["seconds"][part] += seconds
    counting = run.counting
    return RunState(totals, time.time(), run.plan.trainer, counting.unit, counting.source_unit)
