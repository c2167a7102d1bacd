"""The states of a rank's processes, as the operating system sees them."""

import contextlib

import psutil

_WORKER_NAME = "pt_data_worker"
"""What torch calls each of its loader workers on Linux."""
_STATES = {
    psutil.STATUS_DISK_SLEEP: "waiting for a disk",
    psutil.STATUS_TRACING_STOP: "stopped by a debugger",
    psutil.STATUS_ZOMBIE: "dead",
}


def state_of(pid: int) -> str:
    """Such as `running`, `sleeping`, `stopped` or `dead`."""
    try:
        status = psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return "dead"
    return _STATES.get(status, status)


def loader_workers(pid: int) -> list[psutil.Process]:
    """Find a rank's loader workers, without those of ranks that Lightning started as children."""
    workers, parents = [], [psutil.Process(pid)]
    while parents:
        for child in parents.pop().children():
            with contextlib.suppress(psutil.Error):
                if child.name() == _WORKER_NAME:
                    workers.append(child)
                elif "multiprocessing.forkserver" in " ".join(child.cmdline()):
                    parents.append(child)
    return workers


def workers_text(pid: int) -> list[str]:
    lines = [f"  pid {each.pid}: {state_of(each.pid)}" for each in loader_workers(pid)]
    return ["", "Loader workers:", *(lines or ["  none"])]


def kill_workers(pid: int) -> None:
    """Kill a rank's loader workers, since a stuck one would never notice that its rank is gone."""
    for worker in loader_workers(pid):
        with contextlib.suppress(psutil.Error):
            for process in (*worker.children(recursive=True), worker):
                process.kill()
