"""How `Checkpoint` saves in Lightning, in place of the default `ModelCheckpoint`."""

import inspect
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stepmeter.checkpoint.callback import Checkpoint
from stepmeter.checkpoint.signals import NOTHING_TO_SAVE
from stepmeter.checkpoint.trainer_state import Kept, TrainerState, WeightCheck
from stepmeter.checkpoint.weights import first_difference
from stepmeter.checkpoint.workers import Workers
from stepmeter.engine.console import warn_unbuffered
from stepmeter.engine.engine import Engine
from stepmeter.engine.patches import Patches, require
from stepmeter.lightning import slurm
from stepmeter.lightning.choices import is_default
from stepmeter.lightning.position import Position
from stepmeter.monitor import BaseMonitor

if TYPE_CHECKING:
    from stepmeter.lightning.fit import Fit


class Saving(TrainerState):
    shield_workers: Callable[[bool], None]

    def __init__(self, fit: "Fit") -> None:
        self._fit = fit
        self._trainer = trainer = fit.trainer
        self.position = Position(fit)
        self.is_capturing = self._has_started = False
        self._early_signals: list[int] = []
        self._connector = require(trainer, "_checkpoint_connector")
        self._dump = require(self._connector, "dump_checkpoint")
        self._paths = _take_over(trainer, fit.pl)
        # Lightning's handler would exit with status 0, inside a step, after a lone broadcast.
        signals = require(trainer, "_signal_connector")
        fit.patches.wrap(signals, "_sigterm_notifier_fn", self._hold_signal)
        fit.patches.wrap(signals, "_slurm_sigusr_handler_fn", self._requeue)
        fit.patches.wrap(trainer.fit_loop, "run", self._run)
        self.callback = next(c for c in fit.monitor.callbacks if isinstance(c, Checkpoint))
        self.shield_workers = Workers(self.callback.signals, fit.patches).shield
        # Lightning starts the first workers before training begins.
        self.shield_workers(True)

        plugins, strategy = fit.pl.plugins, trainer.strategy
        require(strategy, "_checkpoint_io")
        self._io = strategy.checkpoint_io
        if isinstance(self._io, plugins.AsyncCheckpointIO):
            self._io = self._io.checkpoint_io
        self.uses_own_writer = (
            type(self._io) is not plugins.TorchCheckpointIO
            or type(strategy).save_checkpoint is not fit.pl.strategies.Strategy.save_checkpoint
            or type(trainer).save_checkpoint is not fit.pl.Trainer.save_checkpoint
        )

    @property
    def engine(self) -> Engine:
        assert self._fit.monitor.engine is not None
        return self._fit.monitor.engine

    @property
    def trainer_callbacks(self) -> Sequence[object]:
        return [callback for callback in self._trainer.callbacks if callback is not self._paths]

    @property
    def trainer_stopped(self) -> bool:
        return self._fit.is_ending()

    def started(self) -> None:
        self._has_started = True
        for number in self._early_signals:
            signal.raise_signal(number)

    def complete(self, checkpoint: dict[str, Any]) -> None:
        """Lightning has built a checkpoint, which may be for another callback."""
        if self.is_capturing:
            self.position.add_to(checkpoint)

    def capture(self) -> Mapping[str, Any]:
        checkpoint: Mapping[str, Any] = self._capturing(self._dump, False)
        return checkpoint

    def write(self, state: Mapping[str, Any], path: Path) -> None:
        torch.save(state, path)

    def write_with_trainer(self, path: Path) -> None:
        patches = Patches()
        patches.set(self._trainer.strategy, "_checkpoint_io", self._io)
        try:
            self._capturing(self._trainer.save_checkpoint, path)
        finally:
            patches.undo()

    def weights_in(self, state: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        weights: Mapping[str, Any] = state.get("state_dict", {})
        return weights.items()

    def load_weights(self, path: Path) -> WeightCheck:
        strategy = self._trainer.strategy
        # The run wrote this file itself, and its hyperparameters can be of any type.
        trusting = "weights_only" in inspect.signature(strategy.load_checkpoint).parameters
        checkpoint = strategy.load_checkpoint(path, **({"weights_only": False} if trusting else {}))
        module = self._trainer.lightning_module
        module.on_load_checkpoint(checkpoint)
        strategy.load_model_state_dict(checkpoint, strict=module.strict_loading)
        if (saved := checkpoint.get("state_dict")) is None and path.is_file():
            # A sharding strategy has loaded the weights itself, and taken them out.
            saved = torch.load(path, map_location="cpu", weights_only=False, mmap=True)[
                "state_dict"
            ]
        if saved is None:
            return WeightCheck(compared=False)
        # A sharding strategy gives whole tensors on rank 0 alone.
        loaded = strategy.lightning_module_state_dict()
        return WeightCheck(True, first_difference(saved, loaded) if loaded else None)

    def point_to(self, kept: Kept) -> None:
        trainer, paths = self._trainer, self._paths
        # A script may have taken `trainer.checkpoint_callback` before the fit.
        for holder in (paths, *paths.replaced):
            holder.last_model_path = str(kept.last or "")
            # Without a monitor, Lightning's best is the latest.
            holder.best_model_path = str((kept.best if kept.ranked else kept.last) or "")
            holder.best_model_score = None if kept.best is None else torch.tensor(kept.best_score)
            holder.dirpath = str(self.engine.run.dir)
        # `ckpt_path="best"` asks the first checkpoint callback.
        first = trainer.checkpoint_callback
        if kept.ranked and first is not paths and getattr(first, "monitor", None) is None:
            others = list(self.trainer_callbacks)
            others.insert(others.index(first), paths)
            trainer.callbacks = others

    def announce(self, path: Path) -> None:
        if self._trainer.is_global_zero:
            for logger in self._trainer.loggers:
                logger.after_save_checkpoint(self._paths)

    def _capturing(self, action: Callable[[Any], Any], argument: Any) -> Any:
        self.is_capturing = True
        try:
            return action(argument)
        finally:
            self.is_capturing = False

    def _hold_signal(self, original: object, number: int, frame: object) -> None:
        if self._has_started:
            return
        if self._fit.monitor.engine is None:
            # In the sanity check, or while the loaders start.
            if self._fit.monitor.verbosity != "silent":
                warn_unbuffered(f"received {signal.Signals(number).name}: {NOTHING_TO_SAVE}")
            handlers = require(self._trainer._signal_connector, "_original_handlers")
            if callable(users := handlers.get(number)):
                users(number, frame)
            raise SystemExit(128 + number)
        self._early_signals.append(number)

    def _requeue(self, original: Callable[..., None], number: int, frame: object) -> None:
        """Lightning would save the step that `Checkpoint` has just saved, outside retention."""
        trainer, patches = self._trainer, Patches()
        is_saved = self._has_started and number in self.callback.signals
        if is_saved and slurm.note_requeue(trainer, self._fit.engine.run.dir):
            patches.set(trainer, "save_checkpoint", lambda *args, **kwargs: None)
        try:
            original(number, frame)
        finally:
            patches.undo()

    def _run(self, original: Callable[[], None]) -> None:
        original()
        trainer = self._trainer
        if not self._has_started and trainer.ckpt_path and trainer.global_step:
            # Lightning calls no hook for a finished run, whose end a kill may have cut short.
            monitor: Any = self._fit.monitor
            monitor.on_train_start(trainer, trainer.lightning_module)
            monitor.on_train_end(trainer, trainer.lightning_module)
            # That kill may also have come before an average took the weights' place.
            averaging = getattr(self._fit.pl.callbacks, "WeightAveraging", ())
            for callback in trainer.callbacks:
                is_swa = isinstance(callback, self._fit.pl.callbacks.StochasticWeightAveraging)
                if isinstance(callback, averaging) or (
                    is_swa and not callback.pl_module_contains_batch_norm(trainer.lightning_module)
                ):
                    callback.on_train_end(trainer, trainer.lightning_module)


def supply_last(monitor: BaseMonitor, trainer: Any) -> None:
    """Make `ckpt_path="last"` work. Lightning has looked for it already, before any hook."""
    paths = _paths_in(trainer)
    run_dir = monitor.run_dir or (paths and paths.dirpath)
    last = monitor.last_checkpoint(paths and paths.dirpath)

    def choose(path: Any) -> Any:
        if not (path or last) and not (run_dir and trainer.state.fn == "fit"):
            where = f"in {run_dir}" if run_dir else "unless Monitor is given a run_dir"
            raise ValueError(f'ckpt_path="last" finds no checkpoint {where}')
        return last or path

    choose_checkpoint(trainer, choose)


def choose_checkpoint(trainer: Any, choose: Callable[[Any], Any]) -> None:
    """Call it in `setup`. The trainer then loads `choose(path)` in place of its own `path`."""
    patches = Patches()

    def restore(original: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        patches.undo()
        original(choose(path), *args, **kwargs)

    connector = require(trainer, "_checkpoint_connector")
    patches.wrap(connector, "_restore_modules_and_callbacks", restore)


def _paths_in(trainer: Any) -> Any:
    return next((c for c in trainer.checkpoint_callbacks if hasattr(c, "of_stepmeter")), None)


def _take_over(trainer: Any, pl: Any) -> Any:
    """Put a callback that only holds paths in the default's place. It stays after the fit."""
    if (paths := _paths_in(trainer)) is None:
        paths, plain = pl.callbacks.Checkpoint(), pl.callbacks.ModelCheckpoint()
        # What Lightning's loggers read when they upload checkpoints.
        vars(paths).update(of_stepmeter=True, save_top_k=1, current_score=None, dirpath=None)
        vars(paths).update(best_model_path="", best_model_score=None, last_model_path="")
        alike = (callback for callback in trainer.callbacks if _is_like(callback, plain))
        paths.replaced = [callback for callback in alike if is_default(callback)]
        trainer.callbacks = [*(c for c in trainer.callbacks if c not in paths.replaced), paths]
    return paths


def _is_like(callback: object, plain: object) -> bool:
    """Whether it is of the same class, and has the same value for every argument."""
    return type(callback) is type(plain) and all(
        vars(callback).get(name) == vars(plain).get(name)
        for argument in inspect.signature(type(plain)).parameters
        for name in (argument, f"_{argument}")
    )
