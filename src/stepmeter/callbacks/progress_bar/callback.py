"""Shows the run while it goes."""

import time
from collections.abc import Mapping
from typing import Any

from stepmeter.callbacks.progress_bar.views import Field, LineView, LiveView, choose_view
from stepmeter.checks import Seconds, check_seconds
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.totals import Work
from stepmeter.records.types import Ending, Epoch, Evaluation, Step
from stepmeter.text import clock_time, how_to_resume, milliseconds, number, printable, rate

# When the terminal is narrow, the fields with the highest number are dropped first.
_ALWAYS, _IMPORTANT, _USEFUL, _EXTRA = range(4)
_MOST_METRICS = 12


class ProgressBar(Callback):
    """Show a progress bar in a terminal or notebook, and an occasional plain line in a job log.

    It is a default callback, and is disabled if you turned the trainer's bar off or chose another
    one.

    Args:
        line_seconds: The time between lines when the output is not a terminal.

    Example:
        ```python
        bar = sm.ProgressBar(line_seconds=60)
        ```
    """

    optional = True
    passive = True
    run_attributes = ("_view",)

    _view: LiveView | LineView | None = None

    def __init__(self, line_seconds: Seconds = 10.0) -> None:
        self.line_seconds = check_seconds("line_seconds", line_seconds)

    def on_train_begin(self, run: Run) -> None:
        self._view = None
        if run.plan.wants_bar and run.console.shows("default"):
            self._view = choose_view(run.console, self.line_seconds)
        if run.plan.checkpoint is not None and run.step:
            run.console.print(f"Resuming after step {run.step} from {run.plan.checkpoint}")
        self._began = time.monotonic()
        self._phase: Mapping[str, Any] | None = None
        self._latest: Step | None = None
        self._shown_reward_step: int | None = None
        self._second_step = run.first_step + 2
        self._baseline = self._after_first = self._work()
        self._paused_before = self.run.totals.paused_seconds + run.plan.preview_seconds
        self._pause_per_step = self._paused = 0.0

    def on_step_end(self, step: Step) -> None:
        # Leave the first step out of throughput and ETA, since it includes warm-up and compilation.
        if step.step <= self._second_step:
            self._baseline, self._after_first = self._after_first, self._work()
        self._latest = step

    def on_event(self, event: Mapping[str, Any]) -> None:
        if event["kind"] == "phase":
            self._phase = event

    def on_refresh(self) -> None:
        run = self.run
        paused = self.run.totals.paused_seconds - self._paused_before
        if paused != self._paused and run.step > run.first_step and not run.validating:
            # The mean time per step spent on validations and saves, updated after each of them.
            self._paused, self._pause_per_step = paused, paused / (run.step - run.first_step)
        if self._view is None or self._latest is None:
            return
        # A trainer logs a reward just after the redraw for its step.
        reward_step = run.totals.reward.last_step if run.totals.reward else None
        is_news = isinstance(self._view, LiveView) and reward_step != self._shown_reward_step
        if is_news or self._view.is_due():
            self._shown_reward_step = reward_step
            self._view.show(self._fields(self._latest), self._fraction())

    def on_validation(self, evaluation: Evaluation) -> None:
        if isinstance(self._view, LiveView) and self._latest is not None:
            self._view.show(self._fields(self._latest), self._fraction())

    def on_epoch_end(self, epoch: Epoch) -> None:
        self._close(final=not epoch.complete or epoch.step == self.run.total_steps)

    def on_train_end(self, ending: Ending) -> None:
        try:
            self._close(final=True)
            if ending.cause == "paused" and self._view is not None:
                self.run.console.print(f"Paused. To resume, {how_to_resume(self.run.step)}.")
        finally:
            self._view = None

    def _close(self, final: bool) -> None:
        if self._view is not None and self._latest is not None:
            fields = self._fields(self._latest, goes_on=not final)
            closed = self._view.close(fields, self._fraction(), final)
            self._latest = None if closed else self._latest

    def _fraction(self) -> float | None:
        total = self.run.total_steps
        return min(self.run.totals.last_step / total, 1.0) if total else None

    def _fields(self, step: Step, goes_on: bool = True) -> list[Field]:
        run = self.run
        steps, samples, units, source_units = [
            Work(now.amount - then.amount, now.wall_ms - then.wall_ms).wall_rate
            for now, then in zip(self._work(), self._baseline, strict=True)
        ]
        fields: list[tuple[int, str | None]] = [
            (_IMPORTANT, f"epoch {_of(step.epoch, run.plan.total_epochs)}"),
            (_ALWAYS, f"step {_of(step.step, run.total_steps)}"),
        ]
        if (reward := run.totals.reward) is not None:
            fields.append((_ALWAYS, f"reward {number(reward.last)}"))
        if (phase := self._phase) is not None and step.step >= phase["first_step"]:
            place = _of(step.step - phase["first_step"] + 1, phase["steps"])
            fields.append((_IMPORTANT, f"{phase['name']} {place}"))
        if run.validating:
            fields.append((_ALWAYS, f"validating {_of(*run.validation_batches)}"))
        fields += [
            (_USEFUL, clock_time(time.monotonic() - self._began)),
            (_IMPORTANT, self._eta(step.step, steps) if goes_on else None),
            (_USEFUL, f"{milliseconds(1e3 / steps)} ms/step" if steps else None),
            (_EXTRA if units else _IMPORTANT, rate(samples, "sample")),
            (_IMPORTANT, rate(units, run.counting.unit)),
            (_EXTRA, rate(source_units, run.counting.source_unit)),
            (
                _USEFUL if reward else _ALWAYS,
                None if step.loss is None else f"loss {number(step.loss)}",
            ),
            (_USEFUL, None if step.mfu is None else f"MFU {step.mfu:.1%}"),
        ]
        metrics = run.metrics
        fields += [
            (_ALWAYS, f"{name} {number(metrics[name])}")
            for name in run.bar_metrics[:_MOST_METRICS]
            if name in metrics
            and (name != "loss" or step.loss is None)
            and (reward is None or name != reward.name)
        ]
        return [Field(rank, printable(text)) for rank, text in fields if text]

    def _eta(self, step: int, steps_per_second: float | None) -> str | None:
        run, total = self.run, self.run.total_steps
        if (
            not total
            or not steps_per_second
            or step >= total
            or (run.stop_reasons and run.may_stop)
        ):
            return None
        return f"ETA {clock_time((total - step) * (1 / steps_per_second + self._pause_per_step))}"

    def _work(self) -> list[Work]:
        totals = self.run.totals
        kinds = (totals.steps, totals.samples, totals.units, totals.source_units)
        return [Work(work.amount, work.wall_ms) for work in kinds]


def _of(count: int, total: int | None) -> str:
    return f"{count}/{total}" if total else str(count)
