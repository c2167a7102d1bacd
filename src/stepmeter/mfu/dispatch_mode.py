"""A dispatch mode that is harmless also on releases of torch that cannot watch compiled code."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import torch
from torch.utils import _python_dispatch

from stepmeter.engine.patches import Patches

CAN_WATCH_COMPILED_CODE = hasattr(
    _python_dispatch, "set_is_in_mode_without_ignore_compile_internals"
)
"""If false, a function that is called under a mode stays eager forever, or is compiled again."""


class HarmlessDispatchMode(_python_dispatch.TorchDispatchMode):
    """Compiled code stays compiled, and higher-order operators such as `torch.cond` still run.

    Where torch allows it, the library kernels that compiled code calls are seen. Elsewhere the
    mode leaves the stack as a compiled function is entered, and sets `missed_compiled_code`.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.missed_compiled_code = False
        self._patches = Patches()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def is_infra_mode(cls) -> bool:
        """True on older torch, where other modes disable the compiler in all threads."""
        return not CAN_WATCH_COMPILED_CODE

    def __enter__(self) -> Self:
        if not CAN_WATCH_COMPILED_CODE:
            from torch._dynamo import eval_frame

            for operator in torch._ops._higher_order_ops.values():
                if type(self) not in operator.python_key_table:
                    operator.py_impl(type(self))(partial(_dispatch, operator))
            eval_frame.skip_code(self._on_compiler_switch.__code__)
            self._patches.wrap(eval_frame, "_callback_from_stance", self._on_compiler_switch)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        self._patches.undo()
        if self not in _python_dispatch._get_current_dispatch_mode_stack():
            _python_dispatch._push_mode(self)
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        """Push the mode in this thread too. `__enter__` would set global flags, which must nest."""
        is_new = _python_dispatch._get_current_dispatch_mode() is not self
        if is_new:
            _python_dispatch._push_mode(self)
        try:
            yield
        finally:
            if is_new and _python_dispatch._get_current_dispatch_mode() is self:
                _python_dispatch._pop_mode()

    def _on_compiler_switch(self, original: Callable[[Any], Any], callback: Any) -> Any:
        """The compiler may be on, so this calls no Python function that it would trace."""
        compiler = original(callback)
        if compiler is not None:
            self.missed_compiled_code = True
            modes = torch._C._len_torch_dispatch_stack()
            if modes and torch._C._get_dispatch_stack_at(modes - 1) is self:
                torch._C._pop_torch_dispatch_stack(None)
        return compiler


def _dispatch(operator: Any, mode: Any, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(operator, (), args, kwargs)
