"""The hot path: what an adapter calls while a step runs. Nothing here reads the device."""

import math
from time import time
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stepmeter.engine import step_sums as places
from stepmeter.engine.counting import UNKNOWN, count_batch, count_real, padding_id
from stepmeter.engine.delivery import Delivery
from stepmeter.engine.read_back import ReadBack
from stepmeter.engine.run import Run
from stepmeter.engine.scalars import Scalars, as_number
from stepmeter.engine.step_sums import (
    LOSS,
    LOSS_WEIGHT,
    NORM_SQUARED,
    NORM_WEIGHT,
    SAMPLES,
    StepSums,
    Value,
)
from stepmeter.records.types import Part, Update

# Work on a few steps at a time costs less, because it runs from warm caches.
_REFRESH_SECONDS = 0.1
_FLUSH_SECONDS = 0.9
_FORWARD = Part.FORWARD


class Recorder:
    def __init__(self, run: Run, read_back: ReadBack, scalars: Scalars) -> None:
        self.run = run
        self.read_back = read_back
        self.scalars = scalars
        self.delivery = Delivery(run, scalars, read_back)
        self.enter = read_back.clock.enter
        self.tally = StepSums()
        self.step_open = False
        self.updated = False
        """Whether an optimizer has stepped since the last row."""
        self.stop_agreed = False
        self.save_agreed = False
        self._hooks = run.hooks
        self._keep = read_back.keep
        self._pad_id = padding_id(run.model)
        self._add = read_back.add
        # On a device the read_back takes the mask itself, and counts it where that is cheapest.
        self._count_mask = (lambda mask: mask) if read_back.on_device else count_real
        self._losses: list[Tensor] = []
        counting = run.counting
        self._user_counts = any((counting.samples, counting.units, counting.source_units))
        self._hinted = False
        self._refreshed = self._flushed = 0.0
        self.first_step = 0
        """The steps that were done before this launch."""

    def begin_step(self) -> None:
        """Safe to call for each micro-batch."""
        if not self.step_open:
            run = self.run
            self.step_open = True
            self._losses = []
            self.scalars.step = run.step + 1
            for hook in self._hooks.step_begin:
                hook(run)
            if run.rates.active:
                run.rates.prepare(run.step)

    def begin_batch(self, batch: Any) -> None:
        """Count a micro-batch that is about to go forward."""
        samples, units, positions, rows = count_batch(batch, self._pad_id, self._count_mask)
        source_units: Value = UNKNOWN
        if self._user_counts:
            samples, units, positions, source_units = self._count(batch, samples, units, positions)
        if not rows and samples is UNKNOWN and not self._hinted:
            self._hint(batch)
        for hook in self._hooks.batch_begin:
            hook(batch)
        flops = None
        if (count_flops := self.run.count_flops) is not None:
            flops = count_flops(rows, int(positions) if positions == positions else 0, batch)
        sums = self.tally.sums
        place = SAMPLES
        for count in (samples, units, positions, source_units, UNKNOWN if flops is None else flops):
            if type(count) is int or type(count) is float:
                sums[place] += count
            elif isinstance(count, Tensor):
                self._add(self.tally, place, count)
            else:
                sums[place] += float(count)
            place += 1
        self.enter(_FORWARD)

    def add_loss(self, loss: Tensor, weight: float = 1.0) -> None:
        """A step's loss is the sum of its losses over the sum of their weights."""
        tally = self.tally
        if self.read_back.on_device:
            self._add(tally, LOSS, loss)
        else:
            tally.sums[LOSS] += loss.item()
        tally.sums[LOSS_WEIGHT] += weight
        if self._hooks.before_update:
            self._losses.append(loss.detach())

    def add_outputs(self, batch: Any, outputs: Any) -> None:
        if isinstance(outputs, dict) and len(outputs) > 1 and not self.run.validating:
            self.scalars.record_outputs(outputs)
        for hook in self._hooks.batch_outputs:
            hook(batch, outputs)

    def before_update(self, optimizer: Optimizer, grad_norm: Value | None) -> None:
        """`grad_norm` is unscaled and from before clipping."""
        tally = self.tally
        if self.run.rates.active:
            self.run.rates.scale(optimizer)
        if tally.lr is None or optimizer is self.run.plan.optimizers[0]:
            rate = optimizer.param_groups[0].get("lr")
            if type(rate) is not float and isinstance(rate, Tensor):
                rate = self._keep(rate)
            tally.lr = rate
        if grad_norm is not None:
            if type(grad_norm) is not float and isinstance(grad_norm, Tensor):
                self._add(tally, NORM_SQUARED, grad_norm)
            else:
                tally.sums[NORM_SQUARED] += grad_norm * grad_norm
            tally.sums[NORM_WEIGHT] = 1.0
        if self._hooks.before_update:
            update = Update(optimizer, self._losses, grad_norm)
            for hook in self._hooks.before_update:
                hook(update)

    def after_update(self, optimizer: Optimizer) -> None:
        self.updated = True
        run = self.run
        if run.rates.active:
            run.rates.restore(optimizer)
        for hook in self._hooks.after_update:
            hook(run)

    def end_step(self) -> None:
        """Close the row if an optimizer has stepped. Safe to call at any time."""
        if not self.updated:
            return
        run, tally, read_back = self.run, self.tally, self.read_back
        if run.take_flops is not None:
            for flops in run.take_flops():
                if isinstance(flops, float):
                    tally.sums[places.FLOPS] += flops
                else:
                    self._add(tally, places.FLOPS, flops)
        tally.step = step = self.scalars.step
        tally.epoch = run.epoch
        tally.time = now = time()
        tally.scalars = self.scalars.take(step) if self.scalars.by_step else None
        if read_back.lag:
            self._send(tally)
        else:
            tally.marks = read_back.clock.cut()
            self.delivery.arrived.append(tally)
        run.step = step
        self.updated = self.step_open = False
        self.tally = StepSums()
        if run.rates.active:
            run.rates.restore()
        if self._hooks.step_end:
            self.delivery.deliver()
        if not 0 <= now - self._refreshed < _REFRESH_SECONDS:
            self.refresh(now)

    def abandon_step(self) -> None:
        """The trainer threw away the gradients of the micro-batches since the last step."""
        if self.step_open:
            if self.run.take_flops is not None:
                self.run.take_flops()
            self.scalars.by_step.pop(self.scalars.step, None)
            self.scalars.step = self.run.step
            self.step_open = False
            self.tally = StepSums()
            self.run.rates.restore()

    def refresh(self, now: float) -> None:
        self._refreshed = now
        self.delivery.deliver()
        for hook in self._hooks.refresh:
            hook()
        if not 0 <= now - self._flushed < _FLUSH_SECONDS:
            self._flushed = now
            self.flush(wait=False)

    def drain(self) -> None:
        """Wait for the device, and deliver and flush every completed step."""
        self.deliver_all()
        self.flush(wait=True)

    def deliver_all(self) -> None:
        self.end_step()
        while self.read_back.in_flight:
            self.receive()
        self.delivery.deliver()
        self.deliver_loose_scalars()

    def flush(self, wait: bool) -> None:
        if (directory := self.run.directory) is not None:
            if self.run.step > self.first_step:
                directory.take_over()
            directory.flush(wait)

    def deliver_loose_scalars(self) -> None:
        """Those recorded since the last step, which would otherwise travel with the next."""
        if loose := self.scalars.take(self.run.step):
            self.read_back.wait_for_device()
            self.delivery.deliver_scalars(loose)

    def receive(self) -> None:
        tally = self.read_back.receive()
        self.delivery.arrived.append(tally)
        if tally.sums[places.STOP_VOTES]:
            self.stop_agreed = True
        if tally.sums[places.SAVE_VOTES]:
            self.save_agreed = True

    def _send(self, tally: StepSums) -> None:
        run, read_back = self.run, self.read_back
        if run.plan.world_size > 1:
            tally.sums[places.STOP_VOTES] = float(bool(run.stop_reasons))
            if run.save_wanted:
                run.save_wanted = False
                tally.sums[places.SAVE_VOTES] = 1.0
        read_back.send(tally)
        # From here an interrupt must not make `end_step` send the step again.
        run.step, self.updated = tally.step, False
        if len(read_back.in_flight) > read_back.lag:
            self.receive()

    def _count(
        self, batch: Any, samples: Value, units: Value, positions: float
    ) -> tuple[Value, Value, float, Value]:
        counting = self.run.counting
        if counting.samples is not None:
            samples = _one_number("samples", counting.samples(batch))
        if counting.units is not None:
            units = _one_number("units", counting.units(batch))
            # Positions of another kind than the user's units say nothing about padding.
            if counting.unit != "token":
                positions = math.nan
        source = counting.source_units
        if callable(source):
            return samples, units, positions, _one_number("source_units", source(batch))
        return samples, units, positions, UNKNOWN if source is None else samples * source

    def _hint(self, batch: Any) -> None:
        self._hinted = True
        if self.run.counting.samples is None:
            self.run.warn(
                f"cannot count the samples in a batch of type {type(batch).__name__}, so those "
                "columns stay blank. Pass Monitor(samples=lambda batch: ...)."
            )


def _one_number(name: str, count: Any) -> Value:
    if isinstance(count, Tensor) and count.numel() == 1:
        return count.reshape(())
    return as_number(f"{name}(batch)", count)
