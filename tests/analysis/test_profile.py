import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from stepmeter.analysis.kineto import read_trace
from stepmeter.analysis.profile import analyze
from stepmeter.callbacks.profiler.trace import Trace
from support.kineto import GELU, GEMM, LOADER, CudaTrace, profiled_run, two_steps
from support.stored_runs import command


@pytest.fixture
def found(tmp_path):
    return analyze(read_trace(two_steps().write(tmp_path / "t.json")))


def test_streams_overlap_and_a_save_is_neither_busy_nor_idle(found):
    assert (found["first_step"], found["last_step"], found["on_gpu"]) == (5, 6, True)
    assert (found["busy_ms"], found["idle_ms"]) == approx((58.5, 44), abs=1e-3)
    parts = {"data": 20, "forward": 15.15, "optimizer": 8.85}
    assert found["idle_ms_by_part"] == approx(parts, abs=1e-3)
    assert found["short_gaps_ms"] == approx(0.1, abs=1e-3)


def test_kernels_are_ranked_with_the_operator_that_launched_them(found):
    ranked = [(each["name"], each["calls"], round(each["ms"], 2)) for each in found["kernels"]]
    assert ranked == [
        (GEMM, 2, 34.8),
        (GELU, 2, 15.05),
        ("ncclDevKernel", 1, 10),
        ("Memset", 1, 3.65),
    ]
    assert found["kernels"][0]["operator"] == "aten::mm"
    assert found["kernels"][0]["share"] == approx(34.8 / 63.5, abs=1e-4)


def test_each_long_gap_says_what_the_host_was_doing(found):
    gaps = [
        (gap["part"], round(gap["ms"], 2), gap["host"]) for gap in found["gaps"] if gap["step"] == 6
    ]
    assert gaps[:3] == [
        ("data", 20, LOADER),
        ("forward", 15.05, "Python code before aten::add, after aten::item waited for the GPU"),
        ("optimizer", 8.85, "Optimizer.step#AdamW.step > cudaMalloc"),
    ]


def test_a_wide_label_does_not_hide_the_python_code_in_it(tmp_path):
    trace = CudaTrace()
    trace.step(1, 100, forward=0, optimizer=90)
    trace.add("user_annotation", "Optimizer.step#AdamW.step", 0, 100)
    trace.add("user_annotation", "DistributedDataParallel.forward", 0, 89)
    trace.launch("aten::mm", 0, GEMM, 0, 30)
    trace.launch("aten::add", 50, GELU, 50, 100)
    [gap] = analyze(read_trace(trace.write(tmp_path / "t.json")))["gaps"]
    assert gap["host"] == "DistributedDataParallel.forward > Python code before aten::add"


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 30)), min_size=1, max_size=12))
def test_idle_time_is_every_millisecond_without_a_kernel(tmp_path, kernels):
    trace, busy = CudaTrace(), np.zeros(130, bool)
    trace.step(1, 100, data=0, forward=10, backward=55)
    for stream, (start, length) in enumerate(kernels):
        trace.launch("aten::mm", 0.5, GEMM, start, start + length, stream=stream)
        busy[start : start + length] = True
    found = analyze(read_trace(trace.write(tmp_path / "t.json")))
    assert (found["busy_ms"], found["idle_ms"]) == approx(
        (busy.sum(), (~busy[:100]).sum()), abs=1e-3
    )
    assert found["idle_ms_by_part"].get("forward", 0) == approx((~busy[10:55]).sum(), abs=1e-3)


def test_operators_have_the_self_times_that_torch_gives_them(tmp_path):
    model, trace = (
        torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()),
        Trace(torch.device("cpu")),
    )
    model(torch.ones(64, 64)).sum().backward()
    torch.nn.functional.softmax(torch.ones(3), 0)
    trace.end_step(1, [("forward", 0.0)])
    trace.stop()
    trace.write(path := tmp_path / "t.json")
    truth = {each.key: each for each in trace._profile.key_averages()}
    operators = analyze(read_trace(path))["kernels"]
    assert len(operators) == 15
    # torch merges an operator with a lone call of itself, and so loses that call's time.
    for each in (each for each in operators if each["calls"] == truth[each["name"]].count):
        assert each["ms"] * 1e3 == approx(truth[each["name"]].self_cpu_time_total, abs=1)


def test_summary_reads_the_trace_of_a_moved_run_without_torch(tmp_path):
    run = profiled_run(tmp_path / "run", two_steps())
    code = "import sys; sys.modules['torch'] = None; from stepmeter.cli import app; app()"
    text = subprocess.check_output([sys.executable, "-c", code, "summary", run], encoding="utf-8")
    for part in (
        "steps 5 to 6",
        "GPU idle 43%",
        "6 kernels/step",
        "... 55%",
        "20 ms in data",
        LOADER,
    ):
        assert part in " ".join(text.split())
    assert json.loads(command("summary", run, "--json").output)["profile"]["calls"] == 6


@pytest.mark.parametrize(
    "content",
    [
        None,
        b"",
        b'{"traceEvents":[{"ph":"X"',
        b"[" * 9999,
        b'{"traceEvents":[],"stepmeter_parts":{}}',
    ],
    ids=["deleted", "empty", "torn", "deep", "no step"],
)
def test_a_trace_that_cannot_be_read_costs_only_its_lines(content, tmp_path):
    run = profiled_run(tmp_path / "run", two_steps())
    path = run / "stepmeter-profiles/t.json"
    path.unlink() if content is None else path.write_bytes(content)
    result = command("summary", run)
    assert (result.exit_code, "verdict" in result.output) == (0, True)
    assert "cannot be read" in result.output


def test_a_label_cannot_steer_the_terminal(tmp_path):
    trace = two_steps()
    for event in trace.events:
        event["name"] = event["name"].replace("DataLoader", "\x1b[2J").replace("sm90", "\x1b[2J")
    output = command("summary", profiled_run(tmp_path / "run", trace)).output
    assert ("\x1b" in output, output.count(r"\x1b[2J")) == (False, 3)
