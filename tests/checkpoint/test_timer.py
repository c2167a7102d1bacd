"""Saves by time, in the real trainers and on simulated time."""

import threading
from itertools import pairwise

import pytest
from pytest import approx

import stepmeter as sm
from stepmeter.analysis.summary_text import render_summary
from stepmeter.checkpoint.writer import Writer
from stepmeter.store import commit
from support.mirrors import Bucket
from support.processes import on_ranks, wait_until
from support.resuming import At, job
from support.stalls import SimulatedClock
from support.toy import Toy, scripted_validation, sentences

STEP_SECONDS = 10.0


def saved_steps(run):
    return [event["step"] for event in run.events("checkpoint")]


class Costs(sm.Callback):
    """A save blocks for `blocked` seconds, and slows two steps by `slowdown` each."""

    def __init__(self, monkeypatch, blocked, slowdown=0.0, first_blocked=None):
        self.clock = SimulatedClock().install(monkeypatch)
        self.slowdown, self.steps_left, self.may_end = slowdown, 0, threading.Event()
        write, seal = Writer.write, commit.seal
        blocks = [first_blocked] if first_blocked else []

        def slow_write(writer, record, released, wait, is_last):
            self.clock.advance(blocks.pop() if blocks else blocked)
            if not wait:
                self.steps_left = 2
                self.may_end.clear()
            return write(writer, record, released, wait, is_last)

        def held_seal(staged):
            assert self.may_end.wait(60)
            return seal(staged)

        self.may_end.set()
        monkeypatch.setattr(Writer, "write", slow_write)
        monkeypatch.setattr(commit, "seal", held_seal)

    def on_step_begin(self, run):
        self.clock.advance(STEP_SECONDS + self.slowdown * bool(self.steps_left))
        self.steps_left = max(self.steps_left - 1, 0)
        if not self.steps_left or run.step + 1 == run.total_steps:
            self.may_end.set()
            (saving,) = (each for each in run.callbacks if isinstance(each, sm.Checkpoint))
            wait_until(lambda: not saving._manager.is_writing)


def auto(kind, directory, *callbacks, steps, saving=None, **settings):
    saving = sm.Checkpoint(every_seconds="auto", **saving or {})
    return job(kind, directory, saving, *callbacks, data=sentences(400), steps=steps, **settings)


def test_auto_spends_one_percent_on_saves_and_says_how(adapter, tmp_path, monkeypatch):
    costs = Costs(monkeypatch, blocked=0.8, slowdown=0.8, first_blocked=20)
    run = auto(adapter, tmp_path, costs, steps=80).run()
    # 2.4 s is 1% of 24 steps.
    assert [b - a for a, b in pairwise(saved_steps(run)[2:-1])] == approx([24, 24], abs=1)
    chosen = run.summary["save_interval"]
    parts = [chosen[name] for name in ("seconds", "blocked_seconds", "slowdown_seconds")]
    assert parts == approx([240, 0.8, 1.6], rel=0.03)
    first, *_, last = run.events("save_interval")
    assert (first["seconds"], first["blocked_seconds"]) == (5, None)
    assert last["seconds"] == chosen["seconds"]
    assert run.events()[0]["kind"] == "start"
    assert any(event["text"].startswith("saving every ") for event in run.events("message"))
    assert "(auto) · each blocks for 0.8" in render_summary(run.summary)


def test_a_resume_starts_from_the_measured_cost(adapter, tmp_path, monkeypatch):
    costs, saving = Costs(monkeypatch, blocked=0.95), {"asynchronous": False}
    first = auto(adapter, tmp_path, costs, steps=15, saving=saving).run()
    assert saved_steps(first) == [1, 11, 15]
    resume = sm.latest_checkpoint(first.run_dir)
    second = auto(adapter, tmp_path, costs, steps=30, saving=saving, resume=resume).run()
    assert saved_steps(second)[3:] == [25, 30]


def test_a_resume_with_another_cadence_shows_no_interval(tmp_path):
    first = auto("loop", tmp_path, steps=2).run()
    assert "not measured yet" in render_summary(first.summary)
    run = job("loop", tmp_path, sm.Checkpoint(), resume=sm.latest_checkpoint(first.run_dir)).run()
    assert run.summary["save_interval"] is None


def test_saves_that_cost_more_than_the_longest_interval_allows_say_so(tmp_path, monkeypatch):
    costs = Costs(monkeypatch, blocked=100)
    run = auto("loop", tmp_path, costs, steps=4, saving={"asynchronous": False}).run()
    assert "every 1:00:00, at a cost of 1:40 each, which is over 1%" in str(run.events("message"))


def test_the_slowdown_during_an_upload_counts(tmp_path, monkeypatch):
    bucket, clock = Bucket(tmp_path / "bucket", monkeypatch), SimulatedClock().install(monkeypatch)

    class Uploading(sm.Callback):
        """The upload of step 4 lasts for steps 5 to 8, which are a second longer."""

        def on_step_begin(self, run):
            clock.advance(1 + (4 <= run.step < 8))
            if run.step == 3:
                bucket.open.clear()
                run.request_save()
            elif run.step == 4:
                assert bucket.is_held.wait(60)
            elif run.step == 7:
                bucket.open.set()
                wait_until(lambda: bucket.steps == [4])

    monkeypatch.setattr("stepmeter.checkpoint.auto_interval.LEAST_SECONDS", 50)
    saving = {"asynchronous": False, "mirror": bucket.url}
    run = auto("loop", tmp_path, Uploading(), steps=16, saving=saving).run()
    assert run.summary["save_interval"]["slowdown_seconds"] == approx(4, rel=0.05)


@pytest.mark.slow
def test_ranks_save_at_the_same_steps_under_auto(adapter, tmp_path, monkeypatch):
    def rank_main(rank):
        costs = Costs(monkeypatch, blocked=0.95 if rank == 0 else 0.01)
        run = auto(adapter, tmp_path, costs, steps=24, saving={"asynchronous": False})
        costs.heard = []
        costs.on_event = lambda event: costs.heard.append((event["kind"], event["step"]))
        run.run()
        return [step for kind, step in costs.heard if kind == "checkpoint"]

    assert on_ranks(rank_main) == [[4, 17, 24]] * 2


def test_auto_comes_from_yaml(tmp_path):
    (path := tmp_path / "config.yaml").write_text("callbacks: [Checkpoint: {every_seconds: auto}]")
    run = job("loop", tmp_path, options={"config": path}).run()
    assert run.summary["save_interval"]["seconds"] >= 5


def test_a_misspelt_auto_names_it():
    with pytest.raises(ValueError, match=r"'atuo'.*can also be .auto"):
        sm.Checkpoint(every_seconds="atuo")


def hold_writes(monkeypatch):
    """A write in the background ends only once the event is set."""
    may_end, seal = threading.Event(), commit.seal

    def held_seal(staged):
        assert threading.current_thread() is threading.main_thread() or may_end.wait(20)
        return seal(staged)

    monkeypatch.setattr(commit, "seal", held_seal)
    return may_end


def test_a_save_by_time_never_waits_for_a_write(adapter, tmp_path, monkeypatch):
    may_end, saving = hold_writes(monkeypatch), sm.Checkpoint(every_seconds=1e-9)

    def release(run):
        may_end.set()
        wait_until(lambda: not saving._manager.is_writing)

    run = job(adapter, tmp_path, saving, At(5, release)).run()
    assert saved_steps(run)[:2] == [1, 5]


def test_a_save_by_time_does_not_wait_for_one_that_overtook_it(adapter, tmp_path, monkeypatch):
    def rank_main(rank):
        may_end = hold_writes(monkeypatch)
        # Rank 0 asks after step 1, and the ranks would hear of it after step 4.
        saving = sm.Checkpoint(every_seconds=1e-9, keep_every_steps=1000)
        overtaking = sm.Callback()
        overtaking.checkpoint_due = lambda boundary: overtaking.run.step == 2
        events = [At(2, sm.Run.request_save), overtaking, At(10, lambda run: may_end.set())]
        job(adapter, tmp_path, saving, *events, data=sentences(80), epochs=1).run()

    on_ranks(rank_main)
    assert saved_steps(job(adapter, tmp_path)) == [2, 10]


def test_a_request_that_a_finished_save_overtook_is_dropped(tmp_path, monkeypatch):
    def rank_main(rank):
        # The time is up after step 5, and the request would arrive after step 8.
        saving = sm.Checkpoint(6, every_seconds=4.5 * STEP_SECONDS, asynchronous=False)
        job("loop", tmp_path, saving, Costs(monkeypatch, 0), data=sentences(80), epochs=1).run()

    on_ranks(rank_main)
    assert saved_steps(job("loop", tmp_path)) == [6, 10]


def test_a_save_by_time_does_not_wait_for_another_ranks_write(tmp_path, monkeypatch):
    def rank_main(rank):
        saving = sm.Checkpoint(every_seconds=1e-9, asynchronous=False)
        if rank:
            is_writing = property(lambda manager: saving.run.step < 9)
            monkeypatch.setattr(
                "stepmeter.checkpoint.manager.CheckpointManager.is_writing", is_writing
            )
        job("loop", tmp_path, saving, data=sentences(120), epochs=1).run()

    on_ranks(rank_main)
    assert 9 <= saved_steps(job("loop", tmp_path))[0] < 15


def test_a_save_by_time_does_not_wait_for_its_steps_scored_weights(tmp_path, monkeypatch):
    class Averaging(sm.Callback):
        def on_validation(self, evaluation):
            next(self.run.model.parameters()).data += 0.01

    may_end = hold_writes(monkeypatch)
    saving = sm.Checkpoint(every_seconds=1e-9, monitor="val_loss")
    settings = {"val_data": sentences(4), "val_every_steps": 1, "steps": 2}
    model, release = Toy(scripted_validation([1, 2, 3])), At(2, lambda run: may_end.set())
    run = job("loop", tmp_path, saving, Averaging(), release, model=model, **settings).run()
    names = [event["path"].rpartition("/")[2] for event in run.events("checkpoint")]
    assert names == ["checkpoint-1-best.ckpt", "checkpoint-2.ckpt"]


def test_a_pause_that_saves_nothing_does_not_put_the_next_save_off(tmp_path, monkeypatch):
    pausing = sm.Callback()
    pausing.checkpoint_due = lambda boundary: True
    saving = sm.Checkpoint(every_seconds=2.5 * STEP_SECONDS, asynchronous=False)
    run = job("loop", tmp_path, saving, pausing, Costs(monkeypatch, 0), steps=7).run()
    assert saved_steps(run) == [3, 6, 7]
