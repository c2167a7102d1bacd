"""Checks each update, and skips it if the loss or gradient norm is non-finite or a spike.

An ordinary optimizer has its gradients dropped, which takes one GPU sync. A fused one is given a
flag on the device, which reaches the host with the step's metrics.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stepmeter.engine.callback import Callback
from stepmeter.engine.gradients import gradient_norm
from stepmeter.engine.recorder import Recorder
from stepmeter.engine.run import Run
from stepmeter.engine.skipping.foresight import Foresight
from stepmeter.engine.skipping.fused import FusedOptimizers, unwrapped
from stepmeter.engine.skipping.statistics import RunningStatistics
from stepmeter.engine.skipping.verdict import DeviceChecks, Terms, device_values, read_values
from stepmeter.engine.step_sums import LOSS, LOSS_WEIGHT, Value
from stepmeter.records.spikes import Limits
from stepmeter.records.types import Ending, Step, Update

_NO_LIMITS = Limits()


@dataclass(slots=True)
class _Verdict:
    """The decision on one update, or on several that were judged together."""

    skips: bool = False
    is_fault: bool = False
    flag: Tensor | None = None
    """The value of `skips` while it is on the device. `fault_flag` is the same for `is_fault`."""
    fault_flag: Tensor | None = None
    slot: Tensor | None = None
    """Will hold the two flags when the step has arrived."""
    own_losses: Sequence[Value] = ()


_PASSES = _Verdict()


class Skipper(Callback):
    """The engine adds it after all other callbacks, if one has called `Run.request_skips`."""

    def __init__(self, recorder: Recorder) -> None:
        plan = recorder.run.plan
        self._recorder, self._request = recorder, recorder.skips
        self._queue = recorder.read_back.queue
        self._scaler = plan.scaler if plan.scaler and plan.scaler.is_enabled() else None
        if any(hasattr(unwrapped(each), "fused_backward") for each in plan.optimizers):
            self._request.refuse_updates_in_backward()
        # Without a queue the host has the numbers at once, and DeepSpeed updates in its own way.
        optimizers = () if self._queue is None or plan.deepspeed else plan.optimizers
        self._fused = FusedOptimizers(optimizers, self._scaler is not None)
        # Flags from the device and spike limits both need each step as soon as it has arrived.
        vars(self)["passive"] = not (self._fused.take_flags or self._request.spikes)
        self._statistics = RunningStatistics(plan.model)
        self._foresight = Foresight()
        self._steps: dict[int, list[_Verdict]] = {}
        """The verdicts on the updates of each step that has not arrived yet."""
        self._free_slots: list[Tensor] = []
        self.is_after_error = False
        """Whether the run is ending, so that other ranks may have gone."""
        self.has_raised_late = False
        """Whether steps were counted after a fault that ends the run."""

    def on_step_begin(self, run: Run) -> None:
        self._statistics.save()
        self._foresight.begin_step()

    def on_before_update(self, update: Update) -> None:
        run = self.run
        if run.updates_in_backward:
            self._request.refuse_updates_in_backward()
        step = run.step + 1
        earlier = self._steps.get(step, [])
        on_device = self._fused.can_skip(update.optimizer)
        if self._foresight.add(update) or not earlier:
            verdict = self._judge(update, step, on_device, earlier[-1] if earlier else _PASSES)
        elif (verdict := earlier[-1]).flag is not None and not on_device:
            verdict = self._judge(update, step, on_device, verdict)
        self._steps[step] = [*earlier, verdict]
        if verdict.flag is not None:
            self._fused.set_flag(update.optimizer, verdict.flag)
        elif verdict.skips:
            self._drop_gradients(update)

    def on_after_update(self, run: Run) -> None:
        self._fused.clear_flag()

    def on_step_close(self, run: Run) -> None:
        self._foresight.end_step()

    def on_step_end(self, step: Step) -> None:
        updates = self._steps.pop(step.step, [])
        if self.passive and not (updates and updates[-1].skips):
            return
        late = [verdict for verdict in updates if verdict.flag is not None]
        for verdict in late:
            self._read_flags(verdict)
        skipped = sum(verdict.skips for verdict in updates)
        is_fault = any(verdict.is_fault for verdict in updates)
        if skipped:
            self._write_event(step, is_fault, skipped, len(updates))
        if self.has_raised_late:
            return
        if late:
            self.has_raised_late = True
            self._report(step.step, is_fault, None if self.is_after_error else late[-1].own_losses)
            self.has_raised_late = False
        if self._request.spikes is not None:
            self._request.spikes(step, 0 < skipped == len(updates))
        if is_fault:
            what = f"its {_cause_of_fault(step)} is not finite"
            self.run.console.warn(f"skipped the update of step {step.step}: {what}")

    def on_train_end(self, ending: Ending) -> None:
        self._fused.close()

    def _judge(self, update: Update, step: int, on_device: bool, earlier: _Verdict) -> _Verdict:
        """`earlier` is the step's verdict so far, whose fault holds for all later updates."""
        run, request, sums = self.run, self._request, self._recorder.current.sums
        norms = self._foresight.norms
        limits = run.spike_rule.limits(step, run.epoch) if request.spikes else _NO_LIMITS
        if not self._foresight.has_whole_loss:
            limits = limits._replace(loss=math.inf)
        if request.faults is None and limits == _NO_LIMITS:
            return _PASSES
        # If no gradient norm is logged, check this rank's own gradients for non-finite values.
        is_blank = request.faults is not None and update.grad_norm is None
        if is_blank and (own := gradient_norm(update.optimizer)) is not None:
            norms, limits = [*norms, own], limits._replace(grad_norm=math.inf)
        terms = Terms(sums[LOSS], update.losses, sums[LOSS_WEIGHT], norms)
        judge = self._judge_on_device if on_device else self._judge_on_host
        return judge(terms, limits, step, earlier)

    def _judge_on_host(
        self, terms: Terms, limits: Limits, step: int, earlier: _Verdict
    ) -> _Verdict:
        recorder = self._recorder
        if self._fused.take_flags and self._fault_flags(step):
            # The optimizer no longer accepts flags, and earlier faults must be reported first.
            while recorder.read_back.in_flight:
                recorder.receive()
            recorder.delivery.deliver()
        loss, norm = read_values(terms, self._queue, self.run.ranks)
        is_fault = self._request.faults is not None and (
            earlier.is_fault
            or not math.isfinite(loss)
            or not (math.isfinite(norm) or self._expects_overflows())
        )
        self._report(step, is_fault, terms.losses)
        if not (is_fault or limits.are_exceeded(loss, norm)):
            return _PASSES
        self._statistics.restore()
        return _Verdict(True, is_fault)

    def _judge_on_device(
        self, terms: Terms, limits: Limits, step: int, earlier: _Verdict
    ) -> _Verdict:
        assert self._queue is not None
        values, own_loss = device_values(terms, self._queue, self.run.ranks)
        checks = DeviceChecks(values)
        if self._request.faults is None:
            skips = is_fault = checks.is_spike(limits)
        else:
            is_fault = checks.is_fault(self._scaler and self._scaler._get_scale_async())
            for held in (self._has_failed(step), earlier.fault_flag):
                is_fault = is_fault if held is None else is_fault | held
            skips = is_fault if limits == _NO_LIMITS else is_fault | checks.is_spike(limits)
        self._statistics.restore_if(skips)
        flags = torch.stack((skips, is_fault)).float()
        free = self._free_slots
        slot = free.pop() if free else self._queue.new_slot(2, torch.float32)
        self._queue.download(flags, slot)
        own_losses = terms.host_loss, own_loss
        return _Verdict(flag=flags[0], fault_flag=is_fault, slot=slot, own_losses=own_losses)

    def _read_flags(self, verdict: _Verdict) -> None:
        if (slot := verdict.slot) is not None:
            verdict.skips, is_fault = map(bool, slot.tolist())
            verdict.is_fault = is_fault and self._request.faults is not None
            verdict.slot = None
            self._free_slots.append(slot)

    def _has_failed(self, step: int) -> Tensor | None:
        """A device flag for whether the steps in flight have used up the allowed skips.

        If it is set, no later update may be applied. The result is `None` if too few are in flight.
        """
        assert self._request.faults is not None
        flags = self._fault_flags(step)
        for count in range(1, len(flags) + 1):
            if count > self._request.faults.skips_left(step - count):
                return functools.reduce(operator.and_, flags[-count:])
        return None

    def _fault_flags(self, before: int) -> list[Tensor]:
        latest = (each[-1] for step, each in self._steps.items() if step < before)
        return [verdict.fault_flag for verdict in latest if verdict.fault_flag is not None]

    def _report(self, step: int, is_fault: bool, losses: Sequence[Value] | None) -> None:
        if self._request.faults is not None:
            try:
                self._request.faults.report(step, is_fault, losses)
            except BaseException:
                # The search for the cause has run the model again.
                self._statistics.restore()
                raise

    def _expects_overflows(self) -> bool:
        if self._scaler is not None:
            return bool(self._scaler.get_scale() > 1)
        deepspeed = self.run.plan.deepspeed
        return deepspeed is not None and deepspeed.expects_overflows

    def _drop_gradients(self, update: Update) -> None:
        optimizer = update.optimizer
        if self._scaler is not None:
            norm = gradient_norm(optimizer) if update.grad_norm is None else update.grad_norm
            if not math.isfinite(self.run.ranks.total(0.0 if norm is None else norm)):
                # The scaler skips this update itself, but only if it sees the gradients.
                return
            # The scaler refuses to step unless it has checked some gradients for inf.
            with contextlib.suppress(RuntimeError):
                self._scaler.unscale_(unwrapped(optimizer))
        optimizer.zero_grad(set_to_none=True)

    def _write_event(self, step: Step, is_fault: bool, skipped: int, updates: int) -> None:
        run, burst = self.run, self.run.totals.bursts.latest
        cause = "error" if self.has_raised_late else _cause_of_fault(step) if is_fault else "spike"
        fields = {} if skipped == updates else {"skipped": skipped, "updates": updates}
        if cause == "spike":
            fields["repeat"] = burst is not None and burst.first_step < burst.last_step == step.step
        run.event("skip", step=step.step, cause=cause, **fields)
        run.record_summary(skipped_steps=run.totals.skipped_steps + 1)


def _cause_of_fault(step: Step) -> str:
    return "gradient" if step.loss is None or math.isfinite(step.loss) else "loss"
