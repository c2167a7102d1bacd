"""Saves the position in the data loaders and the RNG state, and restores both on resume."""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stepmeter.checkpoint.loaders import CPU, Loaders, keeps_an_iterator
from stepmeter.checkpoint.place import Place, SavedPlace
from stepmeter.checkpoint.replay import Replay
from stepmeter.engine.counting import length_of
from stepmeter.engine.rng import other_gpus_state, rng_preserved
from stepmeter.engine.run import Run


class DataOrder:
    """Holds a `Place` for each training loader, through which the adapter fetches batches."""

    def __init__(self, loaders: Callable[[], tuple[Sequence[Any], Sequence[Any]]]) -> None:
        """`loaders` gives the training and the validation loaders."""
        self._get_loaders = loaders
        self.places: list[Place] = []
        self.resumed: dict[str, Any] | None = None
        """This rank's state from the checkpoint, until it has been restored."""
        self._length: int | None = None
        self._has_warned = False

    @property
    def has_run_out(self) -> bool:
        """Whether the epoch has had as many batches as its loaders' length."""
        return any(place.fetched == self._length for place in self.places)

    def follows(self, loaders: Sequence[Any]) -> bool:
        return [id(place.loader) for place in self.places] == list(map(id, loaders))

    def follow(self, loaders: Sequence[Any]) -> list[Place]:
        """Call it whenever the trainer has new training loaders, before they start workers."""
        if not self.follows(loaders):
            self.release()
            self.places = list(map(Place, loaders))
        # Read the length now, not at a save, since a sampler's length can change with the epoch.
        with rng_preserved(CPU):
            self._length = max(filter(None, map(length_of, loaders)), default=None)
        return self.places

    def release(self) -> None:
        for place in reversed(self.places):
            place.release()

    def gather(self, run: Run, **adapters: Any) -> list[dict[str, Any]]:
        """Return every rank's data state and adapter entries, loadable with `weights_only`."""
        places = [place.save() for place in self.places]
        state = {
            "now": Loaders(*self._get_loaders()).state(run.plan.device)
            | other_gpus_state(run.plan.device, run.plan.devices),
            "fetched": max(place["fetched"] for place in places) * run.epoch_open,
            "length": self._length,
            "places": places if run.epoch_open else None,
            "workers_unchanged": [place["workers_unchanged"] for place in places],
        }
        if run.plan.world_size == 1:
            return [state | adapters]
        _RngPickler(file := io.BytesIO()).dump(state | adapters)
        return list(map(pickle.loads, run.ranks.gather(file.getvalue())))

    def load(self, run: Run, states: Sequence[dict[str, Any]] | None) -> bool:
        """Keep this rank's saved state for the resume.

        Returns False if the state is missing, or if the number of ranks, of batches per epoch or of
        loaders has changed.
        """
        if not run.step or run.plan.checkpoint is None:
            return True
        if not states:
            say_inexact(run, "sm.Checkpoint did not make this checkpoint")
            return False
        state = self.resumed = dict(states[run.rank % len(states)])
        if "places" not in state and state["fetched"]:
            state["places"] = [_from_version_1(state, self.places[0].buffered)]
        change = None
        if len(states) != (ranks := run.plan.world_size):
            change = f"the run was saved on {len(states)} rank(s) and runs on {ranks}"
        elif state["length"] != self._length:
            change = f"an epoch had {state['length']} batches and now has {self._length}"
        elif state["fetched"] and (count := len(state["places"])) != len(self.places):
            change = f"the checkpoint has the position of {count} loader(s), not {len(self.places)}"
        self._warn(run, change or self._obstacle(state))
        return change is None

    def resume_between_epochs(self, run: Run) -> None:
        """Restore a state that was saved between epochs, and do nothing for a mid-epoch one.

        Call it before the next epoch's first hook.
        """
        if (state := self.resumed) is not None and not state["fetched"]:
            self.resumed = None
            loaders = Loaders(*self._get_loaders())
            loaders.load_positions(state["now"]["positions"], between_epochs=True)
            loaders.load(state["now"], run.plan.device)

    def replay(self, run: Run, start: Callable[[Any], Iterator[Any]] = iter) -> None:
        """Advance each loader to its first unused batch. `start` makes a loader's iterator."""
        assert self.resumed is not None
        state, self.resumed = self.resumed, None
        now, saved_places = state["now"], state["places"]
        for index, place in enumerate(self.places):
            saved = saved_places[min(index, len(saved_places) - 1)]
            replay = Replay(run, place, saved, now, partial(start, place.loader))
            positions = [each for each in now["positions"][index : index + 1] if each is not None]
            if place.parts.stateful and positions:
                outcome = replay.by_position(positions)
            else:
                outcome = replay.by_fetching(is_checked=not self._has_warned)
            place.load(saved, outcome.iterator)
            self._warn(run, outcome.doubt)
        Loaders(*self._get_loaders()).load(now, run.plan.device)

    def _obstacle(self, state: dict[str, Any]) -> str | None:
        """Return why the next batches may differ from an uninterrupted run's, or `None`."""
        saved_places, unchanged = state.get("places") or (), state.get("workers_unchanged", ())
        for index, place in enumerate(self.places):
            if not place.parts.in_order:
                return "the loader has in_order=False"
            if isinstance(place.loader, Iterator) and not place.parts.stateful:
                return "the data is an iterator, which is assumed to start from the beginning"
            # In a mid-epoch resume, the batch fingerprint detects this instead.
            if not state["fetched"] and keeps_an_iterator(place.loader):
                return "the loader keeps one iterator for all epochs, which restarts"
            alive = state["now"]["workers_alive"]
            were_reused = any(path.partition(".")[0] == f"train{index}" for path in alive)
            if state["fetched"]:
                alive = saved_places[index]["start"]["workers_alive"]
                were_reused = any(path.startswith("train") for path in alive)
            # Old workers hold the dataset as it was when they started, and new ones as it is now.
            has_epoch = hasattr(getattr(place.loader, "dataset", None), "set_epoch")
            if were_reused and (has_epoch or not any(unchanged[index : index + 1])):
                return "persistent workers restart, which matters if they draw random numbers"
        return None

    def _warn(self, run: Run, reason: str | None) -> None:
        """Warn once, with the first reason that any rank has. Call it on every rank."""
        if not self._has_warned and (reason := next(filter(None, run.ranks.gather(reason)), None)):
            self._has_warned = True
            say_inexact(run, reason)


class _RngPickler(pickle.Pickler):
    """Pickles RNG state tensors as plain bytes.

    Torch would pickle each tensor as a file of its own, and every rank loads all ranks' tensors.
    """

    def reducer_override(self, value: Any) -> Any:
        is_bytes = type(value) is Tensor and value.dtype == torch.uint8 and value.is_cpu
        if is_bytes and value.layout == torch.strided and value.ndim == 1 and len(value):
            return _as_tensor, (bytearray(value.contiguous().numpy()),)
        return NotImplemented


def _as_tensor(content: bytearray) -> Tensor:
    return torch.frombuffer(content, dtype=torch.uint8)


def _from_version_1(state: dict[str, Any], buffered: bool) -> SavedPlace:
    """Convert a state in format version 1 to a `SavedPlace`.

    That format has one position for all loaders, and does not count Lightning's prefetched batch.
    """
    fetched = state["fetched"] + buffered
    last = {} if state["last_fetch"] is None else {fetched: state["last_fetch"]}
    return SavedPlace(
        fetched=fetched,
        unused=buffered,
        ended=False,
        start=state["start"],
        before_fetch=last | {1 + buffered: state["first_fetch"]},
        fingerprint=None,
        workers_unchanged=False,
    )


def say_inexact(run: Run, reason: str) -> None:
    run.warn(f"the resumed run may differ from one that was never stopped: {reason}")
