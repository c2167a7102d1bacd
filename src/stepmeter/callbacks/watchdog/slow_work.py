"""Recognises work that takes long without being stuck, by its stack or by the bytes it moves."""

import contextlib
from collections import deque

import psutil

from stepmeter.callbacks.stacks import Stack, passes_through
from stepmeter.callbacks.watchdog import limits

# Where pdb and its subclasses wait for a command, and where VS Code and PyCharm do.
_BREAKPOINTS = ("_cmdloop", "do_wait_suspend")
# A backward pass is compiled in autograd's thread, so these count in any thread.
_COMPILERS = (
    "torch/_dynamo/convert_frame.py",
    "torch/_inductor/compile_fx.py",
    "torch/_inductor/async_compile.py",
    "torch/_inductor/runtime/benchmarking.py",
    "torch/utils/cpp_extension.py",
    "triton/compiler/",
    "triton/testing.py",
)
_TRANSFERS = ("/huggingface_hub/", "/transformers/utils/hub.py")
# A resume that goes through the used batches again, and waits that have limits of their own.
_OWN_WORK = (
    "stepmeter/checkpoint/replay.py",
    "stepmeter/checkpoint/mirror/",
    "stepmeter/callbacks/notify/",
    "stepmeter/store/log.py",
)
_KNOWN_WORK_SECONDS = 3600.0
_LEAST_BYTES = 1 << 20
# A loop that polls or spins shows fewer lines than this.
_LEAST_STACKS = 4
_SAMPLES = 10


class SlowWork:
    """Samples one process while its training thread makes no progress."""

    def __init__(self, pid: int, training_thread: int, has_fixed_limit: bool) -> None:
        self._pid = pid
        self._thread = training_thread
        self._has_fixed_limit = has_fixed_limit
        self._stacks: deque[Stack] = deque(maxlen=_SAMPLES)
        self._bytes: int | None = None

    def explains(self, stacks: dict[int, Stack], seconds: float) -> bool:
        """Whether this sample explains why there has been no progress for `seconds`."""
        stack = stacks.get(self._thread, ())
        if any(frame.function in _BREAKPOINTS for frame in stack):
            return True
        compiles = any(passes_through(each, *_COMPILERS) for each in stacks.values())
        ends = any(frame.function == "_deliver_after_error" for frame in stack)
        if compiles or ends or passes_through(stack, *_TRANSFERS, *_OWN_WORK):
            return seconds < _KNOWN_WORK_SECONDS
        return self._is_busy(stack) and seconds < limits.FIRST_TIME_SECONDS

    def _is_busy(self, stack: Stack) -> bool:
        if self._has_fixed_limit:
            return False
        self._stacks.append(stack)
        before, self._bytes = self._bytes, self._moved_bytes()
        moves_data = before is not None and self._bytes - before >= _LEAST_BYTES
        return moves_data or len(set(self._stacks)) >= _LEAST_STACKS

    def _moved_bytes(self) -> int:
        # Only Linux has these I/O counters.
        with contextlib.suppress(AttributeError, psutil.Error):
            counters = psutil.Process(self._pid).io_counters()
            return counters.read_chars + counters.write_chars
        return 0
