"""Times the parts of a hand-written step, and takes its loss and gradient norm."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from stepmeter.engine.gradients import gradient_norm
from stepmeter.engine.model_hooks import OutputHook
from stepmeter.engine.recorder import Recorder
from stepmeter.engine.run import Replay
from stepmeter.engine.step_sums import Value
from stepmeter.loop.plan import LoopSettings, hides_gradients
from stepmeter.records.types import Part

_DATA, _FORWARD, _BACKWARD, _OPTIMIZER, _OTHER, *_ = Part


class Steps:
    """Hooks the model and the optimizers, and reports what happens to the recorder."""

    def __init__(self, recorder: Recorder, loop: LoopSettings) -> None:
        self._recorder = recorder
        self._enter = recorder.enter
        self._loop = loop
        self._plan = plan = recorder.run.plan
        self._has_norm = not hides_gradients(plan.model)
        self._in_window = 0
        self._due = self._saw_backward = self._uses_backward = False
        self._awaits_closure = self._repeating = False
        self._scale: Tensor | None = None
        self._norms: dict[Optimizer, Value | None] = {}
        self._batch: Any = None
        self._calls: list[tuple[Any, Any]] = []
        self._hooks = contextlib.ExitStack()
        for optimizer in plan.optimizers:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_update))
            self._hooks.enter_context(optimizer.register_step_post_hook(self._after_update))
        self._model_hook = OutputHook(plan.model, self._outputs)

    def release(self) -> None:
        self._hooks.close()
        self._model_hook.remove()

    def begin_batch(self, batch: Any, last_in_epoch: bool) -> bool:
        """Returns whether the batch is the last of its step."""
        recorder = self._recorder
        self._enter(_OTHER)
        self._in_window = self._in_window + 1 if recorder.status.step_open else 1
        self._saw_backward = self._awaits_closure = self._repeating = False
        self._batch, self._calls = batch, []
        recorder.begin_step()
        self._before_batch = recorder.mark_sums()
        recorder.begin_batch(batch)
        self._model_hook.place()
        self._due = last_in_epoch or self._in_window >= self._loop.accumulate
        return self._due

    def backward(self, loss: Tensor, kwargs: dict[str, Any]) -> None:
        loop, backend = self._loop, self._loop.backend
        if not self._repeating:
            self._recorder.add_loss(loss, is_share=self._saw_backward)
        for hook in self._recorder.hooks.before_backward:
            hook(loss)
        self._saw_backward = self._uses_backward = True
        self._enter(_BACKWARD)
        accelerated = hasattr(backend, "sync_gradients")
        share = loss if accelerated or loop.accumulate == 1 else loss / loop.accumulate
        if hasattr(backend, "backward"):
            backend.backward(share, **kwargs)
        else:
            (share if backend is None else backend.scale(share)).backward(**kwargs)
        if accelerated:
            self._due = backend.sync_gradients
        if not self._due:
            self._enter(_OTHER)
            return
        self._enter(_OPTIMIZER)
        if self._has_norm and not self._repeating:
            # The loop may clip before it steps, so this is the last sure moment.
            scaler = self._plan.scaler
            self._norms = {each: gradient_norm(each, scaler) for each in self._plan.optimizers}
            if scaler is not None and scaler.is_enabled():
                self._scale = scaler.scale(loss.new_ones((), dtype=torch.float32))

    def end_batch(self) -> None:
        recorder = self._recorder
        self._model_hook.remove()
        if not recorder.updated:
            self._end_without_update()
        elif not self._saw_backward:
            recorder.current.split = False
        self._norms, self._batch, self._scale = {}, None, None
        recorder.end_step()

    def _end_without_update(self) -> None:
        recorder = self._recorder
        if self._scale is not None and self._plan.scaler.get_scale() < self._scale.item():
            # The scaler saw an overflow and did not call the optimizer. Trainers count that step.
            for optimizer in self._plan.optimizers:
                self._report_update(optimizer)
                self._after_update(optimizer)
        elif self._due and not self._has_gradients():
            recorder.abandon_step()
        elif not self._saw_backward:
            if self._uses_backward and (self._due or not self._calls):
                # The loop passed over this batch, and its window goes on.
                recorder.return_to(self._before_batch)
            else:
                recorder.current.split = False

    def _has_gradients(self) -> bool:
        """Waits for the device, since `zero_grad` may have left zeros."""
        return not self._has_norm or any(
            parameter.grad is not None and (self._plan.sharded or parameter.grad.any())
            for optimizer in self._plan.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        )

    def replayer(self) -> Replay:
        calls, plan = self._calls, self._plan
        model = plan.model
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module

        def replay() -> Tensor | None:
            self._model_hook.remove()
            outputs = [model(*args, **kwargs) for args, kwargs in calls]
            # The loop's loss is out of reach, so the model's own, or its outputs, stand in.
            found = [getattr(output, "loss", None) or output for output in outputs]
            sums = [
                leaf.float().nan_to_num(torch.nan, torch.inf, 0.0).sum()
                for leaf in tree_leaves(found)
                if isinstance(leaf, Tensor) and leaf.requires_grad
            ]
            return torch.stack(sums).sum() if sums else None

        return replay

    def _outputs(self, args: Any, kwargs: Any, outputs: Any) -> None:
        if torch.is_grad_enabled() and not self._repeating:
            self._calls.append((args, kwargs))
            self._recorder.add_outputs(self._batch, outputs)

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._report_update(optimizer)
            return None
        # There is no loss or gradient until the optimizer has called its closure.
        self._awaits_closure = True
        watched = partial(self._call_closure, optimizer, closure)
        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, kwargs | {"closure": watched}

    def _call_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        self._enter(_FORWARD)
        loss = closure()
        if self._awaits_closure:
            self._report_update(optimizer)
            self._repeating = True
        else:
            self._enter(_OPTIMIZER)
        return loss

    def _report_update(self, optimizer: Optimizer) -> None:
        self._awaits_closure = False
        if self._recorder.part is not _OPTIMIZER:
            self._enter(_OPTIMIZER)
        self._recorder.before_update(optimizer, self._norms.get(optimizer), self._norms)

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self._awaits_closure:
            self._report_update(optimizer)
        self._repeating = False
        last = optimizer is self._plan.optimizers[-1]
        self._enter(_OTHER if last else _FORWARD)
        self._recorder.after_update(optimizer)
