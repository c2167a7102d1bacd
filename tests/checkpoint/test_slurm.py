"""The manual's job scripts, as they are printed, against a simulated scheduler."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import slurm
from support.processes import on_ranks
from support.resuming import record_of
from support.toy import same_weights

TESTS = Path(__file__).parents[1]
PAGE = (TESTS.parent / "docs/reference/time-limits.md").read_text()
TRAIN = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE)[0]
PLAIN_JOB, TORCHRUN_JOB = re.findall(r"(?ms)^```bash\n(.*?)^```", PAGE)
ON_TWO_RANKS = TRAIN.replace(
    "optimizer = ",
    'torch.distributed.is_initialized() or torch.distributed.init_process_group("gloo")\n'
    "model = torch.nn.parallel.DistributedDataParallel(model)\n"
    "optimizer = ",
).replace("torch.save(", "torch.distributed.get_rank() or torch.save(")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="SLURM runs shell scripts"),
]


@pytest.fixture
def sbatch(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(slurm.install(tmp_path, port)), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def submit(job, train, step_seconds):
        Path("job.sh").write_text(job)
        Path("train.py").write_text(train)
        monkeypatch.setenv("SIMULATED_STEP_SECONDS", str(step_seconds))
        return subprocess.check_output(["sbatch", "job.sh"], text=True).split()

    return submit


def train_unbroken(source):
    Path("whole").mkdir(exist_ok=True)
    exec(source.replace('"runs/long"', '"whole"').replace("model.pt", "whole.pt"), {})


def assert_is_as_unbroken():
    assert same_weights(torch.load("model.pt"), torch.load("whole.pt"))
    assert record_of(Path("runs/long")) == record_of(Path("whole"))


def test_the_job_requeues_itself_until_the_run_is_done(sbatch):
    states = sbatch(PLAIN_JOB, TRAIN, step_seconds=400)
    log = Path("slurm-7.out").read_text()
    assert states == ["REQUEUED", "REQUEUED", "COMPLETED"], log
    assert re.findall(r"Run (\w+) after", log) == ["paused", "paused", "finished"]
    train_unbroken(TRAIN)
    assert_is_as_unbroken()


def test_so_does_one_under_torchrun(sbatch):
    states = sbatch(TORCHRUN_JOB, ON_TWO_RANKS, step_seconds=250)
    assert states == ["REQUEUED", "COMPLETED"], Path("slurm-7.out").read_text()
    on_ranks(lambda rank: train_unbroken(ON_TWO_RANKS))
    assert_is_as_unbroken()


@pytest.mark.parametrize("job", [PLAIN_JOB, TORCHRUN_JOB], ids=["plain", "torchrun"])
def test_a_job_that_fails_after_a_paused_one_is_not_requeued(job, sbatch):
    Path("runs/long").mkdir(parents=True)
    Path("runs/long/summary.json").write_text('{"ended":{"cause":"paused"}}')
    for command in ("python", "torchrun"):
        Path("bin", command).write_text("#!/bin/sh\nexit 1\n")
    assert sbatch(job, "", step_seconds=1) == ["FAILED"]


def test_the_scheduler_kills_a_job_that_does_not_pause(sbatch):
    unaware = TRAIN.replace("resume=resume", "resume=resume, defaults=False")
    assert sbatch(PLAIN_JOB, unaware, step_seconds=400) == ["TIMEOUT"]
    assert not Path("model.pt").exists()
