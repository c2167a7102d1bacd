"""Keeps a failure that many ranks see from becoming a message from each of them."""

import time
from functools import partial

from stepmeter.callbacks.notify.outbox import Message, Send
from stepmeter.engine.helper_thread import call_within
from stepmeter.engine.rank_store import connect_to_store

HEAD_START_SECONDS = 2.0
_STORE_SECONDS = 2.0
_POLL_SECONDS = 0.05


class OneSender:
    """Rank 0 always sends. Another rank waits briefly, and sends only if no rank has done so.

    The ranks count themselves in the process group's store, which works while collectives hang.
    """

    def __init__(self, send: Send, rank: int, launch: str) -> None:
        self._send = send
        self._rank = rank
        self._prefix = f"stepmeter/notify/{launch}"
        self._store = connect_to_store()
        self._claimed: set[str] = set()

    def __call__(self, message: Message) -> bool:
        key = f"{self._prefix}/{message.topic}/{message.level}"
        if self._rank == 0:
            call_within(_STORE_SECONDS, partial(self._store.add, key, 1))
        elif key not in self._claimed:
            is_first = call_within(HEAD_START_SECONDS + _STORE_SECONDS, partial(self._claim, key))
            # With no answer, the store's host is stopped or gone, and most often that is rank 0.
            if not (self._rank == 1 if is_first is None else is_first):
                return True
            self._claimed.add(key)
        return self._send(message)

    def _claim(self, key: str) -> bool:
        # Poll often, since rank 0 may exit once it has sent its message, and take the store down.
        for _ in range(round(HEAD_START_SECONDS / _POLL_SECONDS)):
            if self._store.add(key, 0):
                return False
            time.sleep(_POLL_SECONDS)
        return bool(self._store.add(key, 1) == 1)
