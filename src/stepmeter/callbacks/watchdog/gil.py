"""Starts the process that notices when one thread holds the GIL, so that none of ours can run.

faulthandler's timer would need no extra process. But Python has only one such timer, which scripts
and pytest use too, and it fires as soon as a suspended job is continued.
"""

import contextlib
import ctypes
import faulthandler
import functools
import os
import signal
import struct
import subprocess
import sys
import uuid
from pathlib import Path

from stepmeter.callbacks.watchdog import gil_process
from stepmeter.records.types import Activity

_SIGEV_THREAD = 2
IS_SUPPORTED = sys.platform == "linux" and not hasattr(sys, "frozen")
_free_signals = list(range(signal.SIGRTMIN, signal.SIGRTMAX - 2)) if IS_SUPPORTED else []
"""Runs can overlap, such as in threads, and each needs a real-time signal of its own."""


class GilWatch:
    """The process reports a hang if `beat` is not called again within the limit that it gave."""

    def __init__(self, options: dict[str, object]) -> None:
        """`options` are those of `gil_report.Rank` that only the run knows."""
        self.thread_id = os.getpid()
        """The native id of a thread that the signal for the stacks may interrupt."""
        with contextlib.ExitStack() as stack:
            dump = os.memfd_create("stepmeter-stacks")
            stack.callback(os.close, dump)
            if (queue := _exit_queue() if options["action"] == "exit" else -1) >= 0:
                stack.callback(os.close, queue)
            number = _free_signals.pop()
            stack.callback(_free_signals.append, number)
            faulthandler.register(number, dump)
            stack.callback(faulthandler.unregister, number)
            heard, self._beats = os.pipe()
            # Keep the read end open, or a beat after the child's death would raise SIGPIPE.
            stack.callback(os.close, heard)
            stack.callback(os.close, self._beats)
            os.set_blocking(self._beats, False)
            options = {**options, "dump": dump, "dump_signal": number, "queue": queue}
            search_path = [str(Path(__file__).parents[3]), *map(str, sys.path)]
            arguments = [str(os.getpid()), ascii(options), ascii(search_path)]
            process = subprocess.Popen(
                # Not `-I`, since some installations need PYTHONHOME.
                [sys.executable, "-P", "-S", gil_process.__file__, *arguments],
                stdin=heard,
                stdout=subprocess.DEVNULL,
                pass_fds=[each for each in (dump, queue) if each >= 0],
                # Ctrl-C must reach only the training script.
                start_new_session=True,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            self.close = stack.pop_all().close

    def beat(self, limit: float, activity: Activity) -> None:
        with contextlib.suppress(OSError):
            line = f"{limit} {self.thread_id} {activity.step} {activity.part}\n"
            os.write(self._beats, line.encode())


@functools.cache
def _first_listener() -> int:
    return os.getpid()


def _exit_queue() -> int:
    """A message queue that ends this process with status 1, without the GIL; -1 if there is none.

    A signal could kill the process, but not give it an exit status.
    """
    # A fork shares glibc's socket for these notices, so the parent could exit in the child's place.
    if _first_listener() != os.getpid():
        return -1
    libc, name = ctypes.CDLL("librt.so.1"), f"/stepmeter-{uuid.uuid4().hex}".encode()
    one_byte = (ctypes.c_long * 8)(0, 1, 1)
    queue: int = libc.mq_open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, one_byte)
    libc.mq_unlink(name)
    end = ctypes.cast(libc._exit, ctypes.c_void_p).value
    # A `struct sigevent`: call `_exit(1)` in a new thread.
    libc.mq_notify(queue, struct.pack("PiiPP48x", 1, 0, _SIGEV_THREAD, end, 0))
    return queue
