"""Lets a run be saved after its loader has failed, as it was before it asked for the batch.

Between a boundary and the next fetch nothing else changes, so only the fetch has to be undone:
the place in the data, and the random numbers that it drew.
"""

from typing import Any

from torch import Tensor

from stepmeter.checkpoint.data_order import DataOrder
from stepmeter.checkpoint.loaders import CPU, DataState
from stepmeter.checkpoint.place import Mark, Place
from stepmeter.engine.callback import Callback
from stepmeter.engine.rng import set_rng_state, torch_rng_state
from stepmeter.engine.run import Run
from stepmeter.records.types import Boundary

_STEPS_BETWEEN_LOOKS = 100


class LastBoundary(Callback):
    """For a run in one process. With more, the others would not join the save's collectives.

    torch's generators are copied at each boundary. Python's, NumPy's and the loader's own take
    far longer to copy, so that is done in each step only once they have been seen to move.
    """

    def __init__(self, run: Run, order: DataOrder) -> None:
        self._order = order
        self._device = run.plan.device if run.plan.device.type == "cuda" else CPU
        self._marks: list[tuple[Place, Mark]] = []
        self._torch_state: dict[str, Any] = {}
        self._states: list[DataState] = []
        self._stretch: tuple[int, int] | None = None
        self._first_step = self._copied_step = 0
        self._has_moved = False

    def checkpoint_due(self, boundary: Boundary) -> bool:
        run, places = self.run, self._order.places
        # A loader's `state_dict` can be slow, so there is none from before the failure.
        if run.step_open or not run.epoch_open or any(each.parts.stateful for each in places):
            return False
        self._marks = [(place, place.mark()) for place in places]
        self._torch_state = torch_rng_state(self._device)
        # What an epoch's start or a validation draws says nothing of the steps.
        if (stretch := (run.epoch, run.totals.validations.count)) != self._stretch:
            self._stretch, self._first_step, self._has_moved = stretch, run.step, False
            self._copy_generators()
        elif self._has_moved:
            self._copy_generators()
        elif (run.step - self._first_step) % _STEPS_BETWEEN_LOOKS == 1:
            earlier = self._states
            self._copy_generators()
            self._has_moved = _differ(earlier, self._states)
        return False

    def on_step_close(self, run: Run) -> None:
        self._marks = []

    def on_epoch_begin(self, run: Run) -> None:
        self._marks = []

    def rewind(self, error: BaseException) -> bool:
        """Returns whether `error` came from the fetch after this boundary, which is now undone."""
        run, marks = self.run, self._marks
        if run.step_open or not any(place.error is error for place, _ in marks):
            return False
        now = [place.parts.state() for place, _ in marks]
        if self._copied_step != run.step and _differ(self._states, now):
            return False
        for (place, mark), state in zip(marks, self._states, strict=True):
            place.return_to(mark)
            place.parts.load(state)
        set_rng_state(self._torch_state, self._device)
        return True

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
