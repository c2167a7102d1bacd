"""Puts back BatchNorm's running statistics, which change before an update can be judged."""

from collections import defaultdict

import torch
from torch import Tensor, nn


class RunningStatistics:
    """Saves the buffers in one flat tensor per device and dtype, so that few kernels are needed."""

    def __init__(self, model: nn.Module) -> None:
        by_kind: dict[object, list[Tensor]] = defaultdict(list)
        for module in model.modules():
            if getattr(module, "track_running_stats", False):
                for buffer in module.buffers(recurse=False):
                    local = buffer.to_local() if hasattr(buffer, "to_local") else buffer
                    by_kind[local.device, local.dtype].append(local)
        self._groups = [(buffers, _Flat(buffers), _Flat(buffers)) for buffers in by_kind.values()]

    def save(self) -> None:
        for buffers, saved, _ in self._groups:
            torch._foreach_copy_(saved.views, buffers)

    def restore(self) -> None:
        for buffers, saved, _ in self._groups:
            _write(buffers, saved)

    def restore_if(self, flag: Tensor) -> None:
        """Restore the statistics if `flag` is set, without a GPU sync."""
        for buffers, saved, chosen in self._groups:
            torch._foreach_copy_(chosen.views, buffers)
            here = flag.to(saved.values.device, non_blocking=not saved.values.is_cpu)
            torch.where(here, saved.values, chosen.values, out=chosen.values)
            _write(buffers, chosen)


class _Flat:
    def __init__(self, buffers: list[Tensor]) -> None:
        self.values = torch.cat([buffer.detach().flatten() for buffer in buffers])
        pieces = self.values.split([buffer.numel() for buffer in buffers])
        self.views = [piece.view_as(each) for piece, each in zip(pieces, buffers, strict=True)]


def _write(buffers: list[Tensor], source: _Flat) -> None:
    # Through `data`, or autograd would refuse a graph that a later optimizer still needs.
    torch._foreach_copy_([buffer.data for buffer in buffers], source.views)
