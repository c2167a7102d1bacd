"""Saves and restores the global RNG state and the state inside the data loaders."""

import copy
import json
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from stepmeter.checkpoint.portable import with_numpy, without_numpy
from stepmeter.engine.patches import require
from stepmeter.engine.rng import rng_state, set_rng_state

DataState = dict[str, Any]
"""The state of everything that decides what is loaded next."""

CPU = torch.device("cpu")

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
    "transforms",
)
_LISTS_OF_PARTS = ("datasets", "transforms", "samplers", "batch_samplers")
# The `__iter__` methods of Accelerate's and Fabric's loader wrappers, each with the attribute that
# holds the wrapped loader.
_WRAPPERS = {
    "DataLoaderShard.__iter__": "base_dataloader",
    "DataLoaderDispatcher.__iter__": "base_dataloader",
    "_FabricDataLoader.__iter__": "_dataloader",
}
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# Many samplers and datasets count epochs, or get the epoch from a hook that a resume skips.
_EPOCH_NAMES = ("epoch", "_epoch", "current_epoch")
_FINISHED = "_iterator_finished"
_MOST_DEPTH = 6
_MOST_LISTED = 32


class Loaders:
    """Finds the RNGs, workers and stateful loaders inside a run's loaders."""

    def __init__(self, training: Sequence[Any], validation: Sequence[Any]) -> None:
        self._stateful = [loader if _is_stateful(loader) else None for loader in training]
        self.stateful = any(loader is not None for loader in self._stateful)
        self._generators: dict[str, Any] = {}
        self._torch_loaders: dict[str, DataLoader[Any]] = {}
        self._parts: dict[str, Any] = {}
        for split, loaders in (("train", training), ("val", validation)):
            for index, loader in enumerate(loaders):
                self._parts.update(_parts(f"{split}{index}", loader, _MOST_DEPTH))
        for path, part in self._parts.items():
            if isinstance(part, _GENERATORS) and not isinstance(part, random.SystemRandom):
                self._generators[path] = part
            elif issubclass(type(part), DataLoader):
                self._torch_loaders[path] = part
        self._epochs = {
            f"{path}.{name}": (vars(self._parts[path]), name)
            for path, name in self.counters()
            if name in _EPOCH_NAMES
        }
        self._own = [each for path, each in self._torch_loaders.items() if path.startswith("train")]
        self.in_process = not self._own or any(not each.num_workers for each in self._own)
        self.in_order = all(getattr(each, "in_order", True) for each in self._own)
        self.streams = not self._own or any(
            isinstance(each.dataset, IterableDataset) for each in self._own
        )

    def state(self, device: torch.device = CPU) -> DataState:
        positions = []
        if self.stateful:
            positions = [None if each is None else each.state_dict() for each in self._stateful]
        return rng_state(device) | {
            "generators": {path: _state_of(each) for path, each in self._generators.items()},
            "epochs": {
                path: epoch
                for path, (attributes, name) in self._epochs.items()
                if type(epoch := attributes.get(name)) is int
            },
            "workers_alive": [
                path
                for path, loader in self._torch_loaders.items()
                if loader.persistent_workers and require(loader, "_iterator") is not None
            ],
            "positions": positions and without_numpy(copy.deepcopy(positions)),
        }

    def load(self, state: DataState, device: torch.device = CPU) -> None:
        for path, loader in self._torch_loaders.items():
            # Starting persistent workers draws a seed, and using them again does not.
            if loader.persistent_workers and path not in state["workers_alive"]:
                loader._iterator = None
            elif loader.persistent_workers and loader._iterator is None:
                iter(loader)
        for path, saved in state["generators"].items():
            if path in self._generators:
                _set_state(self._generators[path], saved)
        for path, epoch in state.get("epochs", {}).items():
            if path in self._epochs:
                attributes, name = self._epochs[path]
                attributes[name] = epoch
        set_rng_state(state, device)

    def load_positions(self, positions: Sequence[Any], between_epochs: bool) -> None:
        for loader, position in zip(self._stateful, positions, strict=False):
            if loader is None or position is None:
                continue
            first = with_numpy(copy.deepcopy(position))
            if between_epochs and isinstance(first, dict) and first.get(_FINISHED):
                # torchdata would make two iterators at the next epoch, and draw a seed for each.
                first[_FINISHED] = False
            loader.load_state_dict(first)
            # A loader that gave its last batch but never raised StopIteration must still restart.
            if between_epochs and any(True for _ in loader):
                loader.load_state_dict(with_numpy(copy.deepcopy(position)))

    def stop_persistent_workers(self) -> None:
        for loader in self._torch_loaders.values():
            loader._iterator = None

    def counters(self) -> dict[tuple[str, str], int]:
        """Return the integer attributes of the loaders' parts, keyed by path and name."""
        return {
            (path, name): value
            for path, part in self._parts.items()
            for name, value in getattr(part, "__dict__", {}).items()
            if type(value) is int
        }

    def set_counters(self, counters: Mapping[tuple[str, str], int]) -> None:
        for (path, name), value in counters.items():
            vars(self._parts[path])[name] = value


def indexed_loader(loader: Any) -> tuple[DataLoader[Any], int] | None:
    """Find the `DataLoader` over a map-style dataset that produces `loader`'s batches.

    Returns that `DataLoader`, and how many of its batches each fetch from `loader` uses. Returns
    `None` for an unknown class with its own `__iter__`, which could do anything with the batches.
    """
    kind, home = type(loader), getattr(getattr(type(loader), "__iter__", None), "__qualname__", "")
    if issubclass(kind, DataLoader) and kind.__iter__ is DataLoader.__iter__:
        is_plain = not isinstance(loader.dataset, IterableDataset) and not _is_stateful(loader)
        return (loader, 1) if is_plain else None
    if (name := _WRAPPERS.get(home)) is None or not (
        inner := indexed_loader(getattr(loader, name, None))
    ):
        return None
    dispatches = home.startswith("DataLoaderDispatcher") and not loader.split_batches
    return inner[0], loader.state.num_processes if dispatches else 1


def keeps_an_iterator(loader: Any) -> bool:
    """Whether the loader stores an iterator, as some do to keep their workers between epochs.

    torch's own `_iterator` does not count, because torch resets it.
    """
    if not isinstance(loader, DataLoader) or _is_stateful(loader):
        return False
    kept = (value for name, value in vars(loader).items() if name != "_iterator")
    return any(issubclass(type(value), _BaseDataLoaderIter) for value in kept)


def looks_ahead(loader: Any) -> bool:
    """Whether the loader prefetches one batch, as Accelerate's do to detect the last batch."""
    return hasattr(loader, "end_of_dataloader")


def batch_ahead(loader: Any, iterator: Any) -> Any:
    """Return the batch that an Accelerate loader has prefetched, which is still on the host.

    Accelerate has no method for this, so it is read from the generator's frame.
    """
    frame = getattr(iterator, "gi_frame", None)
    return None if frame is None or loader.end_of_dataloader else frame.f_locals.get("next_batch")


def _parts(path: str, part: Any, depth: int) -> Iterator[tuple[str, Any]]:
    yield path, part
    for name, value in getattr(part, "__dict__", {}).items() if depth else ():
        if name in _LISTS_OF_PARTS and isinstance(value, list | tuple):
            for index, each in enumerate(value[:_MOST_LISTED]):
                yield from _parts(f"{path}.{name}{index}", each, depth - 1)
        elif _is_part(name, value):
            yield from _parts(f"{path}.{name}", value, depth - 1)


def _is_part(name: str, value: Any) -> bool:
    kind = type(value)
    # A sampler's `data_source` is the loader's dataset once more.
    if value is None or issubclass(kind, type) or name == "data_source":
        return False
    # An augmentation can be a callable under any name. A callable `Module` is usually the model.
    is_transform = callable(value) and not issubclass(kind, torch.nn.Module)
    return name in _PARTS or is_transform or issubclass(kind, (*_GENERATORS, DataLoader, Dataset))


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
