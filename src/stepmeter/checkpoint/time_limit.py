"""Pauses a run before a deadline, early enough for its last steps, validation and save."""

import math
import multiprocessing
import os
import re
import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import psutil

from stepmeter.checkpoint.callback import has_checkpoint
from stepmeter.checkpoint.torchrun import torchrun_id
from stepmeter.checks import Seconds, check_seconds
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.types import LAG, Evaluation
from stepmeter.store.events import Event, events_of_kinds
from stepmeter.text import duration

END_TIME = "SLURM_JOB_END_TIME"

_UNIX_TIME = re.compile(r"[0-9]{1,12}(\.[0-9]+)?")
_RECENT_SAVES = 5


class TimeLimit(Callback):
    """Save and exit with status 75 before a deadline, so that the same command can resume.

    It needs a `Checkpoint`. In a SLURM job, where `SLURM_JOB_END_TIME` is set, a `Monitor` with a
    `Checkpoint` adds it by default.

    Args:
        seconds: How long each launch may take, such as `14400`, `"4h"` or `"4:00:00"`. It counts
            from the start of the script's process, and in a notebook from the start of training.
            `SLURM_JOB_END_TIME` is the deadline if it is earlier, or if this is `None`.
        margin_seconds: Extra time to leave before the deadline, on top of the measured time of the
            last steps, a validation and a save.

    Example:
        ```python
        callbacks = [sm.Checkpoint(every_seconds="30m"), sm.TimeLimit("4:00:00")]
        ```
    """

    keeps_stop = True

    def __init__(self, seconds: Seconds | None = None, margin_seconds: Seconds = 60) -> None:
        self.seconds = None if seconds is None else check_seconds("seconds", seconds)
        self.margin_seconds = check_seconds("margin_seconds", margin_seconds, zero_allowed=True)
        if self.seconds is not None and self.seconds <= self.margin_seconds:
            raise ValueError(
                f"a limit of {self.seconds:g} seconds leaves no time to train, because "
                f"margin_seconds is {self.margin_seconds:g}. Give a unit, as in 30m or 4h, or a "
                "smaller margin_seconds."
            )

    def on_train_begin(self, run: Run) -> None:
        if not run.can_pause:
            raise ValueError(
                "TimeLimit pauses a run by saving it, so it needs a Checkpoint: "
                "Monitor(sm.Checkpoint(), sm.TimeLimit(...))"
            )
        # Only rank 0's clock decides. Its pause request reaches the other ranks.
        run.ranks.on_first(self._start)

    def _start(self) -> None:
        run, deadline = self.run, _job_end_time(self.run)
        if self.seconds is not None:
            deadline = min(deadline, _launch_time() + self.seconds)
        elif END_TIME not in os.environ:
            run.warn(f"TimeLimit has no deadline, since it has no seconds and {END_TIME} is unset")
        if deadline == math.inf:
            return
        earlier = events_of_kinds(run.dir, ("checkpoint", "mirror", "validation", "hang", "end"))
        _refuse_starting_over(run, earlier)
        left = max(deadline - time.time(), 0)
        run.message(f"will pause before the time limit, which is in {duration(left)}")
        # In a fresh start, the earlier events belong to another run.
        measured = earlier if run.step else []
        run.add_callback(_Countdown(run, deadline, self.margin_seconds, measured))


class _Countdown(Callback):
    """Measures by the host's clock, since a step's record can come too late to act on."""

    def __init__(
        self, run: Run, deadline: float, margin_seconds: float, earlier: Sequence[Event]
    ) -> None:
        totals, plan = run.totals, run.plan
        self._deadline = deadline
        self._margin_seconds = margin_seconds
        self._halfway = (time.time() + deadline - margin_seconds) / 2
        # A request takes `LAG` steps to reach all ranks, and a GPU has steps queued.
        self._late_steps = LAG * (plan.world_size > 1) + LAG * (plan.device.type != "cpu")
        self._steps = 0
        self._total_seconds = 0.0
        self._mean_seconds = self._longest_seconds = (totals.step_ms.quantile(0.5) or 0.0) / 1e3
        self._validation_seconds = 0.0
        self._validated = (0, 0.0)
        """A step and its validations' seconds so far, as several can follow each other."""
        self._saves: deque[float] = deque(maxlen=_RECENT_SAVES)
        self._save_seconds = self._upload_seconds = 0.0
        self._step_ended: float | None = None
        self._hung: set[str] = set()
        """The kinds of work that are hanging now. Their times are left out of the estimates."""
        for event in earlier:
            if event["kind"] == "validation" and "source" in event:
                self._add_validation(event["step"], event["seconds"])
            self.on_event(event)
        self._hung.clear()

    def on_step_close(self, run: Run) -> None:
        now = time.time()
        began, ended = self._step_ended, now - run.totals.paused_seconds
        self._step_ended, has_hung = ended, self._has_hung("step")
        # The first step holds warm-up and compilation, which do not come again.
        if began is not None and not has_hung:
            self._steps += 1
            self._total_seconds += ended - began
            self._mean_seconds = self._total_seconds / self._steps
            self._longest_seconds = max(self._longest_seconds, ended - began)
        self._check(now)

    def on_validation(self, evaluation: Evaluation) -> None:
        self._add_validation(evaluation.step, evaluation.seconds)
        self._check(time.time())

    def on_event(self, event: Mapping[str, Any]) -> None:
        # A script's own events may have these names too.
        kind, part = event["kind"], event.get("part")
        if kind == "hang":
            self._hung.add(part if part in ("validation", "checkpoint") else "step")
        elif kind == "checkpoint" and "write_seconds" in event and not self._has_hung(kind):
            in_background = event["write_seconds"] if event["asynchronous"] else 0.0
            self._saves.append(event["seconds"] + in_background)
            self._save_seconds = max(self._saves)
        elif event["kind"] == "mirror":
            self._upload_seconds = event["seconds"]

    def _add_validation(self, step: int, seconds: float) -> None:
        if not self._has_hung("validation"):
            seconds += self._validated[1] if step == self._validated[0] else 0.0
            self._validated = step, seconds
            self._validation_seconds = max(self._validation_seconds, seconds)

    def _has_hung(self, work: str) -> bool:
        """Return whether `work` hung, and clear the flag. Call it once, when the work ends."""
        has_hung = work in self._hung
        self._hung.discard(work)
        return has_hung

    def _check(self, now: float) -> None:
        run = self.run
        steps = self._longest_seconds + self._late_steps * self._mean_seconds
        # The last save may have to wait for the one before it.
        needed = steps + self._validation_seconds + 2 * self._save_seconds + self._margin_seconds
        needed += 2 * self._upload_seconds
        if now + needed >= self._deadline:
            run.remove_callback(self)
            left = duration(max(self._deadline - now, 0))
            if not self._steps:
                run.warn(
                    f"pausing after this launch's first step, because {left} are left and a pause "
                    f"needs {duration(needed)}. Raise the time limit, or lower margin_seconds."
                )
            run.request_pause(f"the time limit is in {left}")
        elif now >= self._halfway and not self._saves:
            # Save once halfway, so that the duration of a save is known before the final one.
            self._halfway = math.inf
            run.request_save()


def default_time_limit(callbacks: Sequence[Callback]) -> list[Callback]:
    """Return the `TimeLimit` to add to a `Monitor`'s callbacks, or an empty list."""
    is_given = any(isinstance(callback, TimeLimit) for callback in callbacks)
    is_wanted = bool(os.environ.get(END_TIME)) and has_checkpoint(callbacks)
    return [TimeLimit()] if is_wanted and not is_given else []


def _job_end_time(run: Run) -> float:
    if not (text := os.environ.get(END_TIME, "").strip()):
        return math.inf
    if _UNIX_TIME.fullmatch(text) and float(text) > time.time():
        return float(text)
    # A shell can outlive its job, and a job's limit can be raised while it runs.
    run.warn(f"ignoring {END_TIME}={text!r}, which is not a Unix time in the future")
    return math.inf


def _launch_time() -> float:
    """When the user's command began. A worker's own process may be much younger."""
    if hasattr(sys, "ps1"):
        # A notebook's kernel may have been idle for days.
        return time.time()
    if (spawner := multiprocessing.parent_process()) is not None:
        return psutil.Process(spawner.pid).create_time()
    return psutil.Process(os.getppid() if torchrun_id() else None).create_time()


def _refuse_starting_over(run: Run, earlier: Sequence[Event]) -> None:
    """A chain of jobs that never resumes would repeat its first job for ever."""
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    if is_requeued and not run.step and earlier and earlier[-1].get("cause") == "paused":
        raise RuntimeError(
            f"The run in {run.dir} paused at step {earlier[-1]['step']}, but this requeued job "
            "starts at step 1, so it would never finish. Have the script resume from "
            "sm.latest_checkpoint(run_dir)."
        )
