"""Lets a `DataLoader` pass over batches without loading them."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from stepmeter.checkpoint.loaders import CPU, DataState
from stepmeter.engine.patches import Patches
from stepmeter.engine.rng import rng_state


class SkippingSampler:
    """Replaces a loader's sampler, and records which global RNGs the sampler uses."""

    def __init__(self, loader: DataLoader[Any], patches: Patches) -> None:
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = getattr(loader, name)
        self._first_batches = max(loader.num_workers * (loader.prefetch_factor or 0), 1)
        self._skips: dict[int, int] | None = None
        self.draws: list[set[str]] = []
        """The RNGs used by each group of batches, except those fetched before training begins."""
        patches.set(loader, name, self)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        indices: Iterator[Any] = iter(self._sampler)
        return indices if self._skips is None else self._skipping(indices)

    def skip(self, skips: dict[int, int] | None) -> None:
        """Set how many batches to skip after each batch count.

        Reset it to `None` afterwards, because persistent workers keep using this sampler.
        """
        self._skips = skips

    def _skipping(self, indices: Iterator[Any]) -> Iterator[Any]:
        done = 0
        while self._skips is not None:
            end = done + self._skips.get(done, 0)
            if done < (first := min(self._first_batches, end)):
                done += _drop(indices, first - done)
            if done < end:
                before = rng_state(CPU)
                _drop(indices, end - done)
                self.draws.append(differing_generators(before, rng_state(CPU)))
            before, done = rng_state(CPU), end + 1
            if not (batch := list(itertools.islice(indices, 1))):
                return
            if done > self._first_batches:
                self.draws.append(differing_generators(before, rng_state(CPU)))
            yield batch[0]
        yield from indices


def plan_skips(needed: Iterable[int], workers: int) -> dict[int, int]:
    """Return skips that keep the `needed` batch numbers, each on its original worker."""
    skips, workers = {}, max(workers, 1)
    for earlier, later in itertools.pairwise(sorted({0, *needed})):
        if count := (later - earlier - 1) // workers * workers:
            skips[earlier] = count
    return skips


def differing_generators(first: DataState, second: DataState) -> set[str]:
    names = {name for name in ("python", "numpy") if first[name] != second[name]}
    return names if torch.equal(first["cpu"], second["cpu"].cpu()) else names | {"cpu"}


def _drop(indices: Iterator[Any], count: int) -> int:
    collections.deque(itertools.islice(indices, count), maxlen=0)
    return count
