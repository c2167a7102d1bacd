"""Notices a hang, and reports it or ends the process."""

from collections.abc import Mapping
from typing import Any, Literal

from stepmeter.callbacks.watchdog.limits import EPOCH_TURN
from stepmeter.callbacks.watchdog.watcher import Watcher
from stepmeter.checks import Seconds, check_seconds
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.types import Ending, Evaluation

_ACTIONS = ("report", "exit")


class Watchdog(Callback):
    """Detect a hang, write each rank's stack traces to `hang-rank-R.txt`, and name the stuck rank.

    It is a default callback. It adds no work to a step, because a background thread checks the run
    once a second.

    Args:
        seconds: How long the run may make no progress, such as `300` or `"5m"`. By default the
            limit is learned for each part of the run. It is then at least 20 seconds, and 20
            minutes the first time that a part runs.
        action: `"report"` only reports the hang. `"exit"` also ends the process with status 75, so
            that torchrun or SLURM can restart it from its last checkpoint.

    Example:
        ```python
        from stepmeter.lightning import Monitor

        monitor = Monitor(sm.Watchdog(action="exit"), sm.Checkpoint(every_steps=500))
        ```
    """

    keeps_stop = True
    run_attributes = ("_watcher",)

    _watcher: Watcher | None = None

    def __init__(
        self, seconds: Seconds | None = None, action: Literal["report", "exit"] = "report"
    ) -> None:
        self.seconds = None if seconds is None else check_seconds("seconds", seconds)
        if action not in _ACTIONS:
            raise ValueError(f'action must be "report" or "exit"; got {action!r}')
        self.action = action

    def on_train_begin(self, run: Run) -> None:
        self._watcher = Watcher(run, self.seconds, self.action)

    def on_epoch_begin(self, run: Run) -> None:
        if (watcher := self._watcher) is not None:
            watcher.timer.epoch_began_at = run.step
            watcher.beat()
            run.add_callback(_EpochOpening(watcher, run.step))

    def on_validation_begin(self, run: Run) -> None:
        if self._watcher is not None:
            self._watcher.beat()

    def on_validation(self, evaluation: Evaluation) -> None:
        if self._watcher is not None:
            self._watcher.timer.limits.known.add("validation")
            self._watcher.beat()

    def on_event(self, event: Mapping[str, Any]) -> None:
        if (watcher := self._watcher) is None:
            return
        if event["kind"] in ("checkpoint", "trainer_checkpoint"):
            # The last save waits for its write, which the earlier ones may have left to a thread.
            watcher.timer.limits.learn("checkpoint", event.get("write_seconds", 0.0))
            watcher.timer.limits.known.add("checkpoint")
        elif event["kind"] == "excluded_steps":
            # Ending a profile can hold the GIL for long.
            watcher.beat()
        elif event["kind"] == "end" and self.run.has_ended:
            del self._watcher
            watcher.stop()

    def on_train_end(self, ending: Ending) -> None:
        if self._watcher is not None:
            self._watcher.end_training(ending)


class _EpochOpening(Callback):
    """Updates the time limit in an epoch's first steps, which may end before the next tick."""

    def __init__(self, watcher: Watcher, step: int) -> None:
        self._watcher = watcher
        self._step = step

    def on_step_begin(self, run: Run) -> None:
        if self._step > run.first_step:
            self._watcher.timer.limits.known.add(EPOCH_TURN)
        self._watcher.beat()
        if run.step > run.first_step + 1:
            run.remove_callback(self)
