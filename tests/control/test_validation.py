import gc

import lightning.pytorch as pl
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import stepmeter as sm
from support.resuming import job, masking
from support.simulated_device import SimulatedQueue
from support.steering import Steer, prompt_polls  # noqa: F401
from support.toy import Toy, same_weights, scripted_validation, sentences


def validations(run, requested):
    found = [e for e in run.events("validation") if e["requested"] == requested]
    return [(e["step"], next(v for k, v in e["metrics"].items() if "loss" in k)) for e in found]


def assert_undisturbed(make, *steps):
    steers = [Steer(step, "validate") for step in steps]
    steered, plain = make("steered", *steers).run(), make("plain").run()
    assert [steer.answer.outcome for steer in steers] == ["done"] * len(steps)
    assert steered.column("loss") == plain.column("loss")
    assert same_weights(steered.model, plain.model)
    assert validations(steered, False) == validations(plain, False)
    assert steered.summary["validation"] == plain.summary["validation"]
    assert [step for step, _ in validations(steered, True)] == list(steps)
    return steered, plain


def test_it_answers_with_the_loss_of_the_weights_at_that_step(adapter, tmp_path):
    data = sentences(20, seed=1, real=8)
    run = job(adapter, tmp_path, steer := Steer(2, "validate"), val_data=data).run()
    model = job(adapter, tmp_path / "short", steps=2).run().model.eval()
    loss = model(**next(iter(DataLoader(data, 20))))["loss"].item()
    assert validations(run, True) == [(2, pytest.approx(loss))]
    assert steer.answer.text.startswith("validation at step 2 · ")
    assert f"val_loss {loss:.4f}" in steer.answer.text
    assert pytest.approx(loss) in [value for step, _, value in run.metrics if step == 2]


@pytest.mark.parametrize(
    "device", ["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_training_does_not_notice_it(adapter, device, tmp_path, monkeypatch):
    if device == "simulated":
        SimulatedQueue().install(monkeypatch)

    def make(name, *callbacks):
        settings = {"val_data": sentences(8), "val_every_steps": 2, "collate": masking}
        settings |= {"device": "cuda" if device == "cuda" else "cpu"}
        return job(adapter, tmp_path / name, sm.Checkpoint(), *callbacks, **settings)

    # Before the first validation, at one, at an epoch's end, and at the run's end.
    assert_undisturbed(make, 1, 2, 3, 6)


def test_it_uses_up_no_patience_and_makes_no_best(adapter, tmp_path):
    def make(name, *steers):
        ours = (
            sm.EarlyStopping("val_loss", patience=2),
            sm.LearningRateScheduler(sm.schedules.ReduceOnPlateau("val_loss", patience=0)),
            sm.Checkpoint(monitor="val_loss", restore_best=True),
        )
        model = Toy(scripted_validation([0.1, 3, 9, 2, 9, 4, 9, 5]))
        settings = {"model": model, "val_data": sentences(4), "val_every_steps": 2, "epochs": 4}
        return job(adapter, tmp_path / name, *ours, *steers, **settings)

    steered, _ = assert_undisturbed(make, 1, 3, 5)
    assert len(steered.rows) == 8


def test_the_trainers_own_early_stopping_and_logs_do_not_hear_of_it(trainer, tmp_path):
    def make(name, *steers):
        if trainer == "lightning":
            stopping = pl.callbacks.EarlyStopping("val_loss", patience=2)
            stopping._check_on_train_epoch_end = False
            options = {}
        else:
            stopping = transformers.EarlyStoppingCallback(2)
            options = {"metric_for_best_model": "loss"}
        model = Toy(scripted_validation([0.1, 3, 9, 2, 9, 4, 9, 5]))
        settings = {"model": model, "val_data": sentences(4), "val_every_steps": 2, "epochs": 4}
        settings |= {"trainer_callbacks": (stopping,), "trainer_options": options}
        return job(trainer, tmp_path / name, *steers, **settings)

    steered, plain = assert_undisturbed(make, 1, 3, 5)
    assert len(steered.rows) == 8
    if trainer == "transformers":
        assert len(steered.trainer.state.log_history) == len(plain.trainer.state.log_history)


def test_lightnings_plateau_scheduler_and_bar_go_on_as_before(tmp_path):
    def make(name, *steers):
        class Reading(pl.Callback):
            def on_train_batch_start(self, trainer, *args):
                read[name].append({k: float(v) for k, v in trainer.callback_metrics.items()})

        read[name] = []
        callbacks = (Reading(), pl.callbacks.TQDMProgressBar(refresh_rate=2))
        settings = {"val_data": sentences(4), "trainer_callbacks": callbacks}
        return job("lightning", tmp_path / name, *steers, **settings)

    read = {}
    assert_undisturbed(make, 1, 4)
    assert read["steered"] == read["plain"]


@pytest.mark.skipif(not hasattr(pl.callbacks, "WeightAveraging"), reason="it is newer")
def test_it_scores_the_moving_average_as_lightnings_own_validation_does(tmp_path):
    def make(name, *steers):
        settings = {"val_data": sentences(4), "val_every_steps": 2}
        settings["trainer_callbacks"] = (pl.callbacks.WeightAveraging(),)
        return job("lightning", tmp_path / name, *steers, **settings)

    steered, plain = assert_undisturbed(make, 4)
    assert validations(steered, True) == validations(plain, False)[1:2]


def test_it_starts_no_persistent_workers_early(trainer, tmp_path):
    def make(name, *steers):
        options = {"dataloader_persistent_workers": True} if trainer == "transformers" else {}
        run = job(trainer, tmp_path / name, *steers, val_data=sentences(4), workers=1)
        run.trainer_options = options
        run.loader = lambda data, shuffle=False: DataLoader(
            data, 4, shuffle, num_workers=1, persistent_workers=True
        )
        return run

    assert_undisturbed(make, 1)
    # Left to the garbage collector, each takes five seconds to end.
    for each in gc.get_objects():
        if type(each).__name__ == "_MultiProcessingDataLoaderIter":
            each._shutdown_workers()


def test_a_generator_that_both_loaders_share_is_put_back(tmp_path):
    def make(name, *steers):
        run, generator = job("loop", tmp_path / name, *steers), torch.Generator().manual_seed(0)
        run.val_data = sentences(4)
        run.loader = lambda data, shuffle=False: DataLoader(data, 4, shuffle, generator=generator)
        return run

    assert_undisturbed(make, 2)


def test_a_schedule_free_optimizer_keeps_its_exact_weights(tmp_path):
    schedulefree = pytest.importorskip("schedulefree")

    def optimizer(model):
        (made := schedulefree.AdamWScheduleFree(model.parameters(), 0.05)).train()
        return made

    def make(name, *steers):
        settings = {"optimizer": optimizer, "scheduler": None, "val_data": sentences(4)}
        return job("loop", tmp_path / name, *steers, **settings)

    assert_undisturbed(make, 2, 4)


def test_training_goes_on_after_a_validation_that_raises(adapter, tmp_path):
    def make(name, *steers):
        model = Toy(lambda m, loss: loss if m.training or m.step != 3 else int("a SAMPLE"))
        return job(adapter, tmp_path / name, *steers, model=model, val_data=sentences(4))

    steered, plain = make("a", steer := Steer(2, "validate")).run(), make("b").run()
    assert steer.answer.outcome == "failed"
    assert "ValueError at test_validation.py" in steer.answer.text
    assert "SAMPLE" not in (steered.run_dir / "events.jsonl").read_text()
    assert same_weights(steered.model, plain.model)
    assert validations(steered, False) == validations(plain, False)


def test_the_run_fails_if_that_left_other_weights_in_the_model(tmp_path):
    def swap_and_fail(model):
        model.head.bias.zero_()
        raise MemoryError

    with pytest.raises(MemoryError):
        job("loop", tmp_path, sm.Validation(swap_and_fail), Steer(1, "validate")).run()
