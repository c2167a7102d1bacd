"""Sends messages to one service from a thread, with retries and a limit on repeats."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

QUIET_SECONDS = 600.0
"""The wait after a topic's first messages. It doubles with each further message."""
RETRY_SECONDS = (1.0, 5.0, 30.0, 120.0, 600.0)
LAST_WAIT_SECONDS = 10.0
"""For how long the end of a run waits for its messages."""
# How many messages a topic may send before its rate limit starts: a hang, and its recovery.
_UNLIMITED_MESSAGES = {"hang": 2}
_LONGEST_QUIET_SECONDS = 6 * 3600.0


Level = Literal["info", "success", "warning", "failure"]


class Message(NamedTuple):
    topic: str
    level: Level
    title: str
    body: str


Send = Callable[[Message], bool]
"""Returns whether the message was delivered."""


@dataclass
class _Topic:
    waiting: Message | None = None
    replaced: int = 0
    sent: int = 0
    failures: int = 0
    not_before: float = 0.0


class Outbox:
    """Queues the newest message of each topic, and sends it when the rate limit allows.

    A message is never dropped for being a repeat, since the latest hang may be the one that lasts.
    """

    def __init__(self, send: Send, on_failure: Callable[[], None]) -> None:
        self._send = send
        self._on_failure = on_failure
        self._topics: dict[str, _Topic] = {}
        self._changed = threading.Condition()
        self._is_closing = False
        self._thread = threading.Thread(target=self._serve, name="stepmeter-notify", daemon=True)
        self._thread.start()

    def put(self, message: Message) -> None:
        """Queue a message. This is thread-safe, and never waits for the network."""
        with self._changed:
            topic = self._topics.setdefault(message.topic, _Topic())
            topic.replaced += topic.waiting is not None
            topic.waiting = message
            self._changed.notify()

    def close(self) -> None:
        """Send all waiting messages, ignoring the rate limit, and then end the thread."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()

    def wait(self, seconds: float) -> None:
        """After `close`, wait up to `seconds` for the messages. A timeout counts as a failure."""
        self._thread.join(max(seconds, 0))
        if self._thread.is_alive():
            self._on_failure()

    def _serve(self) -> None:
        while (taken := self._take()) is not None:
            topic, message, replaced = taken
            more = f"\n{replaced:,} more like this came since the last message." * bool(replaced)
            if self._try(message._replace(body=message.body + more)):
                self._note_sent(topic, message)
            else:
                self._note_failure(topic, message, replaced)

    def _take(self) -> tuple[_Topic, Message, int] | None:
        with self._changed:
            while True:
                now = time.monotonic()
                waiting = [topic for topic in self._topics.values() if topic.waiting]
                for topic in waiting:
                    if (topic.not_before <= now or self._is_closing) and (message := topic.waiting):
                        replaced, topic.waiting, topic.replaced = topic.replaced, None, 0
                        return topic, message, replaced
                if self._is_closing:
                    return None
                self._changed.wait(min((each.not_before - now for each in waiting), default=None))

    def _try(self, message: Message) -> bool:
        try:
            return self._send(message)
        except Exception:
            return False

    def _note_sent(self, topic: _Topic, message: Message) -> None:
        topic.sent, topic.failures = topic.sent + 1, 0
        if (repeats := topic.sent - _UNLIMITED_MESSAGES.get(message.topic, 1)) >= 0:
            quiet = min(QUIET_SECONDS * 2 ** min(repeats, 16), _LONGEST_QUIET_SECONDS)
            topic.not_before = time.monotonic() + quiet

    def _note_failure(self, topic: _Topic, message: Message, replaced: int) -> None:
        # The run's last message is tried twice, without a wait in between.
        is_given_up = self._is_closing and topic.failures > 0
        if is_given_up or not self._is_closing:
            self._on_failure()
        with self._changed:
            delay = RETRY_SECONDS[min(topic.failures, len(RETRY_SECONDS) - 1)]
            topic.failures, topic.not_before = topic.failures + 1, time.monotonic() + delay
            if not is_given_up:
                topic.replaced += replaced + (topic.waiting is not None)
                topic.waiting = topic.waiting or message
