"""A run as its callbacks see it, and what they can ask of it."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from stepmeter.engine.clock import HostClock
from stepmeter.engine.console import Console
from stepmeter.engine.counting import Counting
from stepmeter.engine.helper_thread import HelperThread, Task
from stepmeter.engine.hooks import Hooks
from stepmeter.engine.plan import Plan
from stepmeter.engine.ranks import Ranks
from stepmeter.engine.requests import Requests
from stepmeter.engine.scalars import Scalars
from stepmeter.engine.skipping.request import FaultPolicy, SpikeReport
from stepmeter.engine.status import Status
from stepmeter.engine.step_sums import Value
from stepmeter.logging import get_logger
from stepmeter.records.hang import Hang
from stepmeter.records.rollback import Rollback, RollbackRequest
from stepmeter.records.spikes import SpikeRule
from stepmeter.records.totals import Totals
from stepmeter.records.types import Activity, Evaluation, Part
from stepmeter.schedules import Schedule
from stepmeter.store.directory import RunDirectory
from stepmeter.store.secrets import hide_secrets

Replay = Callable[[], Tensor | None]
"""Runs a micro-batch's forward pass again, and returns the loss."""
Evaluate = Callable[[], Mapping[str, Any]]
"""Returns a validation's metrics."""
TakeMetrics = Callable[[], dict[str, float]]
"""Gives the metrics of the steps delivered since the last call."""

_SUMMARY_FIGURES = {"loader_workers", "speed_of_light", "memory", "slow_rank", "throttling"}
_SUMMARY_FIGURES |= {"energy_joules", "energy_units", "advice"}
_SUMMARY_FIGURES |= {"gpu_idle", "stalls", "skipped_steps"}
_SUMMARY_FIGURES |= {"setup", "worker_start_seconds", "save_interval", "saved_spike_steps"}
_log = get_logger(__name__)


class TrainerView(Protocol):
    """What a callback can get from the trainer, alike in every adapter."""

    @property
    def state(self) -> object | None:
        """A `TrainerState`, whenever the callbacks include a `Checkpoint`."""

    def describe(self) -> Mapping[str, Any]:
        """The trainer's `options`, the model's `hyperparameters` and the `loaders` by split."""

    def replayer(self, batch: Any) -> Replay:
        """A function that runs the micro-batch now beginning forward again, updating nothing."""

    def tokenizer(self) -> Any:
        """The tokenizer that the trainer or its data was given, or `None`."""

    def validator(self) -> Evaluate | None:
        """For `Run.validate`: the trainer's own validation without side effects, if it has one."""

    def connect_loggers(self, take_metrics: TakeMetrics) -> bool:
        """Log these metrics whenever the trainer logs. False if this rank never will.

        Call it on every rank.
        """


class RunParts(NamedTuple):
    """What the engine shares with its `Run`."""

    status: Status
    requests: Requests
    hooks: Hooks
    scalars: Scalars
    clock: HostClock
    ranks: Ranks
    console: Console
    counting: Counting
    trainer: TrainerView
    callbacks: Sequence[Any]
    helper_thread: HelperThread
    flush: Callable[[], None]
    abort: Callable[[BaseException], None]
    validate: Callable[[Evaluate], Evaluation]
    paused: Callable[[str], AbstractContextManager[None]]


class Run:
    """A read-only view of training. A callback steers it through the `request_` methods.

    Each callback has it as `self.run`, and a monitored function gets it as its argument.

    Example:
        ```python
        class StopAtLowLoss(sm.Callback):
            def on_step_end(self, step):
                if step.loss < 0.1:
                    self.run.request_stop(f"the loss is low at step {self.run.step}")
        ```
    """

    __slots__ = ("_parts", "_status", "_warnings")

    def __init__(self, parts: RunParts) -> None:
        self._parts = parts
        self._status = parts.status
        self._warnings: set[str] = set()

    @property
    def step(self) -> int:
        """The steps completed so far. Their records can be up to two steps behind."""
        return self._status.step

    @property
    def first_step(self) -> int:
        """The steps that had been completed when this launch began."""
        return self._status.first_step

    @property
    def step_open(self) -> bool:
        """Whether the next step has begun."""
        return self._status.step_open

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 1."""
        return self._status.epoch

    @property
    def epoch_open(self) -> bool:
        """Whether `epoch` has begun and not ended."""
        return self._status.epoch_open

    @property
    def completed_epochs(self) -> int:
        """The number of epochs completed so far."""
        return self._status.completed_epochs

    @property
    def total_steps(self) -> int | None:
        """The run's length, if the trainer knows it."""
        return self._status.plan.total_steps

    @property
    def has_ended(self) -> bool:
        """Whether the run is over."""
        return self._status.has_ended

    @property
    def activity(self) -> Activity:
        """What the training thread was last seen doing. Any thread may read it."""
        status = self._status
        part, began, *_ = self._parts.clock.marks[-1]
        name = next(iter(status.pauses[-1:]), None) or (
            "other" if part is Part.PAUSE else part.name.lower()
        )
        name = "idle" if status.is_idle else name
        return Activity(name, status.step + status.step_open, max(began, status.checked_in))

    @property
    def step_parts(self) -> list[tuple[str, float]]:
        """The parts since the last step, each with the `time.perf_counter` at which it began."""
        return [(part.name.lower(), began) for part, began, *_ in self._parts.clock.marks]

    @property
    def plan(self) -> Plan:
        """The trainer's settings, such as `optimizers`, `device` and `world_size`."""
        return self._status.plan

    @property
    def model(self) -> nn.Module:
        """The model that is being trained."""
        return self._status.plan.model

    @property
    def rank(self) -> int:
        """This process's global rank."""
        return self._status.plan.rank

    @property
    def dir(self) -> Path:
        """The run directory."""
        directory = self._status.directory
        return self._status.plan.run_dir if directory is None else directory.path

    @property
    def directory(self) -> RunDirectory | None:
        """The run directory's logs, on rank 0 only."""
        return self._status.directory

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of every validation metric and recorded scalar."""
        return dict(self._status.metrics)

    @property
    def bar_metrics(self) -> list[str]:
        """The names that the module wants on the progress bar."""
        return list(self._status.bar_metrics)

    @property
    def totals(self) -> Totals:
        """The sums over all steps whose metrics have arrived, in all launches."""
        return self._status.totals

    @property
    def wall_seconds(self) -> float:
        """The wall time so far, over all launches."""
        return self._status.wall_seconds

    @property
    def batch_size(self) -> tuple[int, int]:
        """The rows and the positions of the current micro-batch. Each is 0 if it is unknown."""
        rows, positions = self._status.batch_size
        return rows, int(positions) if positions == positions else 0

    @property
    def validating(self) -> bool:
        """Whether a validation is running."""
        return self._status.validating

    @property
    def updates_in_backward(self) -> bool:
        """Whether a backward pass has moved the weights, ahead of `on_before_update`."""
        return self._status.updates_in_backward

    @property
    def validation_batches(self) -> tuple[int, int | None]:
        """The running validation's batches so far, and in all."""
        return self._status.validation_batches

    @property
    def unheard_validators(self) -> frozenset[str]:
        """The sources of validation that have not run yet in this launch."""
        return frozenset(self._status.unheard_validators)

    @property
    def stop_reasons(self) -> tuple[str, ...]:
        """What this rank has asked to stop for."""
        return tuple(self._parts.requests.stop_reasons)

    @property
    def may_stop(self) -> bool:
        """Whether the run has reached the trainer's minimum steps and epochs."""
        status, plan = self._status, self._status.plan
        return status.step >= plan.min_steps and status.completed_epochs >= plan.min_epochs

    @property
    def can_pause(self) -> bool:
        """Whether there is a `Checkpoint`, without which `request_pause` only warns."""
        return self._status.can_pause

    @property
    def lr_scale(self) -> float:
        """What `request_lr_scale` last set."""
        return self._parts.requests.rate.scale

    @property
    def spike_rule(self) -> SpikeRule:
        """Its `limits(step, epoch)` are the loss and norm above which a step is a spike."""
        return self._status.spike_rule

    @property
    def rollback_request(self) -> RollbackRequest | None:
        """What `request_rollback` last set."""
        return self._parts.requests.rollback

    @property
    def can_set_lr(self) -> bool:
        """Whether the weights move by learning rates that a request can change."""
        groups = [group for each in self.plan.optimizers for group in each.param_groups]
        has_rates = bool(groups) and all(group.get("lr") is not None for group in groups)
        return has_rates and not self._status.hides_lr

    @property
    def callbacks(self) -> Sequence[Any]:
        """The `Monitor`'s callbacks, the defaults included."""
        return tuple(self._parts.callbacks)

    @property
    def counting(self) -> Counting:
        """How the `Monitor` was told to count a batch, and the names of its units."""
        return self._parts.counting

    @property
    def ranks(self) -> Ranks:
        """Collectives over all ranks."""
        return self._parts.ranks

    @property
    def console(self) -> Console:
        """Prints above the progress bar, on rank 0, by the `Monitor`'s verbosity."""
        return self._parts.console

    @property
    def trainer(self) -> TrainerView:
        """What all trainers offer in the same form, such as `describe()` and `tokenizer()`."""
        return self._parts.trainer

    def request_stop(self, reason: str = "a callback asked to stop") -> None:
        """Stop training on all ranks at the same step, as soon as `may_stop` is true.

        Args:
            reason: Why the run stops, for the summary and the event log.
        """
        if (reason := hide_secrets(str(reason))) not in self.stop_reasons:
            self._parts.requests.stop_reasons.append(reason)

    def withdraw_stop(self, reason: str) -> None:
        """Cancel a stop that is still waiting for `may_stop`.

        Args:
            reason: The reason that `request_stop` was given.
        """
        if (reason := hide_secrets(str(reason))) in self.stop_reasons:
            self._parts.requests.stop_reasons.remove(reason)

    def request_save(self) -> None:
        """Have `Checkpoint` save on all ranks at one step."""
        self._parts.requests.save = True

    def request_pause(self, reason: str = "a callback asked to pause") -> None:
        """Save on all ranks at the same step, and exit with status 75, ready to resume.

        Args:
            reason: Why the run pauses, for the summary and the event log.
        """
        reason, requests = hide_secrets(str(reason)) or "no reason was given", self._parts.requests
        if not self.can_pause:
            self.warn_once(f"not pausing ({reason}), because the Monitor has no Checkpoint")
            return
        requests.pause_reason = requests.pause_reason or reason
        self.request_save()

    def request_rollback(self, request: RollbackRequest | None) -> None:
        """Have `Checkpoint` keep what a rollback needs, and roll back. Call it on every rank.

        Args:
            request: Which checkpoints to keep, and when to roll back, or `None`. It applies until
                the next request, so replace it at a `rollback` or `no_rollback` event.
        """
        self._parts.requests.rollback = request

    def request(self, request: object) -> None:
        """Send an object to `on_request` on all ranks, within three steps.

        Any thread of any rank may call it.

        Args:
            request: A small, picklable object.
        """
        self._parts.requests.others.append(request)

    def request_metric(self, name: str) -> None:
        """Have `on_logged` receive a training metric before the next step. Call it on all ranks.

        That causes a GPU sync in each step that logs it, and with several ranks in every step.

        Args:
            name: The metric's name.
        """
        self._parts.requests.metrics.append(name)
        self._status.followed_metrics.add(name)

    def withdraw_metric(self, name: str) -> None:
        """Cancel one `request_metric`.

        Args:
            name: The metric's name.
        """
        self._parts.requests.metrics.remove(name)

    def request_schedule(
        self, schedule: Schedule | None, owner: str, after_steps: int | None = None
    ) -> None:
        """Have a schedule set the learning rate. Call it with the same values on all ranks.

        Args:
            schedule: Gives the first parameter group's learning rate.
            owner: Your callback's name, for the error if the trainer has a scheduler too.
            after_steps: Makes the schedule a temporary replacement that starts after this step.
                Pass `None` as the schedule to end it.
        """
        rate = self._parts.requests.rate
        rate.active, rate.owner = True, rate.owner or owner
        if after_steps is None:
            rate.schedule = schedule
        else:
            rate.override = None if schedule is None else (schedule, after_steps)

    def request_lr_factor(self, factor: float, min_lr: float = 0.0) -> None:
        """Multiply the learning rate. Call it with the same values on all ranks.

        Args:
            factor: What to multiply the learning rate by. It replaces any earlier factor.
            min_lr: The lowest learning rate that the factor may lead to.
        """
        rate = self._parts.requests.rate
        rate.active, rate.factor, rate.min_lr = True, factor, min_lr

    def request_lr_scale(self, scale: float) -> None:
        """Multiply the learning rate again, after `request_lr_factor`. Call it on all ranks.

        Args:
            scale: What to multiply the learning rate by. It replaces any earlier scale.
        """
        rate = self._parts.requests.rate
        rate.active, rate.scale = True, scale

    def request_skips(
        self, owner: str, faults: FaultPolicy | None = None, spikes: SpikeReport | None = None
    ) -> None:
        """Have bad updates skipped. Call it in `on_train_begin`, on all ranks.

        Args:
            owner: Your callback's name, for the error if the optimizer cannot skip an update.
            faults: Skips non-finite updates, and decides after how many of them training ends.
            spikes: Skips the updates of spikes. It is called for each step with whether it was
                skipped.
        """
        if (deepspeed := self.plan.deepspeed) and deepspeed.why_no_norm:
            raise ValueError(
                f"{owner} cannot check the gradients, because {deepspeed.why_no_norm}. Change "
                f"DeepSpeed's config, or remove {owner}."
            )
        skips = self._parts.requests.skips
        skips.owner = skips.owner or owner
        skips.faults, skips.spikes = faults or skips.faults, spikes or skips.spikes

    def validate(self, evaluate: Evaluate) -> Evaluation:
        """Run an extra validation, which is logged but affects nothing. Call it in `on_request`.

        Args:
            evaluate: A function that returns the metrics.
        """
        return self._parts.validate(evaluate)

    def record(self, name: str, value: Any) -> None:
        """Log a metric to `metrics.csv`, without a GPU sync.

        Args:
            name: The metric's name.
            value: A number or a one-element tensor.
        """
        self._parts.scalars.record(name, value)

    def record_flops(self, flops: Value) -> None:
        """Add to the FLOPs of this rank's current step.

        Args:
            flops: The FLOPs to add. NaN makes the step's FLOPs unknown.
        """
        self._status.flops.append(flops)

    def record_peak_flops(self, flops_per_second: float | None) -> None:
        """Set the peak that each step's MFU is a fraction of.

        Args:
            flops_per_second: The peak of all ranks together, or `None` if it is unknown.
        """
        self._status.peak_flops = flops_per_second

    def record_summary(self, **figures: Any) -> None:
        """Set fields of the summary that are not sums over steps.

        Args:
            figures: The fields by name, such as `memory`. An unknown name raises `TypeError`.
        """
        if unknown := figures.keys() - _SUMMARY_FIGURES:
            raise TypeError(f"The summary has no {unknown}. It has {sorted(_SUMMARY_FIGURES)}.")
        for name, value in figures.items():
            setattr(self._status.totals, name, value)

    def record_hang(self, hang: Hang, part: str | None = None) -> None:
        """Add a hang to the summary, and count its time as `hung`.

        Args:
            hang: The hang's step, length and description.
            part: The part of the time breakdown that has its time so far.
        """
        self._status.totals.add_hang(hang, part)

    def record_rollback(self, restored: Totals) -> Rollback:
        """Count the steps since a checkpoint as `lost`, and reset spike detection.

        Args:
            restored: The `totals` that the checkpoint holds.
        """
        status, rule = self._status, SpikeRule()
        # An older model has a higher loss, which the limits so far would take for a spike.
        rule.max_in_a_row, status.spike_rule = status.spike_rule.max_in_a_row, rule
        return status.totals.add_rollback(restored)

    def record_validation_batch(self, total: int | None, *batch_and_outputs: Any) -> None:
        """Count a batch of your own validation.

        Args:
            total: The validation's number of batches, if it is known.
            batch_and_outputs: The batch and the model's outputs, to pass to `on_batch_outputs`.
        """
        status, hooks = self._status, self._parts.hooks
        for hook in hooks.batch_outputs if batch_and_outputs else ():
            hook(*batch_and_outputs)
        status.validation_batches = (status.validation_batches[0] + 1, total)
        status.checked_in = time.perf_counter()
        for hook in hooks.refresh:
            hook()

    def exclude_time(self, part: str) -> AbstractContextManager[None]:
        """Keep a `with` block between steps out of the step times. Enter it on every rank.

        It first waits for the metrics of all steps so far.

        Args:
            part: The part of the time breakdown that gets the block's time.
        """
        self._status.totals.seconds.setdefault(part, 0.0)
        return self._parts.paused(part)

    def exclude_steps(self, count: int) -> None:
        """Leave the next steps out of the steady step time and the verdict, if you slow them.

        Args:
            count: How many steps, starting with any that is running. With 0, the steps that have
                not begun count again.
        """
        status, step = self._status, self.step + (self.step_open and not count)
        if count:
            status.excluded_steps.append(range(step + 1, step + 1 + count))
        else:
            status.excluded_steps = [
                range(steps.start, min(steps.stop, step + 1)) for steps in status.excluded_steps
            ]
        self.event("excluded_steps", step=step, count=count)

    def event(self, kind: str, /, **fields: Any) -> None:
        """Write a record to the event log.

        Args:
            kind: The record's `kind`.
            fields: Its other fields.
        """
        _log.debug("step %d: %s %s", self.step, kind, fields)
        event = {"kind": kind, "time": time.time(), "step": self.step, **fields}
        for hook in self._parts.hooks.event:
            hook(event)

    def message(self, text: str) -> None:
        """Print a note, and write it to the event log.

        Args:
            text: The note.
        """
        self.console.print(text)
        self.event("message", text=text)

    def warn(self, text: str) -> None:
        """Print a warning, and write it to the event log.

        Args:
            text: The warning.
        """
        self.console.warn(text)
        self.event("warning", text=text)

    def warn_once(self, text: str) -> None:
        """Like `warn`, but each text is reported only once in a launch.

        Args:
            text: The warning.
        """
        if text not in self._warnings:
            self._warnings.add(text)
            self.warn(text)

    def add_callback(self, callback: Any, last: bool = False) -> None:
        """Add a helper callback, whose hooks are called from now on.

        Use it for hooks that are needed only for a while or on some hardware, so that they cost
        nothing otherwise. The helper gets no `on_train_begin`, and its state is not saved.

        Args:
            callback: The helper.
            last: Whether its hooks run after those of the other callbacks, instead of before.
        """
        callback.run = self
        self._parts.hooks.add(callback, last)

    def remove_callback(self, callback: Any) -> None:
        """Stop calling a helper's hooks.

        Args:
            callback: The helper that `add_callback` was given.
        """
        self._parts.hooks.remove(callback)

    def poll(self, task: Task) -> None:
        """Call a function regularly on this rank's background thread, starting now.

        Tasks share the thread, so none may block for long. To have one called sooner, pass it
        again.

        Args:
            task: Returns the seconds until its next call. It is dropped when it returns `None` or
                raises, and at the run's end.
        """
        self._parts.helper_thread.add(task)

    def state_dict(self) -> dict[str, Any]:
        """What a resume at this step needs. Call it in `on_checkpoint`."""
        return self._status.state_dict() | {"callbacks": self._parts.hooks.state_dict()}

    def flush(self) -> None:
        """Write the rows that have reached the host. It is for a run that is stuck."""
        self._parts.flush()

    def abort(self, error: BaseException) -> None:
        """End a run whose training thread is stuck. Call it from another thread.

        Args:
            error: Why the run ends.
        """
        self._parts.abort(error)
