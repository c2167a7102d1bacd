"""Lightning's state in a checkpoint, which `Checkpoint` saves in place of `ModelCheckpoint`."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import torch

from stepmeter.checkpoint.data_order import say_inexact
from stepmeter.checkpoint.finding import newer
from stepmeter.checkpoint.in_place import load_optimizers
from stepmeter.checkpoint.sharded import loading
from stepmeter.checkpoint.sharded.shards import Shards
from stepmeter.checkpoint.trainer_state import Kept, Loaded, SaveSettings, TrainerState, WeightCheck
from stepmeter.checkpoint.weights import first_difference
from stepmeter.checkpoint.workers import Workers
from stepmeter.engine.patches import Patches
from stepmeter.engine.run import Run
from stepmeter.lightning import _internals, shards
from stepmeter.lightning._internals import Loop, Saving
from stepmeter.lightning.averaging import resume_averaging
from stepmeter.lightning.position import Position
from stepmeter.monitor import BaseMonitor
from stepmeter.store import layout

_MID_STEP = "stepmeter_mid_step"


class LightningState(TrainerState):
    """Lightning builds the checkpoint, and the place in the data is added to it."""

    def __init__(
        self, trainer: Any, pl: ModuleType, signals: Collection[int], patches: Patches
    ) -> None:
        self._trainer = trainer
        self._pl = pl
        self.position = Position(trainer, pl, patches)
        self.order = self.position.order
        self._captured_run: Run | None = None
        self._lost_gradients = False
        self._paths = _replace_default_saving(trainer, pl)
        self._workers = Workers(signals, patches)
        # Lightning starts the first workers before training begins.
        self._workers.shield(True)

        self._io = trainer.strategy.checkpoint_io
        if isinstance(self._io, pl.plugins.AsyncCheckpointIO):
            self._io = self._io.checkpoint_io

    @cached_property
    def settings(self) -> SaveSettings:  # type: ignore[override]
        """They are first read as training begins, when DeepSpeed has its engine."""
        trainer, pl = self._trainer, self._pl
        reason = _own_writer_reason(trainer, self._io, pl)
        return SaveSettings(
            writes=trainer.is_global_zero,
            in_shards=reason is None and shards.stock_strategy(trainer, pl) is not None,
            own_writer_reason=reason,
            callbacks=self._other_callbacks(),
            shield_workers=self._workers.shield,
        )

    @property
    def is_capturing(self) -> bool:
        """Whether the checkpoint that Lightning is building is ours, and not another callback's."""
        return self._captured_run is not None

    def complete(self, checkpoint: dict[str, Any]) -> None:
        if self._captured_run is not None:
            self.position.add_to(checkpoint, run := self._captured_run)
            if run.plan.deepspeed is not None:
                checkpoint[_MID_STEP] = run.step_open

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._lost_gradients = checkpoint.get(_MID_STEP, False)
        self.position.load(checkpoint)

    def release(self) -> None:
        self._workers.shield(False)

    def capture(self, run: Run) -> Mapping[str, Any]:
        checkpoint: Mapping[str, Any] = self._capturing(run, Saving.dump.get(self._trainer), False)
        return checkpoint

    def capture_shards(self, run: Run) -> Shards:
        if (deepspeed := run.plan.deepspeed) is not None:
            return shards.of_deepspeed(self._trainer, deepspeed, {**self.capture(run)})
        return shards.of_model_parallel(self._trainer, lambda: {**self.capture(run)})

    def restore(self, run: Run) -> None:
        if self._lost_gradients:
            say_inexact(
                run,
                "the checkpoint lacks the gradients that DeepSpeed was carrying into the next "
                "epoch. Make an epoch's batches a multiple of accumulate_grad_batches",
            )
        self.position.restore(run)
        if run.plan.checkpoint is not None:
            resume_averaging(self._trainer, self._pl)

    def write(self, state: Mapping[str, Any], path: Path) -> None:
        torch.save(state, path)

    def write_with_trainer(self, run: Run, path: Path) -> None:
        patches = Patches()
        Saving.checkpoint_io.replace(self._trainer, patches, self._io)
        try:
            self._capturing(run, self._trainer.save_checkpoint, path)
        finally:
            patches.undo()

    def weights_in(self, state: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        weights: Mapping[str, Any] = state.get("state_dict", {})
        return weights.items()

    def load_weights(self, run: Run, path: Path) -> WeightCheck:
        if self.settings.in_shards and loading.has_shards(path):
            return self._load_shards(_read_unsharded(path), path)
        return self._load_model(self._read(path), path)

    def load_training_state(self, run: Run, path: Path) -> Loaded:
        trainer, plan, in_shards = self._trainer, run.plan, self.settings.in_shards
        checkpoint = _read_unsharded(path) if in_shards else self._read(path)
        scaler = checkpoint.get(type(trainer.precision_plugin).__qualname__)
        if in_shards:
            places = [(f"optimizer_{index}",) for index in range(len(plan.optimizers))]
            model, differing = trainer.strategy.model, self._load_shards(checkpoint, path).differing
            differing = differing or loading.load_optimizers(path, places, model, plan, scaler)
        else:
            # Lightning's WeightAveraging puts the average in the place of the trained weights.
            weights = checkpoint["state_dict"]
            checkpoint["state_dict"] = checkpoint.get("current_model_state", weights)
            differing = self._load_model(checkpoint, path).differing
            differing = differing or load_optimizers(plan, checkpoint["optimizer_states"], scaler)
        monitor = next(each for each in trainer.callbacks if isinstance(each, BaseMonitor))
        return Loaded(checkpoint["callbacks"][cast(Any, monitor).state_key]["totals"], differing)

    def _load_shards(self, unsharded: dict[str, Any], path: Path) -> WeightCheck:
        """In the order of Lightning's own load, which would take the optimizer back too."""
        differing = loading.load_model(path, "state_dict", self._trainer.strategy.model)
        self._trainer.lightning_module.on_load_checkpoint(unsharded)
        return WeightCheck(True, differing)

    def _read(self, path: Path) -> dict[str, Any]:
        load = self._trainer.strategy.load_checkpoint
        # The run wrote this file itself, and its hyperparameters can be of any type.
        trusting = "weights_only" in inspect.signature(load).parameters
        checkpoint: dict[str, Any] = load(path, **({"weights_only": False} if trusting else {}))
        return checkpoint

    def _load_model(self, checkpoint: dict[str, Any], path: Path) -> WeightCheck:
        strategy = self._trainer.strategy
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

    def is_between_steps(self, run: Run) -> bool:
        batches = self._trainer.fit_loop.epoch_loop.batch_progress.current
        return bool(batches.processed == batches.ready)

    def has_run_out(self) -> bool:
        return Loop.ran_out.get(self._trainer)()

    def point_to(self, run: Run, kept: Kept) -> None:
        trainer, paths = self._trainer, self._paths
        # A script may have taken `trainer.checkpoint_callback` before the fit.
        for holder in (paths, *paths.replaced):
            holder.last_model_path = str(kept.last or "")
            # Without a monitor, Lightning's best is the latest.
            holder.best_model_path = str((kept.best if kept.ranked else kept.last) or "")
            holder.best_model_score = None if kept.best is None else torch.tensor(kept.best_score)
            holder.dirpath = str(run.dir)
        # `ckpt_path="best"` asks the first checkpoint callback.
        first = trainer.checkpoint_callback
        if kept.ranked and first is not paths and getattr(first, "monitor", None) is None:
            others = self._other_callbacks()
            others.insert(others.index(first), paths)
            trainer.callbacks = others

    def announce(self, path: Path) -> None:
        if self._trainer.is_global_zero:
            for logger in self._trainer.loggers:
                logger.after_save_checkpoint(self._paths)

    def _other_callbacks(self) -> list[Any]:
        return [callback for callback in self._trainer.callbacks if callback is not self._paths]

    def _capturing(self, run: Run, action: Callable[[Any], Any], argument: Any) -> Any:
        self._captured_run = run
        try:
            return action(argument)
        finally:
            self._captured_run = None


def supply_last(monitor: BaseMonitor, trainer: Any) -> None:
    """Make `ckpt_path="last"` work. Lightning has looked for it already, before any hook."""
    paths = _paths_in(trainer)
    run_dir = monitor.run_dir or (paths and paths.dirpath)
    last = monitor.last_checkpoint(paths and paths.dirpath)

    def choose(path: Any) -> Any:
        if not (path or last) and not (run_dir and trainer.state.fn == "fit"):
            where = f"in {run_dir}" if run_dir else "unless Monitor is given a run_dir"
            raise ValueError(f'ckpt_path="last" finds no checkpoint {where}')
        return newer(last, path)

    _internals.choose_checkpoint(trainer, choose)


def _read_unsharded(folder: Path) -> dict[str, Any]:
    saved: dict[str, Any] = torch.load(folder / layout.UNSHARDED_STATE, "cpu", weights_only=False)
    return saved


def _own_writer_reason(trainer: Any, io: Any, pl: ModuleType) -> str | None:
    sharding = shards.stock_strategy(trainer, pl)
    for owner, stock in (
        (trainer.strategy, sharding or pl.strategies.Strategy),
        (trainer, pl.Trainer),
    ):
        if type(owner).save_checkpoint is not stock.save_checkpoint:
            return f"{type(owner).__name__} has a save_checkpoint of its own"
    if sharding is not None:
        return shards.why_saves_block(trainer, sharding, pl)
    if type(io) is not pl.plugins.TorchCheckpointIO:
        return f"{type(io).__name__} writes them"
    return None


def _paths_in(trainer: Any) -> Any:
    return next((c for c in trainer.checkpoint_callbacks if hasattr(c, "of_stepmeter")), None)


def _replace_default_saving(trainer: Any, pl: ModuleType) -> Any:
    """Put a callback that only holds paths in the default's place. It stays after the fit."""
    if (paths := _paths_in(trainer)) is None:
        paths = pl.callbacks.Checkpoint()
        # What Lightning's loggers read when they upload checkpoints.
        vars(paths).update(of_stepmeter=True, save_top_k=1, current_score=None, dirpath=None)
        vars(paths).update(best_model_path="", best_model_score=None, last_model_path="")
        paths.replaced = _internals.default_checkpoint_callbacks(trainer, pl)
        trainer.callbacks = [*(c for c in trainer.callbacks if c not in paths.replaced), paths]
    return paths
