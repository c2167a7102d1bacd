"""Finds the batch that the loss is computed on, where it is not the one that the loader gave.

An RL trainer is given prompts, and trains on the completions that it generates and scores. If the
trainer overrides `_prepare_inputs`, the batch is that method's result. Otherwise it is the model's
input while gradients are enabled. The rest of such a `training_step` is timed as `generation`.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from stepmeter.engine.counting import count_batch
from stepmeter.engine.model_hooks import HiddenHook, OutputHook
from stepmeter.engine.patches import Patches
from stepmeter.engine.recorder import Recorder
from stepmeter.engine.run import Replay
from stepmeter.records.types import Part
from stepmeter.transformers import _internals
from stepmeter.transformers._internals import Step

# A trainer that generates on a server, or with vLLM, never calls the model's `generate`.
_GENERATION_SETTINGS = ("num_generations", "max_new_tokens", "use_vllm")
_JOINED = {"input_ids": "ids", "attention_mask": "mask"}


class LossBatches:
    """Runs `training_step` while `is_needed`, and tells the recorder when the batch is ready.

    The first micro-batch of a subclass shows whether it trains on what it generates.
    """

    def __init__(self, recorder: Recorder, trainer: Any, patches: Patches) -> None:
        self._recorder = recorder
        self._trainer = trainer
        overrides = partial(_internals.subclass_overrides, trainer)
        self._prepares = overrides(Step.prepare_inputs)
        self._has_settings = any(hasattr(trainer.args, name) for name in _GENERATION_SETTINGS)
        self._has_generate = hasattr(trainer.model, "generate")
        has_own_step = overrides(Step.train) or overrides(Step.compute_loss)
        may_generate = has_own_step and (self._has_settings or self._has_generate)
        self.is_needed = self._is_unsure = self._prepares or may_generate
        self._generates = self._follows_model = self.is_preparing = False
        self.latest: Any = None
        """The batch of the micro-batch under way, if it is not the loader's."""
        self._micro: _MicroBatch | None = None
        self.fetch_part = Part.DATA
        if self._has_settings and overrides(Step.fetch):
            self.fetch_part = Part.GENERATION
            recorder.note_generation()
        if self._prepares:
            Step.prepare_inputs.wrap(trainer, patches, self._prepare)
        for scoring in _internals.scoring_methods(trainer):
            scoring.wrap(trainer, patches, self._score)

    def train(
        self, original: Callable[..., Tensor], model: nn.Module, inputs: Any, *args: Any, **kw: Any
    ) -> Tensor:
        recorder = self._recorder
        recorder.enter(Part.GENERATION if self._generates else Part.FORWARD)
        is_text = self._is_unsure and not _has_tensors(inputs)
        if is_text and self._has_settings:
            self._note_generation(follows_model=not self._prepares)
        elif self._is_unsure and not self._prepares and _has_separate_prompts(inputs):
            self._follows_model = True
        micro = self._micro = _MicroBatch(recorder, model, inputs)
        try:
            if self._is_unsure and self._has_generate:
                _internals.GENERATE.wrap(self._trainer, micro.patches, self._generate)
                micro.note_training()
            if self._follows_model or (is_text and not self._prepares):
                micro.watch_model(self._before_model, self._after_model)
            elif not self._prepares:
                micro.begin(inputs)
            loss = original(model, inputs, *args, **kw)
        finally:
            micro.release()
            self._micro = self.latest = None
        if not micro.has_begun and self._generates:
            recorder.miss_batch()
        elif not micro.has_begun:
            # This `training_step` does without `_prepare_inputs`, or never calls the whole model.
            self._prepares = self._follows_model = False
            micro.begin(micro.inputs)
        # On-policy distillation generates for only some of its batches.
        self._is_unsure &= self._has_settings and self.fetch_part is Part.DATA
        self.is_needed = self._prepares or self._follows_model or self._is_unsure
        return loss

    def replayer(self, compute_loss: Callable[..., Tensor]) -> Replay:
        """Replay the forward pass on `latest`.

        Preparing it again would generate new completions.
        """
        trainer, batch, is_models_input = self._trainer, dict(self.latest), self._follows_model

        def replay() -> Tensor | None:
            with trainer.compute_loss_context_manager():
                if not is_models_input:
                    return compute_loss(trainer.model, dict(batch))
                trainer.model(**batch)
                return None

        return replay

    def _prepare(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.is_preparing = True
        try:
            prepared = original(*args, **kwargs)
        finally:
            self.is_preparing = False
        micro = self._micro
        if self._recorder.status.validating:
            self.latest = _joined(prepared) if self._prepares else None
        elif micro is not None and not micro.has_begun and not self._follows_model:
            is_new = _has_completions(prepared) and not _has_completions(micro.inputs)
            if self._is_unsure and (is_new or micro.has_generated):
                self._note_generation(follows_model=False)
            is_piece = not self._generates and args and micro.has_piece(args[0])
            self.latest = None if is_piece else _joined(prepared)
            micro.begin(micro.inputs if is_piece else self.latest)
        return prepared

    def _generate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (micro := self._micro) is not None and not self._recorder.status.validating:
            micro.has_generated = True
            if not self.is_preparing:
                micro.watch_model(self._before_model, self._after_model)
        return original(*args, **kwargs)

    def _note_generation(self, follows_model: bool) -> None:
        self._generates, self._follows_model, self._is_unsure = True, follows_model, False
        self._recorder.note_generation()
        self._recorder.rename_part(Part.GENERATION)

    def _before_model(self, model: nn.Module, args: tuple[Any, ...], kw: dict[str, Any]) -> None:
        micro = self._micro
        if micro is None or self.is_preparing or not torch.is_grad_enabled():
            return
        name = getattr(self._trainer.model, "main_input_name", "input_ids")
        batch = {name: args[0], **kw} if args else dict(kw)
        # A trainer may also generate only to show samples, and then train on the loader's batch.
        if self._is_unsure and micro.has_generated and _shapes(batch) - _shapes(micro.inputs):
            self._note_generation(follows_model=True)
            micro.forget()
        if self._follows_model:
            self.latest = batch
            micro.begin(batch)
        elif not micro.has_begun:
            micro.begin(micro.inputs)

    def _after_model(self, *_: Any) -> None:
        # Online DPO scores its completions between the forward and the backward pass.
        if self._generates and self._follows_model and self._recorder.part is Part.FORWARD:
            self._recorder.enter(Part.GENERATION)

    def _score(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        began = perf_counter()
        rewards = original(*args, **kwargs)
        if self._recorder.part is Part.GENERATION:
            self._recorder.status.totals.scoring_seconds += perf_counter() - began
        return rewards


class _MicroBatch:
    """The state and hooks of one `training_step`. The hooks end with it, so no save has them."""

    def __init__(self, recorder: Recorder, model: nn.Module, inputs: Any) -> None:
        self._recorder = recorder
        self._model = model
        self._given = inputs
        # The step may take things out of its batch, or put its completions there.
        self.inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
        self._mark = recorder.mark_sums()
        self.has_begun = self.has_generated = self._is_watching = self._has_trained = False
        self.patches = Patches()
        self._hooks = contextlib.ExitStack()

    def begin(self, batch: Any) -> None:
        self.has_begun = True
        self._recorder.begin_batch(batch)

    def has_piece(self, batch: Any) -> bool:
        """Whether `batch` is only a piece of the loader's, which the step processes in parts."""
        if batch is self._given:
            return False
        (*_, positions, rows), (*_, all_positions, all_rows) = map(
            count_batch, (batch, self.inputs)
        )
        return positions < all_positions or rows < all_rows

    def note_training(self) -> None:
        def note(*_: Any) -> None:
            self._has_trained |= torch.is_grad_enabled()

        hook = OutputHook(self._model, note)
        self._hooks.callback(hook.remove)
        hook.place()

    def forget(self) -> None:
        """Undo the count of a batch that turned out to be prompts, unless it was trained on too."""
        if self.has_begun and not self._has_trained:
            self.has_begun = False
            self._recorder.return_to(self._mark)
            self._recorder.run.record_flops(math.nan)

    def watch_model(self, before: Callable[..., None], after: Callable[..., None]) -> None:
        if not self._is_watching:
            self._is_watching = True
            for action in (before, after):
                untraced: Any = torch.compiler.disable(action)
                hook = HiddenHook(self._model, untraced, before=action is before)
                self._hooks.callback(hook.remove)
                hook.place()

    def release(self) -> None:
        self._hooks.close()
        self.patches.undo()


def _joined(batch: Any) -> Any:
    """A copy that also has each prompt and its completion in one row, as the model gets them."""
    if not isinstance(batch, Mapping):
        return batch
    joined = dict(batch)
    for name, kind in _JOINED.items():
        halves: list[Any] = [batch.get(f"{half}_{kind}") for half in ("prompt", "completion")]
        if name not in batch and all(isinstance(h, Tensor) and h.ndim == 2 for h in halves):
            with contextlib.suppress(RuntimeError):  # as when a prompt has several completions
                joined[name] = torch.cat(halves, dim=1)
    return joined


def _shapes(batch: Any) -> set[torch.Size]:
    parts = batch.values() if isinstance(batch, Mapping) else ()
    return {part.shape for part in parts if isinstance(part, Tensor) and part.ndim > 1}


def _has_separate_prompts(batch: Any) -> bool:
    """Whether the prompts are separate.

    Only the trainer knows how it joins them to the answers, which may already include them.
    """
    return (
        isinstance(batch, Mapping) and "prompt_attention_mask" in batch and "input_ids" not in batch
    )


def _has_completions(batch: Any) -> bool:
    return isinstance(batch, Mapping) and "completion_ids" in batch


def _has_tensors(batch: Any) -> bool:
    if isinstance(batch, Mapping):
        return any(map(_has_tensors, batch.values()))
    return (
        any(map(_has_tensors, batch)) if isinstance(batch, list | tuple) else torch.is_tensor(batch)
    )
