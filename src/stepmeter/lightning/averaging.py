"""Resumes Lightning's `StochasticWeightAveraging` with the scheduler that it had."""

from types import ModuleType
from typing import Any


def resume_averaging(trainer: Any, pl: ModuleType) -> None:
    """Recreate SWA's scheduler. SWA does so at an epoch's start, which a mid-epoch resume skips.

    Creating a scheduler also steps it, so the loaded learning rates are put back.
    """
    for callback in trainer.callbacks:
        if (
            isinstance(callback, pl.callbacks.StochasticWeightAveraging)
            and callback.state_dict()["latest_update_epoch"] >= 0
            and trainer.current_epoch <= callback.swa_end
        ):
            groups = trainer.optimizers[0].param_groups
            rates = [group["lr"] for group in groups]
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
