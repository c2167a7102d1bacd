"""Checks that the disk has room for a checkpoint, and says so as early as that can be known.

It never deletes a checkpoint to make room.
"""

import contextlib
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from stepmeter.checkpoint.finding import CheckpointError
from stepmeter.checkpoint.storage import Storage
from stepmeter.checkpoint.trainer_state import SaveSettings
from stepmeter.checkpoint.weights import live_weights, local_share
from stepmeter.engine.callback import Callback
from stepmeter.engine.gradients import parameters_of
from stepmeter.engine.plan import Plan
from stepmeter.engine.run import Run
from stepmeter.records.types import Boundary
from stepmeter.text import counted, size

_MARGIN_SHARE = 0.05
_LEAST_MARGIN_BYTES = 2**20
_MOST_MARGIN_BYTES = 2**28


class DiskRoom(Callback):
    """Make it on all ranks. They raise together, since some would hang in a collective write."""

    def __init__(
        self, run: Run, settings: SaveSettings, storage: Storage, to_come: Callable[[], int]
    ) -> None:
        """`to_come` gives how many more checkpoints than now the disk will have to hold at once."""
        self.run = run
        self._settings = settings
        self._storage = storage
        self._to_come = to_come
        self.drop_upload: Callable[[], None] = lambda: None
        """Makes a mirror let go of the files that it is uploading."""
        self.is_ending = False
        """Whether the launch ends after the saves of this step."""
        self._last_bytes = 0
        self._has_begun = self._has_checked = self._has_had_room = False
        self._warned_of: int | None = None

    def begin(self) -> None:
        """Without this call nothing is checked."""
        self._has_begun = True
        # A finished run that is launched again saves nothing, so a resume waits for a step.
        if not self.run.step:
            self._require_room()
        self.run.add_callback(self)

    def shortage_for_save(self) -> str | None:
        """Why a save would not fit on this rank's disk. Call it while nothing is being written."""
        self._has_checked = True
        return self._shortage(has_margin=not self.is_ending) if self._has_begun else None

    def refuse_save(self, shortages: Iterable[str | None]) -> None:
        """Call it on all ranks, with the `shortage_for_save` of each."""
        can_hang = self._settings.own_writer_reason and self.run.plan.world_size > 1
        # No later save would follow, and compression or a wrong figure may let this one fit.
        if can_hang or not self.is_ending:
            _raise_first(f"Cannot save step {self.run.step}", shortages)

    def checkpoint_due(self, boundary: Boundary) -> bool:
        # The optimizer has its state only after a step.
        if not (self._has_checked or boundary.final) and self.run.step > self.run.first_step:
            self._has_checked = True
            self._require_room()
            self._warn_ahead(self._least_bytes() + _frozen_bytes(self.run.plan))
        return False

    def on_event(self, event: Mapping[str, Any]) -> None:
        # A script's own events may have this name too.
        if event["kind"] == "checkpoint" and "write_seconds" in event:
            self._last_bytes = event["bytes"]
            if not self.is_ending and not self.run.has_ended:
                self._warn_ahead(self._last_bytes)

    def _free_bytes(self) -> int | None:
        free = free_bytes(self._storage.folder, believes_zero=self._has_had_room)
        self._has_had_room |= bool(free)
        return free

    def _least_bytes(self) -> int:
        return self._last_bytes or state_bytes(self.run.plan, self._settings.saves_optimizer)

    def _require_room(self) -> None:
        shortages = self.run.ranks.gather(self._shortage(has_margin=True))
        _raise_first("Cannot save checkpoints", shortages)

    def _shortage(self, has_margin: bool) -> str | None:
        if not self._settings.writes:
            return None
        folder, each = self._storage.folder, self._least_bytes()
        margin = _margin(each) if has_margin else 0
        needed, free = each + margin, self._free_bytes()
        if free is not None and free < needed <= free + _held_bytes(folder):
            self.drop_upload()
            free = self._free_bytes()
        if free is None or free >= needed:
            return None
        logs = f" and the logs {size(margin)}" * has_margin
        return (
            f"a checkpoint needs {'about' if self._last_bytes else 'at least'} {size(each)}{logs}, "
            f"but the disk of {folder} has {size(free)} free. Nothing was deleted. Free at least "
            f"{size(needed - free)} and run the same command again, or pass Monitor a run_dir on a "
            "larger disk. If these sizes are wrong, pass Checkpoint(check_disk_space=False)."
        )

    def _warn_ahead(self, each: int) -> None:
        folder, count = self._storage.folder, self._to_come()
        if not self._settings.writes or not each or (free := self._free_bytes()) is None:
            return
        needed = count * each + _margin(each)
        if free >= needed or (free := free + _held_bytes(folder)) >= needed:
            self._warned_of = None
            return
        fitting = max(free - _margin(each), 0) // each
        if self._warned_of is None or (self._warned_of and not fitting):
            self._warned_of = fitting
            room = counted(fitting, "more checkpoint") if fitting else "no further checkpoint"
            self.run.warn(
                f"the disk of {folder} has {size(free)} free, which is room for {room} of about "
                f"{size(each)}, but the run will need room for {count}, since it writes a new one "
                f"before it deletes an old one. Free {size(needed - free)}, or keep fewer "
                "checkpoints. A save that does not fit ends the run."
            )


def free_bytes(folder: Path, believes_zero: bool = False) -> int | None:
    """`None` if it is unknown. Many FUSE mounts report zeros, or figures that cannot be true.

    `believes_zero` is for a disk that has reported free space before.
    """
    try:
        total, used, free = shutil.disk_usage(folder)
    except OSError:
        return None
    return free if used > 0 and (believes_zero or free > 0) and free <= total else None


def state_bytes(plan: Plan, with_optimizer: bool = True) -> int:
    """What every checkpoint holds: the trained weights, and the optimizers' state so far."""
    tensors = [each for each in parameters_of(plan.optimizers) if each.requires_grad]
    for optimizer in plan.optimizers if with_optimizer else ():
        # A wrapper may keep its state elsewhere.
        states = [s for s in getattr(optimizer, "state", {}).values() if isinstance(s, Mapping)]
        tensors += [value for state in states for value in state.values()]
    return _bytes_of(tensors)


def _raise_first(failure: str, shortages: Iterable[str | None]) -> None:
    if found := next(filter(None, shortages), None):
        raise CheckpointError(f"{failure}: {found}")


def _frozen_bytes(plan: Plan) -> int:
    """Fit for a warning only, since a script can leave frozen weights out of its checkpoints."""
    if hasattr(plan.model, "peft_config"):
        return 0
    return _bytes_of(tensor for _, tensor in live_weights(plan.model) if not tensor.requires_grad)


def _bytes_of(values: Iterable[object]) -> int:
    """A DTensor counts whole. A quantized tensor, which is smaller than it says, does not count."""
    tensors = {id(each): each for each in values if isinstance(each, Tensor)}.values()
    return sum(t.numel() * t.element_size() for t in tensors if local_share(t) is not None)


def _margin(checkpoint_bytes: int) -> int:
    """Left free, so that the logs can go on."""
    return min(max(int(_MARGIN_SHARE * checkpoint_bytes), _LEAST_MARGIN_BYTES), _MOST_MARGIN_BYTES)


def _held_bytes(folder: Path) -> int:
    """Of deleted checkpoints that stay on the disk through an upload's hard links."""
    total = 0
    # The upload may end meanwhile.
    with contextlib.suppress(OSError):
        for path in folder.glob(".checkpoint-*.tmp/**/*"):
            if path.is_file() and (found := path.stat()).st_nlink == 1:
                total += found.st_size
    return total
