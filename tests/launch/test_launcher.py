import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx
from typer.testing import CliRunner

from stepmeter.cli import app
from support.trainers import read_csv

TESTS = Path(__file__).parents[1]
RUN = (sys.executable, "-m", "stepmeter", "run")
HEAVY = {"torch", "lightning", "transformers", "pandas", "numpy"}


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(source, *arguments, command=RUN):
    Path("my train.py").write_text(source)
    return subprocess.run([*command, "my train.py", *arguments], capture_output=True, text=True)


def test_the_script_sees_what_it_would_under_python():
    source = """
import sys, __main__
print(sys.argv, __name__, __main__.__file__, __spec__, sys.path, sys.flags)
print(sorted({"torch", "typer", "stepmeter"} & set(sys.modules)))
raise KeyError("mine")
"""
    arguments = ("--config", "its.yaml", "--help", "--", "-m", "", "é $HOME *")
    ours, plain = run(source, *arguments), run(source, *arguments, command=[sys.executable])
    assert "its.yaml" in ours.stdout
    assert (ours.stdout, ours.stderr, ours.returncode) == (plain.stdout, plain.stderr, 1)


def test_the_installed_command_keeps_the_exit_status():
    command = [Path(sys.executable).with_name("stepmeter"), "run"]
    assert run("raise SystemExit(7)", command=command).returncode == 7


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGUSR1, 9), (signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, -signal.SIGINT)],
)
def test_signals_reach_the_script(number, status):
    Path("train.py").write_text(
        "import signal, sys, time\n"
        "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(9))\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "print('ready', flush=True)\n"
        "time.sleep(60)"
    )
    with subprocess.Popen([*RUN, "train.py"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
    assert process.returncode == status


def test_a_module_runs_with_python_s_flags_and_the_user_s_own_start_up(tmp_path, monkeypatch):
    Path("sitecustomize.py").write_text("print('customised')")
    Path("job.py").write_text("import sys; print(__spec__.name, sys.argv[1:], sys.flags.optimize)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, "-uOm", "stepmeter", "run", "-m", "job", "-x"]
    printed = subprocess.check_output(command, text=True)
    assert printed == "customised\ncustomised\njob ['-x'] 1\n"


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "stepmeter", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & HEAVY


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.py"], "no script 'absent.py'"),
        (["--config", "absent.yaml", "train.py"], "Cannot read the config 'absent.yaml'"),
        (["-c", "faulty.yaml", "train.py"], "faulty.yaml:1:13: there is no callback 'NanGaurd'"),
        (["--run-dir", "s3://bucket", "train.py"], "local or mounted disk"),
    ],
)
def test_a_mistake_gives_one_line_before_the_script_starts(arguments, words, monkeypatch):
    monkeypatch.setattr(os, "execve", lambda *args: pytest.fail("the script was started"))
    Path("train.py").touch()
    Path("faulty.yaml").write_text("callbacks: [NanGaurd]")
    result = CliRunner().invoke(app, ["run", *arguments])
    assert result.exit_code == 2
    assert words in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(("flag", "value"), [("--resume", "1"), ("--fresh", "0")])
def test_the_choices_reach_a_script_that_changes_its_directory(flag, value, monkeypatch, tmp_path):
    given = {}
    monkeypatch.setattr(os, "execve", lambda program, words, environment: given.update(environment))
    monkeypatch.setenv("STEPMETER", "a.yaml")
    Path("a.yaml").touch()
    Path("train.py").touch()
    CliRunner().invoke(app, ["run", flag, "--run-dir", "out", "train.py"])
    assert given["STEPMETER"] == str(tmp_path / "a.yaml")
    assert given["STEPMETER_RUN_DIR"] == str(tmp_path / "out")
    assert given["STEPMETER_RESUME"] == value


@pytest.mark.slow
def test_torchrun_records_unchanged_scripts_of_both_trainers_over_two_ranks(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("config.yaml").write_text("callbacks:\n  - Checkpoint: {every_steps: 2}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    ours = ["-m", "stepmeter", "run", "--config", "config.yaml", "--run-dir", "run"]
    script = [TESTS / "support" / "plain_script.py", "--size", "4"]
    result = subprocess.run([*torchrun, *ours, *script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    by_rank = [json.loads(Path(f"truth-{rank}.json").read_text()) for rank in (0, 1)]
    for run_dir, first, second in zip(("run", "run/trainer-2"), *by_rank, strict=True):
        rows = read_csv(Path(run_dir, "steps.csv"))
        assert [row["step"] for row in rows] == [1, 2, 3, 4, 5]
        assert [(row["loss"], row["batch_size"], row["units"]) for row in rows] == [
            (approx((a[0] + b[0]) / 2), a[1] + b[1], a[2] + b[2])
            for a, b in zip(first, second, strict=True)
        ]
        assert list(Path(run_dir).glob("checkpoint-*"))
