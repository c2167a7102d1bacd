import json
import multiprocessing
import os
import pickle
import resource
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from lightning.pytorch.profilers import PyTorchProfiler
from pytest import approx
from torch.profiler import profile, record_function, schedule
from torch.utils.data import default_collate

import stepmeter as sm
from stepmeter.analysis.profile import latest_profile
from stepmeter.analysis.rows import steady
from stepmeter.analysis.stored import read_summary
from stepmeter.callbacks.profiler.trace import Trace, another_profiler_runs
from stepmeter.records.types import ProfileRequest
from support.processes import Child, on_ranks
from support.resuming import At, again, job, record_of, warnings_of
from support.simulated_device import SimulatedQueue
from support.stalls import SimulatedClock, Stall, stalled
from support.stored_runs import command
from support.toy import Toy, same_weights, sentences
from support.trainers import Job, train


def labelled(model, loss):
    """The model itself writes into the trace which of its passes were recorded."""
    with record_function(f"pass {model.step}" if model.training else "pass of a validation"):
        return loss * 1


def names_in(path):
    return Counter(event["name"] for event in json.loads(Path(path).read_bytes())["traceEvents"])


def passes_in(path):
    return {name: count for name, count in names_in(path).items() if name.startswith("pass ")}


def captured(run):
    return [(event["first_step"], event["last_step"]) for event in run.events("profile")]


def ask_at(step, steps):
    return At(step, lambda run: run.request(ProfileRequest(steps)))


@pytest.fixture(autouse=True)
def _no_profiler_stays():
    yield
    assert not torch.autograd._profiler_enabled()


@pytest.mark.parametrize("start", [1, 3])
def test_just_the_chosen_steps_are_captured_and_training_is_unchanged(adapter, start, tmp_path):
    def run(name, *callbacks):
        made = job(adapter, tmp_path / name, *callbacks, accumulate=2, data=sentences(24))
        noisy = made.model.tamper
        made.model.tamper = lambda model, loss: labelled(model, noisy(model, loss))
        return made.run()

    plain, profiled = run("plain"), run("profiled", sm.Profiler(steps=2, start=start))
    assert same_weights(plain.model, profiled.model)
    assert record_of(plain.run_dir) == record_of(profiled.run_dir)
    assert not (plain.run_dir / "stepmeter-profiles").exists()
    assert captured(profiled) == [(start, start + 1)]
    [path] = (profiled.run_dir / "stepmeter-profiles").iterdir()
    assert str(path) == profiled.events("profile")[0]["path"]
    # From step 3 the capture goes on into the next epoch.
    assert passes_in(path) == {f"pass {start}": 2, f"pass {start + 1}": 2}
    assert any("11 to 36% slower" in event["text"] for event in profiled.events("message"))
    found = latest_profile(profiled.run_dir)
    assert (found["first_step"], found["last_step"], found["on_gpu"]) == (start, start + 1, False)
    assert {"data", "forward", "backward", "optimizer"} <= found["idle_ms_by_part"].keys()


def test_a_profiler_that_waits_has_no_hook_in_a_step():
    assert {name for name in vars(sm.Profiler) if name.startswith("on_") or "_due" in name} == {
        "on_train_begin",
        "on_request",
    }


def test_requests_are_answered_once_each_and_not_during_a_capture(adapter, tmp_path):
    callbacks = sm.Profiler(), sm.Profiler(1, start=8), ask_at(2, 3), ask_at(3, 1), ask_at(9, 1)
    run = train(adapter, tmp_path, *callbacks, model=Toy(labelled), steps=9)
    busy, first, second, late = run.events("profile")
    assert "another torch.profiler is running" in busy["error"]
    assert list(passes_in(first["path"])) == ["pass 3", "pass 4", "pass 5"]
    assert list(passes_in(second["path"])) == ["pass 8"]
    assert (late["path"], late["error"]) == (None, "the run ended before step 10")


def slowed_by_the_profiler(monkeypatch):
    """Steps of 20 ms, whose loader takes 2 s under the profiler. So do its start and its write."""
    SimulatedClock().install(monkeypatch)
    slow = Stall(2.0)
    for name in ("__init__", "write"):
        original = getattr(Trace, name)
        monkeypatch.setattr(Trace, name, lambda *args, then=original: slow() or then(*args))
    return stalled(
        30, data=lambda: torch.autograd._profiler_enabled() and slow(), forward=Stall(0.02)
    )


def assert_judged_without_the_capture(summary):
    assert summary["steady"]["step_ms"] == approx(20, abs=2)
    assert (summary["verdict"]["cause"], summary["verdict"]["also"]) == ("compute", [])
    assert "other" not in summary["verdict"]["evidence"]


@pytest.mark.parametrize("late", [False, True])
def test_a_capture_is_no_part_of_the_steady_figures(adapter, late, tmp_path, monkeypatch):
    settings = slowed_by_the_profiler(monkeypatch)
    if late:
        SimulatedQueue(clock=lambda: time.perf_counter()).install(monkeypatch)
    run = train(adapter, tmp_path, sm.Profiler(start=15), **settings)
    assert_judged_without_the_capture(run.summary)
    assert run.summary["steady"]["steps"] + run.summary["warmup"]["steps"] == 27
    assert run.summary["seconds"]["profiler"] == approx(4, abs=0.1)
    assert not run.events("slow_step")
    slow = [row["step"] for row in run.rows if row["step_ms"] > 1000]
    assert (slow, max(run.column("step_ms"))) == ([15, 16, 17], approx(2020, abs=20))
    stored = sm.read_run(run.run_dir)
    assert not steady(stored.steps, stored.events)[14:17].any()
    (run.run_dir / "summary.json").unlink()
    assert read_summary(run.run_dir)["steady"] == approx(run.summary["steady"], abs=1e-3)


def test_a_kill_in_a_capture_leaves_its_steps_out_and_a_resume_counts_them(tmp_path, monkeypatch):
    settings = slowed_by_the_profiler(monkeypatch)
    kill = At(18, lambda run: (run.flush(), os.kill(os.getpid(), signal.SIGKILL)))
    first = Job(
        "loop",
        tmp_path,
        (sm.Profiler(5, 15), sm.Checkpoint(10, asynchronous=False), kill),
        **settings,
    )
    assert Child(first.run).wait() == -signal.SIGKILL
    assert read_summary(first.run_dir)["steps"] == 17
    assert read_summary(first.run_dir)["steady"]["step_ms"] == approx(20, abs=2)
    assert command("summary", first.run_dir).exit_code == 0
    resume = sm.latest_checkpoint(first.run_dir)
    resumed = train("loop", tmp_path, sm.Checkpoint(10), resume=resume, **settings)
    stored = sm.read_run(resumed.run_dir)
    assert steady(stored.steps, stored.events).sum() == resumed.summary["steady"]["steps"] == 28


def test_a_validation_ends_a_capture_and_does_not_pay_for_it(adapter, tmp_path, monkeypatch):
    settings = slowed_by_the_profiler(monkeypatch) | {"model": Toy(labelled)}
    settings |= {"val_data": sentences(4), "val_every_steps": 4, "steps": 8}
    run = train(adapter, tmp_path, sm.Profiler(4, start=3), **settings)
    [event] = run.events("profile")
    assert list(passes_in(event["path"])) == ["pass 3", "pass 4"]
    assert "steps 3 to 4, until a validation" in event["text"]
    assert run.summary["steady"]["steps"] + run.summary["warmup"]["steps"] == 6
    assert run.summary["seconds"]["validation"] < 1 > run.events("validation")[0]["seconds"]


def test_a_resume_captures_only_if_it_takes_the_first_step_again(adapter, tmp_path):
    def attempt(steps):
        callbacks = sm.Profiler(3, start=2), sm.Profiler(1, start=6), sm.Checkpoint(1)
        return again(adapter, tmp_path, *callbacks, steps=steps)

    cut, never = attempt(3).events("profile")
    assert "steps 2 to 3, until the end of the run" in cut["text"]
    assert never["error"] == "the run ended before step 6"
    assert captured(attempt(7))[2:] == [(6, 6)]


@pytest.mark.parametrize(("fails_at", "kept"), [(2, (None, None)), (3, (2, 2))])
def test_an_error_in_a_capture_is_raised_and_keeps_the_whole_steps(
    adapter, fails_at, kept, tmp_path
):
    run = Job(adapter, tmp_path, (sm.Profiler(start=2), At(fails_at, lambda run: 1 / 0)))
    with pytest.raises(ZeroDivisionError):
        run.run()
    assert captured(run) == [kept]
    assert (latest_profile(run.run_dir) or {}).get("last_step") == kept[1]


def test_a_pause_in_a_capture_saves_and_keeps_the_trace(adapter, tmp_path):
    pause = At(3, lambda run: run.request_pause("time is up"))
    run = Job(adapter, tmp_path, (sm.Profiler(5, start=2), sm.Checkpoint(2), pause))
    with pytest.raises(SystemExit, match="75"):
        run.run()
    assert (captured(run), sm.latest_checkpoint(run.run_dir) is None) == ([(2, 3)], False)
    assert latest_profile(run.run_dir)["last_step"] == 3


def test_a_loader_worker_that_starts_in_a_capture_does_not_record(tmp_path):
    def collate(samples):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        value = torch.zeros(1)
        for _ in range(100_000):
            value.add_(1)
        growth_mb.value = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        return default_collate(samples)

    growth_mb = multiprocessing.RawValue("d", -1)
    run = train("loop", tmp_path, sm.Profiler(1, 1), data=sentences(4), workers=1, collate=collate)
    assert captured(run) == [(1, 1)]
    assert 0 <= growth_mb.value < 8


def test_a_full_disk_costs_the_trace_and_leaves_nothing_of_it(tmp_path):
    def run():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
        done = train("loop", tmp_path, sm.Profiler(start=2))
        return done.events("profile"), done.summary["ended"]["cause"]

    [event], cause = Child(run).result()
    assert (cause, event["path"]) == ("finished", None)
    assert "the disk may be full" in event["error"]
    assert not list((tmp_path / "run/stepmeter-profiles").iterdir())


def test_lightnings_own_profiler_keeps_its_trace(tmp_path):
    # It is waiting for its turn at step 2.
    own = PyTorchProfiler(tmp_path / "own", schedule=schedule(wait=2, warmup=1, active=2))
    options = {"model": Toy(labelled), "steps": 7, "trainer_options": {"profiler": own}}
    run = train("lightning", tmp_path, sm.Profiler(start=2), **options)
    assert "another torch.profiler is running" in run.events("profile")[0]["error"]
    assert passes_in(next((tmp_path / "own").glob("*.json")))
    assert not run.events("excluded_steps")


def test_a_users_profiler_keeps_its_trace(tmp_path):
    with profile() as own:
        run = train("loop", tmp_path, sm.Profiler(start=2), model=Toy(labelled))
    assert captured(run) == [(None, None)]
    assert sum(event.name.startswith("pass ") for event in own.events()) == 5
    assert not another_profiler_runs()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch may refuse the second profiler")
@pytest.mark.parametrize("stop", [4, 7])
def test_a_profiler_that_starts_during_a_capture_keeps_its_trace(stop, tmp_path):
    own = profile()
    callbacks = At(3, lambda run: own.start()), At(stop, lambda run: own.stop())
    run = train("loop", tmp_path, sm.Profiler(start=2), *callbacks, model=Toy(labelled), steps=8)
    assert "was started during the capture" in run.events("profile")[0]["error"]
    assert sum(event.name.startswith("pass ") for event in own.events()) == stop - 3


def test_a_request_of_one_rank_captures_the_same_steps_on_all(adapter, tmp_path):
    def main(rank):
        callbacks = [sm.Profiler(), *[ask_at(2, 2)] * rank]
        options = {"model": Toy(labelled), "steps": 9, "data": sentences(80)}
        if adapter == "loop":
            plain = train(adapter, tmp_path / "plain", **options | {"model": Toy(labelled)})
        run = train(adapter, tmp_path, *callbacks, **options)
        return adapter != "loop" or same_weights(plain.model, run.model)

    assert on_ranks(main) == [True, True]
    [(first, last)] = captured(Job(adapter, tmp_path))
    paths = sorted((tmp_path / "run/stepmeter-profiles").iterdir())
    assert [path.name.rpartition("-")[2] for path in paths] == ["0.json", "1.json"]
    assert [list(passes_in(path)) for path in paths] == [[f"pass {first}", f"pass {last}"]] * 2


def test_what_fails_on_one_rank_holds_up_none(tmp_path):
    def fail(*_):
        raise OSError("it is broken")

    def main(rank):
        profilers = sm.Profiler(1, start=2), sm.Profiler(1, start=4), sm.Profiler(1, start=7)
        start, own = Trace.__init__, profile()
        faults = (
            At(1, lambda run: setattr(Trace, "__init__", fail)),
            At(2, lambda run: (setattr(Trace, "__init__", start), setattr(Trace, "write", fail))),
            At(6, lambda run: own.start()),
            At(8, lambda run: own.stop()),
        )
        train("loop", tmp_path, *profilers, *faults * rank, steps=9, data=sentences(80))
        return torch.autograd._profiler_enabled()

    assert on_ranks(main) == [False, False]
    run = Job("loop", tmp_path)
    unstarted, written, busy = run.events("profile")
    assert (unstarted["error"], written["first_step"]) == ("it is broken (rank 1)", 4)
    assert "a trace is missing: it is broken (rank 1)" in warnings_of(run)
    assert "another torch.profiler" in busy["error"]


def test_it_comes_from_yaml_and_a_fresh_start_sets_its_traces_aside(tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        "callbacks:\n  - Profiler: {steps: 1, start: 1}"
    )
    first = train("loop", tmp_path, options={"config": config})
    [profiler] = (each for each in first.monitor.callbacks if isinstance(each, sm.Profiler))
    assert vars(pickle.loads(pickle.dumps(profiler))).items() >= {("steps", 1), ("start", 1)}
    second = train("loop", tmp_path, profiler)
    assert captured(second) == [(1, 1)]
    for pattern in ("stepmeter-profiles/*", "abandoned/*/stepmeter-profiles/*"):
        assert len(list(second.run_dir.glob(pattern))) == 1


@pytest.mark.parametrize("given", [{"steps": 0}, {"start": 0}, {"start": 2.5}, {"steps": "3"}])
def test_bad_arguments_are_refused(given):
    with pytest.raises(ValueError, match=f"{next(iter(given))} must be a whole number, 1 or more"):
        sm.Profiler(**given)
    if "steps" in given:
        with pytest.raises(ValueError, match="steps must be a whole number"):
            ProfileRequest(**given)


@pytest.mark.gpu
def test_on_a_gpu_the_trace_shows_the_kernels_and_what_left_it_idle(adapter, tmp_path):

    def wait_then_sleep(model, loss):
        torch.cuda._sleep(50_000_000)
        loss.item()
        time.sleep(0.5)
        return loss

    model = Toy(wait_then_sleep, keeps_truth=False)
    run = train(adapter, tmp_path, sm.Profiler(2, start=3), model=model, device="cuda")
    found = latest_profile(run.run_dir)
    assert found["on_gpu"]
    assert "spin_kernel" in found["kernels"][0]["name"]
    assert found["kernels"][0]["calls"] == 1
    assert any(each["operator"] for each in found["kernels"])
    assert found["idle_ms_by_part"]["forward"] >= 490
    slept = [gap for gap in found["gaps"] if gap["ms"] >= 490 and gap["part"] == "forward"]
    assert {gap["step"] for gap in slept} == {3, 4}
    assert all("after aten::item waited for the GPU" in gap["host"] for gap in slept)
