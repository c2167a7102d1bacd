import mmap

import pytest

from stepmeter.callbacks.watchdog import gil, inquiry, timer
from support.hangs import end_all


@pytest.fixture
def gate(monkeypatch):
    """No limit runs until `gate.flag[0]` is set, so that a busy machine makes no hang before."""

    class Gate:
        flag = mmap.mmap(-1, 1)

    is_idle = timer.Timer._is_idle
    monkeypatch.setattr(timer.Timer, "_is_idle", lambda *args: not Gate.flag[0] or is_idle(*args))
    monkeypatch.setattr(inquiry, "ANSWER_SECONDS", 60.0)
    monkeypatch.setattr(gil, "IS_SUPPORTED", False)
    return Gate


@pytest.fixture
def children():
    started = []
    yield started
    end_all(started)
