"""What each command does between two steps, and how rank 0 learns the result."""

import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

from stepmeter.callbacks.profiler.callback import Profiler
from stepmeter.callbacks.profiler.capture import Capture
from stepmeter.checkpoint.callback import find_checkpoint_callback, has_checkpoint
from stepmeter.control.validation import validate, validators
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.types import Boundary, ProfileRequest, Step
from stepmeter.store.control_files import LR_FACTORS, Answer, Request
from stepmeter.store.secrets import describe_error, hide_secrets
from stepmeter.text import join, number

Event = Mapping[str, Any]
_Outcome = Literal["done", "refused", "failed"]
_REASON = "asked by stepmeter control"
_NO_CHECKPOINT = "its Monitor has no sm.Checkpoint"


class Command(Callback):
    """One request. `start` runs on all ranks, and the hooks on rank 0 until it has its answer."""

    def __init__(
        self, run: Run, request: Request, reply: Callable[[Answer], None], saved: Event | None
    ) -> None:
        """`saved` is the latest `checkpoint` event."""
        self.run = run
        self.request = request
        self._reply = reply
        self._saved = saved
        self._step = run.step

    def refusal(self) -> str | None:
        """Why the command cannot be carried out, or `None`. It is the same on all ranks."""
        return None

    def start(self) -> None:
        raise NotImplementedError

    def on_event(self, event: Event) -> None:
        # A script's own events may have these names too.
        if event["kind"] == "checkpoint" and "path" in event:
            self._saved = event
        elif event["kind"] == "end" and self.run.has_ended:
            self.at_end(event["cause"], event["detail"])

    def at_end(self, cause: str, detail: str) -> None:
        how = f"{cause} ({detail})" if detail else cause
        self.finish("failed", f"the run ended first, at step {self.run.step}: {how}")

    def finish(self, outcome: _Outcome, text: str, **fields: Any) -> None:
        self.record(outcome, text, **fields)
        self.answer(outcome, text)

    def record(self, outcome: _Outcome, text: str, **fields: Any) -> None:
        fields |= {"step": self._step, "text": text}
        self.run.event("control", command=self.request.command, outcome=outcome, **fields)

    def answer(self, outcome: _Outcome, text: str) -> None:
        self.run.remove_callback(self)
        if not self.run.rank:
            self._reply(Answer(outcome, hide_secrets(text)))

    @property
    def _path(self) -> str | None:
        """The path of the latest checkpoint, unless it is from before the request's step."""
        return self._saved["path"] if self._saved and self._saved["step"] >= self._step else None


class Save(Command):
    """Answers once the checkpoint is on disk."""

    def refusal(self) -> str | None:
        return None if has_checkpoint(self.run.callbacks) else f"cannot save: {_NO_CHECKPOINT}"

    def start(self) -> None:
        self.run.request_save()

    def on_event(self, event: Event) -> None:
        super().on_event(event)
        if event["kind"] == "checkpoint" and self._path is not None:
            self._succeed()

    def on_boundary(self, boundary: Boundary) -> None:
        # The step may have been saved already, at an earlier boundary.
        saving = find_checkpoint_callback(self.run.callbacks)
        if self._path is not None:
            self._succeed()
        elif saving is not None and not saving.is_saving:
            why = "its weights are not finite, or the write failed. The run's output says which."
            self.finish("failed", f"step {self._step} was not saved: {why}")

    def _succeed(self) -> None:
        assert self._saved is not None
        self.finish("done", f"saved step {self._saved['step']} to {self._path}", path=self._path)


class Stop(Command):
    """Answers once the run has ended."""

    _cause = "stopped"

    def refusal(self) -> str | None:
        plan = self.run.plan
        least = f"min_steps={plan.min_steps} and min_epochs={plan.min_epochs}"
        return None if self.run.may_stop else f"cannot stop before the trainer's {least}"

    def start(self) -> None:
        self.run.request_stop(_REASON)

    def at_end(self, cause: str, detail: str) -> None:
        if cause != self._cause:
            super().at_end(cause, detail)
            return
        saved = "" if self._path is None else f", and saved it to {self._path}"
        self.finish("done", f"{cause} at step {self.run.step}{saved}", path=self._path)


class Pause(Stop):
    """A stop from which the same command resumes."""

    _cause = "paused"

    def refusal(self) -> str | None:
        return None if self.run.can_pause else f"cannot pause: {_NO_CHECKPOINT} to resume from"

    def start(self) -> None:
        self.run.request_pause(_REASON)


class Validate(Command):
    """Answers with the metrics."""

    def refusal(self) -> str | None:
        lack = "the trainer has no validation data, and the Monitor has no sm.Validation"
        return None if validators(self.run) else f"cannot validate: {lack}"

    def start(self) -> None:
        if isinstance(result := validate(self.run), Exception):
            self.run.console.warn(f"the validation that was {_REASON} failed: {result!r}")
            why = describe_error(result)
            self.finish("failed", f"the validation raised {why}. Training continues.")
            return
        metrics = {name: value for each in result for name, value in each.metrics.items()}
        shown = [f"{name} {number(value)}" for name, value in metrics.items()] or ["no metrics"]
        self.finish("done", join([f"validation at step {self._step}", *shown]), metrics=metrics)


class Profile(Command):
    """Answers once the trace is written."""

    def start(self) -> None:
        run = self.run
        given = (each.steps for each in run.callbacks if isinstance(each, Profiler))
        steps = self.request.steps or next(given, ProfileRequest().steps)
        run.add_callback(Capture(run.step + 1, steps))

    def on_event(self, event: Event) -> None:
        if event["kind"] == "profile" and event["first_step"] in (None, self._step + 1):
            self.finish("failed" if event["error"] else "done", event["text"], path=event["path"])
        else:
            super().on_event(event)


class ScaleLr(Command):
    """Logs the change at once, so that it survives a kill. Answers with the next learning rate."""

    passive = True

    def refusal(self) -> str | None:
        least, most = LR_FACTORS
        if not self.run.can_set_lr:
            return "cannot scale the learning rate: this optimizer has none that can be set"
        if not least <= (scale := self._scale()) <= most:
            return (
                f"cannot scale the learning rate by {scale:g} in total; the allowed range is "
                f"{least:g} to {most:g}"
            )
        return None

    def start(self) -> None:
        run, factor, scale = self.run, self.request.factor, self._scale()
        run.request_lr_scale(scale)
        self._text = f"scaled the learning rate by {factor:g} after step {run.step}"
        if scale != factor:
            self._text += f", and by {scale:g} in total"
        run.console.print(f"stepmeter control {self._text}")
        self.record("done", self._text, factor=factor, lr_scale=scale, asked_time=time.time())
        run.flush()

    def on_step_end(self, step: Step) -> None:
        if step.step > self._step:
            used = "" if step.lr is None else f". Step {step.step} used {step.lr:.6g}"
            self.answer("done", self._text + used)

    def at_end(self, cause: str, detail: str) -> None:
        self.answer("done", f"{self._text}, but the run then ended: {cause}")

    def _scale(self) -> float:
        return self.run.lr_scale * (self.request.factor or 1.0)


COMMANDS: dict[str, type[Command]] = {
    "save": Save,
    "pause": Pause,
    "stop": Stop,
    "validate": Validate,
    "profile": Profile,
    "scale-lr": ScaleLr,
}
