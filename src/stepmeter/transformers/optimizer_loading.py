"""Wraps the Trainer's loading of its optimizer and scheduler."""

import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from stepmeter.checkpoint.resume_check.given import LR, GivenSettings
from stepmeter.checkpoint.resume_check.parameters import inner_optimizers
from stepmeter.engine.patches import Patches
from stepmeter.monitor import BaseMonitor
from stepmeter.transformers._internals import Loop


def given_settings(trainer: Any) -> GivenSettings:
    given = GivenSettings([trainer.optimizer], [trainer.lr_scheduler])
    if trainer.is_deepspeed_enabled:
        # DeepSpeed has loaded its optimizer already, along with the model.
        given.values = {f"{LR}/0": trainer.args.learning_rate}
    return given


def why_state_is_unsaved(trainer: Any) -> str | None:
    if trainer.args.save_only_model:
        return "save_only_model is set"
    if hasattr(getattr(trainer.optimizer, "optimizer", trainer.optimizer), "optimizer_dict"):
        return "the Trainer does not save a layer-wise optimizer. Use the form without _layerwise."
    return None


def why_no_rollback(trainer: Any) -> str | None:
    if not getattr(trainer.args, "save_safetensors", True):
        return "save_safetensors is off"
    return why_state_is_unsaved(trainer)


def watch_loading(monitor: BaseMonitor, trainer: Any, patches: Patches) -> None:
    def load(original: Callable[..., None], checkpoint: str | None, *args: Any) -> None:
        monitor.given = given_settings(trainer)
        optimizers = list(inner_optimizers([trainer.optimizer]))
        projectors = tuple(_projectors(optimizers, checkpoint))
        if not projectors:
            original(checkpoint, *args)
            return
        with torch.serialization.safe_globals([*projectors]):
            original(checkpoint, *args)
        for optimizer in optimizers:
            for parameter, state in optimizer.state.items():
                for projector in (each for each in state.values() if isinstance(each, projectors)):
                    _move(projector, parameter.device)

    monitor.given = None
    Loop.load_optimizer.wrap(trainer, patches, load)


def read_optimizer(trainer: Any, checkpoint: Path) -> dict[str, Any]:
    projectors = _projectors(list(inner_optimizers([trainer.optimizer])), str(checkpoint))
    with torch.serialization.safe_globals([*projectors]):
        saved: dict[str, Any] = torch.load(
            checkpoint / "optimizer.pt", map_location="cpu", weights_only=True, mmap=True
        )
    return saved


def _projectors(optimizers: list[Any], checkpoint: str | None) -> Iterator[type]:
    """The projector classes in the saved state of GaLore and similar optimizers.

    `weights_only` loading refuses them by default. Only classes from the optimizer's own package
    are trusted, and nothing is imported because a checkpoint names it.
    """
    packages = {type(each).__module__.partition(".")[0] for each in optimizers} - {"torch"}
    if packages and checkpoint and (path := Path(checkpoint, "optimizer.pt")).is_file():
        try:
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        except (ValueError, RuntimeError, pickle.UnpicklingError):
            return  # The Trainer will load it, or say why it cannot.
        for module, _, name in (each.rpartition(".") for each in unsafe):
            found = getattr(sys.modules.get(module), name, None)
            if module.partition(".")[0] in packages and "Projector" in name and type(found) is type:
                yield found


def _move(projector: object, device: torch.device) -> None:
    """Move a projector's tensors, since `load_state_dict` does not look inside an object."""
    for name, value in vars(projector).items():
        if isinstance(value, torch.Tensor):
            setattr(projector, name, value.to(device))
        elif isinstance(value, list) and all(isinstance(each, torch.Tensor) for each in value):
            setattr(projector, name, [each.to(device) for each in value])
