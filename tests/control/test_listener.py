"""Which requests a run acts on, and what the command says when it gets no answer."""

import os
import signal
import stat
import threading

import pytest

import stepmeter as sm
from stepmeter.cli.control import NoAnswerError
from stepmeter.control import listener
from stepmeter.store import control_files
from stepmeter.store.control_files import ControlFolder, Heartbeat, Request
from support.processes import Child, wait_until
from support.resuming import At
from support.steering import Steer, heard, prompt_polls, requests_in, send  # noqa: F401
from support.stored_runs import command
from support.trainers import train

KEY = "0" * 16


def assert_unsteered(run):
    assert (len(run.rows), run.events("control")) == (5, [])


def launch_of(run):
    return control_files.read(ControlFolder(run.dir).heartbeat, Heartbeat).launch


def shell(*words):
    """The command in a process of its own."""

    def main():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        result = command("control", *words)
        return result.exit_code, result.stdout, result.stderr

    return Child(main)


def test_the_command_prints_the_answer_and_exits_accordingly(tmp_path):
    def ask(run):
        shells.extend(shell(run.dir, word) for word in ("save", "stop"))
        wait_until(lambda: heard(run) == 2)

    shells = []
    train("loop", tmp_path, At(2, ask))
    assert [each.result() for each in shells] == [
        (1, "", "stepmeter: cannot save: its Monitor has no sm.Checkpoint\n"),
        (0, "stopped at step 2\n", ""),
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_command_that_was_interrupted_is_not_acted_on(number, tmp_path, monkeypatch):
    def ask(run):
        shells.append(shell(run.dir, "stop"))
        wait_until(lambda: heard(run))
        os.kill(shells[0].process.pid, number)
        shells[0].wait()
        monkeypatch.setattr(listener, "SILENT_COMMAND_SECONDS", 0.05)

    shells = []
    assert_unsteered(train("loop", tmp_path, At(2, ask)))
    if number == signal.SIGINT:
        status, _, message = shells[0].result()
        assert (status, "withdrawn, and nothing was done" in message) == (130, True)


def test_a_command_that_was_suspended_asks_again_and_is_acted_on_once(tmp_path, monkeypatch):
    def suspend(run):
        shells.append(shell(run.dir, "scale-lr", "0.5"))
        wait_until(lambda: heard(run))
        os.kill(shells[0].process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, shells[0].process.pid, os.WSTOPPED)
        monkeypatch.setattr(listener, "SILENT_COMMAND_SECONDS", 0.05)

    def go_on(run):
        monkeypatch.setattr(listener, "SILENT_COMMAND_SECONDS", 60)
        os.kill(shells[0].process.pid, signal.SIGCONT)
        wait_until(lambda: heard(run))

    shells = []
    run = train("loop", tmp_path, At(1, suspend), At(3, go_on))
    assert (run.column("lr"), shells[0].result()[0]) == ([0.1, 0.1, 0.1, 0.05, 0.05], 0)


def test_a_command_that_gave_up_is_not_acted_on(tmp_path):
    def ask(run):
        with pytest.raises(NoAnswerError, match=r"no answer within 0.3 s.*nothing was") as failure:
            send(run.dir, "stop", timeout="0.3").result(60)
        assert failure.value.exit_status == 4

    assert_unsteered(train("loop", tmp_path, At(2, ask)))


def test_a_hung_run_is_not_waited_for_but_shows_its_stacks(tmp_path):
    def hang(run):
        run.event("hang", text="rank 0 is at data.py:62", seconds=1, suspects=[0], part="data")
        with pytest.raises(NoAnswerError, match=r"hung: rank 0 is at data.py:62. The request is"):
            send(run.dir, "stop", timeout=None).result(60)
        assert "in hang" in send(run.dir, "stacks").result(60).text

    assert len(train("loop", tmp_path, At(2, hang)).rows) == 5


def test_files_that_no_command_is_waiting_for_are_deleted_unread(tmp_path, monkeypatch):
    def plant(run):
        folder, request = ControlFolder(run.dir), Request(launch_of(run), "stop")
        control_files.write(folder.request("0" * 16), request)
        control_files.write(tmp_path / "target", request)
        folder.request("1" * 16).symlink_to(tmp_path / "target")
        os.mkfifo(folder.request("2" * 16))
        folder.request("3" * 16).write_bytes(b'{"launch":"')
        wait_until(lambda: sum("ignored a stale" in e.get("text", "") for e in events) == 4)
        assert requests_in(run.dir) == []

    events = []
    monkeypatch.setattr(listener, "SILENT_COMMAND_SECONDS", 0.05)
    assert_unsteered(train("loop", tmp_path, sm.RunLog(events.append), At(2, plant)))
    assert (tmp_path / "target").exists()


def test_a_request_to_an_earlier_launch_is_ignored_although_its_command_waits(
    tmp_path, monkeypatch
):
    def plant(run):
        path = ControlFolder(run.dir).request(KEY)
        control_files.write(path, Request("earlier", "stop"))
        with pytest.raises(FileNotFoundError):  # noqa: PT012
            for counter in range(10**7):
                control_files.count_up(path, Request("earlier", "stop", counter=counter))

    monkeypatch.setattr(listener, "SILENT_COMMAND_SECONDS", 0.05)
    assert_unsteered(train("loop", tmp_path, At(2, plant)))


@pytest.mark.parametrize(
    ("run_dirs", "folders"), [(0o755, 0o755), (0o2770, 0o2770), (0o777, 0o777), (0o1777, 0o1755)]
)
def test_the_folder_admits_those_who_may_replace_the_runs_files(run_dirs, folders, tmp_path):
    def look(run):
        modes.append(stat.S_IMODE(ControlFolder(run.dir).path.stat().st_mode))

    modes = []
    (tmp_path / "run").mkdir()
    (tmp_path / "run").chmod(run_dirs)
    train("loop", tmp_path, At(2, look))
    assert modes == [folders]


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes another user's identity")
def test_another_user_sees_that_the_run_is_live_and_cannot_steer_it(tmp_path):
    def stranger(run_dir):
        os.chdir(run_dir)
        os.seteuid(65534)
        summary, refusal = command("summary", "."), command("control", ".", "stop")
        os.seteuid(0)
        return summary.stdout[:11], refusal.exit_code, refusal.stderr

    def ask(run):
        run.dir.chmod(0o1777)
        ControlFolder(run.dir).share()
        run.flush()
        command("summary", run.dir)
        results.append(Child(stranger, run.dir).result())

    results = []
    assert_unsteered(train("loop", tmp_path, At(2, ask)))
    refusal = "stepmeter: you need write permission for . to control its run\n"
    assert results == [("Run is live", 2, refusal)]


def test_a_link_in_the_folders_place_is_not_followed(tmp_path):
    for name in ("run", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere/heartbeat.json").write_text("mine")
    ControlFolder(tmp_path / "run").path.symlink_to(tmp_path / "elsewhere")
    run = train("loop", tmp_path)
    assert "stepmeter control cannot reach this run" in run.events("warning")[0]["text"]
    assert [path.read_text() for path in (tmp_path / "elsewhere").iterdir()] == ["mine"]


def test_a_disk_that_hangs_holds_up_neither_training_nor_the_helper_thread(tmp_path, monkeypatch):
    def listing(folder):
        stuck.set()
        freed.wait()
        return []

    def hang(run):
        monkeypatch.setattr(ControlFolder, "request_keys", listing)
        assert stuck.wait(60)
        run.poll(polled.set)
        assert polled.wait(60)

    stuck, freed, polled = (threading.Event() for _ in range(3))
    monkeypatch.setattr(listener, "DISK_WAIT_SECONDS", 0.05)
    monkeypatch.setattr("stepmeter.engine.helper_thread._JOIN_SECONDS", 0.05)
    try:
        assert_unsteered(train("loop", tmp_path, At(2, hang)))
    finally:
        monkeypatch.undo()
        freed.set()


def test_a_renamed_run_is_steered_under_its_new_name(tmp_path):
    def rename(run):
        run.dir.rename(tmp_path / "renamed")
        run.directory.prepare()

    train("loop", tmp_path, At(1, rename), steer := Steer(2, "stop"))
    assert steer.answer.text == "stopped at step 2"


def test_it_needs_no_other_callback(tmp_path):
    train("loop", tmp_path, sm.Control(), steer := Steer(2, "stop"), options={"defaults": False})
    assert steer.answer.text == "stopped at step 2"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        *((["scale-lr", x], "needs a factor") for x in ("0", "-1", "nan", "inf", "0,5", "50%")),
        (["scale-lr"], "as in scale-lr 0.5; got none"),
        (["profile", "2.5"], "from 1 to 100 steps"),
        (["save", "now"], "takes no value"),
        (["save", "--timeout", "soon"], "--timeout must be"),
        (["save"], "is not a run directory"),
    ],
)
def test_bad_input_gives_one_line(words, message, tmp_path):
    result = command("control", tmp_path, *words)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert list(tmp_path.iterdir()) == []
