"""Reading the stack of a thread that goes on running."""

import gc
import threading

from stepmeter.callbacks.stacks import stack_of
from stepmeter.engine.frames import current_frames
from support.processes import Child


def nest(depth, arrived, leave):
    if depth:
        return nest(depth - 1, arrived, leave)
    arrived.set()
    return leave.wait()


def read_a_thread_that_ends_in_a_collection(allocations):
    """A finalizer that releases the GIL has the same effect as this callback."""
    arrived, leave = threading.Event(), threading.Event()
    thread = threading.Thread(target=nest, args=(30, arrived, leave))
    thread.start()
    arrived.wait()
    frame = current_frames()[thread.ident]

    def let_it_end(phase, info):
        leave.set()
        thread.join()

    usual = gc.get_threshold()
    gc.collect(0)
    gc.callbacks.append(let_it_end)
    gc.set_threshold(allocations)
    stack = stack_of(frame)
    gc.set_threshold(*usual)
    gc.callbacks.remove(let_it_end)
    leave.set()
    thread.join()
    return sum(line.function == "nest" for line in stack)


def test_a_thread_may_end_while_its_stack_is_read():
    def main():
        return list(map(read_a_thread_that_ends_in_a_collection, range(1, 41)))

    assert Child(main).result() == [31] * 40
