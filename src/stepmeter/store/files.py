"""Writes a file atomically, and never through a symbolic link."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replace_file(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, link or not, if the block ends without error."""
    temporary = path.with_name(f".stepmeter-{os.urandom(8).hex()}.tmp")
    try:
        # Unlike `tempfile`, this leaves the permissions to the umask.
        with temporary.open("xb") as file:
            yield file
        temporary.replace(path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.filename == os.fspath(temporary):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


def open_output(path: Path) -> contextlib.AbstractContextManager[BinaryIO]:
    """Open an output path from the user, which may be a pipe or a stream such as `/dev/stdout`."""
    is_descriptor = path.absolute().parent in map(Path, ("/dev", "/dev/fd", "/proc/self/fd"))
    is_special = not path.is_symlink() and path.exists() and not path.is_file()
    return path.open("wb") if is_descriptor or is_special else replace_file(path)


def own_folder(path: Path) -> Path:
    """Create a folder whose name stepmeter chose, replacing a symlink of that name."""
    if path.is_symlink():
        path.unlink()
    path.mkdir(exist_ok=True)
    return path
