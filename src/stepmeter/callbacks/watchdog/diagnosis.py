"""What one rank can tell about itself, whether it is stuck or not."""

import os
import threading

from stepmeter.callbacks.stacks import Stack, all_stacks, passes_through, thread_stack
from stepmeter.callbacks.watchdog.collectives import collectives_text, last_collectives
from stepmeter.callbacks.watchdog.processes import state_of, workers_text
from stepmeter.callbacks.watchdog.stack_text import place, stacks_text
from stepmeter.engine.frames import frames_of, locals_of
from stepmeter.engine.run import Run

_WRITER = "stepmeter/checkpoint/writer.py"
_MANAGER = "stepmeter/checkpoint/manager.py"


def diagnose(run: Run, training_thread: int | None = None, collectives: bool = True) -> str:
    """This rank's part, step, stacks, loader workers and last collectives. Any thread may call it.

    The training thread is by default the main one. Without `collectives` it makes no CUDA call.
    """
    thread = training_thread or threading.main_thread().ident or 0
    activity = run.activity
    lines = [
        f"Rank {run.rank} (pid {os.getpid()}), step {activity.step}, part {activity.part}: "
        f"it {whereabouts(thread)}.",
        *stacks_text(all_stacks(), thread),
        *workers_text(os.getpid()),
        *(collectives_text(last_collectives()) if collectives else ()),
    ]
    return "\n".join([*lines, ""])


def whereabouts(thread: int) -> str:
    """Say where a thread is, such as `is at data.py:62`, or which worker or write it waits for."""
    stack = thread_stack(thread)
    if (worker := awaited_worker(thread)) is not None:
        index, pid = worker
        return f"waits for loader worker {index} (pid {pid}), which is {state_of(pid)}"
    if passes_through(stack, _MANAGER) and (write := running_write(thread)):
        return f"waits for a checkpoint's write, which is at {place(write)}"
    return f"is at {place(stack)}"


def running_write(training_thread: int) -> Stack:
    """The stack of the thread that is writing a checkpoint in the background, if one is."""
    stacks = (stack for thread, stack in all_stacks().items() if thread != training_thread)
    writing = (s for s in stacks if any(frame.function == "_write_state" for frame in s))
    return next((stack for stack in writing if passes_through(stack, _WRITER)), ())


def awaited_worker(thread: int) -> tuple[int, int] | None:
    """The index and the pid of the loader worker whose batch is due."""
    for frame in frames_of(thread):
        if frame.f_code.co_name == "_next_data":
            iterator = locals_of(frame).get("self")
            tasks = getattr(iterator, "_task_info", None)
            if iterator is not None and tasks and (task := tasks.get(iterator._rcvd_idx)):
                return task[0], iterator._workers[task[0]].pid
    return None
