"""Real processes that are live, stopped or killed, as `summary`, `watch` and `control` see them."""

import contextlib
import ctypes
import errno
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

import stepmeter as sm
from stepmeter.analysis import status
from stepmeter.analysis.stored import read_status
from stepmeter.cli.watch import view
from stepmeter.control import listener
from stepmeter.records.hang import Hang
from stepmeter.store import control_files, hangs, lock
from stepmeter.store.control_files import ControlFolder
from support.processes import Child, wait_until
from support.resuming import At
from support.stored_runs import command
from support.trainers import Job, train


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(listener, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(control_files, "HEARTBEAT_SECONDS", 0.02)
    monkeypatch.setattr(view, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(status, "SILENT_SECONDS", 600)


@contextlib.contextmanager
def running(directory, then=lambda run: time.sleep(600), before=lambda: None):
    def stay(run):
        run.flush()
        (directory / "there").touch()
        then(run)

    child = Child(lambda: (before(), train("loop", directory, At(3, stay)), None)[2])
    try:
        wait_until((directory / "there").exists)
        yield child
    finally:
        child.kill()


def shown(run_dir):
    """The state, which all the commands must agree on."""
    state = json.loads(command("summary", run_dir, "--json").stdout)["status"]
    watched = command("watch", run_dir, "--once")
    assert command("summary", run_dir).stdout.startswith(f"Run is {state} after 2 steps")
    assert watched.stdout.splitlines()[-1].startswith(f"The run is {state} after step 2")
    assert watched.exit_code == {"live": 0, "dead": 3, "hung": 4}[state]
    return state


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_process_that_is_live_then_stopped_then_killed(has_flock, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "no flock")

    if not has_flock:
        monkeypatch.setattr(fcntl, "flock", flock)
    with running(tmp_path) as child:
        assert shown(tmp_path / "run") == "live"
        os.kill(child.process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, child.process.pid, os.WSTOPPED)
        assert shown(tmp_path / "run") == "hung"
        hang = Hang(3, "data", 20.0, [0], "rank 0 is stopped", "report")
        hangs.write_ongoing(tmp_path / "run", hangs.Ongoing(hang, time.time() + 1))
        assert read_status(tmp_path / "run") == ("hung", "rank 0 is stopped")
        assert shown(shutil.copytree(tmp_path / "run", tmp_path / "copy")) == "dead"
    assert shown(tmp_path / "run") == "dead"
    result = command("control", tmp_path / "run", "save")
    assert (result.exit_code, "The run is dead" in result.stderr) == (3, True)


def test_a_run_that_holds_the_gil_is_hung(tmp_path, monkeypatch):
    monkeypatch.setattr(status, "SILENT_SECONDS", 0.1)
    monkeypatch.setattr("stepmeter.cli.control.STACKS_WAIT_SECONDS", -0.9)
    with running(tmp_path, lambda run: ctypes.PyDLL(None).sleep(600)):
        wait_until(lambda: read_status(tmp_path / "run", 0.1).state == "hung")
        assert "GIL" in read_status(tmp_path / "run").detail
        monkeypatch.setattr(status, "SILENT_SECONDS", 600)
        (tmp_path / "run/hang-rank-0.txt").write_text("at data.py:62\x1b[2J")
        result = command("control", tmp_path / "run", "stacks")
    assert (result.exit_code, result.stdout[:21]) == (1, "Rank 0 did not answer")
    assert r"at data.py:62\x1b[2J" in result.stdout


def test_the_watchdogs_sentence_shows_until_the_run_recovers(tmp_path):
    def hang(run):
        run.event("hang", text="rank 1 is at data.py:62", seconds=1, suspects=[1], part="data")
        wait_until((tmp_path / "go").exists)
        run.event("hang_recovered", seconds=2)
        time.sleep(600)

    with running(tmp_path, hang):
        wait_until(lambda: read_status(tmp_path / "run") == ("hung", "rank 1 is at data.py:62"))
        assert "rank 1 is at data.py:62" in command("watch", tmp_path / "run", "--once").stdout
        (tmp_path / "go").touch()
        wait_until(lambda: read_status(tmp_path / "run").state == "live")


@pytest.mark.parametrize("ahead_seconds", [0, 3600, -3600])
def test_a_run_on_another_machine_whose_lock_and_clock_are_its_own(
    ahead_seconds, tmp_path, monkeypatch
):
    now, run_dir = time.time, tmp_path / "run"
    with running(tmp_path, before=lambda: setattr(socket, "gethostname", lambda: "node-7")):
        monkeypatch.setattr(status, "is_locked", lambda run_dir: False)
        monkeypatch.setattr(time, "time", lambda: now() + ahead_seconds)
        assert read_status(run_dir, 60).state == "live"
    assert read_status(shutil.copytree(run_dir, tmp_path / "copy")).state == "dead"
    monkeypatch.setattr(status, "SILENT_SECONDS", 0)
    assert read_status(run_dir, 0.05).state == "dead"


def test_readers_do_not_keep_a_run_from_starting_and_write_nothing(tmp_path, monkeypatch):
    def read():
        while True:
            read_status(run_dir)

    run_dir = train("loop", tmp_path).run_dir
    before = {path: path.stat().st_mtime_ns for path in (run_dir, *run_dir.iterdir())}
    assert read_status(run_dir).state == "finished"
    assert {path: path.stat().st_mtime_ns for path in (run_dir, *run_dir.iterdir())} == before
    monkeypatch.setattr(lock, "_WAIT_SECONDS", 60)
    reader = Child(read)
    try:
        assert [len(train("loop", tmp_path).rows) for _ in range(3)] == [5] * 3
    finally:
        reader.kill()


def test_a_heartbeat_that_a_killed_launch_left_says_nothing_of_the_next(tmp_path, monkeypatch):
    with running(tmp_path):
        pass
    assert ControlFolder(tmp_path / "run").heartbeat.exists()
    monkeypatch.setattr(status, "SILENT_SECONDS", 0)
    states = []
    look = At(2, lambda run: states.append(read_status(run.dir).state))
    train("loop", tmp_path, look, options={"defaults": False})
    assert states == ["live"]


def test_it_needs_neither_torch_nor_pandas(tmp_path):
    program = (
        "import sys, pathlib; sys.modules['torch'] = sys.modules['pandas'] = None\n"
        "import stepmeter.cli.control, stepmeter.analysis.stored as stored\n"
        "print(stored.read_status(pathlib.Path(sys.argv[1])).state)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with running(tmp_path):
        words = [sys.executable, "-c", program, tmp_path / "run"]
        assert subprocess.check_output(words, env=environment) == b"live\n"


ENDINGS = {
    "finished": (lambda run: None, 0, "The run finished after step 5."),
    "stopped": (lambda run: run.request_stop("enough"), 0, "The run stopped after step 3: enough"),
    "paused": (lambda run: run.request_pause("late"), 75, "The run paused after step 3: late"),
    "failed": (lambda run: 1 / 0, 1, "The run failed after step 2: ZeroDivisionError at "),
    "dead": (lambda run: os._exit(0), 3, "The run is dead after step 2: "),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_watch_waits_for_the_run_and_says_how_it_ended(ending, tmp_path, monkeypatch):
    end, exit_status, last_line = ENDINGS[ending]

    def main():
        def end_once_watched(run):
            run.flush()
            wait_until((tmp_path / "watched").exists)
            end(run)

        wait_until((tmp_path / "awaited").exists)
        Job("loop", tmp_path, (sm.Checkpoint(), At(3, end_once_watched))).run()

    def noting(name, original):
        return lambda *args: (original(*args), (tmp_path / name).touch())[0]

    child = Child(main)
    monkeypatch.setattr(view, "is_yet_to_begin", noting("awaited", view.is_yet_to_begin))
    monkeypatch.setattr(view.Follower, "poll", noting("watched", view.Follower.poll))
    result = command("watch", tmp_path / "run")
    child.wait()
    assert "waiting for a run to begin" in result.stderr
    assert result.stdout.splitlines()[-1].startswith(last_line)
    assert result.exit_code == exit_status
