"""An adapter's part in checkpoints: the trainer's state, in the trainer's own format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from stepmeter.checkpoint.data_order import DataOrder
from stepmeter.checkpoint.retention import Saved
from stepmeter.checkpoint.sharded.shards import Shards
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

    @classmethod
    def of_all(cls, checks: Sequence["WeightCheck"]) -> "WeightCheck":
        differing = next(filter(None, (each.differing for each in checks)), None)
        return cls(all(each.compared for each in checks), differing)


class Loaded(NamedTuple):
    """What `load_training_state` found."""

    totals: dict[str, Any]
    """The state of the run's `Totals` in the checkpoint."""
    differing: str | None
    """The name of something that still differs from the checkpoint after the load."""


@dataclass(frozen=True, kw_only=True)
class SaveSettings:
    """What the trainer's own settings say about saving."""

    writes: bool
    """Whether this rank puts checkpoints in place."""
    suffix: str = ".ckpt"
    in_shards: bool = False
    """Whether every rank writes a part, which `capture_shards` gives."""
    own_writer_reason: str | None = None
    """Why only `write_with_trainer` can save this run."""
    wait_reason: str | None = None
    """Why training has to wait until each checkpoint is in place."""
    no_rollback_reason: str | None = None
    """Why `load_training_state` cannot work with this trainer's checkpoints."""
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
    """Where the trainer would put its own checkpoints."""
    every_steps: int | None = None
    """The trainer's own save interval, if it is set in steps."""
    saves_frozen: bool = True
    """Whether a checkpoint holds the weights that are not trained."""
    saves_optimizer: bool = True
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
        """Restore what the trainer's own loading leaves out, such as the position in the data.

        It is called when a launch's first epoch begins, also in a fresh run.
        """

    @abstractmethod
    def write(self, state: Mapping[str, Any], path: Path) -> None:
        """Write a copy of what `capture` gave. It reads nothing else, since training goes on."""

    def capture_shards(self, run: Run) -> Shards:
        raise NotImplementedError

    def write_with_trainer(self, run: Run, path: Path) -> None:
        raise NotImplementedError

    @abstractmethod
    def weights_in(self, state: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        """The model's tensors in what `capture` gave."""

    @abstractmethod
    def load_weights(self, run: Run, path: Path) -> WeightCheck:
        """Load a checkpoint's weights into the model, and compare this rank's with them."""

    @abstractmethod
    def load_training_state(self, run: Run, path: Path) -> Loaded:
        """Copy a checkpoint's weights, optimizer state and scaler into the live ones, and compare.

        No tensor is replaced. The step, the data and the learning rate stay as they are.
        """

    def is_between_steps(self, run: Run) -> bool:
        """After an error: whether the last batch's update and schedulers are done."""
        return not run.step_open

    def has_run_out(self) -> bool:
        """After an error: whether the last batch was the last of its epoch."""
        return self.order.has_run_out

    def point_to(self, run: Run, kept: Kept) -> None:  # noqa: B027
        """Point the trainer's last and best checkpoint paths at `kept`.

        It is called before a save, assuming success, and again once the result is known.
        """

    def announce(self, path: Path) -> None:  # noqa: B027
        """Tell the trainer that the checkpoint at `path` is on disk."""
