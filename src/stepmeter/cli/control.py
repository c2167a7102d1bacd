"""The command's side of `stepmeter control`: it writes a request, and waits for the answer."""

import contextlib
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from stepmeter.analysis.status import CONFIRM_SECONDS, DEAD, HUNG, Status, process_status
from stepmeter.analysis.stored import read_status
from stepmeter.checks import check_seconds
from stepmeter.cli.exit_status import exit_status
from stepmeter.store import control_files
from stepmeter.store.control_files import Answer, ControlFolder, Heartbeat, Request
from stepmeter.store.finding import find_run
from stepmeter.store.hangs import report_path
from stepmeter.store.limits import open_regular
from stepmeter.store.mirror.url import is_url
from stepmeter.text import duration, printable

STACKS_WAIT_SECONDS = 5.0
_POLL_SECONDS = 0.02
_PATIENT_POLL_SECONDS = 0.2
_NOTE_AFTER_SECONDS = 5.0
_STATUS_SECONDS = 1.0
_END_WAIT_SECONDS = 30.0
_NOT_TAKEN = "The request is withdrawn, and nothing was done."
_TAKEN = "The run had already taken the request, so see its events for the outcome."


class NoAnswerError(Exception):
    """The run is not there, or did not answer in time."""

    def __init__(self, text: str, is_running: bool) -> None:
        super().__init__(printable(text))
        self.exit_status = exit_status(HUNG if is_running else DEAD)


def send(
    run_dir: str, command: str, value: str | None, timeout: str | None, say: Callable[[str], None]
) -> Answer:
    """Send a command, and return its answer, safe to print. `say` gets notes on a long wait."""
    request = _request(command, value)
    seconds = None if timeout is None else check_seconds("--timeout", timeout)
    if is_url(run_dir):
        raise ValueError("control needs the run's own directory, and cannot use a mirror")
    path = Path(run_dir).expanduser()
    path = path if ControlFolder(path).heartbeat.exists() else find_run(path)
    beat = _listening_run(path)
    exchange = _Exchange(path, replace(request, launch=beat.launch), say)
    if command == "stacks":
        answer = exchange.stacks(beat.world_size, seconds)
    else:
        answer = exchange.answer(seconds)
    if command in ("stop", "pause") and answer.outcome == "done":
        _await_end(path)
    lines = answer.text.split("\n") if command == "stacks" else [answer.text]
    return replace(answer, text="\n".join(map(printable, lines)))


def _request(command: str, value: str | None) -> Request:
    number = math.nan
    with contextlib.suppress(ValueError):
        number = float(value or "")
    got = "none" if value is None else repr(value)
    if command == "scale-lr":
        least, most = control_files.LR_FACTORS
        if not least <= number <= most:
            raise ValueError(
                f"scale-lr needs a factor from {least:g} to {most:g}, as in scale-lr 0.5; got {got}"
            )
        return Request("", "scale-lr", factor=number)
    if command == "profile" and value is not None:
        if number not in range(1, control_files.MOST_PROFILE_STEPS + 1):
            raise ValueError(
                f"profile takes from 1 to {control_files.MOST_PROFILE_STEPS} steps; got {got}"
            )
        return Request("", "profile", steps=int(number))
    if value is not None:
        raise ValueError(f"{command} takes no value; got {got}")
    return Request("", command)  # type: ignore[arg-type]


def _listening_run(path: Path) -> Heartbeat:
    deadline = time.monotonic() + CONFIRM_SECONDS
    while True:
        if not (status := read_status(path, CONFIRM_SECONDS)).is_running:
            raise NoAnswerError(f"{path} is not live. {status.sentence()}", is_running=False)
        if beat := control_files.read(ControlFolder(path).heartbeat, Heartbeat):
            return beat
        if time.monotonic() > deadline:
            raise NoAnswerError(
                f"{path} takes no commands: it is still starting, or its Monitor has "
                "defaults=False and no sm.Control(), or you may not read its files",
                is_running=True,
            )
        time.sleep(_PATIENT_POLL_SECONDS)


def _await_end(path: Path) -> None:
    """Wait for the run to exit, so that the next command finds complete files and no lock."""
    deadline = time.monotonic() + _END_WAIT_SECONDS
    while process_status(path).is_running and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


class _Exchange:
    """One request, from its writing until its files are deleted."""

    def __init__(self, path: Path, request: Request, say: Callable[[str], None]) -> None:
        self._path = path
        self._folder = ControlFolder(path)
        self._request = request
        self._say = say
        self._key = os.urandom(8).hex()
        self._began = time.monotonic()

    def answer(self, timeout_seconds: float | None) -> Answer:
        folder, key = self._folder, self._key
        try:
            with self._waiting():
                trouble = self._wait(timeout_seconds)
            if (answer := self._answer_of(0)) is None:
                text, is_running = trouble
                raise NoAnswerError(f"{text} {self._fate()}", is_running)
            return answer
        except KeyboardInterrupt:
            self._say(f"interrupted. {self._fate()}")
            raise
        finally:
            self._clean_up(folder.taken(key), folder.answer(key, 0))

    def stacks(self, world_size: int, timeout_seconds: float | None) -> Answer:
        """Collect every rank's stack traces. The outcome is `failed` if a rank does not answer."""
        usual = STACKS_WAIT_SECONDS + control_files.other_ranks_poll_seconds(world_size)
        folder, key = self._folder, self._key
        try:
            with self._waiting():
                while len(folder.answering_ranks(key)) < world_size:
                    if self._seconds > (timeout_seconds or usual):
                        break
                    time.sleep(self._poll_seconds)
            answers = [self._answer_of(rank) for rank in range(world_size)]
        finally:
            self._clean_up(*(folder.answer(key, rank) for rank in folder.answering_ranks(key)))
        texts = [self._last_words(r) if a is None else a.text for r, a in enumerate(answers)]
        return Answer("done" if all(answers) else "failed", "\n".join(texts).rstrip())

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def _poll_seconds(self) -> float:
        return _POLL_SECONDS if self._seconds < _NOTE_AFTER_SECONDS else _PATIENT_POLL_SECONDS

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """Write the request, and keep incrementing its counter so that the run sees it is live."""
        path, done = self._folder.request(self._key), threading.Event()

        def count() -> None:
            for counter in itertools.count(1):
                if done.wait(self._poll_seconds):
                    return
                with contextlib.suppress(OSError):
                    control_files.count_up(path, replace(self._request, counter=counter))

        try:
            self._write()
            threading.Thread(target=count, daemon=True).start()
            yield
        finally:
            done.set()
            with contextlib.suppress(OSError):
                path.unlink()

    def _write(self) -> None:
        try:
            control_files.write(self._folder.request(self._key), self._request)
        except PermissionError:
            raise PermissionError(
                f"you need write permission for {self._path} to control its run"
            ) from None

    def _wait(self, timeout_seconds: float | None) -> tuple[str, bool]:
        """Wait for an answer. Return the error to show if none came, and if the run is alive."""
        folder, key = self._folder, self._key
        checked, has_said = 0.0, False
        while not folder.answering_ranks(key):
            if timeout_seconds is not None and self._seconds > timeout_seconds:
                return f"no answer within {duration(timeout_seconds)}.", True
            if self._seconds - checked > _STATUS_SECONDS:
                status, checked = read_status(self._path, CONFIRM_SECONDS), self._seconds
                beat = control_files.read(folder.heartbeat, Heartbeat)
                if not status.is_running or (status.state == HUNG and timeout_seconds is None):
                    return _full_stop(status), status.is_running
                if beat is not None and beat.launch != self._request.launch:
                    return "The run was started again.", False
                if beat is not None and checked > _NOTE_AFTER_SECONDS and not has_said:
                    has_said = True
                    self._say(printable(f"waiting; the run is at step {beat.step} ({beat.part})"))
                if beat is not None and key not in folder.request_keys() and not self._is_taken():
                    # The run drops the request of a command that was suspended.
                    with contextlib.suppress(FileNotFoundError):
                        self._write()
            time.sleep(self._poll_seconds)
        return "The run's answer cannot be read.", True

    def _is_taken(self) -> bool:
        return self._folder.is_taken(self._key)

    def _fate(self) -> str:
        return _TAKEN if self._is_taken() else _NOT_TAKEN

    def _answer_of(self, rank: int) -> Answer | None:
        return control_files.read(self._folder.answer(self._key, rank), Answer)

    def _last_words(self, rank: int) -> str:
        """Describe a rank that did not answer, with its watchdog's report if there is one."""
        text = (
            f"Rank {rank} did not answer: it holds the GIL, is stopped or dead, or does not share "
            "this file system.\n"
        )
        path = report_path(self._path, rank)
        with contextlib.suppress(OSError, ValueError), open_regular(path) as file:
            report = file.read(control_files.MOST_ANSWER_BYTES).decode(errors="replace")
            age = duration(max(time.time() - path.stat().st_mtime, 0))
            text += f"The watchdog wrote {path.name} {age} ago:\n\n{report}" if report else ""
        return text

    def _clean_up(self, *paths: Path) -> None:
        for path in paths:
            with contextlib.suppress(OSError):
                path.unlink()
        self._folder.remove_if_empty()


def _full_stop(status: Status) -> str:
    return status.sentence().removesuffix(".") + "."
