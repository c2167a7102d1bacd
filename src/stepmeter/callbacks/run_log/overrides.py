"""Logs the values that a resume really uses, where its checkpoint overrides the given ones."""

import re
from collections.abc import Sequence
from typing import Any

from stepmeter.engine.plan import Override

_SPELLINGS = {
    "lr": r"(^|_)lrs?($|_)|learning_?rate",
    "weight_decay": r"decay|(^|_)wd($|_)",
    "beta1": "beta",
    "beta2": "beta",
}
_BASE_LR = re.compile(r"(base_|max_|peak_|init_|initial_)?(lr|learning_rate)")


def as_used(settings: dict[str, Any], overrides: Sequence[Override]) -> dict[str, Any]:
    """Return `settings` with the values in use. An override matches an option by name and value."""
    if not overrides:
        return settings
    used: dict[str, Any] = _replaced("", settings, overrides, is_scaled=False)
    rates = [each for each in overrides if each.name == "lr"]
    if rates and _replaced("", settings, rates, is_scaled=False) == settings:
        # The script computes its learning rate from an option, whose earlier value is unknown.
        used = _replaced("", used, (), is_scaled=True)
    return used


def _replaced(name: str, value: Any, overrides: Sequence[Override], is_scaled: bool) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(str(key), v, overrides, is_scaled) for key, v in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(name, each, overrides, is_scaled) for each in value]
    for each in overrides:
        if value == each.given and re.search(_SPELLINGS.get(each.name, each.name), name, re.I):
            return each.used
    return None if is_scaled and _BASE_LR.fullmatch(name.lower()) else value
