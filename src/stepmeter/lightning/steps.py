"""Times the parts of a Lightning step, and takes its loss and gradient norm."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from stepmeter.engine.deepspeed import DeepSpeed, DeepSpeedUpdates
from stepmeter.engine.gradients import gradient_norm, whole
from stepmeter.engine.patches import Patches
from stepmeter.engine.recorder import Recorder
from stepmeter.engine.run import Replay
from stepmeter.engine.step_sums import Value
from stepmeter.lightning import _internals
from stepmeter.lightning._internals import Hook, Loop, Step
from stepmeter.records.types import Part

_DATA, _FORWARD, _BACKWARD, _OPTIMIZER, _OTHER, *_ = Part


class Steps:
    """Wraps the strategy's methods, and reports what happens in them to the recorder."""

    def __init__(self, recorder: Recorder, trainer: Any, pl: ModuleType, patches: Patches) -> None:
        self._recorder = recorder
        self._enter = recorder.enter
        self._trainer = trainer
        self._scaler = recorder.run.plan.scaler
        module, strategy = trainer.lightning_module, trainer.strategy
        plugin = strategy.precision_plugin
        self._automatic: bool = module.automatic_optimization
        self._after_part = _OTHER if self._automatic else _FORWARD
        self._accumulates = not self._automatic or trainer.accumulate_grad_batches > 1
        self._uncounted = False
        self._saw_backward = False
        self._reported = False
        self._norms: dict[Optimizer, Value | None] = {}
        self._arguments: tuple[Any, ...] = ()

        # FSDP1 and DeepSpeed do not expose each rank's shard of the gradients.
        hidden = (pl.strategies.FSDPStrategy, pl.strategies.DeepSpeedStrategy)
        self._has_norm = not isinstance(strategy, hidden)
        stock_module = type(module).configure_gradient_clipping
        self._norm_from_clipping = bool(
            self._has_norm
            and trainer.gradient_clip_val
            and trainer.gradient_clip_algorithm in (None, "norm")
            and stock_module is pl.LightningModule.configure_gradient_clipping
            and type(plugin).clip_grad_by_norm is pl.plugins.Precision.clip_grad_by_norm
        )
        if self._norm_from_clipping:
            Step.clip.replace(trainer, patches, self._clip)

        # In manual optimization these run inside `training_step`, which may be compiled.
        shield: Any = (lambda wrapper: wrapper) if self._automatic else torch.compiler.disable
        Loop.begin_batch.wrap(trainer, patches, self._begin_batch)
        Step.forward.wrap(trainer, patches, self._training_step)
        Step.backward.wrap(trainer, patches, shield(self._backward))
        self._in_manual_step = False
        self._handles: list[RemovableHandle] = []
        self._deepspeed = recorder.run.plan.deepspeed
        if self._deepspeed is not None:
            self._follow_deepspeed(self._deepspeed, patches)
            return
        Step.after_closure.wrap(trainer, patches, shield(self._after_closure))
        step = self._optimizer_step if self._automatic else self._manual_step
        Step.optimizer_step.wrap(trainer, patches, shield(step))
        self.follow_optimizers()

    def follow_optimizers(self) -> None:
        """In manual optimization a module may step its optimizers without Lightning's wrapper."""
        self.release()
        shield: Any = torch.compiler.disable
        for optimizer in () if self._automatic or self._deepspeed else self._trainer.optimizers:
            if _internals.takes_hooks(optimizer):
                self._handles += (
                    optimizer.register_step_pre_hook(shield(self._before_bare_step)),
                    optimizer.register_step_post_hook(shield(self._after_bare_step)),
                )

    def release(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def replayer(self, batch: Any) -> Replay:
        return partial(
            self._replay, dict(batch) if type(batch) is dict else batch, *self._arguments
        )

    def _follow_deepspeed(self, deepspeed: DeepSpeed, patches: Patches) -> None:
        """Track DeepSpeed's updates. It gets every micro-batch, and decides which ends a step."""
        recorder, optimizer = self._recorder, self._trainer.optimizers[0]

        def after() -> None:
            self._enter(self._after_part)
            recorder.after_update(optimizer)

        begin, before = partial(self._enter, _OPTIMIZER), partial(recorder.before_update, optimizer)
        DeepSpeedUpdates(deepspeed, optimizer, patches, begin, before, after)

    def _replay(self, *args: Any) -> Tensor | None:
        strategy, losses, patches = self._trainer.strategy, [], Patches()
        Step.backward.replace(
            self._trainer, patches, lambda loss, *args, **kwargs: losses.append(loss)
        )
        Step.optimizer_step.replace(self._trainer, patches, lambda *args, **kwargs: None)
        for optimizer in self._trainer.optimizers:
            Hook.optimizer_step.replace(optimizer, patches, lambda *args, **kwargs: None)
        # Lightning refuses `self.log` between two steps.
        Hook.log.replace(self._trainer.lightning_module, patches, lambda *args, **kwargs: None)
        try:
            with strategy.precision_plugin.train_step_context():
                outputs = self._trainer.lightning_module.training_step(*args)
        finally:
            patches.undo()
        return torch.stack(losses).sum() if losses else _loss_of(outputs)

    def _begin_batch(self, original: Callable[[], None]) -> None:
        """Called when the batch is on the device, before any callback has seen it."""
        self._enter(_OTHER)
        self._uncounted = True
        original()
        self._recorder.begin_step()

    def _training_step(self, original: Callable[..., Any], batch: Any, *args: Any) -> Any:
        recorder = self._recorder
        if not self._uncounted:
            # An optimizer such as L-BFGS runs the same batch several times.
            self._enter(_FORWARD)
            return original(batch, *args)
        self._uncounted = self._saw_backward = False
        self._arguments = args
        recorder.begin_batch(batch)
        outputs = original(batch, *args)
        bare_loss = self._automatic and type(outputs) is Tensor
        if (loss := outputs if bare_loss else _loss_of(outputs)) is not None:
            recorder.add_loss(loss)
        if not bare_loss or recorder.hooks.batch_outputs:
            recorder.add_outputs(batch, outputs)
        if not self._automatic:
            self._enter(_OTHER)
            # The module called `backward()` itself, somewhere in what looks like its forward.
            if recorder.updated and not self._saw_backward:
                recorder.current.split = False
        return outputs

    def _backward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for hook in self._recorder.hooks.before_backward:
            hook(args[0] if args else kwargs["closure_loss"])
        self._enter(_BACKWARD)
        self._saw_backward = True
        loss = original(*args, **kwargs)
        if self._accumulates:
            self._enter(self._after_part)
            if not self._automatic and self._has_norm:
                # The module may clip before it steps, so take the unclipped norms now.
                optimizers = self._trainer.optimizers
                self._norms = {each: gradient_norm(each, self._scaler) for each in optimizers}
        return loss

    def _after_closure(
        self, original: Callable[..., None], module: Any, optimizer: Optimizer
    ) -> None:
        self._enter(_OPTIMIZER)
        if self._reported:
            return original(module, optimizer)
        self._reported = True
        norms = self._norms
        if self._has_norm and not self._norm_from_clipping and optimizer not in norms:
            # Lightning has unscaled the gradients, unless a fused optimizer does so itself.
            scaled = self._scaler and _internals.unscales_itself(optimizer)
            norms[optimizer] = gradient_norm(optimizer, self._scaler if scaled else None)
        original(module, optimizer)
        return self._recorder.before_update(optimizer, norms.pop(optimizer, None), norms)

    def _clip(self, optimizer: Optimizer, most: float) -> None:
        """Clip as Lightning does, but keep the norm, which saves a pass over the gradients."""
        parameters = list(self._trainer.precision_plugin.main_params(optimizer))
        norm = torch.nn.utils.clip_grad_norm_(parameters, most)
        if any(parameter.grad is not None for parameter in parameters):
            self._norms[optimizer] = whole(norm)

    def _optimizer_step(
        self, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        self._reported = False
        result = original(optimizer, *args, **kwargs)
        self._enter(self._after_part)
        if self._norms:
            self._norms.pop(optimizer, None)
        self._recorder.after_update(optimizer)
        return result

    def _manual_step(self, *args: Any, **kwargs: Any) -> Any:
        self._in_manual_step = True
        try:
            return self._optimizer_step(*args, **kwargs)
        finally:
            self._in_manual_step = False

    def _before_bare_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._recorder.status.step_open and not self._in_manual_step:
            self._enter(_OPTIMIZER)
            norm = self._norms.get(optimizer)
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            if norm is None and self._has_norm and not has_closure:
                norm = gradient_norm(optimizer, None)
            self._recorder.before_update(optimizer, norm, self._norms)

    def _after_bare_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._recorder.status.step_open and not self._in_manual_step:
            self._enter(self._after_part)
            self._norms.pop(optimizer, None)
            self._recorder.after_update(optimizer)


def _loss_of(outputs: Any) -> Tensor | None:
    loss = outputs.get("loss") if hasattr(outputs, "get") else outputs
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None
