"""Reports, from outside, a rank in which one thread holds the GIL. It needs no torch."""

import contextlib
import ctypes
import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

from stepmeter.callbacks.stacks import Stack, passes_through
from stepmeter.callbacks.watchdog.limits import FIRST_TIME_SECONDS
from stepmeter.callbacks.watchdog.messages import hang_message
from stepmeter.callbacks.watchdog.processes import kill_workers, workers_text
from stepmeter.callbacks.watchdog.slow_work import SlowWork
from stepmeter.callbacks.watchdog.stack_text import parse_dump, place, stacks_text
from stepmeter.records.hang import Hang
from stepmeter.store import hangs

_SERIALIZERS = ("stepmeter/checkpoint/writer.py", "torch/serialization.py", "/safetensors/")
_DUMP_SECONDS = 0.3
# To tell slow work from a hang takes more than one sample.
_SAMPLES = 2
_EXIT_SECONDS = 2.0


class Rank(NamedTuple):
    """The process that is watched."""

    pid: int
    rank: int
    run_dir: str
    training_thread: int
    action: str
    has_fixed_limit: bool
    speaks: bool
    exit_delay_seconds: float
    """How long the other ranks get to report before this one exits."""
    dump: int
    dump_signal: int
    queue: int


class Silence:
    """One period without a heartbeat that has lasted longer than its limit."""

    def __init__(self, rank: Rank, thread_id: int, step: int, part: str) -> None:
        self._rank = rank
        self._thread_id = thread_id
        self._step, self._part = step, part
        self._slow_work = SlowWork(rank.pid, rank.training_thread, rank.has_fixed_limit)
        self._unexplained = 0
        self._hang: Hang | None = None
        self._reported_at = self._exit_at = 0.0

    def lasts(self, seconds: float) -> None:
        rank = self._rank
        if self._hang is None:
            stacks = self._stacks()
            explained = self._slow_work.explains(stacks, seconds) or self._saves(stacks, seconds)
            self._unexplained = 0 if explained else self._unexplained + 1
            if self._unexplained < _SAMPLES:
                return
            self._hang = self._report(stacks, seconds)
            self._reported_at, self._exit_at = time.time(), seconds + rank.exit_delay_seconds
        self._hang.seconds = seconds
        if rank.rank == 0:
            hangs.write_ongoing(Path(rank.run_dir), hangs.Ongoing(self._hang, self._reported_at))
        if rank.action == "exit" and seconds >= self._exit_at:
            self._end_rank()

    def _saves(self, stacks: dict[int, Stack], seconds: float) -> bool:
        """Whether a save explains the delay. It may have begun after the last beat set a limit."""
        is_early = not self._rank.has_fixed_limit and seconds < FIRST_TIME_SECONDS
        return is_early and any(passes_through(stack, *_SERIALIZERS) for stack in stacks.values())

    def _stacks(self) -> dict[int, Stack]:
        dump = self._rank.dump
        os.ftruncate(dump, 0)
        os.lseek(dump, 0, os.SEEK_SET)
        # Linux prefers the thread that is named, so the one that holds the GIL is not interrupted.
        os.kill(self._thread_id, self._rank.dump_signal)
        time.sleep(_DUMP_SECONDS)
        return parse_dump(os.pread(dump, 1 << 24, 0).decode(errors="replace"))

    def _report(self, stacks: dict[int, Stack], seconds: float) -> Hang:
        rank = self._rank
        where = place(stacks.get(rank.training_thread, ()))
        text = f"rank {rank.rank} holds the GIL; it is at {where}"
        hang = Hang(self._step, self._part, seconds, [rank.rank], text, rank.action)
        details = [
            f"Rank {rank.rank} (pid {rank.pid}) was last seen at step {hang.step}, part "
            f"{hang.part}, up to a second before it got stuck.",
            *stacks_text(stacks, rank.training_thread),
            *workers_text(rank.pid),
            "",
        ]
        with contextlib.suppress(OSError):
            hangs.write_report(Path(rank.run_dir), rank.rank, text, "\n".join(details))
        if rank.speaks:
            with contextlib.suppress(OSError):
                status = 1 if rank.queue >= 0 else 128 + signal.SIGKILL
                message = hang_message(hang, Path(rank.run_dir), rank.rank, status)
                os.write(2, f"\nstepmeter: {message}\n".encode(errors="backslashreplace"))
        return hang

    def _end_rank(self) -> None:
        rank = self._rank
        kill_workers(rank.pid)
        if rank.queue >= 0:
            ctypes.CDLL("librt.so.1").mq_send(rank.queue, b"", 0, 0)
        for _ in range(round(_EXIT_SECONDS * 100)):
            if os.getppid() != rank.pid:
                return
            time.sleep(0.01)
        os.kill(rank.pid, signal.SIGKILL)
