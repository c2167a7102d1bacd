"""Tells a library's source file from the user's own."""

import functools
import sysconfig
from pathlib import Path

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


@functools.lru_cache(maxsize=1024)
def is_installed(file: str) -> bool:
    in_package = bool(_PACKAGE_FOLDERS.intersection(Path(file).parts))
    return in_package or file.startswith(sysconfig.get_path("stdlib"))
