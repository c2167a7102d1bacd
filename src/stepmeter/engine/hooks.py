"""The callbacks of one run: their overridden hooks, found once, and their saved state."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from stepmeter.engine.callback import Callback

Hook = Callable[..., Any]


class Hooks:
    def __init__(self, callbacks: Sequence[Callback], warn: Callable[[str], None]) -> None:
        self._callbacks = callbacks
        self._warn = warn
        self._switched_off: set[int] = set()
        self.epoch_begin = self._find("on_epoch_begin")
        self.step_begin = self._find("on_step_begin")
        self.passive_step_end = self._find("on_step_end", [c for c in callbacks if c.passive])
        self.step_end = self._find("on_step_end", [c for c in callbacks if not c.passive])
        self.validation_begin = self._find("on_validation_begin")
        self.validation_batches_end = self._find("on_validation_batches_end")
        self.validation = self._find("on_validation")
        self.epoch_end = self._find("on_epoch_end")
        self.train_end: list[Hook] = []
        self.scalars = self._find("on_scalars")
        self.event = self._find("on_event")
        self.refresh = self._find("on_refresh")
        self.batch_begin = self._find("on_batch_begin")
        self.batch_outputs = self._find("on_batch_outputs")
        self.before_update = self._find("on_before_update")
        self.after_update = self._find("on_after_update")
        self.save = self._find("save_if_due")
        self.validators = [c for c in callbacks if _overrides(c, "validation_due")]

    def begin(self, run: object) -> None:
        """If one refuses to begin, only the callbacks before it are told of the end."""
        for callback in self._callbacks:
            earlier = set(vars(callback))
            for hook in self._find("on_train_begin", [callback]):
                hook(run)
            if any(c.__module__.startswith("stepmeter.") for c in type(callback).__mro__):
                # What a built-in callback sets up here, such as an open file, is the run's.
                added = vars(callback).keys() - earlier
                callback._of_one_run |= {name for name in added if name.startswith("_")}
            self.train_end += self._find("on_train_end", [callback])

    def state_dict(self) -> dict[str, dict[str, Any]]:
        states = {key: callback.state_dict() for key, callback in self._by_key().items()}
        return copy.deepcopy({key: state for key, state in states.items() if state})

    def load_state_dict(self, states: dict[str, dict[str, Any]]) -> None:
        """Callbacks without a saved state go back to their first one, so they can be reused."""
        for key, callback in self._by_key().items():
            first = vars(callback).setdefault("_first_state", copy.deepcopy(callback.state_dict()))
            if state := states.get(key, first):
                callback.load_state_dict(copy.deepcopy(state))

    def _by_key(self) -> dict[str, Callback]:
        seen: Counter[str] = Counter()
        keyed = {}
        for callback in self._callbacks:
            name = type(callback).__name__
            seen[name] += 1
            keyed[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
        return keyed

    def _find(self, name: str, among: Sequence[Callback] | None = None) -> list[Hook]:
        return [
            partial(self._guarded, callback, getattr(callback, name))
            if callback.optional
            else getattr(callback, name)
            for callback in (self._callbacks if among is None else among)
            if _overrides(callback, name)
        ]

    def _guarded(self, callback: Callback, hook: Hook, *args: Any) -> None:
        # A callback that was switched off must still get to release what it holds.
        if id(callback) in self._switched_off and hook != callback.on_train_end:
            return
        try:
            hook(*args)
        except Exception as error:
            if id(callback) not in self._switched_off:
                self._switched_off.add(id(callback))
                self._warn(f"{type(callback).__name__} failed and is switched off: {error!r}")


def _overrides(callback: Callback, name: str) -> bool:
    return getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name)
