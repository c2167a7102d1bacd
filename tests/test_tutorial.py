"""The tutorial's own script and commands, from the first run to the resume after a kill."""

import contextlib
import io
import itertools
import os
import re
import runpy
import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

import stepmeter as sm
from support.processes import Child, wait_until
from support.stored_runs import command

PAGE = (Path(__file__).parent.parent / "docs/tutorial.md").read_text("utf-8")
KILL = "kill -9 %%"
SUSPENDED_AT_STEP = 180


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE)


[SCRIPT] = blocks("python")
READERS_CHECK, HUGGING_FACE_TRAIN = blocks("py")
INSTALL, *COMMANDS = "".join(blocks("sh")).splitlines()


def run_script(arguments):
    sys.argv = arguments
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(arguments[0], run_name="__main__")
    return printed.getvalue()


def run_until_suspended(arguments):
    """Stands in for Ctrl-Z, at a fixed step and once the disk has caught up."""
    run_dir, steps = Path(arguments[1]), itertools.count(1)

    def suspend(*_):
        if next(steps) == SUSPENDED_AT_STEP:
            wait_until(lambda: any(run_dir.glob("checkpoint-100*")))
            wait_until(lambda: len(sm.read_run(run_dir).steps) > 100)
            os.kill(os.getpid(), signal.SIGSTOP)

    register_optimizer_step_post_hook(suspend)
    run_script(arguments)


def suspend_and_kill(arguments):
    job = Child(run_until_suspended, arguments)
    try:
        wait_until(lambda: psutil.Process(job.process.pid).status() in ("stopped", "zombie"), 120)
    finally:
        job.kill()
    assert job.wait() == -signal.SIGKILL


def follow(commands):
    """What each command printed when it last ran."""
    printed = {}
    for line, next_line in itertools.pairwise([*commands, None]):
        program, *arguments = shlex.split(line)
        if next_line == KILL:
            suspend_and_kill(arguments)
        elif program == "python":
            printed[line] = Child(run_script, arguments).result()
        elif line != KILL:
            assert program == "stepmeter"
            result = command(*arguments)
            assert result.exit_code == 0, result.output
            printed[line] = result.output
    return printed


def assert_shown(output, *patterns):
    for pattern in patterns:
        assert re.search(pattern, output), output
        assert re.search(pattern, PAGE)


def assert_killed_and_resumed(printed):
    assert_shown(printed["stepmeter summary runs/killed"], r"Run is dead after 1\d\d steps")
    assert_shown(
        printed["python train.py runs/killed"],
        "Resuming after step 100 from runs/killed/checkpoint-100",
        r"verified the resume from step 100 over \d+ repeated steps?: the loss repeats exactly",
        "Run finished after 300 steps in .* over 2 attempts",
    )


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_the_reader_speeds_up_kills_and_resumes_a_run():
    Path("train.py").write_text(SCRIPT)
    printed = follow(COMMANDS)

    first, faster = sm.read_run("runs/first").steps, sm.read_run("runs/faster").steps
    labels = ("loss", "batch", "wall", "step ms", "time", "warm-up", "verdict")
    assert_shown(printed["python train.py runs/first"], *(f"\n  {label}  " for label in labels))
    shown_loss = float(re.search(r"· mean ([\d.]+)", PAGE)[1])
    assert first["loss"].mean() == pytest.approx(shown_loss, rel=0.02)
    # Each of a batch's 16 samples sleeps for 1 ms, and a busy machine only adds to that.
    assert first["data_ms"].median() >= 16

    assert faster["loss"].tolist() == first["loss"].tolist()
    assert_shown(printed["stepmeter compare runs/first runs/faster"], "workers: 0 → 2")

    assert_killed_and_resumed(printed)
    exec(READERS_CHECK, {})

    rows = (rf"\n{name} +finished +300 " for name in ("first", "faster", "killed"))
    assert_shown(printed["stepmeter list runs"], *rows)
    assert Path("stepmeter-report.html").exists()


@pytest.mark.slow
def test_the_script_is_killed_and_resumed_with_the_changes_for_hugging_face():
    script, imports = re.subn(r"(?m)^.*lightning.*\n", "", SCRIPT)
    script, functions = re.subn(r"(?ms)^def train\(.*?\n\n\n", HUGGING_FACE_TRAIN, script)
    assert (imports, functions) == (2, 1)
    Path("train.py").write_text(script.replace("L.LightningModule", "nn.Module"))

    assert_killed_and_resumed(follow([line for line in COMMANDS if "kill" in line]))
    assert sm.read_run("runs/killed").steps["step"].tolist() == list(range(1, 301))
