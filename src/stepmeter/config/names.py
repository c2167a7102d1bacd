"""The classes that a config can name: stepmeter's own, installed plugins, and import paths."""

import difflib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

import stepmeter
from stepmeter import schedules
from stepmeter.engine.callback import Callback

PLUGIN_GROUP = "stepmeter.callbacks"
_IMPORT_PATH = re.compile(r"(\w+(?:\.\w+)*)[.:](\w+)")
_MOVE_IT = "Move the class to a module of its own, beside the script."


def noun(kind: object) -> str | None:
    """What errors call this kind of class, if a config gives it by name."""
    if not isinstance(kind, type):
        return None
    if issubclass(kind, Callback):
        return "callback"
    return "schedule" if kind.__module__ == schedules.__name__ else None


def find(name: str, kinds: Sequence[type]) -> type:
    """The subclass of one of `kinds` that has this name. Only its own module is imported."""
    is_callback = noun(kinds[0]) == "callback"
    if is_callback and re.search("[.:/]", name):
        return _imported(name, kinds)
    module = stepmeter if is_callback else schedules
    classes = [each for each in module.__all__ if each[0].isupper()]
    if name in classes and _is_of(found := getattr(module, name), kinds):
        return found  # type: ignore[no-any-return]
    if is_callback and (plugin := _plugin(name, kinds)) is not None:
        return plugin
    valid = [each for each in classes if _is_of(getattr(module, each), kinds)]
    if is_callback:
        valid += entry_points(group=PLUGIN_GROUP).names
    advice = suggest(name, valid)
    if is_callback:
        advice += " For a class of your own, give its import path, such as my_module.MyCallback."
    raise LookupError(f"there is no {noun(kinds[0])} {name!r} to use here. {advice}")


def suggest(name: str, valid: Sequence[str]) -> str:
    if not valid:
        return "It takes none."
    return did_you_mean(name, valid) or f"Choose from {', '.join(valid)}."


def did_you_mean(name: str, valid: Sequence[str]) -> str | None:
    by_letters = {_letters(each): each for each in valid}
    nearest = difflib.get_close_matches(_letters(name), by_letters, n=1)
    return f"Did you mean {by_letters[nearest[0]]!r}?" if nearest else None


def _imported(path: str, kinds: Sequence[type]) -> type:
    """Return the callback class at an import path.

    Importing runs the module's code, but nothing in it is called unless it is a callback class.
    """
    if not (parts := _IMPORT_PATH.fullmatch(path)) or parts[1].endswith(".py") or parts[2] == "py":
        raise LookupError(
            f"{path!r} is not an import path. For the class MyCallback in tools/hooks.py, write "
            "tools.hooks.MyCallback."
        )
    home, name = parts.groups()
    members = vars(module := _import(home, path))
    try:
        found: type = getattr(module, name)
    except AttributeError:
        if home == "__main__":
            raise LookupError(f"the script has not defined {name} yet. {_MOVE_IT}") from None
        valid = [key for key, each in members.items() if _is_of(each, kinds)]
        advice = suggest(name, valid) if valid else "It has no subclass of sm.Callback."
        place = members.get("__file__") or home
        raise LookupError(f"there is no callback {name!r} in {place}. {advice}") from None
    if not _is_of(found, kinds):
        is_trainers = not _is_of(found, [Callback]) and hasattr(found, "on_train_end")
        advice = " A trainer's own callback belongs in the Trainer's callbacks." * (
            is_trainers and found is not Callback
        )
        raise LookupError(f"{path} is not a concrete subclass of sm.Callback.{advice}")
    return found


def _import(name: str, path: str) -> ModuleType:
    try:
        if name in sys.modules or not _is_the_script(name):
            return importlib.import_module(name)
    # A module that parses the command line exits as it is imported.
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise LookupError(
                f"cannot import {path}: there is no module {error.name!r}. Put it beside the "
                "training script, install it, or add its folder to PYTHONPATH."
            ) from None
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at {each.filename}:{each.lineno}" for each in frames if each.name == "<module>"]
        problem = f"{type(error).__name__}: {error}{''.join(lines[-1:])}"
        raise LookupError(f"cannot import {path}: {problem}") from error
    raise LookupError(f"importing {path} would run the training script again. {_MOVE_IT}")


def _is_the_script(module: str) -> bool:
    origin = getattr(importlib.util.find_spec(module), "origin", None)
    script = sys.argv[0]
    return script == module or bool(origin and Path(origin).resolve() == Path(script).resolve())


def _plugin(name: str, kinds: Sequence[type]) -> type | None:
    points = {point.value: point for point in entry_points(group=PLUGIN_GROUP, name=name)}
    if not points:
        return None
    if len(points) > 1:
        raise LookupError(
            f"several packages offer a callback {name!r}: {', '.join(sorted(points))}. "
            "Uninstall all but one."
        )
    target, point = points.popitem()
    try:
        found: type = point.load()
    except Exception as error:
        raise LookupError(f"cannot load callback {name!r} from {target}: {error!r}") from error
    if not _is_of(found, kinds):
        raise LookupError(f"{name!r} refers to {target}, which is not a subclass of sm.Callback")
    return found


def _is_of(found: object, kinds: Sequence[type]) -> bool:
    if not isinstance(found, type) or found is Callback or inspect.isabstract(found):
        return False
    return issubclass(found, tuple(kinds))


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
