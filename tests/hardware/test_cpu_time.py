import sys
import threading
import time

import pytest

from stepmeter.hardware.cpu_time import CpuTime


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("cgroup", "mount", "throttled"),
    [
        ("0::/job/task", "cgroup2 cgroup2 rw", "throttled_usec 1500000"),
        ("3:cpu,cpuacct:/job/task", "cgroup cgroup rw,cpu,cpuacct", "throttled_time 1500000000"),
    ],
)
def test_throttling_is_read_from_the_cgroup_that_has_the_quota(cgroup, mount, throttled, tmp_path):
    files = {
        "proc/self/cgroup": cgroup,
        "proc/self/mountinfo": f"30 20 0:26 / /cg rw - {mount}",
        "cg/job/task/cpu.stat": "nr_periods 0\nthrottled_usec 0\n",
        "cg/job/cpu.stat": f"nr_periods 90\nnr_throttled 20\n{throttled}\n",
        f"proc/self/task/{threading.get_native_id()}/schedstat": "9 250000000 4\n",
    }
    write(tmp_path, files)
    counters = CpuTime(tmp_path).read()
    assert (counters.throttled_seconds, counters.queued_seconds) == (1.5, 0.25)


@pytest.mark.parametrize(
    ("state", "wchan", "waits"),
    [("D", "folio_wait_bit", True), ("S", "request_wait_answer", True), ("S", "do_poll", False)],
)
def test_a_wait_for_a_disk_or_a_mounted_bucket_is_told_from_a_sleep(state, wchan, waits, tmp_path):
    task = f"proc/self/task/{threading.get_native_id()}"
    write(tmp_path, {f"{task}/stat": f"7 (a) D b) {state} 1 7", f"{task}/wchan": wchan})
    assert CpuTime(tmp_path).waits_for_disk() == waits


def test_without_proc_nothing_is_counted(tmp_path):
    cpu = CpuTime(tmp_path)
    assert (cpu.read().queued_seconds, cpu.waits_for_disk()) == (0, False)


@pytest.mark.skipif(sys.platform != "linux", reason="the counters are Linux's")
def test_the_real_counters_follow_this_thread():
    before = (cpu := CpuTime()).read()
    time.sleep(0.01)
    bytearray(b"x") * 2**26
    after = cpu.read()
    assert after.sleeps > before.sleeps
    assert after.page_faults > before.page_faults
    assert after.running_seconds > before.running_seconds
