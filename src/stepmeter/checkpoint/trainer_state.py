"""What `Checkpoint` needs from a trainer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stepmeter.checkpoint.retention import Saved
from stepmeter.records.improvement import Mode

if TYPE_CHECKING:
    from stepmeter.engine.engine import Engine


class Kept(NamedTuple):
    """The checkpoints that a trainer's own interface points to."""

    last: Path | None = None
    best: Path | None = None
    best_step: int | None = None
    best_score: float | None = None
    ranked: bool = False
    """Whether a monitored value decides which is best."""


class WeightCheck(NamedTuple):
    """How a model compares with the checkpoint that was loaded into it."""

    compared: bool
    """False for a format that only the trainer can read."""
    differing: str | None = None


class TrainerState(ABC):
    """All ranks call its methods, except for `write`."""

    suffix = ".ckpt"

    uses_own_writer = False
    """Whether only `write_with_trainer` can save this run."""
    must_wait = False
    """Whether training has to wait until each checkpoint is in place."""
    monitored: tuple[str, Mode] | None = None
    """The metric by which the trainer itself was told to pick its best model."""
    earlier_best: tuple[Saved, tuple[str, Mode]] | None = None
    """The best that the trainer had recorded in the resumed checkpoint, and by which metric."""
    loads_best = False
    """Whether the trainer itself loads that model at the end."""
    keep_last = 2
    """How many of the newest checkpoints to keep, unless the user says."""
    trainers_limit: int | None = None
    """How many the trainer would keep of the checkpoints that it asks for. `None` is all."""
    asked: Saved | None = None
    """The last save that the trainer's own settings called for."""
    shield_workers: Callable[[bool], None] | None = None
    """Given by a trainer that forks its loaders' workers before training begins."""

    @property
    @abstractmethod
    def engine(self) -> "Engine": ...

    @property
    def writes(self) -> bool:
        """Whether this rank puts checkpoints in place."""
        return self.engine.run.rank == 0

    @property
    def trainer_callbacks(self) -> Sequence[object]:
        return ()

    @property
    def trainer_stopped(self) -> bool:
        """Whether the trainer has been told to end early."""
        return False

    @abstractmethod
    def capture(self) -> Mapping[str, Any]:
        """Everything that a checkpoint holds. Its tensors are the live ones."""

    @abstractmethod
    def write(self, state: Mapping[str, Any], path: Path) -> None:
        """Write what `capture` gave, or a copy of it. Training may be going on meanwhile."""

    def write_with_trainer(self, path: Path) -> None:
        raise NotImplementedError

    @abstractmethod
    def weights_in(self, state: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        """The model's tensors in what `capture` gave."""

    @abstractmethod
    def load_weights(self, path: Path) -> WeightCheck: ...

    def point_to(self, kept: Kept) -> None:  # noqa: B027
        """Called before a save, as if it will succeed, and again when that is known."""

    def announce(self, path: Path) -> None:  # noqa: B027
        """A checkpoint is in place."""
