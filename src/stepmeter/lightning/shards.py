"""This rank's part of the folder that a sharding strategy would write."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from stepmeter.checkpoint.sharded.shards import Shards, model_state, optimizer_state
from stepmeter.engine.deepspeed import DeepSpeed
from stepmeter.engine.patches import Patches
from stepmeter.lightning._internals import SAVES_SHARDS, Sharding
from stepmeter.store import layout


def stock_strategy(trainer: Any, pl: ModuleType) -> Any:
    """Lightning's own class, if the trainer's strategy is one whose shards can be captured."""
    kinds = (pl.strategies.ModelParallelStrategy, pl.strategies.DeepSpeedStrategy)
    return next((kind for kind in kinds if isinstance(trainer.strategy, kind)), None)


def why_saves_block(trainer: Any, stock: Any, pl: ModuleType) -> str | None:
    kind = type(trainer.strategy)
    if stock is pl.strategies.DeepSpeedStrategy:
        return DeepSpeed(trainer.strategy.deepspeed_engine).why_saves_block
    for method in (Sharding.weights, Sharding.optimizer):
        name = method.path.rpartition(".")[2]
        if getattr(kind, name) is not getattr(stock, name):
            return f"{kind.__name__} overrides {name}"
    if not SAVES_SHARDS.get(trainer):
        return "save_distributed_checkpoint=False gathers the whole model"
    return None


def of_model_parallel(trainer: Any, dump: Callable[[], dict[str, Any]]) -> Shards:
    shards, patches, weights = Shards(), Patches(), model_state(trainer.strategy.model)
    # The strategy's own methods would make a copy on the host first.
    Sharding.weights.replace(trainer, patches, lambda: dict(weights))
    Sharding.optimizer.replace(trainer, patches, partial(optimizer_state, weights=weights))
    try:
        checkpoint = dump()
    finally:
        patches.undo()
    state = {"state_dict": checkpoint.pop("state_dict")}
    for index, each in enumerate(checkpoint.pop("optimizer_states", ())):
        state[f"optimizer_{index}"] = each
    shards.add_distributed("", state, weights=state["state_dict"])
    if trainer.is_global_zero:
        shards.files[layout.UNSHARDED_STATE] = partial(torch.save, checkpoint)
    return shards


def of_deepspeed(trainer: Any, deepspeed: DeepSpeed, checkpoint: dict[str, Any]) -> Shards:
    shards, patches = Shards(), Patches()
    with tempfile.TemporaryDirectory() as name:
        deepspeed.defer_writes(patches, partial(shards.defer, Path(name)))
        # All ranks would take rank 0's folder.
        Sharding.broadcast.replace(trainer, patches, lambda path: path)
        try:
            trainer.strategy.save_checkpoint(checkpoint, name)
        finally:
            patches.undo()
        shards.add_folder(Path(name))
    return shards
