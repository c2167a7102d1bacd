"""Everything that a run prints. Errors in writing to the terminal never reach the training loop."""

import contextlib
import os
import sys
from typing import Literal, TextIO, get_args

from tqdm import tqdm

from stepmeter.text import printable

Verbosity = Literal["silent", "quiet", "default", "verbose"]
VERBOSITIES: tuple[Verbosity, ...] = get_args(Verbosity)


class Console:
    """Prints above the progress bar, as much as the verbosity allows."""

    def __init__(self, verbosity: Verbosity) -> None:
        self._level = VERBOSITIES.index(verbosity)

    def shows(self, verbosity: Verbosity) -> bool:
        return self._level >= VERBOSITIES.index(verbosity)

    def print(self, text: str, verbosity: Verbosity = "default") -> None:
        """Print `text` above the bar, if the user asked for `verbosity` or more."""
        if self.shows(verbosity):
            _write(text, sys.stdout)

    def warn(self, text: str) -> None:
        if self.shows("quiet"):
            _write(f"stepmeter: {text}", sys.stderr)


def warn_unbuffered(text: str) -> None:
    """Warn from a signal handler or another thread, taking no lock that training may hold."""
    with contextlib.suppress(OSError):
        # A progress bar may have left the cursor in the middle of a line.
        os.write(2, f"\nstepmeter: {text}\n".encode())


def encodable(text: str, stream: TextIO) -> str:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    if not "·".encode(encoding, "ignore"):
        text = text.replace("·", "|")
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _write(text: str, stream: TextIO) -> None:
    lines = "\n".join(map(printable, text.split("\n")))
    try:
        tqdm.write(encodable(lines, stream), stream)
        stream.flush()
    except BrokenPipeError:
        _discard(stream)
    except (OSError, ValueError):
        pass


def _discard(stream: TextIO) -> None:
    """Redirect a broken pipe to the null device, or its buffered text would fail at exit."""
    with contextlib.suppress(OSError, ValueError):
        sink = os.open(os.devnull, os.O_WRONLY)
        os.dup2(sink, stream.fileno())
        os.close(sink)
