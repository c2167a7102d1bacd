"""Acts on a loss spike."""

from typing import Any, Literal

from stepmeter.callbacks.spike_guard.skipping import Skipping
from stepmeter.checks import check_count
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.spikes import MAX_IN_A_ROW
from stepmeter.records.types import Ending

_ACTIONS = ("record", "skip", "rollback")


class SpikeGuard(Callback):
    """Save the batches behind a loss spike, and leave its update out.

    Args:
        action: `"record"` only saves the batches. `"skip"` also leaves the update out.
            `"rollback"` also goes back to a checkpoint after a lasting rise.
        max_skips: After this many spikes in a row, their level is accepted as the new one.

    Example:
        ```python
        guard = sm.SpikeGuard(action="record")
        ```
    """

    def __init__(
        self, action: Literal["record", "skip", "rollback"] = "skip", max_skips: int = MAX_IN_A_ROW
    ) -> None:
        if action not in _ACTIONS:
            raise ValueError(f'action must be "record", "skip" or "rollback"; got {action!r}')
        self.action = action
        self.max_skips = check_count("max_skips", max_skips)
        self._parts: dict[str, Callback] = {}
        if action != "record":
            self._parts["skipping"] = Skipping()

    def on_train_begin(self, run: Run) -> None:
        run.spike_rule.max_in_a_row = self.max_skips
        for part in self._parts.values():
            part.run = run
            part.on_train_begin(run)
            run.add_callback(part, last=True)

    def on_train_end(self, ending: Ending) -> None:
        for part in self._parts.values():
            self.run.remove_callback(part)

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._parts.keys() & state.keys():
            self._parts[name].load_state_dict(state[name])
