"""The verdict's advice where it depends on the trainer's schedulers, callbacks and loggers."""

from types import ModuleType
from typing import Any

from stepmeter.analysis.advice import advice, less_logging


def advice_for(trainer: Any, pl: ModuleType, has_checkpoint: bool) -> dict[str, str]:
    """By the verdict's topics. An empty text says that the usual advice would fail."""
    found: dict[str, str] = {}
    if any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
        # Lightning raises an error if such a scheduler's turn comes before a validation.
        found |= {"validation": "", "validation by epochs": ""}
    saves_too = any(isinstance(each, pl.callbacks.ModelCheckpoint) for each in trainer.callbacks)
    if has_checkpoint and saves_too:
        found["checkpoint"] = (
            "sm.Checkpoint(every_steps={steps}) and ModelCheckpoint(every_n_train_steps={steps}), "
            "with no other interval"
        )
    if trainer.world_size > 1:
        found["padding"] = (
            "Trainer(use_distributed_sampler=False) with a batch_sampler that splits the data "
            "between ranks and groups it by length, or packing"
        )
    if trainer.loggers and (steps := less_logging(trainer.log_every_n_steps)):
        found["other"] = f"Trainer(log_every_n_steps={steps}), or {advice('other', 'lightning')}"
    return found
