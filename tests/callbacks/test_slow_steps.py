"""Slow steps through the real trainers, on a clock that only the planted stalls move."""

import _thread
import gc
import linecache
import os
import random
import signal
import threading
import time
import weakref

import pytest
import torch
from pytest import approx

import stepmeter as sm
from stepmeter.analysis.stored import read_summary
from stepmeter.analysis.summary_text import render_summary
from stepmeter.callbacks.slow_steps.sampler import StackSampler
from stepmeter.hardware.cpu_time import CpuCounters, CpuTime
from support.processes import Child, on_ranks
from support.simulated_device import SimulatedQueue
from support.stalls import SimulatedClock, stalled
from support.toy import Toy, sentences
from support.trainers import Job, train


class Machine:
    """The simulated clock and the kernel's counters, and stalls that last until they are seen."""

    def __init__(self, monkeypatch):
        self.clock = SimulatedClock().install(monkeypatch)
        self.counters = dict.fromkeys(CpuCounters._fields, 0.0)
        self.samples, self.sampled = [], threading.Event()
        keep = StackSampler._keep

        def spy(sampler, sample):
            keep(sampler, sample)
            self.samples.append(sample)
            self.sampled.set()

        monkeypatch.setattr(StackSampler, "_keep", spy)
        monkeypatch.setattr(StackSampler, "freezes", lambda sampler: [])
        monkeypatch.setattr(CpuTime, "read", lambda cpu: CpuCounters(**self.counters))
        monkeypatch.setattr(CpuTime, "waits_for_disk", lambda cpu: False)

    def spend(self, seconds, **counters):
        for name, amount in counters.items():
            self.counters[name] += amount
        self.clock.advance(seconds)

    def stall(self, seconds=3.0, **counters):
        self.sampled.clear()
        assert self.spend(seconds, **counters) or self.sampled.wait(60), "the stall's line"

    def job(self, steps, when, action, part="forward", usual=0.01, model=None):
        """Settings for steps of `usual` seconds, with `action` in `part` of those in `when`."""
        model = model or Toy()

        def at(here):
            def hook(*_):
                self.spend(usual * (here == "forward"))
                if here == part and model.step in when:
                    action()

            return hook

        parts = ("data", "forward", "backward", "optimizer")
        return stalled(steps, model, **{name: at(name) for name in parts})


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def source_at(where):
    name, number = where.split(":")
    assert name == "test_slow_steps.py"
    return linecache.getline(__file__, int(number))


def causes(verdict):
    return [each["cause"] for each in (verdict, *verdict["also"])]


@pytest.mark.parametrize("part", ["data", "forward", "backward", "optimizer"])
def test_one_long_stall_in_a_short_run_is_named_with_its_line(adapter, part, machine, tmp_path):
    job = train(adapter, tmp_path, **machine.job(20, {8}, machine.stall, part))
    (event,) = job.events("slow_step")
    cause = "data" if part == "data" else "code"
    assert (event["step"], event["part"], event["cause"]) == (8, part, cause)
    assert (event["ms"], event["usual_ms"]) == (approx(3010, abs=5), approx(10, abs=2))
    assert "the stall's line" in source_at(event["where"])
    verdict = job.summary["verdict"]
    assert (causes(verdict), verdict["seconds"]) == (["stalls"], approx(3, abs=0.01))
    assert f"{cause} at {event['where']}: 3 s in step 8" in verdict["evidence"]
    assert {sample.step for sample in machine.samples} == {8}


def test_collections_in_one_step_of_fifty_are_named_with_their_period(machine, tmp_path, capsys):
    def slow_collection(phase, info):
        machine.spend(0.29 * (phase == "stop" and info["generation"] == 2))

    def collect():
        gc.callbacks.insert(0, slow_collection)
        gc.collect()
        gc.callbacks.remove(slow_collection)

    before = list(gc.callbacks)
    job = train("loop", tmp_path, **machine.job(210, range(50, 999, 50), collect, usual=0.007))
    assert gc.callbacks == before
    events = job.events("slow_step")
    assert [(e["step"], e["cause"]) for e in events] == [(n, "gc") for n in (50, 100, 150, 200)]
    assert "gc.collect()" in source_at(where := events[0]["where"])
    printed = capsys.readouterr().out
    assert f"every 50th step, gc at {where}, 290 ms: 1.16 s in 4 steps" in printed
    assert "worst: step" in printed
    assert "gc.freeze()" in job.summary["verdict"]["advice"]


def test_an_automatic_collection_blames_no_line(machine, tmp_path):
    def allocate():
        gc.callbacks.insert(0, slow := lambda phase, info: machine.spend(phase == "stop"))
        kept, began = [], time.perf_counter()
        while time.perf_counter() - began < 1:
            kept.append([])
        gc.callbacks.remove(slow)

    (event,) = train("loop", tmp_path, **machine.job(14, {12}, allocate)).events("slow_step")
    assert (event["cause"], event["where"]) == ("gc", None)
    assert event["detail"].startswith("automatic collection")


def test_a_recompile_has_its_reason_and_quotes_no_text(machine, tmp_path):
    def backend(graph, inputs):
        machine.spend(2)
        return graph

    def scale(tensor, text):
        return tensor * 2 if text == "a private sample" else tensor * 3

    def run():
        # torch.compile stamps its records with this clock.
        time.time_ns = lambda: int(time.time() * 1e9)
        compiled = torch.compile(scale, backend=backend, fullgraph=True)
        compiled(torch.ones(1), "a private sample")
        settings = machine.job(14, {12}, lambda: compiled(torch.ones(1), "another"))
        return train("loop", tmp_path, **settings).events("slow_step")

    (event,) = Child(run).result()
    assert event["cause"] == "compile"
    assert "compiled scale" in event["detail"]
    if torch.__version__ >= "2.8":
        assert event["detail"] == "recompiled scale: text changed"


@pytest.mark.parametrize(
    ("counters", "cause", "detail"),
    [
        ({"queued_seconds": 2.5}, "contention", "waiting for a CPU core"),
        ({"throttled_seconds": 2.5}, "contention", "throttled by the cgroup's CPU quota"),
        ({"sleeps": 500, "other_threads_seconds": 3}, "contention", "waiting for other threads"),
        ({"running_seconds": 1, "queued_seconds": 2}, "code", ""),
        ({"disk_bytes": 1e9}, "storage", ""),
        ({"running_seconds": 3, "kernel_seconds": 2.5, "page_faults": 1e6}, "allocator", "page"),
    ],
)
def test_the_kernels_counters_give_the_cause(counters, cause, detail, machine, tmp_path):
    settings = machine.job(30, {25}, lambda: machine.stall(**counters))
    (event,) = train("loop", tmp_path, **settings).events("slow_step")
    assert (event["cause"], event["where"] is None) == (cause, cause == "contention")
    assert event["detail"].startswith(detail)


def test_a_busy_machine_with_a_median_of_40_ms_and_a_mean_of_188(adapter, machine, tmp_path):
    draw = random.Random(0)
    busy = {step for step in range(6, 61) if draw.random() < 0.4}
    seconds = 0.148 * 60 / len(busy)
    settings = machine.job(
        60, busy, lambda: machine.spend(seconds, queued_seconds=seconds), usual=0.04
    )
    summary = train(adapter, tmp_path, **settings).summary
    assert (summary["step_ms"]["p50"], summary["step_ms"]["mean"]) == approx((40, 188), abs=2)
    assert causes(summary["verdict"]) == ["stalls"]
    (cause,) = summary["slow_steps"]["causes"]
    assert (cause["cause"], cause["steps"]) == ("contention", len(busy))


def test_a_step_is_judged_for_its_size(adapter, machine, tmp_path):
    draw = random.Random(0)
    lengths = [draw.choice([4, 4, 8, 8, 8, 24]) for _ in range(60)]
    lengths[2:8], lengths[44] = [4, 8, 24, 8, 24, 8], 400
    data = [sample for n in lengths for sample in sentences(4, n, real=n)]
    model = Toy(lambda model, loss: machine.spend(lengths[model.step - 1] / 100) or loss)
    job = train(adapter, tmp_path, model=model, data=data)
    assert {event["cause"] for event in job.events("slow_step")} == {"batch"}
    assert 45 in (steps := [event["step"] for event in job.events("slow_step")])
    assert len(steps) < lengths.count(24) / 2
    assert causes(job.summary["verdict"]) == ["compute"]
    assert "batch: " in render_summary(job.summary)


@pytest.mark.parametrize(("first", "steps"), [(30, 80), (30, 42)])
def test_a_lasting_change_of_pace_is_no_stall(first, steps, machine, tmp_path):
    settings = machine.job(steps, range(first, 99), lambda: machine.spend(0.4), usual=0.1)
    job = train("loop", tmp_path, **settings)
    assert [event["step"] for event in job.events("slow_step")] == [first]
    assert causes(job.summary["verdict"]) == ["compute"]


def test_slow_steps_in_a_row_all_count_when_the_pace_returns(machine, tmp_path):
    job = train("loop", tmp_path, **machine.job(40, range(20, 32), lambda: machine.spend(0.4)))
    assert [event["step"] for event in job.events("slow_step")] == list(range(20, 32))
    assert job.summary["verdict"]["seconds"] == approx(4.8, abs=0.02)


def test_a_bursty_loader_is_data_and_a_stall_beside_it_counts_once(adapter, machine, tmp_path):
    settings = machine.job(48, range(4, 99, 4), lambda: machine.spend(0.2), "data")
    settings["model"].register_forward_hook(lambda m, *_: machine.spend(2 * (m.step == 30)))
    summary = train(adapter, tmp_path, **settings).summary
    assert sorted(causes(summary["verdict"])) == ["data", "stalls"]
    (stalls,) = (
        c for c in (summary["verdict"], *summary["verdict"]["also"]) if c["cause"] != "data"
    )
    assert stalls["seconds"] == approx(2, abs=0.01)


def test_slow_starts_of_epochs_are_data(adapter, machine, tmp_path):
    class Restarting(torch.utils.data.IterableDataset):
        def __iter__(self):
            machine.spend(1)
            return iter(sentences(48, real=8))

        def __len__(self):
            return 48

    settings = machine.job(1, (), None) | {"data": Restarting(), "epochs": 3}
    job = train(adapter, tmp_path, **settings)
    assert [(e["step"], e["cause"]) for e in job.events("slow_step")] == [
        (13, "data"),
        (25, "data"),
    ]
    assert causes(job.summary["verdict"]) == ["data"]


def test_validations_and_warm_up_are_no_slow_steps(adapter, machine, tmp_path):
    settings = machine.job(24, {1, 3}, lambda: machine.spend(5))
    settings["model"].register_forward_hook(lambda m, *_: machine.spend(not m.training))
    job = train(adapter, tmp_path, val_data=sentences(4), val_every_steps=7, **settings)
    assert (job.events("slow_step"), job.summary["slow_steps"]["steps"]) == ([], 0)


def test_events_are_capped_and_the_totals_are_not(machine, tmp_path, monkeypatch):
    monkeypatch.setattr("stepmeter.callbacks.slow_steps.callback._EVENTS_OF_EACH_CAUSE", 5)
    monkeypatch.setattr("stepmeter.callbacks.slow_steps.callback._LATER_EVENT_SECONDS", 1e9)
    seconds = iter([0.3] + [0.2] * 18 + [1.1])
    settings = machine.job(75, range(12, 72, 3), lambda: machine.spend(next(seconds)))
    job = train("loop", tmp_path, **settings)
    assert [event["step"] for event in job.events("slow_step")] == [12, 15, 18, 21, 24, 69]
    figures = job.summary["slow_steps"]
    assert (figures["steps"], figures["seconds"]) == (20, approx(5, abs=0.02))


def test_a_killed_run_and_its_resume_count_each_slow_step_once(adapter, machine, tmp_path):
    class Killer(sm.Callback):
        def on_step_end(self, step):
            if step.step == 38:
                self.run.flush()
                os.kill(os.getpid(), signal.SIGKILL)

    def run(*callbacks, done=0):
        when = [step - done for step in (12, 24, 36, 48) if step > done]
        settings = machine.job(56, when, lambda: machine.spend(0.4))
        saving, resume = (
            sm.Checkpoint(30, asynchronous=False),
            sm.latest_checkpoint(tmp_path / "run"),
        )
        return train(adapter, tmp_path, saving, *callbacks, resume=resume, **settings)

    assert Child(run, Killer()).wait() == -signal.SIGKILL
    assert Job(adapter, tmp_path).summary["steps"] < 36
    verdict = read_summary(tmp_path / "run")["verdict"]
    assert (verdict["cause"], verdict["seconds"]) == ("stalls", approx(1.2, abs=0.01))
    (cause,) = run(done=30).summary["slow_steps"]["causes"]
    assert (cause["steps"], cause["period"]["steps"]) == (4, 12)


def test_a_slow_step_that_is_reported_after_its_checkpoint_survives_the_resume(machine, tmp_path):
    class Stop(sm.Callback):
        def on_step_end(self, step):
            if step.step == 8:
                raise KeyError

    settings = machine.job(20, {7}, lambda: machine.spend(3))
    with pytest.raises(KeyError):
        train("loop", tmp_path, sm.Checkpoint(7, asynchronous=False), Stop(), **settings)
    resume = sm.latest_checkpoint(tmp_path / "run")
    job = train("loop", tmp_path, sm.Checkpoint(7), resume=resume, **machine.job(20, (), None))
    assert [each["step"] for each in job.summary["slow_steps"]["worst"]] == [7]


@pytest.mark.parametrize(
    ("kind", "part"),
    [("lightning", "data"), ("transformers", "backward"), ("loop", "optimizer")],
)
def test_a_slow_step_on_another_rank_has_that_ranks_line(kind, part, machine, tmp_path):
    def on_rank(rank):
        machine.clock.become_a_ranks(model := Toy())
        when = range(8, 44, 6) if rank else ()
        train(kind, tmp_path, **machine.job(88, when, lambda: machine.stall(1), part, model=model))

    on_ranks(on_rank)
    job = Job(kind, tmp_path)
    events = job.events("slow_step")
    assert [(e["step"], e["rank"], e["part"]) for e in events] == [
        (step, 1, part) for step in range(8, 44, 6)
    ]
    assert all("the stall's line" in source_at(event["where"]) for event in events)
    assert events[0]["time"] < job.rows[30]["time"]
    verdict = job.summary["verdict"]
    assert (causes(verdict), verdict["seconds"]) == (["stalls"], approx(6, abs=0.1))
    assert "on rank 1" in verdict["evidence"]


def test_on_a_device_a_stall_of_the_host_is_found_two_steps_late(machine, tmp_path, monkeypatch):
    SimulatedQueue(clock=machine.clock.read).install(monkeypatch)
    job = train("loop", tmp_path, **machine.job(20, {14, 20}, machine.stall))
    events = job.events("slow_step")
    assert [event["step"] for event in events] == [14, 20]
    assert all("the stall's line" in source_at(event["where"]) for event in events)


def test_slow_work_on_the_device_blames_no_line_of_the_host(machine, tmp_path, monkeypatch):
    behind, unpaid = [0.0], []
    queue = SimulatedQueue(eagerness=0, clock=lambda: machine.clock.read() + behind[0])
    queue.install(monkeypatch)

    def slow_kernel():
        behind[0] += 3
        unpaid.append(queue.recorded + 1)

    def wait(event):
        if unpaid and event.order >= unpaid[0]:
            unpaid.pop()
            behind[0] -= 3
            machine.stall()

    queue.on_wait = wait
    (event,) = train("loop", tmp_path, **machine.job(24, {14}, slow_kernel)).events("slow_step")
    assert (event["step"], event["part"], event["where"]) == (14, "forward", None)
    assert event["detail"] == "the time went to the device"


def test_a_backward_hook_in_the_autograd_thread_of_a_gpu_is_found(machine, tmp_path):
    def in_foreign_thread():
        done = threading.Event()
        _thread.start_new_thread(lambda: machine.stall() or done.set(), ())
        done.wait(60)

    job = train("loop", tmp_path, **machine.job(14, {12}, in_foreign_thread, "backward"))
    assert "the stall's line" in source_at(job.events("slow_step")[0]["where"])


def test_a_sample_keeps_no_tensor_alive(machine, tmp_path):
    alive = []

    def with_a_tensor():
        tensor = torch.ones(1)
        alive.append(weakref.ref(tensor))
        machine.stall()

    gc.disable()
    try:
        train("loop", tmp_path, **machine.job(14, {12}, with_a_tensor))
        assert alive[0]() is None
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_failure_warns_once_and_leaves_no_rank_waiting(machine, tmp_path, monkeypatch):
    def on_rank(rank):
        if rank == 0:
            monkeypatch.setattr(CpuTime, "read", lambda cpu: 1 / 0)
        before = list(gc.callbacks)
        job = train("loop", tmp_path, **machine.job(40, {12}, lambda: machine.spend(3)))
        return len(job.truth), gc.callbacks == before

    assert on_ranks(on_rank) == [(20, True)] * 2
    (warning,) = Job("loop", tmp_path).events("warning")
    assert warning["text"].startswith("looking for slow steps failed")


@pytest.mark.gpu
@pytest.mark.parametrize("on_host", [True, False])
def test_on_a_gpu_the_host_is_blamed_only_for_its_own_stall(on_host, tmp_path):
    def stall():
        if on_host:
            time.sleep(1)
        else:
            torch.cuda._sleep(2_000_000_000)

    model, calls = Toy(keeps_truth=False), iter(range(1, 99))
    model.tamper = lambda model, loss: (next(calls) == 20 and stall()) or loss
    job = train("loop", tmp_path, model=model, data=sentences(120), device="cuda")
    (event,) = (each for each in job.events("slow_step") if each["step"] == 20)
    assert event["part"] == "forward"
    assert "time.sleep" in source_at(event["where"]) if on_host else event["where"] is None
