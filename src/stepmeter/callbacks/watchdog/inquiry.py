"""Decides with the other ranks whether the run hangs, and who is to blame."""

import os
import socket
import time
import uuid
from pathlib import Path

from stepmeter.callbacks.stacks import passes_through, thread_stack
from stepmeter.callbacks.watchdog.blame import Blame, RankState, blame
from stepmeter.callbacks.watchdog.collectives import count_collectives, last_collectives
from stepmeter.callbacks.watchdog.diagnosis import whereabouts
from stepmeter.callbacks.watchdog.peers import Alarm, Peers
from stepmeter.callbacks.watchdog.processes import state_of
from stepmeter.callbacks.watchdog.timer import Timer
from stepmeter.engine.helper_thread import call_within
from stepmeter.engine.run import Run
from stepmeter.records.types import LAG
from stepmeter.store.hangs import reported_sentence

ANSWER_SECONDS = 4.0

_COLLECTIVES = (
    "/distributed_c10d.py",
    "stepmeter/engine/ranks.py",
    "stepmeter/engine/read_back.py",
)
_EPOCH_ENDS = ("end_epoch", "close_epoch", "_end_epoch")
_SPARE_SECONDS = 1.0
_POLL_SECONDS = 0.25


class Inquiry:
    """Queries the other ranks, with timeouts. Create it on all ranks, in the training thread."""

    def __init__(self, run: Run, timer: Timer) -> None:
        self._run = run
        self._timer = timer
        self._host = _host()
        own = (self._host, os.getpid(), uuid.uuid4().hex, run.console.shows("quiet"))
        self._hosts, self._pids, names, speaks = zip(*run.ranks.gather(own), strict=True)
        self.speaks: bool = speaks[0]
        """Whether the verbosity, which only rank 0 knows, allows for warnings."""
        self._others = [rank for rank in range(run.plan.world_size) if rank != run.rank]
        self._peers = Peers(f"stepmeter-watchdog-{names[0]}", run.rank)
        self._reported = 0

    def confirm(self) -> Alarm | None:
        """Check whether this overdue rank hangs. Return `None` if another rank is still working."""
        run, own = self._run, {self._run.rank: self._timer.standstill.activity.time}
        if not self._others:
            return Alarm(own, 0)
        question, states = self._ask()
        if any(state.needs_time for state in states):
            return None
        if len(states) == len(self._others):
            # A rank may have been caught in a collective that was about to finish.
            _, again = self._ask()
            if [state.place for state in states] != [state.place for state in again]:
                return None
        alarm = Alarm(own | {state.rank: state.place[0] for state in states}, question)
        if self._may_be_saving(alarm) or run.activity.time != own[run.rank]:
            return None
        if states:
            call_within(_SPARE_SECONDS, lambda: self._peers.raise_alarm(alarm))
        return alarm

    def answer(self) -> Alarm | None:
        """Answer the other ranks, and return the latest alarm. This blocks if the store does."""
        try:
            return self._peers.answer(self._state)
        except (RuntimeError, ValueError):
            # The store's host has gone, or the script has destroyed the process group.
            return None

    def find_suspects(self, alarm: Alarm) -> Blame:
        """Name the suspects, which may call CUDA. Every rank that answered must call this."""
        own = self._state()
        others = [rank for rank in alarm.places if rank != own.rank]

        def exchange() -> list[RankState]:
            own.groups = call_within(ANSWER_SECONDS / 2, last_collectives) or {}
            self._peers.publish("report", own, alarm.question)
            # Two ranks may have raised the alarm at once, each with its own question.
            return self._peers.collect("report", others, self._reported + 1, 2 * ANSWER_SECONDS)

        states = (call_within(3 * ANSWER_SECONDS, exchange) if others else None) or []
        self._reported = max(state.question for state in (own, *states))
        silent = set(self._others) - {state.rank for state in states}
        is_near = any(self._hosts[rank] == self._host for rank in silent)
        # A rank that holds the GIL is reported from outside, which takes a little longer.
        for _ in range(round(ANSWER_SECONDS / _POLL_SECONDS)):
            evidence = self._evidence(silent)
            if evidence or not is_near:
                break
            time.sleep(_POLL_SECONDS)
        states = sorted([own, *states], key=lambda state: state.rank)
        if not evidence and silent and not alarm.question:
            # All the ranks seem silent when the store is. Rank 0's process or launcher hosts it.
            text = "the torch.distributed store does not answer, so suspect rank 0's machine"
            return Blame([0], f"{text}; rank {own.rank} {own.where}")
        return blame(states, evidence or {rank: self._no_answer(rank) for rank in silent})

    def wait_for_others(self, alarm: Alarm, seconds: float) -> None:
        """Wait until all ranks are ready to exit, since a launcher kills all when one exits."""

        def meet() -> None:
            self._peers.publish("exit", RankState(self._run.rank, 0, ""), 0)
            self._peers.collect("exit", alarm.places, 0, seconds)

        if self._others and self._run.rank == min(alarm.places):
            call_within(ANSWER_SECONDS, self._peers.forget_addresses)
        if len(alarm.places) > 1:
            call_within(seconds, meet)
            # Rank 0 may host the store, which the others are still reading.
            time.sleep(_SPARE_SECONDS if self._run.rank == 0 else 0)

    def _ask(self) -> tuple[int, list[RankState]]:
        def ask() -> tuple[int, list[RankState]]:
            question = self._peers.new_question()
            return question, self._peers.collect("state", self._others, question, ANSWER_SECONDS)

        return call_within(ANSWER_SECONDS + _SPARE_SECONDS, ask) or (0, [])

    def _state(self) -> RankState:
        run, timer = self._run, self._timer
        activity, stack = run.activity, thread_stack(timer.training_thread)
        entered, is_waiting = count_collectives()
        is_waiting = is_waiting or passes_through(stack[:1], *_COLLECTIVES)
        return RankState(
            run.rank,
            run.step,
            whereabouts(timer.training_thread),
            has_run_out=any(frame.function in _EPOCH_ENDS for frame in stack),
            is_waiting=is_waiting,
            needs_time=timer.standstill.is_explained or not (is_waiting or timer.is_overdue),
            place=(activity.time, entered),
        )

    def _may_be_saving(self, alarm: Alarm) -> bool:
        """Whether a silent rank may be saving, since a library can hold the GIL while it writes."""
        timer, silent = self._timer, set(self._others) - alarm.places.keys()
        return (
            bool(silent)
            and timer.paused_at is not None
            and self._run.step - timer.paused_at <= LAG
            and timer.standstill.seconds < timer.limits.of("another rank's save")
            and not self._evidence(silent)
        )

    def _evidence(self, silent: set[int]) -> dict[int, str]:
        """What this machine and its disk show of the ranks that do not answer."""

        def look() -> dict[int, str]:
            return {rank: text for rank in silent if (text := self._evidence_on(rank))}

        return call_within(_SPARE_SECONDS, look) or {}

    def _evidence_on(self, rank: int) -> str | None:
        state = state_of(self._pids[rank]) if self._hosts[rank] == self._host else ""
        if state.startswith(("stopped", "dead")):
            return f"rank {rank} does not answer: its process (pid {self._pids[rank]}) is {state}"
        since = time.time() - self._timer.standstill.seconds
        found = reported_sentence(self._run.dir, rank, since)
        return found if found and found.startswith(f"rank {rank} holds the GIL") else None

    def _no_answer(self, rank: int) -> str:
        return (
            f"rank {rank} does not answer: its process (pid {self._pids[rank]} on "
            f"{self._hosts[rank][0]}) is stopped, holds the GIL or is cut off"
        )


def _host() -> tuple[str, int]:
    """The host name and PID namespace, since containers can share a name but not their PIDs."""
    namespace = Path("/proc/self/ns/pid")
    return socket.gethostname(), namespace.stat().st_ino if namespace.exists() else 0
