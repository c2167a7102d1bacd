"""`stepmeter list`."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from rich.cells import cell_len

import stepmeter as sm
from stepmeter.analysis.rows import catch_up
from stepmeter.analysis.stored import starting_state, summary_file
from stepmeter.records.totals import Totals
from support.processes import Child
from support.resuming import At
from support.stored_runs import command, write_run
from support.toy import Toy, scripted_validation, sentences
from support.trainers import ADAPTERS, train

STORED = Path(__file__).parents[1] / "stored" / "version-1"


def listed(*arguments):
    result = command("list", *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def order(*arguments):
    return [Path(row["run"]).name for row in listed(*arguments)]


def finished(path, *results, step_ms=10.0, argv=("train.py",), unit="token", **options):
    """With a validation after each of its first steps."""
    events = [
        {"kind": "start", "command": list(argv), "trainer": options.pop("trainer", "loop")},
        {"kind": "options", "options": options},
        *({"kind": "validation", "step": n, "metrics": m} for n, m in enumerate(results, 1)),
    ]
    state = starting_state(write_run(path, [step_ms] * 9, 4, events, sequence_unit=unit))
    catch_up(state, sm.read_run(path).steps)
    totals = Totals.from_state(state.totals)
    for step, metrics in enumerate(results, 1):
        totals.add_validation(step, {name: float(value) for name, value in metrics.items()})
    state.totals, state.cause = totals.state_dict(), "finished"
    (path / "summary.json").write_bytes(summary_file(state))
    return path


def test_runs_of_all_trainers_rank_together_by_their_best_and_not_their_last(tmp_path):
    losses = {"lightning": [3, 2, 4], "transformers": [5, 1, 9], "loop": [3, 2.5, 2.25]}
    jobs = {
        kind: train(
            kind,
            tmp_path / kind,
            model=Toy(scripted_validation(losses[kind])),
            data=sentences(12),
            val_data=sentences(4),
            val_every_steps=1,
            optimizer=lambda model, lr=losses[kind][1]: torch.optim.SGD(model.parameters(), lr / 8),
        )
        for kind in ADAPTERS
    }
    rows = listed(tmp_path)
    found = [(row["run"], row["metric"], row["best"], row["best_step"]) for row in rows]
    assert found == [
        (str(jobs["transformers"].run_dir), "eval_loss", 1, 2),
        (str(jobs["lightning"].run_dir), "val_loss", 2, 2),
        (str(jobs["loop"].run_dir), "val_loss", 2.25, 3),
    ]
    assert [row["options"]["optimizer.lr"] for row in rows] == ["0.125", "0.25", "0.3125"]
    assert all(len(row["options"]) <= 4 for row in rows)
    for row in rows:
        summary = sm.read_run(row["run"]).summary
        assert (row["status"], row["steps"]) == ("finished", 3)
        assert row["throughput"] == summary["wall_rates"]["units"]
        assert row["verdict"] == summary["verdict"]["cause"]


def test_a_live_and_a_killed_run_are_listed_up_to_their_last_row(tmp_path):
    def job():
        def look(run):
            (tmp_path / "seen").write_text(json.dumps(listed(tmp_path)))
            os.kill(os.getpid(), signal.SIGKILL)

        model = Toy(scripted_validation([4, 1, 3, 2]))
        train("loop", tmp_path, At(4, look), model=model, val_data=sentences(4), val_every_steps=1)

    assert Child(job).wait() == -signal.SIGKILL
    [live], [dead] = json.loads((tmp_path / "seen").read_text()), listed(tmp_path)
    summary = sm.read_run(tmp_path / "run").summary
    assert (live["status"], dead["status"], dead["best"]) == ("live", "dead", 1)
    assert dead["steps"] == summary["steps"] >= 3
    assert dead["throughput"] == pytest.approx(summary["wall_rates"]["units"], rel=1e-4)

    steps = tmp_path / "run" / "steps.csv"
    header, *rows = steps.read_text().splitlines()
    for lines in ([header, *rows], [header, *rows[::-1], ""], [header, *rows, "1,9,4,"]):
        steps.write_text("\n".join(lines))
        assert listed(tmp_path)[0]["steps"] == dead["steps"]


def test_a_validation_that_a_resume_threw_away_is_not_the_best(tmp_path):
    events = [
        {"kind": "validation", "step": 2, "metrics": {"val_loss": 3.0}},
        {"kind": "validation", "step": 4, "metrics": {"val_loss": 1.0}},
        {"kind": "resume", "step": 2},
        {"kind": "validation", "step": 4, "metrics": {"val_loss": 2.0}},
    ]
    log = write_run(tmp_path / "run", [10.0] * 4, 4, events) / "events.jsonl"
    records = map(json.loads, log.read_text().splitlines())
    saved_again = "\n".join(json.dumps(dict(reversed(each.items()))) for each in records)
    for text in (log.read_text(), saved_again):
        log.write_text(text)
        [row] = listed(tmp_path)
        assert (row["best"], row["steps"]) == (2, 5)


def test_each_metric_ranks_its_own_runs_in_its_own_direction(tmp_path):
    for name, result in {
        "a": {"val_loss": 0.5},
        "b": {"val_acc": 0.7},
        "c": {"eval_acc": 0.9, "eval_loss": 0.6},
        "d": {"val/acc": 0.8},
        "e": {"val_loss": "nan"},
        "f": {"val_bleu": 30},
    }.items():
        finished(tmp_path / name, result)
    finished(tmp_path / "0")
    assert order(tmp_path) == [*"cdba0ef"]
    assert order(tmp_path, "--sort", "eval_loss") == [*"acdb0ef"]
    title, _, *lines = command("list", tmp_path).stdout.splitlines()
    assert title == "7 runs, by best val_acc (highest first)"
    for line, cell in zip(
        lines[3:], ["val_loss 0.5", " - ", "last nan", "bleu last 30"], strict=True
    ):
        assert cell in line


def test_a_metric_of_unknown_direction_is_ranked_only_when_told(tmp_path):
    finished(tmp_path / "a", {"val_bleu": 20}, {"val_bleu": 25})
    finished(tmp_path / "b", {"eval_bleu": 30}, {"eval_bleu": 22})
    assert "add --sort val_bleu with --mode" in command("list", tmp_path).stdout
    assert "Add --mode min or" in command("list", tmp_path, "--sort", "val_bleu").stderr
    for mode, expected in (("max", [30, 25]), ("min", [20, 22])):
        rows = listed(tmp_path, "--sort", "val_bleu", "--mode", mode)
        assert [row["best"] for row in rows] == expected


def test_it_sorts_by_a_column_or_an_option(tmp_path):
    finished(tmp_path / "run-10", step_ms=20.0, argv=["t.py", "--lr", "1e-2"])
    finished(tmp_path / "run-2", step_ms=30.0, argv=["t.py", "--lr=0.002"])
    finished(tmp_path / "run-3", step_ms=1.0, unit="frame")
    assert order(tmp_path, "--sort", "run") == ["run-2", "run-3", "run-10"]
    assert order(tmp_path, "--sort", "lr") == ["run-2", "run-10", "run-3"]
    assert order(tmp_path, "--sort", "lr", "--mode", "max") == ["run-10", "run-2", "run-3"]
    assert order(tmp_path, "--sort", "throughput") == ["run-10", "run-2", "run-3"]
    assert "Did you mean 'steps'?" in command("list", tmp_path, "--sort", "stpes").stderr


def test_only_options_that_differ_are_shown_and_each_once(tmp_path):
    for name, lr, more in (("a", "1e-3", ["--amp", "depth=2"]), ("b", "3e-3", ["depth=4"])):
        argv = ["/x/t.py", "--seed", "1", "--lr", lr, "--out", f"{tmp_path.name}/{name}", *more]
        clip = 1.0 if name == "a" else None
        finished(tmp_path / name, argv=argv, learning_rate=float(lr), clip=clip, output_dir=name)
    assert [row["options"] for row in listed(tmp_path)] == [
        {"--lr": "1e-3", "depth": "2", "--amp": "true", "clip": "1.0"},
        {"--lr": "3e-3", "depth": "4"},
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("events.jsonl", b"\xff\x00 garbage\n"),
        ("events.jsonl", b'{"kind":"start","time":1,"step":0,"format_version":99}\n'),
        ("events.jsonl", b'{"kind":"options","time":1,"step":0,"options":7}\n'),
        ("summary.json", b'{"ended":{"cause":1},"state":{"totals":{"steps":7},"time":1}}'),
        ("steps.csv", b"epoch;step;sequence_unit\n"),
    ],
)
def test_a_damaged_run_hides_no_other(tmp_path, name, content):
    finished(tmp_path / "good", {"val_loss": 1})
    (finished(tmp_path / "bad") / "summary.json").unlink()
    (tmp_path / "bad" / name).write_bytes(content)
    assert [row["status"] for row in listed(tmp_path)] == ["finished", "damaged"]
    # Where a line wraps depends on the path's length.
    assert "badisdamaged:" in "".join(command("list", tmp_path).stdout.split())


def test_version_1_runs_read_as_their_summary_does():
    rows = listed(STORED)
    assert len(rows) == 3
    for row in rows:
        summary = sm.read_run(row["run"]).summary
        assert (row["status"], row["steps"]) == (summary["status"], summary["steps"])
        assert row["best"] == summary["validation"][row["metric"]]["best"]


def test_nested_runs_are_found_once_and_other_files_are_no_runs(tmp_path):
    first = finished(tmp_path / "logs/version_0/stepmeter")
    for path in (first / "fit-2", first / "abandoned/1", tmp_path / "day/time/0"):
        shutil.copytree(finished(tmp_path / f".{path.name}"), path)
    (tmp_path / "logs/summary.json").write_text('{"mine": 1}')
    (tmp_path / "newest").symlink_to(tmp_path)
    assert order(tmp_path, first) == ["0", "stepmeter", "fit-2"]
    (tmp_path / "empty").mkdir()
    for name, words in (("empty", "holds no run"), ("missing", "does not exist")):
        result = command("list", tmp_path / name)
        assert (result.exit_code, words in result.stderr) == (2, True)


@pytest.mark.parametrize("columns", [20, 45, 70, 100, 200])
def test_no_line_is_wider_than_the_terminal_and_no_value_is_lost(tmp_path, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    for number, name in enumerate(["学习率-" * 4, "b\x1b[2J"]):
        options = {f"option_{n}": f"v{number}{n}" for n in range(10)}
        finished(tmp_path / name, {"val_loss": math.pi + number}, **options)
    text = command("list", tmp_path).stdout
    assert max(map(cell_len, text.splitlines())) <= columns
    for value in (
        "3.1416",
        "4.1416",
        "finished",
        "tokens/s",
        "v00",
        "v17",
        "option_9",
        r"b\x1b[2J",
    ):
        assert value in text


@pytest.mark.slow
def test_it_loads_neither_pandas_nor_torch_nor_a_config(tmp_path):
    code = "import sys; from stepmeter.cli import app; app(sys.argv[1:], standalone_mode=False)\n"
    code += "print({'numpy', 'torch', 'stepmeter.config'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code, "list", STORED], capture_output=True)
    assert done.stdout.decode().splitlines()[-1] == "set()"
