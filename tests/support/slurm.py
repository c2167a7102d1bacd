"""A simulated SLURM with one node: `sbatch`, `srun` and `scontrol requeue`, as its manual has them.

Run as `slurm.py COMMAND ...`. `sbatch` returns when the job has left the queue, and prints how each
of its runs ended. In a task, each optimizer step takes `SIMULATED_STEP_SECONDS`, and a job that
passes its time limit is killed.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

_STATE = Path("slurm-state")
_SITE = """
import os, sys
if sys.orig_argv[-1] == "train.py" and "torch.distributed.run" not in sys.orig_argv:
    from support.slurm import pass_time_in_steps
    pass_time_in_steps()
"""


def install(folder, port):
    """Returns the folder to put on `PATH`. torchrun's workers meet on loopback, at `port`."""
    python = shlex.quote(sys.executable)
    ours = f"{python} -I {shlex.quote(__file__)}"
    commands = {name: f"{ours} {name}" for name in ("sbatch", "srun", "scontrol")}
    commands["python"] = python
    commands["torchrun"] = (
        f"{python} -m torch.distributed.run --master-addr=127.0.0.1 --master-port={port}"
    )
    (folder := Path(folder, "bin")).mkdir()
    (folder / "sitecustomize.py").write_text(_SITE)
    for name, command in commands.items():
        (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / name).chmod(0o755)
    return folder


def sbatch(script):
    options = dict(re.findall(r"(?m)^#SBATCH --([\w-]+)=?(\S*)", Path(script).read_text()))
    hours, minutes, seconds = map(int, options["time"].split(":"))
    job = {"SLURM_JOB_ID": "7", "SIMULATED_MAY_REQUEUE": str("requeue" in options)}
    for restarts in range(10):
        _STATE.unlink(missing_ok=True)
        job["SLURM_JOB_END_TIME"] = str(int(time.time()) + 3600 * hours + 60 * minutes + seconds)
        job |= {"SLURM_RESTART_COUNT": str(restarts)} if restarts else {}
        with Path("slurm-7.out").open("a" if options.get("open-mode") == "append" else "w") as log:
            status = subprocess.call(
                ["bash", script],
                env=os.environ | job,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        state = _STATE.read_text() if _STATE.exists() else "FAILED" if status else "COMPLETED"
        print(state)
        if state != "REQUEUED":
            return


def srun(*command):
    path = os.pathsep.join([str(Path("bin").absolute()), os.environ["PYTHONPATH"]])
    status = subprocess.call(command, env=os.environ | {"PYTHONPATH": path})
    sys.exit(status if status >= 0 else 128 - status)


def scontrol(action, job):
    if (action, job, os.environ["SIMULATED_MAY_REQUEUE"]) != ("requeue", "7", "True"):
        sys.exit("Requested operation is presently disabled")
    _end_job("REQUEUED")


def pass_time_in_steps():
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def step(*_):
        passed.seconds += float(os.environ["SIMULATED_STEP_SECONDS"])
        if time.time() >= int(os.environ["SLURM_JOB_END_TIME"]):
            _end_job("TIMEOUT")

    def simulated(real):
        return lambda: real() + getattr(passed, "seconds", 0.0)

    # For the training thread alone, or a write would last for hours of the steps that pass it.
    passed = threading.local()
    passed.seconds = 0.0
    time.time, time.perf_counter = simulated(time.time), simulated(time.perf_counter)
    register_optimizer_step_post_hook(step)


def _end_job(state):
    """Kills this process's own group: the job's script, or a worker of torchrun."""
    if not _STATE.exists():
        _STATE.write_text(state)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    {"sbatch": sbatch, "srun": srun, "scontrol": scontrol}[sys.argv[1]](*sys.argv[2:])
