import time

from stepmeter.analysis.stored import read_summary
from stepmeter.cli.watch.follower import Follower
from stepmeter.cli.watch.view import View
from stepmeter.store.lock import DirectoryLock
from support.stored_runs import command, write_run
from support.trainers import train


def test_only_new_whole_rows_are_read_and_a_rewind_is_noticed(tmp_path):
    path = write_run(tmp_path / "run", [10.0] * 99) / "steps.csv"
    whole, lines = read_summary(path.parent), path.read_bytes().splitlines(True)
    path.write_bytes(b"".join(lines[:51]) + lines[51][:20])
    follower = Follower(path.parent)
    assert follower.summary["steps"] == 50
    path.write_bytes(b"".join(lines).replace(b",0.5,", b",bad,"))
    follower.poll()
    assert (follower.summary["steps"], follower.summary["loss"]) == (100, whole["loss"])
    path.write_bytes(b"".join(lines[:21]))
    follower.poll()
    assert follower.summary["steps"] == 20


def test_a_killed_run_is_dead_and_its_messages_stay_text(tmp_path):
    message = {"kind": "message", "text": "[red]\x1b[2J"}
    printed = command("watch", write_run(tmp_path / "a", [10.0], 4, [message]), "--once").stdout
    assert printed.startswith("dead · step 2")
    assert r"[red]\x1b[2J" in printed
    live = write_run(tmp_path / "b", [10.0], time=time.time())
    _held = DirectoryLock(live)
    assert View(Follower(live)).status().startswith("step 2 · ")


def test_watching_a_finished_run_ends_with_its_summary(tmp_path):
    run = train("loop", tmp_path).run_dir
    summary = command("summary", run).stdout
    assert command("watch", run).stdout.endswith(f"{summary}\nThe run finished after step 5.\n")


def test_a_run_that_writes_is_not_silent_whatever_its_clock_says(tmp_path, monkeypatch):
    path = write_run(tmp_path / "run", [10.0] * 9) / "steps.csv"
    lines = path.read_bytes().splitlines(True)
    path.write_bytes(b"".join(lines[:5]))
    _held = DirectoryLock(path.parent)
    monkeypatch.setattr(time, "monotonic", lambda: 1000.0)
    view = View(Follower(path.parent))
    assert view.silence() is not None
    path.write_bytes(b"".join(lines))
    view.run.poll()
    assert view.silence() is None
    monkeypatch.setattr(time, "monotonic", lambda: 1045.0)
    assert view.silence() == "live, but has written nothing for 45 s"
