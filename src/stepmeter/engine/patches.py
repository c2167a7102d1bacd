"""Reaches a trainer's private names, and wraps its methods for the length of a run."""

import contextlib
from collections.abc import Callable
from functools import partial, reduce
from inspect import ismethod, isroutine
from operator import attrgetter, getitem
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")
_ABSENT = object()
_REDUCE = "__reduce_ex__"


class UnsupportedTrainerError(RuntimeError):
    """The trainer lacks something that stepmeter relies on."""


def require(owner: object, name: str) -> Any:
    """Get an attribute that is not in the trainer's public API, or raise a clear error."""
    try:
        return getattr(owner, name)
    except AttributeError:
        holder: Any = owner if isinstance(owner, type | ModuleType) else type(owner)
        package = getattr(holder, "__module__", holder.__name__).partition(".")[0]
        raise UnsupportedTrainerError(
            f"stepmeter relies on {holder.__name__}.{name}, which this version of "
            f"{package} does not have. Upgrade stepmeter, or "
            "install a version of the trainer that its documentation lists."
        ) from None


class Patches:
    """Patches that can be undone together. Copies and pickles of a patched object omit them."""

    def __init__(self) -> None:
        self._replaced: list[tuple[object, _Change]] = []

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of `owner.name(...)` become `wrapper(original, ...)`."""
        original = require(owner, name)
        wrapped: Any = partial(wrapper, original)
        # If other code wraps this wrapper, it must still pickle as the original. A subclass of
        # `partial` would be slower to call.
        wrapped.__reduce_ex__ = lambda protocol: (getitem, ([original], 0))
        self.set(owner, name, wrapped)

    def set(self, owner: object, name: str, value: object) -> None:
        # Avoid `vars(owner)`, after which Python looks up all of the owner's attributes more
        # slowly.
        change = _Change(name, getattr(owner, name, _ABSENT), value)
        self._replaced.append((owner, change))
        _base_of(owner).__setattr__(owner, name, value)
        if not isinstance(owner, type | ModuleType):
            if not isinstance(reducer := getattr(owner, _REDUCE), _Reducer):
                object.__setattr__(owner, _REDUCE, reducer := _Reducer(reducer))
            reducer.changes.append(change)

    def undo(self) -> None:
        while self._replaced:
            owner, change = self._replaced.pop()
            _put_back(owner, change.name, change.previous)
            if isinstance(reducer := getattr(owner, _REDUCE), _Reducer):
                reducer.changes = [other for other in reducer.changes if other is not change]
                if not reducer.changes:
                    _put_back(owner, _REDUCE, reducer.original)


class Private(Generic[T]):
    """A name that a trainer does not promise to keep, by its dotted path from some object."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._get = attrgetter(path)

    def get(self, root: object) -> T:
        try:
            value: T = self._get(root)
        except AttributeError:
            value = require(*self._place(root))
        return value

    def set(self, root: object, value: T) -> None:
        self.get(root)
        setattr(*self._place(root), value)

    def _place(self, root: object) -> tuple[object, str]:
        *owners, name = self.path.split(".")
        return reduce(require, owners, root), name


class Patch(Private[Any]):
    """A method or attribute that stepmeter replaces until `patches` are undone."""

    def wrap(self, root: object, patches: Patches, wrapper: Callable[..., Any]) -> None:
        patches.wrap(*self._place(root), wrapper)

    def replace(self, root: object, patches: Patches, value: object) -> None:
        self.get(root)
        patches.set(*self._place(root), value)


def names_in(group: type) -> list[Private[Any]]:
    return [value for value in vars(group).values() if isinstance(value, Private)]


def require_all(group: type, root: object) -> None:
    """Look up every name in `group`, so that a missing one fails before the first step."""
    for name in names_in(group):
        name.get(root)


class _Change(NamedTuple):
    name: str
    previous: object
    value: object


class _Reducer:
    """An object's `__reduce_ex__`, which `copy` and `pickle` look up on the object itself."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.changes: list[_Change] = []

    def __call__(self, protocol: int) -> Any:
        reduced = self.original(protocol)
        if isinstance(reduced, str) or len(reduced) < 3 or not isinstance(reduced[2], dict):
            return reduced
        state, kind = dict(reduced[2]), type(getattr(self.original, "__self__", None))
        state.pop(_REDUCE, None)
        for name, previous, value in reversed(self.changes):
            if state.get(name, _ABSENT) is value:
                state[name] = previous
                if previous is _ABSENT or (
                    ismethod(previous) and previous.__func__ is getattr(kind, name, None)
                ):
                    del state[name]
        return (*reduced[:2], state, *reduced[3:])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the original method, for code that copies an object's `vars` itself."""
        return getitem, ([self.original], 0)


def _base_of(owner: object) -> Any:
    """The class whose `__setattr__` bypasses the owner's, which may refuse or register a value."""
    return type if isinstance(owner, type) else object


def _put_back(owner: object, name: str, previous: object) -> None:
    with contextlib.suppress(AttributeError):
        _base_of(owner).__delattr__(owner, name)
    inherited = getattr(owner, name, _ABSENT)
    if inherited is not previous and not (isroutine(previous) and previous == inherited):
        _base_of(owner).__setattr__(owner, name, previous)
