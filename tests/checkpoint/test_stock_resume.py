"""The logs of a run that is resumed from a checkpoint which the trainer itself made."""

import shutil

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

import stepmeter as sm
from support.resuming import job, path_of, record_of, warnings_of
from support.toy import sentences
from support.trainers import read_csv, skip_if_it_resumes_badly


def attempt(kind, directory, step=None, source=None, *callbacks, at="step", **settings):
    """Two epochs of three steps, saved by the trainer after each step, validation or epoch."""
    if at != "epoch":
        skip_if_it_resumes_badly(kind)
    folder = (source or directory) / "run"
    if kind == "lightning":
        when = {
            "step": {"every_n_train_steps": 1},
            "validation": {"save_on_train_epoch_end": False},
            "epoch": {"save_on_train_epoch_end": True},
        }[at]
        saver = ModelCheckpoint(directory / "run/own", "{step}", save_top_k=-1, **when)
        settings |= {
            "trainer_callbacks": (saver,),
            "trainer_options": {"enable_checkpointing": True},
        }
        resume = folder / f"own/step={step}.ckpt"
    else:
        when = {"save_strategy": "steps", "save_steps": 1 if at == "step" else 2}
        settings["trainer_options"] = {"save_strategy": "epoch"} if at == "epoch" else when
        resume = folder / f"checkpoint-{step}"
    settings |= {"val_data": sentences(4), "val_every_steps": 2 if at == "validation" else None}
    return job(kind, directory, *callbacks, resume=step and str(resume), **settings).run()


@pytest.mark.parametrize(
    ("at", "step"), [("step", 2), ("step", 3), ("step", 6), ("validation", 4), ("epoch", 3)]
)
def test_each_step_is_logged_once(trainer, at, step, tmp_path):
    first = attempt(trainer, tmp_path, at=at)
    rows, metrics = first.rows, first.metrics
    second = attempt(trainer, tmp_path, step, at=at)
    assert len(second.truth) == 6 - step
    assert second.rows[:step] == rows[:step]
    assert (second.column("step"), second.column("epoch")) == (
        [1, 2, 3, 4, 5, 6],
        [1, 1, 1, 2, 2, 2],
    )
    assert second.column("loss")[step:] == [truth.loss for truth in second.truth]
    assert second.summary["steps"] == 6
    assert second.summary["units"] == sum(second.column("units"))
    assert len({row[:2] for row in second.metrics}) == len(second.metrics)
    if at != "step":
        assert [row[:2] for row in second.metrics] == [row[:2] for row in metrics]
    aside = [row for path in second.run_dir.glob("abandoned/*/steps.csv") for row in read_csv(path)]
    assert aside == rows[step:]


@pytest.mark.parametrize("how", ["moved", "copied", "empty"])
def test_the_history_follows_the_run_to_another_directory(trainer, how, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    before = record_of(attempt(trainer, old).run_dir)
    if how != "empty":
        (shutil.move if how == "moved" else shutil.copytree)(old, new)
    resumed = attempt(trainer, new, 4, old if how == "empty" else new)
    assert resumed.column("step") == [1, 2, 3, 4, 5, 6]
    assert record_of(resumed.run_dir)[0][:4] == before[0][:4]
    assert how == "moved" or record_of(old / "run") == before


@pytest.mark.parametrize("monitored", [True, False], ids=["history gone", "made without stepmeter"])
def test_without_a_history_the_log_starts_at_the_resume(trainer, monitored, tmp_path):
    first = attempt(trainer, tmp_path, monitored=monitored)
    (first.run_dir / "steps.csv").unlink(missing_ok=True)
    resumed = attempt(trainer, tmp_path, 4, None, sm.Checkpoint())
    assert (resumed.column("step"), resumed.column("epoch")) == ([5, 6], [2, 2])
    assert any("no log of steps 1 to 4" in text for text in warnings_of(resumed))
    assert any("did not make this checkpoint" in text for text in warnings_of(resumed))
    assert "checkpoint-6" in sm.latest_checkpoint(resumed.run_dir)


def test_a_run_begun_under_the_trainers_saving_resumes_exactly_from_ours(trainer, tmp_path):
    attempt(trainer, tmp_path, data=sentences(24))
    saving = sm.Checkpoint(every_steps=5, keep_last=None)
    taken_over = attempt(trainer, tmp_path, 3, None, saving, data=sentences(24), at="step")
    record = record_of(taken_over.run_dir)
    settings = {"data": sentences(24), "val_data": sentences(4)}
    resumed = job(
        trainer, tmp_path, sm.Checkpoint(), resume=str(path_of(taken_over, 5)), **settings
    )
    assert record_of(resumed.run().run_dir) == record
