import os

import pytest
import transformers

import stepmeter as sm
from support.processes import Child
from support.resuming import At, again, job, record_of, warnings_of
from support.steering import Steer, prompt_polls  # noqa: F401
from support.toy import Toy, same_weights, scripted_validation, sentences

PLATEAU = sm.schedules.ReduceOnPlateau("val_loss", factor=0.1, patience=0, min_lr=0.004)
SETUPS = {
    "the trainer's scheduler": lambda: ((), {}),
    "a schedule and a plateau": lambda: (
        (
            sm.LearningRateScheduler(sm.schedules.WarmupCosine(0.05, warmup_steps=2)),
            sm.LearningRateScheduler(PLATEAU),
        ),
        {"scheduler": None},
    ),
    "the trainer's scheduler and a plateau": lambda: ((sm.LearningRateScheduler(PLATEAU),), {}),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_it_multiplies_whatever_sets_the_learning_rate(adapter, setup, tmp_path):
    def make(name, *steers):
        callbacks, settings = SETUPS[setup]()
        settings |= {"val_data": sentences(4), "val_every_steps": 1}
        model = Toy(scripted_validation([3, 2, 4, 1, 5]))
        return job(adapter, tmp_path / name, *callbacks, *steers, model=model, **settings).run()

    first, second = Steer(2, "scale-lr 0.5"), Steer(4, "scale-lr 4")
    steered, plain = make("a", first, second), make("b")
    scales = [1, 1, 0.5, 0.5, 2, 2]
    expected = [step.lr * scale for step, scale in zip(plain.truth, scales, strict=True)]
    assert [step.lr for step in steered.truth] == steered.column("lr") == pytest.approx(expected)
    assert first.answer.text.endswith(f"0.5 after step 2. Step 3 used {expected[2]:.6g}")
    assert "by 4 after step 4, and by 2 in total" in second.answer.text


def test_the_trainers_own_log_shows_it(tmp_path):
    options = {"logging_strategy": "steps", "logging_steps": 1}
    run = job("transformers", tmp_path, Steer(2, "scale-lr 0.5"), trainer_options=options).run()
    logged = [entry.get("learning_rate") for entry in run.trainer.state.log_history]
    assert logged[2:6] == [step.lr for step in run.truth[2:]]


def test_an_optimizer_without_a_learning_rate_is_refused_and_trains_on(tmp_path):
    settings = {"optimizer": lambda m: transformers.Adafactor(m.parameters()), "scheduler": None}
    run = job("loop", tmp_path, steer := Steer(2, "scale-lr 2"), model=Toy(keeps_truth=False))
    vars(run).update(settings)
    assert (len(run.run().rows), steer.answer.outcome) == (6, "refused")


def killed(kind, directory, step, *callbacks):
    """A launch that saves every third step."""
    kill = At(step, lambda run: (run.flush(), os._exit(0)))
    saving = sm.Checkpoint(3, asynchronous=False)
    assert Child(lambda: again(kind, directory, saving, *callbacks, kill, epochs=3)).wait() == 0


@pytest.mark.parametrize("step", [2, 4], ids=["before the checkpoint", "after it"])
def test_it_survives_a_kill_and_the_resume_is_verified(adapter, step, tmp_path):
    killed(adapter, tmp_path, 6, Steer(step, "scale-lr 0.5"))
    resumed = again(adapter, tmp_path, sm.Checkpoint(3), epochs=3)
    whole = job(adapter, tmp_path / "whole", Steer(step, "scale-lr 0.5"), epochs=3).run()
    assert record_of(resumed.run_dir) == record_of(whole.run_dir)
    assert same_weights(resumed.model, whole.model)
    assert (resumed.summary["resume"]["result"], resumed.summary["resume"]["matched_steps"]) == (
        "verified",
        2,
    )


def test_a_change_during_repeated_steps_replaces_later_ones_and_is_no_fault(tmp_path):
    def launch(*callbacks):
        return again("loop", tmp_path, sm.Checkpoint(100), *callbacks, epochs=4, scheduler=None)

    def kill_at(step, *callbacks):
        Child(launch, *callbacks, At(step, lambda run: (run.flush(), os._exit(0)))).wait()

    saving = At(2, lambda run: run.request_save())
    kill_at(10, saving, Steer(7, "scale-lr 0.1"))
    kill_at(7, Steer(4, "scale-lr 0.5"))
    last = launch()
    assert last.column("lr") == [0.05] * 4 + [0.025] * 8
    assert [text for text in warnings_of(last) if "differ" in text] == []


def test_a_fresh_start_says_that_it_goes_without(tmp_path):
    killed("loop", tmp_path, 3, Steer(1, "scale-lr 0.5"))
    fresh = again("loop", tmp_path, sm.Checkpoint(3), scheduler=None)
    assert fresh.column("lr") == [0.05] * 6
    assert "by 0.5 after step 1. This run starts unscaled" in fresh.events("message")[0]["text"]
