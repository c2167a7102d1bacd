"""Only a decision to finish is remembered, and a run that ends early is never `finished`."""

import lightning.pytorch as pl
import pytest
import torch
import transformers

import stepmeter as sm
from stepmeter.loop import Loop
from support.processes import on_ranks
from support.resuming import At, again, job, record_of
from support.toy import Toy, same_weights, scripted_validation, sentences

VALIDATED = {"val_data": sentences(4, seed=1)}


def stopping_after(trainer, steps):
    class InLightning(pl.Callback):
        taken = 0

        def on_train_batch_end(self, trainer, *_):
            self.taken += 1
            trainer.should_stop |= self.taken == steps

    class InTransformers(transformers.TrainerCallback):
        taken = 0

        def on_step_end(self, args, state, control, **_):
            self.taken += 1
            control.should_training_stop |= self.taken == steps

    return {"trainer_callbacks": (InLightning() if trainer == "lightning" else InTransformers(),)}


@pytest.mark.parametrize("steps", [2, 3])
def test_a_job_that_a_trainers_callback_limits_goes_on_to_the_end(trainer, steps, tmp_path):
    whole, causes = job(trainer, tmp_path / "whole").run(), []
    for _ in range(6 // steps):
        run = again(trainer, tmp_path, sm.Checkpoint(), **stopping_after(trainer, steps))
        causes.append(run.summary["ended"]["cause"])
    assert causes == ["stopped"] * (6 // steps - 1) + ["finished"]
    assert record_of(run.run_dir) == record_of(whole.run_dir)
    assert same_weights(run.model, whole.model)


def test_lightnings_timer_lets_the_run_go_on_when_it_is_given_more_time(tmp_path, monkeypatch):
    def attempt(seconds):
        model = Toy(lambda model, loss: (clock.append(None), loss)[1])
        options = {"max_time": {"seconds": seconds}}
        run = again("lightning", tmp_path, sm.Checkpoint(), model=model, trainer_options=options)
        return len(run.truth), run.summary["ended"]["cause"]

    class Time:
        @staticmethod
        def monotonic():
            return len(clock)

    clock = []
    monkeypatch.setattr(pl.callbacks.timer, "time", Time)
    assert [attempt(2), attempt(2), attempt(100)] == [
        (2, "stopped"),
        (0, "stopped"),
        (4, "finished"),
    ]


def test_a_trainers_stop_in_a_stored_checkpoint_is_not_final(trainer, tmp_path, monkeypatch):
    stop = At(2, lambda run: run.request_stop("a callback of the trainer asked to stop"))
    assert [len(again(trainer, tmp_path, sm.Checkpoint(), stop).truth) for _ in range(2)] == [2, 4]


def test_early_stopping_is_final(adapter, tmp_path):
    def attempt():
        stopper, model = sm.EarlyStopping(patience=1), Toy(scripted_validation([1]))
        return again(
            adapter, tmp_path, sm.Checkpoint(), stopper, model=model, epochs=5, **VALIDATED
        )

    runs = [attempt(), attempt()]
    assert ([len(run.truth) for run in runs], runs[1].summary["ended"]["cause"]) == (
        [6, 0],
        "stopped",
    )


@pytest.mark.parametrize(("steps", "cause"), [(2, "stopped"), (4, "finished")])
def test_a_break_out_of_a_loop(steps, cause, tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Loop(model, optimizer, run_dir=tmp_path) as loop:
        for count, batch in enumerate(loop.batches(torch.ones(4, 1, 1)), 1):
            loop.backward(model(batch).sum())
            optimizer.step()
            if count == steps:
                break
    assert sm.read_run(tmp_path).summary["ended"]["cause"] == cause


def waiting(directory, losses, *callbacks, ranks=1, **settings):
    """Epochs of one step, of which Lightning wants five at least."""
    usual = {"data": sentences(4 * ranks), "epochs": 7, "trainer_options": {"min_epochs": 5}}
    stopper, model = sm.EarlyStopping(patience=1), Toy(scripted_validation(losses))
    settings = usual | VALIDATED | settings
    return again(
        "lightning", directory, sm.Checkpoint(), stopper, *callbacks, model=model, **settings
    )


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("losses", "steps"), [([5, 6, 4, 3, 2, 1, 0], 7), ([5, 6, 7, 8, 4, 3, 9], 7), ([5, 6], 5)]
)
def test_an_early_stop_that_waits_lapses_if_the_metric_recovers(losses, steps, ranks, tmp_path):
    def main(rank=0):
        return len(waiting(tmp_path, losses, ranks=ranks).truth)

    assert (on_ranks(main) if ranks > 1 else [main()]) == [steps] * ranks


@pytest.mark.parametrize(("requested", "steps"), [(False, 7), (True, 5)])
def test_a_waiting_stop_is_kept_over_a_resume_until_it_lapses(requested, steps, tmp_path):
    def callbacks(crash):
        return At(3, lambda run: requested and run.request_stop("mine")), At(4, crash)

    with pytest.raises(ZeroDivisionError):
        waiting(tmp_path, [5, 6, 7], *callbacks(lambda run: 1 / 0))
    run = waiting(tmp_path, [4, 3, 2, 1], *callbacks(lambda run: None))
    assert run.column("step")[-1] == steps
