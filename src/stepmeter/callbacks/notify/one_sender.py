"""Keeps a failure that many ranks see from becoming a message from each of them."""

import contextlib
import time
from concurrent.futures import Future
from threading import Thread

import torch.distributed as dist

from stepmeter.callbacks.notify.outbox import Message, Send

HEAD_START_SECONDS = 2.0
_STORE_SECONDS = 2.0


class OneSender:
    """Rank 0 always sends. Another rank does only if it is the first, after rank 0's head start.

    The ranks count themselves in the process group's store, which works while collectives hang.
    """

    def __init__(self, send: Send, rank: int, launch: str) -> None:
        self._send = send
        self._rank = rank
        self._prefix = f"stepmeter/notify/{launch}"
        self._store = dist.distributed_c10d._get_default_store()
        self._has_claimed: set[tuple[str, str]] = set()

    def __call__(self, message: Message) -> bool:
        if self._rank == 0:
            self._count(message)
        elif (key := (message.topic, message.level)) not in self._has_claimed:
            time.sleep(HEAD_START_SECONDS)
            if not self._is_first(message):
                return True
            self._has_claimed.add(key)
        return self._send(message)

    def _is_first(self, message: Message) -> bool:
        try:
            return self._count(message).result(_STORE_SECONDS) == 1
        except TimeoutError:
            # The store's host is stopped or gone, and most often that is rank 0.
            return self._rank == 1

    def _count(self, message: Message) -> Future[int]:
        counted: Future[int] = Future()

        def add() -> None:
            with contextlib.suppress(RuntimeError):
                key = f"{self._prefix}/{message.topic}/{message.level}"
                counted.set_result(self._store.add(key, 1))

        # A store whose host is stopped blocks past any timeout.
        Thread(target=add, daemon=True).start()
        return counted
