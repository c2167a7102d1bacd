"""Writes `events.jsonl`."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from stepmeter.analysis.summary_text import row
from stepmeter.callbacks.run_log import facts
from stepmeter.callbacks.run_log.overrides import as_used
from stepmeter.callbacks.run_log.peft_settings import peft_options
from stepmeter.checks import Seconds, check_seconds
from stepmeter.engine.callback import Callback
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.run import Run
from stepmeter.records.pace import micro_batch_times
from stepmeter.records.types import Evaluation, Part, Step
from stepmeter.store import layout
from stepmeter.store.encoding import json_safe
from stepmeter.store.limits import json_line
from stepmeter.store.log import AppendLog
from stepmeter.store.secrets import Redactor, describe_error, safe_name
from stepmeter.text import join

_STEPS_BEFORE_BREAKDOWN = 2


class RunLog(Callback):
    """Write the run's settings and events to `events.jsonl`, one JSON object on each line.

    It is a default callback. Secrets such as API keys and passwords are redacted.

    Args:
        on_record: A function that is called on rank 0 with each record as it is written.
        breakdown_seconds: How often to record the timing of each micro-batch in a step.

    Example:
        ```python
        log = sm.RunLog(on_record=print, breakdown_seconds=60)
        ```
    """

    passive = True
    run_attributes = ("_log", "_redactor", "_passing_on")

    _log: AppendLog | None = None

    def __init__(
        self,
        on_record: Callable[[dict[str, Any]], object] | None = None,
        breakdown_seconds: Seconds = 30.0,
    ) -> None:
        if on_record is not None and not callable(on_record):
            raise TypeError(
                "on_record must be a function that takes a record, such as print; got "
                f"{on_record!r}"
            )
        self.on_record = on_record
        self.breakdown_seconds = check_seconds("breakdown_seconds", breakdown_seconds, True)
        self.launch: dict[str, Any] = {}
        """Extra fields for the `start` or `resume` record, such as those from `stepmeter run`."""

    def on_train_begin(self, run: Run) -> None:
        self._breakdown_time = time.monotonic()
        self._splits: set[str] = set()
        self._has_validated = False
        self._overrides = run.plan.overrides
        self._first_breakdown_step = run.step + _STEPS_BEFORE_BREAKDOWN + 1
        if run.directory is None:
            return
        self._log = run.directory.log(layout.EVENTS)
        self._redactor = Redactor()
        self._redactor.share()
        self._passing_on = WarnOnError(run, "RunLog's on_record, which gets no more records,")
        run.event(
            "resume" if run.step else "start",
            format_version=layout.FORMAT_VERSION,
            trainer=run.plan.trainer,
            command=self._redactor.command(sys.argv),
            versions=facts.versions(),
            git_commit=facts.git_commit(),
            world_size=run.plan.world_size,
            device=str(run.plan.device),
            total_steps=run.total_steps,
            checkpoint=run.plan.checkpoint,
            **self.launch,
        )
        with WarnOnError(run, "describing the options and datasets"):
            self._describe(run)

    def on_event(self, event: Mapping[str, Any]) -> None:
        if self._log is None:
            return
        if event["kind"] == "warning" and (error := sys.exception()) is not None:
            event = {**event, "text": _without_message(event["text"], error)}
        record = self._redactor.texts(json_safe(event)) | {"kind": safe_name(event["kind"])}
        self._log.write(json_line(record))
        if self.on_record is not None and not self._passing_on.failed:
            with self._passing_on:
                self.on_record(record)
        if event["kind"] == "warning" and self._overrides != self.run.plan.overrides:
            # The first step has shown that an option which the checkpoint seemed to override is
            # used after all, so log the options again.
            with WarnOnError(self.run, "describing the options"):
                self._describe_options(self.run, self.run.trainer.describe())
        if event["kind"] == "end" and self.run.has_ended:
            del self._log, self._redactor, self._passing_on

    def on_step_end(self, step: Step) -> None:
        if time.monotonic() >= self._breakdown_time and step.step >= self._first_breakdown_step:
            self._breakdown_time = time.monotonic() + self.breakdown_seconds
            self._write_breakdown(step)

    def on_validation(self, evaluation: Evaluation) -> None:
        if self._log is not None and not self._has_validated:
            self._has_validated = True
            # Lightning may have made its validation loaders only now.
            with WarnOnError(self.run, "describing the datasets"):
                self._describe_datasets(self.run.trainer.describe()["loaders"])
        self.run.event("validation", **msgspec.structs.asdict(evaluation))

    def _describe(self, run: Run) -> None:
        described = run.trainer.describe()
        self._describe_options(run, described)
        self._describe_datasets(described["loaders"])

    def _describe_options(self, run: Run, described: Mapping[str, Any]) -> None:
        self._overrides = run.plan.overrides
        described = {**described, "options": {**described["options"], **peft_options(run.model)}}
        settings = {
            name: self._redactor.options(described[name]) for name in ("options", "hyperparameters")
        }
        settings = as_used(settings, self._overrides)
        parameters = list(run.model.parameters())
        run.event(
            "options",
            **settings,
            optimizer=facts.optimizer_settings(run.plan.optimizers),
            model=type(run.model).__name__,
            parameters=sum(map(facts.elements, parameters)),
            trained_parameters=sum(facts.elements(p) for p in parameters if p.requires_grad),
        )
        for label, values in zip(("options", "model"), settings.values(), strict=True):
            self._show(label, values)

    def _describe_datasets(self, loaders: Mapping[str, Any]) -> None:
        for dataset in facts.datasets(dict(loaders)):
            if dataset["split"] not in self._splits:
                self._splits.add(dataset["split"])
                self.run.event("dataset", **dataset)
                self._show("dataset", {**dataset, "files": None})

    def _show(self, label: str, values: Any) -> None:
        if self.run.console.shows("verbose") and isinstance(values, dict):
            shown = (f"{name} {v}" for name, v in values.items() if v not in (None, [], {}, ""))
            if text := join(shown):
                self.run.console.print(row(label, text), "verbose")

    def _write_breakdown(self, step: Step) -> None:
        was_split = step.forward_ms is not None
        micro_batches = [
            {
                "forward_ms": _ms(times.get(Part.FORWARD)),
                "backward_ms": _ms(times.get(Part.BACKWARD)),
            }
            for times in micro_batch_times(step)
        ]
        self.run.event(
            "time_breakdown",
            step=step.step,
            step_ms=_ms(step.step_ms),
            data_ms=_ms(step.data_ms),
            micro_batches=micro_batches if was_split else None,
            optimizer_ms=_ms(step.optimizer_ms),
        )


def _without_message(warning: str, error: BaseException) -> str:
    """Remove the message of `error` from a warning, since the message may quote a sample."""
    quote = repr(error) if repr(error) in warning else str(error)
    return warning.replace(quote, describe_error(error)) if quote else warning


def _ms(value: float | None) -> float | None:
    return None if value is None else round(value, 4)
