"""Whatever goes wrong, no completed step is lost and no earlier run is touched."""

import contextlib
import io
import itertools
import os
import pickle
import random
import signal
import sys
import time

import lightning.pytorch as pl
import pytest
import transformers

import stepmeter as sm
import stepmeter.lightning
import stepmeter.transformers
from stepmeter.store.directory import RunDirectoryError
from support.processes import Child, wait_until
from support.simulated_device import SimulatedQueue
from support.toy import Toy, sentences
from support.trainers import IS_LIGHTNING_2_4, Job, lightning_trainer, train

MONITORS = (stepmeter.lightning.Monitor, stepmeter.transformers.Monitor)


def failing_at(step, error):
    def tamper(model, loss):
        if model.step == step:
            raise error
        return loss

    return Toy(tamper)


def files_of(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.mark.parametrize("late", [False, True], ids=["host", "simulated"])
def test_an_exception_keeps_every_completed_step(adapter, late, tmp_path, capsys, monkeypatch):
    if late:
        SimulatedQueue(eagerness=0).install(monkeypatch)
    error = ZeroDivisionError("mine")
    job = Job(adapter, tmp_path, model=failing_at(4, error))
    with pytest.raises(ZeroDivisionError) as raised:
        job.run()
    assert raised.value is error
    assert job.column("loss") == [step.loss for step in job.truth]
    assert len(job.rows) == 3
    assert "Run failed after 3 steps" in capsys.readouterr().out


def test_a_step_is_kept_when_the_trainers_own_callback_fails_after_it(trainer, tmp_path):
    class InLightning(pl.Callback):
        def on_train_batch_end(self, trainer, *args):
            1 / (2 - trainer.global_step)

    class InTransformers(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            1 / (2 - state.global_step)

    failing = InLightning() if trainer == "lightning" else InTransformers()
    job = Job(trainer, tmp_path, trainer_callbacks=(failing,))
    with pytest.raises(ZeroDivisionError):
        job.run()
    assert job.column("step") == [1, 2]


def test_ctrl_c_keeps_every_completed_step(adapter, tmp_path, capsys):
    job = Job(adapter, tmp_path, model=failing_at(3, KeyboardInterrupt()))
    with pytest.raises(SystemExit if adapter == "lightning" else KeyboardInterrupt):
        job.run()
    assert job.column("step") == [1, 2]
    assert "Run interrupted after 2 steps" in capsys.readouterr().out


def test_ctrl_c_at_any_moment_leaves_no_gap(adapter, tmp_path):
    class Prompt(sm.Callback):
        def on_step_end(self, step):
            if step.step == 1:
                signal.setitimer(signal.ITIMER_REAL, delay)

    def interrupted(directory):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        job = Job(adapter, directory, (Prompt(),), steps=1000, options={"verbosity": "silent"})
        with pytest.raises((KeyboardInterrupt, SystemExit)):
            job.run()
        return job.column("step"), len(job.truth)

    delays = random.Random(0)
    for attempt in range(6):
        delay = delays.uniform(0.001, 0.02)
        steps, applied = Child(interrupted, tmp_path / str(attempt)).result()
        assert steps == list(range(1, len(steps) + 1))
        # An update can be cut between changing the weights and telling anyone.
        assert applied - len(steps) in (0, 1)


def test_ctrl_c_on_any_line_that_writes_rows_or_hooks_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("stepmeter.engine.recorder._REFRESH_SECONDS", 0)
    monkeypatch.setattr("stepmeter.engine.recorder._FLUSH_SECONDS", 0)
    files = ("store/log.py", "callbacks/csv_logger.py", "engine/model_hooks.py")

    def trace(frame, event, argument):
        place = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and place not in tried:
            tried.add(place)
            raise KeyboardInterrupt
        return trace if place[0].endswith(files) else None

    def tamper(model, loss):
        sys.settrace(trace if model.step == 3 else None)
        return loss

    tried = set()
    for attempt in itertools.count():
        job = Job("loop", tmp_path / str(attempt), model=Toy(tamper), options={"defaults": False})
        job.callbacks = (sm.CsvLogger(),)
        with contextlib.suppress(KeyboardInterrupt):
            job.run()
        assert job.column("step") == list(range(1, len(job.truth) + 1))
        if len(job.truth) == 5:
            break
    assert attempt > 50


def test_the_users_exception_wins_over_a_failing_callback(adapter, tmp_path, capsys):
    class Clumsy(sm.Callback):
        def on_train_end(self, ending):
            raise OSError("secondary")

    with pytest.raises(KeyError):
        train(adapter, tmp_path, Clumsy(), model=failing_at(2, KeyError()))
    assert "secondary" in capsys.readouterr().err


def test_sigkill_costs_about_a_second_of_rows(adapter, tmp_path):
    def tamper(model, loss):
        time.sleep(0.05)
        if model.step == 41:
            os.kill(os.getpid(), signal.SIGKILL)
        return loss

    job = Job(adapter, tmp_path, model=Toy(tamper), data=sentences(400))
    assert Child(job.run).wait() == -signal.SIGKILL
    assert job.column("step") == list(range(1, len(job.rows) + 1))
    assert len(job.rows) >= 40 - 1.1 / 0.05


def test_an_earlier_run_is_set_aside_whole(adapter, tmp_path, capsys):
    before = files_of(train(adapter, tmp_path).run_dir)
    job = train(adapter, tmp_path, steps=2)
    (aside,) = (job.run_dir / "abandoned").iterdir()
    assert files_of(aside) == {name: data for name, data in before.items() if "lock" not in name}
    assert job.column("step") == [1, 2]
    assert str(aside) in capsys.readouterr().err


def test_a_start_that_fails_its_checks_leaves_the_earlier_run_in_place(adapter, tmp_path):
    run_dir = train(adapter, tmp_path, sm.Checkpoint()).run_dir
    before, latest = files_of(run_dir), sm.latest_checkpoint(run_dir)
    with pytest.raises(ValueError, match="no validation"):
        train(adapter, tmp_path, sm.EarlyStopping())
    assert (files_of(run_dir), sm.latest_checkpoint(run_dir)) == (before, latest)


def test_a_users_files_with_our_names_are_never_touched(adapter, tmp_path):
    class Writer(sm.Callback):
        def on_epoch_end(self, epoch):
            (self.run.dir / "summary.json").write_text("written in mid-run")

    run_dir = train(adapter, tmp_path, sm.Checkpoint()).run_dir
    (run_dir / "summary.json").write_text("written after the run")
    (run_dir / "events.jsonl").write_text("no line end")
    resume = sm.latest_checkpoint(run_dir)
    job = train(adapter, tmp_path, sm.Checkpoint(), Writer(), epochs=2, resume=resume)
    assert (run_dir / "summary.json").read_text() == "written in mid-run"
    assert (run_dir / "events.jsonl").read_text() == "no line end"
    stored = sm.read_run(job.run_dir)
    assert (stored.summary["steps"], stored.events[-1]["kind"]) == (10, "end")


def test_a_directory_in_use_is_refused_and_freed_by_a_kill(adapter, tmp_path):
    stuck = Job(adapter, tmp_path, model=Toy(lambda model, loss: time.sleep(100)), workers=1)
    child = Child(stuck.run)
    try:
        wait_until((stuck.run_dir / "steps.csv").exists)
        second = Job(adapter, tmp_path)
        with pytest.raises(RunDirectoryError, match="Another live run"):
            second.run()
        assert not second.truth
        assert not (stuck.run_dir / "abandoned").exists()
    finally:
        child.kill()
    # The killed run's loader worker lives on for some seconds, and must not hold the lock.
    assert len(train(adapter, tmp_path).rows) == 5


def test_an_unwritable_directory_fails_before_step_one(adapter, tmp_path):
    (tmp_path / "file").touch()
    job = Job(adapter, tmp_path, options={"run_dir": tmp_path / "file" / "run"})
    with pytest.raises(RunDirectoryError, match="Pass a writable run_dir"):
        job.run()
    assert not job.truth


def test_a_closed_pipe_does_not_stop_training(adapter, tmp_path):
    def piped():
        reader, writer = os.pipe()
        os.close(reader)
        sys.stdout = sys.stderr = os.fdopen(writer, "w")
        job.run()
        sys.stdout.flush()

    job = Job(adapter, tmp_path, val_data=sentences(4))
    assert Child(piped).wait() == 0
    assert job.summary["steps"] == 5


@pytest.mark.parametrize("terminal", [False, True])
def test_an_ascii_stream_gets_ascii(adapter, terminal, tmp_path, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdout", stream)
    train(adapter, tmp_path, options={"unit": "piñata"})
    text = stream.buffer.getvalue().decode("ascii")
    assert "step 5/5 |" in text
    assert r"pi\xf1atas/s" in text


def test_a_failing_display_warns_once_and_training_goes_on(adapter, tmp_path, capsys):
    class Broken(sm.ProgressBar):
        def on_step_end(self, step):
            raise RuntimeError("no screen")

    assert len(train(adapter, tmp_path, Broken()).rows) == 5
    assert capsys.readouterr().err.count("no screen") == 1


@pytest.mark.parametrize("monitor", MONITORS)
@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((), {"verbosity": "loud"}, "verbosity must be one of"),
        ((), {"run_dir": "s3://bucket/run"}, "local or mounted disk"),
        ((), {"samples": 4}, "function of the batch"),
        ((), {"source_units": -1}, "positive number"),
        ((), {"unit": ""}, "must be a name"),
        ((sm.CsvLogger,), {}, r"Monitor\(CsvLogger\(...\)\)"),
        (([sm.CsvLogger()],), {}, "not in a list"),
        (("runs/a",), {}, "run_dir='runs/a'"),
        ((sm.Summary(), sm.Summary()), {}, "takes one Summary"),
        ((pl.callbacks.Timer(),), {}, r"callbacks=\[Monitor\(\), Timer\(...\)\]"),
        ((transformers.EarlyStoppingCallback(),), {}, r"\[Monitor\(\), EarlyStoppingCallback"),
    ],
)
def test_a_bad_argument_fails_in_the_constructor(monitor, args, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        monitor(*args, **options)


def test_our_callback_passed_straight_to_a_trainer_shows_the_right_line(trainer, tmp_path):
    if trainer == "lightning" and IS_LIGHTNING_2_4:
        pytest.skip("Lightning 2.4 refuses it in its own words, before it asks it anything")
    with pytest.raises(TypeError, match=rf"(?s)stepmeter.{trainer}.*Monitor\(EarlyStopping\("):
        train(trainer, tmp_path, trainer_callbacks=(sm.EarlyStopping(),))


def test_a_url_as_the_trainers_directory_fails_before_step_one(tmp_path):
    job = Job("lightning", tmp_path, options={"run_dir": None}).build()
    job.trainer = lightning_trainer("memory://bucket/run", [job.monitor], max_epochs=1)
    with pytest.raises(ValueError, match="local or mounted disk"):
        job.run()
    assert not job.truth


def test_a_monitor_pickles_before_and_after_a_run_and_writes_nothing_until_then(trainer, tmp_path):
    job = Job(trainer, tmp_path, (sm.EarlyStopping("loss"),), options={"run_dir": tmp_path / "x"})
    job.monitor = pickle.loads(pickle.dumps(job.build().monitor))
    assert not (tmp_path / "x").exists()
    job.build().run()
    assert pickle.loads(pickle.dumps(job.monitor)).callbacks[-1].tracker.best_step == 5
