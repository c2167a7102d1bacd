"""Tells a stuck run from a slow one. It only reads the run, so any thread may use it."""

from collections.abc import Callable

from stepmeter.engine.run import Run

# Well inside the 30 seconds that SLURM and Kubernetes leave between SIGTERM and SIGKILL.
_LEAST_SECONDS = 10.0
_TIMES_LONGEST = 3
# The first validation batch has no earlier time to go by, and it may generate text.
_FIRST_VALIDATION_SECONDS = 60.0
# A save reports no progress, so it gets a long timeout in case a disk or another rank hangs.
_SAVE_SECONDS = 1800.0


class Progress:
    """Learns how long this run can go without progress and still be healthy."""

    def __init__(
        self, run: Run, is_writing: Callable[[], bool], clock: Callable[[], float]
    ) -> None:
        self._run = run
        self._is_writing = is_writing
        self._clock = clock
        self._place: tuple[object, ...] = ()
        self._moved_at = clock()
        self._longest_seconds = 0.0
        self._is_training = self._has_validated = False

    @property
    def has_begun(self) -> bool:
        """Whether this launch has begun a step, and so can have something new to save."""
        return self._run.step_open or self._run.step > self._run.first_step

    @property
    def is_saving(self) -> bool:
        """Whether the run is saving.

        `predict` and Tuner trials count too, as they show no progress.
        """
        run = self._run
        is_paused = run.activity.part in ("checkpoint", "validation", "startup", "profiler")
        return (is_paused and not run.validating) or self._is_writing()

    @property
    def timeout_seconds(self) -> float:
        """How long the run may make no progress before it counts as stuck."""
        run = self._run
        is_unknown = run.validating and not self._has_validated
        least_seconds = _FIRST_VALIDATION_SECONDS if is_unknown else _LEAST_SECONDS
        return max(least_seconds, _TIMES_LONGEST * self._longest_seconds)

    def poll(self) -> None:
        """Call it often, from the run's start, so that it learns how long a batch can take."""
        run, now, saving = self._run, self._clock(), self.is_saving
        place = (run.activity, saving, run.has_ended)
        self._has_validated |= bool(run.validation_batches[0])
        if place != self._place:
            if self._is_training:
                self._longest_seconds = max(self._longest_seconds, now - self._moved_at)
            self._place, self._moved_at = place, now
            self._is_training = self.has_begun and not saving

    def is_stuck(self, since: float) -> bool:
        """Time before `since` does not count."""
        timeout_seconds = max(self.timeout_seconds, _SAVE_SECONDS if self.is_saving else 0)
        return self._clock() - max(self._moved_at, since) >= timeout_seconds
