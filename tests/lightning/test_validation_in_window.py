"""Lightning counts `val_check_interval` in micro-batches, so it can validate inside a step."""

import pytest
import torch

import stepmeter as sm
from stepmeter.checkpoint.retention import Retention, Saved, including
from support.processes import on_ranks
from support.resuming import job, noisy, record_of, warnings_of, weights_in
from support.toy import Toy, same_weights, sentences

# After micro-batches 3, 6, 9, 12 and 15, of which 4 make a step.
LOSSES = {3: 5.0, 6: 3.0, 9: 1.0, 12: 2.0, 15: 4.0}


def attempt(directory, *callbacks, resume=None, ranks=1, **saving):
    """The run's `validated` has the weights by score. A buffer changes with every micro-batch."""

    def tamper(model, loss):
        if model.training:
            model.batches += 1
            return noisy(model, loss)
        score = LOSSES[int(model.batches)]
        run.validated[score] = {name: value.clone() for name, value in model.state_dict().items()}
        return torch.full_like(loss, score)

    model = Toy(tamper)
    model.register_buffer("batches", torch.zeros(()))
    saving = {"every_steps": 1, "keep_last": 1, "monitor": "val_loss"} | saving
    settings = {"data": sentences(64 * ranks), "val_data": sentences(4), "accumulate": 4}
    settings |= {"epochs": 1, "resume": resume, "trainer_options": {"val_check_interval": 3}}
    run = job("lightning", directory, sm.Checkpoint(**saving), *callbacks, model=model, **settings)
    run.validated = {}
    return run.run()


def names_in(run_dir):
    return sorted(path.stem.removeprefix("checkpoint-") for path in run_dir.glob("checkpoint-*"))


@pytest.mark.parametrize("monitor", ["val_loss", lambda run: run.metrics["val_loss"]])
def test_the_best_weights_are_the_very_ones_that_were_validated(monitor, tmp_path):
    run = attempt(tmp_path, monitor=monitor, mode="min", keep_best=2, restore_best=True)
    assert (names_in(run.run_dir), warnings_of(run)) == (["2-best", "3", "4"], [])
    assert same_weights(run.model, run.validated[1.0])
    assert same_weights(weights_in(run.run_dir / "checkpoint-3.ckpt"), run.validated[2.0])
    run.model.batches += 1
    loader = run.loader(run.val_data)
    scores = run.trainer.validate(run.module, loader, ckpt_path="best", verbose=False)
    assert scores == [{"val_loss": 1.0}]


@pytest.mark.parametrize(("every_steps", "latest"), [(1, 2), (3, None)])
def test_a_resume_from_the_latest_is_exact(every_steps, latest, tmp_path):
    class Crash(sm.Callback):
        def on_before_update(self, update):
            if self.run.step == 2:
                raise KeyError

    whole = attempt(tmp_path / "whole", every_steps=every_steps)
    with pytest.raises(KeyError):
        attempt(tmp_path, Crash(), every_steps=every_steps)
    resume = sm.latest_checkpoint(tmp_path / "run")
    assert resume == (latest and str(tmp_path / f"run/checkpoint-{latest}.ckpt"))
    resumed = attempt(tmp_path, resume=resume, every_steps=every_steps)
    assert record_of(resumed.run_dir) == record_of(whole.run_dir)
    assert same_weights(resumed.model, whole.model)
    assert names_in(resumed.run_dir) == names_in(whole.run_dir) == ["2-best", "4"]
    assert same_weights(weights_in(resumed.run_dir / "checkpoint-2-best.ckpt"), whole.validated[1])


def test_a_fresh_start_sets_the_earlier_best_aside(tmp_path):
    attempt(tmp_path)
    assert names_in(job("lightning", tmp_path, sm.Checkpoint(), epochs=1).run().run_dir) == ["3"]


def test_a_resume_from_inside_the_window_says_that_it_is_not_exact(tmp_path):
    best = attempt(tmp_path).run_dir / "checkpoint-2-best.ckpt"
    assert "may differ" in warnings_of(attempt(tmp_path, resume=best))[0]


def test_every_rank_restores_the_validated_weights(tmp_path):
    def rank_main(rank):
        run = attempt(tmp_path, ranks=2, restore_best=True)
        return same_weights(run.model, run.validated[1.0])

    assert on_ranks(rank_main) == [True, True]


def test_a_best_from_inside_a_step_is_never_last_and_spares_the_best_that_a_resume_needs():
    saved = [Saved(1, 5.0), Saved(2), Saved(3, 4.0, None, True), Saved(4, 3.0, None, True)]
    rule = Retention(1, every_steps=3)
    assert [each.step for each in rule.kept(saved)] == [1, 2, 4]
    assert rule.kept(including(saved, Saved(4))) == [saved[3], Saved(4)]


def test_the_best_that_the_latest_checkpoint_knows_outlives_a_better_one_in_the_next_window():
    saved = [Saved(1, 5.0), Saved(2), Saved(2, 4.0, None, True)]
    assert Retention(1).deleted(saved) == []
    assert Retention(1).deleted(including(saved, Saved(3))) == saved[:2]
