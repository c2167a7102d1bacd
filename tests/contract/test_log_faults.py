"""Whatever happens to a log or its disk, training goes on and no row is lost in silence."""

import errno
import fcntl
import os
import shutil
import socket
import time

import pytest
import torch

import stepmeter as sm
from stepmeter.store import lock, log
from stepmeter.store.directory import RunDirectoryError
from support.disk import Disk
from support.processes import Child, wait_until
from support.resuming import At, again, job, path_of, record_of, steps_in, weights_in
from support.toy import Toy, same_weights
from support.trainers import read_csv


def losses_of(run):
    return [step.loss for step in run.truth]


def stored_losses(run_dir):
    return sm.read_run(run_dir).steps.loss.tolist()


def loud(adapter, directory, *callbacks, **settings):
    return job(adapter, directory, *callbacks, **{"options": {}, "epochs": 4} | settings)


def test_rows_outlast_a_disk_that_is_full_for_a_while(adapter, tmp_path, capsys, monkeypatch):
    disk = Disk(monkeypatch, tmp_path / "tmp")
    full, freed = (
        At(n, lambda run, r=r: setattr(disk, "room", r)) for n, r in ((4, 10), (10, None))
    )
    run = loud(adapter, tmp_path, full, freed).run()
    assert (run.column("loss"), disk.rescued()) == (losses_of(run), [])
    assert capsys.readouterr().err.count("cannot write") == 1


def test_a_summary_that_a_failed_run_cannot_write_promises_no_more_training(
    tmp_path, capsys, monkeypatch
):
    def refuse(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fail(run):
        monkeypatch.setattr(log, "replace_file", refuse)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        loud("loop", tmp_path, At(2, fail)).run()
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "cannot write" in line]
    assert warning.endswith("summary.json ([Errno 28] No space left on device)")


def test_training_returns_from_a_full_disk_and_says_where_the_rows_are(
    adapter, tmp_path, capsys, monkeypatch
):
    disk = Disk(monkeypatch, tmp_path / "tmp")
    run = loud(adapter, tmp_path, At(4, lambda run: setattr(disk, "room", 10))).run()
    (rescued,) = disk.rescued()
    assert run.column("loss") + [row["loss"] for row in read_csv(rescued)] == losses_of(run)
    assert f"Its rows are in {rescued}" in capsys.readouterr().err


def test_a_last_checkpoint_that_finds_no_room_goes_to_another_disk(
    adapter, tmp_path, capsys, monkeypatch
):
    def save(value, path, original=torch.save, **kwargs):
        if "run/.checkpoint-6" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        original(value, path, **kwargs)

    disk, saving = Disk(monkeypatch, tmp_path / "tmp"), sm.Checkpoint()
    monkeypatch.setattr(torch, "save", save)
    run = loud(adapter, tmp_path, saving, epochs=2).run()
    assert disk.rescued() == [saving.kept.last]
    assert same_weights(run.model, weights_in(saving.kept.last))
    assert f"The last checkpoint is {saving.kept.last} instead" in capsys.readouterr().err


@pytest.mark.parametrize("thaws", [True, False])
def test_training_goes_on_over_a_frozen_disk(adapter, thaws, tmp_path, capsys, monkeypatch):
    def thaw(run):
        wait_until(lambda: disk.is_stuck)
        if thaws:
            disk.thawed.set()

    disk = Disk(monkeypatch, tmp_path / "tmp")
    monkeypatch.setattr(log, "FLUSH_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(log, "CLOSE_WAIT_SECONDS", 60 if thaws else 0.01)
    try:
        run = loud(adapter, tmp_path, At(1, lambda run: disk.thawed.clear()), At(12, thaw)).run()
        logged = run.rows if thaws else read_csv(*(p for p in disk.rescued() if "steps" in p.name))
    finally:
        disk.thawed.set()
    assert [row["loss"] for row in logged] == losses_of(run)
    assert ("its disk does not answer" in capsys.readouterr().err) != thaws


def replace(path):
    path.with_name("new").write_text("mine\n")
    path.with_name("new").replace(path)


def save_again(path):
    shutil.copy(path, path.with_name("new")).replace(path)


def add_a_line(path):
    with path.open("a") as file:
        file.write("mine\n")


@pytest.mark.parametrize("name", ["steps.csv", "events.jsonl"])
@pytest.mark.parametrize("change", [os.unlink, replace, save_again, add_a_line])
def test_a_log_that_is_changed_under_the_run_keeps_its_rows(name, change, tmp_path, capsys):
    def meddle(run):
        change(run.dir / name)
        theirs.extend(path.read_bytes() for path in run.dir.glob(name))

    theirs = []
    run = loud("loop", tmp_path, sm.Checkpoint(), At(4, meddle), epochs=2).run()
    assert capsys.readouterr().err.count("with all its rows") == 1
    resumed = again("loop", tmp_path, sm.Checkpoint(), epochs=3)
    assert stored_losses(run.run_dir) == losses_of(run) + losses_of(resumed)
    kinds = [event["kind"] for event in sm.read_run(run.run_dir).events]
    assert (kinds[0], kinds.count("end")) == ("start", 2)
    assert all(content == (run.run_dir / name).read_bytes() for content in theirs)


def test_a_log_that_is_overwritten_in_place_goes_on_and_says_so(tmp_path, capsys):
    run = loud(
        "loop", tmp_path, At(4, lambda run: (run.dir / "steps.csv").write_text("mine"))
    ).run()
    assert (run.run_dir / "steps.csv").read_text() == "mine"
    assert stored_losses(run.run_dir) == losses_of(run)[3:]
    assert "without the rows that were overwritten" in capsys.readouterr().err


def test_a_log_that_is_removed_after_its_last_row_comes_back(tmp_path):
    class Remover(sm.Callback):
        def on_train_end(self, ending):
            (self.run.dir / "steps.csv").unlink()

    run = loud("loop", tmp_path, Remover()).run()
    assert run.column("loss") == losses_of(run)


@pytest.mark.parametrize("is_renamed", [True, False])
def test_a_job_whose_directory_goes_leaves_the_next_job_alone(
    adapter, is_renamed, tmp_path, capsys
):
    def start_another(run):
        run_dir.rename(tmp_path / "old") if is_renamed else shutil.rmtree(run_dir)
        Child(job(adapter, tmp_path, sm.Checkpoint(1), steps=3).run).wait()
        theirs.update({path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()})

    run_dir, theirs, saving = tmp_path / "run", {}, sm.Checkpoint(1, asynchronous=False)
    run = loud(adapter, tmp_path, saving, At(4, start_another), epochs=2).run()
    assert steps_in(run_dir) == [2, 3]
    assert {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()} == theirs
    (home,) = tmp_path.glob("old" if is_renamed else "run-*")
    assert (stored_losses(home), steps_in(home)) == (losses_of(run), [5, 6])
    assert saving.kept.last.parent == home
    assert f"The run continues in {home}" in capsys.readouterr().err


def test_a_directory_that_is_removed_is_made_again(adapter, tmp_path):
    saving = sm.Checkpoint(asynchronous=False)
    run = loud(adapter, tmp_path, saving, At(4, lambda run: shutil.rmtree(run.dir))).run()
    assert (run.column("loss"), steps_in(run.run_dir)) == (losses_of(run), [9, 12])


def test_a_directory_that_is_renamed_during_a_write_gets_the_checkpoint(tmp_path, monkeypatch):
    def save(value, path, original=torch.save):
        original(value, path)
        if path.is_relative_to(tmp_path / "run"):
            (tmp_path / "run").rename(tmp_path / "old")

    monkeypatch.setattr(torch, "save", save)
    job("loop", tmp_path, sm.Checkpoint()).run()
    assert (steps_in(tmp_path / "old"), (tmp_path / "run").exists()) == ([3, 6], False)


@pytest.mark.parametrize(
    "name",
    [
        ".summary.json.tmp",
        "summary.json",
        "steps.csv",
        ".stepmeter.metrics.csv",
        ".stepmeter.probe",
        ".stepmeter.checkpoints.json",
        ".checkpoint-3.ckpt.tmp",
    ],
)
def test_no_link_is_written_through(name, tmp_path):
    (target := tmp_path / "precious").write_text("mine")
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).symlink_to(target)
    run = job("loop", tmp_path, sm.Checkpoint()).run()
    assert (target.read_text(), stored_losses(run.run_dir)) == ("mine", losses_of(run))


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def without_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)


def stuck_on_another_node(directory):
    def main():
        socket.gethostname = lambda: "another-node"
        stuck = At(5, lambda run: ((directory / "stuck").touch(), time.sleep(100)))
        again("loop", directory, sm.Checkpoint(asynchronous=False), stuck)

    child = Child(main)
    wait_until((directory / "stuck").exists)
    return child


def test_without_flock_a_run_resumes_once_the_holder_is_silent(
    without_flock, tmp_path, monkeypatch
):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    stuck_on_another_node(tmp_path).kill()
    resumed, whole = (again("loop", d, sm.Checkpoint()) for d in (tmp_path, tmp_path / "whole"))
    assert (len(resumed.truth), record_of(resumed.run_dir)) == (3, record_of(whole.run_dir))


def test_without_flock_a_second_live_run_is_refused(without_flock, tmp_path, monkeypatch):
    # The holder's lease is long, and the contender does not wait for it to end.
    child = stuck_on_another_node(tmp_path)
    monkeypatch.setattr(lock, "_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(
        lock.SoftFileLease, "acquire", lambda self, _, f=lock.SoftFileLease.acquire: f(self, 0.1)
    )
    try:
        with pytest.raises(RunDirectoryError, match="Another live run"):
            again("loop", tmp_path, sm.Checkpoint())
    finally:
        child.kill()


def test_a_mount_that_cannot_rename_folders_saves_or_is_refused(adapter, tmp_path, monkeypatch):
    for name in ("rename", "replace"):

        def rename(source, target, original=getattr(os, name)):  # noqa: B008
            if os.path.isdir(source):  # noqa: PTH112
                raise OSError(errno.EMFILE, "Too many open files")
            original(source, target)

        monkeypatch.setattr(os, name, rename)
    run = job(adapter, tmp_path, sm.Checkpoint(1))
    if adapter != "transformers":
        assert steps_in(run.run().run_dir) == [5, 6]
        assert sm.latest_checkpoint(run.run_dir) == str(path_of(run, 6))
        return
    with pytest.raises(sm.CheckpointError, match="rename-dir-limit"):
        run.run()
    assert not run.truth


def test_a_jump_of_the_clock_is_no_lost_work(tmp_path, monkeypatch):
    def main():
        now = time.time
        jump = At(4, lambda run: monkeypatch.setattr("stepmeter.engine.recorder.time", later))
        model = Toy(lambda model, loss: os._exit(0) if model.step == 7 else loss)

        def later():
            return now() + 86400

        job(
            "loop", tmp_path, sm.Checkpoint(2, asynchronous=False), jump, model=model, epochs=3
        ).run()

    Child(main).wait()
    (tmp_path / "run/checkpoint-6.ckpt").unlink()
    summary = again("loop", tmp_path, sm.Checkpoint(2), epochs=3).summary
    assert 0 < summary["seconds"]["lost"] < summary["wall_seconds"] < 3600


def test_a_resumed_run_whose_directory_is_removed_keeps_its_metrics(adapter, tmp_path, capsys):
    def attempt(steps, *callbacks):
        resume, saving = sm.latest_checkpoint(tmp_path / "run"), sm.Checkpoint(asynchronous=False)
        return loud(adapter, tmp_path, saving, *callbacks, resume=resume, steps=steps).run()

    def remove(run):
        run.flush()
        shutil.rmtree(run.dir)

    attempt(2, At(1, lambda run: run.record("early", 7)))
    run = attempt(6, At(5, remove))
    assert (run.metrics, run.column("step")) == ([(1, "early", 7)], [1, 2, 3, 4, 5, 6])
    assert "something else writes" not in capsys.readouterr().err
