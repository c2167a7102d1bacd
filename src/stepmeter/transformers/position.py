"""Saves the Trainer's position in its data, and resumes exactly there.

The Trainer's own skipping restores the RNG state after the next batch has been loaded, gives a
loader's workers other seeds, and loses its place in a stream that has started over.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from stepmeter.checkpoint.data_order import DataOrder, say_inexact
from stepmeter.checkpoint.portable import save_loadable
from stepmeter.engine.counting import length_of
from stepmeter.engine.patches import Patches
from stepmeter.engine.run import Run
from stepmeter.transformers import generations
from stepmeter.transformers._internals import Saving, Step
from stepmeter.transformers.short_epochs import has_lost_its_epoch, planned_step, store_planned_step

FILE = "stepmeter_ranks.pt"


class Position:
    """Where the Trainer is in an epoch. On a resume it hands the Trainer its own iterator."""

    _run: Run

    def __init__(self, trainer: Any, checkpoint: Path | None, patches: Patches) -> None:
        self._trainer = trainer
        self._loader = trainer.callback_handler.train_dataloader
        self.order = DataOrder(self._loaders)
        (self._place,) = self.order.follow([self._loader])
        self._saved = None
        if checkpoint is not None and (checkpoint / FILE).exists():
            self._saved = torch.load(checkpoint / FILE, map_location="cpu", weights_only=True)
        self._took_over = False
        self._batches: Iterator[Any] | None = None
        Step.fetch.wrap(trainer, patches, self._fetch)
        Saving.load_rng_state.wrap(trainer, patches, self._load_rng_state)
        Saving.begin_epoch.wrap(trainer, patches, self._epoch_hooks)

    def gather(self, run: Run) -> list[dict[str, Any]]:
        """Gather each rank's position. Call it once the run's state is in `trainer.state`."""
        store_planned_step(self._trainer, run, self._place.fetched)
        return self.order.gather(run, generations=generations.capture(self._trainer))

    @staticmethod
    def write(states: list[dict[str, Any]], checkpoint: Path) -> None:
        save_loadable(states, checkpoint / FILE)

    def restore(self, run: Run) -> None:
        self._run, order = run, self.order
        self._took_over = order.load(run, self._saved) and order.resumed is not None
        if self._trainer.args.ignore_data_skip and order.resumed and order.resumed["fetched"]:
            run.warn("the resumed run starts its epoch over, because ignore_data_skip is set")
            self._took_over = False
        if not self._took_over:
            order.resumed = None
        elif has_lost_its_epoch(self._trainer):
            say_inexact(
                run,
                "an earlier epoch was short, and Monitor was added too late to correct the "
                "Trainer's epoch count",
            )
        if order.resumed is not None:
            generations.restore(self._trainer, run, order.resumed.get("generations"))
        order.resume_between_epochs(run)

    def release(self) -> None:
        self._batches = None
        self.order.release()

    def _loaders(self) -> tuple[list[Any], list[Any]]:
        trainer, validation = self._trainer, []
        if trainer.args.dataloader_persistent_workers and trainer.eval_dataset is not None:
            # Only with persistent workers does the Trainer reuse its evaluation loaders.
            names = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]
            validation = [trainer.get_eval_dataloader(name) for name in names]
        return [self._loader], validation

    def _load_rng_state(self, original: Callable[..., None], *args: Any) -> None:
        if not self._took_over:
            original(*args)
            if self._batches is None:
                self._place.begin()

    def _epoch_hooks(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the `on_epoch_begin` hooks, right after which the Trainer makes its iterator."""
        self._batches = None
        self._place.close()
        control = original(*args, **kwargs)
        self._place.begin()
        return control

    def _fetch(self, original: Callable[..., Any], iterator: Any, count: int, *args: Any) -> Any:
        if self._batches is None:
            self._batches = self._open(iterator)
        self._place.window_end = self._place.fetched + count
        return original(self._batches, count, *args)

    def _open(self, trainers: Iterator[Any]) -> Iterator[Any]:
        place, run, length = self._place, self._run, length_of(self._loader)
        if self.order.resumed is not None:
            self.order.replay(run, self._iterate)
            # In a resumed epoch, older Trainers would continue beyond the loader's length.
            return itertools.islice(place, length and max(length - place.fetched, 0))
        if self._took_over and not length:
            # The Trainer believes that a stream is still in its first epoch.
            place.rewind()
            return place.track(self._iterate(self._loader))
        if not self._took_over and not self._trainer.args.ignore_data_skip:
            steps = planned_step(self._trainer) % (run.plan.steps_per_epoch or run.step + 1)
            first_epoch = run.step == run.plan.step
            place.fetched = steps * self._trainer.args.gradient_accumulation_steps * first_epoch
        return place.track(trainers)

    def _iterate(self, loader: Any) -> Iterator[Any]:
        sharded_sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        for owner in (loader, sharded_sampler):
            if owner is not None and hasattr(owner, "set_epoch"):
                owner.set_epoch(self._run.epoch - 1)
        batches: Iterator[Any] = iter(loader)
        return batches
