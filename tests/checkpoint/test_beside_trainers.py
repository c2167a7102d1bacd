"""`Checkpoint` in scripts that also read, write or extend the trainer's own checkpoints."""

import copy
import math
import os
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import stepmeter as sm
from support import trainers
from support.resuming import At, again, job, path_of, steps_in, warnings_of
from support.toy import Toy, scripted_validation, sentences

EVERY_TWO = {"save_strategy": "steps", "save_steps": 2}


def crash(run):
    raise ZeroDivisionError


def crashed(run):
    with pytest.raises(ZeroDivisionError):
        run.run()
    return run


def on_save(change):
    """A callback of the Trainer's that changes each new checkpoint folder."""

    class Changing(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            change(Path(args.output_dir, f"checkpoint-{state.global_step}"))

    return {"trainer_callbacks": (Changing(),), "trainer_options": EVERY_TWO}


def test_a_metrics_nan_in_a_buffer_does_not_stop_the_saves(adapter, tmp_path):
    (model := Toy()).register_buffer("accuracy_by_class", torch.zeros(3))
    unseen_class = At(2, lambda run: model.accuracy_by_class.fill_(math.nan))
    run = job(adapter, tmp_path, sm.Checkpoint(3), unseen_class, model=model).run()
    assert steps_in(run.run_dir) == [3, 6]
    assert warnings_of(run) == []


def test_the_trainers_own_look_up_works_when_the_run_directory_is_elsewhere(tmp_path):
    def launch(*callbacks, resume=None):
        options = {"trainer_options": EVERY_TWO | {"output_dir": str(tmp_path / "out")}}
        return job("transformers", tmp_path, sm.Checkpoint(), *callbacks, resume=resume, **options)

    crashed(launch(At(6, crash)))
    resumed = launch(resume=get_last_checkpoint(tmp_path / "out")).run()
    assert len(resumed.truth) == 2
    assert resumed.column("step") == [1, 2, 3, 4, 5, 6]


def test_a_subclass_can_add_files_by_way_of_the_output_directory(tmp_path, monkeypatch):
    class Averaging(transformers.Trainer):
        def _save_checkpoint(self, *args, **kwargs):
            super()._save_checkpoint(*args, **kwargs)
            step = self.state.global_step
            torch.save(step, Path(self.args.output_dir, f"checkpoint-{step}", "ema.pt"))
            torch.save(step, Path(self.args.output_dir, "newest.pt"))

    monkeypatch.setattr(trainers, "OrderedTrainer", Averaging)
    run = job("transformers", tmp_path, sm.Checkpoint(3), shuffle=False).run()
    assert [torch.load(path_of(run, step) / "ema.pt") for step in (3, 6)] == [3, 6]
    assert torch.load(run.run_dir / "newest.pt") == 6


def test_an_export_in_a_plain_trainers_checkpoint_is_no_damage(tmp_path):
    def export(folder):
        (folder / "ctranslate2").mkdir()
        (folder / "ctranslate2/model.bin").write_bytes(b"\6\0\0\0 no zip file")

    job("transformers", tmp_path, steps=4, monitored=False, **on_save(export)).run()
    assert sm.latest_checkpoint(tmp_path / "run") == str(tmp_path / "run/checkpoint-4")


def test_a_checkpoint_that_the_script_has_slimmed_resumes_with_a_warning(tmp_path):
    slimming = on_save(lambda folder: (folder / "optimizer.pt").unlink())
    crashed(job("transformers", tmp_path, sm.Checkpoint(), At(6, crash), **slimming))
    resumed = again("transformers", tmp_path, sm.Checkpoint(), **slimming)
    assert len(resumed.truth) == 2
    assert any("no optimizer state" in text for text in warnings_of(resumed))


def test_last_is_lightnings_own_checkpoint_when_that_is_newer(tmp_path):
    def launch(*callbacks, resume=None):
        own = pl.callbacks.ModelCheckpoint(tmp_path / "own", every_n_train_steps=1, save_last=True)
        settings = {"trainer_callbacks": (own,), "trainer_options": {"enable_checkpointing": True}}
        return job("lightning", tmp_path, sm.Checkpoint(3), *callbacks, resume=resume, **settings)

    trainers.skip_if_it_resumes_badly("lightning")
    # On a busy machine the write in the background could end after Lightning's.
    os.utime(path_of(crashed(launch(At(6, crash))), 3), (1, 1))
    assert len(launch(resume="last").run().truth) == 1


def test_a_resume_from_a_checkpoint_of_any_name_is_where_the_run_goes_on(tmp_path):
    def launch(*callbacks, resume=None):
        own = pl.callbacks.ModelCheckpoint(tmp_path / "own", "{step}", save_top_k=-1)
        settings = {"trainer_callbacks": (own,), "trainer_options": {"enable_checkpointing": True}}
        return job("lightning", tmp_path, *callbacks, resume=resume, epochs=4, **settings)

    launch(sm.Checkpoint()).run()
    named = str(tmp_path / "own/step=3.ckpt")
    run = crashed(launch(sm.Checkpoint(), At(5, crash), resume=named))
    assert Path(sm.latest_checkpoint(run.run_dir)).resolve() == Path(named)


def test_a_fit_that_fails_before_its_first_step_hides_no_earlier_one(tmp_path):
    def launch(*callbacks):
        options = {"run_dir": None, "verbosity": "silent"}
        return job("lightning", tmp_path, sm.Checkpoint(), *callbacks, options=options)

    crashed(launch(At(5, crash)))
    before = sm.latest_checkpoint(tmp_path)
    crashed(launch(At(1, crash)))
    assert Path(before).name == "checkpoint-3.ckpt"
    assert sm.latest_checkpoint(tmp_path) == before


def test_a_new_callback_of_the_trainers_undoes_a_stop_and_a_new_number_does_not(tmp_path):
    class Deadline(pl.Callback):
        def __init__(self, deadline):
            self.deadline = deadline

    for deadline in (100, 200):
        stopping = At(2, lambda run: run.request_stop("good enough"))
        others = {"trainer_callbacks": (Deadline(deadline),)}
        run = again("lightning", tmp_path, sm.Checkpoint(), stopping, **others)
    assert run.column("step") == [1, 2]
    assert run.truth == []
    others = {"trainer_callbacks": (Deadline(300), pl.Callback())}
    assert len(again("lightning", tmp_path, sm.Checkpoint(), stopping, **others).truth) == 4


def test_weights_that_change_at_the_end_leave_the_best_checkpoint_as_it_is(tmp_path):
    class Averaging(transformers.TrainerCallback):
        def on_train_end(self, *args, model, **kwargs):
            next(model.parameters()).data.mul_(0.5)

    saving, model = sm.Checkpoint(monitor="val_loss"), Toy(scripted_validation([6, 5, 4, 3, 2, 1]))
    run = job("transformers", tmp_path, saving, model=model, val_data=sentences(4)).build()
    run.trainer.callback_handler.callbacks.insert(0, Averaging())
    run.run()
    assert saving.kept.best == path_of(run, 6)
    assert steps_in(run.run_dir) == [3, 6]


def test_a_copy_of_a_trainer_can_resume_at_its_first_launch_too(tmp_path):
    run = job("transformers", tmp_path, sm.Checkpoint(), scheduler=None).build()
    copy.deepcopy(run.trainer).train(resume_from_checkpoint=True)
    assert run.column("step") == [1, 2, 3, 4, 5, 6]
