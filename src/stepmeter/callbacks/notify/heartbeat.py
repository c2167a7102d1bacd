"""Tells a monitoring service that the run is alive, so that it can raise the alarm if not."""

import threading
from collections.abc import Callable


class Heartbeat:
    """Calls `ping` on its own thread: at once, and then every `seconds`, except in a hang."""

    def __init__(
        self, ping: Callable[[], None], seconds: float, on_failure: Callable[[], None]
    ) -> None:
        self.is_hung = False
        self._stopping = threading.Event()
        threading.Thread(
            None, self._serve, "stepmeter-heartbeat", (ping, seconds, on_failure), daemon=True
        ).start()

    def stop(self) -> None:
        self._stopping.set()

    def _serve(
        self, ping: Callable[[], None], seconds: float, on_failure: Callable[[], None]
    ) -> None:
        while True:
            try:
                if not self.is_hung:
                    ping()
            except Exception:
                on_failure()
            if self._stopping.wait(seconds):
                return
