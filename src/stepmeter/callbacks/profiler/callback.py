"""Decides when steps are captured: at a given step, and on a request."""

from stepmeter.callbacks.profiler.capture import Capture
from stepmeter.checks import check_count
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.types import ProfileRequest


class Profiler(Callback):
    """Profile a few steps with torch.profiler on every rank, at a given step or on request.

    The traces go to `stepmeter-profiles/` in the run directory, where `stepmeter summary` and
    `stepmeter report` read them. Profiled steps are left out of the steady step time and the
    verdict. A CPU-bound job may stay 11 to 36% slower after a profile.

    Args:
        steps: How many steps to profile. It is also the default for `stepmeter control RUN
            profile`.
        start: The first step to profile, counted from 1. With `None`, the profiler costs nothing
            until `stepmeter control` or a callback's `ProfileRequest` starts it.

    Example:
        ```python
        from stepmeter.lightning import Monitor

        monitor = Monitor(sm.Profiler(steps=3, start=20))
        ```
    """

    def __init__(self, steps: int = 3, start: int | None = None) -> None:
        self.steps = check_count("steps", steps)
        self.start = None if start is None else check_count("start", start)

    def on_train_begin(self, run: Run) -> None:
        if self.start is not None and self.start > run.step:
            run.add_callback(Capture(self.start, self.steps), last=True)

    def on_request(self, request: object) -> None:
        run = self.run
        first = next((each for each in run.callbacks if isinstance(each, Profiler)), self)
        if isinstance(request, ProfileRequest) and self is first:
            run.add_callback(Capture(run.step + 1, request.steps), last=True)
