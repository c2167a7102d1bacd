"""A thread's stack as plain values, and which of its lines are the user's own."""

import functools
import sysconfig
import traceback
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
# These may be installed from a checkout, outside those folders.
FRAMEWORKS = {"stepmeter", "torch", "lightning", "pytorch_lightning", "lightning_fabric"}
FRAMEWORKS |= {"transformers", "accelerate", "trl", "peft", "deepspeed", "sentence_transformers"}


class Line(NamedTuple):
    """One frame of a stack."""

    module: str
    file: str
    number: int

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_users(self) -> bool:
        # Generated code, such as a dataclass's methods, has no file.
        is_generated = self.file.startswith("<") and self.module != "__main__"
        return not (self.package in FRAMEWORKS or is_generated or _is_installed(self.file))

    @property
    def place(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    def __str__(self) -> str:
        return self.place if self.is_users else f"{self.package}/{self.place}"


Stack = tuple[Line, ...]
"""The innermost line first."""


def stack_of(frame: FrameType) -> Stack:
    return tuple(
        Line(str(each.f_globals.get("__name__")), each.f_code.co_filename, number or 0)
        for each, number in traceback.walk_stack(frame)
    )


@functools.lru_cache(maxsize=1024)
def _is_installed(file: str) -> bool:
    in_package = bool(_PACKAGE_FOLDERS.intersection(Path(file).parts))
    return in_package or file.startswith(sysconfig.get_path("stdlib"))
