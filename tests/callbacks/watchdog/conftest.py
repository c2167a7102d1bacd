import mmap

import pytest

from stepmeter.callbacks.watchdog import gil, inquiry, slow_work
from support.hangs import end_all


@pytest.fixture
def gate(monkeypatch):
    """No limit runs until `gate.flag[0]` is set, so that a busy machine makes no hang before."""

    class Gate:
        flag = mmap.mmap(-1, 1)

    explains = slow_work.SlowWork.explains
    monkeypatch.setattr(
        slow_work.SlowWork, "explains", lambda *args: not Gate.flag[0] or explains(*args)
    )
    monkeypatch.setattr(inquiry, "ANSWER_SECONDS", 60.0)
    monkeypatch.setattr(gil, "IS_SUPPORTED", False)
    return Gate


@pytest.fixture
def children():
    started = []
    yield started
    end_all(started)
