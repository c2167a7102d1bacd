"""What the core needs to know about a trainer, and to ask of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepmeter.checkpoint.trainer_state import TrainerState
from stepmeter.engine.board import Board

AUTOCAST_DTYPES = {
    "fp16": torch.float16,
    "16-mixed": torch.float16,
    "bf16": torch.bfloat16,
    "bf16-mixed": torch.bfloat16,
}
"""By the names that trainers give to mixed precision."""

Replay = Callable[[], Tensor | None]
"""Returns the loss."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The trainer as training starts. A total that it does not know is `None`."""

    trainer: str
    model: nn.Module
    optimizers: Sequence[Optimizer]
    device: torch.device
    run_dir: Path
    began: float
    """`perf_counter()` at the trainer's first hook."""

    rank: int = 0
    world_size: int = 1
    ranks_per_batch: int = 1
    """More than one where ranks share a batch, as in tensor parallelism."""
    sharded: bool = False
    scaler: Any = None
    autocast_dtype: torch.dtype | None = None

    total_steps: int | None = None
    total_is_estimate: bool = False
    """The trainer stops by epochs, so it may take fewer or more steps than `total_steps`."""
    assumed_micro_batches: int | None = None
    """Of a step, where `total_steps` rests on that and the user's code could take more."""
    total_epochs: int | None = None
    steps_per_epoch: int | None = None
    min_steps: int = 0
    min_epochs: int = 0

    checkpoint: Path | None = None
    state: Mapping[str, Any] | None = None
    """What `Engine.state_dict` gave, if that belongs to the step that the trainer is at."""
    step: int = 0
    """The steps already done, by the trainer's count; `state` knows better."""

    validates: bool = False
    previewed_metrics: Sequence[str] | None = None
    """The names that a trial validation before training produced."""
    preview_seconds: float = 0.0
    wants_bar: bool = True
    """False if the user switched the trainer's bar off or chose another."""
    scheduler: str | None = None
    """The name of a learning-rate scheduler that the user set up in the trainer."""


class Adapter(Protocol):
    @property
    def saving(self) -> TrainerState | None:
        """Present whenever the callbacks include a `Checkpoint`."""

    @property
    def stopped_early(self) -> bool:
        """Whether the trainer, its timer or a callback of its own ends the run early."""

    def stop(self) -> None:
        """Make the trainer end before another step."""

    def hand_over_rates(self, replace_scheduler: bool) -> None:
        """We will set the rates: the trainer's own logs must show the ones that were used."""

    def replayer(self, batch: Any) -> Replay:
        """A function that runs the micro-batch now beginning forward again, updating nothing."""

    def describe(self) -> Mapping[str, Any]:
        """The trainer's `options`, the model's `hyperparameters` and the `loaders` by split."""

    def dashboard(self) -> Board | None:
        """The trainer's own loggers, if it has any."""
