"""The callbacks of one run: their overridden hooks, found once, and their saved state."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

Hook = Callable[..., Any]


class Hooks:
    """For each hook of `Callback`, a list of the methods that override it.

    A list is replaced and never changed, since it may be in the middle of being called.
    """

    epoch_begin: list[Hook]
    step_begin: list[Hook]
    batch_begin: list[Hook]
    batch_outputs: list[Hook]
    before_backward: list[Hook]
    before_update: list[Hook]
    after_update: list[Hook]
    step_close: list[Hook]
    passive_step_end: list[Hook]
    step_end: list[Hook]
    scalars: list[Hook]
    event: list[Hook]
    refresh: list[Hook]
    request: list[Hook]
    validation_due: list[Hook]
    validation_begin: list[Hook]
    validation_batches_end: list[Hook]
    validation: list[Hook]
    validations_end: list[Hook]
    logged: list[Hook]
    epoch_end: list[Hook]
    checkpoint_due: list[Hook]
    checkpoint: list[Hook]
    boundary: list[Hook]
    train_end: list[Hook]
    trainer_return: list[Hook]

    def __init__(self, callbacks: Sequence[Any], base: type, warn: Callable[[str], None]) -> None:
        """`base` is the `Callback` class, which is passed in to avoid an import cycle."""
        self._callbacks = callbacks
        self._base = base
        self._warn = warn
        self._switched_off: set[int] = set()
        self._added: dict[int, list[tuple[str, Hook]]] = {}
        for name in Hooks.__annotations__:
            setattr(self, name, [])
        for callback in callbacks:
            self.add(callback, last=True)
        self.train_end = []

    def begin(self, run: object) -> None:
        """Call `on_train_begin`. If a callback raises, only those before it get `on_train_end`."""
        for callback in self._callbacks:
            self._method(callback, "on_train_begin")(run)
            ending = (hook for name, hook in self._added[id(callback)] if name == "train_end")
            self.train_end = [*self.train_end, *ending]

    def add(self, callback: Any, last: bool) -> None:
        self._added[id(callback)] = found = list(self._overridden(callback))
        for name, hook in found:
            others = getattr(self, name)
            setattr(self, name, [*others, hook] if last else [hook, *others])

    def remove(self, callback: Any) -> None:
        for name, hook in self._added.pop(id(callback), ()):
            setattr(self, name, [other for other in getattr(self, name) if other is not hook])

    def owner_of(self, hook: Hook) -> str:
        """The name of the class of a hook's callback."""
        bound: Any = hook.args[1] if isinstance(hook, partial) else hook
        return type(getattr(bound, "__self__", bound)).__name__

    def overriding(self, method: str) -> list[Any]:
        return [callback for callback in self._callbacks if self._overrides(callback, method)]

    def state_dict(self) -> dict[str, dict[str, Any]]:
        states = {key: callback.state_dict() for key, callback in self._by_key().items()}
        return copy.deepcopy({key: state for key, state in states.items() if state})

    def load_state_dict(self, states: dict[str, dict[str, Any]]) -> None:
        """Load the saved states. A callback without one is reset, so that it can be reused."""
        for key, callback in self._by_key().items():
            first = vars(callback).setdefault("_first_state", copy.deepcopy(callback.state_dict()))
            if state := states.get(key, first):
                callback.load_state_dict(copy.deepcopy(state))

    def _by_key(self) -> dict[str, Any]:
        seen: Counter[str] = Counter()
        keyed = {}
        for callback in self._callbacks:
            name = type(callback).__name__
            seen[name] += 1
            keyed[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
        return keyed

    def _overridden(self, callback: Any) -> Iterator[tuple[str, Hook]]:
        for name in Hooks.__annotations__.keys() - {"passive_step_end"}:
            method = name if name.endswith("_due") else f"on_{name}"
            if self._overrides(callback, method):
                is_passive = name == "step_end" and callback.passive
                yield f"passive_{name}" if is_passive else name, self._method(callback, method)

    def _overrides(self, callback: object, method: str) -> bool:
        found = getattr(getattr(callback, method), "__func__", None)
        return found is not getattr(self._base, method)

    def _method(self, callback: Any, method: str) -> Hook:
        hook: Hook = getattr(callback, method)
        return partial(self._guarded, callback, hook) if callback.optional else hook

    def _guarded(self, callback: Any, hook: Hook, *args: Any) -> Any:
        # A callback that was switched off must still get to release what it holds.
        if id(callback) in self._switched_off and hook != callback.on_train_end:
            return None
        try:
            return hook(*args)
        except Exception as error:
            if id(callback) not in self._switched_off:
                self._switched_off.add(id(callback))
                self._warn(f"{type(callback).__name__} failed and is switched off: {error!r}")
            return None
