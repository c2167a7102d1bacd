"""Reads the settings of a model's PEFT adapters, such as LoRA's rank and alpha."""

import sys
from collections.abc import Mapping
from enum import Enum
from typing import Any

from torch import nn


def peft_options(model: nn.Module) -> dict[str, Any]:
    """`{"peft": {adapter: settings}}` of the outermost module that has adapters, if one does."""
    for module in model.modules() if "peft" in sys.modules else ():
        configs = getattr(module, "peft_config", None)
        if isinstance(configs, Mapping) and all(hasattr(c, "to_dict") for c in configs.values()):
            return {"peft": {name: _plain(config.to_dict()) for name, config in configs.items()}}
    return {}


def _plain(value: Any) -> Any:
    """Convert enums to values and sets to sorted lists, since set order varies between runs."""
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, set):
        return sorted(value, key=str)
    return value.value if isinstance(value, Enum) else value
