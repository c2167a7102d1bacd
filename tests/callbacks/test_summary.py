"""The time breakdown and the verdict, through the real trainers."""

import json
import os
import signal
import subprocess
import sys
import time

import lightning.pytorch as pl
import pytest
import torch
import transformers
from pytest import approx
from torch.utils.data import default_collate

import stepmeter as sm
from stepmeter.analysis.stored import read_summary
from stepmeter.analysis.summary_text import render_summary
from stepmeter.loop import Loop
from support.processes import Child, on_ranks
from support.simulated_device import SimulatedQueue
from support.stalls import SimulatedClock, Stall, stalled
from support.toy import Toy, sentences
from support.trainers import Job, Module, skip_if_it_resumes_badly, train


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    return SimulatedClock().install(monkeypatch)


def saving_every(steps, kind, directory):
    if kind == "transformers":
        return {"trainer_options": {"save_strategy": "steps", "save_steps": steps}}
    saver = pl.callbacks.ModelCheckpoint(
        directory / "saved", "{step}", every_n_train_steps=steps, save_top_k=-1
    )
    return {"trainer_options": {"enable_checkpointing": True}, "trainer_callbacks": (saver,)}


def checkpoint(step, kind, directory):
    name = f"run/checkpoint-{step}" if kind == "transformers" else f"saved/step={step}.ckpt"
    return str(directory / name)


def assert_adds_up(summary):
    assert sum(summary["seconds"].values()) == approx(summary["wall_seconds"])
    assert min(summary["seconds"].values()) >= 0


def assert_holds(seconds, stall):
    assert seconds == approx(stall.taken, abs=0.01)


def test_each_part_of_the_time_breakdown_holds_the_stall_planted_in_it(adapter, tmp_path):
    sleeps = {"data": 0.01, "forward": 0.04, "backward": 0.07, "optimizer": 0.1}
    stalls = {part: Stall(seconds) for part, seconds in sleeps.items()}
    job = Job(adapter, tmp_path, **stalled(4, **stalls)).build()
    began = time.perf_counter()
    summary = job.run().summary
    assert sum(s.taken for s in stalls.values()) < summary["wall_seconds"]
    assert summary["wall_seconds"] < time.perf_counter() - began
    assert_adds_up(summary)
    if adapter == "lightning":
        # It fetches the first batch while it sets up.
        stalls["data"].taken -= summary["seconds"]["startup"]
    for part, stall in stalls.items():
        assert_holds(summary["seconds"][part], stall)


def test_a_slow_loader_is_named_with_this_trainers_setting(adapter, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("stepmeter.callbacks.summary_setup.cores_for_each_rank", lambda _: 16)
    stall = Stall(0.03)
    verdict = train(adapter, tmp_path, **stalled(14, data=stall)).summary["verdict"]
    assert verdict["cause"] == "data"
    assert verdict["seconds"] == approx(stall.taken, rel=0.35)
    setting = "dataloader_num_workers" if adapter == "transformers" else "DataLoader(num_workers"
    assert setting in verdict["advice"]
    printed = capsys.readouterr().out
    summary_lines = printed[printed.index("Run finished") :].splitlines()
    assert setting in printed
    assert max(map(len, summary_lines)) <= 100


def test_heavy_padding_is_named(adapter, tmp_path):
    settings = stalled(8, forward=Stall(0.01)) | {"data": sentences(32, real=2)}
    verdict = train(adapter, tmp_path, **settings).summary["verdict"]
    assert verdict["cause"] == "padding"
    assert "75%" in verdict["evidence"]


def test_a_slow_validation_loader_is_charged_to_validation(adapter, tmp_path):
    stall = Stall(0.1)

    def collate(samples):
        if len(samples) == 3:
            stall()
        return default_collate(samples)

    settings = {"val_data": sentences(3), "val_every_steps": 1, "collate": collate}
    summary = train(adapter, tmp_path, data=sentences(28, real=8), **settings).summary
    assert_holds(summary["seconds"]["validation"], stall)
    assert summary["seconds"]["data"] < stall.seconds
    assert summary["verdict"]["cause"] == "validation"
    settings = {"lightning": "val_check_interval", "transformers": "eval_steps"}
    assert settings.get(adapter, "sm.Validation") in summary["verdict"]["advice"]


def test_validations_and_saves_are_both_named_and_add_up(trainer, tmp_path, monkeypatch):
    validating, saving = Stall(0.2), Stall(0.3)
    if trainer == "lightning":
        monkeypatch.setattr(Module, "on_save_checkpoint", saving, raising=False)
    else:
        monkeypatch.setattr(transformers.Trainer, "_save_rng_state", saving)
    model = Toy(lambda model, loss: loss if model.training else validating() or loss)
    settings = {"data": sentences(36, real=8), "val_data": sentences(4), "val_every_steps": 3}
    settings |= saving_every(3, trainer, tmp_path)
    summary = train(trainer, tmp_path, model=model, **settings).summary
    assert_adds_up(summary)
    assert_holds(summary["seconds"]["validation"], validating)
    assert_holds(summary["seconds"]["checkpoint"], saving)
    assert (summary["validations"], summary["saves"]) == (3, 3)
    verdict = summary["verdict"]
    assert {verdict["cause"], verdict["also"][0]["cause"]} == {"checkpoint", "validation"}
    assert summary["steady"]["step_ms"] < 100


@pytest.mark.parametrize("accumulate", [1, 8])
def test_a_tiny_healthy_run_raises_no_alarm(adapter, accumulate, tmp_path, capsys):
    settings = {"data": sentences(160, real=8), "val_data": sentences(8), "epochs": 2}
    verdict = train(adapter, tmp_path, accumulate=accumulate, **settings).summary["verdict"]
    assert (verdict["cause"], verdict["advice"]) == ("compute", None)
    assert "forward, backward and optimizer take" in capsys.readouterr().out


def test_start_up_and_warm_up_are_shown_apart_and_raise_no_alarm(adapter, tmp_path):
    starting, compiling = Stall(0.3), Stall(0.15)

    class SlowStart(sm.Callback):
        on_train_begin = starting

    model = Toy(lambda model, loss: (model.step <= 2 and compiling()) or loss)
    summary = train(adapter, tmp_path, SlowStart(), model=model, data=sentences(48, real=8)).summary
    assert summary["seconds"]["startup"] >= starting.taken
    assert summary["warmup"]["steps"] >= 2
    assert_holds(summary["warmup"]["seconds"], compiling)
    assert summary["steady"]["step_ms"] < 25
    assert summary["verdict"]["cause"] == "compute"


def test_passes_that_cannot_be_timed_apart_are_blank(tmp_path):
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Loop(model, optimizer, run_dir=tmp_path / "run") as loop:
        for batch in loop.batches([default_collate(sentences(4, real=8))] * 8):
            model(**batch)["loss"].backward()
            optimizer.step()
    job = Job("loop", tmp_path)
    seconds = job.summary["seconds"]
    assert (seconds["forward"], seconds["backward"]) == (None, None)
    assert sum(filter(None, seconds.values())) == approx(job.summary["wall_seconds"])
    assert job.events("time_breakdown")[0]["micro_batches"] is None


def test_the_file_is_written_even_if_printing_fails(adapter, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("stepmeter.callbacks.summary.render_summary", lambda summary: 1 / 0)
    assert train(adapter, tmp_path).summary["ended"]["cause"] == "finished"
    assert "printing the summary failed" in capsys.readouterr().err


def killed_at(step, kind, directory, **settings):
    """Train in a child until it is killed, and give the time from its start to its last row."""

    class Killer(sm.Callback):
        def on_step_end(self, record):
            if record.step == step:
                self.run.directory.flush()
                seconds = time.perf_counter() - self.run.plan.began
                (directory / "lived").write_text(str(seconds))
                os.kill(os.getpid(), signal.SIGKILL)

    assert Child(lambda: train(kind, directory, Killer(), **settings)).wait() == -signal.SIGKILL
    return float((directory / "lived").read_text())


def test_a_killed_run_has_the_same_figures_from_its_directory(adapter, tmp_path):
    settings = stalled(30, data=Stall(0.03)) | {"options": {"source_units": 10}}
    lived = killed_at(14, adapter, tmp_path, **settings)
    job = Job(adapter, tmp_path)
    rows = job.rows
    with (job.run_dir / "steps.csv").open("a") as file:
        file.write("1,15,4,8,tok")
    summary = read_summary(job.run_dir)
    assert job.summary["steps"] < summary["steps"] == 14
    assert (summary["samples"], summary["units"], summary["source_units"]) == (56, 448, 560)
    assert summary["loss"]["last"] == rows[-1]["loss"]
    assert summary["seconds"]["data"] == approx(sum(row["data_ms"] for row in rows) / 1e3)
    assert summary["wall_seconds"] == approx(lived, abs=0.1)
    assert summary["verdict"]["cause"] == "data"
    assert render_summary(summary).startswith("Run is dead after 14 steps")
    assert_adds_up(summary)


@pytest.mark.parametrize("jump_seconds", [86_400, -86_400, 3600])
def test_a_jump_of_the_clock_changes_no_duration_of_a_killed_run(clock, jump_seconds, tmp_path):
    def forward():
        Stall(0.5)()
        clock.unix_offset += jump_seconds * (model.step == 5)

    lived = killed_at(9, "loop", tmp_path, **stalled(12, model := Toy(), forward=forward))
    assert read_summary(tmp_path / "run")["wall_seconds"] == approx(lived, abs=0.01)


def test_a_finished_run_reads_back_as_printed_without_torch(tmp_path, capsys):
    model = Toy(lambda model, loss: loss * torch.nan if model.step == 5 else loss)
    job = train("loop", tmp_path, model=model, val_data=sentences(4))
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "from stepmeter.analysis import stored, summary_text\n"
        "print(summary_text.render_summary(stored.read_summary(sys.argv[1])))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", program, job.run_dir]
    read = subprocess.check_output(command, env=environment, text=True)
    assert "last nan" in read
    assert capsys.readouterr().out.endswith(read)


def test_a_long_pause_reaches_the_disk_at_once(adapter, tmp_path):
    model = Toy(lambda model, loss: loss if model.training else Stall(0.2)() or loss)
    killed_at(4, adapter, tmp_path, model=model, val_data=sentences(4), val_every_steps=3)
    summary = read_summary(tmp_path / "run")
    assert summary["seconds"]["validation"] >= 0.2
    assert summary["validations"] == 1


def test_several_kills_after_one_checkpoint_are_all_lost_work(trainer, tmp_path):
    skip_if_it_resumes_badly(trainer)

    def settings(resume=None):
        saving = saving_every(5, trainer, tmp_path)
        return stalled(10, forward=Stall(0.03)) | saving | {"resume": resume}

    resume = checkpoint(5, trainer, tmp_path)
    lived = killed_at(9, trainer, tmp_path, **settings())
    lived += killed_at(8, trainer, tmp_path, **settings(resume))

    class Timer(sm.Callback):
        def on_train_end(self, ending):
            self.seconds = time.perf_counter() - self.run.plan.began

    job = train(trainer, tmp_path, timer := Timer(), **settings(resume))
    thrown_away = [
        float(line.split(",")[19])
        for path in job.run_dir.glob("abandoned/*/steps.csv")
        for line in path.read_text().splitlines()[1:]
    ]
    summary = job.summary
    assert (len(thrown_away), summary["steps"], summary["attempts"]) == (7, 10, 3)
    assert summary["wall_seconds"] == approx(lived + timer.seconds, abs=0.15)
    assert 0 <= summary["seconds"]["lost"] - sum(thrown_away) / 1e3 + 0.01 < 0.3
    assert summary["warmup"]["steps"] >= 2
    assert_adds_up(summary)


def test_a_resume_from_the_last_step_loses_nothing(trainer, tmp_path):
    first = train(trainer, tmp_path, steps=4, **saving_every(4, trainer, tmp_path)).summary
    resume = checkpoint(4, trainer, tmp_path)
    second = train(trainer, tmp_path, steps=5, resume=resume).summary
    assert second["seconds"]["lost"] == 0
    assert second["seconds"]["checkpoint"] == approx(first["seconds"]["checkpoint"])
    assert second["wall_seconds"] > first["wall_seconds"]
    assert_adds_up(second)


@pytest.mark.parametrize(
    ("kind", "rank", "phase"),
    [
        ("lightning", 1, "data"),
        ("lightning", 0, "backward"),
        ("transformers", 1, "forward"),
        ("transformers", 0, "data"),
        ("loop", 1, "backward"),
        ("loop", 1, "optimizer"),
    ],
)
def test_the_slow_rank_and_its_phase_are_named(kind, rank, phase, tmp_path, monkeypatch, clock):
    def on_rank(own):
        if kind == "loop":
            SimulatedQueue(seed=own, clock=clock.read).install(monkeypatch)
        model = Toy()
        # Its broadcast makes the early rank wait in the forward pass.
        model.register_buffer("statistics", torch.zeros(1))
        clock.become_a_ranks(model)
        train(kind, tmp_path, **stalled(20, model, **{phase: Stall(0.05 * (own == rank))}))

    on_ranks(on_rank)
    job = Job(kind, tmp_path)
    slow, verdict = job.summary["slow_rank"], job.summary["verdict"]
    assert (slow["rank"], slow["phase"]) == (rank, phase)
    # A trainer that fetches a batch ahead has none to fetch in its last step.
    assert slow["late_ms"] == approx(50, rel=0.2 if phase == "data" else 0.02)
    assert verdict["cause"] == "straggler"
    assert f"rank {rank} holds the others up in {phase}" in verdict["evidence"]
    assert job.events("slow_rank")


@pytest.mark.parametrize(("callback", "found"), [(sm.SlowRankDetector, {1}), (sm.Summary, set())])
def test_slow_ranks_are_found_by_their_own_callback_alone(callback, found, tmp_path, clock):
    def on_rank(own):
        clock.become_a_ranks(model := Toy())
        settings = stalled(20, model, forward=Stall(0.05 * own))
        train("loop", tmp_path, sm.RunLog(), callback(), options={"defaults": False}, **settings)

    on_ranks(on_rank)
    assert {event["rank"] for event in Job("loop", tmp_path).events("slow_rank")} == found


def test_even_ranks_raise_no_alarm_and_are_gathered_seldom(tmp_path, clock):
    def on_rank(rank):
        steps = []

        class Spy(sm.Callback):
            def on_train_begin(self, run):
                gather = run.ranks.gather
                run.ranks.gather = lambda value: steps.append(run.step) or gather(value)

        clock.become_a_ranks(model := Toy())
        train("loop", tmp_path, Spy(), **stalled(60, model, forward=Stall(0.01)))
        return steps

    assert on_ranks(on_rank) == [[20, 30, 30]] * 2
    assert Job("loop", tmp_path).summary["verdict"]["cause"] == "compute"


def test_a_summary_that_fails_on_one_rank_leaves_no_rank_waiting(tmp_path):
    class Broken(sm.Summary):
        def on_refresh(self):
            assert self.run.rank == 1

    def on_rank(rank):
        return len(train("loop", tmp_path, Broken(), data=sentences(200)).truth)

    assert on_ranks(on_rank, seconds=30) == [25, 25]
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["steps"] == 25
