import json
import pickle
import sys

import pytest
import torch
from pytest import approx

import stepmeter as sm
from stepmeter.analysis.stored import read_summary
from stepmeter.cli.watch.follower import Follower
from support.processes import on_ranks
from support.stalls import SimulatedClock, Stall, stalled
from support.toy import Toy, sentences
from support.trainers import Job, train


def test_the_log_tells_the_run_from_start_to_end(adapter, tmp_path):
    seen = []
    job = train(adapter, tmp_path, sm.RunLog(seen.append), val_data=sentences(8), epochs=2)
    events = job.events()
    assert seen == events
    assert all({"kind", "time", "step"} <= event.keys() for event in events)
    start, end = events[0], events[-1]
    assert (start["kind"], start["format_version"], start["world_size"]) == ("start", 1, 1)
    assert start["versions"]["torch"] == torch.__version__
    assert (end["kind"], end["cause"], end["step"]) == ("end", "finished", 10)
    (options,) = job.events("options")
    name = {"lightning": "max_epochs", "transformers": "num_train_epochs", "loop": "epochs"}
    assert options["options"][name[adapter]] == 2
    assert options["parameters"] == sum(p.numel() for p in job.model.parameters())
    dataset = job.events("dataset")[0]
    assert [dataset[k] for k in ("split", "length", "batch_size", "workers")] == ["train", 20, 4, 0]
    splits = [(event["split"], event["length"]) for event in job.events("dataset")]
    assert splits[1:] == ([] if adapter == "loop" else [("validation", 8)])
    validations = [(e["step"], *e["metrics"].items()) for e in job.events("validation")]
    assert validations == [(step, (name, value)) for step, name, value in job.metrics]


def test_a_time_breakdown_has_each_micro_batch(adapter, tmp_path):
    settings = stalled(12, forward=Stall(0.002), backward=Stall(0.004))
    job = train(adapter, tmp_path, sm.RunLog(breakdown_seconds=0), accumulate=3, **settings)
    breakdowns = job.events("time_breakdown")
    assert [event["step"] for event in breakdowns] == [3, 4]
    for event, row in zip(breakdowns, job.rows[2:], strict=True):
        batches = event["micro_batches"]
        assert len(batches) == 3
        assert all(each["forward_ms"] >= 2 and each["backward_ms"] >= 4 for each in batches)
        assert sum(each["backward_ms"] for each in batches) == approx(row["backward_ms"], abs=0.01)
        assert event["optimizer_ms"] == approx(row["optimizer_ms"], abs=0.01)


def test_no_secret_reaches_a_file(adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["t.py", "--hf-token", "SECRET-1", "--max_new_tokens", "20"])
    monkeypatch.setenv("UNRELATED", "SECRET-2")

    def fail(model, loss):
        job.monitor.message("reading https://example.com/a?token=SECRET-3")
        job.monitor.engine.run.warn("lost s3://me:SECRET-4@example.com/b")
        raise OSError("https://me:SECRET-5@example.com refused SECRET-1")

    job = Job(adapter, tmp_path, model=Toy(fail))
    if adapter == "transformers":
        job.trainer_options = {
            "hub_token": "SECRET-6",
            "run_name": "https://a:SECRET-7@example.com",
        }
    job.build()
    if adapter == "lightning":
        job.module.hparams.update(api_key="SECRET-6", texts=["a SECRET-7 sample"], model=job.model)
    with pytest.raises(OSError, match="SECRET-5"):
        job.run()
    for path in job.run_dir.iterdir():
        assert b"SECRET" not in path.read_bytes(), path
    assert job.events("start")[0]["command"][-2:] == ["--max_new_tokens", "20"]
    assert job.summary["ended"]["detail"].startswith("OSError at test_run_log.py:")
    assert len(job.events("options") + job.events("message")) == 2


def test_a_sample_in_an_error_reaches_the_console_and_no_file(adapter, tmp_path, capsys):
    class Display(sm.Callback):
        optional = True

        def on_step_begin(self, *args):
            float("a SAMPLE for the display")

    model = Toy(lambda model, loss: loss if model.step < 2 else int("a SAMPLE for the model"))
    job = Job(adapter, tmp_path, (Display(), sm.RunLog(lambda _: {}["a SAMPLE key"])), model=model)
    with pytest.raises(ValueError, match="SAMPLE"):
        job.run()
    for path in job.run_dir.iterdir():
        assert b"SAMPLE" not in path.read_bytes(), path
    assert job.events("end")[0]["detail"].startswith("ValueError at test_run_log.py:")
    assert sum("Error at test_run_log.py:" in e["text"] for e in job.events("warning")) == 2
    assert "".join(capsys.readouterr()).count("SAMPLE") == 3


def test_non_finite_numbers_stay_apart_from_missing_ones(adapter, tmp_path):
    model = Toy(lambda model, loss: loss if model.training else loss * torch.inf)
    job = train(adapter, tmp_path, model=model, val_data=sentences(4))
    assert list(job.events("validation")[0]["metrics"].values()) == ["inf"]
    assert job.events("memory")[0]["free_bytes"] is None


def test_a_record_function_that_fails_warns_once_and_loses_nothing(tmp_path, capsys):
    job = train("loop", tmp_path, sm.RunLog(lambda record: 1 / 0))
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1
    assert job.events()[-1]["cause"] == "finished"


def test_memory_is_broken_down_after_the_first_step_and_at_the_peak(adapter, tmp_path):
    job = train(adapter, tmp_path, optimizer=lambda model: torch.optim.Adam(model.parameters()))
    weights = 4 * sum(parameter.numel() for parameter in job.model.parameters())
    assert [event["when"] for event in job.events("memory")] == ["first_step", "peak"]
    for event in job.events("memory"):
        assert event["weights_bytes"] == event["gradients_bytes"] == weights
        assert event["optimizer_bytes"] == approx(2 * weights, rel=0.01)


def run_out_of_memory(model, loss):
    if model.step == 2:
        torch.empty(2**50, dtype=torch.uint8, device=loss.device)
    return loss


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_memory_is_broken_down_when_it_runs_out(adapter, device, tmp_path, capsys):
    job = Job(adapter, tmp_path, model=Toy(run_out_of_memory), device=device)
    with pytest.raises(RuntimeError, match="allocate"):
        job.run()
    last = job.events("memory")[-1]
    assert (last["when"], last["weights_bytes"]) == ("out_of_memory", 2464)
    assert (last["total_bytes"] is None) == (device == "cpu")
    assert "out of memory: " in capsys.readouterr().out


def test_another_rank_that_runs_out_of_memory_leaves_its_own_record(tmp_path):
    def on_rank(rank):
        with pytest.raises(RuntimeError):
            train("loop", tmp_path, model=Toy(run_out_of_memory if rank else None))

    on_ranks(on_rank)
    record = json.loads((tmp_path / "run" / "out-of-memory-rank-1.jsonl").read_text())
    assert (record["rank"], record["weights_bytes"]) == (1, 2464)


def test_verbose_adds_options_and_memory(adapter, tmp_path, capsys):
    marks = ("  options ", "  dataset ", "  memory ", "MFU is blank")
    for level in ("default", "verbose"):
        train(adapter, tmp_path / level, options={"verbosity": level})
        printed = "".join(capsys.readouterr())
        assert [mark in printed for mark in marks] == [level == "verbose"] * 4


def test_the_defaults_pickle_after_a_run(tmp_path):
    callbacks = (sm.RunLog(), sm.Summary(), sm.Mfu(peak=1e9), sm.GpuMonitor())
    train("loop", tmp_path / "a", *callbacks)
    assert len(train("loop", tmp_path / "b", *pickle.loads(pickle.dumps(callbacks))).rows) == 5


def test_a_run_without_the_summary_callback_is_summed_from_its_rows(tmp_path):
    job = train("loop", tmp_path, sm.CsvLogger(), options={"defaults": False, "unit": "frame"})
    summary = read_summary(job.run_dir)
    assert (summary["steps"], summary["unit"]) == (5, "frame")
    assert summary["units"] == sum(step.units for step in job.truth)


def test_a_run_has_ended_though_the_script_wrote_its_own_summary(tmp_path):
    job = Job("loop", tmp_path)
    followers = []

    class Watching(sm.Callback):
        def on_train_begin(self, run):
            followers.append(Follower(run.dir))

    job.callbacks = (sm.Summary(), sm.CsvLogger(), Watching())
    ours = job.run().summary
    (job.run_dir / "summary.json").write_text('{"accuracy": 1}')
    followers[0].poll()
    for summary in read_summary(job.run_dir), Follower(job.run_dir).summary, followers[0].summary:
        assert summary["ended"]["cause"] == "finished"
        assert (summary["steps"], summary["units"]) == (5, ours["units"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sm.RunLog("events.jsonl"), "on_record must be a function"),
        (lambda: sm.RunLog(breakdown_seconds=-1), "breakdown_seconds must be"),
        (lambda: sm.GpuMonitor(0), "every_seconds must be"),
        (lambda: sm.Mfu(flops="6N"), "flops must be"),
        (lambda: sm.Mfu(peak="H100"), 'or "measure"'),
        (lambda: sm.Mfu(per="token"), "goes with a number"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_breakdowns_keep_their_pace_when_the_clock_is_set_back(tmp_path, monkeypatch):
    clock = SimulatedClock().install(monkeypatch)

    def set_back():
        clock.unix_offset -= 86_400

    job = train("loop", tmp_path, sm.RunLog(breakdown_seconds=0), **stalled(6, forward=set_back))
    assert [event["step"] for event in job.events("time_breakdown")] == [3, 4, 5, 6]


def test_a_record_beyond_the_limits_is_cut_and_reads_back(tmp_path):
    deep = endless = []
    endless += [endless, endless]
    for _ in range(2000):
        deep = [deep]

    class Talkative(sm.Callback):
        def on_train_begin(self, run):
            run.event("long", text="." * 16_000_000)
            run.event("deep", deep=deep, endless=endless)

    run = sm.read_run(train("loop", tmp_path, Talkative()).run_dir)
    long, deep = run.events_of("long", "deep")
    assert (long["cut"], long["text"][-8:]) == (True, "...<cut>")
    assert str(deep["deep"]) == "[" * 99 + "'<nested too deeply>'" + "]" * 99
    assert deep["endless"] == ["<nested too deeply>"] * 2
