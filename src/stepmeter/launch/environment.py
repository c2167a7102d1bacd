"""The environment variables through which a script is opted in."""

import os
from typing import Any

SWITCH = "STEPMETER"
RUN_DIR = "STEPMETER_RUN_DIR"
RESUME = "STEPMETER_RESUME"

_OFF = ("", "0", "false", "no", "off")
_ON = ("1", "true", "yes", "on")


def opted_in() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() not in _OFF


def resume_choice() -> bool | None:
    """Whether to resume. `None` means that the config and the command decide."""
    value = os.environ.get(RESUME, "").strip()
    if value.lower() not in _OFF + _ON:
        raise ValueError(f"{RESUME} must be 1 or 0; got {value!r}")
    return value.lower() in _ON if value else None


def chosen_config() -> str | None:
    value = os.environ.get(SWITCH, "").strip()
    return None if value.lower() in _OFF + _ON else value


def chosen_options() -> dict[str, Any]:
    """The arguments of the `Monitor` that the environment asks for."""
    return {"config": chosen_config(), "run_dir": os.environ.get(RUN_DIR) or None}
