"""Hooks that a callback needs only for a while or on some hardware, and that cost nothing else.

They are not switched off with an `optional` callback, so they guard their own work.
"""

from stepmeter.engine.hooks import Hook
from stepmeter.engine.run import Run


def attach(run: Run, name: str, hook: Hook) -> None:
    """Call `hook` first among the `run.hooks` of that name."""
    # A new list, since the old one may be in the middle of being called.
    setattr(run.hooks, name, [hook, *getattr(run.hooks, name)])


def detach(run: Run, name: str, hook: Hook) -> None:
    setattr(run.hooks, name, [each for each in getattr(run.hooks, name) if each != hook])


class WarnOnError:
    """A context in which a failure warns once, and training goes on."""

    def __init__(self, run: Run, task: str) -> None:
        self._run = run
        self._task = task
        self.failed = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self.failed:
            self.failed = True
            self._run.warn(f"{self._task} failed: {error!r}")
        return True
