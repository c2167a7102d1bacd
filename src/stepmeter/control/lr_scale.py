"""Repeats the changes of the learning rate that came after the checkpoint which a run resumes."""

from typing import NamedTuple

from stepmeter.engine.callback import Callback
from stepmeter.engine.guard import WarnOnError
from stepmeter.engine.run import Run
from stepmeter.store.events import events_of_kinds


class _Change(NamedTuple):
    step: int
    """The last step before the change."""
    scale: float
    asked_time: float


class LaterScales(Callback):
    """Sets each scale again at its step, so that the run matches one that was never killed."""

    def __init__(self, changes: list[_Change]) -> None:
        self._changes = changes

    @classmethod
    def find(cls, run: Run) -> "LaterScales":
        """Read the changes from the event log, which a resume never rewinds. Call it on rank 0."""
        changes: list[_Change] = []
        with WarnOnError(run, "reading the earlier changes of the learning rate"):
            for event in events_of_kinds(run.dir, ["control"]):
                if (event["command"], event["outcome"]) == ("scale-lr", "done"):
                    new = _Change(event["step"], event["lr_scale"], event["asked_time"])
                    changes = [*(each for each in changes if each.step < new.step), new]
        changes = [each for each in changes if each.step >= run.step]
        goes_on = run.directory is not None and run.directory.history.keeps_events
        for step, scale, _ in changes if goes_on else changes[-1:]:
            asked = f"stepmeter control scaled the learning rate by {scale:g} after step {step}"
            run.message(
                f"{asked}, which is kept"
                if goes_on
                else f"in the earlier run in this directory, {asked}. This run starts unscaled."
            )
        return cls(changes if goes_on else [])

    def __bool__(self) -> bool:
        return bool(self._changes)

    def on_step_begin(self, run: Run) -> None:
        while self._changes and self._changes[0].step <= run.step:
            _, scale, asked_time = self._changes.pop(0)
            if scale != run.lr_scale:
                run.request_lr_scale(scale)
                text = f"the learning rate is scaled by {scale:g}, as before the resume"
                fields = {"lr_scale": scale, "asked_time": asked_time, "text": text}
                run.event("control", command="scale-lr", outcome="repeated", **fields)
        if not self._changes:
            run.remove_callback(self)
