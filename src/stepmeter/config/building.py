"""Turns a config's nodes into the objects that the constructors' type hints ask for."""

import dataclasses
import inspect
import math
import os
from collections import abc
from datetime import timedelta
from inspect import Parameter
from pathlib import Path
from types import GenericAlias, NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from stepmeter.config.document import entries, error_at, is_null, read_document, scalar, shown
from stepmeter.config.names import did_you_mean, find, noun, suggest

_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_NO_MATCH = object()
_LISTS = (list, tuple, set, frozenset, abc.Sequence, abc.Collection, abc.Iterable)
_MAPPINGS = (dict, abc.Mapping)
_PATHS = (Path, os.PathLike)

_WORDS: dict[object, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    **dict.fromkeys(_PATHS, "text"),
    **dict.fromkeys(_LISTS, "a list"),
    **dict.fromkeys(_MAPPINGS, "a mapping"),
}


def read_arguments(path: str | os.PathLike[str], monitor: type) -> dict[str, Any]:
    """The arguments that a file gives `monitor`, by parameter name, all built and checked."""
    root = read_document(path)
    if root is None:
        return {}
    if isinstance(root, MappingNode) and (nested := entries(root).get("config")):
        raise error_at(nested[0], "a config cannot name another config")
    arguments = _arguments(monitor, "Monitor", root)
    _construct(monitor, "Monitor", arguments, root)
    return arguments


def _build(kind: type, name: str, options: Node | None, place: Node) -> Any:
    return _construct(kind, name, _arguments(kind, name, options), place)


def _arguments(kind: type, name: str, options: Node | None) -> dict[str, Any]:
    if options is None or is_null(options):
        return {}
    parameters = dict(inspect.signature(kind).parameters)
    takes_any = [key for key, each in parameters.items() if each.kind is Parameter.VAR_KEYWORD]
    if not isinstance(options, MappingNode):
        example = f", as in `{next(iter(parameters))}: ...`" if parameters else ""
        raise error_at(options, f"{name} takes its options by name{example}; got {shown(options)}")
    arguments = {}
    for key, (key_node, node) in entries(options).items():
        parameter = parameters.get(key) or (parameters[takes_any[0]] if takes_any else None)
        if parameter is None:
            advice = suggest(key, [each for each in parameters if each != "config"])
            raise error_at(key_node, f"{name} has no option {shown(key_node)}. {advice}")
        hint = hint_of(kind, parameter)
        if (what := _code_only(hint)) and not is_null(node):
            raise error_at(key_node, _needs_code(f"{name}.{key}", what))
        if parameter.kind is Parameter.VAR_POSITIONAL:
            if is_null(node):
                continue
            hint = GenericAlias(list, hint)
        arguments[key] = _value(node, hint, f"{name}.{key}")
    return arguments


def _construct(kind: type, name: str, arguments: dict[str, Any], place: Node) -> Any:
    parameters = inspect.signature(kind).parameters
    keywords, positional = dict(arguments), []
    leading: list[str] = []
    for key, parameter in parameters.items():
        if parameter.kind is Parameter.VAR_POSITIONAL:
            positional = [keywords.pop(each, parameters[each].default) for each in leading]
            positional += keywords.pop(key, [])
        elif parameter.kind is not Parameter.VAR_KEYWORD:
            leading.append(key)
            if parameter.default is parameter.empty and key not in arguments:
                what = _code_only(hint_of(kind, parameter))
                missing = f"{name} needs the option {key!r}"
                raise error_at(place, _needs_code(f"{name}.{key}", what) if what else missing)
    try:
        return kind(*positional, **keywords)
    except (TypeError, ValueError) as error:
        raise error_at(place, f"{name}: {error}") from error


def _needs_code(option: str, what: str) -> str:
    return (
        f"{option} takes {what}, which cannot come from a config. Pass it in code: "
        "Monitor(..., config=FILE) adds its own arguments to the file's."
    )


def _value(node: Node, hint: Any, option: str) -> Any:
    choices = _alternatives(hint)
    for choice in choices:
        if (value := _match(node, choice, option)) is not _NO_MATCH:
            return value
    if (kinds := [choice for choice in choices if noun(choice)]) and not is_null(node):
        return _named(node, kinds, option)
    problem = f"{option} must be {_wanted(hint)}; got {shown(node)}"
    raise error_at(node, f"{problem}{_advice(node, choices)}")


def _advice(node: Node, choices: list[Any]) -> str:
    if isinstance(node, ScalarNode) and not is_null(node):
        words = [str(word) for each in choices if _base(each) is Literal for word in get_args(each)]
        if nearest := did_you_mean(node.value, words):
            return f". {nearest}"
        if node.style and _match_unquoted(node, choices):
            return ". Remove the quotes."
        if str in choices:
            return ". Put it in quotes to make it text."
    if not isinstance(node, SequenceNode) and any(_base(c) in _LISTS for c in choices):
        return '. Start each entry with "- ".'
    return ""


def _match_unquoted(node: ScalarNode, choices: list[Any]) -> bool:
    bare = ScalarNode(node.tag, node.value)
    return any(_match_scalar(bare, choice) is not _NO_MATCH for choice in choices)


def _match(node: Node, hint: Any, option: str) -> Any:
    origin = _base(hint)
    if isinstance(node, ScalarNode):
        return _match_scalar(node, hint)
    if isinstance(node, SequenceNode) and (hint is Any or origin in _LISTS):
        items = get_args(hint) or (Any,)
        if origin is not tuple or not get_args(hint) or items[-1] is ...:
            items = items[:1] * len(node.value)
        elif len(items) != len(node.value):
            each_wanted = "; ".join(map(_wanted, items))
            raise error_at(node, f"{option} needs {len(items)} values here: {each_wanted}")
        values = [_value(*pair, option) for pair in zip(node.value, items, strict=True)]
        return origin(values) if origin in (tuple, set, frozenset) else values
    if isinstance(node, MappingNode) and (hint is Any or origin in _MAPPINGS):
        keys, items = get_args(hint) or (str, Any)
        pairs = entries(node).values()
        return {_value(key, keys, option): _value(item, items, option) for key, item in pairs}
    is_record = isinstance(hint, type) and dataclasses.is_dataclass(hint) and not noun(hint)
    if isinstance(node, MappingNode) and is_record:
        return _build(hint, hint.__name__, node, node)
    return _NO_MATCH


def _match_scalar(node: ScalarNode, hint: Any) -> Any:
    value, origin = scalar(node), _base(hint)
    if hint is Any or (hint in (bool, int, float, str, NoneType) and type(value) is hint):
        return value
    if origin is Literal:
        allowed = any(type(value) is type(each) and value == each for each in get_args(hint))
        return value if allowed else _NO_MATCH
    if hint is float and type(value) is int:
        return float(value)
    # People write a million steps as 1e6.
    if hint is int and type(value) is float and math.isfinite(value) and value.is_integer():
        return int(value)
    if hint is bool and not node.style:
        return _SWITCHES.get(node.value.lower(), _NO_MATCH)
    return Path(value) if origin in _PATHS and isinstance(value, str) else _NO_MATCH


def _named(node: Node, kinds: list[type], option: str) -> Any:
    """Build the callback or schedule that is written as `Name` or `Name: {options}`."""
    word = noun(kinds[0])
    pairs = list(entries(node).values()) if isinstance(node, MappingNode) else []
    if len(pairs) > 1:
        raise error_at(
            pairs[1][0],
            f"a {word} is one name with its options indented under it, but {shown(pairs[1][0])} "
            f"has the same indentation as {shown(pairs[0][0])}",
        )
    name, options = pairs[0] if pairs else (node, None)
    if not isinstance(name, ScalarNode) or not isinstance(scalar(name), str):
        raise error_at(node, f"{option} needs the name of a {word}; got {shown(name)}")
    try:
        kind = find(name.value, kinds)
    except LookupError as error:
        raise error_at(name, str(error)) from error.__cause__
    return _build(kind, name.value, options, name)


def hint_of(kind: type, parameter: Parameter) -> Any:
    """Return a parameter's type hint, or `Any` if it has none that resolves at run time."""
    if parameter.annotation is parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    constructor = inspect.unwrap(inspect.getattr_static(kind, "__init__"))
    try:
        return get_type_hints(holder, getattr(constructor, "__globals__", {}))["hint"]
    except NameError:
        return Any


def _alternatives(hint: Any) -> list[Any]:
    return list(get_args(hint)) if get_origin(hint) in (Union, UnionType) else [hint]


def _base(hint: Any) -> Any:
    """Return a hint without its type arguments, such as `list` for `list[int]`."""
    return get_origin(hint) or hint


def _describe(hint: Any) -> str | None:
    """How a config writes this type, or `None` if it cannot."""
    if hint is Any:
        return "anything"
    if _base(hint) is Literal:
        return " or ".join(map(repr, get_args(hint)))
    if word := noun(hint):
        return f"a {word}"
    if dataclasses.is_dataclass(hint):
        return f"a mapping of {', '.join(field.name for field in dataclasses.fields(hint))}"
    return _WORDS.get(_base(hint))


def _code_only(hint: Any) -> str | None:
    """What this option takes, if nothing but Python code can give it."""
    choices = [choice for choice in _alternatives(hint) if choice is not NoneType]
    if any(map(_describe, choices)):
        return None
    return "a function" if abc.Callable in map(_base, choices) else "a Python object"


def _wanted(hint: Any) -> str:
    choices = [choice for choice in _alternatives(hint) if choice is not NoneType]
    if timedelta in choices:
        return "a number or a duration such as 30m"
    words = " or ".join(dict.fromkeys(filter(None, map(_describe, choices))))
    takes_function = abc.Callable in map(_base, choices)
    return f"{words} (a function cannot come from a config)" if takes_function else words
