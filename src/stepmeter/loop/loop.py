"""The adapter for a training loop that the user writes."""

import dataclasses
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from stepmeter.checkpoint.callback import has_checkpoint
from stepmeter.checkpoint.resume_check.given import GivenSettings
from stepmeter.checks import check_count
from stepmeter.engine.callback import Callback
from stepmeter.engine.counting import length_of
from stepmeter.engine.engine import Engine
from stepmeter.engine.pause import Paused, let_ranks_exit
from stepmeter.engine.run import Replay, TakeMetrics
from stepmeter.loop.plan import LoopSettings, make_plan, require_equal_lengths
from stepmeter.loop.state import LoopState
from stepmeter.loop.steps import Steps
from stepmeter.monitor import BaseMonitor
from stepmeter.records.types import Part

Batch = TypeVar("Batch")
_MOST_IDLE_EPOCHS = 100


class Loop(BaseMonitor):
    """Record a training loop that you write yourself, and run stepmeter's callbacks in it.

    Args:
        model: The model, already on its device.
        optimizer: One optimizer, or a list of them.
        callbacks: stepmeter callbacks, in any order.
        run_dir: The directory for the run's logs and checkpoints. It is required, here or in a
            config.
        keep: Other objects to save in checkpoints, by name, such as `{"scheduler": scheduler}`.
            Each needs `state_dict` and `load_state_dict`.
        resume: A checkpoint to resume from, such as `sm.latest_checkpoint(run_dir)`.
        accumulate: The number of micro-batches in a step, for gradient accumulation. Call
            `optimizer.step()` only when `loop.step_due` is true.
        backend: The `Accelerator`, `Fabric` or `GradScaler` that runs the backward pass.
        options: Any other argument of `Monitor`, such as `verbosity` or `config`.

    Example:
        ```python
        import torch
        from stepmeter.loop import Loop

        model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.AdamW(model.parameters())
        with Loop(model, optimizer, run_dir="runs/a") as loop:
            for batch in loop.batches(torch.randn(4, 2, 8), epochs=3):
                loop.backward(model(batch).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        ```
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *callbacks: Callback,
        run_dir: str | os.PathLike[str] | None = None,
        keep: Mapping[str, Any] | None = None,
        resume: str | os.PathLike[str] | None = None,
        accumulate: int | None = None,
        backend: Any = None,
        **options: Any,
    ) -> None:
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if (
            not isinstance(model, nn.Module)
            or not optimizers
            or not all(isinstance(each, Optimizer) for each in optimizers)
        ):
            raise TypeError(
                "Loop takes the model and its optimizer first: Loop(model, optimizer, *callbacks); "
                f"got {type(model).__name__} and {type(optimizer).__name__}"
            )
        for name, value in (keep or {}).items():
            if not hasattr(value, "state_dict") or not hasattr(value, "load_state_dict"):
                raise TypeError(f"keep[{name!r}] needs state_dict and load_state_dict methods")
        if backend is not None and not (hasattr(backend, "backward") or hasattr(backend, "scale")):
            raise TypeError(
                f"backend must be an Accelerator, Fabric or GradScaler; got {backend!r}"
            )
        own_count = getattr(backend, "gradient_accumulation_steps", None)
        if None not in (own_count, accumulate) and own_count != accumulate:
            raise ValueError(
                f"accumulate is {accumulate}, but the Accelerator accumulates {own_count} batches. "
                "Set it on the Accelerator alone."
            )
        super().__init__(*callbacks, run_dir=run_dir, **options)
        if self.run_dir is None:
            raise TypeError(
                'Loop needs run_dir, here or in its config: Loop(..., run_dir="runs/a")'
            )
        self._settings = LoopSettings(
            model,
            optimizers,
            dict(keep or {}),
            None if resume is None else Path(resume),
            check_count("accumulate", own_count or 1 if accumulate is None else accumulate),
            backend,
        )
        self.state: LoopState | None = None
        self.step_due = False
        """Whether the current batch is the last of its step."""
        self.wants_to_stop = self.stopped_early = False
        self._began: float | None = None
        self._steps: Steps | None = None
        self._loader: Iterable[Any] = ()

    def __enter__(self) -> Self:
        self._began = time.perf_counter()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self.engine is not None:
            self.engine.status.is_idle = False
        try:
            if (engine := self.engine) is not None and engine.run.total_steps is not None:
                self.stopped_early &= (
                    engine.run.step + engine.recorder.updated < engine.run.total_steps
                )
            if isinstance(error, Paused):
                let_ranks_exit(self._settings.backend)
            self.end_run(error)
        finally:
            if self._steps is not None:
                self._steps.release()
            if self.state is not None:
                self.state.place.release()
            self._began = self._steps = None

    def batches(
        self, loader: Iterable[Batch], *, epochs: int | None = None, steps: int | None = None
    ) -> Iterator[Batch]:
        """Yield the run's batches, until it reaches its length or a callback stops it.

        With neither `epochs` nor `steps`, the run is one epoch long. With both, it ends at
        whichever comes first.

        Args:
            loader: The training data, such as a `DataLoader`. It is iterated once for each epoch.
            epochs: The number of epochs to train for.
            steps: The number of optimizer steps to train for.
        """
        if self._began is None or self.engine is not None:
            raise RuntimeError(
                "Call loop.batches(loader, epochs=...) once, inside `with Loop(...) as loop:`"
            )
        steps = None if steps is None else check_count("steps", steps)
        epochs = (None if steps else 1) if epochs is None else check_count("epochs", epochs)
        self._loader = loader
        self._limits = {"epochs": epochs, "steps": steps}
        settings, length = self._settings, length_of(loader)
        plan = make_plan(settings, self.run_directory(str), self._began, length, epochs, steps)
        self.given = GivenSettings(plan.optimizers, [*settings.keep.values()])
        # A sampler can give more batches than its length says.
        plan = dataclasses.replace(plan, total_is_estimate=steps is None)
        if settings.resume is not None or has_checkpoint(self.callbacks):
            self.state = LoopState(settings, plan, loader)
            plan = dataclasses.replace(plan, state=self.state.load())
        require_equal_lengths(plan, length, steps and steps * settings.accumulate)
        self.begin_run(engine := self.make_engine(plan, self))
        self._steps = Steps(engine.recorder, settings)
        return self._run(engine, self._steps, loader)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Call this instead of `loss.backward()`.

        Args:
            loss: The micro-batch's loss. Do not divide it for gradient accumulation, since this
                method does that.
            kwargs: Passed on to the backward call, such as `retain_graph=True`.
        """
        if self._steps is None:
            raise RuntimeError("Call loop.backward(loss) inside `for batch in loop.batches(...)`")
        self._steps.backward(loss, kwargs)

    def stop(self) -> None:
        """The engine's own flag ends `batches`."""

    def hand_over_rates(self, replace_scheduler: bool) -> None:
        """A loop has no logs or default scheduler of its own."""

    def replayer(self, batch: Any) -> Replay:
        assert self._steps is not None
        return self._steps.replayer()

    def tokenizer(self) -> Any:
        return getattr(getattr(self._loader, "dataset", self._loader), "tokenizer", None)

    def validator(self) -> None:
        """A loop validates through `Validation`."""

    def describe(self) -> Mapping[str, Any]:
        options = {**self._limits, "accumulate": self._settings.accumulate}
        return {"options": options, "hyperparameters": {}, "loaders": {"train": self._loader}}

    def connect_loggers(self, take_metrics: TakeMetrics) -> bool:
        return False

    def _run(self, engine: Engine, steps: Steps, loader: Iterable[Batch]) -> Iterator[Batch]:
        run, length, epochs = engine.run, length_of(loader), self._limits["epochs"]
        status, enter = engine.status, engine.recorder.enter
        last_busy_epoch = run.completed_epochs
        # Until the batches run out, only a `break` can end the run without an error.
        self.stopped_early = True
        for epoch in itertools.count(run.completed_epochs + 1):
            if engine.is_over or epoch > (epochs or epoch):
                break
            if epochs is None and epoch > last_busy_epoch + _MOST_IDLE_EPOCHS:
                raise RuntimeError(
                    f"No optimizer has stepped in {_MOST_IDLE_EPOCHS} epochs, so steps="
                    f"{self._limits['steps']} would never be reached. Call step() on the "
                    "optimizer that was given to Loop."
                )
            engine.expect_epoch(epoch)
            engine.begin_epoch(epoch)
            _set_epoch(loader, epoch - 1)
            enter(Part.DATA)
            iterator, done = self.state.iterate(run) if self.state else (iter(loader), 0)
            expects_end = False
            for batch in iterator:
                if expects_end:
                    expects_end = False
                    if self._is_over_beyond_length(engine):
                        break
                done, step = done + 1, status.step
                self.step_due = steps.begin_batch(batch, last_in_epoch=done == length)
                try:
                    yield batch
                except GeneratorExit:
                    status.is_idle = not status.has_ended
                    raise
                steps.end_batch()
                if status.step > step:
                    last_busy_epoch = epoch
                    engine.after_batch(epoch_ends_next=(expects_end := done == length))
                    if not expects_end and engine.is_over:
                        break
                    if expects_end and self.state is not None:
                        self.state.place.note_next_fetch()
                enter(Part.DATA)
            else:
                if not done:
                    raise ValueError(
                        f"The loader gave no batch in epoch {epoch}. For several epochs pass "
                        "something that can be iterated more than once, such as a DataLoader."
                    )
                enter(Part.OTHER)
                if not engine.is_over and epoch != epochs:
                    engine.expect_epoch(epoch + 1)
                engine.end_epoch(data_ended=True)
        self.stopped_early = False
        self.end_run()

    def _is_over_beyond_length(self, engine: Engine) -> bool:
        """The epoch has not ended where it should, so what was due there is done a batch late."""
        if self.state is not None:
            self.state.place.buffered = True
        engine.after_batch(epoch_ends_next=False)
        if self.state is not None and not engine.is_over:
            self.state.place.buffered = False
        return engine.is_over


def _set_epoch(loader: Any, epoch: int) -> None:
    """A distributed sampler repeats its order unless it is told the epoch."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None))
    for owner in (loader, *samplers):
        if owner is not None and hasattr(owner, "set_epoch"):
            owner.set_epoch(epoch)
    if hasattr(loader, "_num_iter_calls"):
        # Fabric sets the epoch again, from a count that a resume has lost.
        loader._num_iter_calls = epoch
