"""Sums each step's numbers over the ranks and reads them from the device, at a fixed lag.

A step is read when `LAG` newer ones have been sent, never when it happens to be ready:
otherwise ranks would act on the same step at different times.
"""

import time
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepmeter.engine.clock import EventClock, HostClock
from stepmeter.engine.counting import count_real
from stepmeter.engine.device import Queue
from stepmeter.engine.ranks import Ranks
from stepmeter.engine.step_sums import NORM_SQUARED, UNITS, Keep, StepSums, Value
from stepmeter.records.types import LAG

# Up to here a mask is cheaper to copy whole than to count on the device, which takes 3 kernels.
_MOST_MASK_POSITIONS = 1 << 15


class _InFlight(NamedTuple):
    step: StepSums
    summed: Tensor | None
    """Will hold the step's sums over all ranks."""
    is_ready: Any
    wait: Any


class _PinnedRing:
    """Pinned memory with one slot for each step in flight, and a cell for each of its values.

    A value is copied as it is, at once. That launches no kernel, which would cost the host more
    than the copy, and it is safe from whatever writes to the value later.
    """

    def __init__(self, queue: Queue, slots: int) -> None:
        self._queue = queue
        self._slots: list[list[Tensor]] = [[] for _ in range(slots)]
        self._cells = self._slots[0]
        self.used = 0

    def fetch(self, value: Tensor) -> Tensor:
        """Start copying `value` to a pinned cell, and return the cell.

        The cell is valid from when the device has made the copy until its slot is reused.
        """
        cells, place = self._cells, self.used
        self.used += 1
        cell = cells[place] if place < len(cells) else None
        if cell is None or cell.dtype is not value.dtype or cell.shape != value.shape:
            # A cell made in inference mode would refuse writes outside it.
            with torch.inference_mode(False):
                cell = self._queue.new_slot(value.numel(), value.dtype).view(value.shape)
            cells[place : place + 1] = [cell]
        self._queue.download(value, cell)
        return cell

    def turn(self) -> None:
        self._slots.append(self._slots.pop(0))
        self._cells, self.used = self._slots[0], 0


class ReadBack:
    """Owns the clock, and the steps whose numbers are still on their way to the host."""

    def __init__(self, queue: Queue | None, ranks: Ranks) -> None:
        self.clock = HostClock() if queue is None else EventClock(queue)
        self.on_device = queue is not None
        self.lag = LAG if self.on_device or ranks.world_size > 1 else 0
        self.in_flight: deque[_InFlight] = deque()
        self.keep: Keep = Tensor.item
        """Gives a float, or a host tensor that is valid when the step has arrived."""
        self.queue = queue
        self._ranks = ranks
        self._shared = ranks.world_size > 1
        if queue is not None:
            self._ring = _PinnedRing(queue, LAG + 1)
            self.keep = self._fetch

    def add(self, step: StepSums, place: int, value: Tensor) -> None:
        """Add a loss, a count, a mask's real positions or a norm's square to its sum."""
        if self.queue is None or (remote := self.queue.own(value)) is None:
            step.sums[place] += _amount(place, value)
        elif self._shared:
            amount = torch.count_nonzero(remote) if _is_mask(place, remote) else remote.reshape(())
            amount = amount.to(torch.float64, copy=True)
            step.held.append((place, amount.square_() if place == NORM_SQUARED else amount))
        else:
            if _is_mask(place, remote) and remote.numel() > _MOST_MASK_POSITIONS:
                remote = torch.count_nonzero(remote)
            step.held.append((place, self._ring.fetch(remote)))

    def send(self, step: StepSums) -> None:
        """End the step's timing, and start reducing its metrics and copying them to the host."""
        if self.queue is None:
            step.marks = self.clock.cut()
            vector = self._ranks.tensor(step.sums)
            work = self._ranks.start_sum(vector)
            self.in_flight.append(_InFlight(step, vector, work.is_completed, work.wait))
            return
        summed = self._ring.fetch(self._sum_over_ranks(self.queue, step)) if self._shared else None
        step.marks = self.clock.cut()
        last_event = step.marks[-1][2]
        self.in_flight.append(_InFlight(step, summed, last_event.query, last_event.synchronize))
        self._ring.turn()

    def receive(self) -> StepSums:
        step, summed, _, wait = self.in_flight[0]
        wait()
        if summed is not None:
            step.sums = summed.tolist()
        held, step.held = step.held, []
        for place, cell in held:
            step.sums[place] += _amount(place, cell)
        if step.lr is not None:
            step.lr = float(step.lr)
        for means in step.scalars.values() if step.scalars else ():
            means.settle()
        self.in_flight.popleft()
        return step

    def wait_for_device(self) -> None:
        """Wait until the values passed to `keep` since the last step have reached the host."""
        if self.queue is not None and self._ring.used:
            event = self.queue.new_event()
            self.queue.record(event)
            event.synchronize()

    def next_arrives_within(self, seconds: float) -> bool:
        """Wait up to `seconds` for the oldest step in flight, and return whether it is ready.

        After an error another rank may be gone, and a wait without a timeout would never return.
        """
        deadline = time.monotonic() + seconds
        while not self.in_flight[0].is_ready():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True

    def _fetch(self, value: Tensor) -> Value:
        assert self.queue is not None
        remote = self.queue.own(value)
        return value.item() if remote is None else self._ring.fetch(remote)

    def _sum_over_ranks(self, queue: Queue, step: StepSums) -> Tensor:
        vector = queue.upload(step.sums)
        held, step.held = step.held, []
        for place, amount in held:
            vector[place].add_(amount)
        # With NCCL this makes the stream wait, not the host.
        self._ranks.start_sum(vector).wait()
        return vector


def _is_mask(place: int, value: Tensor) -> bool:
    return place == UNITS and value.ndim > 1


def _amount(place: int, value: Tensor) -> float:
    if _is_mask(place, value):
        return float(count_real(value))
    amount = value.item()
    return amount * amount if place == NORM_SQUARED else amount
