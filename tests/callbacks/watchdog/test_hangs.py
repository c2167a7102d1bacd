"""Planted hangs in real jobs. `benchmarks/hangs.py` has each kind in each adapter."""

import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time

import psutil
import pytest

import stepmeter as sm
from stepmeter.analysis.stored import read_summary
from stepmeter.analysis.summary_text import render_summary
from stepmeter.callbacks.watchdog import gil, inquiry, leaving
from stepmeter.store import commit
from support.endpoint import Endpoint
from support.hangs import (
    Plant,
    block,
    events_in,
    has_flight_recorder,
    hold_gil,
    line_of,
    needs_flight_recorder,
    verdict_in,
)
from support.processes import Child, start_ranks, wait_until
from support.resuming import At, again, job, steps_in
from support.toy import Toy, same_weights, sentences
from support.trainers import Job, train

LIMIT = 0.4
on_linux = pytest.mark.skipif(not gil.IS_SUPPORTED, reason="only Linux shows a held GIL")


def stuck(gate, until=None):
    """An action that opens the gate and waits, for ever or for a condition."""

    def wait(*_):
        gate.flag[0] = 1
        if until is None:
            block()
        wait_until(until)
        gate.flag[0] = 0

    return wait


def in_step(step, action):
    def tamper(model, loss):
        if model.training and model.step == step:
            action()
        return loss

    return Toy(tamper)


def report_of(run_dir, rank=0):
    return (run_dir / f"hang-rank-{rank}.txt").read_text()


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    "plant",
    [
        Plant("blocked", "transformers", ranks=1, culprit=0),
        pytest.param(Plant("worker", "lightning"), marks=needs_flight_recorder),
        pytest.param(Plant("missing", "loop", ranks=3), marks=needs_flight_recorder),
        pytest.param(Plant("mismatched", "loop", culprit=0), marks=needs_flight_recorder),
        pytest.param(Plant("uneven", "lightning"), marks=needs_flight_recorder),
        Plant("stopped", "loop"),
        Plant("stopped", "loop", culprit=0),
        Plant("save", "lightning", culprit=0),
    ],
    ids=lambda plant: f"{plant.kind}-{plant.culprit}",
)
def test_it_names_the_rank_and_its_line_or_state(plant, gate, children, tmp_path, monkeypatch):
    gate.flag, run_dir = plant.has_come, tmp_path / "run"
    if plant.kind == "stopped":
        monkeypatch.setattr(inquiry, "ANSWER_SECONDS", 0.5)
    children += plant.start(tmp_path, sm.Watchdog(LIMIT))
    wait_until(lambda: verdict_in(run_dir))
    verdict = verdict_in(run_dir)
    assert verdict["suspects"] == [plant.culprit]
    assert plant.evidence in verdict["text"]
    for rank in set(range(plant.ranks)) - ({plant.culprit} if plant.kind == "stopped" else set()):
        wait_until(lambda rank=rank: report_of(run_dir, rank).startswith(verdict["text"]))
        assert "Training thread (most recent call last):" in report_of(run_dir, rank)
        if plant.ranks > 1 and has_flight_recorder:
            assert "Last collectives:\n  group 0: " in report_of(run_dir, rank)
    assert all(child.process.is_alive() for child in children)


def test_a_run_that_recovers_says_so_and_books_the_time_once(adapter, gate, tmp_path, capfd):
    run = Job(adapter, tmp_path, (sm.Watchdog(LIMIT),), data=sentences(32))

    def is_reported():
        return events_in(run.run_dir, "hang") and len(run.rows) == 3

    run.model = in_step(4, stuck(gate, until=is_reported))
    run.run()
    (hang,), (recovered,) = run.events("hang"), run.events("hang_recovered")
    assert (hang["step"], hang["part"], hang["action"]) == (4, "forward", "report")
    assert "test_hangs.py" in report_of(run.run_dir)
    assert recovered["seconds"] >= hang["seconds"] >= LIMIT
    seconds = run.summary["seconds"]
    assert 0 < seconds["hung"] <= recovered["seconds"]
    in_rows = sum(run.column("forward_ms")) / 1e3
    assert seconds["forward"] + seconds["hung"] == pytest.approx(in_rows, abs=1e-3)
    assert run.summary["warmup"]["steps"] + run.summary["steady"]["steps"] == 7
    assert 4 not in [event["step"] for event in run.events("slow_step")]
    output = capfd.readouterr()
    assert "the run has recovered" in output.err
    assert "  hang        " in output.out
    assert same_weights(run.model, train(adapter, tmp_path / "plain", data=sentences(32)).model)


def test_a_validation_that_recovers_is_not_charged_the_hang(gate, tmp_path):
    class Faulty(sm.Callback):
        def on_event(self, event):
            assert not event["kind"].startswith("hang")

    wait = stuck(gate, until=lambda: events_in(tmp_path / "run", "hang"))
    model = Toy(lambda model, loss: loss if model.training else wait() or loss)
    run = train("loop", tmp_path, sm.Watchdog(LIMIT), Faulty(), model=model, val_data=sentences(4))
    seconds, (validation,) = run.summary["seconds"], run.events("validation")
    assert run.summary["last_hang"]["part"] == "validation"
    assert 0 <= seconds["validation"] < validation["seconds"] <= sum(seconds.values())
    assert len(run.events("hang_recovered")) == 1
    assert not (run.run_dir / ".stepmeter.hang.json").exists()


def test_an_error_that_ends_a_hang_is_no_recovery(gate, tmp_path):
    def time_out():
        stuck(gate, until=lambda: events_in(tmp_path / "run", "hang"))()
        raise TimeoutError

    run = Job("loop", tmp_path, (sm.Watchdog(LIMIT),), model=in_step(3, time_out))
    with pytest.raises(TimeoutError):
        run.run()
    assert run.events("hang_recovered") == []
    assert read_summary(run.run_dir)["hangs"] == 1


def test_exit_commits_the_write_ends_the_workers_and_resumes(adapter, gate, children, tmp_path):
    run_dir, workers = tmp_path / "run", tmp_path / "workers"
    publish, settings = commit.publish, {"workers": 1, "data": sentences(20), "epochs": 1}

    def publish_late(staged, target):
        if target.stem == "checkpoint-2":
            wait_until(lambda: events_in(run_dir, "hang"))
        publish(staged, target)

    def hang(run):
        workers.write_text(" ".join(str(child.pid) for child in psutil.Process().children()))
        for child in psutil.Process().children():
            child.suspend()
        stuck(gate)()

    def first(url):
        commit.publish = publish_late
        callbacks = sm.Watchdog(LIMIT, "exit"), sm.Checkpoint(2), sm.Notify(url), At(3, hang)
        again(adapter, tmp_path, *callbacks, **settings)

    with Endpoint() as endpoint:
        children.append(Child(first, endpoint.url))
        assert children[0].wait() == 75
    assert any("hangs at step 3" in title for title in endpoint.titles)
    assert steps_in(run_dir) == [2]
    wait_until(lambda: all(is_gone(int(pid)) for pid in workers.read_text().split(" ")))
    (end,) = events_in(run_dir, "end")
    assert (end["cause"], line_of(block) in end["detail"]) == ("interrupted", True)
    hung = read_summary(run_dir)["seconds"]["hung"]

    resumed = again(adapter, tmp_path, sm.Checkpoint(2), **settings)
    assert same_weights(resumed.model, job(adapter, tmp_path / "whole", **settings).run().model)
    seconds = resumed.summary["seconds"]
    assert resumed.summary["hangs"] == 1
    # The two are read at different moments of the exit.
    assert min(hung, seconds["hung"]) >= LIMIT
    assert seconds["hung"] < 2 * hung
    assert seconds["other"] > -1e-3
    assert len(resumed.events("hang")) == 1


def test_a_training_thread_that_wakes_during_the_exit_takes_no_more_steps(gate, children, tmp_path):
    is_ending, has_woken = threading.Event(), threading.Event()

    class SlowEnd(sm.Callback):
        def on_train_end(self, ending):
            is_ending.set()
            has_woken.wait()
            time.sleep(0.2)

    def wake():
        stuck(gate, until=is_ending.is_set)()
        has_woken.set()

    run = Job("loop", tmp_path, (sm.Watchdog(LIMIT, "exit"), SlowEnd()), model=in_step(3, wake))
    children.append(Child(run.run))
    assert children[0].wait() == 75
    assert (run.column("step"), len(run.events("end"))) == ([1, 2], 1)


@pytest.mark.parametrize("hook", ["on_checkpoint", "on_train_end", "on_step_end"])
def test_a_hang_in_the_last_save_or_a_hook_ends_too(hook, gate, children, tmp_path, monkeypatch):
    monkeypatch.setattr(leaving, "ENDING_SECONDS", 1.0 if hook == "on_train_end" else 60.0)
    callback = type("Stuck", (sm.Callback,), {hook: stuck(gate)})()
    callbacks = sm.Watchdog(LIMIT, "exit"), sm.Checkpoint(every_steps=100), callback
    with Endpoint() as endpoint:
        run = Job("lightning", tmp_path, (sm.Notify(endpoint.url, name="gpt"), *callbacks))
        children.append(Child(run.run))
        assert children[0].wait() == 75
    assert [title.split()[1] for title in endpoint.titles] == ["hangs", "interrupted"]
    (hang,), (end,) = run.events("hang"), run.events("end")
    assert line_of(block) in hang["text"]
    assert end["cause"] == read_summary(run.run_dir)["ended"]["cause"] == "interrupted"
    assert read_summary(run.run_dir)["hangs"] == 1


def test_a_run_that_is_killed_while_hung_keeps_the_time(gate, children, tmp_path):
    run_dir = tmp_path / "run"
    callbacks = sm.Watchdog(LIMIT), sm.Checkpoint(2, asynchronous=False), At(4, stuck(gate))
    children.append(Child(again, "loop", tmp_path, *callbacks))
    wait_until(lambda: events_in(run_dir, "hang"))
    children[0].kill()
    killed = read_summary(run_dir)
    assert line_of(block) in render_summary(killed)
    summary = again("loop", tmp_path, sm.Checkpoint(2)).summary
    assert summary["seconds"]["hung"] == killed["seconds"]["hung"] >= LIMIT
    assert read_summary(run_dir)["hangs"] == 1

    train("loop", tmp_path)
    assert read_summary(run_dir)["hangs"] == 0
    assert [path.parents[1].name for path in run_dir.rglob("hang-rank-0.txt")] == ["abandoned"]


@on_linux
def test_a_held_gil_ends_with_status_1_and_the_next_launch_logs_it(gate, children, tmp_path):
    gil.IS_SUPPORTED = True
    run_dir, saving = tmp_path / "run", sm.Checkpoint(2, asynchronous=False)
    watchdog = sm.Watchdog(1, "exit")
    children.append(Child(again, "loop", tmp_path, watchdog, saving, At(3, lambda _: hold_gil())))
    # An earlier test may have run with `action="exit"` in this process.
    has_listened = gil._first_listener.cache_info().currsize
    assert children[0].wait() == (-signal.SIGKILL if has_listened else 1)
    text = f"rank 0 holds the GIL; it is at {line_of(hold_gil)}"
    assert report_of(run_dir).startswith(text)
    again("loop", tmp_path, saving)
    resumed = again("loop", tmp_path, saving)
    assert [hang["text"] for hang in resumed.events("hang")] == [text]
    assert resumed.summary["seconds"]["hung"] >= 1


@on_linux
def test_a_forked_child_gets_no_exit_queue_that_could_end_its_parent():
    def parent():
        gil._exit_queue()
        if not (pid := os.fork()):
            os._exit(gil._exit_queue() >= 0)
        return os.waitpid(pid, 0)[1]

    assert Child(parent).result() == 0


@on_linux
def test_a_held_gil_is_not_interrupted_and_its_recovery_is_logged(gate, tmp_path):
    gil.IS_SUPPORTED = True
    released, release = os.pipe()
    results = []

    def release_once_reported():
        wait_until((tmp_path / "run" / ".stepmeter.hang.json").exists)
        os.write(release, b"x")

    def hold():
        results.append(ctypes.PyDLL(None).poll((ctypes.c_int * 2)(released, 1), 1, 60_000))

    helper = Child(release_once_reported)
    run = train("loop", tmp_path, sm.Watchdog(LIMIT), model=in_step(3, hold))
    helper.result()
    assert results == [1]
    assert "holds the GIL; it is at test_hangs.py" in run.events("hang")[0]["text"]
    assert len(run.events("hang_recovered")) == run.summary["hangs"] == 1
    assert 0 <= run.summary["seconds"]["forward"] < run.rows[2]["forward_ms"] / 1e3


def test_a_suspended_job_is_no_hang(gate, children, tmp_path):
    gil.IS_SUPPORTED = sys.platform == "linux"

    def suspend():
        gate.flag[0] = 1
        os.kill(os.getpid(), signal.SIGSTOP)
        # The watchdog gets a look at the run before that moves on.
        time.sleep(0.15)
        gate.flag[0] = 0

    run = Job("loop", tmp_path, (sm.Watchdog(1, "exit"),), model=in_step(3, suspend))
    children.append(Child(lambda: run.run() and None))
    process = psutil.Process(children[0].process.pid)
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
    time.sleep(4.5)
    process.resume()
    assert children[0].wait() == 0
    assert (run.events("hang"), list(run.run_dir.glob("*hang*"))) == ([], [])


def test_ranks_wait_for_one_that_is_at_work(gate, children, tmp_path, monkeypatch):
    """Rank 0 is in its first step, which may take long, while rank 1 is beyond its limit."""
    confirm, asked = inquiry.Inquiry.confirm, tmp_path / "asked"

    def confirm_and_note(self):
        alarm = confirm(self)
        asked.touch()
        return alarm

    def main(rank):
        watchdog = sm.Watchdog(LIMIT if rank else None, "exit")
        if rank == 0:
            monkeypatch.setattr("stepmeter.callbacks.watchdog.limits.LEAST_SECONDS", LIMIT)
        model = in_step(1, stuck(gate, until=asked.exists) if rank == 0 else lambda: None)
        train("loop", tmp_path, watchdog, model=model, data=sentences(32))

    monkeypatch.setattr(inquiry.Inquiry, "confirm", confirm_and_note)
    children += start_ranks(main, tmp_path / "store")
    assert [child.wait() for child in children] == [0, 0]
    assert list((tmp_path / "run").glob("*hang*")) == []


@on_linux
def test_a_script_that_kills_its_children_gets_no_sigpipe(tmp_path):
    def kill_children(run):
        (child,) = psutil.Process().children()
        child.kill()
        child.wait()
        watchdog._watcher.beat()

    def main():
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        return len(train("loop", tmp_path, watchdog, At(2, kill_children)).rows)

    watchdog = sm.Watchdog()
    assert Child(main).result() == 5


def test_a_forked_child_that_exits_does_not_end_its_parents_run(tmp_path):
    def fork(run):
        if not (pid := os.fork()):
            sys.exit()
        os.waitpid(pid, 0)
        assert read_summary(run.dir)["ended"]["cause"] == "unfinished"

    def main():
        parent = os.getpid()
        try:
            return len(train("loop", tmp_path, At(2, fork)).rows)
        finally:
            if os.getpid() != parent:
                os._exit(0)

    assert Child(main).result() == 5


def test_it_leaves_the_process_and_the_scripts_faulthandler_timer_as_they_were(tmp_path):
    def state():
        process = psutil.Process()
        names = [thread.name for thread in threading.enumerate()]
        return process.children(), process.num_fds(), [name for name in names if "dog" in name]

    def main():
        with (dump := tmp_path / "dump").open("w") as file:
            before = state()
            faulthandler.dump_traceback_later(0.05, repeat=True, file=file)
            train("loop", tmp_path, sm.Watchdog(), options={"defaults": False})
            size = dump.stat().st_size
            wait_until(lambda: dump.stat().st_size > size)
            faulthandler.cancel_dump_traceback_later()
            wait_until(lambda: state() == before)

    Child(main).result()
