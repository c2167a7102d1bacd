"""Threads' stacks as plain values. They hold no source text, which could contain a secret."""

import os
import re
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_LIBRARIES = (
    str(Path(os.__file__).parent) + os.sep,
    str(Path(__file__).parents[2]) + os.sep,
    "<frozen ",
)
_DUMPED_THREAD = re.compile(r"(?:Current t|T)hread (0x[0-9a-f]+)")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def is_users(self) -> bool:
        return not (self.file.startswith(_LIBRARIES) or f"-packages{os.sep}" in self.file)

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


Stack = list[Frame]
"""The innermost frame first."""


def live_frames(thread: int) -> list[FrameType]:
    frames, frame = [], sys._current_frames().get(thread)
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def stack_of(thread: int) -> Stack:
    return [
        Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
        for frame in live_frames(thread)
    ]


def all_stacks() -> dict[int, Stack]:
    return {thread: stack_of(thread) for thread in sys._current_frames()}


def parse_dump(dump: str) -> dict[int, Stack]:
    """Each thread's stack in what faulthandler wrote."""
    stacks: dict[int, Stack] = {}
    stack: Stack = []
    for line in dump.splitlines():
        if thread := _DUMPED_THREAD.match(line):
            stack = stacks[int(thread[1], 16)] = []
        elif frame := _DUMPED_FRAME.fullmatch(line):
            stack.append(Frame(frame[1], int(frame[2]), frame[3]))
    return stacks


def passes_through(stack: Stack, *paths: str) -> bool:
    """Whether a frame's file has one of `paths` in its name."""
    return any(path in frame.file.replace(os.sep, "/") for frame in stack for path in paths)


def place(stack: Stack) -> str:
    """The user's innermost line, and the library's line below it."""
    if not stack:
        return "no line of Python"
    users = next((frame for frame in stack if frame.is_users), stack[0])
    return str(users) if users is stack[0] else f"{users} (inside {stack[0]})"


def stacks_text(stacks: dict[int, Stack], training_thread: int) -> list[str]:
    """The training thread comes first, and each stack reads like a traceback."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    lines = []
    for thread in sorted(stacks, key=lambda each: each != training_thread):
        title = (
            "Training thread"
            if thread == training_thread
            else f"Thread {names.get(thread, thread)}"
        )
        lines += ["", f"{title} (most recent call last):", *stack_text(stacks[thread])]
    return lines


def stack_text(stack: Stack) -> list[str]:
    return [f'  File "{file}", line {line}, in {name}' for file, line, name in reversed(stack)]
