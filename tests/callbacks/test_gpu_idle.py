"""The GPU's idle time and its verdicts, through the real trainers on a simulated launch queue."""

import inspect
import warnings

import lightning.pytorch as pl
import pynvml
import pytest
import torch
from pytest import approx

import stepmeter as sm
from stepmeter.analysis.stored import read_summary
from support import trainers
from support.gpu_jobs import Workload
from support.launch_queue import OnGpu, SimulatedGpu
from support.processes import on_ranks
from support.toy import Toy, same_weights, sentences
from support.trainers import ADAPTERS, Job, train

HOST_BOUND = {"forward": (30, 3), "backward": (40, 6)}
HOST_BOUND_FORWARD = {"forward": (30, 5), "backward": (10, 50), "optimizer": (15, 2)}
NO_FILTER = {"logging_nan_inf_filter": False}
TOY_TOKENS = 32


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedGpu().install(monkeypatch)


def run(kind, directory, workload, *callbacks, trainer_options=None, **settings):
    job = train(
        kind, directory, *callbacks, **workload.settings(**trainer_options or {}) | settings
    )
    assert job.events("warning") == []
    return job.summary


def causes(summary):
    return [each["cause"] for each in (summary["verdict"], *summary["verdict"]["also"])]


def assert_promise_holds(summary, before, after, work_ratio=1):
    """`after` does the same work as `before` in `work_ratio` times fewer steps."""
    won = (before.step_seconds - after.step_seconds / work_ratio) * summary["steady"]["steps"]
    assert won / 2 <= summary["verdict"]["seconds"] <= 2 * won


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_gpu_idle.py:{first + next(n for n, line in enumerate(lines) if text in line)}"


def read_many(loss):
    for _ in range(400):
        OnGpu.gpu.launch(0.025, 0.002, kernels=1)
        loss.item()


def read_then_compute(loss):
    loss.item()
    OnGpu.gpu.work_on_host(40)


def only_compute(loss):
    OnGpu.gpu.work_on_host(40)


def read_once(loss):
    loss.item()


@pytest.mark.parametrize("hook", [None, read_once])
def test_a_busy_gpu_is_compute_bound_with_its_evidence(adapter, hook, gpu, tmp_path, capsys):
    workload = Workload(gpu, hook=hook)
    mfu = sm.Mfu(0.41 * 989.4e12 * 0.093 / TOY_TOKENS)
    summary = run(adapter, tmp_path, workload, mfu, precision="bf16")
    idle = summary["gpu_idle"]
    assert idle["share"] == approx(workload.idle_share, abs=0.02)
    evidence = f"compute-bound: GPU busy {1 - idle['share']:.0%}, MFU {summary['mfu']:.0%}"
    assert (causes(summary), summary["verdict"]["evidence"]) == (["compute"], evidence)
    assert summary["mfu"] == approx(0.41, abs=0.01)
    assert evidence in capsys.readouterr().out
    own = [sync["where"] for sync in idle["syncs"] if not sync["setting"]]
    assert own == ([line_of(read_once, ".item()")] if hook else [])


def test_a_run_that_is_limited_by_launches_gains_from_a_larger_batch(
    adapter, gpu, tmp_path, capsys
):
    workload = Workload(gpu, **HOST_BOUND)
    summary = run(adapter, tmp_path / "before", workload)
    assert summary["gpu_idle"]["share"] == approx(workload.idle_share, abs=0.02)
    assert summary["gpu_idle"]["queue_empty_in"] == ["forward", "backward"]
    assert causes(summary) == ["host"]
    assert all(word in summary["verdict"]["advice"] for word in ("batch", "compile", "fused"))
    printed = capsys.readouterr().out
    assert "idle 85% of the steady steps" in printed
    assert "idle time included" in printed
    larger = Workload(gpu, forward=(30, 48), backward=(40, 96))
    assert causes(run(adapter, tmp_path / "after", larger)) == ["compute"]
    assert_promise_holds(summary, workload, larger, work_ratio=16)


@pytest.mark.parametrize(
    ("hook", "fixed", "times"),
    [
        (read_many, None, {"forward": (12, 10), "backward": (16, 18), "steps": 24}),
        (read_then_compute, only_compute, {}),
    ],
)
def test_a_sync_that_costs_idle_time_is_named_by_its_line(
    adapter, hook, fixed, times, gpu, tmp_path
):
    options = NO_FILTER if adapter == "transformers" else {}
    before, after = Workload(gpu, hook=hook, **times), Workload(gpu, hook=fixed, **times)
    summary = run(adapter, tmp_path / "before", before, trainer_options=options)
    assert summary["gpu_idle"]["share"] == approx(before.idle_share, abs=0.03)
    assert causes(summary) == ["sync"]
    assert f"syncs at {line_of(hook, '.item()')}" in summary["verdict"]["evidence"]
    run(adapter, tmp_path / "after", after, trainer_options=options)
    assert_promise_holds(summary, before, after)


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        ({}, "logging_nan_inf_filter"),
        ({**NO_FILTER, "logging_strategy": "steps", "logging_steps": 1}, "logging_steps"),
    ],
)
def test_the_trainers_own_sync_is_named_by_its_setting(options, setting, gpu, tmp_path):
    before, after = Workload(gpu, **HOST_BOUND_FORWARD), Workload(gpu, **HOST_BOUND_FORWARD)
    summary = run("transformers", tmp_path / "before", before, trainer_options=options)
    assert causes(summary) == ["sync"]
    assert f"{setting} (in transformers/trainer.py:" in summary["verdict"]["evidence"]
    assert setting in summary["verdict"]["advice"]
    fixed = run("transformers", tmp_path / "after", after, trainer_options=NO_FILTER)
    assert causes(fixed) == ["compute"]
    assert_promise_holds(summary, before, after)


@pytest.mark.parametrize("setting", ["prog_bar", "log_every_n_steps"])
def test_lightnings_own_sync_is_named_by_its_setting(setting, gpu, tmp_path, monkeypatch):
    def training_step(module, batch, index):
        loss = module.model(**batch)["loss"]
        module.log("loss", loss, prog_bar=setting == "prog_bar")
        return loss

    monkeypatch.setattr(trainers.Module, "training_step", training_step)
    options = {"logger": pl.loggers.CSVLogger(tmp_path), "log_every_n_steps": 1}
    workload = Workload(gpu, **HOST_BOUND_FORWARD)
    options = options if setting == "log_every_n_steps" else {}
    summary = run("lightning", tmp_path, workload, trainer_options=options)
    assert causes(summary) == ["sync"]
    assert f"syncs at {setting} (in lightning/" in summary["verdict"]["evidence"]
    assert setting in summary["verdict"]["advice"]


class AfterUpdate(sm.Callback):
    def __init__(self, action):
        self.action = action

    def on_after_update(self, run):
        self.action(torch.zeros(()).as_subclass(OnGpu))


def compute_then_read(loss):
    OnGpu.gpu.work_on_host(140)
    loss.item()


def synchronize_then_compute(loss):
    torch._C._cuda_synchronize()
    OnGpu.gpu.work_on_host(40)


@pytest.mark.parametrize(
    ("action", "cause"),
    [(read_then_compute, "sync"), (synchronize_then_compute, "sync"), (compute_then_read, "other")],
)
def test_idle_time_between_steps_has_one_cause(action, cause, gpu, tmp_path):
    summary = run("loop", tmp_path, Workload(gpu), AfterUpdate(action))
    assert causes(summary) == [cause]
    assert ("test_gpu_idle.py" in summary["verdict"]["evidence"]) == (cause == "sync")


def test_a_sync_that_comes_only_once_is_not_named(gpu, tmp_path):
    workload = Workload(gpu, hook=lambda loss: len(workload.starts) == 2 and loss.item())
    assert run("loop", tmp_path, workload)["gpu_idle"]["syncs"] == []


def test_idle_time_that_the_loader_explains_is_not_counted_twice(adapter, gpu, tmp_path):
    workload = Workload(gpu, data_ms=120)
    summary = run(adapter, tmp_path, workload)
    assert summary["gpu_idle"]["share"] == approx(workload.idle_share, abs=0.03)
    assert (causes(summary), summary["gpu_idle"]["queue_empty_in"]) == (["data"], ["data"])


def test_the_loader_and_the_host_share_the_idle_time(gpu, tmp_path):
    workload = Workload(gpu, data_ms=50, **HOST_BOUND)
    summary = run("loop", tmp_path, workload)
    assert causes(summary) == ["host", "data"]
    promised = summary["verdict"]["seconds"] + summary["verdict"]["also"][0]["seconds"]
    assert (
        promised <= workload.idle_share * workload.step_seconds * summary["steady"]["steps"] * 1.02
    )


def test_stalls_in_a_pass_do_not_make_a_run_host_bound(gpu, tmp_path):
    def stall(loss):
        gpu.work_on_host(1500 * (len(workload.starts) in (25, 50)))

    summary = run("loop", tmp_path, workload := Workload(gpu, hook=stall, steps=60))
    assert summary["gpu_idle"]["share"] > 0.25
    assert not {"host", "compute"} & set(causes(summary))


@pytest.mark.parametrize(
    ("adapter", "period_seconds"), [*((kind, 1 / 6) for kind in ADAPTERS), ("loop", 1.0)]
)
def test_warm_up_validations_and_saves_are_left_out(adapter, period_seconds, tmp_path, monkeypatch):
    class SlowSave(sm.Callback):
        def checkpoint_due(self, boundary):
            return self.run.step == 50

        def on_checkpoint(self, decision):
            gpu.work_on_host(2000)

    def compile_first(loss):
        gpu.work_on_host(3000 * (len(workload.starts) in (0, 4)))

    gpu = SimulatedGpu(period_seconds).install(monkeypatch)
    workload = Workload(gpu, hook=compile_first, steps=80)
    settings = {"val_data": sentences(16), "val_every_steps": 40}
    summary = run(adapter, tmp_path, workload, SlowSave(), **settings)
    assert workload.idle_share > 0.3
    assert summary["gpu_idle"]["share"] < 0.04


def test_profiled_steps_are_left_out(gpu, tmp_path):
    def overhead(loss):
        gpu.work_on_host(900 * torch.autograd._profiler_enabled())

    workload = Workload(gpu, hook=overhead, steps=40)
    summary = train("loop", tmp_path, sm.Profiler(start=20), **workload.settings()).summary
    assert workload.idle_share > 0.3
    assert summary["gpu_idle"]["share"] < 0.02


def test_long_steps_with_a_busy_and_an_idle_half_are_averaged(gpu, tmp_path):
    workload = Workload(gpu, forward=(1100, 20), backward=(900, 900), steps=14)
    summary = run("loop", tmp_path, workload)
    assert summary["gpu_idle"]["share"] == approx(workload.idle_share, abs=0.03)


def with_neighbour(gpu):
    gpu.nvml.processes[77], gpu.neighbour_percent = 80, 80


def with_unreadable_neighbour(gpu):
    with_neighbour(gpu)
    gpu.nvml.errors["nvmlDeviceGetProcessUtilization"] = pynvml.NVML_ERROR_NOT_SUPPORTED


def without_utilization(gpu):
    gpu.nvml.errors["nvmlDeviceGetUtilizationRates"] = pynvml.NVML_ERROR_NOT_SUPPORTED


@pytest.mark.parametrize(
    ("change", "steps", "why"),
    [
        (with_neighbour, 30, "another process"),
        (with_unreadable_neighbour, 30, "another process"),
        (without_utilization, 30, "does not report"),
        (lambda gpu: None, 14, "too few steady steps"),
    ],
)
def test_without_evidence_there_is_no_figure_and_no_verdict(
    change, steps, why, gpu, tmp_path, capsys
):
    change(gpu)
    summary = run("loop", tmp_path, Workload(gpu, steps=steps, **HOST_BOUND))
    assert (summary["gpu_idle"]["share"], causes(summary)) == (None, ["unknown"])
    assert why in summary["verdict"]["evidence"]
    assert "idle time unknown" in (printed := capsys.readouterr().out)
    assert "compute" not in printed


def test_a_mig_slice_gets_no_figure(tmp_path, monkeypatch):
    gpu = SimulatedGpu(mig=True).install(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", list(gpu.nvml.handles)[1])
    summary = run("loop", tmp_path, Workload(gpu, **HOST_BOUND))
    assert "MIG" in summary["gpu_idle"]["unknown"]
    assert causes(summary) == ["unknown"]


def test_a_gpu_without_telemetry_is_not_called_compute_bound(gpu, tmp_path):
    gpu.nvml.errors["nvmlInitWithFlags"] = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    summary = run("loop", tmp_path, Workload(gpu, **HOST_BOUND))
    assert (summary["gpu_idle"], causes(summary)) == (None, ["unknown"])


@pytest.mark.parametrize("processes", [{}, {4242: 50, 77: 0}], ids=["hidden", "an idle context"])
def test_processes_that_run_no_kernels_do_not_count_as_sharing(processes, gpu, tmp_path):
    gpu.nvml.processes = processes
    assert causes(run("loop", tmp_path, Workload(gpu, **HOST_BOUND))) == ["host"]


def test_a_resume_that_takes_few_steps_keeps_the_figure(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("stepmeter.callbacks.gpu_monitor._TOTALS_SECONDS", 0)
    first = run("loop", tmp_path, Workload(gpu, steps=40, **HOST_BOUND), sm.Checkpoint(), steps=30)
    resume = sm.latest_checkpoint(tmp_path / "run")
    workload = Workload(gpu, steps=40, **HOST_BOUND)
    run("loop", tmp_path, workload, sm.Checkpoint(), steps=33, resume=resume)
    summary = read_summary(tmp_path / "run")
    assert summary["steps"] == 33
    assert summary["gpu_idle"]["share"] == approx(first["gpu_idle"]["share"], abs=0.02)


@pytest.mark.parametrize(("adapter", "boards"), [*((kind, 2) for kind in ADAPTERS), ("loop", 1)])
def test_the_idlest_rank_is_reported_unless_ranks_share_a_gpu(adapter, boards, gpu, tmp_path):
    def on_rank(rank):
        gpu.nvml.properties.uuid = f"board-{rank % boards}"
        gpu.nvml.handles = {f"GPU-board-{rank % boards}": 1}
        # Rank 0 waits for rank 1 inside an all-reduce kernel.
        times = HOST_BOUND if rank else {"forward": (10, 3), "backward": (15, 68)}
        settings = Workload(gpu, **times).settings()
        train(adapter, tmp_path, **settings)

    on_ranks(on_rank)
    summary = Job(adapter, tmp_path).summary
    idle = summary["gpu_idle"]
    if boards == 1:
        assert (idle["share"], idle["unknown"]) == (None, "another process uses the GPU")
    else:
        assert (idle["rank"], idle["ranks"], idle["share"]) == (1, 2, approx(0.85, abs=0.03))
        assert "the GPU of rank 1 is idle" in str(summary["verdict"])


def fp32_mfu(share=0.6):
    return sm.Mfu(share * 66.9e12 * 0.093 / TOY_TOKENS)


def test_fp32_products_are_named_and_bf16_wins_what_was_promised(adapter, gpu, tmp_path):
    before = Workload(gpu)
    summary = run(adapter, tmp_path / "before", before, fp32_mfu())
    assert causes(summary) == ["precision"]
    assert "15 times as fast in bf16" in summary["verdict"]["evidence"]
    # The products ran at 80% of the peak, and are three quarters of the passes.
    after = Workload(gpu, forward=(10, 9), backward=(15, 18), steps=60)
    fixed = run(adapter, tmp_path / "after", after, fp32_mfu(), precision="bf16")
    assert "precision" not in causes(fixed)
    assert_promise_holds(summary, before, after)


class OwnAutocast(Toy):
    def forward(self, **batch):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(**batch)


@pytest.mark.parametrize("way", ["tf32", "bf16 weights", "own autocast", "host-bound"])
def test_precision_is_not_named_where_it_would_win_nothing(way, gpu, tmp_path, request):
    workload = Workload(
        gpu, **({"forward": (35, 20), "backward": (55, 35)} if "host" in way else {})
    )
    model = workload.settings()["model"]
    if way == "tf32":
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
        torch.set_float32_matmul_precision("high")
    elif way == "bf16 weights":
        model.bfloat16()
    elif way == "own autocast":
        model = OwnAutocast(model.tamper, keeps_truth=False)
    summary = run("loop", tmp_path, workload, fp32_mfu(0.45), model=model)
    assert causes(summary) == ["host" if "host" in way else "compute"]


def test_convolutions_use_tf32_unless_it_is_switched_off(gpu, tmp_path, monkeypatch):
    class Convolving(Toy):
        def forward(self, **batch):
            self.filters(torch.ones(4, 8, 8, 8)).sum().backward()
            return super().forward(**batch)

    def verdict(directory):
        workload = Workload(gpu)
        model = Convolving(workload.settings()["model"].tamper, keeps_truth=False)
        model.filters = torch.nn.Conv2d(8, 8, 3, padding=1)
        return causes(run("loop", directory, workload, model=model))

    # A GPU so slow that this model's 0.65 MFLOP fill much of a step.
    peaks = {"fp32": 1.2e7, "tf32": 9e7, "bf16": 1.8e8}
    monkeypatch.setattr("stepmeter.hardware.peaks.peak_flops", lambda _, dtype, *a: peaks[dtype])
    assert verdict(tmp_path / "default") == ["compute"]
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert verdict(tmp_path / "off") == ["precision"]


def test_a_card_without_bf16_is_told_to_use_fp16(gpu, tmp_path):
    gpu.nvml.properties.name, gpu.nvml.properties.major = "Tesla T4", 7
    summary = run("transformers", tmp_path, Workload(gpu), fp32_mfu(0.6 * 8.1 / 66.9))
    assert summary["verdict"]["advice"] == "fp16=True"


def test_watching_for_syncs_leaves_the_script_as_it_was(adapter, gpu, tmp_path):
    def strict_read(loss):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            loss.item()

    jobs = []
    for monitored in (True, False):
        settings = Workload(gpu, hook=strict_read, steps=6).settings()
        with warnings.catch_warnings(record=True) as shown:
            warnings.filterwarnings("error", ".*ynchroniz")
            jobs.append(train(adapter, tmp_path / str(monitored), monitored=monitored, **settings))
            assert all(each[1] is None or hasattr(each[1], "flags") for each in warnings.filters)
        assert not [each for each in shown if "ynchroniz" in str(each.message)]
    assert line_of(strict_read, ".item()") in str(jobs[0].summary["gpu_idle"]["syncs"])
    assert gpu.debug_mode == 0
    assert same_weights(jobs[0].model, jobs[1].model)


def test_an_error_in_a_watched_step_puts_everything_back(gpu, tmp_path):
    filters, synchronize = list(warnings.filters), torch._C._cuda_synchronize
    workload = Workload(gpu, hook=lambda loss: gpu.debug_mode and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run("loop", tmp_path, workload)
    assert (gpu.debug_mode, warnings.filters) == (0, filters)
    assert torch._C._cuda_synchronize == synchronize


def test_a_script_that_uses_the_debug_mode_keeps_it(gpu, tmp_path):
    gpu.debug_mode = 2
    summary = run("loop", tmp_path, Workload(gpu, **HOST_BOUND))
    assert (gpu.debug_mode, summary["gpu_idle"]["syncs"], causes(summary)) == (2, None, ["host"])


def test_measuring_adds_no_event_and_no_copy(tmp_path, monkeypatch):
    counts = []
    for callbacks in ([sm.GpuMonitor()], []):
        with monkeypatch.context() as patches:
            gpu = SimulatedGpu().install(patches)
            settings = Workload(gpu).settings() | {"options": {"defaults": False}}
            train("loop", tmp_path / str(len(callbacks)), *callbacks, **settings)
        counts.append((gpu.recorded, gpu.slots_made))
    assert counts[0] == counts[1]
