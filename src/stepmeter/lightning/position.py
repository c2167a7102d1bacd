"""Saves Lightning's place in its data, and resumes exactly there."""

import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stepmeter.checkpoint.data_order import DataOrder
from stepmeter.engine.patches import Patches
from stepmeter.engine.run import Run
from stepmeter.lightning import _internals
from stepmeter.lightning._internals import Loader, Saving
from stepmeter.lightning.epoch_sums import EpochSums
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
        self._order = DataOrder(self._loaders)
        self.sums = EpochSums(trainer)
        self._saved: dict[str, Any] | None = None
        # The first of these is the last thing that Lightning calls before it makes an iterator.
        Saving.before_iterator.wrap(trainer, patches, self._before_iterator)
        Saving.reset_batches.wrap(trainer, patches, self._reset)
        Saving.begin_batches.wrap(trainer, patches, self._begin_batches)
        Saving.advance.wrap(trainer, patches, self._advance)

    def add_to(self, checkpoint: dict[str, Any], run: Run) -> None:
        epoch, loop = run.epoch, checkpoint["loops"]["fit_loop"]
        checkpoint["epoch"] = epoch - 1
        if run.epoch_open:
            # Lightning counts an epoch as done when the run ends inside it.
            for counts in loop["epoch_progress"].values():
                counts["processed"] = counts["completed"] = counts["started"] - 1
        else:
            # Under `max_steps` it would otherwise resume in the epoch that has ended.
            batches = loop["epoch_loop.batch_progress"]
            batches.update(current=dict.fromkeys(batches["current"], 0), is_last_batch=False)
        checkpoint[KEY] = {
            "ranks": self._order.gather(run),
            "sums": run.ranks.gather(self.sums.state_dict()),
            "reload_epoch": Saving.reload_epoch.get(self._trainer),
            # Plateau schedulers and early stopping may read these before the next validation.
            "metrics": {
                k: v for k, v in self._trainer.callback_metrics.items() if safe_name(k) == k
            },
        }

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get(KEY)

    def restore(self, run: Run) -> None:
        self._run, trainer, saved = run, self._trainer, self._saved or {}
        self._order.load(run, saved.get("ranks"))
        if self._order.resumed is None:
            return
        Saving.reload_epoch.set(trainer, saved["reload_epoch"])
        if len(sums := saved.get("sums", ())) == run.plan.world_size:
            self.sums.load_state_dict(sums[run.rank])
        trainer.callback_metrics.update(saved["metrics"])
        if trainer.enable_validation:
            # Lightning may leave this for later, but these loaders have state to take back too.
            trainer.validating = True
            self._loop.epoch_loop.val_loop.setup_data()
            trainer.training = True
        if not self._order.resumed["fetched"]:
            _internals.end_restart(self._trainer)
            self._order.resume_between_epochs(run)
            return
        for callback in trainer.callbacks:
            # Lightning leaves out this hook when it resumes inside an epoch.
            if isinstance(callback, self._pl.callbacks.GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer)

    def _loaders(self) -> tuple[list[Any], list[Any]]:
        training = Saving.training_loader.get(self._trainer)
        validation = Saving.validation_loader.get(self._trainer)
        return training.flattened, getattr(validation, "flattened", [])

    def _before_iterator(self, original: Callable[[], None]) -> None:
        original()
        self._order.begin_epoch(self._order.state())

    def _reset(self, original: Callable[[], None]) -> None:
        if self._order.resumed is None:
            return original()
        with warnings.catch_warnings():
            # Lightning takes the loader to start over, which is what we are about to prevent.
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
            return original()

    def _begin_batches(self, original: Callable[[Any], None], fetcher: Any) -> None:
        order, loader = self._order, Saving.training_loader.get(self._trainer)
        if order.resumed is not None:
            original(fetcher)
            used = self._loop.epoch_loop.batch_progress.current.ready
            order.replay(self._run, lambda: iter(fetcher), buffered=not fetcher.length)
            fetcher.fetched = max(fetcher.fetched, used + len(getattr(fetcher, "batches", ())))
            _internals.end_restart(self._trainer)
            return
        before, iterator = order.state(), Loader.iterator.get(loader)
        original(fetcher)
        if Loader.iterator.get(loader) is not iterator:
            order.begin_epoch(before)

    def _advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        self._order.before_fetch(looks_ahead=fetcher.length is None)
        batches = self._loop.epoch_loop.batch_progress.total
        before = batches.ready
        original(fetcher)
        # After one of Lightning's own checkpoints, the first call may fetch nothing.
        self._order.fetched -= batches.ready == before
