"""Turns the steps that have reached the host into records, and hands them to the callbacks."""

import math
import threading
from collections import deque

from stepmeter.engine.clock import leads
from stepmeter.engine.hooks import Hooks
from stepmeter.engine.read_back import ReadBack
from stepmeter.engine.run import Run
from stepmeter.engine.scalars import Scalars
from stepmeter.engine.status import Status
from stepmeter.engine.step_sums import Means, StepSums, count_repeats
from stepmeter.records.spikes import RECURRING_STEPS, Spike
from stepmeter.records.types import GENERATION_METRIC, Step
from stepmeter.text import number

_MOST_SPIKE_WARNINGS = 3


class Delivery:
    """Adds each step to the totals, reports a NaN or a spike, and calls `on_step_end`."""

    def __init__(
        self, run: Run, status: Status, hooks: Hooks, scalars: Scalars, read_back: ReadBack
    ) -> None:
        self._run = run
        self._status = status
        self._hooks = hooks
        self._scalars = scalars
        self._clock = read_back.clock
        self._on_gpu = read_back.on_device
        self.arrived: deque[StepSums] = deque()
        self._lock, self._training_thread = threading.RLock(), threading.get_ident()
        self._repeats = count_repeats(
            run.plan.ranks_per_batch,
            run.plan.ranks_per_token,
            source_is_per_sample=not callable(run.counting.source_units),
        )
        # Under a scaler a non-finite norm is an ordinary overflow.
        self._reports_bad_norm = run.plan.scaler is None or not run.plan.scaler.is_enabled()

    def deliver(self) -> None:
        """Another thread does not wait for the training thread, which may be stuck in a hook."""
        if self._lock.acquire(threading.get_ident() == self._training_thread):
            try:
                self._deliver()
            finally:
                self._lock.release()

    def _deliver(self) -> None:
        status, hooks, arrived = self._status, self._hooks, self.arrived
        totals, repeats = status.totals, self._repeats
        while arrived:
            sums = arrived[0]
            spans = self._clock.spans(sums.marks)
            step = sums.to_step(spans, repeats, status.peak_flops, self._on_gpu)
            if self._on_gpu:
                step.leads_ms = leads(sums.marks, spans)
            if status.excluded_steps:
                self._mark_if_excluded(step)
            if sums.scalars:
                step.scalars = self.deliver_scalars(sums.scalars).get(step.step, {})
            # Ctrl-C can land anywhere here, after which the step comes round a second time.
            if step.step > totals.last_step:
                totals.add_step(step)
                self._report_anomalies(step)
            for hook in hooks.passive_step_end:
                hook(step)
            arrived.popleft()
            if hooks.step_end:
                current, self._scalars.step = self._scalars.step, step.step
                for hook in hooks.step_end:
                    hook(step)
                self._scalars.step = current

    def deliver_scalars(self, by_step: dict[int, Means]) -> dict[int, dict[str, float]]:
        delivered = {}
        for step in list(by_step):
            values = delivered[step] = by_step.pop(step).read()
            self._status.metrics.update(values)
            if not self._status.followed_metrics.isdisjoint(values):
                self._status.totals.add_reward(step, values)
                self._status.unchecked_metrics |= values
            for hook in self._hooks.scalars:
                hook(step, values)
        return delivered

    def log_generation(self, step: Step) -> None:
        if step.generation_ms is not None:
            for hook in self._hooks.scalars:
                hook(step.step, {GENERATION_METRIC: round(step.generation_ms, 6)})

    def _mark_if_excluded(self, step: Step) -> None:
        status = self._status
        status.excluded_steps = [each for each in status.excluded_steps if each.stop > step.step]
        step.excluded = any(step.step in each for each in status.excluded_steps)

    def _report_anomalies(self, step: Step) -> None:
        loss, norm = step.loss, step.grad_norm
        for spike in self._status.spike_rule.add(step):
            self._report_spike(spike)
        if loss is not None:
            if not math.isfinite(loss) and self._run.totals.first_non_finite_step == step.step:
                self._run.console.warn(f"the loss is {loss} at step {step.step}")
                self._run.event("non_finite", step=step.step, loss=loss)
        elif norm is not None and not norm < math.inf and self._reports_bad_norm:
            self._reports_bad_norm = False
            self._run.warn(f"the gradient norm is {norm} at step {step.step}")

    def _report_spike(self, spike: Spike) -> None:
        run, (step, name, value, usual) = self._run, spike
        begins_burst = run.totals.add_spike(spike)
        run.event("spike", **spike._asdict(), repeat=not begins_burst)
        if begins_burst and run.totals.spikes <= _MOST_SPIKE_WARNINGS:
            last = run.totals.spikes == _MOST_SPIKE_WARNINGS
            run.console.warn(
                f"{name} spiked to {number(value)} at step {step}, from about {number(usual)}"
                + ("; further spikes go to the event log and the summary" if last else "")
            )
        if (rule := self._status.spike_rule).spikes_recur:
            run.warn_once(
                f"{rule.recurring_spikes:,} of the last {RECURRING_STEPS:,} steps were spikes, so "
                "values as high as theirs now count as normal, and are not reported or skipped"
            )
