import math

import lightning.pytorch as pl
import pytest
import torch

import stepmeter as sm
from support.toy import Toy, scripted_validation, sentences
from support.trainers import Job, train


def scripted(kind, directory, losses, *callbacks, **settings):
    model = Toy(scripted_validation(losses))
    settings = {"val_every_steps": 1, "steps": 20, **settings}
    return Job(kind, directory, callbacks, model=model, val_data=sentences(4), **settings)


@pytest.mark.parametrize("name", ["val_loss", "eval_loss"])
def test_it_stops_when_patience_runs_out_and_says_why(adapter, name, tmp_path, capsys):
    stopping = sm.EarlyStopping(name, patience=3)
    job = scripted(adapter, tmp_path, [5, 4, 4.5, 3, 3, 3.5, 3, 1], stopping).run()
    assert len(job.truth) == len(job.rows) == len(job.metrics) == 7
    reason = f"{name} did not improve in 3 checks; its best was 3.0000 at step 4"
    assert reason in capsys.readouterr().out
    assert job.summary["ended"] == {"cause": "stopped", "detail": reason}


@pytest.mark.parametrize(
    ("losses", "options", "steps"),
    [
        ([5, 4.75, 4.5, 1], {"min_delta": 0.5}, 3),
        ([1, 2, 3, 2, 3, 9], {"mode": "max"}, 5),
        ([math.nan, -math.inf, 1], {}, 2),
        ([math.nan, 5, -math.inf, math.nan, 1], {}, 4),
    ],
)
def test_what_counts_as_an_improvement(adapter, losses, options, steps, tmp_path):
    stopping = sm.EarlyStopping("val_loss", patience=2, **options)
    assert len(scripted(adapter, tmp_path, losses, stopping).run().truth) == steps


def test_loss_means_the_epochs_mean(adapter, tmp_path):
    by_step = [9, 1, 4, 4, 0, 9, 1, 8, 0, 0]
    model = Toy(lambda model, loss: loss * 0 + by_step[model.step - 1])
    stopping = sm.EarlyStopping("loss", patience=2)
    job = train(adapter, tmp_path, stopping, model=model, data=sentences(8), epochs=5)
    assert len(job.truth) == 8
    assert "its best was 4.0000 at step 4" in job.summary["ended"]["detail"]


def test_a_function_of_the_run_serves_as_the_metric(adapter, tmp_path):
    stopping = sm.EarlyStopping(lambda run: abs(run.step - 10), patience=2, mode="min")
    assert len(train(adapter, tmp_path, stopping, epochs=9).truth) == 20


@pytest.mark.parametrize(("least", "steps"), [({"min_steps": 7}, 7), ({"min_epochs": 2}, 10)])
def test_the_trainers_minimum_is_honoured(least, steps, tmp_path):
    job = scripted("lightning", tmp_path, [1], sm.EarlyStopping(patience=1), trainer_options=least)
    assert len(job.run().truth) == steps


def test_a_misspelt_metric_fails_at_the_first_validation(adapter, tmp_path):
    job = scripted(
        adapter, tmp_path, [1], sm.EarlyStopping("val_los", mode="min"), val_every_steps=2
    )
    with pytest.raises(ValueError, match=r"validation produced \['e?val_loss'\]. Did you mean"):
        job.run()
    assert len(job.truth) == 2


def test_lightnings_sanity_check_finds_a_misspelling_and_uses_no_patience(tmp_path):
    sanity = {"trainer_options": {"num_sanity_val_steps": 1}}
    job = scripted("lightning", tmp_path, [1], sm.EarlyStopping("val_lsos", mode="min"), **sanity)
    with pytest.raises(ValueError, match=r"produced \['val_loss'\]"):
        job.run()
    assert not job.truth
    job = scripted("lightning", tmp_path, [1], sm.EarlyStopping(patience=2), **sanity)
    assert len(job.run().truth) == 3


def test_a_function_sees_the_values_of_every_validator(trainer, tmp_path):
    seen = []

    def progress(run):
        seen.append((run.step, run.metrics["val_steps"]))
        return run.metrics["val_steps"]

    own = sm.Validation(lambda _: {"steps": len(job.truth)}, every_steps=1)
    stopping = sm.EarlyStopping(progress, patience=1, mode="max")
    job = scripted(trainer, tmp_path, [1], own, stopping, steps=6)
    job.run()
    assert seen == [(step, step) for step in range(1, 7)]


def test_the_exact_name_wins_over_its_twin(tmp_path):
    own = sm.Validation(lambda model: 9.0 - min(len(model.truth), 3), every_steps=1)
    job = scripted("transformers", tmp_path, [1], own, sm.EarlyStopping("val_loss", patience=1))
    assert job.run().summary["ended"]["detail"].endswith("its best was 6.0000 at step 3")


def test_an_evaluation_from_elsewhere_need_not_hold_the_metric(tmp_path):
    class Aside(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            engine = job.monitor.engine
            engine.status.unheard_validators.clear()
            engine.begin_validation()
            engine.end_validation({"test_loss": 1.0}, source="evaluate")

    stopping = sm.EarlyStopping(patience=1)
    job = scripted("lightning", tmp_path, [1], stopping, trainer_callbacks=(Aside(),))
    assert len(job.run().truth) == 2


def test_a_run_without_validation_fails_before_step_one(adapter, tmp_path):
    job = Job(adapter, tmp_path, (sm.EarlyStopping(),))
    with pytest.raises(ValueError, match="this run has no validation"):
        job.run()
    assert not job.truth


def test_the_metric_may_come_from_a_second_source(trainer, tmp_path):
    own = sm.Validation(lambda model: {"accuracy": 0.5}, every_steps=3)
    job = scripted(trainer, tmp_path, [1], sm.EarlyStopping("val_accuracy", patience=1), own)
    assert len(job.run().truth) == 6


def test_a_stop_inside_an_accumulation_window_waits_for_the_step(tmp_path):
    options = {"val_check_interval": 3, "check_val_every_n_epoch": None}
    settings = {"accumulate": 2, "data": sentences(80), "trainer_options": options}
    job = scripted("lightning", tmp_path, [1], sm.EarlyStopping(patience=2), **settings).run()
    assert job.column("batch_size") == [8] * 5


def test_lightnings_own_stop_still_works(tmp_path):
    own = (pl.callbacks.EarlyStopping("val_loss", patience=2),)
    assert len(scripted("lightning", tmp_path, [1], trainer_callbacks=own).run().rows) == 3


def test_one_instance_starts_afresh_in_each_run(tmp_path):
    stopping = sm.EarlyStopping(patience=2)
    for kind in ("lightning", "transformers", "loop"):
        assert len(scripted(kind, tmp_path / kind, [3, 2, 2, 2], stopping).run().truth) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"patience": -1}, "patience must be a whole number"),
        ({"patience": 1.5}, "patience must be a whole number"),
        ({"min_delta": -0.1}, "min_delta must be"),
        ({"mode": "lowest"}, 'mode must be "min" or "max"'),
        ({"monitor": "val_bleu"}, "Cannot tell whether 'val_bleu'"),
        ({"monitor": "accuracy_loss"}, "Cannot tell"),
        ({"monitor": torch.mean}, "Cannot tell"),
        ({"monitor": 3}, "monitor must be a name"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        sm.EarlyStopping(**arguments)
