"""What a run and the command say about where it is, how it ended and what it measured."""

import importlib.metadata
import os
import signal

import pytest

import stepmeter as sm
from support.processes import Child
from support.resuming import At, again
from support.stored_runs import command
from support.toy import sentences
from support.trainers import train


def test_the_command_knows_its_version():
    assert command("--version").stdout == f"stepmeter {importlib.metadata.version('stepmeter')}\n"


def test_a_run_prints_its_directory_as_it_starts_and_as_it_ends(adapter, tmp_path, capsys):
    job = train(adapter, tmp_path)
    lines = capsys.readouterr().out.splitlines()
    assert f"Recording the run in {job.run_dir}" in lines
    assert lines[lines.index(f"The run's files are in {job.run_dir}") + 1].startswith(
        "Run finished"
    )


def test_a_finished_run_that_is_launched_again_says_that_it_did_not_train(
    adapter, tmp_path, capsys
):
    def says_so(epochs):
        again(adapter, tmp_path, sm.Checkpoint(), epochs=epochs, options={})
        return "no steps left to train" in capsys.readouterr().out

    assert [says_so(1), says_so(1), says_so(2)] == [False, True, False]


def test_an_end_by_signal_names_the_signal_and_the_checkpoint(adapter, tmp_path, capfd):
    terminate = At(2, lambda run: os.kill(os.getpid(), signal.SIGTERM))
    assert Child(lambda: train(adapter, tmp_path, sm.Checkpoint(), terminate)).wait() == 143
    [saved] = (tmp_path / "run").glob("checkpoint-*")
    why = f"received SIGTERM; the last checkpoint is {saved.name}"
    run = sm.read_run(tmp_path / "run")
    assert why in capfd.readouterr().out
    assert (run.summary["status"], run.summary["status_detail"]) == ("interrupted", why)
    assert run.events[-1]["detail"] == why


def test_thousands_of_metrics_print_the_loss_and_a_count(tmp_path, capsys):
    def score(model, batch):
        return {f"class_{n}": 0.5 for n in range(5000)} | {"loss": 2.0}

    job = train("loop", tmp_path, sm.Validation(score, sentences(1)))
    lines = capsys.readouterr().out.splitlines()
    [line] = (line for line in lines if line.startswith("validation at"))
    assert line.startswith("validation at step 5 · val_loss 2.0000")
    assert "4,989 more in metrics.csv" in line
    assert len(line) < 400
    assert "4,995 more in metrics.csv" in command("summary", job.run_dir).stdout


@pytest.mark.parametrize("has_ended", [True, False])
def test_logs_saved_again_without_a_final_newline_lose_nothing(tmp_path, has_ended):
    job = train("loop", tmp_path, options={"verbosity": "silent"})
    events = job.events() if has_ended else job.events()[:-1]
    (job.run_dir / "summary.json").unlink()
    for name, count in (("steps.csv", 6), ("events.jsonl", len(events))):
        path = job.run_dir / name
        path.write_bytes(b"\n".join(path.read_bytes().splitlines()[:count]))
    run = sm.read_run(job.run_dir)
    assert (len(run.steps), run.events) == (5, events)
    for words in (["summary"], ["watch", "--once"]):
        assert "after 5 steps" in command(*words, job.run_dir).stdout


@pytest.mark.parametrize("cut", [1, 2, 9, 18, 19])
def test_a_last_line_that_a_kill_cut_short_is_no_error_and_no_wrong_value(tmp_path, cut):
    job = train("loop", tmp_path, options={"verbosity": "silent"})
    events, rows = job.events(), job.rows
    time = (job.run_dir / "steps.csv").read_bytes().rpartition(b",")[2]
    for name, count in (("steps.csv", min(cut + 1, len(time))), ("events.jsonl", cut + 1)):
        os.truncate(job.run_dir / name, (job.run_dir / name).stat().st_size - count)
    run = sm.read_run(job.run_dir)
    assert run.events == events[:-1]
    assert run.steps["loss"].tolist() in ([row["loss"] for row in rows[:n]] for n in (4, 5))


def test_a_resume_keeps_a_last_event_that_has_no_newline(tmp_path):
    before = train("loop", tmp_path, sm.Checkpoint()).events()
    log = tmp_path / "run" / "events.jsonl"
    log.write_bytes(log.read_bytes().rstrip())
    resume = sm.latest_checkpoint(tmp_path / "run")
    after = train("loop", tmp_path, sm.Checkpoint(), epochs=2, resume=resume).events()
    assert (after[: len(before)], after[len(before)]["kind"]) == (before, "resume")
