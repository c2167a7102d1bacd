"""Asks the other ranks where they are, through the c10d store. Any call can block forever."""

import os
import re
import time
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import msgspec
import torch

from stepmeter.callbacks.watchdog.blame import RankState
from stepmeter.engine.rank_store import connect_to_store

_POLL_SECONDS = 0.1
_BACKENDS_KEY = re.compile(r"(^|//)(cpu|cuda)//")


class Alarm(msgspec.Struct):
    """A rank's report of a hang. It applies to each rank that has made no progress since."""

    places: dict[int, float]
    """When each rank that answered had last checked in."""
    question: int


class Peers:
    """Exchanges messages, but only once a step is late. `name` must be new to the store."""

    def __init__(self, name: str, rank: int) -> None:
        self._name = name
        self._rank = rank
        self._answered = 0

    @cached_property
    def _connection(self) -> Any:
        return connect_to_store()

    @cached_property
    def _store(self) -> Any:
        return torch._C._distributed_c10d.PrefixStore(self._name, self._connection)

    def forget_addresses(self) -> None:
        """Delete the ranks' addresses from torchrun's store, or restarted ranks would use them."""
        store = self._connection
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and hasattr(store, "list_keys"):
            for key in filter(_BACKENDS_KEY.search, store.list_keys()):
                store.delete_key(key)

    def new_question(self) -> int:
        number: int = self._store.add("question", 1)
        return number

    def answer(self, describe: Callable[[], RankState]) -> Alarm | None:
        """Answer any new question, and give the latest alarm."""
        if (question := self._store.add("question", 0)) > self._answered:
            self._answered = question
            self.publish("state", describe(), question)
        if not self._store.check(["alarm"]):
            return None
        return msgspec.json.decode(self._store.get("alarm"), type=Alarm)

    def raise_alarm(self, alarm: Alarm) -> None:
        self._store.set("alarm", msgspec.json.encode(alarm))

    def publish(self, topic: str, state: RankState, question: int) -> None:
        state.question = question
        self._store.set(f"{topic}/{self._rank}", msgspec.json.encode(state))

    def collect(
        self, topic: str, ranks: Collection[int], question: int, seconds: float
    ) -> list[RankState]:
        """What `ranks` publish within `seconds`, in answer to this question or a later one."""
        found: dict[int, RankState] = {}
        # Counted in sleeps, so that time in which the job is suspended is left out.
        for _ in range(round(seconds / _POLL_SECONDS) + 1):
            keys = [f"{topic}/{rank}" for rank in ranks if rank not in found]
            if not self._store.check(keys):
                keys = [key for key in keys if self._store.check([key])]
            for value in self._store.multi_get(keys) if keys else ():
                if (state := msgspec.json.decode(value, type=RankState)).question >= question:
                    found[state.rank] = state
            if len(found) == len(ranks):
                break
            time.sleep(_POLL_SECONDS)
        return [found[rank] for rank in sorted(found)]
