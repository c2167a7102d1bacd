"""Turns an error in one of a callback's features into a warning, so that training goes on."""

from stepmeter.engine.run import Run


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
