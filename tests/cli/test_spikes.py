import json
import os
import subprocess
import sys

import msgspec
import pytest

from stepmeter.store import spike_files
from stepmeter.store.encoding import to_json
from stepmeter.store.spike_files import Sample, SpikeRecord
from support.stored_runs import command, write_run

USERS_TEXT = "\x1b[2J\x9b[red]a[/red]\nstep 99\r\u202e"


@pytest.fixture
def run_dir(tmp_path):
    write_run(tmp_path / "run", [10.0] * 9)
    return tmp_path / "run"


def save(run_dir, step, rank, samples):
    figures = {"loss": 9.0, "loss_limit": 4.0, "grad_norm": None, "grad_norm_limit": None}
    figures |= {"burst": step, "ratio": 2.25, "was_overwritten": False}
    record = SpikeRecord(
        step=step, rank=rank, sample_count=len(samples), samples=samples, **figures
    )
    path = spike_files.paths(run_dir, step, rank)[1]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(to_json(record))
    return path


def test_all_ranks_samples_come_worst_first_and_in_full_only_for_one_step(run_dir):
    for rank, losses in enumerate([(3.0, 12.0, None), (20.0, float("nan"))]):
        samples = [
            Sample(0, row, loss, {"id": f"{rank}{row}"}, "x" * 200)
            for row, loss in enumerate(losses)
        ]
        save(run_dir, 7, rank, samples)
    (spike,) = json.loads(command("spikes", run_dir, "--json").stdout)
    assert [sample["fields"]["id"] for sample in spike["samples"]] == ["11", "10", "01", "00", "02"]
    overview, full = (command("spikes", run_dir, *more).stdout for more in ((), ("--step", 7)))
    assert "step 7 · loss 9.0000 (limit 4.0000) · 5 samples, 3 above the limit" in overview
    assert "and 2 more" in overview
    assert f"stepmeter spikes {run_dir} --step 7" in overview
    assert (overview.count("x" * 200), full.count("x" * 200)) == (0, 5)


@pytest.mark.parametrize("options", [(), ("--step", 7), ("--json",)])
def test_a_users_text_stays_text(options, run_dir):
    save(run_dir, 7, 0, [Sample(0, 0, 9.0, {USERS_TEXT: USERS_TEXT}, USERS_TEXT, USERS_TEXT)])
    lines = command("spikes", run_dir, *options).stdout.split("\n")
    assert all(line.isprintable() and not line.startswith("step 99") for line in lines)
    assert "".join(lines).count("[red]a[/red]") == 4


def wrong_type(path):
    record = json.loads(path.read_bytes()) | {"samples": [{"micro_batch": [], "row": 0}]}
    path.write_bytes(msgspec.json.encode(record))


@pytest.mark.parametrize(
    "damage",
    [
        wrong_type,
        lambda path: path.write_bytes(b"\xff{"),
        lambda path: path.write_bytes(b"[" * 100_000),
        lambda path: path.rename(path.with_suffix(".pt")),
        lambda path: (path.unlink(), os.mkfifo(path)),
    ],
)
def test_a_damaged_file_is_named_and_the_rest_are_shown(damage, run_dir):
    damage(save(run_dir, 7, 0, []))
    save(run_dir, 8, 0, [Sample(0, 0, 9.0)])
    result = command("spikes", run_dir, "--json")
    assert [spike["step"] for spike in json.loads(result.stdout)] == [8]
    assert "left out step 7 of rank 0" in result.stderr


def test_it_says_why_there_is_nothing_to_show(run_dir):
    assert "sm.SpikeGuard() writes them" in command("spikes", run_dir).stdout
    save(run_dir, 7, 0, [])
    result = command("spikes", run_dir, "--step", 8)
    assert (result.exit_code, "Try one of these steps: 7." in result.stderr) == (2, True)
    assert "a mirror never holds" in command("spikes", "memory://run").stderr


def test_it_needs_no_torch(run_dir):
    save(run_dir, 7, 0, [Sample(0, 0, 9.0, text="hello")])
    code = "import sys; sys.modules['torch'] = None; from stepmeter.cli import app; app()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    arguments = [sys.executable, "-c", code, "spikes", run_dir]
    assert "text: hello" in subprocess.check_output(arguments, env=environment, text=True)
