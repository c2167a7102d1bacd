"""Makes the Trainer's default progress bar give way."""

from typing import Any

from transformers import ProgressCallback

from stepmeter.engine.patches import Patches

_SILENCED_HOOKS = ("on_train_begin", "on_step_end", "on_prediction_step", "on_evaluate", "on_log")


def take_stock_bar(trainer: Any, patches: Patches) -> bool:
    """Silence the default bar for one training. False if the user removed it or added another."""
    bars = [callback for callback in trainer.callback_handler.callbacks if _is_bar(callback)]
    if trainer.args.disable_tqdm or len(bars) != 1 or not _is_stock(bars[0]):
        return False
    # Taking it off the list would not keep it from an event that is already being dispatched.
    for hook in _SILENCED_HOOKS:
        patches.set(bars[0], hook, _ignore)
    patches.set(bars[0], "on_train_end", lambda *args, **kwargs: patches.undo())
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
