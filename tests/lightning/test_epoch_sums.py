import lightning as L
import pytest
import torch
import torchmetrics
from torch.utils.data import DataLoader

import stepmeter as sm
from stepmeter.lightning import Monitor
from support.processes import on_ranks
from support.trainers import lightning_trainer, read_csv


class Summing(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = torchmetrics.CatMetric()

    def training_step(self, batch):
        self.seen.update(batch)
        summed = {"on_step": False, "on_epoch": True, "reduce_fx": "sum", "sync_dist": True}
        self.log("total", batch.sum(), **summed)
        # After the resume from step 2, the ranks log one of these each, and not the same.
        for rank, name in enumerate(("first", "second")):
            if self.global_step % 5 == 0 or rank == self.global_rank:
                self.log(name, 1.0 + rank, **summed)
        return self.weight * batch.mean()

    def on_train_epoch_end(self):
        self.log("count", float(len(self.seen.compute())), sync_dist=True)
        self.seen.reset()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_each_rank_takes_back_its_own_sums(tmp_path):
    def fit(checkpoint):
        monitor = Monitor(sm.Checkpoint(every_steps=2, keep_last=None), run_dir=tmp_path)
        options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False}
        trainer = L.Trainer(max_epochs=2, callbacks=[monitor], **options)
        trainer.fit(Summing(), DataLoader(torch.arange(20.0), 2), ckpt_path=checkpoint)

    # From the start, and then from inside each epoch.
    for step in (None, 8, 2):
        on_ranks(lambda rank, step=step: fit(step and tmp_path / f"checkpoint-{step}.ckpt"))
        found = sorted(tuple(row.values()) for row in read_csv(tmp_path / "metrics.csv"))
        values = {"count": 20, "first": 6, "second": 12, "total": 190}
        assert found == [(step, *item) for step in (5, 10) for item in values.items()]


class Early(Summing):
    """Logs only in an epoch's first two batches, which hold 1 and 2."""

    in_bar = False

    def __init__(self):
        super().__init__()
        self.added = torchmetrics.SumMetric()
        self.read = []

    def training_step(self, batch, batch_idx):
        if batch_idx < 2:
            self.log("both", batch.sum(), on_step=True, on_epoch=True, prog_bar=self.in_bar)
            self.log("least", batch.sum(), on_step=False, on_epoch=True, reduce_fx="min")
            self.added.update(batch)
            self.log("added", self.added, on_step=False, on_epoch=True)
        return self.weight * batch.mean()

    def on_train_epoch_end(self):
        self.read.append(float(self.trainer.callback_metrics["both"]))


@pytest.mark.parametrize("steps", [[], [2], [2, 3]])
def test_a_name_logged_only_before_the_resume_gets_its_epochs_value(steps, tmp_path):
    for step in (None, *steps):
        monitor = Monitor(sm.Checkpoint(every_steps=1, keep_last=None), run_dir=tmp_path)
        module, checkpoint = Early(), step and tmp_path / f"checkpoint-{step}.ckpt"
        module.in_bar = bool(step)
        trainer = lightning_trainer(tmp_path, [monitor], max_epochs=2)
        trainer.fit(module, DataLoader(torch.arange(1.0, 5.0)), ckpt_path=checkpoint)
    found = sorted(tuple(row.values()) for row in read_csv(tmp_path / "metrics.csv"))
    epoch = [(1, "both", 1), (2, "both", 2), (4, "added", 3), (4, "both_epoch", 1.5)]
    epoch.append((4, "least", 1))
    assert found == [(step + before, *rest) for before in (0, 4) for step, *rest in epoch]
    assert module.read == [1.5, 1.5]
    # A wrapper left here would go on recording into the ended run.
    assert "update_metrics" not in vars(trainer.fit_loop.epoch_loop._results)


def test_sums_under_a_name_with_a_secret_go_on_after_a_resume(tmp_path):
    class Named(Summing):
        def training_step(self, batch):
            self.log("s3://me:pw@sums.org", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
            return super().training_step(batch)

    for checkpoint in (None, tmp_path / "checkpoint-2.ckpt"):
        monitor = Monitor(sm.Checkpoint(every_steps=2, keep_last=None), run_dir=tmp_path)
        trainer = lightning_trainer(tmp_path, [monitor], max_epochs=1)
        trainer.fit(Named(), DataLoader(torch.arange(5.0)), ckpt_path=checkpoint)
        totals = {row["name"]: row["value"] for row in read_csv(tmp_path / "metrics.csv")}
        assert totals["s3://<hidden>@sums.org"] == 5
