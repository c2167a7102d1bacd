"""Saves Lightning's place in its data, and resumes exactly there."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stepmeter.checkpoint.data_order import DataOrder
from stepmeter.engine.patches import require
from stepmeter.lightning.epoch_sums import EpochSums
from stepmeter.store.secrets import safe_name

if TYPE_CHECKING:
    from stepmeter.lightning.fit import Fit

KEY = "stepmeter"
"""Our entry in the checkpoint, beside the `Monitor`'s state as a callback."""


class Position:
    def __init__(self, fit: "Fit") -> None:
        self._fit = fit
        self._trainer = trainer = fit.trainer
        self._loop = loop = trainer.fit_loop
        self._order = DataOrder(self._loaders)
        self.sums = EpochSums(trainer)
        self._saved: dict[str, Any] | None = None
        self._has_begun = False
        for name in ("_restarting", "_last_train_dl_reload_epoch", "_combined_loader"):
            require(loop, name)
        # The first of these is the last thing that Lightning calls before it makes an iterator.
        fit.patches.wrap(loop, "_load_combined_loader_states", self._before_iterator)
        fit.patches.wrap(loop.epoch_loop, "reset", self._reset)
        fit.patches.wrap(loop.epoch_loop, "on_run_start", self._begin_batches)
        fit.patches.wrap(loop.epoch_loop, "advance", self._advance)

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        run = self._fit.engine.run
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
            "reload_epoch": self._loop._last_train_dl_reload_epoch,
            # Plateau schedulers and early stopping may read these before the next validation.
            "metrics": {
                k: v for k, v in self._trainer.callback_metrics.items() if safe_name(k) == k
            },
        }

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get(KEY)

    def before_epoch(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        run, trainer, saved = self._fit.engine.run, self._trainer, self._saved or {}
        self._order.load(run, saved.get("ranks"))
        if self._order.resumed is None:
            return
        self._loop._last_train_dl_reload_epoch = saved["reload_epoch"]
        if len(sums := saved.get("sums", ())) == run.plan.world_size:
            # It wraps one of these hooks, so it must be undone before that one is.
            self.sums.load_state_dict(sums[run.rank], self._fit.hooks)
        trainer.callback_metrics.update(saved["metrics"])
        if trainer.enable_validation:
            # Lightning may leave this for later, but these loaders have state to take back too.
            trainer.validating = True
            self._loop.epoch_loop.val_loop.setup_data()
            trainer.training = True
        if not self._order.resumed["fetched"]:
            self._end_restart()
            self._order.resume_between_epochs(run)
            return
        for callback in trainer.callbacks:
            # Lightning leaves out this hook when it resumes inside an epoch.
            if isinstance(callback, self._fit.pl.callbacks.GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer)

    def _loaders(self) -> tuple[list[Any], list[Any]]:
        validation = require(self._loop.epoch_loop.val_loop, "_combined_loader")
        return self._loop._combined_loader.flattened, getattr(validation, "flattened", [])

    def _before_iterator(self, original: Callable[[], None]) -> None:
        original()
        self._order.begin_epoch(self._order.moment())

    def _reset(self, original: Callable[[], None]) -> None:
        if self._order.resumed is None:
            return original()
        with warnings.catch_warnings():
            # Lightning takes the loader to start over, which is what we are about to prevent.
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")
            return original()

    def _begin_batches(self, original: Callable[[Any], None], fetcher: Any) -> None:
        order, loader = self._order, self._loop._combined_loader
        if order.resumed is not None:
            original(fetcher)
            used = self._loop.epoch_loop.batch_progress.current.ready
            order.replay(self._fit.engine.run, lambda: iter(fetcher), buffered=not fetcher.length)
            fetcher.fetched = max(fetcher.fetched, used + len(getattr(fetcher, "batches", ())))
            self._end_restart()
            return
        moment, iterator = order.moment(), require(loader, "_iterator")
        original(fetcher)
        if loader._iterator is not iterator:
            order.begin_epoch(moment)

    def _advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        self._order.before_fetch(looks_ahead=fetcher.length is None)
        batches = self._loop.epoch_loop.batch_progress.total
        before = batches.ready
        original(fetcher)
        # After one of Lightning's own checkpoints, the first call may fetch nothing.
        self._order.fetched -= batches.ready == before

    def _end_restart(self) -> None:
        """A restarting loop guesses where it stopped, and skips validations and schedulers."""
        for loop in (self._loop, self._loop.epoch_loop, self._loop.epoch_loop.val_loop):
            loop._restarting = loop._resuming_from_checkpoint = False
