"""Sends commands to a run at chosen steps, as another shell would."""

from concurrent.futures import Future
from threading import Thread

import pytest

import stepmeter as sm
from stepmeter.cli import control
from stepmeter.control import listener
from stepmeter.store.control_files import ControlFolder
from support.processes import wait_until


@pytest.fixture(autouse=True)
def prompt_polls(monkeypatch):
    """The run looks often, and neither side gives the other up on a busy machine."""
    monkeypatch.setattr(listener, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(listener, "SILENT_COMMAND_SECONDS", 60)
    monkeypatch.setattr(listener, "DISK_WAIT_SECONDS", 120)
    monkeypatch.setattr(control, "STACKS_WAIT_SECONDS", 60)


def send(run_dir, command, value=None, timeout="120"):
    """Returns a future of the answer."""
    answer = Future()

    def main():
        try:
            answer.set_result(control.send(str(run_dir), command, value, timeout, print))
        except Exception as error:
            answer.set_exception(error)

    Thread(target=main, daemon=True).start()
    return answer


def heard(run):
    """How many requests wait for the next boundary."""
    return len(run._parts.requests.others)


def requests_in(run_dir):
    folder = ControlFolder(run_dir)
    return [folder.request(key) for key in folder.request_keys()]


class Steer(sm.Callback):
    """Sends commands during `step`, which lasts until the run has heard them all."""

    run_attributes = ("_answers",)

    def __init__(self, step, *commands):
        self._step, self._commands, self._answers = step, commands, []

    @property
    def answers(self):
        return [answer.result(120) for answer in self._answers]

    @property
    def answer(self):
        (answer,) = self.answers
        return answer

    def on_step_begin(self, run):
        if run.step + 1 == self._step and not run.rank:
            self._answers = [send(run.dir, *words.split()) for words in self._commands]
            wait_until(lambda: heard(run) == len(self._commands))
