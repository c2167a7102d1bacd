"""Holds batches until their step's record arrives, as plain containers of tensors."""

import dataclasses
import enum
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_TRIAL_STEPS = 8
_SMALL_BYTES = 2**20
# Each tensor from a loader's worker keeps a file open, and a process may have only 1,024.
_LEAST_SHARED_BYTES = 2**23
_MOST_DEPTH = 8
_SCALARS = frozenset({str, int, float, bool, type(None)})


class HeldBatches:
    """One step's micro-batches on this rank."""

    def __init__(self, copies: bool, room_bytes: int) -> None:
        self.batches: list[Any] = []
        self._copies = copies
        self._room_bytes = room_bytes
        self._tensors: list[tuple[Tensor, int, Tensor]] = []

    def add(self, batch: Any) -> None:
        self.batches.append(plain(batch, self._hold))

    def was_written_to(self) -> bool:
        """Whether a tensor of the batches has been modified in place.

        A write through NumPy or `.data` does not change `_version`, so copies are compared too.
        """
        return any(
            given._version != version
            or (kept is not given and _is_on_host(given) and not torch.equal(given, kept))
            for given, version, kept in self._tensors
        )

    @property
    def is_intact(self) -> bool:
        return self._copies or not self.was_written_to()

    def on_host(self) -> list[Any]:
        batches: list[Any] = plain(self.batches, _host_copy, _MOST_DEPTH + 1)
        return batches

    def _hold(self, tensor: Tensor) -> Tensor | str:
        size = tensor.nbytes if tensor.layout is torch.strided else 0
        if size > max(self._room_bytes, _SMALL_BYTES):
            return f"<{tensor.dtype} of shape {tuple(tensor.shape)}, too large to keep>"
        self._room_bytes -= size
        given = tensor.detach()
        if given.is_inference():
            # An inference tensor has no version counter that would reveal a write.
            return given.clone()
        if size < _LEAST_SHARED_BYTES and _is_on_host(given) and given.is_shared():
            return given.clone()
        kept = given.clone() if self._copies else given
        self._tensors.append((given, given._version, kept))
        return kept


class Holder:
    """Copies tensors in a launch's first steps, and after them only if something writes to them."""

    def __init__(self, room_bytes: int) -> None:
        self._room_bytes = room_bytes
        self._released = 0
        self._has_seen_writes = False

    def begin_step(self) -> HeldBatches:
        copies = self._has_seen_writes or self._released < _TRIAL_STEPS
        return HeldBatches(copies, self._room_bytes)

    def release(self, held: HeldBatches) -> None:
        self._released += 1
        self._has_seen_writes = self._has_seen_writes or held.was_written_to()


def plain(value: Any, convert: Callable[[Tensor], Any], depth: int = _MOST_DEPTH) -> Any:
    """New containers that `weights_only` loading accepts, with each tensor converted."""
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) in _SCALARS or type(value) is bytes:
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return convert(torch.from_numpy(value.astype(value.dtype.newbyteorder("="))))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if depth and isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist(), convert, depth - 1)
    if depth and isinstance(value, enum.Enum):
        return plain(value.value, convert, depth - 1)
    if depth and (fields := _fields(value, is_batch=depth == _MOST_DEPTH)) is not None:
        return {
            key if type(key) in _SCALARS else str(key): plain(item, convert, depth - 1)
            for key, item in fields.items()
        }
    if depth and isinstance(value, list | tuple):
        is_flat = _SCALARS.issuperset(map(type, value))
        items = value if is_flat else [plain(item, convert, depth - 1) for item in value]
        return tuple(items) if isinstance(value, tuple) else list(items)
    return f"<{type(value).__name__}>"


def _fields(value: Any, is_batch: bool) -> Any:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return value._asdict() if hasattr(value, "_asdict") else None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "num_nodes") and hasattr(value, "to_dict"):
        return value.to_dict()
    named = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    # An object without tensors inside a batch is seldom data, and may lead to the whole dataset.
    is_data = is_batch or any(isinstance(item, Tensor | np.ndarray) for item in named.values())
    return named if named and is_data else None


def _is_on_host(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return type(tensor) is Tensor and tensor.is_cpu and is_dense


def _host_copy(tensor: Tensor) -> Any:
    """Copy a tensor to the CPU. Saving a view would save the whole dataset that it slices."""
    if tensor.is_nested:
        return [_host_copy(row) for row in tensor.unbind()]
    # A DTensor gives this rank's part.
    copy = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).to("cpu", copy=True)
    return copy if type(copy) is Tensor else copy.as_subclass(Tensor)
