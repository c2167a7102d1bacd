"""The Lightning callback: begins and ends a fit, in either of Lightning's namespaces."""

import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, ClassVar

import torch

from stepmeter.checkpoint.callback import has_checkpoint
from stepmeter.checkpoint.resume_check.given import GivenSettings
from stepmeter.engine.patches import Patches
from stepmeter.engine.pause import Paused, exit_if_ranks_paused, let_ranks_exit
from stepmeter.lightning import _internals, signals
from stepmeter.lightning.fit import Fit
from stepmeter.lightning.state import supply_last
from stepmeter.monitor import BaseMonitor


class LightningMonitor(BaseMonitor):
    __doc__ = BaseMonitor.__doc__

    namespace: ClassVar[str]

    _fit: Fit | None = None
    _state: dict[str, Any] | None = None
    """The state from a checkpoint, or from the end of the last fit."""

    # Lightning spends microseconds on each hook that it calls, and skips those that are `None`.
    on_train_batch_start: Any = None
    on_before_zero_grad: Any = None
    on_before_backward: Any = None
    on_after_backward: Any = None
    on_before_optimizer_step: Any = None
    on_train_batch_end: Any = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "namespace" in vars(cls):
            _internals.note_choices(import_module(cls.namespace))

    @property
    def state_key(self) -> str:
        return "stepmeter"

    @property
    def supplies_last(self) -> bool:
        return has_checkpoint(self.callbacks)

    def attach(self, trainer: Any) -> None:
        """Add this monitor to a trainer that has already been built."""
        if self not in trainer.callbacks:
            trainer.callbacks = [self, *trainer.callbacks]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def record(self, name: str, value: Any) -> None:
        if self.engine is not None:
            self.engine.run.record(name, value)
        elif self._fit is not None and self._fit.trainer.sanity_checking:
            self._fit.preview.metrics.add(name)

    record.__doc__ = BaseMonitor.record.__doc__

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not isinstance(trainer, import_module(self.namespace).Trainer):
            other = "lightning" if self.namespace == "pytorch_lightning" else "pytorch_lightning"
            raise TypeError(f"This Trainer needs the Monitor of stepmeter.{other}")
        self.require_only_one(trainer.callbacks)
        if _internals.take_request_for_last(trainer) and self.supplies_last:
            supply_last(self, trainer)
        if stage == "fit" and not trainer.fast_dev_run:
            if self.supplies_last and (requeued := signals.checkpoint_before_requeue(trainer)):
                _internals.choose_checkpoint(trainer, partial(signals.prefer, requeued))
            self._fit = Fit(self, trainer, import_module(self.namespace))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self.given = GivenSettings(trainer.optimizers, trainer.lr_scheduler_configs)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.preview.seconds = -time.perf_counter()

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.preview.seconds += time.perf_counter()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            state = self._state
            # Optimizers that are stepped without Lightning's wrapper leave `global_step` at 0.
            has_trained = trainer.global_step or _internals.Loop.logger_step.get(trainer)
            fits = has_trained and state and state["global_step"] == trainer.global_step
            self._fit.start(state if fits else None)

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self.engine is not None and self.engine.run.validating:
            total = sum(trainer.num_val_batches)
            known = total if isinstance(total, int) else None
            self.engine.run.record_validation_batch(known, batch, outputs)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.end_validation()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end(trainer, None)
        signals.forget_requeue(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, Paused):
            let_ranks_exit(trainer)
        self._end(trainer, exception)
        self._release()
        exit_if_ranks_paused(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        fit, patches = self._fit, Patches()
        self._release()

        def last_hook(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            patches.undo()
            original(*args, **kwargs)
            assert fit is not None
            fit.engine.trainer_returns()

        if fit is not None and fit.has_started:
            # The module's own hook is the last that can change its weights.
            _internals.Hook.teardown.wrap(pl_module, patches, last_hook)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None and self._fit.state is not None:
            self._fit.state.complete(checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None and self._fit.state is not None:
            self._fit.state.load(checkpoint)

    def state_dict(self) -> dict[str, Any]:
        if self.engine is None or self._fit is None:
            return self._state or {}
        return self._fit.state_dict() | {"global_step": self._fit.trainer.global_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # `test` and `validate` load a checkpoint too, but leave the trainer's step as it is.
        if self._fit is not None:
            self._state = state_dict

    def __getstate__(self) -> dict[str, Any]:
        # Lightning sets the module's `log` methods on every callback, again for each fit.
        passing = ("_fit", "log", "log_dict")
        return {name: v for name, v in super().__getstate__().items() if name not in passing}

    def _end(self, trainer: Any, error: BaseException | None) -> None:
        if (engine := self.engine) is not None:
            self.end_run(error)
            self._state = engine.state_dict() | {"global_step": trainer.global_step}

    def _release(self) -> None:
        if self._fit is not None:
            self._fit.release()
            self._fit = None
