"""Owns a run between its steps. Adapters report facts here, and the engine decides.

At each boundary it validates, counts the ranks' requests, and then calls down: to the callbacks to
save, and to the adapter to stop.
"""

import contextlib
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from stepmeter.engine.adapter import Adapter
from stepmeter.engine.callback import Callback
from stepmeter.engine.closing import Closing, ending_by, ending_without_error
from stepmeter.engine.console import Console, Verbosity
from stepmeter.engine.counting import Counting
from stepmeter.engine.device import Queue
from stepmeter.engine.helper_thread import HelperThread
from stepmeter.engine.hooks import Hooks
from stepmeter.engine.learning_rates import LearningRates
from stepmeter.engine.logged import LoggedMetrics
from stepmeter.engine.pause import Paused
from stepmeter.engine.plan import Plan
from stepmeter.engine.ranks import Ranks
from stepmeter.engine.read_back import ReadBack
from stepmeter.engine.recorder import Recorder
from stepmeter.engine.reentry import is_inside_engine, is_inside_step
from stepmeter.engine.requests import Requests
from stepmeter.engine.run import Evaluate, Run, RunParts
from stepmeter.engine.scalars import Scalars, as_number, is_number
from stepmeter.engine.skipping.skipper import Skipper
from stepmeter.engine.status import TRAINER, Status
from stepmeter.engine.step_sums import Means
from stepmeter.engine.unusual_optimizers import UnusualOptimizers
from stepmeter.records.totals import Mean
from stepmeter.records.types import Boundary, Epoch, Evaluation, SaveDecision
from stepmeter.store.secrets import safe_name


class Engine:
    """One launch of a run. What happens inside a step goes to its `recorder`."""

    def __init__(
        self,
        plan: Plan,
        adapter: Adapter,
        callbacks: Sequence[Callback],
        counting: Counting,
        verbosity: Verbosity,
        queue: Queue | None,
    ) -> None:
        self._adapter = adapter
        self._ranks = Ranks(plan.rank, plan.world_size, plan.device)
        read_back = ReadBack(queue, self._ranks)
        self.status = Status(plan)
        self._requests = Requests()
        self.hooks = Hooks(callbacks, Callback, lambda text: self.run.warn(text))
        helper_thread = HelperThread(
            lambda error: self.run.console.warn(f"a background task failed: {error!r}")
        )
        self._parts = parts = RunParts(
            status=self.status,
            requests=self._requests,
            hooks=self.hooks,
            scalars=Scalars(read_back.keep),
            clock=read_back.clock,
            ranks=self._ranks,
            console=Console(verbosity if plan.rank == 0 else "silent"),
            counting=counting,
            trainer=adapter,
            callbacks=callbacks,
            helper_thread=helper_thread,
            flush=self._flush_arrived,
            abort=self.finish,
            validate=self._validate_on_request,
            paused=lambda account: self.recorder.paused(account),
        )
        self.run: Run = Run(parts)
        self.learning_rates = LearningRates(plan, adapter, self._requests.rate)
        self.recorder = Recorder(self.run, parts, read_back, self.learning_rates)
        self._logged = LoggedMetrics(self.recorder, self._ranks)
        self.stop_reason: str | None = None
        """What the ranks have agreed to stop for."""
        self.is_interrupted = False
        """Whether the trainer is saving at a moment when no step can be closed."""
        self.rewind: Callable[[BaseException], bool] = lambda error: False
        """Makes the state one that can be saved after an error, and says whether it could."""
        self._skipper: Skipper | None = None
        self._is_in_save = False
        """It stays set after a save's error, which a second save would only repeat."""
        self._pause: Paused | None = None
        self._has_begun_epoch = self._epoch_cut = False
        self._validated = self._validated_inside_step = False
        self._validation_began = 0.0
        self._trainers_save: tuple[int, bool] = (-1, False)
        self._pid = os.getpid()
        self._ending_thread: dict[str, int] = {}
        for callback in callbacks:
            callback.run = self.run

    @property
    def is_over(self) -> bool:
        """Whether no further step is to be taken."""
        plan = self.status.plan
        total = None if plan.total_is_estimate else plan.total_steps
        return self.stop_reason is not None or (total is not None and self.status.step >= total)

    def begin(self) -> None:
        """Start the callbacks. Any saved state has been loaded, and the directory is open."""
        status, plan, hooks = self.status, self.status.plan, self.hooks
        self.recorder.scalars.step = status.totals.last_step = status.step
        status.unheard_validators = {type(c).__name__ for c in hooks.overriding("validation_due")}
        if plan.validates:
            status.unheard_validators.add(TRAINER)
        status.totals.saves.by_stepmeter |= bool(hooks.checkpoint)
        hooks.begin(self.run)
        self.run.add_callback(UnusualOptimizers(self.recorder, self.learning_rates))
        if self._requests.skips.owner is not None:
            self._skipper = Skipper(self.recorder)
            self.run.add_callback(self._skipper, last=True)
        if self._requests.rate.active:
            self.learning_rates.take_over()
        self.recorder.flush(wait=True)
        status.totals.seconds["validation"] += plan.preview_seconds
        status.totals.seconds["startup"] += time.perf_counter() - plan.began - plan.preview_seconds
        self.recorder.read_back.clock.restart()
        if status.step:
            # The checkpoint may have been made before what was due at its step.
            self._pass_boundary(drained=True)

    def begin_epoch(self, epoch: int) -> None:
        status = self.status
        if status.epoch_open and epoch != status.epoch:
            self.end_epoch(data_ended=True)
        if self.stop_reason is not None:
            return
        status.epoch, status.completed_epochs = epoch, epoch - 1
        status.epoch_open = self._has_begun_epoch = True
        self._epoch_cut = False
        for hook in self.hooks.epoch_begin:
            hook(self.run)
        if self._requests.rate.active:
            self.learning_rates.prepare(status.step)
            # The epoch's hooks may build on the rate, and must not compound a plateau's factor.
            self.learning_rates.restore()

    def expect_epoch(self, epoch: int) -> None:
        """Batches that make no update stretch a run of so many steps beyond its planned epochs."""
        plan = self.status.plan
        if epoch > (plan.total_epochs or epoch):
            self.status.plan = dataclasses.replace(plan, total_epochs=epoch)

    def after_batch(self, epoch_ends_next: bool) -> None:
        """The trainer is done with a batch, and with any validation of its own after it."""
        hooks, requests = self.hooks, self._requests
        if self.status.step_open:
            if self._validated_inside_step:
                self._validated_inside_step = False
                self._save_if_due(Boundary(inside_step=True))
        elif not epoch_ends_next and (
            self._validated
            or hooks.validation_due
            or hooks.checkpoint
            or hooks.boundary
            or requests.stop_reasons
            or requests.agreed_stop
            or requests.metrics
            or requests.others
            or requests.agreed_others
        ):
            self._pass_boundary(drained=False)

    def close_epoch(self, data_ended: bool) -> None:
        """The first half of `end_epoch`, for a trainer that saves by itself before the second."""
        status = self.status
        if not status.epoch_open:
            return
        if data_ended:
            self.recorder.drain()
            status.completed_epochs = status.epoch
            self._deliver_requests()
            self._validate(Boundary(epoch_ended=True, final=self._is_final(epoch_ended=True)))
            self._report_epoch(complete=True)
        elif self.is_over:
            self._cut_epoch()

    def end_epoch(self, data_ended: bool) -> None:
        """The trainer has left an epoch, because its data ended or because training does."""
        if data_ended:
            self.close_epoch(data_ended)
            self._validated = False
            self._decide(Boundary(True, self._is_final(epoch_ended=True)), drained=True)
        else:
            self._pass_boundary(drained=True)
            self.close_epoch(data_ended)

    def leave_epoch(self, completed_epochs: int) -> None:
        """For a save after an error, so it runs no hook."""
        status = self.status
        status.epoch = status.completed_epochs = completed_epochs
        status.epoch_open, status.totals.epoch_loss = False, Mean()

    def begin_validation(self) -> None:
        self.recorder.begin_pause("validation")
        self.status.validating, self.status.validation_batches = True, (0, None)
        self.recorder.scalars.validation = Means()
        for hook in self.hooks.validation_begin:
            hook(self.run)
        self._validation_began = time.perf_counter()

    def end_validation(
        self,
        metrics: Mapping[str, Any],
        source: str = TRAINER,
        batches: int | None = None,
        samples: int | None = None,
        requested: bool = False,
    ) -> Evaluation:
        """`samples` is this rank's, and weighs its metrics against those of the others."""
        status, recorded = self.status, self.recorder.scalars.validation
        for hook in self.hooks.validation_batches_end:
            hook(self.run)
        self.recorder.read_back.wait_for_device()
        values = recorded.read() if recorded else {}
        values |= {name: as_number(name, v) for name, v in metrics.items() if is_number(v)}
        values = self._ranks.mean_by_name(values, samples or 1)
        values = {safe_name(name): value for name, value in values.items()}
        if samples is not None:
            samples = round(self._ranks.sum([samples])[0])
        evaluation = Evaluation(
            status.step,
            status.epoch,
            values,
            source,
            time.perf_counter() - self._validation_began,
            status.totals.loss_since_validation.value,
            batches or status.validation_batches[0] or None,
            samples,
            requested,
        )
        self.leave_validation()
        if not requested:
            status.metrics.update(values)
            status.totals.add_evaluation(evaluation)
            status.unheard_validators.discard(source)
            self._validated, self._validated_inside_step = True, status.step_open
        for hook in self.hooks.validation:
            hook(evaluation)
        return evaluation

    def leave_validation(self) -> None:
        """Go back to training. On its own, this is for a validation that did not happen."""
        self.recorder.scalars.validation = None
        self.status.validating = False
        self.recorder.end_pause()

    def trainer_wants_save(self, is_best: bool) -> None:
        """The trainer's settings call for a checkpoint of this step, alike on every rank."""
        self._trainers_save = (self.status.step, is_best)
        self._requests.agreed_save = True

    @contextlib.contextmanager
    def trainer_saving(self, before: Callable[[], None]) -> Iterator[None]:
        """Around a save of the trainer's own, which a signal handler can start on any line.

        `before` runs first if the save comes between two steps.
        """
        recorder, caller = self.recorder, sys._getframe(1)
        is_busy = is_inside_engine(caller)
        if not is_busy and not is_inside_step(caller):
            before()
            saved_seconds = self.status.totals.seconds["checkpoint"]
            with recorder.paused("checkpoint"):
                if self._requests.metrics and not self.status.step_open:
                    # A resume from this checkpoint would miss the step's value.
                    self._report_logged(None)
                yield
            seconds = self.status.totals.seconds["checkpoint"] - saved_seconds
            self.run.event("trainer_checkpoint", seconds=seconds)
            return
        if not is_busy:
            # Another rank may be in its own handler, and not have sent its part of a step.
            while recorder.read_back.in_flight and self._ranks.world_size == 1:
                recorder.receive()
            recorder.delivery.deliver()
            self.run.event("trainer_checkpoint")
            recorder.flush(wait=True)
        was_interrupted, self.is_interrupted = self.is_interrupted, True
        try:
            yield
        finally:
            self.is_interrupted = was_interrupted

    def state_dict(self) -> dict[str, Any]:
        """`Run.state_dict` for a checkpoint of the trainer's own. It runs no collective."""
        status, recorder = self.status, self.recorder
        if self.is_interrupted:
            step = recorder.scalars.step if recorder.updated else status.step
            return status.state_dict(step) | {"callbacks": self.hooks.state_dict()}
        if not status.has_ended:
            recorder.drain()
            recorder.charge_pause()
        return self.run.state_dict()

    def wrap_up(self) -> None:
        """Carry out what is due at the end of a run that raised no error."""
        self.recorder.drain()
        self._pass_boundary(drained=True, final=True)

    def finish(self, error: BaseException | None = None) -> None:
        """End the run. After `error` nothing is raised here, so that the user's own is."""
        # A forked child's `sys.exit` unwinds through here, and the run is its parent's.
        if self.status.has_ended or os.getpid() != self._pid:
            return
        closing = Closing(self._parts, self.recorder, self.learning_rates)
        if error is not None and self._skipper is not None:
            self._skipper.is_after_error = True
        if isinstance(error, Exception):
            closing.attempt(self._save_good_steps, error)
        elif self._pause is not None:
            # Also if the script has caught the exit, or the adapter was not shown it.
            error = self._pause
        elif error is None:
            closing.attempt(self.wrap_up)
            if isinstance(closing.failure, Exception):
                closing.attempt(self._save_good_steps, closing.failure)
        # Training may wake up while another thread ends a stuck run. Only the first goes on.
        if self._ending_thread.setdefault("id", threading.get_ident()) != threading.get_ident():
            return
        if (cause := error or closing.failure) is None:
            closing.attempt(self._cut_epoch)
            ending = ending_without_error(self.stop_reason, self._adapter)
        else:
            closing.deliver_after_error()
            ending = ending_by(cause)
        closing.close(ending, is_clean=cause is None)
        closing.report_failures(raise_first=error is None)

    def trainer_returns(self) -> None:
        """The trainer has run the last of its own hooks, after a run without an error."""
        for hook in self.hooks.trainer_return:
            hook(self.run)

    def _is_final(self, epoch_ended: bool = False) -> bool:
        is_last_epoch = epoch_ended and self.status.epoch == self.status.plan.total_epochs
        return self.is_over or is_last_epoch or (self._adapter.wants_to_stop and self.run.may_stop)

    def _pass_boundary(self, drained: bool, final: bool = False) -> None:
        """`drained` says that no step is in flight, so that requests can be counted at no cost."""
        # A stop or a save that a request leads to is to come at this very step.
        drained |= self._deliver_requests()
        boundary = Boundary(final=final or self._is_final())
        self._validate(boundary)
        validated, self._validated = self._validated, False
        self._decide(boundary, drained or validated)

    def _deliver_requests(self) -> bool:
        requests = self._requests
        if not (requests.agreed_others if self._ranks.world_size > 1 else requests.others):
            return False
        for of_rank in self._ranks.gather(requests.take_others()):
            for request in of_rank:
                for hook in self.hooks.request:
                    hook(request)
        return True

    def _validate(self, boundary: Boundary) -> None:
        for hook in self.hooks.validation_due:
            if (evaluate := hook(boundary)) is not None:
                self.begin_validation()
                metrics = dict(evaluate())
                batches, samples = metrics.pop("batches", None), metrics.pop("samples", None)
                self.end_validation(metrics, self.hooks.owner_of(hook), batches, samples)
        if self.status.totals.validations.count:
            for hook in self.hooks.validations_end:
                hook(self.run)
        if self._requests.metrics and not self.status.step_open:
            self._report_logged(boundary)

    def _validate_on_request(self, evaluate: Evaluate) -> Evaluation:
        self.begin_validation()
        try:
            metrics = dict(evaluate())
        except Exception:
            self._abandon_validation()
            raise
        batches, samples = metrics.pop("batches", None), metrics.pop("samples", None)
        return self.end_validation(metrics, "request", batches, samples, requested=True)

    def _abandon_validation(self) -> None:
        """After its error, the callbacks must still take their hooks off the model."""
        for hook in self.hooks.validation_batches_end:
            hook(self.run)
        self.leave_validation()

    def _report_logged(self, boundary: Boundary | None) -> None:
        logged = self._logged.take(self._requests.metrics, boundary)
        # As after a validation, a stop that this leads to is to come at this very step.
        self._validated |= bool(logged.values)
        for hook in self.hooks.logged:
            hook(logged)

    def _decide(self, boundary: Boundary, drained: bool) -> None:
        self._save_if_due(boundary := self._stop_if_agreed(boundary, drained))
        for hook in self.hooks.boundary:
            hook(boundary)

    def _stop_if_agreed(self, boundary: Boundary, drained: bool) -> Boundary:
        requests = self._requests
        # A vote to stop may have been withdrawn since it was sent.
        if drained or self._ranks.world_size == 1 or (requests.agreed_stop and self.run.may_stop):
            requests.count_votes(*self._ranks.sum(requests.take_votes()))
        if self.stop_reason is not None or not (requests.agreed_stop and self.run.may_stop):
            return boundary
        self.stop_reason = self._gather_stop_reasons()[0]
        self.run.event("stop", reason=self.stop_reason)
        self._adapter.stop()
        self._validate(boundary := replace(boundary, final=True))
        return boundary

    def _save_if_due(self, boundary: Boundary) -> None:
        hooks, requests = self.hooks, self._requests
        # Before an epoch begins, the state is still that of the checkpoint which was resumed.
        if not (hooks.checkpoint and self._has_begun_epoch):
            return
        if not (self.status.step or boundary.inside_step):
            return
        # Each is asked, since it may have something to poll.
        answers = [hook(boundary) for hook in hooks.checkpoint_due]
        if not any(answers) and (boundary.inside_step or not requests.agreed_save):
            return
        with self.recorder.paused("checkpoint"):
            self._is_in_save = True
            decision = SaveDecision(boundary) if boundary.inside_step else self._agree_on(boundary)
            exits: list[SystemExit] = []
            for hook in hooks.checkpoint:
                try:
                    hook(decision)
                except SystemExit as leaving:
                    # A resume does not come back to this boundary, so the others save first.
                    exits.append(leaving)
            self._is_in_save = False
            if exits:
                self._pause = exits[0] if isinstance(exits[0], Paused) else None
                raise exits[0]

    def _save_good_steps(self, error: Exception) -> None:
        is_accumulating = self.status.step_open and not self.recorder.updated
        has_bad_steps = self._skipper is not None and self._skipper.has_raised_late
        if self._is_in_save or is_accumulating or has_bad_steps or not self.rewind(error):
            return
        if self.status.validating:
            self._abandon_validation()
        with self.recorder.paused("checkpoint"):
            reasons = self._gather_stop_reasons()
            for hook in self.hooks.checkpoint:
                hook(SaveDecision(Boundary(), True, reasons, after_error=True))

    def _agree_on(self, boundary: Boundary) -> SaveDecision:
        """Requests that were on their way belong in this checkpoint."""
        requests, (step, is_best) = self._requests, self._trainers_save
        boundary = self._stop_if_agreed(boundary, drained=True)
        requested, requests.agreed_save = requests.agreed_save, False
        reasons = self._gather_stop_reasons() if requests.agreed_stop or self.stop_reason else ()
        for_trainer = step == self.status.step
        pauses = () if boundary.final else self._ranks.gather(requests.pause_reason)
        pause = next(filter(None, pauses), None)
        return SaveDecision(
            boundary, requested, reasons, for_trainer, for_trainer and is_best, pause
        )

    def _gather_stop_reasons(self) -> tuple[str, ...]:
        reasons = [] if self.stop_reason is None else [self.stop_reason]
        for of_rank in self._ranks.gather(self._requests.stop_reasons):
            reasons += of_rank
        return tuple(dict.fromkeys(reasons))

    def _cut_epoch(self) -> None:
        """The run ends inside the epoch, which stays open in case the run is extended."""
        if self.status.epoch_open and not self._epoch_cut:
            self._epoch_cut = True
            self.recorder.drain()
            self._report_epoch(complete=False)

    def _report_epoch(self, complete: bool) -> None:
        status = self.status
        epoch = Epoch(status.epoch, status.step, status.totals.epoch_loss.value, complete)
        if complete:
            status.epoch_open = False
            status.totals.epoch_loss = Mean()
        for hook in self.hooks.epoch_end:
            hook(epoch)

    def _flush_arrived(self) -> None:
        """Steps still in flight stay there, or this rank would count their votes too early."""
        # With such hooks, each step is delivered as it arrives.
        if not self.hooks.step_end:
            self.recorder.delivery.deliver()
        self.recorder.flush(wait=True)
