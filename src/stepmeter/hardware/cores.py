"""How many CPU cores a rank can use."""

import contextlib
import math
import os
from pathlib import Path

_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def cores_for_each_rank(ranks_on_machine: int) -> int:
    """The CPU cores per rank, going by the process's affinity and its container's quota."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    # srun binds each rank to cores of its own, where other launchers' ranks share theirs.
    is_bound = allowed * ranks_on_machine <= machine and "SLURM_CPU_BIND" in os.environ
    is_own = is_bound and "TORCHELASTIC_RUN_ID" not in os.environ
    cores = allowed / (1 if is_own else ranks_on_machine)
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, _QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period) / ranks_on_machine)
    return max(int(cores), 1)
