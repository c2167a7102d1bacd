"""Saves the Trainer's place in its data, and resumes exactly there.

The Trainer's own skipping restores the generators after the next batch has been loaded, gives a
loader's workers other seeds, and loses its place in a stream that has started over.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import skip_first_batches

from stepmeter.checkpoint.data_order import DataOrder
from stepmeter.checkpoint.portable import save_loadable
from stepmeter.engine.counting import length_of
from stepmeter.engine.patches import Patches
from stepmeter.engine.run import Run
from stepmeter.transformers._internals import Saving, Step

FILE = "stepmeter_ranks.pt"


class Position:
    """Where the Trainer is in an epoch. On a resume it hands the Trainer its own iterator."""

    _run: Run

    def __init__(self, trainer: Any, checkpoint: Path | None, patches: Patches) -> None:
        self._trainer = trainer
        self._loader = trainer.callback_handler.train_dataloader
        self._order = DataOrder(self._loaders)
        self._saved = None
        if checkpoint is not None and (checkpoint / FILE).exists():
            self._saved = torch.load(checkpoint / FILE, map_location="cpu", weights_only=True)
        self._took_over = False
        self._batches: Iterator[Any] | None = None
        Step.fetch.wrap(trainer, patches, self._fetch)
        Saving.load_rng_state.wrap(trainer, patches, self._load_rng_state)
        Saving.begin_epoch.wrap(trainer, patches, self._epoch_hooks)

    def gather(self, run: Run) -> list[dict[str, Any]]:
        return self._order.gather(run)

    @staticmethod
    def write(states: list[dict[str, Any]], checkpoint: Path) -> None:
        save_loadable(states, checkpoint / FILE)

    def restore(self, run: Run) -> None:
        self._run, order = run, self._order
        self._took_over = order.load(run, self._saved) and order.resumed is not None
        if self._trainer.args.ignore_data_skip and order.resumed and order.resumed["fetched"]:
            run.warn("the resumed run starts its epoch over, because ignore_data_skip is set")
            self._took_over = False
        if not self._took_over:
            order.resumed = None
        order.resume_between_epochs(run)

    def release(self) -> None:
        """Left to the garbage collector, a loader's workers linger, and then stall it."""
        self._batches = None

    def _loaders(self) -> tuple[list[Any], list[Any]]:
        trainer, validation = self._trainer, []
        if trainer.args.dataloader_persistent_workers and trainer.eval_dataset is not None:
            # Only then does the Trainer keep these from one evaluation to the next.
            names = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]
            validation = [trainer.get_eval_dataloader(name) for name in names]
        return [self._loader], validation

    def _load_rng_state(self, original: Callable[..., None], *args: Any) -> None:
        if not self._took_over:
            original(*args)
            if self._batches is None:
                self._order.begin_epoch(self._order.state())

    def _epoch_hooks(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The Trainer makes the epoch's iterator right after these."""
        self._batches = None
        control = original(*args, **kwargs)
        self._order.begin_epoch(self._order.state())
        return control

    def _fetch(self, original: Callable[..., Any], iterator: Any, count: int, *args: Any) -> Any:
        if self._batches is None:
            self._batches = self._order.track(self._open(iterator), looks_ahead=True)
        self._order.window_end = self._order.fetched + count
        return original(self._batches, count, *args)

    def _open(self, trainers: Iterator[Any]) -> Iterator[Any]:
        order, run, sized = self._order, self._run, length_of(self._loader)
        if order.resumed is not None:
            # Without workers the batches need not be loaded, except those that are looked ahead at.
            cheap = sized and not self._trainer.args.dataloader_num_workers
            skipped = max(order.resumed["fetched"] - 2, 0) if cheap and not order.is_stateful else 0
            return order.replay(run, lambda: self._iterate(skipped), skipped)
        if self._took_over and not sized:
            # The Trainer believes that a stream is still in its first epoch.
            order.rewind_to_start()
            return self._iterate()
        if not self._took_over and not self._trainer.args.ignore_data_skip:
            steps = run.step % (run.plan.steps_per_epoch or run.step + 1)
            first_epoch = run.step == run.plan.step
            order.fetched = steps * self._trainer.args.gradient_accumulation_steps * first_epoch
        return trainers

    def _iterate(self, skipped: int = 0) -> Iterator[Any]:
        loader, epoch = self._loader, self._run.epoch - 1
        sharded_sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        for owner in (loader, sharded_sampler):
            if owner is not None and hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
        if skipped:
            loader = skip_first_batches(loader, skipped)
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(epoch)
        batches: Iterator[Any] = iter(loader)
        return batches
