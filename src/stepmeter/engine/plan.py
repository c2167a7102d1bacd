"""What a trainer is about to do, as its adapter reads it from the settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from stepmeter.engine.deepspeed import DeepSpeed
from stepmeter.engine.placement import devices_used

AUTOCAST_DTYPES = {
    "fp16": torch.float16,
    "16-mixed": torch.float16,
    "bf16": torch.bfloat16,
    "bf16-mixed": torch.bfloat16,
}
"""The autocast dtype for each of the trainers' names for mixed precision."""


class Override(NamedTuple):
    """A setting of an optimizer or a scheduler that the resumed checkpoint has replaced."""

    name: str
    given: float
    used: float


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
    ranks_per_sequence: int = 1
    """How many of those ranks each get one piece of every sequence, as in Ulysses."""
    sharded: bool = False
    deepspeed: DeepSpeed | None = None
    scaler: Any = None
    autocast_dtype: torch.dtype | None = None
    wrapped_model: nn.Module | None = None
    """What the trainer calls in place of `model`, such as an `nn.DataParallel` around it."""

    total_steps: int | None = None
    total_is_estimate: bool = False
    """The trainer stops by epochs, so it may take fewer or more steps than `total_steps`."""
    assumed_micro_batches: int | None = None
    """The micro-batches per step that `total_steps` assumes, if the user's code could take more."""
    total_epochs: int | None = None
    steps_per_epoch: int | None = None
    min_steps: int = 0
    min_epochs: int = 0

    checkpoint: Path | None = None
    state: Mapping[str, Any] | None = None
    """What `Run.state_dict` gave, if that belongs to the step that the trainer is at."""
    step: int = 0
    """The steps already done, by the trainer's count. The step in `state` takes precedence."""
    overrides: Sequence[Override] = ()

    validates: bool = False
    previewed_metrics: Sequence[str] | None = None
    """The metric names from a validation before training, such as Lightning's sanity check."""
    preview_seconds: float = 0.0
    wants_bar: bool = True
    """False if the user switched the trainer's bar off or chose another."""
    scheduler: str | None = None
    """The name of a learning-rate scheduler that the user set up in the trainer."""

    @cached_property
    def devices(self) -> tuple[torch.device, ...]:
        """All devices on which this process runs the model, as with `device_map="auto"`."""
        wrapped = self.wrapped_model
        return devices_used(self.model if wrapped is None else wrapped, self.device)

    @property
    def shards_weights(self) -> bool:
        """Below ZeRO stage 3, DeepSpeed shards only the gradients and the optimizer's state."""
        return self.sharded if self.deepspeed is None else self.deepspeed.shards_weights

    @property
    def ranks_per_token(self) -> int:
        """How many ranks are given the very same tokens."""
        return self.ranks_per_batch // self.ranks_per_sequence
