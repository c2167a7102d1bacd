"""A run's life between its steps: start, epochs, validations, requests and end."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from stepmeter.engine.adapter import Adapter, Plan
from stepmeter.engine.callback import Callback
from stepmeter.engine.console import Verbosity
from stepmeter.engine.counting import Counting
from stepmeter.engine.device import Queue
from stepmeter.engine.pauses import Pauses
from stepmeter.engine.ranks import Ranks
from stepmeter.engine.read_back import ReadBack
from stepmeter.engine.recorder import Recorder
from stepmeter.engine.reentry import is_inside_engine, is_inside_step
from stepmeter.engine.run import Run
from stepmeter.engine.scalars import Scalars, as_number, is_number
from stepmeter.engine.state import capture_state, origin_of, restore_state
from stepmeter.engine.step_sums import Means
from stepmeter.engine.tracking import Watcher
from stepmeter.records.totals import Mean
from stepmeter.records.types import Boundary, Ending, Epoch, Evaluation
from stepmeter.store.directory import RunDirectory
from stepmeter.store.secrets import safe_name

TRAINER = "trainer"
_WAIT_AFTER_ERROR_SECONDS = 10.0


class Engine(Recorder):
    def __init__(
        self,
        plan: Plan,
        adapter: Adapter,
        callbacks: Sequence[Callback],
        counting: Counting,
        verbosity: Verbosity,
        queue: Queue | None,
    ) -> None:
        ranks = Ranks(plan.rank, plan.world_size, plan.device)
        read_back = ReadBack(queue, ranks)
        scalars = Scalars(read_back.keep)
        run = Run(plan, adapter, callbacks, counting, verbosity, ranks, scalars)
        super().__init__(run, read_back, scalars)
        self.stopping = False
        self.stop_reason = ""
        """What the ranks agreed on, once they are `stopping`."""
        self.finished = False
        self.is_interrupted = False
        """Whether the trainer is saving at a moment when no step can be closed."""
        self._epoch_cut = False
        self.pauses = Pauses(self)
        self._validation_began = 0.0
        self._acts_at_boundaries = bool(run.hooks.validators or run.hooks.save)
        self._watchers = [each for each in callbacks if isinstance(each, Watcher)]

    @property
    def is_over(self) -> bool:
        """Whether no further step is to be taken."""
        plan = self.run.plan
        total = None if plan.total_is_estimate else plan.total_steps
        return self.stopping or (total is not None and self.run.step >= total)

    @property
    def has_business(self) -> bool:
        """Whether `settle` can have anything to do when no validation has just run."""
        return self._acts_at_boundaries or self.stop_agreed or bool(self.run.stop_reasons)

    def start(self) -> None:
        run, plan = self.run, self.run.plan
        restore_state(run, self.delivery)
        self.first_step = self.scalars.step = run.totals.last_step = run.step
        run.unheard_validators = {type(callback).__name__ for callback in run.hooks.validators}
        if plan.validates:
            run.unheard_validators.add(TRAINER)
        for callback in run.callbacks:
            callback.run = run
        if len(set(steps := run.ranks.gather(run.step))) > 1:
            raise RuntimeError(
                f"The ranks start from different steps: {steps}. Every node must find the same "
                "checkpoint, so put the run directory on a shared disk or copy it to each."
            )
        run.ranks.on_first(self._open_directory)
        run.hooks.begin(run)
        if run.directory is not None:
            run.directory.flush()
        run.totals.seconds["validation"] += plan.preview_seconds
        run.totals.seconds["startup"] += time.perf_counter() - plan.began - plan.preview_seconds
        self.read_back.clock.restart()
        if run.step:
            # The checkpoint may have been made before what was due at its step.
            self.settle(drained=True)

    def begin_epoch(self, epoch: int) -> None:
        run = self.run
        if run.epoch_open and epoch != run.epoch:
            self.end_epoch()
        if self.stopping:
            return
        run.epoch, run.completed_epochs = epoch, epoch - 1
        run.epoch_open = True
        for hook in run.hooks.epoch_begin:
            hook(run)
        if run.rates.active:
            run.rates.prepare(run.step)
            # The epoch's hooks may build on the rate, and must not compound a plateau's factor.
            run.rates.restore()

    def end_epoch(self, save: bool = True) -> None:
        """The epoch's data ran out. An adapter calls this in place of the last step's `settle`."""
        run = self.run
        if not run.epoch_open:
            return
        self.drain()
        run.completed_epochs = run.epoch
        boundary = Boundary(True, self.is_over or run.epoch == run.plan.total_epochs)
        self._validate(boundary)
        self._close_epoch(complete=True)
        if save:
            self._conclude(boundary, drained=True)

    def cut_epoch(self) -> None:
        """The run ends inside the epoch, which stays open in case the run is extended."""
        if not self._epoch_cut:
            self._epoch_cut = True
            self.drain()
            self._close_epoch(complete=False)

    def settle(self, ending: bool = False, drained: bool = False) -> None:
        """Carry out what is due between two steps: validation, then a save, then a stop.

        `ending` says that the trainer will take no more steps, and `drained` that it has just
        validated, so that votes cast since the last step can be counted at no further cost.
        """
        if drained or self.has_business:
            boundary = Boundary(False, ending or self.is_over)
            self._conclude(boundary, self._validate(boundary) or drained)

    def begin_validation(self) -> None:
        self.pauses.begin("validation")
        self._validation_began = time.perf_counter()
        self.run.validating = True
        self.run.validation_batches = (0, None)
        self.scalars.validation = Means()
        for hook in self.run.hooks.validation_begin:
            hook(self.run)

    def end_validation(
        self,
        metrics: Mapping[str, Any],
        source: str = TRAINER,
        batches: int | None = None,
        samples: int | None = None,
    ) -> None:
        """`samples` is this rank's, and weighs its metrics against those of the others."""
        run = self.run
        for hook in run.hooks.validation_batches_end:
            hook(run)
        self.read_back.wait_for_device()
        values = self.scalars.validation.read() if self.scalars.validation else {}
        values |= {name: as_number(name, v) for name, v in metrics.items() if is_number(v)}
        values = run.ranks.mean_by_name(values, samples or 1)
        values = {safe_name(name): value for name, value in values.items()}
        if samples is not None:
            samples = round(run.ranks.sum([samples])[0])
        evaluation = Evaluation(
            run.step,
            run.epoch,
            values,
            source,
            time.perf_counter() - self._validation_began,
            run.totals.loss_since_validation.value,
            batches or run.validation_batches[0] or None,
            samples,
        )
        self.leave_validation()
        run.metrics.update(values)
        run.totals.add_evaluation(evaluation)
        run.unheard_validators.discard(source)
        for hook in run.hooks.validation:
            hook(evaluation)

    def leave_validation(self) -> None:
        """Go back to training. On its own, this is for a validation that did not happen."""
        self.scalars.validation = None
        self.run.validating = False
        self.pauses.end()

    def state_dict(self) -> dict[str, Any]:
        """Drain and flush, and give what a resume at this step needs. It runs no collective."""
        run = self.run
        if self.is_interrupted:
            run.totals.wall_seconds = run.wall_seconds
            return capture_state(
                run, self.delivery, self.scalars.step if self.updated else run.step
            )
        if not self.finished:
            self.drain()
            self.pauses.charge()
            run.totals.wall_seconds = run.wall_seconds
        return capture_state(run, self.delivery)

    @contextlib.contextmanager
    def trainer_saving(self, caller: FrameType, before: Callable[[], None]) -> Iterator[None]:
        """Around a save of the trainer's own, which a signal handler can start on any line.

        `before` runs first if the save comes between two steps.
        """
        is_busy = is_inside_engine(caller)
        if not is_busy and not is_inside_step(caller):
            before()
            with self.pauses.during("checkpoint"):
                yield
            self.run.event("trainer_checkpoint")
            return
        if not is_busy:
            # Another rank may be in its own handler, and not have sent its part of a step.
            while self.read_back.in_flight and self.run.plan.world_size == 1:
                self.receive()
            self.delivery.deliver()
            self.run.event("trainer_checkpoint")
            self.flush(wait=True)
        was_interrupted, self.is_interrupted = self.is_interrupted, True
        try:
            yield
        finally:
            self.is_interrupted = was_interrupted

    def wrap_up(self) -> None:
        """Carry out what is due at the end of a run that raised no error."""
        self.drain()
        self.settle(ending=True, drained=True)

    def finish(self, error: BaseException | None = None) -> None:
        """End the run. After `error` nothing is raised here, so that the user's own is."""
        if self.finished:
            return
        run = self.run
        failures: list[BaseException] = []

        def attempt(action: Callable[..., object], *args: Any) -> None:
            try:
                action(*args)
            except BaseException as failure:
                failures.append(failure)

        if error is None:
            attempt(self.wrap_up)
        cause = error or next(iter(failures), None)
        if cause is not None:
            self._salvage(attempt)
            ending = Ending.after(cause)
        else:
            attempt(self.cut_epoch)
            ending = self._ending()
        self.finished = True
        run.rates.restore()
        self.pauses.charge()
        run.totals.wall_seconds = run.wall_seconds
        # So that its warnings reach the event log.
        attempt(self.flush, True)
        for hook in run.hooks.train_end:
            attempt(hook, ending)
        if run.directory:
            if cause is None and not run.directory.history.moves_steps:
                run.directory.take_over()
            attempt(run.directory.close)
        raised = failures.pop(0) if failures and error is None else None
        for failure in failures:
            run.console.warn(f"while ending the run: {failure!r}")
        if raised is not None:
            raise raised

    def _ending(self) -> Ending:
        if self.stopping:
            return Ending("stopped", self.stop_reason)
        if self.run.adapter.stopped_early:
            return Ending("stopped", "the trainer or the script ended it early")
        return Ending("finished")

    def _salvage(self, attempt: Callable[[Callable[[], object]], None]) -> None:
        """Deliver every completed step that can still be had, without hanging on a lost rank."""
        # Every rank that applied the last update sends it too, here or in the usual way.
        attempt(self.end_step)

        def receive() -> None:
            read_back = self.read_back
            while read_back.in_flight and read_back.next_arrives_within(_WAIT_AFTER_ERROR_SECONDS):
                self.receive()

        attempt(receive)
        for _ in range(len(self.delivery.arrived)):
            attempt(self.delivery.deliver)
        if not self.read_back.in_flight:
            attempt(self.deliver_loose_scalars)

    def _open_directory(self) -> None:
        plan = self.run.plan
        origin = origin_of(plan.state, plan.step, plan.checkpoint)
        self.run.directory = RunDirectory(plan.run_dir, origin, self.run.warn)

    def _validate(self, boundary: Boundary) -> bool:
        validated = False
        for callback in self.run.hooks.validators:
            if (evaluate := callback.validation_due(boundary)) is not None:
                self.begin_validation()
                metrics = dict(evaluate())
                batches, samples = metrics.pop("batches", None), metrics.pop("samples", None)
                self.end_validation(metrics, type(callback).__name__, batches, samples)
                validated = True
        if self.run.totals.validations.count:
            for watcher in self._watchers:
                watcher.after_validations()
        return validated

    def _conclude(self, boundary: Boundary, drained: bool) -> None:
        self.agree(boundary, drained)
        for hook in self.run.hooks.save:
            hook(boundary)

    def agree(self, boundary: Boundary, drained: bool = True) -> None:
        """Act on the votes so far, and note in `boundary` what they decided."""
        run = self.run
        # A vote may have been withdrawn since it was sent.
        if drained or run.plan.world_size == 1 or (self.stop_agreed and run.may_stop):
            self._count_votes()
        if self.stop_agreed and run.may_stop and not self.stopping:
            self.stopping = True
            self.stop_reason = next(filter(None, run.ranks.gather(run.stop_reasons)))[0]
            run.event("stop", reason=self.stop_reason)
            run.adapter.stop()
            boundary.final = True
            self._validate(boundary)
        if self.save_agreed:
            boundary.save_requested, self.save_agreed = True, False

    def _count_votes(self) -> None:
        run = self.run
        if save := run.save_wanted:
            run.save_wanted = False
        stops, saves = run.ranks.sum([bool(run.stop_reasons), save])
        self.stop_agreed = bool(stops)
        self.save_agreed |= bool(saves)

    def _close_epoch(self, complete: bool) -> None:
        run = self.run
        if not run.epoch_open:
            return
        epoch = Epoch(run.epoch, run.step, run.totals.epoch_loss.value, complete)
        if complete:
            run.epoch_open = False
            run.totals.epoch_loss = Mean()
        for hook in run.hooks.epoch_end:
            hook(epoch)
