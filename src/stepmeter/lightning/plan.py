"""Reads a Lightning trainer's settings."""

import inspect
import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.optim import Optimizer

from stepmeter.checkpoint.resume import origin_of
from stepmeter.engine.deepspeed import DeepSpeed
from stepmeter.engine.plan import AUTOCAST_DTYPES, Plan
from stepmeter.lightning._internals import Loop
from stepmeter.monitor import BaseMonitor
from stepmeter.store import layout
from stepmeter.store.directory import local_path
from stepmeter.store.fits import claim_fit
from stepmeter.store.history import Origin

_OPTIONS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "precision",
    "num_devices",
    "num_nodes",
    "val_check_interval",
    "check_val_every_n_epoch",
    "limit_train_batches",
    "limit_val_batches",
    "log_every_n_steps",
    "reload_dataloaders_every_n_epochs",
)


@dataclass
class Preview:
    """What is learnt between `setup` and the start of training, mostly from the sanity check."""

    began: float = field(default_factory=lambda: time.perf_counter())
    metrics: set[str] = field(default_factory=set)
    seconds: float = 0.0


def make_plan(
    trainer: Any,
    pl: ModuleType,
    monitor: BaseMonitor,
    optimizers: Sequence[Optimizer],
    preview: Preview,
    wants_bar: bool,
    state: Mapping[str, Any] | None,
) -> Plan:
    strategies = pl.strategies
    module, strategy = trainer.lightning_module, trainer.strategy
    batches = _known(trainer.num_training_batches)
    steps_per_epoch = batches and math.ceil(batches / trainer.accumulate_grad_batches)
    # In manual optimization Lightning counts each optimizer's step, and we count batches.
    counts_alike = module.automatic_optimization or len(trainer.optimizers) == 1
    total_steps = _known(trainer.estimated_stepping_batches)
    total_epochs = _known(trainer.max_epochs)
    if trainer.max_steps > 0 and not counts_alike:
        total_steps = None
    total_is_estimate = total_steps != trainer.max_steps
    if not _has_regular_epochs(trainer, pl):
        steps_per_epoch, total_steps = None, None if total_is_estimate else total_steps
    if total_steps and steps_per_epoch and trainer.max_steps > 0 and module.automatic_optimization:
        total_epochs = math.ceil(total_steps / steps_per_epoch)
    replicas = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas")
    sharding = (
        strategies.FSDPStrategy,
        strategies.DeepSpeedStrategy,
        strategies.ModelParallelStrategy,
    )
    checkpoint = Path(trainer.ckpt_path) if trainer.ckpt_path else None
    step = trainer.global_step if counts_alike else Loop.logger_step.get(trainer)
    plan = Plan(
        trainer="lightning",
        model=module,
        optimizers=optimizers,
        device=strategy.root_device,
        run_dir=_run_directory(trainer, pl, monitor, origin_of(state, step, checkpoint)),
        began=preview.began,
        rank=trainer.global_rank,
        world_size=trainer.world_size,
        ranks_per_batch=trainer.world_size // (replicas or trainer.world_size),
        sharded=isinstance(strategy, sharding),
        scaler=getattr(trainer.precision_plugin, "scaler", None),
        autocast_dtype=AUTOCAST_DTYPES.get(trainer.precision),
        total_steps=total_steps,
        total_is_estimate=total_is_estimate,
        assumed_micro_batches=1
        if total_is_estimate and not module.automatic_optimization
        else None,
        total_epochs=total_epochs,
        steps_per_epoch=steps_per_epoch,
        min_steps=(trainer.min_steps or 0) if counts_alike else 0,
        min_epochs=trainer.min_epochs or 0,
        checkpoint=checkpoint,
        state=state,
        step=step,
        validates=trainer.enable_validation,
        previewed_metrics=list(preview.metrics),
        preview_seconds=preview.seconds,
        wants_bar=wants_bar,
        scheduler=scheduler_name(trainer, pl),
    )
    if isinstance(strategy, strategies.DeepSpeedStrategy):
        return _under_deepspeed(plan, trainer, batches)
    return plan


def _under_deepspeed(plan: Plan, trainer: Any, batches: int | None) -> Plan:
    """DeepSpeed accumulates across an epoch's end, where Lightning counts a step regardless."""
    engine, accumulate = trainer.strategy.model, trainer.accumulate_grad_batches
    plan = replace(plan, deepspeed=DeepSpeed(engine))
    if accumulate == 1 or (batches and batches % accumulate == 0):
        return plan

    def updates_in(lightning_steps: int) -> int:
        if not batches:
            return lightning_steps
        epochs, steps = divmod(lightning_steps, math.ceil(batches / accumulate))
        return int(epochs * batches // accumulate + steps)

    return replace(
        plan,
        total_steps=plan.total_steps and updates_in(plan.total_steps),
        total_is_estimate=True,
        steps_per_epoch=None,
        min_steps=updates_in(plan.min_steps),
        step=engine.global_steps,
    )


def scheduler_name(trainer: Any, pl: ModuleType) -> str | None:
    names = [type(config.scheduler).__name__ for config in trainer.lr_scheduler_configs]
    # SWA adds its scheduler late in the run, when an error about the conflict would cost most.
    if _has(trainer, pl, averaging := "StochasticWeightAveraging"):
        names.append(averaging)
    return names[0] if names else None


def _run_directory(trainer: Any, pl: ModuleType, monitor: BaseMonitor, origin: Origin) -> Path:
    """Choose a run directory clear of `CSVLogger`'s `metrics.csv`. Call it on every rank."""
    path = monitor.run_directory(lambda: _default_directory(trainer, pl))
    csv_loggers = [each for each in trainer.loggers if isinstance(each, pl.loggers.CSVLogger)]
    taken = any(Path(logger.log_dir).resolve() == path.resolve() for logger in csv_loggers)
    taken = trainer.strategy.broadcast(taken)
    if monitor.run_dir is None:
        home = path / layout.SUBDIRECTORY if taken else path
        own = claim_fit(home, origin) if trainer.is_global_zero else None
        return Path(trainer.strategy.broadcast(own))
    if taken:
        raise ValueError(
            f"Lightning's CSVLogger writes its own {layout.METRICS} in {path}. Give Monitor "
            "another run_dir."
        )
    return path


def _default_directory(trainer: Any, pl: ModuleType) -> Path:
    logger, loggers = trainer.logger, pl.loggers
    root = home = local_path(getattr(logger, "save_dir", None) or trainer.default_root_dir)
    if isinstance(logger, loggers.TensorBoardLogger | loggers.CSVLogger):
        home = local_path(logger.log_dir)
    elif logger is not None and trainer.is_global_zero:
        # Where `ModelCheckpoint` saves: for these loggers, `log_dir` is shared by all runs.
        version = logger.version
        home = root / str(logger.name) / (version if type(version) is str else f"version_{version}")
    if home.resolve() in {Path(entry).resolve() for entry in ("", *sys.path)}:
        # This directory is on `sys.path`, so a folder named stepmeter could shadow the package.
        home = home / "stepmeter_runs" / "default"
    elif home == root or not isinstance(logger, loggers.TensorBoardLogger):
        home /= layout.SUBDIRECTORY
    return Path(trainer.strategy.broadcast(home))


def describe(trainer: Any) -> dict[str, Any]:
    options = {name: getattr(trainer, name) for name in _OPTIONS}
    options["strategy"] = type(trainer.strategy).__name__
    datamodule = getattr(trainer.datamodule, "hparams", {})
    return {
        "options": options,
        "hyperparameters": {**datamodule, **trainer.lightning_module.hparams},
        "loaders": {"train": trainer.train_dataloader, "validation": trainer.val_dataloaders},
    }


def _has_regular_epochs(trainer: Any, pl: ModuleType) -> bool:
    """Whether all epochs are like the first and each step takes one batch, as Lightning assumes."""
    arguments = inspect.signature(trainer.lightning_module.training_step).parameters
    return not (
        trainer.reload_dataloaders_every_n_epochs
        or _has(trainer, pl, "GradientAccumulationScheduler")
        or "dataloader_iter" in arguments
    )


def _has(trainer: Any, pl: ModuleType, callback_class: str) -> bool:
    kind = getattr(pl.callbacks, callback_class)
    return any(isinstance(callback, kind) for callback in trainer.callbacks)


def _known(count: float | None) -> int | None:
    return int(count) if count is not None and 0 < count < math.inf else None
