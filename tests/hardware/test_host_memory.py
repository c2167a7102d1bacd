import psutil
import pytest

from stepmeter.hardware.host_memory import free_host_bytes

V2 = "30 1 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
UNIFIED = "30 1 0:26 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
V1 = "31 1 0:27 {} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
CPU = "32 1 0:28 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
USED = "anon 100\nfile 500\nshmem 10\n"
USED_V1 = "rss 1\ntotal_cache 500\ntotal_rss 100\ntotal_shmem 10\n"
UNLIMITED = "9223372036854771712"
FREE = 10_000

TREES = {
    "container": ("0::/", V2, {"memory.max": "1000", "memory.stat": USED}, 890),
    "limit on the job above the task": (
        "0::/slurm/job/step/task",
        V2,
        {
            "slurm/job/memory.max": "1000",
            "slurm/job/memory.stat": USED,
            "slurm/job/step/memory.max": "max",
            "slurm/job/step/task/memory.max": "900",
            "slurm/job/step/task/memory.stat": "anon 1",
            "slurm/other/memory.max": "5",
        },
        890,
    ),
    "high": ("0::/a", V2, {"a/memory.max": "1000", "a/memory.high": "700"}, 700),
    "over high": ("0::/a", V2, {"a/memory.high": "50", "a/memory.stat": USED}, 0),
    "hybrid": (
        "5:cpu:/other\n4:memory:/job/task\n0::/",
        UNIFIED + CPU + V1.format("/"),
        {
            "memory/job/memory.limit_in_bytes": "1000",
            "memory/job/memory.stat": USED_V1,
            "memory/job/task/memory.limit_in_bytes": UNLIMITED,
        },
        890,
    ),
    "v1 in a container": (
        "4:memory:/docker/abc",
        V1.format("/docker/abc"),
        {"memory/memory.limit_in_bytes": "1000", "memory/memory.stat": USED_V1},
        890,
    ),
    "v1 under a hidden limit": (
        "4:memory:/pod/abc",
        V1.format("/pod/abc"),
        {"memory/memory.stat": USED_V1 + "hierarchical_memory_limit 1000"},
        890,
    ),
    "space in the mount": (
        "0::/",
        V2.replace("cgroup ", r"cgroup/a\040b "),
        {"a b/memory.max": "7"},
        7,
    ),
    "no limit": ("0::/a", V2, {"a/memory.max": "max", "a/memory.stat": USED}, FREE),
    "no cgroups": ("", "", {}, FREE),
    "garbled": ("what", "ever", {}, FREE),
}


@pytest.mark.parametrize("name", TREES)
def test_the_least_room_on_the_path_counts(name, tmp_path, monkeypatch):
    cgroup, mounts, files, expected = TREES[name]
    memory = psutil.virtual_memory()._replace(available=FREE)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    tree = {f"sys/fs/cgroup/{path}": text for path, text in files.items()}
    for path, text in (tree | {"proc/self/cgroup": cgroup, "proc/self/mountinfo": mounts}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert free_host_bytes(tmp_path) == expected
