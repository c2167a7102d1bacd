"""Silences the Trainer's default progress bar while ours is shown."""

from typing import Any

from transformers import ProgressCallback

from stepmeter.engine.patches import Patches
from stepmeter.transformers._internals import Hook


def silence_default_bar(trainer: Any, patches: Patches) -> bool:
    """Silence the default bar for one training. False if the user removed it or added another."""
    bars = [callback for callback in trainer.callback_handler.callbacks if _is_bar(callback)]
    if trainer.args.disable_tqdm or len(bars) != 1 or not _is_stock(bars[0]):
        return False
    # Removing the bar from the list would not stop an event that is already being dispatched.
    for hook in (Hook.begin, Hook.step, Hook.prediction, Hook.evaluation, Hook.log):
        hook.replace(bars[0], patches, _ignore)
    Hook.end.replace(bars[0], patches, lambda *args, **kwargs: patches.undo())
    if (drawn := getattr(bars[0], "training_bar", None)) is not None:
        drawn.leave = False
        drawn.close()
    return True


def _is_bar(callback: object) -> bool:
    names = {kind.__name__ for kind in type(callback).__mro__}
    return bool(names & {"ProgressCallback", "NotebookProgressCallback"})


def _is_stock(bar: object) -> bool:
    if type(bar) is ProgressCallback:
        return bar.max_str_len == ProgressCallback().max_str_len
    return type(bar).__module__ == "transformers.utils.notebook"


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass
