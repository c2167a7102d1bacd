"""Lets loaders' workers outlive a signal that is sent to the whole job.

The step that ends in a save needs its batches, and so does any validation before the save.
Only torch's `DataLoader` is patched: the script's other processes start as they always do.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from ctypes import c_bool
from functools import cache, partial
from multiprocessing import connection, parent_process, resource_tracker
from multiprocessing.sharedctypes import RawValue
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _BaseDataLoaderIter

from stepmeter.engine.patches import Patches, require


class Workers:
    """Covers the workers that are started from now until `patches` are undone."""

    def __init__(self, numbers: Collection[int], patches: Patches) -> None:
        self._numbers = numbers
        self._trainer_id = os.getpid()
        self._shielded = _flag_of(self._trainer_id)
        # Windows has no signal masks, and sends no signal to a whole job.
        if hasattr(signal, "pthread_sigmask"):
            stock = require(DataLoader, "multiprocessing_context")
            getter = partial(self._context_of, stock.fget)
            patches.set(DataLoader, "multiprocessing_context", stock.getter(getter))

    def shield(self, shielded: bool) -> None:
        """Set whether workers ignore SIGTERM. Python needs SIGTERM to end them when it exits."""
        self._shielded.value = shielded

    def _context_of(self, original: Callable[[Any], Any], loader: Any) -> Any:
        """Return our multiprocessing context to a loader's iterator, and the original to others.

        A trainer that rebuilds a loader would otherwise keep ours permanently.
        """
        context, caller = original(loader), sys._getframe(1)
        is_iterator = caller.f_code.co_name == "__init__" and isinstance(
            caller.f_locals.get("self"), _BaseDataLoaderIter
        )
        # A process that the script forked inherits the patch, but must be able to end its workers.
        if not is_iterator or os.getpid() != self._trainer_id:
            return context
        context = context or torch.multiprocessing
        if context.get_start_method() != "fork":
            # Start the resource tracker with the signals blocked. The queues would start it
            # unprotected, and its death would fill the output with errors.
            with self._blocked():
                resource_tracker.ensure_running()
        return _Context(context, partial(self._make_process, context))

    def _make_process(self, context: Any, target: Callable[..., None], **options: Any) -> Any:
        process = context.Process(target=partial(self._work, target), **options)
        launch = require(process, "_Popen")
        if context.get_start_method() == "forkserver":
            launch = _own_fork_server(self._trainer_id)
        process._Popen = partial(self._launch, launch)
        return process

    def _launch(self, launch: Callable[[Any], Any], process: Any) -> Any:
        """Start a worker with the signals blocked.

        A worker that is not forked takes seconds to import torch, and has no handler until then.
        """
        del process._Popen
        with self._blocked():
            return launch(process)

    @contextlib.contextmanager
    def _blocked(self) -> Iterator[None]:
        """A process that is started in here gets the signals only once it unblocks them."""
        before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _work(self, loop: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        Patches().wrap(signal_handling, "_set_worker_signal_handlers", self._begin_in_worker)
        loop(*args, **kwargs)

    def _begin_in_worker(self, original: Callable[[], None]) -> None:
        original()
        if (parent := parent_process()) is None or parent.pid != self._trainer_id:
            return
        heard, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        for number in self._numbers:
            signal.signal(number, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._numbers)
        # Python runs no handler while a worker is stuck in a library, so a thread listens too.
        threading.Thread(target=self._listen, args=(heard, parent.sentinel), daemon=True).start()

    def _listen(self, heard: int, parents_end: int) -> None:
        while parents_end not in connection.wait([heard, parents_end]):
            self._handle(os.read(heard, 1)[0], None)
        # The training process has died, so exit. Nothing else would end this worker, since torch
        # notices only a later change of its parent's id.
        os._exit(0)

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGTERM and not self._shielded.value:
            os._exit(0)


class _Context:
    """A multiprocessing context with another `Process`."""

    def __init__(self, context: Any, make_process: Callable[..., Any]) -> None:
        self._context = context
        self.Process = make_process

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


@cache
def _flag_of(process_id: int) -> Any:
    """Return the shared shield flag. It is per process, since persistent workers outlast a run."""
    return RawValue(c_bool)


@cache
def _own_fork_server(process_id: int) -> Callable[[Any], Any]:
    """Return a `Popen` that uses a separate fork server, in which the signals stay blocked.

    Workers die with their fork server, so it must survive the signal. Blocking the signals in
    Python's own fork server would pass the block on to the script's other processes.
    """
    # Windows cannot import these.
    from multiprocessing import forkserver, popen_forkserver

    server = forkserver.ForkServer()
    server.set_forkserver_preload(require(require(forkserver, "_forkserver"), "_preload_modules"))
    ours = SimpleNamespace(**vars(forkserver))
    ours.connect_to_new_process = server.connect_to_new_process

    class Popen(popen_forkserver.Popen):
        # Python's own method takes no server as an argument, but looks it up in its globals.
        _launch = FunctionType(
            require(popen_forkserver.Popen, "_launch").__code__,
            vars(popen_forkserver) | {"forkserver": ours},
        )

    return Popen
