"""Keeps logged metrics and schedules correct for optimizers that warm up or step in backward.

Each helper is added only to a run that needs it, so that other runs pay nothing.
"""

import contextlib
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from stepmeter.engine.callback import Callback
from stepmeter.engine.gradients import parameters_of
from stepmeter.engine.learning_rates import LearningRates
from stepmeter.engine.recorder import Recorder
from stepmeter.engine.run import Run
from stepmeter.engine.step_sums import NORM_WEIGHT
from stepmeter.records.types import Ending, Part, Update

_GRADIENT_HOOKS = ("_post_accumulate_grad_hooks", "_in_backward_optimizers", "_backward_hooks")


class UnusualOptimizers(Callback):
    """Adds the helpers at the first step, since a script may add hooks as training starts."""

    def __init__(self, recorder: Recorder, rates: LearningRates) -> None:
        self._recorder = recorder
        self._rates = rates

    def on_step_begin(self, run: Run) -> None:
        run.remove_callback(self)
        groups = [group for optimizer in run.plan.optimizers for group in optimizer.param_groups]
        if groups and "scheduled_lr" in groups[0]:
            run.add_callback(_OwnWarmup(self._recorder))
        # A sharding strategy has its own hooks, which reduce the gradients and then hide them.
        if not run.plan.sharded and any(map(_is_hooked, run.model.parameters())):
            run.add_callback(_UpdatesInBackward(self._recorder, self._rates))


class _OwnWarmup(Callback):
    """Logs the learning rate that a schedule-free optimizer used, after its own warmup."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def on_step_close(self, run: Run) -> None:
        self._recorder.current.lr = float(run.plan.optimizers[0].param_groups[0]["scheduled_lr"])


class _UpdatesInBackward(Callback):
    """Notices gradient hooks that update the weights, as layer-wise GaLore's and LOMO's do."""

    def __init__(self, recorder: Recorder, rates: LearningRates) -> None:
        self._recorder = recorder
        self._rates = rates
        self._clock = recorder.read_back.clock
        self._parameters = {id(each): each for each in recorder.run.model.parameters()}
        self._has_updated = self._keeps_gradients = self._has_stepped = False
        self._rate: Any = None
        trainers = parameters_of(recorder.run.plan.optimizers[:1])
        self._is_partial = any(id(p) in self._parameters and not _is_hooked(p) for p in trainers)
        """Whether the trainer's own optimizer has weights to move, too."""
        self._hooks = contextlib.ExitStack()
        self._hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_step))

    def on_before_update(self, update: Update) -> None:
        if self._has_updated or self._keeps_gradients:
            return
        parameters = chain(self._parameters.values(), parameters_of([update.optimizer]))
        self._keeps_gradients = any(each.grad is not None for each in parameters)
        if self._keeps_gradients or not any(mark[0] is Part.BACKWARD for mark in self._clock.marks):
            return
        # No `step` was called: the hooks have moved the weights, and dropped the gradients.
        self._has_updated = self._recorder.status.updates_in_backward = True
        # LOMO's hooks get the trainer's learning rate. That of any other hooks is unknown.
        if not hasattr(getattr(update.optimizer, "optimizer", update.optimizer), "fused_backward"):
            self._recorder.current.lr = None
            self._recorder.status.hides_lr = not self._has_stepped
            if self._recorder.rate.active and not self._has_stepped:
                raise ValueError(
                    "A schedule cannot set the learning rate, because gradient hooks update the "
                    "weights without an optimizer. Step a torch optimizer in the hooks, or remove "
                    "the schedule."
                )

    def on_step_close(self, run: Run) -> None:
        if not self._has_updated:
            return
        current, marks = self._recorder.current, self._clock.marks
        current.sums[NORM_WEIGHT] = 0.0
        if not self._is_partial:
            current.lr = current.lr if self._rate is None else self._rate
            marks[:] = [(Part.BACKWARD, *m[1:]) if m[0] is Part.OPTIMIZER else m for m in marks]
        self._has_updated, self._rate = False, None

    def on_train_end(self, ending: Ending) -> None:
        self._hooks.close()

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._is_in_backward(optimizer):
            return
        self._recorder.skips.refuse_updates_in_backward()
        status = self._recorder.status
        self._has_updated = self._has_stepped = status.updates_in_backward = True
        if self._recorder.rate.active:
            self._rates.prepare_hidden(optimizer, status.step, self._is_partial)
        if self._rate is None:
            rate = optimizer.param_groups[0].get("lr")
            self._rate = self._recorder.read_back.keep(rate) if isinstance(rate, Tensor) else rate

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._is_in_backward(optimizer):
            self._rates.restore(optimizer)
            if optimizer in self._recorder.run.plan.optimizers:
                # The adapter's own hooks took this for the end of the backward pass.
                self._clock.enter(Part.BACKWARD)

    def _is_in_backward(self, optimizer: Optimizer) -> bool:
        return (
            self._recorder.status.step_open
            and torch._C._current_graph_task_id() != -1
            and any(id(each) in self._parameters for each in parameters_of([optimizer]))
        )


def _is_hooked(parameter: Tensor) -> bool:
    return any(getattr(parameter, name, None) for name in _GRADIENT_HOOKS)
