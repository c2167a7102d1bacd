"""A thread's stack as plain values, and which of its lines are the user's own."""

import os
import threading
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from stepmeter.engine.frames import current_frames, frames_from, frames_of
from stepmeter.store.installed import is_installed

# These packages are never the user's code, even when they are installed from a checkout.
FRAMEWORKS = {"stepmeter", "torch", "lightning", "pytorch_lightning", "lightning_fabric"}
FRAMEWORKS |= {"transformers", "accelerate", "trl", "peft", "deepspeed", "sentence_transformers"}


class Line(NamedTuple):
    """One frame of a stack."""

    module: str
    file: str
    number: int
    function: str = ""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_users(self) -> bool:
        # Generated code, such as a dataclass's methods, has no file.
        is_generated = self.file.startswith("<") and self.module != "__main__"
        return not (self.package in FRAMEWORKS or is_generated or is_installed(self.file))

    @property
    def place(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    def __str__(self) -> str:
        return self.place if self.is_users else f"{self.package}/{self.place}"


Stack = tuple[Line, ...]
"""The innermost line first."""


def stack_of(frame: FrameType) -> Stack:
    return tuple(map(_line_of, frames_from(frame)))


def thread_stack(thread: int) -> Stack:
    return tuple(map(_line_of, frames_of(thread)))


def all_stacks() -> dict[int, Stack]:
    own = threading.get_ident()
    others = {thread: stack_of(frame) for thread, frame in current_frames().items()}
    return others | {own: thread_stack(own)}


def passes_through(stack: Stack, *paths: str) -> bool:
    """Whether a line's file has one of `paths` in its name."""
    return any(path in line.file.replace(os.sep, "/") for line in stack for path in paths)


def _line_of(frame: FrameType) -> Line:
    module, code = str(frame.f_globals.get("__name__")), frame.f_code
    return Line(module, code.co_filename, frame.f_lineno or 0, code.co_name)
