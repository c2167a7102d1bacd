"""The hot path: what an adapter calls while a step runs. Nothing here reads the device."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from time import perf_counter, time
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stepmeter.engine.counting import UNKNOWN, count_batch, count_real, padding_id
from stepmeter.engine.delivery import Delivery
from stepmeter.engine.gradients import whole
from stepmeter.engine.learning_rates import LearningRates
from stepmeter.engine.read_back import ReadBack
from stepmeter.engine.run import Run, RunParts
from stepmeter.engine.scalars import as_number
from stepmeter.engine.step_sums import (
    FLOPS,
    LOSS,
    LOSS_WEIGHT,
    NORM_SQUARED,
    NORM_WEIGHT,
    SAMPLES,
    STOP_REQUESTS,
    StepSums,
    Value,
)
from stepmeter.records.types import Part, Update

# Work on a few steps at a time costs less, because it runs from warm caches.
_REFRESH_SECONDS = 0.1
# Holding 700 objects would start Python's garbage collector, whose full pass takes 0.3 s.
_MOST_UNDELIVERED_STEPS = 24
_FLUSH_SECONDS = 0.9
_FORWARD = Part.FORWARD

SumsMark = tuple[list[float], int, int]


class Recorder:
    """Gathers each step's numbers and times, and sends them on their way to the callbacks."""

    def __init__(
        self, run: Run, parts: RunParts, read_back: ReadBack, learning_rates: LearningRates
    ) -> None:
        self.run = run
        self.status = parts.status
        self.hooks = parts.hooks
        self.scalars = parts.scalars
        self.read_back = read_back
        self.delivery = Delivery(run, parts.status, parts.hooks, parts.scalars, read_back)
        self.enter = read_back.clock.enter
        self.current = StepSums()
        self.updated = False
        """Whether an optimizer has stepped since the last row."""
        self._requests = parts.requests
        self.rate = parts.requests.rate
        self.skips = parts.requests.skips
        self._rates = learning_rates
        self._keep = read_back.keep
        self._add = read_back.add
        self._pad_id = padding_id(run.model)
        # On a device the mask itself is read back, and counted where that is cheapest.
        self._count_mask = (lambda mask: mask) if read_back.on_device else count_real
        self._losses: list[Tensor] = []
        counting = run.counting
        self._user_counts = any((counting.samples, counting.units, counting.source_units))
        self._hinted = False
        self._refreshed = self._flushed = 0.0
        self._part_before_pause = Part.OTHER
        self._pause_charged = 0.0

    def begin_step(self) -> None:
        """Safe to call for each micro-batch."""
        status = self.status
        if not status.step_open:
            status.step_open = True
            self._losses = []
            self.scalars.step = status.step + 1
            for hook in self.hooks.step_begin:
                hook(self.run)
            if self.rate.active:
                self._rates.prepare(status.step)

    def begin_batch(self, batch: Any) -> None:
        """Count a micro-batch that is about to go forward."""
        samples, units, positions, rows = count_batch(batch, self._pad_id, self._count_mask)
        source_units: Value = UNKNOWN
        if self._user_counts:
            samples, units, positions, source_units = self._count(batch, samples, units, positions)
            if not rows and type(samples) is float and math.isfinite(samples):
                rows = int(samples)
        if not rows and samples is UNKNOWN and not self._hinted:
            self._hint(batch)
        self.status.batch_size = rows, positions
        for hook in self.hooks.batch_begin:
            hook(batch)
        sums = self.current.sums
        place = SAMPLES
        for count in (samples, units, positions, source_units):
            if type(count) is int or type(count) is float:
                sums[place] += count
            elif isinstance(count, Tensor):
                self._add(self.current, place, count)
            else:
                sums[place] += float(count)
            place += 1
        self.enter(_FORWARD)

    def miss_batch(self) -> None:
        """A micro-batch went forward unseen, so the step's counts and passes are unknown."""
        self.current.sums[SAMPLES:FLOPS] = [UNKNOWN] * (FLOPS - SAMPLES)
        self.current.split = False
        self.status.flops.append(UNKNOWN)
        self.run.warn_once(
            "cannot see the batch that this trainer computes its loss on, so the counts stay "
            "blank and its forward pass is counted as generation. Call the model that "
            "training_step is given, or return the batch from _prepare_inputs."
        )

    @property
    def part(self) -> Part:
        """What the time is being charged to."""
        part: Part = self.read_back.clock.marks[-1][0]
        return part

    def rename_part(self, part: Part) -> None:
        """The time since the last mark turns out to belong to `part`."""
        marks = self.read_back.clock.marks
        marks[-1] = (part, *marks[-1][1:])

    def note_generation(self) -> None:
        """The trainer generates what it trains on. Safe to call again."""
        if self.delivery.log_generation not in self.hooks.passive_step_end:
            self.hooks.passive_step_end = [
                *self.hooks.passive_step_end,
                self.delivery.log_generation,
            ]
            self.run.event("generation")

    def show_reward(self) -> None:
        """Deliver a reward that was logged after its step, since the next may be minutes away."""
        self.delivery.deliver()
        self.deliver_loose_scalars()
        self._refresh(time())

    def mark_sums(self) -> SumsMark:
        """For `return_to`, in case the next micro-batch turns out not to be trained on."""
        return self.current.sums.copy(), len(self.current.held), len(self.status.flops)

    def return_to(self, mark: SumsMark) -> None:
        self.current.sums, held, flops = mark
        del self.current.held[held:], self.status.flops[flops:]

    def add_loss(self, loss: Tensor, is_share: bool = False) -> None:
        """A step's loss is the mean of its losses. A share is added to the one before it."""
        sums = self.current.sums
        if type(loss) is not Tensor:
            loss = whole(loss.detach())
        if self.read_back.on_device:
            self._add(self.current, LOSS, loss)
        else:
            sums[LOSS] += loss.item()
        if not (is_share and sums[LOSS_WEIGHT]):
            sums[LOSS_WEIGHT] += 1.0
        if self.hooks.before_update:
            self._losses.append(loss.detach())

    def add_outputs(self, batch: Any, outputs: Any) -> None:
        if isinstance(outputs, dict) and len(outputs) > 1 and not self.status.validating:
            self.scalars.record_outputs(outputs)
        for hook in self.hooks.batch_outputs:
            hook(batch, outputs)

    def before_update(
        self,
        optimizer: Optimizer,
        grad_norm: Value | None,
        all_norms: Mapping[Optimizer, Value | None] | None = None,
    ) -> None:
        """`grad_norm` is unscaled and from before clipping."""
        current = self.current
        if self.rate.active:
            self._rates.scale(optimizer)
        if current.lr is None or optimizer is self.status.plan.optimizers[0]:
            # Lightning stands in an optimizer without groups for a module that has none.
            rate = groups[0].get("lr") if (groups := optimizer.param_groups) else None
            if type(rate) is not float and isinstance(rate, Tensor):
                rate = self._keep(rate)
            current.lr = rate
        if grad_norm is not None:
            if type(grad_norm) is not float and isinstance(grad_norm, Tensor):
                self._add(current, NORM_SQUARED, grad_norm)
            else:
                current.sums[NORM_SQUARED] += grad_norm * grad_norm
            current.sums[NORM_WEIGHT] = 1.0
        if self.hooks.before_update:
            update = Update(optimizer, self._losses, grad_norm, all_norms)
            for hook in self.hooks.before_update:
                hook(update)

    def after_update(self, optimizer: Optimizer) -> None:
        self.updated = True
        if self.rate.active:
            self._rates.restore(optimizer)
        for hook in self.hooks.after_update:
            hook(self.run)

    def end_step(self) -> None:
        """Close the row if an optimizer has stepped. Safe to call at any time."""
        if not self.updated:
            return
        status, current, read_back = self.status, self.current, self.read_back
        for hook in self.hooks.step_close:
            hook(self.run)
        if status.flops:
            self._add_flops()
        else:
            current.sums[FLOPS] = UNKNOWN
        current.step = step = self.scalars.step
        current.epoch = status.epoch
        current.time = now = time()
        current.scalars = self.scalars.take(step) if self.scalars.by_step else None
        if read_back.lag:
            self._send(current)
        else:
            current.marks = read_back.clock.cut()
            self.delivery.arrived.append(current)
        status.step = step
        self.updated = status.step_open = False
        self.current = StepSums()
        if self.rate.active:
            self._rates.restore()
        if self.hooks.step_end or len(self.delivery.arrived) >= _MOST_UNDELIVERED_STEPS:
            self.delivery.deliver()
        if not 0 <= now - self._refreshed < _REFRESH_SECONDS:
            self._refresh(now)

    def abandon_step(self) -> None:
        """The trainer threw away the gradients of the micro-batches since the last step."""
        status = self.status
        if status.step_open:
            for hook in self.hooks.step_close:
                hook(self.run)
            self.scalars.by_step.pop(self.scalars.step, None)
            self.scalars.step = status.step
            status.step_open, status.flops = False, []
            self.current = StepSums()
            self._rates.restore()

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

    def deliver_loose_scalars(self) -> None:
        """Those recorded since the last step, which would otherwise travel with the next."""
        if loose := self.scalars.take(self.status.step):
            self.read_back.wait_for_device()
            self.delivery.deliver_scalars(loose)

    def receive(self) -> None:
        """Wait for the oldest step that is in flight."""
        arrived = self.read_back.receive()
        self.delivery.arrived.append(arrived)
        stops, saves, others = arrived.sums[STOP_REQUESTS:]
        if stops or saves or others:
            self._requests.count_votes(stops or self._requests.agreed_stop, saves, others)

    def flush(self, wait: bool) -> None:
        status = self.status
        if status.directory is not None:
            if status.step > status.first_step:
                status.directory.take_over()
            status.directory.flush(wait)

    def begin_pause(self, account: str) -> None:
        """Drain, and charge the time until `end_pause` to `account` instead of a step.

        Pauses nest, and each moment goes to the innermost one.
        """
        pauses = self.status.pauses
        if not pauses:
            self.end_step()
            self._part_before_pause = self.part
            self.enter(Part.PAUSE)
        self.drain()
        self.charge_pause()
        pauses.append(account)

    def end_pause(self) -> None:
        self.charge_pause()
        self.status.pauses.pop()
        if not self.status.pauses:
            self.enter(self._part_before_pause)

    @contextlib.contextmanager
    def paused(self, account: str) -> Iterator[None]:
        self.begin_pause(account)
        try:
            yield
        finally:
            self.end_pause()

    def charge_pause(self) -> None:
        """Add the pause's time so far to the time breakdown."""
        status, now = self.status, perf_counter()
        if status.pauses:
            status.totals.seconds[status.pauses[-1]] += now - self._pause_charged
        self._pause_charged = status.checked_in = now

    def _refresh(self, now: float) -> None:
        self._refreshed = now
        self.delivery.deliver()
        for hook in self.hooks.refresh:
            hook()
        if not 0 <= now - self._flushed < _FLUSH_SECONDS:
            self._flushed = now
            self.flush(wait=False)

    def _send(self, current: StepSums) -> None:
        status, read_back = self.status, self.read_back
        if status.plan.world_size > 1:
            current.sums[STOP_REQUESTS:] = self._requests.take_votes()
        read_back.send(current)
        # From here an interrupt must not make `end_step` send the step again.
        status.step, self.updated = current.step, False
        if len(read_back.in_flight) > read_back.lag:
            self.receive()

    def _add_flops(self) -> None:
        counts, self.status.flops = self.status.flops, []
        for flops in counts:
            if isinstance(flops, Tensor):
                self._add(self.current, FLOPS, flops)
            else:
                self.current.sums[FLOPS] += flops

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
