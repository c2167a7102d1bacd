"""Pinned memory for the values of the steps in flight."""

import torch
from torch import Tensor

from stepmeter.engine.device import Queue


class Ring:
    """One slot for each step, with one cell for each value that the step fetches.

    A value is copied as it is, at once. That launches no kernel, which would cost the host more
    than the copy, and it is safe from whatever writes to the value later.
    """

    def __init__(self, queue: Queue, slots: int) -> None:
        self._queue = queue
        self._slots: list[list[Tensor]] = [[] for _ in range(slots)]
        self._cells = self._slots[0]
        self.used = 0

    def fetch(self, value: Tensor) -> Tensor:
        """The cell holds `value` from when the device gets there until the slot comes round."""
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
