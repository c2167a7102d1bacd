"""Brings a loader and the random generators back to the place where a checkpoint was made.

A loader's order comes from the generators as they were when the epoch began, so a resume rewinds
them to that moment, goes through the batches that were used, and then moves them to the save's.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from stepmeter.checkpoint.loaders import Loaders
from stepmeter.engine.counting import length_of
from stepmeter.engine.rng import rng_state, set_rng_state
from stepmeter.engine.run import Run

DataState = dict[str, Any]
"""The state of everything that decides what is loaded next."""

_CPU = torch.device("cpu")
_LONG_REPLAY_BATCHES = 1000


class DataOrder:
    """Notes the loaders' state at the moments that a resume will have to go through again."""

    def __init__(self, loaders: Callable[[], tuple[Sequence[Any], Sequence[Any]]]) -> None:
        """`loaders` gives the training and the validation loaders."""
        self._get_loaders = loaders
        self.fetched = 0
        self.window_end = 0
        """What `fetched` will be at the next place where a save can come, if that is known."""
        self.resumed: dict[str, Any] | None = None
        """This rank's saved state, until it has been put back."""
        self._at_start: DataState | None = None
        self._at_first_fetch: DataState | None = None
        self._at_last_fetch: DataState | None = None
        self._looks_ahead = False

    @property
    def is_stateful(self) -> bool:
        """Whether the training loaders keep their own place."""
        return Loaders(*self._get_loaders()).stateful

    def state(self, device: torch.device = _CPU) -> DataState:
        self._loaders = Loaders(*self._get_loaders())
        return rng_state(device) | self._loaders.state()

    def begin_epoch(self, state: DataState) -> None:
        """`state` is from just before the epoch's iterator was made."""
        self._at_start, self._at_first_fetch, self._at_last_fetch = state, None, None
        self.fetched = 0

    def rewind_to_start(self) -> None:
        """Take back what the making of an iterator drew, in order to make another."""
        assert self._at_start is not None
        self._return_to(self._at_start)

    def before_fetch(self, looks_ahead: bool) -> None:
        """`looks_ahead` says that each fetch loads the batch after the one that it returns."""
        self.fetched += 1
        if self._at_first_fetch is None or self.fetched == 2:
            # A collator may make its generator at its first call, so look again after that.
            self._at_last_fetch = self.state()
            self._at_first_fetch = self._at_first_fetch or self._at_last_fetch
        elif (
            looks_ahead
            and self.fetched >= self.window_end
            and (self._loaders.in_process or self._loaders.stateful)
        ):
            self._at_last_fetch = rng_state(_CPU) | self._loaders.state()
        self._looks_ahead = looks_ahead

    def track(self, iterator: Iterator[Any], looks_ahead: bool) -> Iterator[Any]:
        while True:
            self.before_fetch(looks_ahead)
            try:
                batch = next(iterator)
            except StopIteration:
                return
            yield batch

    def gather(self, run: Run) -> list[dict[str, Any]]:
        """Every rank's state, in a form that `weights_only` loading accepts."""
        state = {"now": self.state(run.plan.device), "fetched": self.fetched * run.epoch_open}
        state["length"] = self._length()
        if run.epoch_open:
            state["start"], state["first_fetch"] = self._at_start, self._at_first_fetch
            state["last_fetch"] = self._at_last_fetch if self._looks_ahead else None
        return run.ranks.gather(state)

    def load(self, run: Run, states: Sequence[dict[str, Any]] | None) -> bool:
        """Take this rank's state. Returns whether the run has the shape that it was saved with."""
        if not run.step or run.plan.checkpoint is None:
            return True
        if not states:
            say_inexact(run, "sm.Checkpoint did not make this checkpoint")
            return False
        state = self.resumed = states[run.rank % len(states)]
        self._loaders = Loaders(*self._get_loaders())
        if len(states) != (ranks := run.plan.world_size):
            say_inexact(run, f"it was saved on {len(states)} rank(s) and runs on {ranks}")
        elif state["length"] != (length := self._length()):
            say_inexact(run, f"an epoch had {state['length']} batches and now has {length}")
        else:
            if obstacle := self._loaders.obstacle(state.get("start") or state["now"]):
                say_inexact(run, obstacle)
            return True
        return False

    def resume_between_epochs(self, run: Run) -> None:
        """Call it before the next epoch's first hook. Inside an epoch it does nothing."""
        if (state := self.resumed) is not None and not state["fetched"]:
            self.resumed = None
            if self.is_stateful:
                self._loaders.load_positions(state["now"], between_epochs=True)
            self._return_to(state["now"], run.plan.device)

    def replay(
        self,
        run: Run,
        start: Callable[[], Iterator[Any]],
        skipped: int = 0,
        buffered: bool = False,
    ) -> Iterator[Any]:
        """The iterator that `start` makes, moved on to the first batch that was not used.

        `skipped` batches are left out by the iterator itself. `buffered` says that it looks ahead
        without a stateful loader's knowledge.
        """
        assert self.resumed is not None
        state, self.resumed = self.resumed, None
        if self.is_stateful:
            self._return_to(position := state["last_fetch" if buffered else "now"])
            self._loaders.load_positions(position, between_epochs=False)
            iterator = start()
        else:
            if (count := state["fetched"] - skipped) >= _LONG_REPLAY_BATCHES:
                run.message(f"reading past the {count:,} batches that this epoch has used")
            self._return_to(state["start"])
            iterator = start()
            self._return_to(state["first_fetch"])
            _skip(iterator, 1)
            before = rng_state(_CPU)
            _skip(iterator, count - 2)
            if self._loaders.streams and not _same(before, rng_state(_CPU)):
                say_inexact(run, "its stream draws from a global generator, as the model may")
            if state["last_fetch"] is not None and count > 1:
                self._return_to(state["last_fetch"])
            _skip(iterator, min(count - 1, 1))
        self._at_start, self._at_first_fetch = state["start"], state["first_fetch"]
        self._at_last_fetch, self.fetched = state["last_fetch"], state["fetched"]
        self._looks_ahead = state["last_fetch"] is not None
        self._return_to(state["now"], run.plan.device)
        return iterator

    def _return_to(self, state: DataState, device: torch.device = _CPU) -> None:
        self._loaders = Loaders(*self._get_loaders())
        self._loaders.load(state)
        set_rng_state(state, device)

    def _length(self) -> int | None:
        lengths = [length_of(loader) for loader in self._loaders.training]
        return max(filter(None, lengths), default=None)


def _skip(iterator: Iterator[Any], count: int) -> None:
    # A `for` over Lightning's fetcher would start it anew.
    for _ in range(count):
        next(iterator, None)


def _same(first: DataState, second: DataState) -> bool:
    same_torch = torch.equal(first["cpu"], second["cpu"])
    return same_torch and all(first[name] == second[name] for name in ("python", "numpy"))


def say_inexact(run: Run, reason: str) -> None:
    run.warn(f"the resumed run may differ from one that was never stopped: {reason}")
