"""An error comes between two steps, and those before it are saved if the state is whole."""

import math
import random

import lightning
import numpy as np
import pytest
import torch
import transformers
from checkpoint.test_data_order import use_loader
from torch.utils.data import Dataset, default_collate

import stepmeter as sm
from stepmeter.checkpoint import last_boundary
from support.processes import start_ranks
from support.resuming import again, job, record_of, steps_in, warnings_of
from support.simulated_device import SimulatedQueue
from support.toy import Stream, Toy, same_weights, sentences

ERROR = OSError("the disk is gone")


class Flaky(Dataset):
    """Augments from every kind of generator, and then fails at the given read."""

    def __init__(self, fails_at=None, draws=True):
        self.samples, self.reads_left = sentences(24), [fails_at or math.inf]
        self.generator = torch.Generator().manual_seed(0) if draws else None

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = self.samples[index]
        if self.generator is not None:
            noise = torch.rand(8) + torch.rand(8, generator=self.generator)
            kept = noise + random.random() + np.random.rand() > 1.5
            sample = sample | {"input_ids": sample["input_ids"] * kept}
        self.reads_left[0] -= 1
        if not self.reads_left[0]:
            raise ERROR
        return sample


class FlakyStream(Stream):
    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


def failed(run):
    with pytest.raises(OSError, match="the disk is gone"):
        run.run()
    assert run.summary["ended"]["cause"] == "failed"
    return run


CASES = {
    "drawing in the second epoch": (42, lambda at: {"data": Flaky(at)}),
    "nothing draws": (18, lambda at: {"data": Flaky(at, False), "model": Toy(), "epochs": 1}),
    "a worker": (18, lambda at: {"data": Flaky(at), "workers": 1, "epochs": 1}),
    "a stream": (
        18,
        lambda at: {"data": FlakyStream(Flaky(at, False)), "shuffle": False, "steps": 6},
    ),
    "accumulating": (18, lambda at: {"data": Flaky(at), "accumulate": 2, "epochs": 1}),
}


@pytest.mark.parametrize("case", [*CASES, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_resume_gives_the_result_of_an_unbroken_run(adapter, case, tmp_path, monkeypatch):
    read, settings = CASES.get(case, (18, lambda at: {"data": Flaky(at), "device": "cuda"}))
    monkeypatch.setattr(last_boundary, "_LEAST_STEP_SECONDS", 0)
    if case == "nothing draws":
        # The two newest steps are then still on the device when the loader fails.
        SimulatedQueue(eagerness=0).install(monkeypatch)
    whole = job(adapter, tmp_path / "whole", **settings(None)).run()
    first = failed(job(adapter, tmp_path, sm.Checkpoint(100), **settings(read)))
    assert steps_in(first.run_dir) == [len(first.truth)]
    last = again(adapter, tmp_path, sm.Checkpoint(100), **settings(None))
    assert same_weights(last.model, whole.model)
    assert (record_of(last.run_dir), warnings_of(last)) == (record_of(whole.run_dir), [])


@pytest.mark.parametrize("kind", ["lightning", "loop"])
def test_nothing_is_saved_during_gradient_accumulation(kind, tmp_path):
    run = failed(job(kind, tmp_path, sm.Checkpoint(100), data=Flaky(22), accumulate=2))
    assert (len(run.rows), steps_in(run.run_dir)) == (2, [])


def test_an_epoch_whose_first_fetch_fails_is_begun_again(adapter, tmp_path):
    whole = job(adapter, tmp_path / "whole", data=Flaky()).run()
    first = failed(job(adapter, tmp_path, sm.Checkpoint(100), data=Flaky(26)))
    assert steps_in(first.run_dir) == [6]
    last = again(adapter, tmp_path, sm.Checkpoint(100), data=Flaky())
    assert same_weights(last.model, whole.model)
    assert record_of(last.run_dir) == record_of(whole.run_dir)
    assert "hooks now run again" in warnings_of(last)[0]


def test_a_checkpoint_of_that_step_is_kept_since_it_resumes_exactly(tmp_path):
    failed(job("loop", tmp_path, sm.Checkpoint(), data=Flaky(26)))
    assert warnings_of(again("loop", tmp_path, sm.Checkpoint(), data=Flaky())) == []


def failing_hook(kind, step):
    def hook(self, *args, **kwargs):
        if kind == "loop" and args[0].step == step:
            raise ERROR
        if kind != "loop" and args[kind == "transformers"].global_step == step:
            raise ERROR

    base, name = {
        "lightning": (lightning.Callback, "on_train_batch_end"),
        "transformers": (transformers.TrainerCallback, "on_step_end"),
        "loop": (sm.Callback, "on_step_end"),
    }[kind]
    return type("Failing", (base,), {name: hook})()


@pytest.mark.parametrize(("source", "step"), [("hook", 2), ("hook", 6), ("val", 3)])
def test_the_resume_goes_on_after_what_was_cut_short_and_says_so(adapter, source, step, tmp_path):
    def launch(folder, fails):
        # Nothing that is left out draws random numbers for training here.
        settings = {"model": Toy(dropout=0.1 * (source == "hook")), "shuffle": False}
        hooks = [failing_hook(adapter, step)] * (fails and source == "hook")
        if source == "val":
            settings["val_data"] = Flaky(2 if fails else None, draws=False)
        if adapter != "loop":
            settings["trainer_callbacks"], hooks = hooks, []
        resume = sm.latest_checkpoint(folder / "run")
        return job(adapter, folder, sm.Checkpoint(100), *hooks, resume=resume, **settings)

    whole = launch(tmp_path / "whole", False).run()
    assert steps_in(failed(launch(tmp_path, True)).run_dir) == [step]
    last = launch(tmp_path, False).run()
    assert same_weights(last.model, whole.model)
    assert record_of(last.run_dir)[0] == record_of(whole.run_dir)[0]
    (warning,) = warnings_of(last)
    assert "omits any interrupted validation or hook" in warning


def test_the_resume_says_so_if_the_failed_fetch_was_the_first_to_draw(tmp_path):
    def collate(samples):
        if len(run.truth) == 4:
            random.random()
            raise ERROR
        return default_collate(samples)

    settings = {"model": Toy(), "data": sentences(24), "collate": collate}
    run = job("loop", tmp_path, sm.Checkpoint(100), **settings)
    assert steps_in(failed(run).run_dir) == [4]
    last = again("loop", tmp_path, sm.Checkpoint(100), model=Toy(), data=sentences(24))
    assert "may have drawn random numbers" in warnings_of(last)[0]


def test_nothing_is_saved_of_a_loader_whose_state_has_moved_on(tmp_path, monkeypatch):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    use_loader(monkeypatch, lambda data: stateful(data, 4))
    assert steps_in(failed(job("loop", tmp_path, sm.Checkpoint(100), data=Flaky(18))).run_dir) == []


def test_nothing_is_saved_if_a_failed_validation_has_left_other_weights(tmp_path):
    def validate(model):
        next(model.parameters()).add_(1)
        raise ERROR

    run = job("loop", tmp_path, sm.Checkpoint(100), sm.Validation(validate))
    assert steps_in(failed(run).run_dir) == []


def test_nothing_is_saved_after_a_nan(tmp_path):
    model = Toy(lambda model, loss: loss * math.nan if model.step == 3 else loss)
    run = failed(job("loop", tmp_path, sm.Checkpoint(2), data=Flaky(14), model=model))
    assert (len(run.rows), steps_in(run.run_dir)) == (3, [2])


def test_a_save_that_fails_too_leaves_the_users_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch, "save", lambda *args, **kwargs: 1 / 0)
    settings = {"data": Flaky(18), "options": {"verbosity": "quiet"}}
    with pytest.raises(OSError, match="the disk is gone"):
        job("loop", tmp_path, sm.Checkpoint(100), **settings).run()
    assert "Could not save" in capsys.readouterr().err


def test_a_pause_on_its_way_leaves_the_users_error(tmp_path):
    def collate(samples):
        if len(run.truth) == 2:
            run.monitor.engine.run.request_pause()
            raise ERROR
        return default_collate(samples)

    run = job("loop", tmp_path, sm.Checkpoint(100), collate=collate)
    assert steps_in(failed(run).run_dir) == [2]


def test_a_rank_whose_loader_fails_starts_no_save_that_the_others_would_not_join(tmp_path):
    def main(rank):
        failed_read = 10 if rank == 0 else None
        failed(job("loop", tmp_path, sm.Checkpoint(100), data=Flaky(failed_read)))

    first, second = start_ranks(main, tmp_path / "store")
    try:
        first.result()
    finally:
        second.kill()
    assert steps_in(tmp_path / "run") == []
