"""The state that loaders keep beside the global generators."""

import copy
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from stepmeter.checkpoint.portable import with_numpy, without_numpy
from stepmeter.engine.patches import require

# The attributes through which torch, Accelerate, Fabric and Lightning nest a loader's parts.
_PARTS = (
    "base_dataloader",
    "_dataloader",
    "sampler",
    "_sampler",
    "batch_sampler",
    "dataset",
    "collate_fn",
    "data_collator",
    "transform",
)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MOST_DEPTH = 6


class Loaders:
    """Finds the generators, workers and stateful loaders inside a run's loaders."""

    def __init__(self, training: Sequence[Any], validation: Sequence[Any]) -> None:
        self.training = training
        self.stateful = bool(self.training) and all(map(_is_stateful, self.training))
        self._generators: dict[str, Any] = {}
        self._torch_loaders: dict[str, DataLoader[Any]] = {}
        for split, loaders in (("train", self.training), ("val", validation)):
            for index, loader in enumerate(loaders):
                for path, part in _parts(f"{split}{index}", loader, _MOST_DEPTH):
                    if isinstance(part, _GENERATORS) and not isinstance(part, random.SystemRandom):
                        self._generators[path] = part
                    elif issubclass(type(part), DataLoader):
                        self._torch_loaders[path] = part
        self._own = [each for path, each in self._torch_loaders.items() if path.startswith("train")]
        self.in_process = not self._own or any(not each.num_workers for each in self._own)
        self.streams = not self._own or any(
            isinstance(each.dataset, IterableDataset) for each in self._own
        )

    def state(self) -> dict[str, Any]:
        positions = [loader.state_dict() for loader in self.training] if self.stateful else []
        return {
            "generators": {path: _state_of(each) for path, each in self._generators.items()},
            "workers_alive": [
                path
                for path, loader in self._torch_loaders.items()
                if loader.persistent_workers and require(loader, "_iterator") is not None
            ],
            "positions": positions and without_numpy(copy.deepcopy(positions)),
        }

    def load(self, state: Mapping[str, Any]) -> None:
        for path, loader in self._torch_loaders.items():
            # Starting persistent workers draws a seed, and using them again does not.
            if loader.persistent_workers and path not in state["workers_alive"]:
                loader._iterator = None
            elif loader.persistent_workers and loader._iterator is None:
                iter(loader)
        for path, saved in state["generators"].items():
            if path in self._generators:
                _set_state(self._generators[path], saved)

    def load_positions(self, state: Mapping[str, Any], between_epochs: bool) -> None:
        for loader, position in zip(self.training, state["positions"], strict=False):
            loader.load_state_dict(with_numpy(copy.deepcopy(position)))
            # One that gave its last batch, but was not asked again, has yet to start over.
            if between_epochs and any(True for _ in loader):
                loader.load_state_dict(with_numpy(copy.deepcopy(position)))

    def obstacle(self, state: Mapping[str, Any]) -> str | None:
        """Why the batches after `state` may not be the ones that they would have been."""
        if any(not getattr(loader, "in_order", True) for loader in self._own):
            return "its loader has in_order=False"
        if any(path.startswith("train") for path in state["workers_alive"]):
            return "persistent workers start anew, which matters if they draw random numbers"
        if any(isinstance(loader, Iterator) for loader in self.training) and not self.stateful:
            return "its data is an iterator, which is taken to start from the beginning"
        if not self.stateful and any(map(_is_stateful, self.training)):
            return "only some of its loaders have a state_dict"
        return None


def _parts(path: str, part: Any, depth: int) -> Iterator[tuple[str, Any]]:
    yield path, part
    for name, value in getattr(part, "__dict__", {}).items() if depth else ():
        if value is not None and (name in _PARTS or isinstance(value, _GENERATORS)):
            yield from _parts(f"{path}.{name}", value, depth - 1)


def _is_stateful(loader: Any) -> bool:
    # Accelerate's loaders have both methods, whether or not they work.
    has_methods = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return has_methods and getattr(loader, "use_stateful_dataloader", True)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if legacy else generator.bit_generator.state
    return json.dumps(state, default=np.ndarray.tolist)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(json.loads(state))
    else:
        generator.bit_generator.state = json.loads(state)
