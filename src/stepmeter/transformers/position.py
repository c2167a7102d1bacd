"""Saves the Trainer's place in its data, and resumes exactly there.

The Trainer's own skipping restores the generators after the next batch has been loaded, gives a
loader's workers other seeds, and loses its place in a stream that has started over.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from accelerate import skip_first_batches

from stepmeter.checkpoint.data_order import DataOrder
from stepmeter.checkpoint.portable import save_loadable
from stepmeter.engine.counting import length_of

if TYPE_CHECKING:
    from stepmeter.transformers.training import Training

FILE = "stepmeter_ranks.pt"


class Position:
    def __init__(self, training: "Training", checkpoint: Path | None) -> None:
        self._training = training
        self._trainer = trainer = training.trainer
        self._loader = trainer.callback_handler.train_dataloader
        self._order = DataOrder(self._loaders)
        self._saved = None
        if checkpoint and training.resumes_own_checkpoint and (checkpoint / FILE).exists():
            self._saved = torch.load(checkpoint / FILE, map_location="cpu", weights_only=True)
        self._loaded = self._took_over = False
        self._batches: Iterator[Any] | None = None
        training.patches.wrap(trainer, "get_batch_samples", self._fetch)
        training.patches.wrap(trainer, "_load_rng_state", self._load_rng_state)
        training.patches.wrap(trainer.callback_handler, "on_epoch_begin", self._epoch_hooks)

    def gather(self) -> list[dict[str, Any]]:
        return self._order.gather(self._training.engine.run)

    @staticmethod
    def write(states: list[dict[str, Any]], checkpoint: Path) -> None:
        save_loadable(states, checkpoint / FILE)

    def before_epoch(self) -> None:
        self._batches = None
        if self._loaded:
            return
        self._loaded = True
        run, order = self._training.engine.run, self._order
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
                self._order.begin_epoch(self._order.moment())

    def _epoch_hooks(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The Trainer makes the epoch's iterator right after these."""
        control = original(*args, **kwargs)
        self._order.begin_epoch(self._order.moment())
        return control

    def _fetch(self, original: Callable[..., Any], iterator: Any, count: int, *args: Any) -> Any:
        if self._batches is None:
            self._batches = self._order.track(self._open(iterator), looks_ahead=True)
        self._order.window_end = self._order.fetched + count
        return original(self._batches, count, *args)

    def _open(self, trainers: Iterator[Any]) -> Iterator[Any]:
        order, run, sized = self._order, self._training.engine.run, length_of(self._loader)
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
        loader, epoch = self._loader, self._training.engine.run.epoch - 1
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
