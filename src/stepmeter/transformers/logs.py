"""Tells the user's values in a log entry from the Trainer's own bookkeeping."""

from collections.abc import Mapping
from typing import Any

from stepmeter.engine.scalars import is_number

_IN_ANY_ENTRY = ("epoch", "step", "num_input_tokens_seen")
_IN_STEP_ENTRY = ("loss", "grad_norm", "learning_rate", "train_runtime", "train_tokens_per_second")
_IN_LAST_ENTRY = ("total_flos", "train_loss")
_SPEEDS = ("runtime", "samples_per_second", "steps_per_second")
_BESIDE_SPEEDS = ("tokens_per_second", "model_preparation_time", "jit_compilation_time")


def is_step_entry(logs: Mapping[str, Any]) -> bool:
    """Whether the Trainer itself made this log entry, at one of its logging steps."""
    return "loss" in logs and "learning_rate" in logs


def users_values(logs: Mapping[str, Any]) -> dict[str, Any]:
    """The entry without the Trainer's own values, which the step rows and totals already hold."""
    stock = set(_IN_ANY_ENTRY)
    if is_step_entry(logs):
        stock.update(_IN_STEP_ENTRY)
    if "total_flos" in logs and "train_runtime" in logs:
        stock.update(_IN_LAST_ENTRY)
    for prefix in [name.removesuffix("runtime") for name in logs if name.endswith("_runtime")]:
        if all(prefix + speed in logs for speed in _SPEEDS):
            stock.update(prefix + name for name in _SPEEDS + _BESIDE_SPEEDS)
    return {
        name: value
        for name, value in logs.items()
        if name not in stock and not name.startswith("stepmeter/") and is_number(value)
    }
