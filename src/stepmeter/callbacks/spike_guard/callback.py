"""Acts on a loss spike."""

from typing import Any, Literal, Protocol, runtime_checkable

from stepmeter.callbacks.spike_guard.batches.callback import MAX_BYTES, MAX_FILES, SpikeBatches
from stepmeter.callbacks.spike_guard.rollback import RiseWatch
from stepmeter.callbacks.spike_guard.skipping import Skipping
from stepmeter.checks import check_count
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.spikes import MAX_IN_A_ROW
from stepmeter.records.types import LAG, Ending

_ACTIONS = ("record", "skip", "rollback")


@runtime_checkable
class Tokenizer(Protocol):
    def decode(self, ids: list[int], /) -> object: ...


class SpikeGuard(Callback):
    """Save the batches that cause a loss spike, and skip their optimizer update.

    Args:
        action: `"record"` only saves the batches. `"skip"` also skips the update. `"rollback"` also
            goes back to a checkpoint if the loss stays high.
        max_skips: After this many spikes in a row, their level is accepted as the new baseline.
        max_rollbacks: After this many rollbacks, a loss that stays high is accepted too.
        rollback_margin_steps: A rollback goes at least this far back before the rise began.
        max_files: The most saved batches to keep, one for each step and rank. 0 saves none.
        max_bytes: The most disk space that the saved batches may take together.
        tokenizer: Decodes the saved samples into text. The default is the trainer's or the model's.

    Example:
        ```python
        guard = sm.SpikeGuard(action="record")
        ```
    """

    def __init__(
        self,
        action: Literal["record", "skip", "rollback"] = "skip",
        max_skips: int = MAX_IN_A_ROW,
        *,
        max_rollbacks: int = 3,
        rollback_margin_steps: int = 10,
        max_files: int = MAX_FILES,
        max_bytes: int = MAX_BYTES,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        if action not in _ACTIONS:
            raise ValueError(f'action must be "record", "skip" or "rollback"; got {action!r}')
        self.action = action
        self.max_skips = check_count("max_skips", max_skips)
        self._parts: dict[str, Callback] = {}
        if action != "record":
            self._parts["skipping"] = Skipping()
        self.max_rollbacks = check_count("max_rollbacks", max_rollbacks)
        self.rollback_margin_steps = check_count("rollback_margin_steps", rollback_margin_steps, 0)
        if action == "rollback":
            self._parts["rollback"] = RiseWatch(max_skips, max_rollbacks, rollback_margin_steps)
        if (batches := SpikeBatches(max_files, max_bytes, tokenizer)).max_files:
            self._parts["batches"] = batches

    def on_train_begin(self, run: Run) -> None:
        run.spike_rule.max_in_a_row = max(self.max_skips, LAG + 1)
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
