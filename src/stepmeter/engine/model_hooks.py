"""Forward hooks that are left out of every copy or pickle of the model."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn


class HiddenHook:
    """Calls `hook(module, args, kwargs, output)` between `place` and `remove`.

    With `before`, it is called ahead of the module's forward pass, and without the output.
    """

    def __init__(
        self,
        module: nn.Module,
        hook: Callable[..., None],
        first: bool = False,
        before: bool = False,
    ) -> None:
        self._first = first
        # Torch numbers its own hooks upwards from 0.
        self._key = -id(self)
        self._tables: Any = (module._forward_hooks, module._forward_hooks_with_kwargs)
        if before:
            self._tables = (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs)
        self._entries = [
            (table, entry, partial(_without_hidden, table))
            for table, entry in zip(self._tables, (hook, True), strict=True)
        ]

    def place(self) -> None:
        key = self._key
        for table, entry, reducer in self._entries:
            table[key] = entry
            table.move_to_end(key, not self._first)
            # `deepcopy` and `pickle` both look up `__reduce_ex__` on the hook dict itself.
            table.__reduce_ex__ = reducer

    def remove(self) -> None:
        for table in self._tables:
            if table.pop(self._key, None) and (not table or min(table) >= 0):
                # Ctrl-C may have cut `place` short.
                vars(table).pop("__reduce_ex__", None)


class OutputHook:
    """Calls `listener(args, kwargs, outputs)` after each call of a model, unless it is scripted."""

    def __init__(self, model: nn.Module, listener: Callable[[Any, Any, Any], None]) -> None:
        self.model = model
        self._listener = listener
        scripted = isinstance(model, torch.jit.ScriptModule)
        self._hook = None if scripted else HiddenHook(model, self._hear)
        self._compiled: Any = None

    def place(self) -> None:
        if (compiled := self.model._compiled_call_impl) is not None:
            # After `model.compile()` a hook would be traced into the graph, and break it.
            # Torch leaves this attribute out of copies.
            self._compiled = compiled
            self.model._compiled_call_impl = self._call_compiled
        elif self._hook is not None:
            self._hook.place()

    def remove(self) -> None:
        if self.model._compiled_call_impl == self._call_compiled:
            self.model._compiled_call_impl = self._compiled
        elif self._hook is not None:
            self._hook.remove()

    def _hear(self, module: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        self._listener(args, kwargs, outputs)

    def _call_compiled(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self._compiled(*args, **kwargs)
        self._listener(args, kwargs, outputs)
        return outputs


def _without_hidden(table: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter([item for item in table.items() if item[0] >= 0])
