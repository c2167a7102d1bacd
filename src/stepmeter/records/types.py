"""What callbacks are told. A field that is `None` was not measured."""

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
    """One completed optimizer update. Loss and counts cover all ranks; times are this rank's."""

    step: int
    epoch: int
    time: float
    step_ms: float
    loss: float | None = None
    lr: float | None = None
    grad_norm: float | None = None
    samples: int | None = None
    units: int | None = None
    padded_units: int | None = None
    source_units: float | None = None
    data_ms: float | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    optimizer_ms: float | None = None
    gpu_ms: float | None = None
    flops: float | None = None
    mfu: float | None = None
    scalars: dict[str, float] = {}
    """What was recorded during the step, each averaged over the accumulation window."""
    spans: Sequence[tuple[Part, float]] = ()
    """Each stretch of the step in order, with its milliseconds."""
    generation_ms: float | None = None
    """The part of `step_ms` in which an RL trainer generated and scored completions."""
    excluded: bool = False
    """A measurement such as a profile slowed this step, so it is not to be judged by its times."""
    leads_ms: Sequence[float] = ()
    """On a GPU, how far the host was ahead at each span's start and at the last one's end.

    They count from the step's smallest lead, since the two clocks have no common origin.
    """
    spike: bool = False
    """The loss or the gradient norm is far above that of the steps before."""
    new_level: bool = False
    """It is the last of so many spikes in a row that their level is now taken as the usual one."""

    @property
    def follows_pause(self) -> bool:
        """Whether a validation, a save or another pause came since the step before."""
        return Part.PAUSE in dict(self.spans)


class Evaluation(Struct):
    """One finished validation. Its metrics are the same on every rank."""

    step: int
    epoch: int
    metrics: dict[str, float]
    source: str
    """`"trainer"`, or the name of the callback that ran it."""
    seconds: float
    train_loss: float | None
    """The mean training loss since the validation before."""
    batches: int | None = None
    samples: int | None = None
    requested: bool = False
    """It was asked for outside the cadence, so it must not count towards any decision."""


class Epoch(Struct):
    """An epoch that ended. It is not `complete` when the run ended inside it."""

    epoch: int
    step: int
    loss: float | None
    complete: bool


class Ending(Struct):
    """Why the run ended. After a `failed` or `interrupted` run, `error` is the exception."""

    cause: Literal["finished", "stopped", "paused", "interrupted", "failed"]
    detail: str = ""
    """Fit for a file: of an error that is not stepmeter's, only the type and place."""
    error: BaseException | None = None


class Boundary(Struct, frozen=True):
    """A point between two steps that every rank reaches alike. One step can have several."""

    epoch_ended: bool = False
    final: bool = False
    """No step follows."""
    inside_step: bool = False
    """The trainer has validated during gradient accumulation, so only the weights can be saved."""


class Logged(Struct, frozen=True):
    """What training has logged up to a boundary. It is the same on every rank."""

    boundary: Boundary | None
    """`None` before a save of the trainer's own, after which the step may still log more."""
    values: dict[str, float]
    """The requested metrics that were logged since the last boundary, averaged over the ranks."""
    names: frozenset[str]
    """Of all the metrics so far, those of validations included."""
    trainer_has_logged: bool | None
    """Whether the trainer has logged in this launch. `None` if it has no logging steps."""


class SaveDecision(Struct, frozen=True):
    """What all ranks have agreed on, when training pauses for a checkpoint."""

    boundary: Boundary
    requested: bool = False
    """Whether a callback or the trainer asked for it, on any rank."""
    stop_reasons: tuple[str, ...] = ()
    """Why the run stops, now or once it may."""
    for_trainer: bool = False
    """Whether the trainer's own settings call for a checkpoint of this step."""
    trainers_best: bool = False
    pause_reason: str | None = None
    """Why the script exits after this checkpoint, to go on at its next launch."""
    after_error: bool = False
    """An exception came between two steps, and the run is about to end with it."""


class ProfileRequest(Struct, frozen=True):
    """For `run.request`: capture the next steps with torch.profiler."""

    steps: int = 3

    def __post_init__(self) -> None:
        check_count("steps", self.steps)


class Activity(Struct, frozen=True):
    """Where the training thread last checked in."""

    part: str
    """A part of the step in lower case, or else `validation`, `checkpoint`, `startup`, `idle`."""
    step: int
    """The step under way, or else the last one."""
    time: float
    """By `time.perf_counter`."""


class Update(Struct):
    """An update that the optimizer is about to apply. Its tensors are still on the device."""

    optimizer: "Optimizer"
    losses: "list[Tensor]"
    """This rank's losses so far in the accumulation window."""
    grad_norm: "Tensor | float | None"
    all_norms: "Mapping[Optimizer, Tensor | float | None] | None" = None
    """Where the script steps the optimizers, their norms after its latest backward pass."""
