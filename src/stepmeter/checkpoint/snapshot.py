"""Copies a training state into host buffers that are kept from one save to the next."""

import io
import operator
import pickle
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from itertools import compress, groupby
from typing import Any

import torch
from torch import Tensor

from stepmeter.checkpoint import host_block
from stepmeter.checkpoint.device_copy import DeviceCopy, Slot, StateChangedError
from stepmeter.checkpoint.host_block import HostBlock, round_up
from stepmeter.hardware import copier
from stepmeter.hardware.host_memory import free_host_bytes

_ALIGNMENT_BYTES = 64
# Room for the few small tensors that come and go, such as the latest metrics.
_SLACK_BYTES = 256 * 1024
_MOST_OF_FREE_MEMORY = 0.8
# Address space costs nothing, and lets a state that is larger than foreseen use what is prepared.
_CAPACITY_OVER_EXPECTED = 4

_Key = tuple[int, torch.device, torch.dtype, torch.Size, tuple[int, ...]]
Addresses = Callable[[], Collection[int]]


class Snapshot:
    """One block of host memory, pinned for a GPU, with a buffer for each tensor.

    With `optimizer_state`, which gives the addresses of the tensors that only an update should
    change, copies from a GPU go on in a thread after `take` has returned.
    """

    def __init__(self, optimizer_state: Addresses | None = None) -> None:
        self._optimizer_state = optimizer_state
        self._thread = ThreadPoolExecutor(1, "stepmeter-snapshot")
        self._tasks: list[Future[None]] = []
        self._live_task: Future[None] | None = None
        self._is_preparing = False
        self._interrupted = threading.Event()
        self._block: HostBlock | None = None
        self._keys: list[_Key] = []
        self._device_copies: list[DeviceCopy] = []
        self._plain_indices: list[int] = []
        self.buffers: list[Tensor] = []

    @property
    def is_copying(self) -> bool:
        return not self._is_preparing and not all(task.done() for task in self._tasks)

    def prepare(self, expected: Iterable[Tensor]) -> None:
        """Start to allocate and pin host memory for about these tensors, unless already done."""
        distinct = {(t.device, t.data_ptr(), t.nbytes): t for t in expected}.values()
        if self._block is None and not self._tasks and distinct:
            size_bytes = sum(map(_slot_bytes, distinct)) + _SLACK_BYTES
            self._is_preparing = True
            self._tasks = [self._thread.submit(self._prepare, size_bytes, _pinner(distinct))]

    def take(
        self, state: Any, may_defer: bool = False, may_borrow: bool = True
    ) -> Callable[[], Any] | None:
        """Returns a function that gives the copy, or `None` if host memory has no room for one.

        The copy is good until the next `take`. With `may_defer`, call `wait_for_live_state` before
        the optimizer's state changes, or else that function raises `StateChangedError`. Without
        `may_borrow`, it takes no spare device memory.
        """
        self._end_tasks()
        skeleton = io.BytesIO()
        packer = _Packer(skeleton)
        packer.dump(state)
        sources, keys = packer.tensors, list(packer.indices)
        optimizer_state = cache(self._optimizer_state or frozenset)
        if not _alike(keys, self._keys) and not self._lay_out(sources, optimizer_state):
            return None
        self._keys, buffers = keys, self.buffers
        if plain := self._plain_indices:
            torch._foreach_copy_([buffers[i] for i in plain], [sources[i] for i in plain])
        if copies := self._device_copies:
            borrows = may_borrow and self._optimizer_state is not None
            self._start(copies, sources, borrows, optimizer_state if may_defer else frozenset)
        skeleton.seek(0)
        return partial(_load, _Unpacker(skeleton, buffers), self._tasks, copies)

    def wait_for_live_state(self) -> None:
        if self._live_task is not None:
            wait([self._live_task])

    def wait_for_device(self) -> None:
        """Wait until the copy has finished with the device and freed the memory it borrowed."""
        if not self._is_preparing:
            wait(self._tasks)

    def release(self) -> None:
        """Free the host memory. The snapshot can still be used afterwards."""
        self._end_tasks()
        self._thread.shutdown()
        self._thread = ThreadPoolExecutor(1, "stepmeter-snapshot")
        self._drop_block()

    def _start(
        self, copies: list[DeviceCopy], sources: list[Tensor], borrows: bool, deferred: Addresses
    ) -> None:
        try:
            for each in copies:
                each.start(sources, borrows, deferred)
        except BaseException:
            for each in copies:
                each.abandon()
            raise
        if any(each.has_live for each in copies):
            self._live_task = self._thread.submit(_copy_live, copies)
            self._tasks.append(self._live_task)
        if any(each.has_spare for each in copies):
            self._tasks.append(self._thread.submit(_copy_spare, copies))

    def _end_tasks(self) -> None:
        """Interrupt a preparation and wait for all tasks. `take` does whatever is left undone."""
        if self._tasks:
            self._interrupted.set()
            wait(self._tasks)
            self._interrupted.clear()
        self._tasks, self._live_task, self._is_preparing = [], None, False

    def _prepare(self, size_bytes: int, pinner: copier.Copier | None) -> None:
        room_bytes = _room_bytes()
        if size_bytes > room_bytes:
            return
        capacity_bytes = min(_CAPACITY_OVER_EXPECTED * size_bytes, room_bytes)
        block = self._block = HostBlock(capacity_bytes, pinner, populated=False)
        pause_seconds = 0.0
        while block.ready_bytes < size_bytes and not self._interrupted.wait(pause_seconds):
            # The other ranks of this machine are taking memory too.
            if size_bytes > _room_bytes(block):
                self._drop_block()
                return
            began = time.perf_counter()
            block.add_piece(size_bytes)
            # Training's calls to CUDA wait while a piece is pinned, and must get their turn.
            pause_seconds = 0.0 if pinner is None else time.perf_counter() - began

    def _lay_out(self, sources: list[Tensor], optimizer_state: Addresses) -> bool:
        self._keys, self._device_copies, self._plain_indices, self.buffers = [], [], [], []
        block = self._block_for(sum(map(_slot_bytes, sources)), _pinner(sources))
        if block is None:
            return False
        last = optimizer_state() if block.pinner is not None else ()
        # Spare device memory goes to a device's first tensors, so those that can wait come last.
        places = [(str(source.device), source.data_ptr() in last) for source in sources]
        slots, offset = [], 0
        for index in sorted(range(len(sources)), key=places.__getitem__):
            end = offset + _slot_bytes(sources[index])
            slots.append(Slot(index, offset, end, block.buffer(sources[index], offset)))
            offset = end
        self.buffers = [slot.buffer for slot in sorted(slots, key=lambda slot: slot.number)]
        for device, group in groupby(slots, lambda slot: sources[slot.number].device):
            if (found := copier.copier_of(device)) is None:
                self._plain_indices += [slot.number for slot in group]
            else:
                self._device_copies.append(DeviceCopy(device, found, block, list(group)))
        return True

    def _block_for(self, size_bytes: int, pinner: copier.Copier | None) -> HostBlock | None:
        if (block := self._block) is not None and (
            size_bytes > block.capacity_bytes
            or block.ready_bytes > 2 * size_bytes + host_block.PIECE_BYTES
            or (block.pinner is None and pinner is not None)
        ):
            block = None
            self._drop_block()
        if block is None or size_bytes > block.ready_bytes:
            if size_bytes > _room_bytes(block):
                self._drop_block()
                return None
            block = block or HostBlock(size_bytes + _SLACK_BYTES, pinner, populated=True)
            self._block, wanted_bytes = block, min(size_bytes + _SLACK_BYTES, block.capacity_bytes)
            while block.ready_bytes < wanted_bytes:
                block.add_piece(wanted_bytes)
        return block

    def _drop_block(self) -> None:
        block, self._block = self._block, None
        self._keys, self._device_copies, self._plain_indices, self.buffers = [], [], [], []
        if block is not None:
            block.unpin()


def _pinner(tensors: Iterable[Tensor]) -> copier.Copier | None:
    devices = dict.fromkeys(tensor.device for tensor in tensors)
    return next(filter(None, map(copier.copier_of, devices)), None)


def _room_bytes(block: HostBlock | None = None) -> int:
    """The most that the block may hold."""
    return int(_MOST_OF_FREE_MEMORY * (free_host_bytes() + (block.ready_bytes if block else 0)))


def _slot_bytes(tensor: Tensor) -> int:
    return round_up(tensor.nbytes, _ALIGNMENT_BYTES)


def _alike(keys: list[_Key], earlier: list[_Key]) -> bool:
    """Whether the tensors differ in no more than their addresses."""
    if len(keys) != len(earlier):
        return False
    differs = map(operator.ne, keys, earlier)
    return all(a[1:] == b[1:] for a, b in compress(zip(keys, earlier, strict=True), differs))


def _copy_live(copies: list[DeviceCopy]) -> None:
    try:
        for each in copies:
            each.copy_live()
    except RuntimeError as error:
        # For example, a tensor's storage was freed. A device error shows at the next save.
        raise StateChangedError from error


def _copy_spare(copies: list[DeviceCopy]) -> None:
    try:
        for each in copies:
            each.copy_spare()
    finally:
        for each in copies:
            each.abandon()


def _load(unpacker: "_Unpacker", tasks: list[Future[None]], copies: list[DeviceCopy]) -> Any:
    wait(tasks)
    for task in tasks:
        task.result()
    for each in copies:
        each.verify()
    return unpacker.load()


def _buffer(index: int) -> None:
    """A placeholder for a tensor in the pickled state."""


class _Packer(pickle.Pickler):
    """Pickles all but the tensors, which is several times faster than a deep copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self.indices: dict[_Key, int] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
            return NotImplemented
        if not (address := value.data_ptr()) or not value.numel():
            return NotImplemented
        # Tied weights are separate objects on the same memory, and must stay tied.
        key = address, value.device, value.dtype, value.shape, value.stride()
        index = self.indices.setdefault(key, len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(value.detach() if value.requires_grad else value)
        return _buffer, (index,)


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, buffers: list[Tensor]) -> None:
        super().__init__(file)
        self._buffers = buffers

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _buffer.__name__):
            return self._buffers.__getitem__
        return super().find_class(module, name)
