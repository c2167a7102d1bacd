"""Detects each operation that makes the host wait for a GPU, and prints nothing."""

import contextlib
import re
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from stepmeter.engine.patches import Patches

_SYNC = "called a synchronizing"
_NOTICE = "Synchronization debug mode is a prototype"
_OFF, _WARN = 0, 1
_FILTERS_CHANGED = (
    "_filters_mutated_lock_held" if sys.version_info >= (3, 14) else "_filters_mutated"
)
# The debug mode does not report a wait for the whole device.
_DEVICE_SYNCS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")


class SyncWatch:
    """Between `start` and `stop`, `on_sync` gets the frame of each sync, in that sync's thread.

    Torch's debug mode reports a sync as a warning. This object is the message pattern of an
    `ignore` filter, which stays first in the list. So it sees every such warning, and no filter,
    `showwarning` or `catch_warnings` of the script does. Python's record of the warnings that it
    has shown stays valid, because the list is changed in place.
    """

    pattern = f"{_SYNC}|{_NOTICE}"

    def __init__(self, on_sync: Callable[[FrameType], None]) -> None:
        self._on_sync = on_sync
        self._filter: Any = ("ignore", self, UserWarning, None, 0)
        self._undo = contextlib.ExitStack()
        self._is_on = False

    def start(self) -> bool:
        """Start watching, or return False if the script uses the sync debug mode itself."""
        self._is_on = True
        self._undo.callback(self._remove_filter, warnings.filters)
        self._put_filter_first()
        if torch.cuda.get_sync_debug_mode() != _OFF:
            self.stop()
            return False
        self._undo.callback((patches := Patches()).undo)
        patches.wrap(warnings, _FILTERS_CHANGED, self._filters_changed)
        for name in _DEVICE_SYNCS:
            patches.wrap(torch._C, name, self._synchronize)
        self._undo.callback(_switch_off)
        torch.cuda.set_sync_debug_mode(_WARN)
        return True

    def stop(self) -> None:
        self._undo.close()

    # The compiler would otherwise trace these, when they are called from a compiled function.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def match(self, text: str) -> bool:
        if self._is_on and text.startswith(_SYNC):
            self._on_sync(sys._getframe(1))
        return self._is_on and text.startswith((_SYNC, _NOTICE))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _filters_changed(self, original: Callable[[], None]) -> None:
        self._put_filter_first()
        original()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _synchronize(self, original: Callable[..., Any], *args: Any) -> None:
        original(*args)
        self._on_sync(sys._getframe(1))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain regex, since some libraries send the warning filters to workers."""
        return re.compile, (self.pattern,)

    def _put_filter_first(self) -> None:
        filters: Any = warnings.filters
        filters[:] = [self._filter, *(each for each in filters if each is not self._filter)]

    def _remove_filter(self, at_start: Any) -> None:
        self._is_on = False
        current: Any = warnings.filters
        for filters in (at_start, current):
            filters[:] = [each for each in filters if each is not self._filter]


def _switch_off() -> None:
    if torch.cuda.get_sync_debug_mode() == _WARN:
        torch.cuda.set_sync_debug_mode(_OFF)
