"""A Trainer's steps under DeepSpeed, which updates the weights inside `accelerator.backward`."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor

from stepmeter.engine.deepspeed import DeepSpeedUpdates
from stepmeter.engine.patches import Patches
from stepmeter.engine.recorder import Recorder
from stepmeter.engine.step_sums import Value
from stepmeter.records.types import Part
from stepmeter.transformers._internals import Newer
from stepmeter.transformers.steps import Steps


class DeepSpeedSteps(Steps):
    """Takes the update from DeepSpeed, since the Trainer's hooks for it come afterwards."""

    def __init__(self, recorder: Recorder, trainer: Any, patches: Patches) -> None:
        super().__init__(recorder, trainer, patches)
        deepspeed = recorder.run.plan.deepspeed
        assert deepspeed is not None
        # `_backward` adds the loss instead, before DeepSpeed updates the weights.
        self._add_loss = lambda *args, **kwargs: None
        begin = partial(self._enter, Part.OPTIMIZER)
        DeepSpeedUpdates(deepspeed, self._optimizer, patches, begin, self._before, self._after)
        if recorder.run.plan.ranks_per_sequence > 1 and hasattr(trainer, Newer.skip_batches.path):
            # The Trainer's own skipping fails on the loader that Ulysses wraps around the user's.
            Newer.skip_batches.replace(trainer, patches, _skip_batches)

    def before_update(self) -> None:
        pass

    def after_update(self) -> None:
        pass

    def _before(self, norm: Value | None) -> None:
        self._recorder.before_update(self._optimizer, norm)
        # DeepSpeed's scheduler will have moved on by the time that the update returns.
        self.rate_used = float(self._optimizer.param_groups[0]["lr"])

    def _after(self) -> None:
        self._enter(Part.OTHER)
        self._recorder.after_update(self._optimizer)

    def _backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        loss: Tensor = args[0] if args else kwargs["loss"]
        if kwargs.get("scale_wrt_gas", True):
            loss = loss.detach() / self._trainer.model_wrapped.gradient_accumulation_steps()
        self._recorder.add_loss(loss, is_share=True)
        self._enter(Part.BACKWARD)
        self._saw_backward = True
        original(*args, **kwargs)

    def _clip(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)


def _skip_batches(dataloader: Iterable[Any], num_batches: int) -> Iterable[Any]:
    return islice(dataloader, num_batches, None)
