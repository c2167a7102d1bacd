"""Lets a run be saved after an error between two steps.

Nothing else changes between a boundary and the next fetch, so a loader's error is undone exactly,
by restoring the position in the data and the RNG state. Any other error may have interrupted hooks.
The checkpoint records that, and the resume warns about it.
"""

import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch import Tensor

from stepmeter.checkpoint.finding import CheckpointError
from stepmeter.checkpoint.loaders import CPU, DataState
from stepmeter.checkpoint.place import Mark, Place
from stepmeter.checkpoint.trainer_state import TrainerState
from stepmeter.checkpoint.weights import Digest, digest, local_weights, trained_names
from stepmeter.engine.callback import Callback
from stepmeter.engine.rng import set_rng_state, torch_rng_state
from stepmeter.engine.run import Run
from stepmeter.records.types import Boundary

_STEPS_BETWEEN_LOOKS = 100
_LEAST_STEP_SECONDS = 0.02
"""In a shorter step, copying the Python, NumPy and loader RNG state would cost over 0.5%."""
_CUT_SHORT = "the checkpoint followed an error, and omits any interrupted validation or hook"
_EPOCH_BEGUN = "the checkpoint followed an error at an epoch's start, whose hooks now run again"
_DRAWN = "the checkpoint followed an error in the loader, which may have drawn random numbers"


class LastBoundary(Callback):
    """Remembers the state at the last boundary between two steps.

    It is for single-process runs only, because other ranks would not join the save's collectives.
    torch's RNG state is copied at each boundary. Python's, NumPy's and the loader's own take far
    longer to copy, so they are copied at each step only after they have been seen to change.
    """

    def __init__(self, run: Run, state: TrainerState, leave_epoch: Callable[[int], None]) -> None:
        """`leave_epoch(n)` puts the run between two epochs, with `n` epochs complete."""
        self._state, self._order, self._leave_epoch = state, state.order, leave_epoch
        self._device = run.plan.device if run.plan.device.type == "cuda" else CPU
        self._training_thread = threading.get_ident()
        self._marks: list[tuple[Place, Mark]] = []
        self._torch_state: dict[str, Any] = {}
        self._states: list[DataState] = []
        self._stretch: tuple[int, bool, int] = (0, False, 0)
        self._first_step = self._copied_step = 0
        self._has_moved = False
        self._passed_at = 0.0
        self._before_validation: Digest | None = None

    def checkpoint_due(self, boundary: Boundary) -> bool:
        run, places = self.run, self._order.places
        self._before_validation = None
        if run.step_open:
            return False
        self._marks = [(place, place.mark()) for place in places]
        # A loader's `state_dict` can be too slow for every step, so its fetch cannot be undone.
        if any(each.parts.stateful for each in places):
            return False
        self._torch_state = torch_rng_state(self._device)
        # RNG use at an epoch's start or in a validation does not show whether steps use the RNG.
        stretch = run.epoch, run.epoch_open, run.totals.validations.count
        if stretch != self._stretch:
            self._stretch, self._first_step, self._has_moved = stretch, run.step, False
            self._copy_generators()
        elif self._has_moved:
            earlier, self._passed_at = self._passed_at, perf_counter()
            if self._passed_at - earlier >= _LEAST_STEP_SECONDS:
                self._copy_generators()
        elif (run.step - self._first_step) % _STEPS_BETWEEN_LOOKS == 1:
            states = self._states
            self._copy_generators()
            self._has_moved = _differ(states, self._states)
        return False

    def on_step_close(self, run: Run) -> None:
        self._marks = []

    def on_validation_begin(self, run: Run) -> None:
        self._before_validation = self._digest()

    def rewind(self, error: BaseException) -> bool:
        """Return whether the state can be saved after `error`, and if so reset it to a boundary."""
        run = self.run
        if isinstance(error, CheckpointError) or not self._is_whole():
            return False
        if self._marks and run.epoch_open and not run.step_open:
            return self._undo_fetch(error)
        if run.epoch_open and self._state.has_run_out():
            self._leave_epoch(run.epoch)
        self._state.doubt = _CUT_SHORT
        return True

    def _is_whole(self) -> bool:
        run = self.run
        return (
            threading.get_ident() == self._training_thread
            and run.step + run.step_open > run.first_step
            and self._state.is_between_steps(run)
            # A validation may have swapped a moving average in for the weights.
            and (self._before_validation is None or self._before_validation == self._digest())
        )

    def _undo_fetch(self, error: BaseException) -> bool:
        run, places = self.run, [place for place, _ in self._marks]
        if any(place.parts.stateful for place in places):
            return False
        now = [place.parts.state() for place in places]
        is_known = self._copied_step == run.step or not _differ(self._states, now)
        for (place, mark), state in zip(self._marks, self._states, strict=True):
            place.return_to(mark)
            if is_known:
                place.parts.load(state)
        set_rng_state(self._torch_state, self._device)
        _, was_epoch_open, _ = self._stretch
        if not was_epoch_open:
            self._leave_epoch(run.completed_epochs)
            self._state.doubt = _EPOCH_BEGUN
        elif not any(place.error is error for place in places):
            self._state.doubt = _CUT_SHORT
        elif not is_known:
            self._state.doubt = _DRAWN
        return True

    def _digest(self) -> Digest:
        weights = local_weights(plan := self.run.plan)
        return digest({name: weights[name] for name in trained_names(plan)})

    def _copy_generators(self) -> None:
        self._states = [place.parts.state() for place in self._order.places]
        self._copied_step = self.run.step


def _differ(first: list[DataState], second: list[DataState]) -> bool:
    return list(map(_comparable, first)) != list(map(_comparable, second))


def _comparable(state: DataState) -> DataState:
    own = {
        path: value.tolist() if isinstance(value, Tensor) else value
        for path, value in state["generators"].items()
    }
    return state | {"cpu": None, "generators": own}
