"""Lets another thread see signals while the main thread is in code that runs no handler."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Collection
from functools import cache

_open: list["Wakeup"] = []
_forking = threading.local()


class Wakeup:
    """Takes over the process's wakeup fd. Make it, and `restore` it, in the main thread."""

    def __init__(self, numbers: Collection[int]) -> None:
        self.numbers = numbers
        # Sockets, because Windows can wait on nothing else.
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        _keep_from_children()
        _open.append(self)
        self._previous = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)

    def listen(self, seconds: float) -> bytes:
        """Wait up to `seconds`, and return the numbers of the signals that arrived."""
        self._reader.settimeout(seconds)
        try:
            numbers = self._reader.recv(4096).replace(b"\0", b"")
        except TimeoutError:
            return b""
        if numbers and self._previous != -1:
            # An event loop learns of its own signals this way.
            with contextlib.suppress(OSError):
                os.write(self._previous, numbers)
        return numbers

    def interrupt(self) -> None:
        """Make `listen` return."""
        with contextlib.suppress(OSError):
            self._writer.send(b"\0")

    def restore(self) -> None:
        current = signal.set_wakeup_fd(-1)
        # Someone may have taken it over from us, or closed the previous one.
        with contextlib.suppress(OSError, ValueError):
            signal.set_wakeup_fd(self._previous if current == self._writer.fileno() else current)
        _open[:] = [other for other in _open if other is not self]

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


@cache
def _keep_from_children() -> None:
    """Keep a signal to a forked child, such as a pool's SIGTERM, from looking like ours."""
    if hasattr(os, "register_at_fork") and hasattr(signal, "pthread_sigmask"):
        os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_leave)


def _block() -> None:
    """Block the signals during a fork, until the child has dropped the wakeup fd."""
    _forking.blocked = numbers = {number for wakeup in _open for number in wakeup.numbers}
    if numbers:
        numbers -= signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _unblock() -> None:
    if numbers := getattr(_forking, "blocked", ()):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _leave() -> None:
    if _open:
        _open.clear()
        signal.set_wakeup_fd(-1)
    _unblock()
