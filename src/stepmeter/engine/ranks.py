"""Agreement between ranks, over the process group that the trainer set up.

Every method is a collective: all ranks must call it at the same point of the run.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
_PARTING_SECONDS = 0.05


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
        self._device = device if device.type in ("cuda", "xpu") else torch.device("cpu")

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
        dist.broadcast_object_list(outcome, src=0)
        if outcome[1] is not None:
            raise outcome[1]
        result: T = outcome[0]
        return result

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
