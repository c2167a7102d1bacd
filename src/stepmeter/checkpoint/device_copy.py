"""Copies one device's tensors to the host, as many of them as it safely can beside training.

A tensor takes the first of three ways that is open to it:

1. Into spare device memory on training's stream, and from there to the host in the background.
2. Straight to the host in the background, if it is optimizer state. A checksum shows whether it
   changed meanwhile.
3. To the host at once.
"""

import bisect
import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepmeter.checkpoint.host_block import HostBlock
from stepmeter.hardware.copier import Copier

LEAST_DEFERRED_BYTES = 2**20
"""Below this size, copying a tensor takes less time than launching its checksum."""
WORD_BYTES = 8
_WIDEST_ROW_WORDS = 4096
WIDEST_ROW_BYTES = _WIDEST_ROW_WORDS * WORD_BYTES
_NARROWEST_ROW_WORDS = 64
# One kernel copies many small tensors, but not of every dtype or size in every version of torch.
_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MOST_FUSED_BYTES = 64 * 2**20


class StateChangedError(RuntimeError):
    """A tensor changed before it was copied, so the snapshot mixes two steps."""


class Slot(NamedTuple):
    """A tensor's place in the host block."""

    number: int
    """Its index among the state's tensors."""
    offset: int
    end: int
    buffer: Tensor


class DeviceCopy:
    """Call `start` in the training thread, and then the other methods in order, in any thread."""

    def __init__(
        self, device: torch.device, copier: Copier, block: HostBlock, slots: Sequence[Slot]
    ) -> None:
        self._copier = copier
        self._block = block
        self._slots = slots
        self._ends = [slot.end - slots[0].offset for slot in slots]
        # The storage is resized for each save, not replaced, so its views are made only once.
        self._spare = torch.empty(0, dtype=torch.uint8, device=device).untyped_storage()
        self._spare_groups: list[tuple[list[Tensor], list[int]]] = []
        self._grouped_count = 0
        self._mark: Any = None
        self._live: list[tuple[Slot, Tensor]] = []
        self._checksums: Tensor | None = None
        self._checked: list[Slot] = []

    @property
    def has_live(self) -> bool:
        return bool(self._live)

    @property
    def has_spare(self) -> bool:
        return self._spare.nbytes() > 0

    def start(
        self, sources: Sequence[Tensor], borrows: bool, deferrable: Callable[[], Collection[int]]
    ) -> None:
        """Begin the copy.

        `deferrable` returns the addresses of the tensors that may be copied straight to the host in
        the background.
        """
        try:
            rest = self._slots[self._copy_to_spare(sources) if borrows else 0 :]
            self._defer(sources, rest, deferrable() if rest else ())
            deferred = {slot.number for slot in self._checked}
            at_once = [slot for slot in rest if slot.number not in deferred]
            self._copy_at_once(sources, at_once)
        except BaseException:
            self.abandon()
            raise
        self._mark = self._copier.mark()
        if at_once:
            self._copier.wait(self._mark)

    def copy_live(self) -> None:
        """Training must not update the optimizer's state until this has returned."""
        live, self._live = self._live, []
        if self._checksums is None:
            return
        expected = torch.empty_like(self._checksums, device="cpu")
        self._copier.download(expected, self._checksums, self._mark)
        self._checksums = expected
        for slot, source in live:
            for pair in self._block.pieces(source, slot.offset):
                self._copier.download(*pair, self._mark)

    def copy_spare(self) -> None:
        if self.has_spare:
            spare = self._spare_as(torch.uint8)[: self._ends[self._grouped_count - 1]]
            for pair in self._block.pieces(spare, self._slots[0].offset):
                self._copier.download(*pair, self._mark)
            self._copier.give_back(self._spare)

    def verify(self) -> None:
        if self._checksums is not None:
            found = torch.cat([part for s in self._checked for part in checksum(_bytes(s.buffer))])
            if not torch.equal(found, self._checksums):
                raise StateChangedError

    def abandon(self) -> None:
        """Free the borrowed device memory after an error."""
        self._live = []
        if self.has_spare:
            with contextlib.suppress(RuntimeError):
                self._copier.wait(self._mark or self._copier.mark())
                self._copier.give_back(self._spare)

    def _copy_to_spare(self, sources: Sequence[Tensor]) -> int:
        """Copy as many leading slots as fit into spare device memory, and return their count."""
        self._mark = None
        if not (count := bisect.bisect_right(self._ends, self._copier.room_bytes())):
            return 0
        try:
            self._copier.borrow(self._spare, self._ends[count - 1])
        except torch.OutOfMemoryError:
            return 0
        if count != self._grouped_count:
            self._spare_groups, self._grouped_count = self._group(self._slots[:count]), count
        for targets, indices in self._spare_groups:
            self._copier.queue(targets, [sources[index] for index in indices])
        return count

    def _group(self, slots: Sequence[Slot]) -> list[tuple[list[Tensor], list[int]]]:
        groups: dict[object, tuple[list[Tensor], list[int]]] = defaultdict(lambda: ([], []))
        flats = {dtype: self._spare_as(dtype) for dtype in {slot.buffer.dtype for slot in slots}}
        for index, offset, _, buffer in slots:
            is_fused = buffer.dtype in _FUSED_DTYPES and buffer.nbytes <= _MOST_FUSED_BYTES
            targets, indices = groups[buffer.dtype if is_fused else index]
            start = (offset - slots[0].offset) // buffer.element_size()
            targets.append(flats[buffer.dtype].as_strided(buffer.shape, buffer.stride(), start))
            indices.append(index)
        return list(groups.values())

    def _spare_as(self, dtype: torch.dtype) -> Tensor:
        return torch.empty(0, dtype=dtype, device=self._spare.device).set_(self._spare)

    def _defer(
        self, sources: Sequence[Tensor], slots: Sequence[Slot], addresses: Collection[int]
    ) -> None:
        pairs = ((slot, sources[slot.number]) for slot in slots)
        live = [
            (slot, _bytes(source))
            for slot, source in pairs
            if source.data_ptr() in addresses and _has_checksum(source, slot.buffer)
        ]
        self._live, self._checked, self._checksums = [], [], None
        if live:
            with contextlib.suppress(torch.OutOfMemoryError):
                self._checksums = torch.cat([part for _, each in live for part in checksum(each)])
                self._live, self._checked = live, [slot for slot, _ in live]

    def _copy_at_once(self, sources: Sequence[Tensor], slots: Sequence[Slot]) -> None:
        pairs: list[tuple[Tensor, Tensor]] = []
        for index, offset, _, buffer in slots:
            source = sources[index]
            if not _has_bytes_of(source, buffer):
                # Torch would conjugate or negate on the host, before the copy has arrived there.
                dense = torch.empty_like(buffer, device=source.device).copy_(source)
                self._copier.queue(*zip(*self._block.pieces(_bytes(dense), offset), strict=True))
            elif self._block.is_one_piece(offset, buffer.nbytes):
                pairs.append((buffer, source))
            else:
                pairs += self._block.pieces(_bytes(source), offset)
        if pairs:
            self._copier.queue(*zip(*pairs, strict=True))


def checksum(content: Tensor) -> tuple[Tensor, Tensor]:
    """View the bytes as a matrix of 64-bit words, and return its column sums and row sums.

    Integer sums are the same on every device. A single sum would miss a halving, a negation and any
    change of order.
    """
    words = content.view(torch.int64)
    matrix = words.view(-1, math.gcd(len(words), _WIDEST_ROW_WORDS))
    # Skip one column, because sign flips in an even number of 64-bit floats would cancel out.
    return matrix.sum(0), matrix[:, 1:].sum(1)


def _has_checksum(source: Tensor, buffer: Tensor) -> bool:
    return (
        source.nbytes >= LEAST_DEFERRED_BYTES
        and source.nbytes % (_NARROWEST_ROW_WORDS * WORD_BYTES) == 0
        and source.storage_offset() * source.element_size() % WORD_BYTES == 0
        and _has_bytes_of(source, buffer)
    )


def _has_bytes_of(source: Tensor, buffer: Tensor) -> bool:
    """Whether `source` can be copied into `buffer` byte for byte."""
    return source.stride() == buffer.stride() and not (source.is_conj() or source.is_neg())


def _bytes(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
