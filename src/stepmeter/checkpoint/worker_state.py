"""Finds out whether a worker's batches depend on the batches that it loaded before.

If they do not, a resume can skip the earlier batches. The workers check this themselves after each
batch, so it costs the training process nothing.
"""

from collections.abc import Callable
from ctypes import c_bool
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawValue
from operator import getitem
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import fetch

from stepmeter.checkpoint.loaders import Loaders
from stepmeter.engine.patches import Patches


class WorkerState:
    """Covers the workers that `loader` starts from now until `patches` are undone."""

    def __init__(self, loader: DataLoader[Any], patches: Patches) -> None:
        self._watched, self._changed = RawValue(c_bool), RawValue(c_bool)
        self._users_init = loader.worker_init_fn
        patches.set(loader, "worker_init_fn", self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle as the user's `worker_init_fn`, except for a worker that is starting.

        Only a starting worker can receive the shared memory.
        """
        if get_spawning_popen() is None:
            return getitem, ([self._users_init], 0)
        return super().__reduce_ex__(protocol)

    @property
    def is_unchanged(self) -> bool:
        """Whether no worker has drawn a random number or moved a counter in any batch so far."""
        return self._watched.value and not self._changed.value

    def __call__(self, worker_id: int) -> None:
        """Run in each worker as the loader's `worker_init_fn`."""
        if self._users_init is not None:
            self._users_init(worker_id)
        self._generators: Any = None
        self._counters: Any = None
        original = fetch._MapDatasetFetcher.fetch
        Patches().set(fetch._MapDatasetFetcher, "fetch", lambda *args: self._fetch(original, *args))

    def _fetch(self, original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        if self._changed.value:
            return original(fetcher, indices)
        if self._generators is None:
            self._generators = _generator_states(Loaders([fetcher], []))
        batch = original(fetcher, indices)
        parts = Loaders([fetcher], [])
        counters = parts.counters()
        if self._counters is None:
            # Start from after the first batch, since many datasets open files at the first sample.
            self._counters = counters
        if self._generators != _generator_states(parts) or self._counters != counters:
            self._changed.value = True
        self._watched.value = True
        return batch


def _generator_states(parts: Loaders) -> list[Any]:
    state = parts.state()
    states = (state["python"], state["numpy"], state["cpu"], *state["generators"].values())
    return [each.numpy().tobytes() if isinstance(each, torch.Tensor) else each for each in states]
