"""`TimeLimit`, on a clock that moves only in steps, validations and saves."""

import os
import pickle
import sys
import threading
import time

import psutil
import pytest

import stepmeter as sm
from stepmeter.checkpoint import time_limit
from stepmeter.checkpoint.storage import Storage
from stepmeter.monitor import BaseMonitor
from support.processes import Child, on_ranks, wait_until
from support.resuming import At, again, job, record_of, steps_in, warnings_of
from support.stalls import SimulatedClock
from support.toy import Toy, same_weights, sentences

END_TIME = "SLURM_JOB_END_TIME"


@pytest.fixture
def clock(monkeypatch):
    return SimulatedClock().install(monkeypatch)


def slow(clock, step=100, validation=0):
    def tamper(model, loss):
        clock.advance(step if model.training else validation)
        return loss

    return Toy(tamper)


def blocking():
    """A write in the background would take as long as the steps that happen to pass it."""
    return sm.Checkpoint(100, asynchronous=False)


def slow_saves(clock, monkeypatch, seconds):
    def commit(*args):
        clock.advance(seconds)
        return original(*args)

    original = Storage.commit
    monkeypatch.setattr(Storage, "commit", commit)


def slurm_job(kind, directory, seconds, *callbacks, **settings):
    """Returns the run, whether it paused, and the seconds that it left over."""
    os.environ[END_TIME] = str(deadline := int(time.time() + seconds))
    resume = sm.latest_checkpoint(directory / "run")
    run, has_paused = job(kind, directory, *callbacks, resume=resume, **settings), False
    try:
        run.run()
    except SystemExit as exit_:
        has_paused = exit_.code == 75
    return run, has_paused, deadline - time.time()


def test_a_chain_of_jobs_keeps_its_margin_and_ends_as_an_unbroken_run(
    adapter, tmp_path, clock, monkeypatch
):
    def settings():
        model = slow(clock, step=100, validation=250)
        more = {"val_data": sentences(4), "val_every_steps": 3, "epochs": 1}
        return {"model": model, "data": sentences(56), **more}

    whole = job(adapter, tmp_path / "whole", **settings()).run()
    slow_saves(clock, monkeypatch, 150)
    jobs, has_paused = 0, True
    while has_paused:
        saving = sm.Checkpoint(2, asynchronous=False)
        run, has_paused, left = slurm_job(adapter, tmp_path, 2000, saving, **settings())
        jobs += 1
        assert left >= 60
        assert not has_paused or left < 60 + 100 + 250 + 2 * 150
    assert jobs == 3
    assert same_weights(run.model, whole.model)
    assert (record_of(run.run_dir), warnings_of(run)) == (record_of(whole.run_dir), [])


def test_the_steps_that_a_vote_takes_are_allowed_for(adapter, tmp_path, clock):
    def main(rank):
        settings = {"model": (model := slow(clock)), "data": sentences(120)}
        clock.become_a_ranks(model)
        # Once a save is measured, no other makes the ranks count their votes early.
        callbacks = blocking(), At(1, sm.Run.request_save)
        run, has_paused, left = slurm_job(adapter, tmp_path, 1000, *callbacks, **settings)
        return len(run.truth), has_paused, left >= 60

    assert on_ranks(main) == [(9, True, True)] * 2


def test_a_first_save_is_measured_in_time_and_later_launches_know_it(tmp_path, clock, monkeypatch):
    slow_saves(clock, monkeypatch, 300)
    for saved in ([10, 11], [10, 11, 24]):
        settings = {"model": slow(clock), "data": sentences(200)}
        saving = sm.Checkpoint(100, keep_last=None, asynchronous=False)
        run, has_paused, left = slurm_job("loop", tmp_path, 2000, saving, **settings)
        assert (steps_in(run.run_dir), has_paused, left >= 60) == (saved, True, True)


def test_a_write_in_the_background_counts_in_full(tmp_path, clock, monkeypatch):
    def commit(*args):
        writing.set()
        three_steps_later.wait(60)
        return original(*args)

    def end_write(run):
        three_steps_later.set()
        wait_until(lambda: not saving._manager.is_writing)

    original, writing, three_steps_later = Storage.commit, threading.Event(), threading.Event()
    monkeypatch.setattr(Storage, "commit", commit)
    saving = sm.Checkpoint(100)
    callbacks = At(1, sm.Run.request_save), At(2, lambda run: writing.wait(60)), At(5, end_write)
    settings = {"model": slow(clock), "data": sentences(200)}
    run, _, _ = slurm_job("loop", tmp_path, 2000, saving, *callbacks, **settings)
    assert steps_in(run.run_dir) == [1, 13]


def test_a_slow_first_step_is_not_expected_again(tmp_path, clock):
    settings = {"model": slow(clock), "data": sentences(200)}
    callbacks = blocking(), At(1, lambda run: clock.advance(1200))
    assert len(slurm_job("loop", tmp_path, 2000, *callbacks, **settings)[0].truth) == 7


def test_each_job_takes_a_step_however_little_time_it_has(adapter, tmp_path, clock):
    for step in (1, 2):
        run, has_paused, _ = slurm_job(adapter, tmp_path, 30, sm.Checkpoint(100))
        assert (len(run.rows), has_paused) == (step, True)
    assert "Raise the time limit, or lower margin_seconds" in warnings_of(run)[-1]


@pytest.mark.parametrize("end_time", ["", "4294967294", "0", "1700000000", "UNLIMITED", "9" * 400])
def test_an_end_time_that_is_no_deadline_changes_nothing(end_time, tmp_path, monkeypatch):
    monkeypatch.setenv(END_TIME, end_time)
    run = job("loop", tmp_path, sm.Checkpoint(100)).run()
    assert (run.summary["ended"]["cause"], steps_in(run.run_dir)) == ("finished", [6])
    assert len(warnings_of(run)) == (end_time not in ("", "4294967294"))


def test_it_is_a_default_only_beside_a_checkpoint_under_slurm(monkeypatch):
    def limits(*callbacks, **options):
        monitor = pickle.loads(pickle.dumps(BaseMonitor(*callbacks, **options)))
        return [each.seconds for each in monitor.callbacks if isinstance(each, sm.TimeLimit)]

    assert limits(sm.Checkpoint()) == []
    monkeypatch.setenv(END_TIME, "4294967294")
    assert (limits(), limits(sm.Checkpoint(), defaults=False)) == ([], [])
    assert limits(sm.Checkpoint()) == [None]
    assert limits(sm.Checkpoint(), sm.TimeLimit("1h")) == [3600]


def test_without_a_checkpoint_it_is_refused_before_step_1(adapter, tmp_path):
    run = job(adapter, tmp_path, sm.TimeLimit("1h"))
    with pytest.raises(ValueError, match="needs a Checkpoint"):
        run.run()
    assert run.truth == []


def test_a_limit_within_the_margin_is_refused():
    with pytest.raises(ValueError, match="30 seconds leaves no time to train"):
        sm.TimeLimit(30)


def test_without_any_deadline_it_says_so(tmp_path):
    run = job("loop", tmp_path, sm.Checkpoint(), sm.TimeLimit()).run()
    assert [text.partition(",")[0] for text in warnings_of(run)] == ["TimeLimit has no deadline"]


@pytest.mark.parametrize(("job_seconds", "steps"), [(9000, 6), (500, 4)])
def test_seconds_count_from_the_launch_unless_the_job_ends_first(
    job_seconds, steps, tmp_path, clock, monkeypatch
):
    monkeypatch.setattr(time_limit, "_launch_time", lambda: time.time() - 300)
    callbacks = blocking(), sm.TimeLimit(1000)
    settings = {"model": slow(clock), "data": sentences(200)}
    assert len(slurm_job("loop", tmp_path, job_seconds, *callbacks, **settings)[0].truth) == steps


def test_the_launch_is_the_start_of_the_process_that_the_user_ran(monkeypatch):
    began = psutil.Process().create_time()
    assert Child(time_limit._launch_time).result() == pytest.approx(began, abs=1)
    monkeypatch.setattr(time_limit.multiprocessing, "parent_process", lambda: None)
    assert time_limit._launch_time() == pytest.approx(began, abs=1)
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "/tmp/a/b/attempt_1/0/error.json")
    assert Child(time_limit._launch_time).result() == pytest.approx(began, abs=1)
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    assert time.time() <= time_limit._launch_time()


def test_another_limit_does_not_undo_a_stop(tmp_path):
    stop = At(2, sm.Run.request_stop)
    again("loop", tmp_path, sm.Checkpoint(), stop)
    assert again("loop", tmp_path, sm.Checkpoint(), stop, sm.TimeLimit("9d")).truth == []


def test_a_requeued_job_that_would_start_over_is_refused(adapter, tmp_path, clock, monkeypatch):
    slurm_job(adapter, tmp_path, 30, sm.Checkpoint())
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with pytest.raises(RuntimeError, match="paused at step 1, but this requeued job starts at"):
        job(adapter, tmp_path, sm.Checkpoint()).run()
    assert steps_in(tmp_path / "run") == [1]
