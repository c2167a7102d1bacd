"""Notes two of the user's choices that Lightning has forgotten by the time of its first hook.

They are which callbacks the Trainer was given, and whether `ckpt_path` was `"last"`. No callback
has a trainer that early, so importing `Monitor` wraps two methods on Lightning's classes.
"""

import warnings
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from stepmeter.engine.patches import require


def note_choices(pl: ModuleType) -> None:
    connectors = f"{pl.__name__}.trainer.connectors"
    callbacks = require(import_module(f"{connectors}.callback_connector"), "_CallbackConnector")
    paths = require(import_module(f"{connectors}.checkpoint_connector"), "_CheckpointConnector")
    configure, parse = require(callbacks, "on_trainer_init"), require(paths, "_parse_ckpt_path")
    defaults = (pl.callbacks.ProgressBar, pl.callbacks.ModelCheckpoint)

    @wraps(configure)
    def note_defaults(connector: Any, given: Any, *args: Any, **kwargs: Any) -> None:
        given_ids = set(map(id, given if isinstance(given, list) else [given]))
        configure(connector, given, *args, **kwargs)
        connector.trainer._stepmeter_knows_defaults = True
        for callback in connector.trainer.callbacks:
            # On the callback, since Lightning appends it to a list that the script may use again.
            if isinstance(callback, defaults) and id(callback) not in given_ids:
                callback._stepmeter_is_default = True

    @wraps(parse)
    def note_last(connector: Any, stage: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = connector.trainer
        trainer._stepmeter_asks_for_last = path == "last"
        if path != "last" or not any(getattr(c, "supplies_last", False) for c in trainer.callbacks):
            return parse(connector, stage, path, *args, **kwargs)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*there is no last checkpoint available")
            return parse(connector, stage, path, *args, **kwargs)

    callbacks.on_trainer_init, paths._parse_ckpt_path = note_defaults, note_last


def is_default(callback: object) -> bool:
    return hasattr(callback, "_stepmeter_is_default")


def may_be_default(trainer: Any, callback: object) -> bool:
    """Of a Trainer that was built before the import, only the callback's settings can tell."""
    knows = hasattr(trainer, "_stepmeter_knows_defaults")
    return is_default(callback) or not knows


def take_request_for_last(trainer: Any) -> bool:
    """Once only, because a later call that goes by `trainer.ckpt_path` parses no path."""
    asks = getattr(trainer, "_stepmeter_asks_for_last", False)
    trainer._stepmeter_asks_for_last = False
    return asks
