"""What only Lightning does."""

import subprocess
import sys

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from pytest import approx
from torch.utils.data import DataLoader

from stepmeter.engine.patches import UnsupportedTrainerError
from stepmeter.lightning import Monitor
from support.simulated_device import SimulatedQueue
from support.toy import same_weights, sentences
from support.trainers import Job, lightning_trainer, read_csv, train


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(3, 1), torch.nn.Linear(3, 1)
        self.lr = 0.1
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = self.first(batch).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class TwoOptimizers(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.norms = []

    def training_step(self, batch, batch_idx):
        first = self.update(self.first, self.first(batch).square().mean(), 0)
        second = self.update(self.second, self.second(batch).square().mean(), 1)
        self.norms.append(torch.hypot(first, second))

    def update(self, layer, loss, index):
        optimizer = self.optimizers()[index]
        optimizer.zero_grad()
        self.manual_backward(loss)
        norm = torch.nn.utils.clip_grad_norm_(layer.parameters(), 1e-3)
        optimizer.step()
        return norm

    def configure_optimizers(self):
        return [
            torch.optim.SGD(layer.parameters(), lr)
            for layer, lr in ((self.first, 0.1), (self.second, 0.2))
        ]


def batches(count=5):
    return DataLoader(torch.randn(2 * count, 3, generator=torch.Generator().manual_seed(0)), 2)


def fit(directory, module, data=None, **options):
    monitor = Monitor(run_dir=directory / "run")
    trainer = lightning_trainer(directory, [monitor], **{"max_epochs": 1, **options})
    trainer.fit(module, data or batches())
    return Job("lightning", directory, trainer=trainer, monitor=monitor)


def test_two_optimizers_make_one_row_with_the_norm_from_before_clipping(tmp_path):
    module = TwoOptimizers()
    job = fit(tmp_path, module)
    assert job.trainer.global_step == 10
    assert job.column("step") == [1, 2, 3, 4, 5]
    assert job.column("loss") == [None] * 5
    assert job.column("lr") == [0.1] * 5
    assert job.column("grad_norm") == approx(torch.stack(module.norms).tolist(), rel=1e-5)


def test_manual_accumulation_makes_a_row_for_each_update(tmp_path):
    class EveryOther(Regression):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            loss.backward()
            if batch_idx % 2:
                self.optimizers().step()
            return loss

    module = EveryOther()
    job = fit(tmp_path, module, batches(4))
    assert job.column("loss") == approx([sum(module.losses[:2]) / 2, sum(module.losses[2:]) / 2])
    assert job.column("batch_size") == [4, 4]
    assert job.column("forward_ms") == job.column("backward_ms") == [None, None]


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("clip", [None, 1.0])
def test_a_step_without_a_loss_has_blanks(clip, tmp_path):
    class Skipper(Regression):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else super().training_step(batch, batch_idx)

    module = Skipper()
    job = fit(tmp_path, module, batches(3), gradient_clip_val=clip)
    assert job.column("loss") == [module.losses[0], None, module.losses[1]]
    assert (job.rows[1]["grad_norm"], job.rows[1]["backward_ms"]) == (None, None)


def test_lbfgs_makes_one_row_with_the_loss_before_the_update(tmp_path):
    class Lbfgs(Regression):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=3)

    module = Lbfgs()
    (row,) = fit(tmp_path, module, batches(1)).rows
    assert len(module.losses) > 1
    assert (row["loss"], row["batch_size"]) == (module.losses[0], 2)


def test_a_window_that_the_module_cuts_short_is_not_counted(tmp_path):
    class Impatient(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    job = fit(tmp_path, Impatient(), max_epochs=2, accumulate_grad_batches=2)
    assert [(row["epoch"], row["batch_size"]) for row in job.rows] == [(1, 4), (2, 4)]


def test_an_accumulation_schedule(tmp_path):
    schedule = pl.callbacks.GradientAccumulationScheduler({1: 2})
    job = train("lightning", tmp_path, epochs=2, trainer_callbacks=(schedule,))
    assert job.column("loss") == approx([step.loss for step in job.truth])
    assert job.column("batch_size") == [4] * 5 + [8, 8, 4]


@pytest.mark.parametrize("late", [False, True], ids=["host", "simulated"])
def test_logged_values_go_to_metrics_once_each(late, tmp_path, capsys, monkeypatch):
    class Logging(Regression):
        def training_step(self, batch, batch_idx):
            self.log("index", float(batch_idx), prog_bar=True)
            self.log("both", float(batch_idx), on_epoch=True)
            if batch_idx == 0:
                self.log("once", 7.0)
            return super().training_step(batch, batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("after", 10.0 * batch_idx)

        def on_train_epoch_end(self):
            self.log("at_end", 3.0)

    if late:
        SimulatedQueue().install(monkeypatch)
    job = fit(tmp_path, Logging(), batches(4), accumulate_grad_batches=2)
    assert job.metrics == [
        *[(1, "index", 0.5), (1, "both", 0.5), (1, "once", 7), (1, "after", 5)],
        *[(2, "index", 2.5), (2, "both", 2.5), (2, "after", 25)],
        *[(2, "both_epoch", 1.5), (2, "at_end", 3)],
    ]
    last_line = next(line for line in capsys.readouterr().out.splitlines() if "step 2/2" in line)
    assert last_line.endswith("index 2.5000")


def test_a_second_fit_goes_on_in_the_same_log(tmp_path):
    module = Regression()
    job = fit(tmp_path, module)
    job.trainer.fit(module, batches())
    assert len(job.rows) == 5
    job.trainer.fit_loop.max_epochs = 2
    job.trainer.fit(module, batches())
    assert job.column("loss") == module.losses
    assert job.column("epoch") == [1] * 5 + [2] * 5
    assert job.summary["samples"] == 20
    assert not (job.run_dir / "abandoned").exists()


def test_other_uses_of_the_trainer_leave_the_log_alone(tmp_path):
    job = train("lightning", tmp_path, val_data=sentences(4))
    before = {path: path.read_bytes() for path in job.run_dir.iterdir()}
    job.trainer.validate(job.module, job.loader(job.val_data))
    train("lightning", tmp_path, trainer_options={"fast_dev_run": 2})
    tuner = Tuner(lightning_trainer(tmp_path, [Monitor(run_dir=job.run_dir)], max_epochs=9))
    tuner.lr_find(Regression(), batches(), num_training=15)
    assert {path: path.read_bytes() for path in job.run_dir.iterdir()} == before


def test_a_fit_after_lr_find_starts_at_step_one(tmp_path):
    module = Regression()
    trainer = lightning_trainer(tmp_path, [Monitor(run_dir=tmp_path / "run")], max_epochs=1)
    Tuner(trainer).lr_find(module, batches(), num_training=15)
    trainer.fit(module, batches())
    assert Job("lightning", tmp_path).column("loss") == module.losses[-5:]
    assert Job("lightning", tmp_path).column("step") == [1, 2, 3, 4, 5]


def test_a_sanity_check_writes_no_metric(tmp_path):
    options = {"num_sanity_val_steps": 2}
    job = train("lightning", tmp_path, val_data=sentences(8), trainer_options=options)
    assert [step for step, _, _ in job.metrics] == [5]


def test_the_default_directory_is_the_loggers_and_spares_its_metrics(tmp_path):
    class Logging(Regression):
        def on_train_batch_end(self, *args):
            self.log("x", 1.0)

    def run(logger):
        options = {"logger": logger, "max_epochs": 1, "log_every_n_steps": 1}
        lightning_trainer(tmp_path, [Monitor()], **options).fit(Logging(), batches())

    run(pl.loggers.TensorBoardLogger(tmp_path, "board"))
    assert len(read_csv(tmp_path / "board/version_0/steps.csv")) == 5
    run(pl.loggers.CSVLogger(tmp_path, "csv"))
    assert sum(row["x"] or 0 for row in read_csv(tmp_path / "csv/version_0/metrics.csv")) == 5
    assert [row["name"] for row in read_csv(tmp_path / "csv/version_0/stepmeter/metrics.csv")] == [
        "x"
    ] * 5


def test_attach_and_configure_callbacks_work_too(tmp_path):
    class Bringing(Regression):
        def configure_callbacks(self):
            return Monitor(run_dir=tmp_path / "brought")

    trainer = lightning_trainer(tmp_path, [], max_epochs=1)
    monitor = Monitor(run_dir=tmp_path / "attached")
    monitor.attach(trainer)
    monitor.attach(trainer)
    trainer.fit(Regression(), batches())
    lightning_trainer(tmp_path, [], max_epochs=1).fit(Bringing(), batches())
    assert len(read_csv(tmp_path / "attached/steps.csv")) == 5
    assert len(read_csv(tmp_path / "brought/steps.csv")) == 5


def test_a_batch_that_cannot_be_counted_gives_blanks_and_one_hint(tmp_path, capsys):
    class Opaque:
        def __init__(self, rows):
            self.rows = torch.stack(rows)

    class Unwrapping(Regression):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch.rows, batch_idx)

    job = fit(tmp_path, Unwrapping(), DataLoader(torch.ones(6, 3), 2, collate_fn=Opaque))
    assert job.column("batch_size") == job.column("wall_samples_per_second") == [None] * 3
    assert capsys.readouterr().err.count("Monitor(samples=") == 1


def test_the_other_namespaces_monitor_is_refused(tmp_path):
    job = Job("pytorch_lightning", tmp_path, monitor=Monitor())
    # Older versions refuse it themselves, before any hook.
    with pytest.raises((TypeError, ValueError), match=r"stepmeter\.pytorch_lightning|a parent"):
        job.run()


def test_a_missing_private_name_is_a_clear_error_before_step_one(tmp_path, monkeypatch):
    monkeypatch.delattr(pl.plugins.Precision, "_after_closure")
    job = Job("lightning", tmp_path)
    with pytest.raises(UnsupportedTrainerError, match="_after_closure"):
        job.run()
    assert not job.model.window.losses


def test_the_trainer_is_left_as_it_was_found(tmp_path):
    trainer = train("lightning", tmp_path, clip=1.0).trainer
    owners = (trainer, trainer.strategy, trainer.precision_plugin, trainer.fit_loop.epoch_loop)
    assert not [
        v
        for owner in owners
        for v in vars(owner).values()
        if "stepmeter" in repr(v)[:200] and callable(v)
    ]


@pytest.mark.parametrize("kind", [Regression, TwoOptimizers])
def test_a_compiled_module_gets_the_same_graphs_and_weights(kind, tmp_path):
    def run(callbacks):
        graphs = []
        torch.compiler.reset()
        module = kind()
        compiled = torch.compile(
            module, backend=lambda graph, _: graphs.append(graph.code) or graph
        )
        lightning_trainer(tmp_path, callbacks, max_epochs=1).fit(compiled, batches(3))
        return module, [code for code in graphs if "linear" in code]

    (watched, graphs), (plain, plain_graphs) = run([Monitor()]), run([])
    assert same_weights(watched, plain)
    assert graphs == plain_graphs != []


SPAWN = """
import sys, lightning as L, torch
from stepmeter.lightning import Monitor

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, index):
        return self.weight * 0 + batch.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

if __name__ == "__main__":
    data = torch.utils.data.DataLoader(torch.arange(8.0), 4)
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu", "devices": 2}
    monitor = Monitor(run_dir=sys.argv[1])
    L.Trainer(max_epochs=3, strategy="ddp_spawn", callbacks=[monitor], **options).fit(Model(), data)
"""


@pytest.mark.slow
def test_spawned_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "spawn.py").write_text(SPAWN)
    subprocess.run([sys.executable, "spawn.py", "run"], cwd=tmp_path, check=True)
    job = Job("lightning", tmp_path)
    assert (job.column("loss"), job.column("batch_size")) == ([3.5] * 3, [8] * 3)
