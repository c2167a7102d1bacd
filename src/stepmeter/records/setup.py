"""The settings of a launch that limit what the verdict can advise."""

from msgspec import Struct


class Setup(Struct):
    """A field that is `None` is not known."""

    total_steps: int | None = None
    steps_per_epoch: int | None = None
    cores: int | None = None
    """The CPU cores that rank 0 and its loader's workers can use."""
    has_data_loader: bool = True
    is_stream: bool = False
    """Whether the training data is an `IterableDataset`, which takes no sampler."""
    shards: int | None = None
    """The most workers between which a stream splits its samples by itself."""
    restarts_workers: bool = False
    """Whether the run can have several epochs, each of which would start new workers."""
    fusable_optimizer: str | None = None
    """The name of the optimizer, if it would take `fused=True` and does not have it."""
