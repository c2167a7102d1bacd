import gc
import threading
import weakref

import pytest

from stepmeter.callbacks import stacks


@pytest.mark.parametrize(
    "read", [stacks.all_stacks, lambda: stacks.thread_stack(threading.get_ident())]
)
def test_reading_stacks_keeps_no_frame_alive_and_leaves_the_collector_off(read):
    def step():
        batch = threading.Event()
        read()
        return weakref.ref(batch)

    gc.disable()
    try:
        assert step()() is None
        assert not gc.isenabled()
    finally:
        gc.enable()
    read()
    assert gc.isenabled()
