"""`monitor.section` in the summary, the verdict, the console and the event log."""

import pickle
import threading

import pytest
import torch
from pytest import approx
from torch._dynamo.testing import CompileCounter
from torch.utils.data import default_collate

import stepmeter as sm
from stepmeter.analysis.stored import read_summary
from stepmeter.records.sections import MOST_SECTIONS
from support.processes import on_ranks
from support.stalls import SimulatedClock, Stall, stalled
from support.toy import Toy, sentences
from support.trainers import Job


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    return SimulatedClock().install(monkeypatch)


class EachStep(sm.Callback):
    """Its time is in the part `other`."""

    def __init__(self, action):
        self.action = action

    def on_step_end(self, step):
        self.action(step.step)


def timed(monitor, name, seconds):
    with monitor.section(name):
        Stall(seconds)()


def test_a_section_in_every_step_is_added_up_and_floods_nothing(adapter, tmp_path, capsys):
    uploading = EachStep(lambda step: timed(job.monitor, "upload", 0.05))
    job = Job(adapter, tmp_path, (uploading,), **stalled(20)).build()
    timed(job.monitor, "tokenize", 3)
    summary = job.run().summary
    assert summary["sections"] == {
        "tokenize": {"calls": 1, "seconds": approx(3, abs=0.01)},
        "upload": {"calls": 20, "seconds": approx(1, abs=0.01)},
    }
    assert [event["name"] for event in job.events("section")] == ["tokenize", *["upload"] * 3]
    printed = capsys.readouterr().out
    assert printed.count("upload: ") == 3
    assert "  sections    tokenize 3 s · upload 1 s in 20 calls\n" in printed
    verdict = summary["verdict"]
    assert verdict["cause"] == "other"
    assert '; section "upload" takes ' in verdict["evidence"]
    assert 'section "upload" less often' in verdict["advice"]
    assert read_summary(job.run_dir)["verdict"] == verdict


def test_the_innermost_section_that_explains_the_wait_is_named(adapter, tmp_path):
    def load():
        with job.monitor.section("load"):
            timed(job.monitor, "read", 0.002)
            timed(job.monitor, "augment", 0.04)

    def forward():
        timed(job.monitor, "attention", 0.06)

    job = Job(adapter, tmp_path, **stalled(20, data=load, forward=forward))
    verdict = job.run().summary["verdict"]
    assert verdict["cause"] == "data"
    assert '; section "load > augment" takes ' in verdict["evidence"]


def test_a_section_names_the_slow_part_of_a_validation(adapter, tmp_path):
    def score(model, loss):
        if not model.training:
            timed(job.monitor, "bleu", 0.5)
        return loss

    settings = {"val_data": sentences(4), "val_every_steps": 2, "data": sentences(32, real=8)}
    job = Job(adapter, tmp_path, model=Toy(score), **settings)
    assert job.run().summary["verdict"]["evidence"].endswith('; section "bleu" took 2 s')


def short(monitor, step):
    timed(monitor, "innocent", 0.005)


def in_the_first_step(monitor, step):
    timed(monitor, "innocent", 5 * (step == 0))


def in_another_thread(monitor, step):
    thread = threading.Thread(target=timed, args=(monitor, "innocent", 0.1))
    thread.start()
    thread.join()


@pytest.mark.parametrize("use", [short, in_the_first_step, in_another_thread])
def test_a_section_that_does_not_explain_the_cost_is_not_blamed(use, tmp_path):
    def load():
        Stall(0.05)()
        use(job.monitor, len(job.truth))

    job = Job("loop", tmp_path, **stalled(20, data=load))
    summary = job.run().summary
    assert summary["sections"]["innocent"]["calls"] == 20
    assert summary["verdict"]["cause"] == "data"
    assert "section" not in summary["verdict"]["evidence"]


def test_a_new_name_in_each_call_keeps_memory_and_output_flat(tmp_path, capsys):
    def name_anew(step):
        timed(job.monitor, "upload", 0.002)
        for number in range(30):
            timed(job.monitor, f"{'long ' * 100}\x1b[2J batch {step}.{number}", 0.001)

    job = Job("loop", tmp_path, (EachStep(name_anew),), **stalled(20))
    sections = job.run().summary["sections"]
    assert len(sections) <= MOST_SECTIONS
    assert max(map(len, sections)) <= 80
    assert sum(each["calls"] for each in sections.values()) == 20 * 31
    assert sections["upload"]["calls"] == 20
    assert len(job.events("section")) == 50
    assert "\x1b[2J" not in capsys.readouterr().out


def test_every_long_call_is_reported(tmp_path):
    job = Job("loop", tmp_path, (EachStep(lambda step: timed(job.monitor, "sample", 12)),))
    assert len(job.run().events("section")) == 5


def test_sections_are_kept_over_a_resume(adapter, tmp_path):
    def attempt(steps):
        uploading = EachStep(lambda step: timed(job.monitor, "upload", 0.1))
        job = Job(adapter, tmp_path, (uploading, sm.Checkpoint()), steps=steps)
        job.resume = sm.latest_checkpoint(job.run_dir)
        timed(job.build().monitor, "prepare", 1)
        return job.run().summary["sections"]

    attempt(3)
    assert attempt(5) == {
        "prepare": {"calls": 2, "seconds": approx(2, abs=0.01)},
        "upload": {"calls": 5, "seconds": approx(0.5, abs=0.01)},
    }


def test_a_loaders_worker_prints_and_records_nothing(adapter, tmp_path, capfd):
    def collate(samples):
        with job.monitor.section("collate"):
            return default_collate(samples)

    job = Job(adapter, tmp_path, collate=collate, workers=1)
    assert (job.run().summary["sections"], job.events("section")) == ({}, [])
    assert "collate: " not in capfd.readouterr().out


def test_an_error_ends_a_section_and_the_monitor_still_pickles(tmp_path):
    job = Job("lightning", tmp_path).build()
    with pytest.raises(ZeroDivisionError):
        job.monitor.section("failing")(lambda: 1 / 0)()
    timed(job.monitor, "next", 1)
    pickle.dumps(job.monitor)
    assert list(job.run().summary["sections"]) == ["next", "failing"]


def test_a_section_in_compiled_code_is_timed_and_causes_no_recompiles(tmp_path):
    @torch.compile(backend=(counter := CompileCounter()))
    def scaled(loss):
        with job.monitor.section("scale"):
            loss = loss * 2
        return loss / 2

    frames = []
    counting = EachStep(lambda step: frames.append(counter.frame_count))
    job = Job("loop", tmp_path, (counting,), **stalled(8, Toy()))
    job.model.tamper = lambda model, loss: scaled(loss)
    assert job.run().summary["sections"]["scale"]["calls"] == 8
    assert len(set(frames)) == 1


def test_the_summary_has_the_sections_of_rank_0(tmp_path):
    def on_rank(rank):
        uploading = EachStep(lambda step: timed(job.monitor, f"rank {rank}", 0.01))
        job = Job("loop", tmp_path, (uploading,), data=sentences(32))
        job.run()

    on_ranks(on_rank)
    assert list(Job("loop", tmp_path).summary["sections"]) == ["rank 0"]
