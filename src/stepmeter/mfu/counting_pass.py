"""Watches the operators of one micro-batch as the trainer runs it."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._C._autograd import _get_sequence_nr
from torch.utils._python_dispatch import _get_current_dispatch_mode

from stepmeter.engine.callback import Callback
from stepmeter.engine.patches import Patches
from stepmeter.engine.run import Run
from stepmeter.mfu.observer import OperatorObserver, uses_cuda_graphs
from stepmeter.records.types import Ending, Update

autograd_nodes = _get_sequence_nr
"""How many nodes autograd has made in this thread. Reading it is one cheap call."""


class CountingPass(Callback):
    """Counts operators at once, pausing during each update unless `through_updates` is set."""

    def __init__(self, run: Run, through_updates: bool = False) -> None:
        self.observer = OperatorObserver(ignores_cpu=run.plan.device.type != "cpu")
        self.missed_passes = False
        """Whether an optimizer ran passes of its own, in a closure, that were not watched."""
        self._through_updates = through_updates
        self._watching = contextlib.ExitStack()
        self._paused_at_nodes: int | None = None
        run.add_callback(self)
        self._watch()

    def finish(self) -> None:
        self._watching.close()
        self.run.remove_callback(self)

    def on_train_end(self, ending: Ending) -> None:
        self.finish()

    def _watch(self) -> None:
        # Replaying a CUDA graph shows no operators, and a capture should not be disturbed.
        if uses_cuda_graphs():
            return
        self._watching.enter_context(self.observer)
        if len(self.run.plan.devices) > 1:
            patches = Patches()
            self._watching.callback(patches.undo)
            patches.set(nn.DataParallel, "parallel_apply", _watching_replicas(self.observer))

    def on_before_update(self, update: Update) -> None:
        self.observer.updating = True
        if not self._through_updates and self._paused_at_nodes is None:
            self._watching.close()
            self._paused_at_nodes = autograd_nodes()

    def on_after_update(self, run: Run) -> None:
        self.observer.updating = False
        if self._paused_at_nodes is not None:
            self.missed_passes |= autograd_nodes() != self._paused_at_nodes
            self._paused_at_nodes = None
            self._watch()


def _watching_replicas(observer: OperatorObserver) -> Callable[..., Any]:
    """`nn.DataParallel.parallel_apply`, with the observer also in the thread of each replica."""
    original: Any = nn.DataParallel.parallel_apply

    def parallel_apply(module: nn.Module, replicas: Sequence[nn.Module], *args: Any) -> Any:
        is_recomputing = torch._C._current_autograd_node() is not None
        if is_recomputing or _get_current_dispatch_mode() is not observer:
            return original(module, replicas, *args)
        return original(module, [partial(_call_under, observer, each) for each in replicas], *args)

    return parallel_apply


def _call_under(observer: OperatorObserver, replica: nn.Module, /, *args: Any, **kw: Any) -> Any:
    with observer.in_this_thread():
        outputs = replica(*args, **kw)
        torch.empty(0)  # The observer finishes with an operator only at the next one.
    return outputs
