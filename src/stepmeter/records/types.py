"""The records that callbacks receive. A field that is `None` was not measured."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from stepmeter.checks import check_count

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

LAG = 2
"""The steps by which a record is late on a GPU, or with several ranks."""


class Part(IntEnum):
    """What a stretch of time within a step was spent on."""

    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    OTHER = 4
    PAUSE = 5
    """Validation or a save, which belong to no step."""
    GENERATION = 6
    """An RL trainer generates and scores the completions that it trains on."""


PARTS = tuple(part.name.lower() for part in Part if part < Part.OTHER)
"""The parts that every step has, in order. The rest of it is `generation` and `other`."""
PASSES = PARTS[Part.FORWARD :]
GENERATION_METRIC = "stepmeter/generation_ms"
"""The name of `Step.generation_ms` in `metrics.csv`, since the columns of `steps.csv` are fixed."""


class Step(Struct, gc=False):
    """The metrics of one completed optimizer step, which `on_step_end` receives.

    The loss and the counts cover all ranks, and the times are this rank's. A field that was not
    measured is `None`.
    """

    step: int
    """The step's number, counted from 1."""
    epoch: int
    """The epoch's number, counted from 1."""
    time: float
    """When the CPU finished the step, in Unix seconds."""
    step_ms: float
    """The time since the end of the previous step, without validation and saves."""
    loss: float | None = None
    """The unscaled loss, averaged over the step's micro-batches and all ranks."""
    lr: float | None = None
    """The learning rate that the first parameter group used in this step."""
    grad_norm: float | None = None
    """The global L2 norm of the gradients, unscaled and before clipping."""
    samples: int | None = None
    """The number of samples, which is the effective batch size."""
    units: int | None = None
    """The number of tokens, or other units, without padding."""
    padded_units: int | None = None
    """The number of tokens, or other units, with padding."""
    source_units: float | None = None
    """The size of the raw input, if `Monitor` was given `source_units`."""
    data_ms: float | None = None
    """The time spent waiting for data."""
    forward_ms: float | None = None
    """The time spent in forward passes."""
    backward_ms: float | None = None
    """The time spent in backward passes."""
    optimizer_ms: float | None = None
    """The time spent in the optimizer."""
    gpu_ms: float | None = None
    """The GPU's time from the forward pass to the optimizer's end, idle gaps included."""
    flops: float | None = None
    """The model's FLOPs in this step."""
    mfu: float | None = None
    """The model FLOPs utilization, as a fraction of the peak."""
    scalars: dict[str, float] = {}
    """The metrics recorded during the step, each averaged over its micro-batches."""
    spans: Sequence[tuple[Part, float]] = ()
    """The parts of the step in the order in which they ran, each with its milliseconds."""
    generation_ms: float | None = None
    """The part of `step_ms` in which an RL trainer generated and scored completions."""
    excluded: bool = False
    """Whether a measurement such as a profile slowed this step, so that its times are unusual."""
    leads_ms: Sequence[float] = ()
    """On a GPU, how far the host was ahead at each span's start and at the last one's end.

    They count from the step's smallest lead, since the two clocks have no common origin.
    """
    spike: bool = False
    """Whether the loss or the gradient norm is far above that of the steps before."""
    new_level: bool = False
    """Whether so many spikes have come in a row that their level is now the new baseline."""

    @property
    def follows_pause(self) -> bool:
        """Whether a validation, a save or another pause came since the step before."""
        return Part.PAUSE in dict(self.spans)


class Evaluation(Struct):
    """The result of one validation, which `on_validation` receives."""

    step: int
    """The number of steps completed before it."""
    epoch: int
    """The epoch in which it ran, counted from 1."""
    metrics: dict[str, float]
    """The metrics by name. They are the same on every rank."""
    source: str
    """`"trainer"`, or the name of the callback that ran it."""
    seconds: float
    """How long it took."""
    train_loss: float | None
    """The mean training loss since the previous validation."""
    batches: int | None = None
    """The number of validation batches, if it is known."""
    samples: int | None = None
    """The number of validation samples, if it is known."""
    requested: bool = False
    """Whether it was an extra validation on request. If so, base no decision on it."""


class Epoch(Struct):
    """An epoch that has ended, which `on_epoch_end` receives."""

    epoch: int
    """The epoch's number, counted from 1."""
    step: int
    """The number of steps completed so far in the run."""
    loss: float | None
    """The epoch's mean training loss."""
    complete: bool
    """False if the run ended in the middle of the epoch."""


class Ending(Struct):
    """Why the run ended, which `on_train_end` receives."""

    cause: Literal["finished", "stopped", "paused", "interrupted", "failed"]
    """How the run ended."""
    detail: str = ""
    """The reason in words. For another library's error it has only the type and the location."""
    error: BaseException | None = None
    """The exception, if the run `failed` or was `interrupted`."""


class Boundary(Struct, frozen=True):
    """A point between two steps that all ranks reach together. One step can have several."""

    epoch_ended: bool = False
    """Whether an epoch has just ended."""
    final: bool = False
    """Whether the run's last step is done."""
    inside_step: bool = False
    """The trainer has validated during gradient accumulation, so only the weights can be saved."""


class Logged(Struct, frozen=True):
    """The training metrics logged so far, which `on_logged` receives. All ranks get the same."""

    boundary: Boundary | None
    """`None` before a save of the trainer's own, after which the step may still log more."""
    values: dict[str, float]
    """The requested metrics that were logged since the last boundary, averaged over the ranks."""
    names: frozenset[str]
    """The names of all the metrics so far, including validation metrics."""
    trainer_has_logged: bool | None
    """Whether the trainer has logged in this launch. `None` if it has no logging steps."""


class SaveDecision(Struct, frozen=True):
    """Why training has paused for a checkpoint, which `on_checkpoint` receives on all ranks."""

    boundary: Boundary
    """The point between two steps at which training has paused."""
    requested: bool = False
    """Whether a callback or the trainer asked for it, on any rank."""
    stop_reasons: tuple[str, ...] = ()
    """Why the run stops, either now or once the trainer's minimum length is reached."""
    for_trainer: bool = False
    """Whether the trainer's own settings call for a checkpoint of this step."""
    trainers_best: bool = False
    """Whether the Hugging Face Trainer ranks this checkpoint as its best."""
    pause_reason: str | None = None
    """Why the script exits after this checkpoint, to resume at its next launch."""
    after_error: bool = False
    """An exception came between two steps, and the run is about to end with it."""


class ProfileRequest(Struct, frozen=True):
    """Pass this to `run.request` to profile the next steps with torch.profiler."""

    steps: int = 3
    """How many steps to profile."""

    def __post_init__(self) -> None:
        check_count("steps", self.steps)


class Activity(Struct, frozen=True):
    """What the training thread was last seen doing, from `run.activity`."""

    part: str
    """A part of the step in lower case, or else `validation`, `checkpoint`, `startup`, `idle`."""
    step: int
    """The step under way, or else the last one."""
    time: float
    """When it was last seen, by `time.perf_counter`."""


class Update(Struct):
    """An update that is about to be applied, which `on_before_update` receives.

    Its tensors are still on the device, so reading their values causes a GPU sync.
    """

    optimizer: "Optimizer"
    """The optimizer that is about to step."""
    losses: "list[Tensor]"
    """This rank's losses from the step's micro-batches so far."""
    grad_norm: "Tensor | float | None"
    """The L2 norm of this optimizer's gradients, if it is known."""
    all_norms: "Mapping[Optimizer, Tensor | float | None] | None" = None
    """Each optimizer's gradient norm after the latest backward pass, if the script steps them."""
