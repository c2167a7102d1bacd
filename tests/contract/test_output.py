"""What a run prints."""

import io
import re
import sys

import lightning.pytorch as pl
import pytest
import transformers

import stepmeter as sm
from support.toy import Stream, Toy, sentences
from support.trainers import Job, train


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


@pytest.fixture
def terminal(monkeypatch):
    def open_terminal(columns=160):
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setattr("stepmeter.callbacks.progress_bar.views._REDRAW_SECONDS", 0)
        monkeypatch.setattr(sys, "stdout", Terminal())
        return sys.stdout

    return open_terminal


def final_lines(terminal):
    return [line.rpartition("\r")[2].rstrip() for line in terminal.getvalue().split("\n")]


def test_a_job_log_gets_few_plain_lines_with_a_rate_from_the_first(adapter, tmp_path, capsys):
    train(adapter, tmp_path, data=sentences(160), steps=40)
    printed = capsys.readouterr()
    assert not re.search("[\r\x1b]", printed.out + printed.err)
    lines = [line for line in printed.out.splitlines() if line.startswith("epoch")]
    assert len(lines) == 2
    assert re.match(r"epoch 1/1 · step 1/40 · .* samples/s · .* tokens/s · loss 3\.\d+$", lines[0])
    assert "step 40/40" in lines[1]


def test_a_terminal_gets_one_bar_that_closes_once_an_epoch(adapter, tmp_path, terminal, capsys):
    screen = terminal()
    train(adapter, tmp_path, epochs=2, val_data=sentences(8))
    bars = [line for line in final_lines(screen) if line.startswith("|")]
    assert [re.search(r"epoch \S+ · step \S+", bar)[0] for bar in bars] == [
        "epoch 1/2 · step 5/10",
        "epoch 2/2 · step 10/10",
    ]
    assert "validating 2/2" in screen.getvalue()
    assert "it/s" not in screen.getvalue() + capsys.readouterr().err


def test_a_run_that_stops_early_ends_without_an_eta(adapter, tmp_path, terminal):
    screen, stopping = terminal(), sm.EarlyStopping(patience=1, min_delta=1e3)
    train(adapter, tmp_path, stopping, epochs=5, val_data=sentences())
    bars = [line for line in final_lines(screen) if line.startswith("|")]
    assert "ETA" in bars[0]
    assert "ETA" not in bars[-1]


def test_a_narrow_terminal_keeps_the_step_and_the_loss(adapter, tmp_path, terminal):
    screen = terminal(columns=50)
    train(adapter, tmp_path)
    (bar,) = [line for line in final_lines(screen) if line.startswith("|")]
    assert len(bar) < 50
    assert re.search(r"step 5/5 .*loss \d\.\d{4}$", bar)


def test_the_bar_covers_what_another_bar_left_on_its_line(tmp_path, terminal):
    screen = terminal(columns=160)
    train("loop", tmp_path)
    drawn = [text for text in re.split("[\r\n]", screen.getvalue()) if text.startswith("|")]
    assert {len(text) for text in drawn} == {159}


def test_an_unknown_total_shows_the_bare_step(tmp_path, capsys):
    train("lightning", tmp_path, data=Stream(sentences(8)))
    assert "epoch 1/1 · step 2 · " in capsys.readouterr().out


def test_a_validation_line_has_the_mean_training_loss_since_the_last(adapter, tmp_path, capsys):
    job = train(adapter, tmp_path, val_data=sentences(4), val_every_steps=2, steps=4)
    mean = (job.truth[2].loss + job.truth[3].loss) / 2
    line = rf"validation at step 4 · e?val_loss {job.metrics[-1][2]:.4f} · train loss {mean:.4f}"
    assert re.search(line, capsys.readouterr().out)


def test_verbosity_changes_what_is_printed_and_no_file(adapter, tmp_path, capsys):
    class Talker(sm.Callback):
        def on_epoch_begin(self, run):
            run.message("a note")
            run.warn("a worry")

    shown, files = {}, []
    for level in ("silent", "quiet", "default", "verbose"):
        settings = {"val_data": sentences(4), "options": {"verbosity": level}}
        job = train(adapter, tmp_path / level, Talker(), **settings)
        text = "".join(capsys.readouterr())
        marks = ("validation at", "a worry", "Run finished", "step 5/5", "a note")
        shown[level] = [mark in text for mark in marks] if text else None
        # A busy machine makes a step slow.
        kinds = [event["kind"] for event in job.events() if event["kind"] != "slow_step"]
        files.append((job.column("loss"), job.metrics, kinds))
    assert shown == {
        "silent": None,
        "quiet": [True, True, True, False, False],
        "default": [True] * 5,
        "verbose": [True] * 5,
    }
    assert all(each == files[0] for each in files)


def test_a_users_text_cannot_steer_the_terminal(adapter, tmp_path, capsys):
    job = Job(adapter, tmp_path, model=Toy(lambda _, loss: job.monitor.message("\x1b[2J") or loss))
    job.run()
    out = capsys.readouterr().out
    assert r"\x1b[2J" in out
    assert "\x1b" not in out


def test_a_bar_that_was_switched_off_stays_off(trainer, tmp_path, capsys):
    off = {"enable_progress_bar": False} if trainer == "lightning" else {"disable_tqdm": True}
    train(trainer, tmp_path, trainer_options=off)
    out = capsys.readouterr().out
    assert "step 5/5" not in out
    assert "Run finished" in out


def test_a_bar_that_the_user_chose_is_the_only_one(trainer, tmp_path, capsys):
    class Mine(transformers.ProgressCallback):
        pass

    if trainer == "lightning":
        job = Job(trainer, tmp_path, trainer_callbacks=(pl.callbacks.TQDMProgressBar(2),))
    else:
        job = Job(trainer, tmp_path).build()
        job.trainer.remove_callback(transformers.ProgressCallback)
        job.trainer.add_callback(Mine)
    job.run()
    text = "".join(capsys.readouterr())
    assert "5/5 [" in text
    assert "step 5/5" not in text


def test_the_stock_bar_stays_without_ours_and_comes_back_after_it(trainer, tmp_path, capsys):
    train(trainer, tmp_path / "a", options={"defaults": False})
    assert "it/s" in "".join(capsys.readouterr())
    job = train(trainer, tmp_path / "b", val_data=sentences(8))
    assert "it/s" not in "".join(capsys.readouterr())
    if trainer == "lightning":
        job.trainer.validate(job.module, job.loader(job.val_data))
    else:
        job.trainer.evaluate()
    assert "it/s" in "".join(capsys.readouterr())


def test_sections_nest_and_may_come_before_training(adapter, tmp_path, capsys):
    job = Job(adapter, tmp_path).build()
    with job.monitor.section("prepare"), job.monitor.section("tokenise"):
        pass
    sections = job.run().events("section")
    assert [(e["name"], e["within"]) for e in sections] == [
        ("tokenise", ["prepare"]),
        ("prepare", []),
    ]
    assert sections[0]["seconds"] <= sections[1]["seconds"]
    assert "prepare > tokenise: " in capsys.readouterr().out
