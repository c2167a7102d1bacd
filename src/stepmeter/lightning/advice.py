"""The verdict's advice where it depends on the trainer's schedulers, callbacks and loggers."""

from types import ModuleType
from typing import Any

from stepmeter.analysis.advice import advice, less_logging


def advice_for(trainer: Any, pl: ModuleType, has_checkpoint: bool) -> dict[str, str]:
    """The advice by topic. An empty string means that the usual advice would not work here."""
    found: dict[str, str] = {}
    if any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs):
        # Lightning raises an error if such a scheduler steps before there has been a validation.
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
    return found | (_with_clipping(trainer) if trainer.gradient_clip_val else {})


def _with_clipping(trainer: Any) -> dict[str, str]:
    """In mixed precision, Lightning refuses to clip the gradients of a fused optimizer."""
    if trainer.precision.endswith("-mixed"):
        bf16, *_ = advice("sync in GradScaler", "lightning").split(", or ")
        return {"fused optimizer": "", "sync in GradScaler": bf16}
    if not any(getattr(each, "defaults", {}).get("fused") for each in trainer.optimizers):
        return {}
    unfused = "an optimizer that is not fused, which gradient_clip_val needs, and "
    topics = ("precision", "precision without bf16")
    return {topic: unfused + advice(topic, "lightning") for topic in topics}
