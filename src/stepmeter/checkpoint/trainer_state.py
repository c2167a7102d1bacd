"""An adapter's part in checkpoints: the trainer's state, in the trainer's own format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stepmeter.checkpoint.data_order import DataOrder
from stepmeter.checkpoint.retention import Saved
from stepmeter.engine.run import Run
from stepmeter.records.improvement import Mode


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


@dataclass(frozen=True, kw_only=True)
class SaveSettings:
    """What the trainer's own settings say about saving."""

    writes: bool
    """Whether this rank puts checkpoints in place."""
    suffix: str = ".ckpt"
    own_writer_reason: str | None = None
    """Why only `write_with_trainer` can save this run."""
    wait_reason: str | None = None
    """Why training has to wait until each checkpoint is in place."""
    saves_optimizer: bool = True
    saves_on_signal: bool = False
    """Whether the trainer itself would save on SIGTERM."""
    monitored: tuple[str, Mode] | None = None
    """The metric by which the trainer itself picks its best model."""
    loads_best: bool = False
    """Whether the trainer itself loads that model at the end."""
    earlier_best: tuple[Saved, tuple[str, Mode]] | None = None
    """The best that the trainer had recorded in the resumed checkpoint, and by which metric."""
    keep_last: int = 2
    """How many of the newest checkpoints to keep, unless the user says."""
    limit: int | None = None
    """How many the trainer would keep of the checkpoints that it asks for. `None` is all."""
    folder: Path | None = None
    """Where the trainer would put those."""
    callbacks: Sequence[object] = ()
    shield_workers: Callable[[bool], None] | None = None
    """Given by a trainer that forks its loaders' workers before training begins."""


class TrainerState(ABC):
    """Captures and restores a trainer. All ranks call its methods, except for `write`."""

    settings: SaveSettings
    order: DataOrder
    doubt: str | None = None
    """After an error: why a resume from this state may not be exact."""

    @abstractmethod
    def capture(self, run: Run) -> Mapping[str, Any]:
        """Everything that a checkpoint holds. Its tensors are the live ones."""

    @abstractmethod
    def restore(self, run: Run) -> None:
        """Take back what the trainer's own loading leaves out, such as the place in the data.

        It is called as a launch's first epoch begins, also in a fresh run.
        """

    @abstractmethod
    def write(self, state: Mapping[str, Any], path: Path) -> None:
        """Write a copy of what `capture` gave. It reads nothing else, since training goes on."""

    def write_with_trainer(self, run: Run, path: Path) -> None:
        raise NotImplementedError

    @abstractmethod
    def weights_in(self, state: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        """The model's tensors in what `capture` gave."""

    @abstractmethod
    def load_weights(self, run: Run, path: Path) -> WeightCheck:
        """Load a checkpoint's weights into the model, and compare the two."""

    def is_between_steps(self, run: Run) -> bool:
        """After an error: whether the last batch's update and schedulers are done."""
        return not run.step_open

    def has_run_out(self) -> bool:
        """After an error: whether that batch was its epoch's last."""
        return self.order.has_run_out

    def point_to(self, run: Run, kept: Kept) -> None:  # noqa: B027
        """Called before a save, as if it will succeed, and again when that is known."""

    def announce(self, path: Path) -> None:  # noqa: B027
        """A checkpoint is in place."""
