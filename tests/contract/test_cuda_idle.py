"""The GPU's idle time and its verdicts on a real GPU, which no other process may be using."""

import time
import warnings

import pytest
import torch
from contract.test_cuda import on_device, preloaded
from pytest import approx

from stepmeter.hardware import peaks
from support.toy import Toy, sentences

pytestmark = pytest.mark.gpu

STEPS = 60


def gpu_sleep(milliseconds):
    """A kernel of about this length, at a clock rate near 1.7 GHz."""
    torch.cuda._sleep(int(milliseconds * 1.7e6))


def summary_of(kind, directory, action):
    model = Toy(lambda model, loss: action(loss) or loss, keeps_truth=False)
    job, unpadded = preloaded(kind, directory, model, STEPS), on_device(sentences(4, real=8))
    job.collate = lambda _: dict(unpadded)
    assert job.run().events("warning") == []
    return job.summary


def test_a_busy_gpu_is_compute_bound(adapter, tmp_path):
    summary = summary_of(adapter, tmp_path, lambda loss: gpu_sleep(60))
    assert summary["gpu_idle"]["share"] < 0.1
    assert summary["gpu_idle"]["syncs"] == []
    assert summary["verdict"]["evidence"].startswith("compute-bound: GPU busy")


def test_a_slow_host_is_named_and_the_idle_share_is_that_of_cuda_events(adapter, tmp_path):
    kernels = []

    def launch_slowly(loss):
        kernels.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        kernels[-1][0].record()
        gpu_sleep(20)
        kernels[-1][1].record()
        time.sleep(0.06)

    summary = summary_of(adapter, tmp_path, launch_slowly)
    busy = kernels[-1][0].elapsed_time(kernels[-1][1]) / summary["steady"]["step_ms"]
    assert summary["gpu_idle"]["share"] == approx(1 - busy, abs=0.1)
    assert summary["verdict"]["cause"] == "host"


@pytest.mark.parametrize("wait", [lambda loss: loss.item(), lambda loss: torch.cuda.synchronize()])
def test_a_sync_is_named_by_its_line_and_nothing_is_printed(adapter, wait, tmp_path, capfd):
    def wait_then_work(loss):
        loss.register_hook(lambda _: gpu_sleep(60))
        wait(loss)
        time.sleep(0.04)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*ynchroniz")
        verdict = summary_of(adapter, tmp_path, wait_then_work)["verdict"]
    assert verdict["cause"] == "sync"
    assert f"test_cuda_idle.py:{wait.__code__.co_firstlineno}" in verdict["evidence"]
    assert torch.cuda.get_sync_debug_mode() == 0
    assert "synchronizing" not in capfd.readouterr().err


def test_the_trainers_own_syncs_are_known_by_their_settings(tmp_path):
    job = preloaded("transformers", tmp_path, Toy(keeps_truth=False), 8)
    job.trainer_options, job.collate = {}, torch.utils.data.default_collate
    settings = {sync["setting"] for sync in job.run().summary["gpu_idle"]["syncs"]}
    assert settings >= {"logging_nan_inf_filter", "non_blocking"}


@pytest.mark.parametrize(("precision", "is_named"), [(None, True), ("bf16", False)])
def test_large_fp32_products_are_named(adapter, precision, is_named, tmp_path):
    if peaks.peak_flops(torch.cuda.get_device_name(), "bf16") is None:
        pytest.skip("this GPU has no listed bf16 peak")
    job = preloaded(adapter, tmp_path, Toy(width=4096, keeps_truth=False), STEPS)
    ids = torch.ones(16, 1024, dtype=torch.long, device="cuda")
    job.collate, job.precision = lambda _: {"input_ids": ids, "labels": ids}, precision
    assert (job.run().summary["verdict"]["cause"] == "precision") == is_named
