import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from pyarrow import parquet
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import stepmeter as sm
from stepmeter.analysis.rows import catch_up
from stepmeter.analysis.stored import starting_state, summary_file
from support.stored_runs import command, write_run
from support.toy import Toy, sentences
from support.trainers import train


@pytest.fixture
def job(tmp_path):
    model = Toy(lambda model, loss: loss * torch.nan if model.step == 5 else loss)
    return train("loop", tmp_path, model=model, options={"unit": "=frame"})


def test_a_run_reads_back_exactly(trainer, tmp_path, capsys):
    job = train(trainer, tmp_path, val_data=sentences(4))
    run = sm.read_run(job.run_dir)
    for name in ("loss", "lr", "grad_norm", "units"):
        assert run.steps[name].tolist() == job.column(name)
    assert list(run.metrics.itertuples(index=False)) == job.metrics
    assert run.events == job.events()
    assert command("summary", job.run_dir).stdout in capsys.readouterr().out
    printed = json.loads(command("summary", job.run_dir, "--json").stdout)
    assert printed | {"state": 0} == job.summary | {"state": 0}


def test_nan_is_no_blank_and_text_loses_its_guard(job):
    steps = sm.read_run(job.run_dir).steps
    assert math.isnan(steps.loss[4])
    assert (steps.loss.count(), steps.gpu_ms.count(), steps.sequence_unit[0]) == (5, 0, "=frame")


@pytest.mark.parametrize(
    "resave",
    [
        lambda lines: "\ufeff" + "\r\n".join(lines),
        lambda lines: "\r".join([*lines, "," * 25, ""]),
        lambda lines: "\n".join([lines[0], *lines[:0:-1], ""]),
        lambda lines: "".join(",".join(f'"{c}"' for c in x.split(",")[::-1]) + "\n" for x in lines),
        lambda lines: "\n".join([*lines, "1,6,4,8,tok"]),
    ],
)
def test_a_resaved_or_torn_file_gives_the_same_rows(job, resave):
    path, before = job.run_dir / "steps.csv", sm.read_run(job.run_dir).steps
    path.write_bytes(resave(path.read_text().splitlines()).encode())
    pd.testing.assert_frame_equal(sm.read_run(job.run_dir).steps, before)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("steps.csv", lambda data: data.replace(b",", b";"), "starts 'epoch;step"),
        ("steps.csv", lambda data: data.decode().encode("utf-16"), "not UTF-8"),
        ("steps.csv", lambda data: data.replace(b",0.5,", b',"0,5",'), "line 3: loss is '0,5'"),
        ("steps.csv", lambda data: data + data.splitlines(True)[-1], "step 10 twice"),
        ("events.jsonl", lambda data: data.replace(b'n":1', b'n":2'), "Upgrade stepmeter"),
        ("events.jsonl", lambda _: b'{"level": 1}\n', "not a stepmeter record"),
        ("steps.csv", None, "is not a run directory"),
    ],
)
def test_bad_input_gives_one_line_in_every_command(tmp_path, name, damage, message):
    run = write_run(tmp_path / "run", [10.0] * 9)
    content = (run / name).read_bytes()
    (run / name).write_bytes(damage(content)) if damage else (run / name).unlink()
    for words in (["summary"], ["watch"], ["report"], ["export"], ["compare", run]):
        result = command(*words, run)
        assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
        assert message in result.stderr


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_killed_run_is_caught_up_from_its_summary_even_if_saved_again(tmp_path, ending):
    run = write_run(tmp_path / "run", [10.0] * 3999)
    whole, path = sm.read_run(run), run / "steps.csv"
    expected, state, lines = whole.summary, starting_state(run), path.read_text().splitlines()
    catch_up(state, whole.steps[:3900])
    state.steps_bytes = len("\n".join(lines[:3901])) + 1
    (run / "summary.json").write_bytes(summary_file(state))
    path.write_bytes(ending.join(lines).encode() + b"\n" * (ending == "\n"))
    summary = sm.read_run(run).summary
    assert (summary["steps"], summary["loss"]) == (4000, expected["loss"])
    assert summary["wall_seconds"] == pytest.approx(40.89)


def test_numbers_read_back_to_the_last_bit_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("stepmeter.store.tables._BLOCK_BYTES", 20_000)
    losses = np.random.default_rng(0).lognormal(0, 20, 2000).tolist()
    cells = [*map(repr, losses), "nan", "", "-inf"]
    steps = sm.read_run(write_run(tmp_path / "run", [1.0] * 2002, loss=cells)).steps
    assert repr(steps.loss.tolist()) == repr([*losses, math.nan, pd.NA, -math.inf])


def test_nan_and_blank_stay_apart_where_a_long_column_turns_to_text(tmp_path, recwarn):
    run = write_run(tmp_path / "run", [1.0])
    rows = "step,name,value\n" + "1,a,0.1\n" * 600_000 + "2,a,NaN\n,,\n2,a,nan\n3,nan,\n4,a,0.7\n"
    (run / "metrics.csv").write_text(rows)
    values = sm.read_run(run).metrics.value[-5:].tolist()
    assert (repr(values), recwarn.list) == (repr([0.1, math.nan, math.nan, pd.NA, 0.7]), [])


def test_blocks_split_no_quoted_cell_and_keep_the_line_of_a_fault(tmp_path, monkeypatch):
    monkeypatch.setattr("stepmeter.store.tables._BLOCK_BYTES", 100)
    path = write_run(tmp_path / "run", [1.0]) / "metrics.csv"
    rows = "step,name,value\n" + "1,a,2\n" * 100
    path.write_text(rows + '2,"b\n\n\n\nc",3\n' * 50)
    assert sm.read_run(path.parent).metrics.name.tolist() == ["a"] * 100 + ["b\n\n\n\nc"] * 50
    path.write_text(rows + "2,a,bad\n")
    with pytest.raises(ValueError, match="line 102: value is 'bad'"):
        len(sm.read_run(path.parent).metrics)


def test_a_trainers_log_directory_stands_for_the_run_in_it(tmp_path):
    write_run(tmp_path / "stepmeter", [10.0])
    (tmp_path / "metrics.csv").write_text("epoch,step\n")
    run = sm.read_run(tmp_path)
    assert (len(run.steps), len(run.metrics), run.summary["steps"]) == (2, 0, 2)


def test_every_scalar_reaches_tensorboard_at_its_step_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr("stepmeter.cli.export._CHUNK_ROWS", 2)
    run = write_run(tmp_path / "run", [100.0] * 4, loss=[0, "", 1e300, "", 0.5])
    rows = "step,name,value\n1,é,1\n2,é,2\n2,b,3\n4,b,\n4,é,-4\n"
    (run / "metrics.csv").write_bytes(rows.encode())
    assert command("export", run, "--to", "tensorboard").exit_code == 0
    board = EventAccumulator(str(run / "export")).Reload()
    for tag, expected in {
        "train/loss": [(1, 0), (3, math.inf), (5, 0.5)],
        "metrics/é": [(1, 1), (2, 2), (4, -4)],
        "metrics/b": [(2, 3)],
    }.items():
        assert [(each.step, each.value) for each in board.Scalars(tag)] == expected
        seconds = [each.wall_time - 1.7e9 for each in board.Scalars(tag)]
        assert seconds == pytest.approx([0.8 + 0.1 * step for step, _ in expected], abs=1e-5)


def test_an_export_keeps_values_blanks_and_nan(job):
    for _ in range(2):
        assert command("export", job.run_dir).exit_code == 0
    table = parquet.read_table(job.run_dir / "export/steps.parquet").to_pydict()
    assert (repr(table["loss"]), table["gpu_ms"]) == (repr(job.column("loss")), [None] * 5)
    board = EventAccumulator(str(job.run_dir / "export")).Reload()
    losses = {each.step: each.value for each in board.Scalars("train/loss")}
    assert losses == pytest.approx(dict(enumerate(job.column("loss"), 1)), nan_ok=True)
    assert len(board.Scalars("train/loss")) == 5
    assert "stepmeter/gpu_ms" not in board.Tags()["scalars"]


@pytest.mark.parametrize("jump_seconds", [0, 86_400, -86_400])
def test_rows_alone_give_their_time_with_pauses_and_without_jumps(tmp_path, jump_seconds):
    times = 1.7e9 + np.array([0.9, 1.9, 7.9, 8.9 + jump_seconds, 9.9 + jump_seconds])
    run = write_run(tmp_path / "killed", [1000.0] * 4, time=times)
    assert sm.read_run(run).summary["wall_seconds"] == pytest.approx(9.9)
    end = {"kind": "end", "cause": "finished", "detail": "", "wall_seconds": 500.0}
    run = write_run(tmp_path / "ended", [1000.0] * 4, events=[end], time=times)
    assert sm.read_run(run).summary["wall_seconds"] == 500
