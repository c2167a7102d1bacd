"""Times the parts of a Trainer's step, and takes its loss and gradient norm."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from transformers import Trainer

from stepmeter.engine.gradients import gradient_norm, whole
from stepmeter.engine.model_hooks import OutputHook
from stepmeter.engine.patches import Patches
from stepmeter.engine.recorder import Recorder
from stepmeter.engine.run import Replay
from stepmeter.engine.step_sums import Value
from stepmeter.records.types import Part
from stepmeter.transformers._internals import Newer, Step
from stepmeter.transformers.loss_batches import LossBatches

_DATA, _FORWARD, _BACKWARD, _OPTIMIZER, _OTHER, *_ = Part


class Steps:
    """Wraps the Trainer's methods, and reports what happens in them to the recorder."""

    def __init__(self, recorder: Recorder, trainer: Any, patches: Patches) -> None:
        self._recorder = recorder
        self._enter = recorder.enter
        self._add_loss: Callable[..., None] = recorder.add_loss
        self._trainer = trainer
        self._optimizer = trainer.optimizer
        self.trained = False
        self.rate_used: float | None = None
        self._batch: Any = None
        self._hook = OutputHook(trainer.model, self._outputs)
        self._saw_backward = self._watching = False
        self._norm: Value | None = None
        self._prepare_inputs = Step.prepare_inputs.get(trainer)
        self._unwatched_compute_loss = trainer.compute_loss
        self._batches = LossBatches(recorder, trainer, patches)
        Step.fetch.wrap(trainer, patches, self._fetch)
        Step.train.wrap(trainer, patches, self._training_step)
        # Asking the stock method for the outputs costs less than a hook on the model.
        self._needs_hook = (
            getattr(trainer.compute_loss, "__func__", None) is not Trainer.compute_loss
        )
        if not self._needs_hook:
            Step.compute_loss.wrap(trainer, patches, self._compute_loss)
        if recorder.run.plan.world_size > 1:
            Step.count_items.wrap(trainer, patches, self._count_items)
        Step.backward.wrap(trainer, patches, self._backward)
        Step.clip.wrap(trainer, patches, self._clip)
        if hasattr(trainer, Newer.clip_shards.path):
            Newer.clip_shards.wrap(trainer, patches, self._clip)

    def before_update(self) -> None:
        norm, self._norm = self._norm, None
        if norm is None:
            self._enter(_OPTIMIZER)
            plan = self._recorder.run.plan
            if not plan.sharded and not self._trainer.args.max_grad_norm:
                norm = gradient_norm(self._optimizer, plan.scaler)
        self._recorder.before_update(self._optimizer, norm)

    def after_update(self) -> None:
        self._enter(_OTHER)
        if self._recorder.rate.active:
            self.rate_used = float(self._optimizer.param_groups[0]["lr"])
        self._recorder.after_update(self._optimizer)

    def replayer(self, batch: Any) -> Replay:
        if batch is self._batches.latest:
            return self._batches.replayer(self._unwatched_compute_loss)
        trainer, inputs = self._trainer, dict(batch)

        def replay() -> Tensor:
            with trainer.compute_loss_context_manager():
                loss: Tensor = self._unwatched_compute_loss(
                    trainer.model, self._prepare_inputs(inputs)
                )
            return loss

        return replay

    @contextlib.contextmanager
    def watching_evaluation(self) -> Iterator[None]:
        if not self._recorder.hooks.batch_outputs:
            yield
            return
        patches = Patches()
        Step.evaluate.wrap(self._trainer, patches, self._watched)
        try:
            yield
        finally:
            patches.undo()

    def _fetch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._trainer.control.should_training_stop:
            # The Trainer looks at this flag only after a step, too late for a resumed run.
            return [], None
        self._enter(self._batches.fetch_part)
        fetched = original(*args, **kwargs)
        self._enter(_OTHER)
        return fetched

    def _count_items(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Time this as backward and not as data, since it waits for the other ranks."""
        self._enter(_BACKWARD)
        return original(*args, **kwargs)

    def _training_step(
        self, original: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **kw: Any
    ) -> Tensor:
        recorder = self._recorder
        self.trained = True
        self._saw_backward = False
        recorder.begin_step()
        if self._batches.is_needed:
            original = partial(self._batches.train, original)
        else:
            recorder.begin_batch(inputs)
        loss: Tensor
        if self._needs_hook:
            loss = self._watched(original, model, inputs, *args, **kw)
        else:
            loss = original(model, inputs, *args, **kw)
        self._enter(_OTHER)
        # Each micro-batch's loss is already its share of the step's.
        self._add_loss(loss, is_share=True)
        if not self._saw_backward:
            recorder.current.split = False
        return loss

    def _compute_loss(
        self, original: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kw: Any
    ) -> Any:
        if args or "return_outputs" in kw or not is_grad_enabled():
            return original(model, inputs, *args, **kw)
        # The Trainer may take the labels out of `inputs`.
        batch = dict(inputs) if self._recorder.hooks.batch_outputs else None
        loss, outputs = original(model, inputs, True, **kw)
        self._recorder.add_outputs(batch, outputs)
        return loss

    def _watched(
        self, original: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kw: Any
    ) -> Any:
        """Call `original` with a hook on the model."""
        # An evaluation can come in the middle of a training step.
        outer, outer_batch = self._hook, self._batch
        if nested := self._watching:
            outer.remove()
        hook = self._hook = outer if outer.model is model else OutputHook(model, self._outputs)
        is_shown = self._recorder.hooks.batch_outputs and isinstance(inputs, Mapping)
        self._batch = dict(inputs) if is_shown else None
        self._watching = True
        hook.place()
        try:
            return original(model, inputs, *args, **kw)
        finally:
            hook.remove()
            self._batch, self._watching = outer_batch, nested
            if nested:
                self._hook = outer
                outer.place()

    def _outputs(self, args: Any, kwargs: Any, outputs: Any) -> None:
        if is_grad_enabled() or (self._recorder.run.validating and not self._batches.is_preparing):
            latest = self._batches.latest
            self._recorder.add_outputs(self._batch if latest is None else latest, outputs)

    def _backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        for hook in self._recorder.hooks.before_backward:
            hook(args[0] if args else kwargs["loss"])
        self._enter(_BACKWARD)
        self._saw_backward = True
        original(*args, **kwargs)

    def _clip(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._enter(_OPTIMIZER)
        norm = original(*args, **kwargs)
        if self._norm is None:
            self._norm = norm if type(norm) is Tensor else whole(norm)
        return norm
