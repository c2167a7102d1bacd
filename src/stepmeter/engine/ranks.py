"""Agreement between ranks, over the process group that the trainer set up.

Every method is a collective: all ranks must call it at the same point of the run.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
_PARTING_SECONDS = 0.05
_CPU = torch.device("cpu")


class Ranks:
    """Collectives for numbers and small objects. In one process they communicate nothing."""

    def __init__(self, rank: int, world_size: int, device: torch.device) -> None:
        if world_size > 1 and not dist.is_initialized():
            raise RuntimeError(
                f"The trainer runs {world_size} ranks without torch.distributed, so stepmeter "
                "cannot add up their steps. Use a strategy built on it, or remove Monitor."
            )
        self.rank = rank
        self.world_size = world_size
        self._device = _group_device(device) if world_size > 1 else _CPU

    def tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=self._device)

    def start_sum(self, values: Tensor) -> dist.Work:
        """Start to sum `values` over ranks in place."""
        work: dist.Work = dist.all_reduce(values, async_op=True)
        return work

    def sum(self, values: list[float]) -> list[float]:
        if self.world_size == 1:
            return values
        tensor = self.tensor(values)
        self.start_sum(tensor).wait()
        return tensor.tolist()

    def total(self, value: Tensor | float) -> float:
        """The sum over ranks of a value that may be on the device, in one wait."""
        if self.world_size == 1:
            return float(value)
        tensor = self.tensor([0.0 if isinstance(value, Tensor) else value])
        if isinstance(value, Tensor):
            tensor.copy_(value.reshape(1))
        self.start_sum(tensor).wait()
        return tensor.item()

    def gather(self, value: T) -> list[T]:
        """Every rank's value. Its cost grows with the ranks, so keep it out of the step."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with self._on_device():
                dist.all_gather_object(values, value)
        return values

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. All ranks get its result, or raise its error."""
        if self.world_size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except Exception as error:
                outcome[1] = error
        with self._on_device():
            dist.broadcast_object_list(outcome, src=0)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def copy_from_first(self, tensor: Tensor) -> None:
        """Give `tensor` the values that it has on rank 0, in place."""
        if self.world_size > 1:
            moved = tensor.to(self._device).contiguous()
            dist.broadcast(moved.view(-1).view(torch.uint8), src=0)
            tensor.copy_(moved)

    def part(self) -> None:
        """Call after the last collective.

        Gloo's threads take the GIL to free a collective's tensors, and abort the process if the
        interpreter is already shutting down. Nothing says when they are done, so give them time.
        """
        if self.world_size > 1:
            time.sleep(_PARTING_SECONDS)

    def mean_by_name(self, values: dict[str, float], weight: float = 1) -> dict[str, float]:
        """Each name's weighted mean over the ranks that have it, untouched where they agree."""
        by_name: dict[str, list[tuple[float, float]]] = {}
        for rank_values, rank_weight in self.gather((values, weight)):
            for name, value in rank_values.items():
                by_name.setdefault(name, []).append((value, rank_weight))
        return {
            name: found[0][0]
            if all(value == found[0][0] for value, _ in found)
            else sum(value * share for value, share in found) / sum(share for _, share in found)
            for name, found in by_name.items()
        }

    def _on_device(self) -> AbstractContextManager[object]:
        """NCCL sends objects from the current device, which is GPU 0 without `set_device`."""
        if self._device.type == "cpu":
            return nullcontext()
        context: AbstractContextManager[object]
        context = torch.get_device_module(self._device).device(self._device)
        return context


def current_device(kind: str) -> torch.device:
    """This rank's device of that kind: the process group's, or else the one that torch uses."""
    bound: torch.device | None = getattr(dist.group.WORLD, "bound_device_id", None)
    if bound is not None and bound.type == kind:
        return bound
    if kind == "cpu":
        return _CPU
    return torch.device(kind, torch.get_device_module(kind).current_device())


def _group_device(models: torch.device) -> torch.device:
    """The model's GPU if the process group has a backend for it, or else a device that it has."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    if models.type in kinds and (models.type in ("cuda", "xpu") or "cpu" not in kinds):
        return models
    return _CPU if "cpu" in kinds else current_device(kinds[0])
