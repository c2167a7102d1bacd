"""Saves Lightning's position in its data, and resumes exactly there."""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterator
from operator import getitem
from types import ModuleType
from typing import Any

from stepmeter.checkpoint.data_order import DataOrder
from stepmeter.checkpoint.place import Place
from stepmeter.engine.patches import Patches
from stepmeter.engine.run import Run
from stepmeter.lightning import _internals
from stepmeter.lightning._internals import Loader, Saving
from stepmeter.lightning.epoch_sums import EpochSums
from stepmeter.lightning.reloads import Reloads
from stepmeter.store.secrets import safe_name

KEY = "stepmeter"
"""Our entry in the checkpoint, beside the `Monitor`'s state as a callback."""


class Position:
    """Where Lightning is in an epoch: its loaders, the RNG state and the metrics so far."""

    _run: Run

    def __init__(self, trainer: Any, pl: ModuleType, patches: Patches) -> None:
        self._trainer = trainer
        self._pl = pl
        self._loop = trainer.fit_loop
        self.order = DataOrder(self._loaders)
        self.sums = EpochSums(trainer)
        self._saved: dict[str, Any] | None = None
        self._real_loaders: list[Any] | None = None
        self._datamodule_state: Any = None
        self._reloads = [
            Reloads(
                trainer, patches, Saving.set_up_data, Saving.training_loader, Saving.reload_epoch
            ),
            Reloads(
                trainer,
                patches,
                Saving.set_up_validation_data,
                Saving.validation_loader,
                Saving.validation_reload_epoch,
            ),
        ]
        Saving.set_up_data.wrap(trainer, patches, self._set_up_data)
        # This is the last thing that Lightning calls before it makes an iterator.
        Saving.before_iterator.wrap(trainer, patches, self._before_iterator)
        Saving.reset_batches.wrap(trainer, patches, self._reset)
        Saving.begin_batches.wrap(trainer, patches, self._begin_batches)

    def release(self) -> None:
        self.order.release()

    def add_to(self, checkpoint: dict[str, Any], run: Run) -> None:
        epoch, loop = run.epoch, checkpoint["loops"]["fit_loop"]
        checkpoint["epoch"] = epoch - 1
        batches, sums = loop["epoch_loop.batch_progress"], self.sums.state_dict()
        for counts in (batches["total"], batches["current"]):
            # An error in `on_train_batch_end` leaves a batch processed but not completed.
            counts["completed"] = counts["processed"]
        if run.epoch_open:
            # Lightning counts an epoch as done when the run ends inside it.
            for counts in loop["epoch_progress"].values():
                counts["processed"] = counts["completed"] = counts["started"] - 1
        else:
            # Under `max_steps`, Lightning would otherwise resume in the epoch that has ended.
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
            for counts in loop["epoch_progress"].values():
                if counts["completed"] != counts["ready"]:
                    # An error has cut an epoch's start or end short.
                    counts.update(dict.fromkeys(counts, run.completed_epochs))
                    sums = {"logged": {}, "metrics": {}}
        checkpoint[KEY] = {
            "ranks": self.order.gather(
                run,
                fetcher=_internals.fetcher_counts(Saving.fetcher.get(self._trainer)),
                reloads=[reloads.state_dict() for reloads in self._reloads],
            ),
            "sums": run.ranks.gather(sums),
            "reload_epoch": Saving.reload_epoch.get(self._trainer),
            # Plateau schedulers and early stopping may read these before the next validation.
            "metrics": {
                k: v for k, v in self._trainer.callback_metrics.items() if safe_name(k) == k
            },
        }

    def load(self, checkpoint: dict[str, Any]) -> None:
        trainer, self._saved = self._trainer, checkpoint.get(KEY)
        if self._saved is not None and trainer.reload_dataloaders_every_n_epochs:
            ranks = self._saved["ranks"]
            states = ranks[trainer.global_rank % len(ranks)].get("reloads", ())
            for reloads, state in zip(self._reloads, states, strict=False):
                reloads.load_state_dict(state)
            name = type(trainer.datamodule).__qualname__
            self._datamodule_state = copy.deepcopy(checkpoint.get(name))

    def restore(self, run: Run) -> None:
        self._run, trainer, saved = run, self._trainer, self._saved or {}
        self._follow_unseen_loaders()
        self.order.load(run, saved.get("ranks"))
        if self.order.resumed is not None and trainer.enable_validation:
            # Lightning may set up the validation loaders later, but their state must be restored
            # now.
            trainer.validating = True
            self._loop.epoch_loop.val_loop.setup_data()
            trainer.training = True
        for reloads in self._reloads:
            reloads.end_resume()
        if self.order.resumed is None:
            return
        if self._datamodule_state is not None:
            # The data module may count the requests for loaders, and this launch has made an extra
            # one.
            trainer.datamodule.load_state_dict(self._datamodule_state)
        Saving.reload_epoch.set(trainer, saved["reload_epoch"])
        if len(sums := saved.get("sums", ())) == run.plan.world_size:
            self.sums.load_state_dict(sums[run.rank])
        trainer.callback_metrics.update(saved["metrics"])
        if not self.order.resumed["fetched"]:
            _internals.end_restart(self._trainer)
            self.order.resume_between_epochs(run)
            return
        for callback in trainer.callbacks:
            # Lightning leaves out this hook when it resumes inside an epoch.
            if isinstance(callback, self._pl.callbacks.GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer)

    def _loaders(self) -> tuple[list[Any], list[Any]]:
        training = Saving.training_loader.get(self._trainer)
        validation = Saving.validation_loader.get(self._trainer)
        return training.flattened, getattr(validation, "flattened", [])

    def _set_up_data(self, original: Callable[[], None]) -> None:
        try:
            original()
        finally:
            self._end_iterator()

    def _before_iterator(self, original: Callable[[], None]) -> None:
        original()
        self.order.follow(self._loaders()[0])
        # A resume makes its own iterator later, so this one need not start any workers.
        is_resuming = self._saved is not None and not hasattr(self, "_run")
        self._begin_iterator(_open_when_asked if is_resuming else _open)

    def _begin_iterator(self, first_open: Callable[[Place], Iterator[Any]]) -> None:
        """Swap in stand-ins for the loaders, so that a `Place` tracks each one's next iterator.

        Lightning's iterator keeps the list that it finds, also after `_end_iterator`.
        """
        loader = Saving.training_loader.get(self._trainer)
        self._real_loaders = Loader.loaders.get(loader)
        Loader.loaders.set(loader, [_StandIn(place, first_open) for place in self.order.places])

    def _end_iterator(self) -> None:
        if self._real_loaders is None:
            return
        Loader.loaders.set(Saving.training_loader.get(self._trainer), self._real_loaders)
        self._real_loaders = None
        for place in self.order.places:
            place.buffered = self._buffers_a_batch()

    def _follow_unseen_loaders(self) -> None:
        """Track loaders that Lightning started before our `setup`, as a data module can cause."""
        if self.order.follows(loaders := self._loaders()[0]):
            return
        places = self.order.follow(loaders)
        running = Loader.iterator.get(Saving.training_loader.get(self._trainer))
        if running is None or len(running.iterators) != len(places):
            return
        running.iterables = [_StandIn(place, _open) for place in places]
        for index, place in enumerate(places):
            place.begin()
            place.fetched = place.buffered = self._buffers_a_batch()
            running.iterators[index] = place.track(running.iterators[index])

    def _buffers_a_batch(self) -> bool:
        """Without a length, Lightning fetches a batch in advance to know which is the last."""
        fetcher = Saving.fetcher.get(self._trainer)
        return hasattr(fetcher, "batches") and fetcher.length is None

    def _reset(self, original: Callable[[], None]) -> None:
        if self.order.resumed is None:
            return original()
        with warnings.catch_warnings():
            # Lightning assumes that the loader starts over, which is what we are about to prevent.
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
            return original()

    def _begin_batches(self, original: Callable[[Any], None], fetcher: Any) -> None:
        self._follow_unseen_loaders()
        if (saved := self.order.resumed) is None:
            self._begin_iterator(_open)
            try:
                return original(fetcher)
            finally:
                self._end_iterator()
        # Lightning is still restarting, so it makes no iterator of its own here.
        original(fetcher)
        _internals.end_restart(self._trainer)
        self.order.replay(self._run)
        self._begin_iterator(lambda place: place)
        try:
            iter(fetcher)
        finally:
            self._end_iterator()
        used = self._loop.epoch_loop.batch_progress.current.ready
        fetcher.fetched += used
        if len(saved["places"]) == len(self.order.places):
            _internals.load_fetcher_counts(fetcher, saved.get("fetcher", {}))
        return None


class _StandIn:
    """Stands in for a loader in Lightning's iterator, which calls `iter` again to cycle it."""

    def __init__(self, place: Place, first_open: Callable[[Place], Iterator[Any]]) -> None:
        self._place = place
        self._open = first_open

    def __iter__(self) -> Iterator[Any]:
        open_place, self._open = self._open, _open
        return open_place(self._place)

    def __len__(self) -> int:
        return len(self._place.loader)

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ([self._place.loader], 0)


def _open(place: Place) -> Iterator[Any]:
    place.begin()
    return place.track(iter(place.loader))


def _open_when_asked(place: Place) -> Iterator[Any]:
    place.begin()
    return place.track(itertools.chain(place.loader))
