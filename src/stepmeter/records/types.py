"""What callbacks are told. A field that is `None` was not measured."""

from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from stepmeter.store.secrets import describe_error

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


class Part(IntEnum):
    """What a stretch of time within a step was spent on."""

    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3
    OTHER = 4
    PAUSE = 5
    """Validation or a save, which belong to no step."""


PARTS = tuple(part.name.lower() for part in Part if part < Part.OTHER)
"""The parts of a step that are timed, in order. The rest of it is `other`."""
PASSES = PARTS[Part.FORWARD :]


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


class Epoch(Struct):
    """An epoch that ended. It is not `complete` when the run ended inside it."""

    epoch: int
    step: int
    loss: float | None
    complete: bool


class Ending(Struct):
    """Why the run ended."""

    cause: Literal["finished", "stopped", "interrupted", "failed"]
    detail: str = ""
    """Fit for a file: of an error that is not stepmeter's, only the type and place."""
    error: BaseException | None = None

    @classmethod
    def after(cls, error: BaseException) -> "Ending":
        cause: Literal["failed", "interrupted"]
        cause = "failed" if isinstance(error, Exception) else "interrupted"
        return cls(cause, describe_error(error), error)


class Boundary(Struct):
    """A point between two steps that every rank reaches alike. One step can have several."""

    epoch_ended: bool
    final: bool
    """No step follows."""
    save_requested: bool = False


class Update(Struct):
    """An update that the optimizer is about to apply. Its tensors are still on the device."""

    optimizer: "Optimizer"
    losses: "list[Tensor]"
    """This rank's losses so far in the accumulation window."""
    grad_norm: "Tensor | float | None"
