"""Tracks the position in one loader, and records what a resume needs to return there."""

from collections.abc import Iterator
from typing import Any, Self, TypedDict

from stepmeter.checkpoint.batch_fingerprint import fingerprint
from stepmeter.checkpoint.loaders import (
    DataState,
    Loaders,
    batch_ahead,
    indexed_loader,
    looks_ahead,
)
from stepmeter.checkpoint.worker_state import WorkerState
from stepmeter.engine.patches import Patches

_MOST_FETCHES_BETWEEN_FINGERPRINTS = 256
_NEVER = 2**62

Mark = tuple[Any, ...]
"""What a fetch can change in a `Place`."""


class SavedPlace(TypedDict):
    """A `Place` in a checkpoint. Fetches are counted from 1, since the iterator was made."""

    fetched: int
    unused: bool
    """Whether the last batch that was fetched has yet to be trained on."""
    ended: bool
    start: DataState
    """The state just before the iterator was made."""
    before_fetch: dict[int, DataState]
    """The states just before the first fetch and before a recent one, by fetch number."""
    fingerprint: tuple[int, int | None] | None
    """The number of a batch, and its fingerprint."""
    workers_unchanged: bool


class Place:
    """Wraps the loader's iterator and counts its fetches."""

    _before_fetch: dict[int, DataState]
    _fingerprint: tuple[int, int | None] | None
    _unused_batch: Any

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.parts = Loaders([loader], [])
        self.looks_ahead = looks_ahead(loader)
        self.buffered = False
        """Whether the trainer keeps the last batch that it fetched for later."""
        self.window_end = 0
        """The value of `fetched` at the next point where a save can happen, if that is known."""
        self.fetched = 0
        self.error: Exception | None = None
        """What the loader has raised."""
        self._iterator: Iterator[Any] = iter(())
        self._patches = Patches()
        self._workers = None
        if (indexed := indexed_loader(loader)) and indexed[0].num_workers:
            self._workers = WorkerState(indexed[0], self._patches)
        self._start: DataState = {}
        self._forget()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            if self.fetched < self._plain_fetches:
                batch = next(self._iterator)
            else:
                batch = self._fetch_with_notes()
        except StopIteration:
            self._ended = True
            raise
        except Exception as error:
            self.error = error
            raise
        self.fetched += 1
        return batch

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader's iterator cannot be copied, so Lightning leaves `None` in its place too."""
        return type(None), ()

    def begin(self) -> None:
        """Call it just before an iterator is made."""
        self.parts = Loaders([self.loader], [])
        self._start = self.parts.state()
        self._forget()

    def rewind(self) -> None:
        """Restore the RNG and loader state from before the iterator was made, to make another."""
        self.parts.load(self._start)

    def track(self, iterator: Iterator[Any]) -> Self:
        self._iterator = iterator
        return self

    def note_next_fetch(self) -> None:
        self._plain_fetches = 0

    def mark(self) -> Mark:
        notes = self._start, self._before_fetch, self._fingerprint, self._unused_batch
        return self.fetched, self._ended, notes

    def return_to(self, mark: Mark) -> None:
        """Reset the recorded position for a final `save`. The iterator itself is not rewound."""
        self.fetched, self._ended, notes = mark
        self._start, self._before_fetch, self._fingerprint, self._unused_batch = notes

    def save(self) -> SavedPlace:
        found = self._fingerprint
        if self.looks_ahead:
            found = self.fetched + 1, fingerprint(batch_ahead(self.loader, self._iterator))
        elif self._unused_batch is not None:
            found = self.fetched, fingerprint(self._unused_batch)
        return SavedPlace(
            fetched=self.fetched,
            unused=self.buffered,
            ended=self._ended,
            start=self._start,
            before_fetch=self._before_fetch,
            fingerprint=found,
            workers_unchanged=self._workers is not None and self._workers.is_unchanged,
        )

    def load(self, saved: SavedPlace, iterator: Iterator[Any]) -> None:
        """Continue from `saved`. `iterator` yields the batches that training has not used yet."""
        self._forget()
        self._iterator, self._start = iterator, saved["start"]
        self._before_fetch, self._fingerprint = saved["before_fetch"], saved["fingerprint"]
        self.fetched = saved["fetched"] - saved["unused"]
        # An unused batch is already loaded, so keep the state and fingerprint saved for it.
        self._plain_fetches = saved["fetched"]

    def close(self) -> None:
        """Drop the iterator now.

        Otherwise its workers linger, and later stall garbage collection.
        """
        self._iterator, self._unused_batch, self.error = iter(()), None, None

    def release(self) -> None:
        self.close()
        self._patches.undo()

    def _forget(self) -> None:
        self.fetched = self._plain_fetches = 0
        self._ended = False
        self._before_fetch = {}
        self._fingerprint = None
        self._unused_batch = None

    def _fetch_with_notes(self) -> Any:
        number, is_ahead = self.fetched + 1, self.looks_ahead or self.buffered
        if number == 2 or not self._before_fetch:
            # A collator may create its RNG in its first call, so search again after that.
            self.parts = Loaders([self.loader], [])
        parts = self.parts
        if not self._before_fetch:
            self._before_fetch = {1: parts.state()}
        elif not is_ahead or (number >= self.window_end and (parts.in_process or parts.stateful)):
            first = min(self._before_fetch)
            self._before_fetch = {first: self._before_fetch[first], number: parts.state()}
        batch = next(self._iterator)
        if self.buffered:
            self._unused_batch = batch
        elif parts.stateful and not is_ahead:
            # Lightning knows only after the first fetch whether it is to be `buffered`.
            self._plain_fetches = _NEVER if number > 1 else 0
        elif not is_ahead:
            # Take the fingerprint now, since the step may change its batch in place.
            self._fingerprint = number, fingerprint(batch)
            self._plain_fetches = number + min(number, _MOST_FETCHES_BETWEEN_FINGERPRINTS) - 1
        return batch
