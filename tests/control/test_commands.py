import json
from pathlib import Path

import pytest
import torch

import stepmeter as sm
from support import resuming
from support.processes import Child, on_ranks
from support.resuming import again, job, path_of, weights_in
from support.steering import Steer, prompt_polls, send  # noqa: F401
from support.toy import Toy, same_weights, sentences
from support.trainers import train


def outcomes(run):
    return [(e["command"], e["outcome"], e["step"]) for e in run.events("control")]


def test_save_answers_with_a_checkpoint_of_that_step(adapter, tmp_path):
    run = job(adapter, tmp_path, sm.Checkpoint(1000), steer := Steer(2, "save")).run()
    assert (steer.answer.outcome, steer.answer.text) == (
        "done",
        f"saved step 2 to {path_of(run, 2)}",
    )
    two_steps = job(adapter, tmp_path / "short", steps=2).run()
    assert same_weights(weights_in(path_of(run, 2)), two_steps.model)
    assert outcomes(run) == [("save", "done", 2)]
    assert not (run.run_dir / ".stepmeter.control").exists()


def test_a_save_of_weights_that_are_not_finite_says_that_it_failed(tmp_path):
    model = Toy(lambda model, loss: loss * torch.nan)
    job("loop", tmp_path, sm.Checkpoint(1000), steer := Steer(2, "save"), model=model).run()
    assert steer.answer.outcome == "failed"
    assert "not finite" in steer.answer.text


def test_what_cannot_be_done_is_refused_and_changes_nothing(adapter, tmp_path):
    run = job(adapter, tmp_path, steer := Steer(2, "save", "pause", "validate")).run()
    assert {answer.outcome for answer in steer.answers} == {"refused"}
    assert ["sm.Checkpoint" in answer.text for answer in steer.answers] == [True, True, False]
    assert "no validation data" in steer.answers[2].text
    assert [outcome for _, outcome, _ in outcomes(run)] == ["refused"] * 3
    assert same_weights(run.model, job(adapter, tmp_path / "plain").run().model)


def test_stop_ends_the_run_at_that_step(adapter, tmp_path):
    run = job(adapter, tmp_path, steer := Steer(2, "stop")).run()
    assert (steer.answer.outcome, steer.answer.text) == ("done", "stopped at step 2")
    assert (len(run.truth), run.summary["ended"]["cause"]) == (2, "stopped")
    assert outcomes(run) == [("stop", "done", 2)]


def test_a_stop_before_the_trainers_minimum_is_refused(tmp_path):
    run = job("lightning", tmp_path, steer := Steer(2, "stop"), trainer_options={"min_steps": 4})
    assert (len(run.run().truth), steer.answer.outcome) == (6, "refused")
    assert "min_steps=4" in steer.answer.text


def test_pause_exits_with_75_and_the_same_command_goes_on(adapter, tmp_path):
    first = job(adapter, tmp_path, sm.Checkpoint(), steer := Steer(2, "pause"))
    with pytest.raises(SystemExit) as leaving:
        first.run()
    assert leaving.value.code == 75
    assert steer.answer.text == f"paused at step 2, and saved it to {path_of(first, 2)}"
    whole = job(adapter, tmp_path / "whole").run()
    assert same_weights(again(adapter, tmp_path, sm.Checkpoint()).model, whole.model)


def test_profile_answers_with_the_trace(tmp_path):
    run = train("loop", tmp_path, steer := Steer(2, "profile 2"))
    (event,) = run.events("control")
    assert (steer.answer.outcome, run.events("profile")[0]["last_step"]) == ("done", 4)
    assert event["path"] in steer.answer.text
    assert Path(event["path"]).stat().st_size


def test_a_run_that_fails_before_it_is_done_says_so(tmp_path):
    model = Toy(lambda model, loss: loss if model.step < 3 else 1 / 0)
    saving = sm.Checkpoint(1000)
    run = job("loop", tmp_path, saving, steer := Steer(3, "save"), model=model)
    with pytest.raises(ZeroDivisionError):
        run.run()
    with pytest.raises(Exception, match=r"The run failed.*ZeroDivisionError.*nothing was done"):
        steer.answers  # noqa: B018


def test_all_ranks_do_everything_alike_within_three_steps(adapter, tmp_path):
    def on_rank(rank):
        first, last = Steer(2, "scale-lr 0.5", "validate", "save"), Steer(7, "stop")
        settings = {"data": sentences(96), "val_data": sentences(8), "scheduler": None}
        run = job(adapter, tmp_path, sm.Checkpoint(1000), first, last, **settings).run()
        answers = [answer.outcome for answer in first.answers + last.answers]
        return [step.lr for step in run.truth], run.model.state_dict(), answers

    (rates, weights, answers), (other_rates, other_weights, _) = on_ranks(on_rank)
    assert rates == other_rates == [0.05] * 4 + [0.025] * 5
    assert same_weights(weights, other_weights)
    assert answers == ["done"] * 4


def test_stacks_shows_the_line_at_which_each_rank_is_stuck(tmp_path):
    def stuck_here(run):
        if run.rank == 0:
            answers.append(send(run.dir, "stacks").result(120))
        run.ranks.sum([1])

    def on_rank(rank):
        job("loop", tmp_path, resuming.At(2, stuck_here), data=sentences(24)).run()
        return answers

    answers = []
    ((answer,), _) = on_ranks(on_rank)
    first, second = answer.text.split("Rank 1 ")
    line = stuck_here.__code__.co_firstlineno
    assert answer.outcome == "done"
    assert f"test_commands.py:{line + 2}" in first
    assert f"test_commands.py:{line + 3}" in second
    events = map(json.loads, (tmp_path / "run/events.jsonl").read_text().splitlines())
    assert [event["command"] for event in events if event["kind"] == "control"] == ["stacks"]


def test_a_second_fit_takes_commands_and_starts_unscaled(tmp_path):
    def main():
        control = sm.Control()
        train("loop", tmp_path / "a", control, Steer(1, "scale-lr 0.5"))
        return train("loop", tmp_path / "b", control, Steer(3, "stop")).column("lr")

    assert Child(main).result() == [0.1] * 3
