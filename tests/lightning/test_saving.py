"""`Checkpoint` beside Lightning's own interfaces."""

from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch.utils.data import DataLoader

import stepmeter as sm
from stepmeter.lightning import Monitor
from support import trainers
from support.resuming import (
    assert_resumes_from_every_step,
    job,
    path_of,
    steps_in,
    weights_in,
)
from support.toy import Toy, same_weights, scripted_validation, sentences

VALIDATED = {"val_data": sentences(4, seed=1)}


class Tied(pl.LightningModule):
    def __init__(self, width=4):
        super().__init__()
        self.save_hyperparameters()
        self.first, self.second = torch.nn.Linear(width, width), torch.nn.Linear(width, width)
        self.second.weight = self.first.weight

    def training_step(self, batch):
        return self.second(self.first(batch)).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_it_replaces_the_default_saving_with_files_that_lightning_reads(tmp_path):
    loader, run_dir = DataLoader(torch.ones(4, 3), 2), tmp_path / "run"
    monitor = Monitor(sm.Checkpoint(), run_dir=run_dir, verbosity="silent")
    trainer = trainers.lightning_trainer(
        tmp_path, [monitor], enable_checkpointing=True, max_epochs=2
    )
    trainer.fit(module := Tied(3), loader)
    assert sorted(tmp_path.rglob("*.ckpt")) == [run_dir / f"checkpoint-{n}.ckpt" for n in (2, 4)]
    assert same_weights(
        Tied.load_from_checkpoint(trainer.checkpoint_callback.best_model_path), module
    )
    weights = torch.load(run_dir / "checkpoint-2.ckpt")["state_dict"]
    assert weights["first.weight"].data_ptr() == weights["second.weight"].data_ptr()
    assert hasattr(weights, "_metadata")
    for limit in ({"max_epochs": 2}, {"max_steps": 4}):
        plain = trainers.lightning_trainer(tmp_path, [], **limit)
        plain.fit(resumed := Tied(3), loader, ckpt_path=run_dir / "checkpoint-2.ckpt")
        assert same_weights(resumed, module)


def test_best_and_last_can_be_asked_for_by_name(tmp_path):
    saving = sm.Checkpoint(monitor="val_loss")
    model = Toy(scripted_validation([1, 1, 1, 2]))
    run = job("lightning", tmp_path, saving, model=model, resume="last", **VALIDATED).run()
    for name, step in (("best", 3), ("last", 6)):
        run.trainer.validate(run.module, run.loader(run.val_data), ckpt_path=name, verbose=False)
        assert same_weights(model, weights_in(path_of(run, step)))
    assert (
        len(job("lightning", tmp_path, sm.Checkpoint(), epochs=3, resume="last").run().truth) == 3
    )


def test_last_without_a_run_directory_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="unless Monitor is given a run_dir"):
        job("lightning", tmp_path, sm.Checkpoint(), resume="last", options={"run_dir": None}).run()


def test_a_users_own_model_checkpoint_stays(tmp_path):
    own = pl.callbacks.ModelCheckpoint(tmp_path / "own", save_on_train_epoch_end=True)
    options = {"trainer_callbacks": (own,), "trainer_options": {"enable_checkpointing": True}}
    assert steps_in(job("lightning", tmp_path, sm.Checkpoint(), **options).run().run_dir) == [3, 6]
    assert len(list((tmp_path / "own").iterdir())) == 1


@pytest.mark.parametrize("given", [True, False])
def test_a_plain_model_checkpoint_saves_only_if_the_user_gave_it(given, tmp_path):
    own = (pl.callbacks.ModelCheckpoint(),) * given
    options = {"trainer_callbacks": own, "trainer_options": {"enable_checkpointing": True}}
    run = job("lightning", tmp_path, sm.Checkpoint(), **options).build()
    held = run.trainer.checkpoint_callback
    run.run()
    assert len(list(tmp_path.glob("checkpoints/*"))) == given
    assert same_weights(run.model, weights_in(Path(held.best_model_path)))


@pytest.mark.parametrize("their_monitor", [None, "val_loss"])
def test_best_is_ours_beside_a_model_checkpoint_that_ranks_nothing(their_monitor, tmp_path):
    own = pl.callbacks.ModelCheckpoint(tmp_path / "own", monitor=their_monitor)
    options = {"trainer_callbacks": (own,), "trainer_options": {"enable_checkpointing": True}}
    saving, model = sm.Checkpoint(monitor="val_loss"), Toy(scripted_validation([1, 2]))
    run = job("lightning", tmp_path, saving, model=model, **options, **VALIDATED).run()
    run.trainer.validate(run.module, run.loader(run.val_data), ckpt_path="best", verbose=False)
    assert run.trainer.ckpt_path == (own.best_model_path if their_monitor else str(path_of(run, 3)))


def test_a_logger_that_uploads_finds_the_file(tmp_path):
    class Uploader(pl.loggers.CSVLogger):
        def after_save_checkpoint(self, callback):
            found.append(torch.load(callback.last_model_path)["global_step"])

    found = []
    job(
        "lightning", tmp_path, sm.Checkpoint(), trainer_options={"logger": Uploader(tmp_path)}
    ).run()
    assert found == [3, 6]


class OwnIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint | {"by": "own"}, path)


def test_a_users_own_writer_is_used_under_the_same_commit(tmp_path):
    def make():
        return {"steps": 4, "trainer_options": {"plugins": [AsyncCheckpointIO(OwnIO())]}}, []

    whole = assert_resumes_from_every_step("lightning", tmp_path, make)
    assert torch.load(path_of(whole, 2))["by"] == "own"


class Manual(trainers.Module):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.model(**batch)["loss"])
        for optimizer in self.optimizers():
            optimizer.step()
        self.zero_grad()

    def configure_optimizers(self):
        return [self.job.make_optimizer(), torch.optim.Adam(self.model.head.parameters())]


class Plateau(trainers.Module):
    def configure_optimizers(self):
        optimizer = self.job.make_optimizer()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"},
        }


@pytest.mark.parametrize(
    ("module", "settings"),
    [
        (Manual, {}),
        (Plateau, {"steps": 7, "val_every_steps": 2, **VALIDATED}),
        (trainers.Module, {"trainer_options": {"reload_dataloaders_every_n_epochs": 1}}),
        (
            trainers.Module,
            {"trainer_options": {"limit_train_batches": 2, "num_sanity_val_steps": 1}, **VALIDATED},
        ),
    ],
)
def test_lightnings_own_features_resume_exactly(module, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(trainers, "Module", module)
    assert_resumes_from_every_step("lightning", tmp_path, lambda: (settings, []))
