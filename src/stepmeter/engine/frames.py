"""The frames that threads are running. Nothing else may call `sys._current_frames`."""

import gc
import operator
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


def current_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread but the caller's."""
    frames: dict[int, FrameType]
    if gc.isenabled():
        # In Python 3.11, a garbage collection within this call can deadlock the process. The three
        # calls are one bytecode, so no other thread or fork finds the collector switched off.
        calls: Any = (gc.disable, sys._current_frames, gc.enable)
        _, frames, _ = map(operator.call, calls)
    else:
        frames = sys._current_frames()
    # The calling thread's frame would form a reference cycle that keeps training's frames, and
    # their tensors, alive.
    del frames[threading.get_ident()]
    return frames


def frames_of(thread: int) -> Iterator[FrameType]:
    """Yield the stack frames of a thread, the innermost first."""
    frame = sys._getframe(1) if thread == threading.get_ident() else current_frames().get(thread)
    while frame is not None:
        yield frame
        frame = frame.f_back
