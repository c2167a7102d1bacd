"""Messages between the ranks' writer threads, through the store that torch.distributed has.

A process group of their own would need gloo to be set up for the cluster's network, and its
collectives would confuse the flight recorder's account of a hang.
"""

import os
import pickle
import threading
import time
from typing import Any

from stepmeter.engine.rank_store import connect_to_store
from stepmeter.engine.ranks import Ranks

PIECE_BYTES = 4 << 20
"""The store refuses a value of more than 8 MiB."""
_PATIENCE_SECONDS = 1800.0
# Inside the 30 seconds that launchers leave a rank after another has died.
_CLOSING_SECONDS = 20.0
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.0005, 0.05


class Channel:
    """Create it on all ranks. Messages from one rank to another arrive in order."""

    def __init__(self, ranks: Ranks) -> None:
        self.rank, self.world_size = ranks.rank, ranks.world_size
        self._launch = ranks.on_first(lambda: os.urandom(8).hex())
        self._store = connect_to_store() if self.world_size > 1 else None
        self._closed = threading.Event()
        self._save = 0

    def begin(self) -> None:
        """Start a save's messages, on all ranks. Unread messages of earlier saves are ignored."""
        self._save += 1
        self._began = time.monotonic()
        self._counts: dict[tuple[int, int], int] = {}

    def close(self) -> None:
        """Shorten the timeout, because training has ended and a rank may have died."""
        self._closed.set()

    def send(self, to: int, message: object) -> None:
        assert self._store is not None
        content = pickle.dumps(message)
        for start in range(0, len(content), PIECE_BYTES):
            has_more = start + PIECE_BYTES < len(content)
            piece = bytes([has_more]) + content[start : start + PIECE_BYTES]
            self._store.set(self._next_key(self.rank, to), piece)

    def receive(self, sender: int) -> Any:
        pieces, has_more = [], True
        while has_more:
            piece = self._take(self._next_key(sender, self.rank), sender)
            has_more = bool(piece[0])
            pieces.append(piece[1:])
        return pickle.loads(b"".join(pieces))

    def _next_key(self, sender: int, to: int) -> str:
        count = self._counts[sender, to] = self._counts.get((sender, to), 0) + 1
        return f"stepmeter/save/{self._launch}/{self._save}/{sender}/{to}/{count}"

    def _take(self, key: str, sender: int) -> bytes:
        """Poll for `key`. A blocking read could not be interrupted and may hold a shared client."""
        assert self._store is not None
        since = time.monotonic()
        while not self._store.check([key]):
            waited = time.monotonic() - since
            # A living rank takes about as long to write as this one has.
            closing = _CLOSING_SECONDS + 2 * (since - self._began)
            if waited > (closing if self._closed.is_set() else _PATIENCE_SECONDS):
                raise TimeoutError(f"rank {sender} did not answer for {waited:.0f} seconds")
            time.sleep(min(_FIRST_POLL_SECONDS + waited / 10, _LONGEST_POLL_SECONDS))
        piece: bytes = self._store.get(key)
        self._store.delete_key(key)
        return piece
