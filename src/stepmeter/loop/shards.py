"""A sharded model and its optimizers in a folder of torch.distributed.checkpoint.

The loaders import that package themselves, since it is slow to import.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from stepmeter.checkpoint.sharded.shards import Shards, model_state, optimizer_state


def root_of(model: nn.Module) -> nn.Module:
    """Fabric's wrapper names a parameter otherwise than its own `state_dict` does."""
    return model.module if type(model).__name__ == "_FabricModule" else model  # type: ignore[return-value]


def capture(model: nn.Module, optimizers: Sequence[Optimizer]) -> Shards:
    shards, weights = Shards(), model_state(model)
    states = [optimizer_state(each, weights) for each in optimizers]
    shards.add_distributed("", {"model": weights, "optimizers": states}, weights)
    return shards


def load(folder: Path, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """The model may be sharded in any way, or not at all."""
    from torch.distributed.checkpoint import state_dict as api

    from stepmeter.checkpoint.sharded.distcp import load_into

    states = [api.get_optimizer_state_dict(model, each) for each in optimizers]
    state: dict[str, Any] = {"model": api.get_model_state_dict(model), "optimizers": states}
    load_into(state, folder)
    api.set_model_state_dict(model, state["model"])
    for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
        api.set_optimizer_state_dict(model, optimizer, saved)


def by_name(saved: dict[str, Any], model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer that was not sharded has saved its state by each parameter's index."""
    from torch.distributed.checkpoint import state_dict as api

    own: Any = api.get_optimizer_state_dict(model, optimizer)["param_groups"]
    names = dict(enumerate(name for group in own for name in group["params"]))
    return {
        "state": {names.get(key, key): state for key, state in saved["state"].items()},
        "param_groups": [
            group | {"params": [names.get(key, key) for key in group["params"]]}
            for group in saved["param_groups"]
        ],
    }
