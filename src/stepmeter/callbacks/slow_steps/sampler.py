"""Samples the training thread's stack from the helper thread, only while a step is late."""

import sys
import threading
import time
from collections import deque
from typing import NamedTuple

from stepmeter.callbacks.stacks import FRAMEWORKS, Line, Stack, stack_of
from stepmeter.engine.frames import current_frames
from stepmeter.engine.run import Run
from stepmeter.hardware.cpu_time import CpuTime, own_sleeps
from stepmeter.records.stalls import TIMED_PARTS

# Each wake-up takes the GIL from training, so they are rare until a short stall has been missed.
_MARGIN_SECONDS = 0.12
_ALERT_MARGIN_SECONDS = 0.015
_ALERT_STEPS = 1000
# In a short run even one short stall matters.
_EARLY_MARGIN_SECONDS = 0.05
_EARLY_STEPS = 250
_SAMPLE_SECONDS = 0.01
_SAMPLES_IN_EACH_DOUBLING = 6
_MOST_SAMPLES = 512
_LEAST_FREEZE_SECONDS = 0.02

_OUR_WAITS = ("stepmeter.engine.read_back", "stepmeter.engine.ranks")
_COLLECTIVES = ("torch.distributed", "torch.nn.parallel", "torch.autograd.graph")
_QUEUES = ("selectors", "threading", "queue", "multiprocessing.")
_FILE_MODULES = ("torch.serialization", "safetensors", "numpy.lib._npyio", "shutil", "fsspec")


class Sample(NamedTuple):
    step: int
    part: str
    age_ms: float
    """The time since the part began."""
    weight: float
    """The seconds until the next sample."""
    where: str | None
    inside: str | None
    """The innermost library line below the user's line."""
    kind: str | None
    """What the thread is doing, if known.

    It is `wait` (for the device or the ranks), `collective` (or the backward pass), `workers` (a
    wait for the loader's), `storage` or `allocator`.
    """


class StackSampler:
    """Samples the stack once a part of a step has taken longer than a whole step usually does.

    So the first sample falls within any stall that is longer than that, wherever it began.
    """

    def __init__(self, run: Run, cpu: CpuTime) -> None:
        self.samples: deque[Sample] = deque(maxlen=_MOST_SAMPLES)
        self._usual_seconds = 0.0
        self._run = run
        self._cpu = cpu
        self._thread = threading.get_ident()
        self._models_package = type(run.model).__module__.partition(".")[0]
        self._alert_until = self._step = 0
        self._step_began = 0.0
        self._due = time.monotonic()
        self._sleeps = 0.0
        self._freezes: deque[tuple[float, float]] = deque(maxlen=64)

    def poll(self) -> float:
        overslept, before, self._sleeps = time.monotonic() - self._due, self._sleeps, own_sleeps()
        # A thread that waits for the GIL wakes once in each switch interval.
        most_sleeps = 3 + overslept / sys.getswitchinterval() / 10
        if overslept > _LEAST_FREEZE_SECONDS and before and self._sleeps - before < most_sleeps:
            self._freezes.append((time.time() - overslept, time.time()))
        self._due = float("inf")
        seconds = self._sample_if_late()
        self._due = time.monotonic() + seconds
        return seconds

    def expect(self, usual_seconds: float) -> None:
        """Set the usual step time, and wake the helper thread if that time has dropped a lot.

        The thread may be sleeping for the length of an early step that included compilation.
        """
        before, self._usual_seconds = self._usual_seconds, usual_seconds
        if before > usual_seconds + _MARGIN_SECONDS:
            self._run.poll(self.poll)

    def stay_alert(self) -> None:
        """Sample sooner for a while, after a stall that was too short to be sampled."""
        self._alert_until = self._run.step + _ALERT_STEPS

    def freezes(self) -> list[tuple[float, float]]:
        """The Unix times between which the helper thread could not run either."""
        now = time.time()
        return [*self._freezes.copy(), (now - max(time.monotonic() - self._due, 0.0), now)]

    def _user_line(self, stack: Stack) -> Line | None:
        """Find the user's innermost line. The model's package counts, even if it is installed."""
        package = None if self._models_package in FRAMEWORKS else self._models_package
        return next((line for line in stack if line.is_users or line.package == package), None)

    def _sample_if_late(self) -> float:
        run = self._run
        # The wait for a batch belongs to the next step, which has not begun.
        step, activity, now = run.step + 1, run.activity, time.perf_counter()
        margin = _EARLY_MARGIN_SECONDS if step <= run.first_step + _EARLY_STEPS else _MARGIN_SECONDS
        margin = _ALERT_MARGIN_SECONDS if step < self._alert_until else margin
        limit = self._usual_seconds + margin
        if activity.part not in TIMED_PARTS or step == run.first_step + 1:
            self._step = 0
            return limit
        if step != self._step:
            self._step, self._step_began = step, activity.time
        # A step can also be late through many parts, such as each of its micro-batches.
        age = now - activity.time
        late = max(age - limit, now - self._step_began - 2 * limit)
        if late < 0:
            return max(-late, _SAMPLE_SECONDS)
        seconds = min(max(late / _SAMPLES_IN_EACH_DOUBLING, _SAMPLE_SECONDS), limit)
        if stack := self._stack(activity.part):
            users = self._user_line(stack)
            called = stack[: stack.index(users)] if users else stack
            where, inside = users.place if users else None, str(called[0]) if called else None
            self._keep(
                Sample(step, activity.part, age * 1e3, seconds, where, inside, _kind(called))
            )
        return seconds

    def _keep(self, sample: Sample) -> None:
        # Append first: the disk check releases the GIL, and the step may be judged meanwhile.
        self.samples.append(sample)
        if sample.kind is None and self._cpu.waits_for_disk():
            self.samples[-1] = sample = sample._replace(kind="storage")
        # Equal samples of a long stall are merged, so that its first samples are kept.
        last = self.samples[-2] if len(self.samples) > 1 else None
        if last and sample._replace(age_ms=last.age_ms, weight=last.weight) == last:
            self.samples[-2] = last._replace(weight=last.weight + sample.weight)
            self.samples.pop()

    def _stack(self, part: str) -> Stack:
        frames = current_frames()
        own = frames.get(self._thread)
        stack = () if own is None else stack_of(own)
        if part == "backward":
            # On a GPU, hooks and custom functions run in a thread that Python did not start.
            started = {t.ident for t in threading.enumerate() if not t.name.startswith("Dummy-")}
            for thread in frames.keys() - started - {self._thread}:
                if self._user_line(inner := stack_of(frames[thread])):
                    return inner + stack
        return stack


def _kind(called: Stack) -> str | None:
    """What the libraries below the user's line are doing."""
    modules = [line.module for line in called]
    if any(module.startswith(_OUR_WAITS) for module in modules):
        return "wait"
    if any(module.startswith(_FILE_MODULES) for module in modules):
        return "storage"
    callers = [module for module in modules if not module.startswith(_QUEUES)]
    if callers != modules and callers[:1] == ["torch.utils.data.dataloader"]:
        return "workers"
    if modules and modules[0].startswith(_COLLECTIVES):
        return "collective"
    return "allocator" if modules[:1] == ["torch.cuda.memory"] else None
