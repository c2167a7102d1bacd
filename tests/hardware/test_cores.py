"""The cores that the advice on loader workers counts on."""

import pytest

from stepmeter.hardware import cores


@pytest.mark.parametrize(
    ("allowed", "quota", "environment", "ranks", "expected"),
    [
        (64, "max 100000", {}, 1, 64),
        (64, "max 100000", {}, 8, 8),
        (16, "", {}, 4, 4),
        (64, "850000 100000", {}, 2, 4),
        (8, "max 100000", {"SLURM_CPU_BIND": "quiet,mask_cpu:0xff"}, 8, 8),
        (8, "max 100000", {"SLURM_CPU_BIND": "quiet", "TORCHELASTIC_RUN_ID": "a"}, 4, 2),
        (2, "max 100000", {}, 8, 1),
    ],
)
def test_ranks_share_what_the_affinity_and_the_quota_allow(
    allowed, quota, environment, ranks, expected, tmp_path, monkeypatch
):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(cores, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(allowed), raising=False)
    for name in ("SLURM_CPU_BIND", "TORCHELASTIC_RUN_ID"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert cores.cores_for_each_rank(ranks) == expected
