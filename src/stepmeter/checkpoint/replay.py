"""Advances a new iterator to a saved position, and checks that it got there.

A loader's order depends on the RNG state when its iterator was made, so a replay restores that
state first. It loads as few batches as it can.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from stepmeter.checkpoint.batch_fingerprint import fingerprint
from stepmeter.checkpoint.loaders import CPU, DataState, Loaders, batch_ahead, indexed_loader
from stepmeter.checkpoint.place import Place, SavedPlace
from stepmeter.checkpoint.replay_progress import with_progress
from stepmeter.checkpoint.skipping import SkippingSampler, differing_generators, plan_skips
from stepmeter.engine.patches import Patches
from stepmeter.engine.rng import rng_state
from stepmeter.engine.run import Run

_END = object()


class Outcome(NamedTuple):
    iterator: Iterator[Any]
    """Yields the batches that training has not used yet."""
    doubt: str | None = None
    """Why these batches may differ from an uninterrupted run's."""


class Replay:
    """Replays one loader. `start` makes its iterator, and `now` is the state at the save."""

    def __init__(
        self,
        run: Run,
        place: Place,
        saved: SavedPlace,
        now: DataState,
        start: Callable[[], Iterator[Any]],
    ) -> None:
        self._run, self._place, self._saved, self._now, self._start = run, place, saved, now, start
        self._indexed = indexed_loader(place.loader)

    def by_position(self, positions: list[Any]) -> Outcome:
        """Restore a loader from `positions`, which its `state_dict` returned at the save."""
        saved, parts = self._saved, self._place.parts
        if saved["ended"]:
            parts.load_positions(positions, between_epochs=True)
            return Outcome(iter(()))
        if not saved["unused"]:
            parts.load_positions(positions, between_epochs=False)
            return Outcome(self._start())
        before = saved["before_fetch"][saved["fetched"]]
        parts.load_positions(before["positions"], between_epochs=False)
        iterator = self._start()
        parts.load(before)
        unused = list(itertools.islice(iterator, 1))
        doubt = self._compare(saved["fetched"], *unused) if unused else None
        return Outcome(itertools.chain(unused, iterator), doubt)

    def by_fetching(self, is_checked: bool) -> Outcome:
        """Advance the loader by skipping or loading batches.

        Call it on every rank, since a loader may communicate with the other ranks.
        """
        parts, gather = self._place.parts, self._run.ranks.gather
        if self._indexed is None:
            why = "the loader cannot skip batches and has no state_dict"
        elif not parts.in_process and not self._saved["workers_unchanged"]:
            why = "the loader's workers may draw random numbers"
        else:
            why = None
        if not (why := next(filter(None, gather(why)), None)):
            counters = parts.counters()
            outcome = self._attempt(None)
            has_skipped = bool(self._skips())
            if not any(gather(is_checked and has_skipped and outcome.doubt is not None)):
                return outcome
            del outcome
            parts.set_counters(counters)
            why = "skipping them did not lead to the saved batch"
        return self._attempt(why)

    def _skips(self) -> dict[int, int]:
        assert self._indexed is not None
        saved = self._saved
        noted = [number for number in saved["before_fetch"] if number > 1]
        if saved["fingerprint"] and saved["fingerprint"][0] <= saved["fetched"]:
            noted.append(saved["fingerprint"][0])
        # A saved state is restored between two fetches, so no batch may be skipped right after it.
        needed = {saved["fetched"], *noted, *(number - 1 for number in noted)}
        return plan_skips(needed, self._indexed[0].num_workers)

    def _attempt(self, why_load_all: str | None) -> Outcome:
        saved, parts, patches, sampler = self._saved, self._place.parts, Patches(), None
        if saved["ended"]:
            return Outcome(iter(()))
        skips = {} if why_load_all else self._skips()
        try:
            parts.stop_persistent_workers()
            if self._indexed is not None:
                sampler = SkippingSampler(self._indexed[0], patches)
            parts.load(saved["start"])
            if sampler is not None and self._indexed is not None:
                each = self._indexed[1]
                sampler.skip({done * each: count * each for done, count in skips.items()})
            return self._fetch(self._start(), skips, sampler, why_load_all)
        finally:
            patches.undo()
            if sampler is not None:
                sampler.skip(None)

    def _fetch(
        self,
        iterator: Iterator[Any],
        skips: dict[int, int],
        sampler: SkippingSampler | None,
        why_load_all: str | None,
    ) -> Outcome:
        saved, place = self._saved, self._place
        states, draws = dict(saved["before_fetch"]), _Draws()
        if 1 in states:
            self._load(states.pop(1))
        numbers = _loaded_numbers(saved["fetched"], skips)
        if why_load_all:
            numbers = with_progress(self._run, numbers, saved["fetched"], why_load_all)
        batch, doubt = _END, None
        for number in numbers:
            if number in states:
                draws.end_stretch(states[number])
                self._load(states[number])
            if (batch := next(iterator, _END)) is _END:
                doubt = f"the loader now ends before batch {saved['fetched']:,} of the epoch"
                break
            doubt = doubt or self._compare(number, batch)
            if number == 1 or number in states:
                draws.begin_stretch()
        draws.end_stretch(self._now)
        if place.looks_ahead:
            doubt = doubt or self._compare(
                saved["fetched"] + 1, batch_ahead(place.loader, iterator)
            )
        if saved["unused"] and batch is not _END:
            iterator = itertools.chain([batch], iterator)
        return Outcome(iterator, self._shared_generator(draws, sampler) or doubt)

    def _load(self, state: DataState) -> None:
        # Search the loader again, since a collator may have created an RNG in the meantime.
        Loaders([self._place.loader], []).load(state)

    def _compare(self, number: int, batch: Any) -> str | None:
        saved_number, expected = self._saved["fingerprint"] or (0, None)
        if number != saved_number or expected is None or fingerprint(batch) in (expected, None):
            return None
        return (
            f"batch {number:,} of the epoch is not the one that the checkpoint recorded, so the "
            "data has changed, or the loader has state that no state_dict holds"
        )

    def _shared_generator(self, draws: "_Draws", sampler: SkippingSampler | None) -> str | None:
        """Return a reason if the loader and training draw from the same global RNG.

        A replay lacks training's draws between batches, so the loader then gets different numbers.
        """
        parts = self._place.parts
        if sampler is None:
            source, drawn = "stream", draws.by_loader if parts.streams else set()
        elif parts.in_process and all(sampler.draws):
            # Such a sampler draws each batch independently. If not, the fingerprint will differ.
            return None
        else:
            source, drawn = "sampler", set().union(*sampler.draws)
        if not drawn & draws.by_others:
            return None
        return f"the {source} draws from a global RNG that training also uses"


class _Draws:
    """Records which global RNGs the loader and other code each used between two saved states."""

    def __init__(self) -> None:
        self.by_loader: set[str] = set()
        self.by_others: set[str] = set()
        self._before: DataState | None = None

    def begin_stretch(self) -> None:
        self._before = rng_state(CPU)

    def end_stretch(self, saved: DataState) -> None:
        replayed = rng_state(CPU)
        self.by_loader |= differing_generators(self._before or replayed, replayed)
        self.by_others |= differing_generators(replayed, saved)


def _loaded_numbers(last: int, skips: dict[int, int]) -> Iterator[int]:
    number = 0
    while (number := number + skips.get(number, 0) + 1) <= last:
        yield number
