"""How much host memory this process can still take without being killed or throttled."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# The usage fields of cgroup v2, then v1. The page cache is left out, because the kernel reclaims
# it.
_USES = ("anon", "shmem", "total_rss", "total_shmem")


def free_host_bytes(root: Path = Path("/")) -> int:
    """The least of what the machine has free and what each cgroup above this process leaves."""
    rooms = [psutil.virtual_memory().available]
    with contextlib.suppress(OSError, ValueError):
        for folder in cgroup_folders(root, "memory"):
            rooms += _rooms(folder)
    return max(min(rooms), 0)


def cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup for `controller`, and of its mounted ancestors."""
    paths = {}
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(name)
    for line in _lines(root / "proc/self/mountinfo"):
        mount, _, system = line.partition(" - ")
        kind, options = system.partition(" ")[0], system.rpartition(" ")[2].split(",")
        if kind in paths and (kind == "cgroup2" or controller in options):
            top, mounted_at = map(_unescaped, mount.split(" ")[3:5])
            # A container may be told a path of the host's, and see only its own cgroup.
            visible = paths[kind].is_relative_to(top) and ".." not in paths[kind].parts
            inside = paths[kind].relative_to(top) if visible else PurePosixPath()
            yield from (root / mounted_at.lstrip("/") / each for each in (inside, *inside.parents))


def _rooms(folder: Path) -> list[int]:
    stat = dict(line.split(" ", 1) for line in _lines(folder / "memory.stat"))
    limits = [line for name in _LIMITS for line in _lines(folder / name)]
    # Version 1 also shows the limit of an ancestor that is not mounted.
    limits.append(stat.get("hierarchical_memory_limit", "max"))
    used = sum(int(stat.get(name, 0)) for name in _USES)
    return [int(limit) - used for limit in limits if limit.isdecimal()]


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)
