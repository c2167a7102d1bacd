"""Parses faulthandler's stack dumps, and formats stacks for a report, without source lines."""

import os
import re
import threading
from pathlib import Path

from stepmeter.callbacks.stacks import Line, Stack

_OUR_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"
_DUMPED_THREAD = re.compile(r"(?:Current t|T)hread (0x[0-9a-f]+)")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def parse_dump(dump: str) -> dict[int, Stack]:
    """Each thread's stack in what faulthandler wrote."""
    stacks: dict[int, list[Line]] = {}
    stack: list[Line] = []
    for line in dump.splitlines():
        if thread := _DUMPED_THREAD.match(line):
            stack = stacks[int(thread[1], 16)] = []
        elif frame := _DUMPED_FRAME.fullmatch(line):
            # The dump has no module names, so recognize stepmeter by its folder, even in a
            # checkout.
            module = "stepmeter" if frame[1].startswith(_OUR_FOLDER) else ""
            stack.append(Line(module, frame[1], int(frame[2]), frame[3]))
    return {thread: tuple(lines) for thread, lines in stacks.items()}


def place(stack: Stack) -> str:
    """The user's innermost line, and the library's line below it."""
    if not stack:
        return "no line of Python"
    users = next((frame for frame in stack if frame.is_users), stack[0])
    return users.place if users is stack[0] else f"{users.place} (inside {stack[0].place})"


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
        lines += ["", f"{title} (most recent call last):", *_traceback(stacks[thread])]
    return lines


def _traceback(stack: Stack) -> list[str]:
    return [f'  File "{file}", line {line}, in {name}' for _, file, line, name in reversed(stack)]
