"""The frames that threads are running. Nothing else may read another thread's frames."""

import gc
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")


def current_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread but the caller's."""
    frames = _without_collection(sys._current_frames)
    # The calling thread's frame would form a reference cycle that keeps training's frames, and
    # their tensors, alive.
    del frames[threading.get_ident()]
    return frames


def frames_of(thread: int) -> Iterator[FrameType]:
    """Yield the stack frames of a thread, the innermost first."""
    frame = sys._getframe(1) if thread == threading.get_ident() else current_frames().get(thread)
    yield from frames_from(frame)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers."""
    while frame is not None:
        yield frame
        frame = _without_collection(partial(getattr, frame, "f_back"))


def locals_of(frame: FrameType) -> dict[str, Any]:
    variables: dict[str, Any] = _without_collection(partial(getattr, frame, "f_locals"))
    return variables


def _without_collection(builtin: Callable[[], T]) -> T:
    """In Python 3.11, making an object for a frame can start a garbage collection.

    Its finalizers can let the frame's thread run on, which deadlocks or crashes the process.
    """
    if not gc.isenabled():
        return builtin()
    # The three calls are one bytecode, so no other thread or fork finds the collector switched off.
    calls: Any = (gc.disable, builtin, gc.enable)
    result: T
    _, result, _ = map(operator.call, calls)
    return result
