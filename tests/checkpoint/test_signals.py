"""Signals that no step's end follows. The clock of `signals` moves only when a test moves it."""

import ctypes
import multiprocessing
import os
import signal
import socket
import sys
import threading

import pytest
import torch
import transformers
from torch.utils.data import default_collate

import stepmeter as sm
from stepmeter.checkpoint import signals
from stepmeter.checkpoint.progress import Progress
from stepmeter.engine import recorder
from support.processes import Child, start_ranks, wait_until
from support.resuming import At, again, job, steps_in
from support.toy import Stream, Toy, sentences

SETTINGS = {"data": sentences(80), "options": {"verbosity": "quiet"}}
needs_glibc = pytest.mark.skipif(sys.platform != "linux", reason="zeroed memory is a mutex there")


class Clock:
    def __init__(self):
        self.now, self.polls = 0.0, 0

    def pass_seconds(self, seconds):
        """The helper thread looks at the run before and after."""
        for step in (0, seconds):
            self.now += step
            wanted = self.polls + 2
            wait_until(lambda wanted=wanted: self.polls >= wanted)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    def poll(progress):
        original(progress)
        clock.polls += 1

    clock, original = Clock(), Progress.poll
    monkeypatch.setattr(Progress, "poll", poll)
    monkeypatch.setattr(signals, "monotonic", lambda: clock.now)
    monkeypatch.setattr(signals, "_POLL_SECONDS", 0.005)
    monkeypatch.setattr(signals, "_ANSWER_SECONDS", 60)
    monkeypatch.setattr(signals, "_ENDING_SECONDS", 60)
    # Or the rows would be on disk without our doing.
    monkeypatch.setattr(recorder, "_REFRESH_SECONDS", 1e9)
    return clock


def run_the_clock(clock):
    while True:
        clock.now += 10
        threading.Event().wait(0.05)


def terminate(*_):
    signal.raise_signal(signal.SIGTERM)


def hang_in_python(then):
    threading.Thread(target=then, daemon=True).start()
    while True:
        threading.Event().wait(0.01)


def hang_in_c(then):
    """`then` runs in a thread, once this one is in a call that no signal cuts short."""
    libc, mutex, condition = ctypes.CDLL(None), *map(ctypes.create_string_buffer, (64, 64))
    libc.pthread_mutex_lock(mutex)
    threading.Thread(target=lambda: (libc.pthread_mutex_lock(mutex), then()), daemon=True).start()
    libc.pthread_cond_wait(condition, mutex)


def assert_ended_with_its_rows(run, steps):
    assert run.column("step") == list(range(1, steps + 1))
    assert [event["cause"] for event in run.events("end")] == ["interrupted"]
    assert run.summary["ended"]["cause"] == "interrupted"
    assert steps_in(run.run_dir) == []


@pytest.mark.parametrize("hang", [hang_in_python, pytest.param(hang_in_c, marks=needs_glibc)])
def test_a_stuck_run_says_so_writes_its_rows_and_ends(adapter, hang, tmp_path, clock, capfd):
    def send():
        os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: len(run.rows) == 5)
        clock.pass_seconds(9)
        if hang is hang_in_c:
            signals._ANSWER_SECONDS = 0.05
        clock.now += 1

    model = Toy(lambda model, loss: hang(send) if model.step == 6 else loss)
    run = job(adapter, tmp_path, sm.Checkpoint(100), model=model, **SETTINGS)
    assert Child(run.run).wait() == 143
    assert_ended_with_its_rows(run, 5)
    said = capfd.readouterr().err
    assert (said.count("received SIGTERM: saving"), said.count("made no progress")) == (1, 1)


def test_a_run_that_another_thread_has_ended_promises_no_save(tmp_path, capfd):
    """As when the watchdog has ended it, and torchrun then signals the ranks that are left."""

    def end(run):
        ending = threading.Thread(target=run.abort, args=(SystemExit(75),))
        ending.start()
        ending.join()
        terminate()
        os._exit(75)

    run = job("loop", tmp_path, sm.Checkpoint(100), At(3, end), **SETTINGS)
    assert Child(run.run).wait() == 75
    assert steps_in(run.run_dir) == []
    assert "received SIGTERM: training has already ended" in capfd.readouterr().err


def test_a_run_that_is_stuck_in_its_loader_writes_its_rows_at_once(adapter, tmp_path, clock):
    def collate(samples):
        if len(run.truth) == 5:
            terminate()
            wait_until(lambda: len(run.rows) == 5)
            clock.pass_seconds(10)
            threading.Event().wait()
        return default_collate(samples)

    run = job(adapter, tmp_path, sm.Checkpoint(100), collate=collate, **SETTINGS)
    assert Child(run.run).wait() == 143
    assert_ended_with_its_rows(run, 5)


def test_a_resume_that_is_skipping_batches_exits_at_once(adapter, tmp_path, capfd):
    def attempt(steps, collate):
        stream = Stream(sentences(80))
        settings = SETTINGS | {"data": stream, "shuffle": False, "collate": collate}
        return again(adapter, tmp_path, sm.Checkpoint(keep_last=None), steps=steps, **settings)

    def collate(samples):
        if len(loaded) == 3:
            terminate()
        loaded.append(samples)
        return default_collate(samples)

    first, loaded = attempt(8, default_collate), []
    with pytest.raises(SystemExit, match="143"):
        attempt(12, collate)
    assert (len(loaded), len(first.rows), steps_in(first.run_dir)) == (3, 8, [8])
    assert "nothing new to save" in capfd.readouterr().err


def test_a_signal_in_lightnings_sanity_check_exits_at_once(tmp_path, capfd):
    model = Toy(lambda model, loss: terminate() or pytest.fail("it went on"))
    settings = {"val_data": sentences(4), "trainer_options": {"num_sanity_val_steps": 1}}
    with pytest.raises(SystemExit, match="143"):
        job("lightning", tmp_path, sm.Checkpoint(), model=model, **SETTINGS, **settings).run()
    assert "nothing new to save" in capfd.readouterr().err


def test_a_stuck_run_waits_for_a_checkpoint_that_is_being_written(tmp_path, clock, monkeypatch):
    def write(*args):
        hanging.wait()
        os.kill(os.getpid(), signal.SIGTERM)
        clock.pass_seconds(100)
        save(*args)
        threading.Thread(target=run_the_clock, args=[clock], daemon=True).start()

    save, hanging = torch.save, threading.Event()
    monkeypatch.setattr(torch, "save", write)
    run = job("loop", tmp_path, sm.Checkpoint(2), At(3, lambda run: hang_in_python(hanging.set)))
    assert (Child(run.run).wait(), steps_in(run.run_dir)) == (143, [2])


def test_a_step_as_slow_as_earlier_ones_gets_its_save(adapter, tmp_path, clock):
    def slow(model, loss):
        if model.step == 3:
            terminate()
        clock.pass_seconds(20 * model.step)
        return loss

    with pytest.raises(SystemExit, match="143"):
        job(adapter, tmp_path, sm.Checkpoint(100), model=Toy(slow)).run()
    assert steps_in(tmp_path / "run") == [3]


def test_a_long_validation_and_a_slow_save_are_waited_for(adapter, tmp_path, clock, capfd):
    def slow(model, loss):
        if not model.training:
            clock.pass_seconds(4)
        return loss

    class SlowToSave(sm.Callback):
        def state_dict(self):
            if 0 < clock.now < 100:
                clock.pass_seconds(100)
            return {}

    callbacks = (sm.Checkpoint(100), At(2, terminate), SlowToSave())
    settings = {"val_data": sentences(24), "val_every_steps": 2, "data": sentences(40)}
    with pytest.raises(SystemExit, match="143"):
        job(adapter, tmp_path, *callbacks, model=Toy(slow), **settings).run()
    assert (steps_in(tmp_path / "run"), clock.now > 100) == ([2], True)
    assert "SIGTERM" not in capfd.readouterr().err, "the run is silent"


def test_a_long_predict_between_steps_is_waited_for(tmp_path, clock):
    def slow(model, loss):
        if not model.training:
            terminate()
            clock.pass_seconds(20)
        return loss

    class Predicting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                run.trainer.predict(sentences(4))

    settings = {"model": Toy(slow), "trainer_callbacks": (Predicting(),)}
    run = job("transformers", tmp_path, sm.Checkpoint(100), **settings)
    with pytest.raises(SystemExit, match="143"):
        run.run()
    assert steps_in(run.run_dir) == [2]


@needs_glibc
def test_a_repeated_signal_ends_a_run_that_runs_no_handler(tmp_path, clock):
    def send():
        os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: len(run.rows) == 2)
        clock.pass_seconds(6)
        signals._ANSWER_SECONDS = 0.05
        os.kill(os.getpid(), signal.SIGTERM)

    run = job("loop", tmp_path, sm.Checkpoint(100), At(3, lambda run: hang_in_c(send)))
    assert Child(run.run).wait() == 143


def test_a_signalled_rank_does_not_wait_for_ever_for_a_stuck_one(adapter, tmp_path, clock):
    def send():
        wait_until((tmp_path / "stuck").exists)
        os.kill(os.getpid(), signal.SIGTERM)
        signals._ANSWER_SECONDS = 0.05
        run_the_clock(clock)

    def rank_main(rank):
        def tamper(model, loss):
            if model.step == 6 and rank:
                hang_in_python((tmp_path / "stuck").touch)
            elif model.step == 6:
                threading.Thread(target=send, daemon=True).start()
            return loss

        job(adapter, tmp_path, sm.Checkpoint(100), model=Toy(tamper), **SETTINGS).run()

    first, second = start_ranks(rank_main, tmp_path / "store")
    try:
        assert first.wait() == 143
    finally:
        second.kill()
    assert_ended_with_its_rows(job(adapter, tmp_path), 5)


def test_an_event_loop_still_hears_its_signals_and_gets_its_fd_back(tmp_path):
    def main():
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        signal.signal(signal.SIGUSR2, lambda *_: None)
        # Torch handles this one once any earlier test has started a loader's workers.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)

        def send(run):
            signal.raise_signal(signal.SIGUSR2)
            heard.extend(reader.recv(1))

        heard = []
        job("loop", tmp_path, sm.Checkpoint(), At(2, send)).run()
        helpers = [thread for thread in threading.enumerate() if thread.name == "stepmeter-signals"]
        return heard, signal.set_wakeup_fd(-1) == writer.fileno(), helpers

    assert Child(main).result() == ([signal.SIGUSR2], True, [])


def test_a_signal_to_a_forked_child_is_not_the_runs(tmp_path, clock, capfd):
    def fork_and_end(run):
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=hang_in_python, args=[int])
            child.start()
            child.terminate()
            child.join()
        clock.pass_seconds(100)

    run = job("loop", tmp_path, sm.Checkpoint(), At(2, fork_and_end), steps=3, **SETTINGS).run()
    assert (len(run.rows), "SIGTERM" in capfd.readouterr().err) == (3, False)
