"""This rank's part of the checkpoint that the Trainer would write under FSDP2 or DeepSpeed."""

import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from stepmeter.checkpoint.in_place import unwrapped
from stepmeter.checkpoint.sharded import loading
from stepmeter.checkpoint.sharded.shards import Shards, model_state, optimizer_state
from stepmeter.engine.deepspeed import DeepSpeed
from stepmeter.engine.patches import Patches
from stepmeter.engine.plan import Plan
from stepmeter.store import commit
from stepmeter.transformers import model_files
from stepmeter.transformers._internals import Fsdp, Saving
from stepmeter.transformers.subclass_files import redirected

_MODEL_FOLDER, _OPTIMIZER_FOLDER = "pytorch_model_fsdp_0", "optimizer_0"


def why_saves_block(trainer: Any) -> str | None:
    """Of a trainer that has FSDP or DeepSpeed enabled."""
    if trainer.args.save_on_each_node:
        return "save_on_each_node is on"
    if trainer.is_deepspeed_enabled:
        return DeepSpeed(trainer.model_wrapped).why_saves_block
    plugin = trainer.accelerator.state.fsdp_plugin
    if getattr(plugin, "fsdp_version", 1) != 2:
        return "FSDP1 writes its own checkpoints. FSDP2 can save in the background"
    if plugin.state_dict_type.name != "SHARDED_STATE_DICT":
        return (
            "FULL_STATE_DICT gathers the whole model. To save in the background, set "
            '"state_dict_type": "SHARDED_STATE_DICT" in fsdp_config'
        )
    return None


def capture(
    trainer: Any, deepspeed: DeepSpeed | None, save_checkpoint: Callable[..., None]
) -> Shards:
    """Run the Trainer's save in a temporary folder, and leave its slow files for later."""
    shards, patches = Shards(), Patches()
    with tempfile.TemporaryDirectory() as parent:
        with redirected(trainer, Path(parent, "output")) as folder:
            folder.mkdir()
            try:
                if deepspeed is None:
                    _defer_fsdp(shards, patches)
                else:
                    deepspeed.defer_writes(patches, partial(shards.defer, folder))
                    model_files.defer_tensors(folder, patches, partial(_defer_file, shards, folder))
                # With a long log history, this file takes as long as a copy of the shard.
                write_state = partial(type(trainer.state).save_to_json, trainer.state)
                Saving.write_state.replace(
                    trainer, patches, partial(shards.defer, folder, write=write_state)
                )
                save_checkpoint(trainer.model_wrapped, None)
            finally:
                patches.undo()
        shards.add_folder(folder.rename(Path(parent, "checkpoint")))
        commit.move_contents(folder.parent, Path(trainer.args.output_dir))
    return shards


def load_model(trainer: Any, checkpoint: Path) -> str | None:
    def by_any_name(model: Any) -> dict[str, Any]:
        weights = model_state(model)
        return weights | _adapter_state(model, weights)

    return loading.load_model(checkpoint / _MODEL_FOLDER, "model", trainer.model, by_any_name)


def load_optimizer(trainer: Any, checkpoint: Path, plan: Plan, scaler: Any) -> str | None:
    folder = checkpoint / _OPTIMIZER_FOLDER
    return loading.load_optimizers(folder, [("optimizer",)], trainer.model, plan, scaler)


def can_load(trainer: Any, checkpoint: Path) -> bool:
    model = trainer.model
    return loading.has_shards(checkpoint) and _saved_names(model, model_state(model)) is not None


def _adapter_state(model: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """All of `weights`, if it is not a PEFT model."""
    if (names := _saved_names(model, weights)) is None:
        return _by_peft(model, weights)
    return {saved: weights[own] for saved, own in names.items()}


def _saved_names(model: Any, weights: dict[str, Any]) -> dict[str, str] | None:
    """Each weight that PEFT saves, by its name there. It is `None` if PEFT derives a tensor.

    PEFT would gather the real tensors, so it is given empty ones.
    """
    if not model_files.is_peft(model):
        return {name: name for name in weights}
    empty = {
        name: torch.empty(each.shape, device="meta") if isinstance(each, Tensor) else each
        for name, each in weights.items()
    }
    names = {id(each): name for name, each in empty.items()}
    try:
        return {saved: names[id(each)] for saved, each in _by_peft(model, empty).items()}
    except (KeyError, RuntimeError):
        return None


def _by_peft(model: Any, weights: dict[str, Any]) -> dict[str, Any]:
    peft = import_module("peft")
    return dict(peft.get_peft_model_state_dict(model, dict(weights), model.active_adapter))


def _defer_fsdp(shards: Shards, patches: Patches) -> None:
    """The names of the folders and keys are those that Accelerate loads."""
    weights: dict[str, Any] = {}

    def save_model(
        plugin: Any, accelerator: Any, model: Any, folder: str, adapter_only: bool = False
    ) -> None:
        weights.update(model_state(model))
        saved = _adapter_state(model, weights) if adapter_only else dict(weights)
        shards.add_distributed(_MODEL_FOLDER, {"model": saved}, weights=saved)

    def save_optimizer(
        plugin: Any, accelerator: Any, optimizer: Any, model: Any, folder: str
    ) -> None:
        state = optimizer_state(unwrapped(optimizer), weights)
        shards.add_distributed(_OPTIMIZER_FOLDER, {"optimizer": state})

    Fsdp.save_model.replace(model_files.PACKAGE, patches, save_model)
    Fsdp.save_optimizer.replace(model_files.PACKAGE, patches, save_optimizer)


def _defer_file(
    shards: Shards, folder: Path, path: Path, tensors: dict[str, Tensor], metadata: Any
) -> None:
    shards.defer(folder, path, partial(_write_tensors, tensors, metadata))


def _write_tensors(tensors: dict[str, Tensor], metadata: Any, path: Path) -> None:
    safetensors.torch.save_file(tensors, path, metadata)
