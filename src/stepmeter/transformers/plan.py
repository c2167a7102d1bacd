"""Reads a Hugging Face trainer's settings."""

import math
import os
from pathlib import Path
from typing import Any

from stepmeter.checkpoint.callback import find_checkpoint_callback
from stepmeter.engine.counting import length_of
from stepmeter.engine.deepspeed import DeepSpeed
from stepmeter.engine.plan import AUTOCAST_DTYPES, Plan
from stepmeter.monitor import BaseMonitor
from stepmeter.transformers._internals import Loop, Rates

STATE_KEY = "stepmeter"
"""Our entry in `TrainerState.stateful_callbacks`."""


def make_plan(
    trainer: Any, monitor: BaseMonitor, began: float, wants_bar: bool, checkpoint: Path | None
) -> Plan:
    args, state, accelerator = trainer.args, trainer.state, trainer.accelerator
    _require_resumable(trainer, monitor)
    batches = length_of(trainer.callback_handler.train_dataloader)
    steps_per_epoch = batches and math.ceil(batches / args.gradient_accumulation_steps)
    saved = state.stateful_callbacks.get(STATE_KEY)
    # Ranks that share a batch add nothing to the Trainer's total batch size.
    per_rank = Loop.batch_size.get(trainer) * args.gradient_accumulation_steps
    ranks_per_batch = args.world_size * per_rank // trainer.get_total_train_batch_size(args)
    return Plan(
        trainer="transformers",
        model=trainer.model,
        wrapped_model=trainer.model_wrapped,
        optimizers=[trainer.optimizer],
        device=args.device,
        run_dir=monitor.run_directory(lambda: args.output_dir) / trial_folder(trainer),
        began=began,
        rank=args.process_index,
        world_size=args.world_size,
        ranks_per_batch=ranks_per_batch,
        ranks_per_sequence=_ulysses_ranks(accelerator),
        sharded=trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or ranks_per_batch > 1,
        deepspeed=DeepSpeed(trainer.model_wrapped) if trainer.is_deepspeed_enabled else None,
        scaler=accelerator.scaler,
        autocast_dtype=AUTOCAST_DTYPES.get(accelerator.mixed_precision),
        total_steps=state.max_steps,
        total_epochs=steps_per_epoch and math.ceil(state.max_steps / steps_per_epoch),
        steps_per_epoch=steps_per_epoch,
        checkpoint=checkpoint,
        state=saved if saved and saved["global_step"] == state.global_step else None,
        step=state.global_step,
        validates=args.eval_strategy != "no",
        wants_bar=wants_bar,
        scheduler=_users_scheduler(trainer),
    )


def describe(trainer: Any) -> dict[str, Any]:
    config: Any = getattr(trainer.model, "config", None)
    return {
        "options": trainer.args.to_dict(),
        "hyperparameters": config.to_diff_dict() if hasattr(config, "to_diff_dict") else {},
        "loaders": {
            "train": trainer.callback_handler.train_dataloader,
            "validation": trainer.eval_dataset,
        },
    }


def trial_folder(trainer: Any) -> str:
    """Each trial of a `hyperparameter_search` has a folder of its own."""
    if (trial := Loop.trial.get(trainer)) is None:
        return ""
    folder: str = Loop.output_dir.get(trainer)(trial)
    return os.path.relpath(folder, trainer.args.output_dir)


def is_stepped_by_deepspeed(trainer: Any) -> bool:
    """Whether DeepSpeed steps the scheduler (if its config has an optimizer or scheduler)."""
    return bool(trainer.is_deepspeed_enabled and trainer.model_wrapped.lr_scheduler is not None)


def _require_resumable(trainer: Any, monitor: BaseMonitor) -> None:
    """Raise if our checkpoints would not load. The Trainer checks only its own saves."""
    saving = find_checkpoint_callback(monitor.callbacks)
    if saving is None or not getattr(trainer, "is_distributed_loading_by_transformers", False):
        return
    if saving.restore_best or not trainer.args.save_only_model:
        raise ValueError(
            "The Trainer cannot load a checkpoint into a model that from_pretrained has sharded, "
            "so Checkpoint can only save its weights. Set save_only_model=True and leave "
            "restore_best off, or remove Checkpoint."
        )


def _ulysses_ranks(accelerator: Any) -> int:
    """Context parallelism is not counted here: it cuts the batch later, in `training_step`."""
    return getattr(getattr(accelerator, "parallelism_config", None), "sp_size", None) or 1


def _users_scheduler(trainer: Any) -> str | None:
    args = trainer.args
    if is_stepped_by_deepspeed(trainer):
        if name := trainer.model_wrapped.scheduler_name():
            return f"{name} (in DeepSpeed's config)"
    elif not Rates.is_default.get(trainer):
        return type(getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)).__name__
    if args.lr_scheduler_type not in ("linear", "constant"):
        return f"lr_scheduler_type={getattr(args.lr_scheduler_type, 'value', '')!r}"
    if warmup := args.get_warmup_steps(trainer.state.max_steps):
        return f"warm-up of {warmup} steps"
    return None
