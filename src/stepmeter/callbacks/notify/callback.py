"""Decides which of a run's events need an alert, and writes its text."""

import os
import socket
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from stepmeter.analysis.summary import summarize
from stepmeter.analysis.summary_text import render_summary
from stepmeter.callbacks.notify import endpoints
from stepmeter.callbacks.notify.heartbeat import Heartbeat
from stepmeter.callbacks.notify.one_sender import OneSender
from stepmeter.callbacks.notify.outbox import LAST_WAIT_SECONDS, Level, Message, Outbox, Send
from stepmeter.callbacks.summary import current_state
from stepmeter.checks import Seconds, check_seconds
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.records.types import Ending
from stepmeter.store.secrets import hide_secrets
from stepmeter.text import counted, duration, join, number, printable

Topic = Literal["end", "failure", "pause", "hang", "nan", "spike", "rollback"]
TOPICS: tuple[Topic, ...] = get_args(Topic)
URL_VARIABLE = "STEPMETER_NOTIFY_URL"

_ENDINGS: dict[str, tuple[Topic, Level]] = {
    "finished": ("end", "success"),
    "stopped": ("end", "success"),
    "paused": ("pause", "info"),
}
# These can happen to one rank alone, and leave rank 0 stuck or without the cause.
_TOPICS_OF_ANY_RANK = ("failure", "hang")


class Notify(Callback):
    """Send an alert when the run ends, fails, pauses, hangs, or has a NaN or a loss spike.

    It needs the `notify` extra. To keep a URL out of your code, write `"$NAME"`, and it is read
    from that environment variable.

    Args:
        url: Where to send alerts: an apprise URL for Slack, email or another service, a webhook
            that takes JSON, or a list of them. The default is the environment variable
            `STEPMETER_NOTIFY_URL`.
        on: The events to send an alert for, from `"end"`, `"failure"`, `"pause"`, `"hang"`,
            `"nan"`, `"spike"` and `"rollback"`.
        heartbeat: A URL to request regularly while the run is alive. A monitoring service can then
            alert you when the requests stop, such as when the machine dies.
        heartbeat_seconds: The time between two heartbeats, such as `60` or `"5m"`.
        name: The run's name in alerts. The default is its directory.

    Example:
        ```python
        def alerts():
            return sm.Notify("$SLACK_WEBHOOK", on=["failure", "hang"])
        ```
    """

    optional = True
    run_attributes = ("_outboxes", "_heartbeat", "_undelivered")

    _outboxes: Sequence[Outbox] = ()
    _heartbeat: Heartbeat | None = None

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        on: Topic | Sequence[Topic] = TOPICS,
        heartbeat: str | None = None,
        heartbeat_seconds: Seconds = 60.0,
        name: str | None = None,
    ) -> None:
        if url is None and (heartbeat is None or os.environ.get(URL_VARIABLE)):
            url = f"${URL_VARIABLE}"
        self.urls: list[str] = _listed(url)
        self.on: list[Topic] = _listed(on)
        if not self.on or any(topic not in TOPICS for topic in self.on):
            raise ValueError(f"on must name one or more of {', '.join(TOPICS)}; got {on!r}")
        if not self.urls and heartbeat is None:
            raise ValueError("Notify needs a url or a heartbeat; got an empty list")
        self.heartbeat = heartbeat
        self.heartbeat_seconds = check_seconds("heartbeat_seconds", heartbeat_seconds)
        self.name = name
        self._open_endpoints()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A spawned rank must know which URLs to redact before it logs its command line.
        endpoints.declare([*self.urls, self.heartbeat])

    def on_train_begin(self, run: Run) -> None:
        launch = run.ranks.on_first(lambda: uuid.uuid4().hex)
        sends, ping = self._open_endpoints()
        self._undelivered: dict[str, None] = {}
        if run.plan.world_size > 1:
            sends = [OneSender(send, run.rank, f"{launch}/{n}") for n, send in enumerate(sends)]
        labels = [f"a message to URL {n + 1}" for n in range(len(sends))]
        self._outboxes = [
            Outbox(send, partial(self._undelivered.setdefault, label))
            for send, label in zip(sends, labels if len(sends) != 1 else ["a message"], strict=True)
        ]
        if ping is not None and run.rank == 0:
            note_failure = partial(self._undelivered.setdefault, "a heartbeat")
            self._heartbeat = Heartbeat(ping, self.heartbeat_seconds, note_failure)
        run.add_callback(_NotifyListener(self._hear))

    def _hear(self, event: Mapping[str, Any]) -> None:
        kind, step = event["kind"], event["step"]
        if kind in ("hang", "hang_recovered") and self._heartbeat is not None:
            self._heartbeat.is_hung = kind == "hang"
        match event:
            case {"kind": "hang", "text": text}:
                self._put("hang", "failure", f"hangs at step {step}", text)
            case {"kind": "hang_recovered", "seconds": seconds}:
                text = f"Training continues after {duration(seconds)}."
                self._put("hang", "success", f"recovered at step {step}", text)
            case {"kind": "non_finite", "loss": loss}:
                self._put("nan", "failure", f"has a NaN at step {step}", f"The loss is {loss}.")
            case {"kind": "skip", "cause": "loss" | "gradient" as cause}:
                text = f"The {cause} is not finite, so the update was skipped."
                self._put("nan", "warning", f"has a NaN at step {step}", text)
            case {"kind": "spike", "name": name, "value": value, "usual": usual, "repeat": False}:
                text = f"{name} rose to {number(value)}, from about {number(usual)}."
                self._put("spike", "warning", f"has a spike at step {step}", text)
            case {"kind": "rollback", "to_step": to_step, "seconds": seconds}:
                text = f"The loss stayed high, so {duration(seconds)} of training was undone."
                self._put("rollback", "warning", f"rolled back from step {step} to {to_step}", text)
            case {"kind": "no_rollback", "reason": reason}:
                text = f"The loss stays high, and {reason}."
                self._put("rollback", "failure", f"did not roll back at step {step}", text)
            # Only now is it known whether each callback's `on_train_end` has worked.
            case {"kind": "end", "cause": cause, "detail": detail, "wall_seconds": _}:
                self._send_end(cause, detail)

    def on_refresh(self) -> None:
        if self._undelivered:
            self._warn_of_failures()

    def on_train_end(self, ending: Ending) -> None:
        if self._heartbeat is not None:
            self._heartbeat.stop()
            self._heartbeat = None

    def _send_end(self, cause: str, detail: str) -> None:
        try:
            topic, level = _ENDINGS.get(cause, ("failure", "failure"))
            state = current_state(self.run)
            state.cause, state.detail = cause, detail
            headline = f"{cause} after {counted(self.run.step, 'step')}"
            self._put(topic, level, headline, render_summary(summarize(state)))
        finally:
            outboxes, self._outboxes = self._outboxes, ()
            for outbox in outboxes:
                outbox.close()
        deadline = time.monotonic() + LAST_WAIT_SECONDS
        for outbox in outboxes:
            outbox.wait(deadline - time.monotonic())
        self._warn_of_failures()

    def _open_endpoints(self) -> tuple[list[Send], endpoints.Ping | None]:
        sends = [endpoints.service(url) for url in self.urls]
        return sends, None if self.heartbeat is None else endpoints.heartbeat(self.heartbeat)

    def _put(self, topic: Topic, level: Level, headline: str, evidence: str) -> None:
        run = self.run
        if topic not in self.on or (run.rank and topic not in _TOPICS_OF_ANY_RANK):
            return
        job = os.environ.get("SLURM_JOB_ID")
        rank = f"rank {run.rank} of {run.plan.world_size}" if run.plan.world_size > 1 else None
        place = join([f"{socket.gethostname()}:{run.dir}", rank, job and f"SLURM job {job}"])
        title = printable(hide_secrets(f"{self.name or _short(run.dir)} {headline}"))
        lines = hide_secrets(f"{evidence}\n{place}").split("\n")
        for outbox in self._outboxes:
            outbox.put(Message(topic, level, title, "\n".join(map(printable, lines))))

    def _warn_of_failures(self) -> None:
        for what in list(self._undelivered):
            self.run.warn_once(f"Notify could not deliver {what}. Check the URL and the network.")


class _NotifyListener(Callback):
    """Receives events before all other callbacks, any of which may be stuck or raise an error."""

    optional = True

    def __init__(self, hear: Callable[[Mapping[str, Any]], None]) -> None:
        self._hear = hear

    def on_event(self, event: Mapping[str, Any]) -> None:
        self._hear(event)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    return [] if value is None else [value]


def _short(run_dir: Path) -> Path:
    """A name such as `version_3` says little without its parent."""
    return Path(*run_dir.parts[-2:])
