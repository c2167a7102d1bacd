"""Copies whole tensors to the host without a GPU sync, in reused pinned memory under a budget."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepmeter.engine import device as devices
from stepmeter.engine.device import Event

# A queue's slots hold float64, and at this alignment their bytes can be viewed as any type.
_WORD_BYTES = 8


class _Slot(NamedTuple):
    """A pinned buffer, and the event that marks the end of the copy into it."""

    memory: Tensor
    filled: Event


class _Pending(NamedTuple):
    """Tensors that were sent and not yet delivered. `slot` is `None` if all were on the host."""

    step: int
    metadata: Any
    tensors: dict[str, Tensor]
    size_bytes: int
    slot: _Slot | None


class HostTransfer:
    """Calls `on_arrival(step, metadata, tensors)` in the order of sending.

    The tensors' memory is reused afterwards, so `on_arrival` must not keep them. Call `receive`
    from `on_step_end`: the device is past that step by then, so nothing waits.
    """

    def __init__(
        self,
        device: torch.device,
        budget_bytes: int,
        on_arrival: Callable[[int, Any, dict[str, Tensor]], None],
    ) -> None:
        self._device = device
        self._queue = devices.queue_of(device)
        self._budget_bytes = budget_bytes
        self._on_arrival = on_arrival
        self._pending: deque[_Pending] = deque()
        self._free: list[_Slot] = []
        self._held_bytes = 0

    def send(self, step: int, metadata: Any, tensors: Mapping[str, Tensor]) -> bool:
        """Start copying `tensors` as they are now.

        Return whether a full budget forced a GPU sync.
        """
        on_device = {name: t for name, t in tensors.items() if self._is_on_device(t)}
        packed_bytes = sum(map(_padded_bytes, on_device.values()))
        # Pinned memory comes in powers of two, which also lets a smaller batch reuse a slot.
        slot_bytes = 1 << max(packed_bytes - 1, _WORD_BYTES).bit_length() if on_device else 0
        size_bytes = slot_bytes + sum(t.nbytes for n, t in tensors.items() if n not in on_device)
        if size_bytes > self._budget_bytes:
            raise ValueError(
                f"{list(tensors)} need {size_bytes:,} bytes on their way to the host, and the "
                f"budget is {self._budget_bytes:,}. Take smaller tensors, or raise budget_bytes."
            )
        waited = False
        while self._held_bytes + size_bytes > self._budget_bytes:
            oldest = self._pending[0].slot
            waited |= oldest is not None and not oldest.filled.query()
            self._deliver_oldest()

        slot, arriving = None, {}
        if on_device:
            slot = self._take_slot(slot_bytes, self._budget_bytes - self._held_bytes - size_bytes)
            arriving = self._download(on_device, packed_bytes, slot)
        copies = {
            name: arriving[name] if name in on_device else tensor.detach().to("cpu", copy=True)
            for name, tensor in tensors.items()
        }
        self._pending.append(_Pending(step, metadata, copies, size_bytes, slot))
        self._held_bytes += size_bytes
        return waited

    def receive(self, last_step: int, lag: int = 0) -> None:
        """Deliver what was sent for the steps up to `last_step`, except the newest `lag`."""
        while len(self._pending) > lag and self._pending[0].step <= last_step:
            self._deliver_oldest()

    def discard(self, step: int) -> None:
        """Forget what was sent for `step`, which the trainer abandoned and is starting again."""
        while self._pending and self._pending[-1].step >= step:
            # Its slot is not reused, since the device may still be writing to it.
            self._held_bytes -= self._pending.pop().size_bytes

    def _is_on_device(self, tensor: Tensor) -> bool:
        return self._queue is not None and tensor.device.type == self._device.type

    def _take_slot(self, size_bytes: int, spare_bytes: int) -> _Slot:
        assert self._queue is not None
        for place, slot in enumerate(self._free):
            if slot.memory.nbytes == size_bytes:
                return self._free.pop(place)
        while sum(slot.memory.nbytes for slot in self._free) > spare_bytes:
            del self._free[0]
        # A slot made in the inference mode of a validation would refuse writes in training.
        with torch.inference_mode(False):
            return _Slot(self._queue.new_slot(size_bytes // _WORD_BYTES), self._queue.new_event())

    def _download(
        self, tensors: dict[str, Tensor], size_bytes: int, slot: _Slot
    ) -> dict[str, Tensor]:
        """Copy all the tensors in one transfer, and return host views that are filled later."""
        assert self._queue is not None
        packed = torch.empty(size_bytes // _WORD_BYTES, dtype=torch.float64, device=self._device)
        views, offset = {}, 0
        for name, tensor in tensors.items():
            _view(packed, offset, tensor).copy_(tensor.detach(), non_blocking=True)
            views[name] = _view(slot.memory, offset, tensor)
            offset += _padded_bytes(tensor) // _WORD_BYTES
        self._queue.download(packed, slot.memory[: len(packed)])
        self._queue.record(slot.filled)
        return views

    def _deliver_oldest(self) -> None:
        oldest = self._pending.popleft()
        self._held_bytes -= oldest.size_bytes
        if oldest.slot is not None:
            oldest.slot.filled.synchronize()
            self._free.append(oldest.slot)
        self._on_arrival(oldest.step, oldest.metadata, oldest.tensors)


def _padded_bytes(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _WORD_BYTES


def _view(words: Tensor, offset: int, like: Tensor) -> Tensor:
    if not like.numel():
        return words.new_empty(like.shape, dtype=like.dtype)
    return words[offset:].view(like.dtype)[: like.numel()].view(like.shape)
