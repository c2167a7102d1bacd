"""The classes that a config can name: stepmeter's own, and the callbacks of installed packages."""

import difflib
import inspect
from collections.abc import Sequence
from importlib.metadata import entry_points

import stepmeter
from stepmeter import schedules
from stepmeter.engine.callback import Callback

PLUGIN_GROUP = "stepmeter.callbacks"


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
    module = stepmeter if is_callback else schedules
    classes = [each for each in module.__all__ if each[0].isupper()]
    if name in classes and _is_of(found := getattr(module, name), kinds):
        return found  # type: ignore[no-any-return]
    if is_callback and (plugin := _plugin(name, kinds)) is not None:
        return plugin
    valid = [each for each in classes if _is_of(getattr(module, each), kinds)]
    if is_callback:
        valid += entry_points(group=PLUGIN_GROUP).names
    raise LookupError(f"there is no {noun(kinds[0])} {name!r} to use here. {suggest(name, valid)}")


def suggest(name: str, valid: Sequence[str]) -> str:
    if not valid:
        return "It takes none."
    return did_you_mean(name, valid) or f"Choose from {', '.join(valid)}."


def did_you_mean(name: str, valid: Sequence[str]) -> str | None:
    by_letters = {_letters(each): each for each in valid}
    nearest = difflib.get_close_matches(_letters(name), by_letters, n=1)
    return f"Did you mean {by_letters[nearest[0]]!r}?" if nearest else None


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
        raise LookupError(f"{name!r} stands for {target}, which is no subclass of sm.Callback")
    return found


def _is_of(found: object, kinds: Sequence[type]) -> bool:
    if not isinstance(found, type) or found is Callback or inspect.isabstract(found):
        return False
    return issubclass(found, tuple(kinds))


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
