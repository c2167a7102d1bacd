"""A save from a signal handler works wherever the signal lands."""

import itertools
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors import signal_connector

import stepmeter as sm
from support import trainers
from support.resuming import At, job, record_of
from support.simulated_device import SimulatedQueue
from support.toy import Toy, same_weights, sentences
from support.trainers import skip_if_it_resumes_badly

pytestmark = pytest.mark.slow

PACKAGE = str(Path(sm.__file__).parent)


def saving_on_every_line(run, save, first_step, last_step):
    """Calls `save(count)` before each line of stepmeter that is new since `first_step` began."""
    seen, counts = set(), itertools.count()

    def trace(frame, event, argument):
        place = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and place not in seen and not run.model.step > last_step:
            seen.add(place)
            save(next(counts))
        return trace if place[0].startswith(PACKAGE) else None

    def tamper(model, loss):
        if model.step == first_step and model.training:
            sys.settrace(trace)
            frame = sys._getframe()
            while frame := frame.f_back:
                frame.f_trace = trace if frame.f_code.co_filename.startswith(PACKAGE) else None
        return loss

    run.model.tamper = tamper
    try:
        run.run()
    finally:
        sys.settrace(None)
    return next(counts)


class Manual(trainers.Module):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch)["loss"]
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
        self.zero_grad()
        return loss

    def configure_optimizers(self):
        return [self.job.make_optimizer(), torch.optim.SGD(self.model.head.parameters(), 0.1)]


@pytest.mark.parametrize("case", ["plain", "late", "Checkpoint", "manual"])
def test_in_lightning(case, tmp_path, monkeypatch):
    def make(folder, **settings):
        callbacks = [sm.Checkpoint(asynchronous=False)] * (case == "Checkpoint")
        settings |= {"model": Toy(), "val_data": sentences(4), "shuffle": False, "scheduler": None}
        return job("lightning", tmp_path / folder, *callbacks, **settings)

    monkeypatch.setattr("stepmeter.engine.recorder._REFRESH_SECONDS", 0)
    if case == "late":
        SimulatedQueue(eagerness=0).install(monkeypatch)
    if case == "manual":
        monkeypatch.setattr(trainers, "Module", Manual)
    whole, run = make("whole").run(), make("a").build()
    saves = saving_on_every_line(
        run, lambda count: run.trainer.save_checkpoint(tmp_path / f"{count}.ckpt"), 2, 4
    )
    assert len(list(tmp_path.glob("*.ckpt"))) == saves > 300
    assert record_of(run.run_dir) == record_of(whole.run_dir)
    assert same_weights(run.model, whole.model)

    skip_if_it_resumes_badly("lightning")
    for count in range(0, saves, saves // 12):
        resumed = make(str(count), resume=str(tmp_path / f"{count}.ckpt")).run()
        steps = resumed.column("step")
        assert steps == list(range(1, len(steps) + 1)), count
        assert resumed.summary["samples"] == 4 * len(steps), count


@pytest.mark.parametrize("callbacks", [(), (sm.Checkpoint,)], ids=["alone", "Checkpoint"])
def test_in_hugging_face(callbacks, tmp_path):
    def make(folder):
        output = {"output_dir": str(tmp_path / folder / "own")}
        settings = {"model": Toy(), "val_data": sentences(4), "trainer_options": output}
        return job("transformers", tmp_path / folder, *(each() for each in callbacks), **settings)

    def save(count):
        run.trainer._save_checkpoint(run.trainer.model, None)
        folder = tmp_path / f"a/own/checkpoint-{run.trainer.state.global_step}"
        (folder / "trainer_state.json").unlink()

    whole, run = make("whole").run(), make("a").build()
    assert saving_on_every_line(run, save, 2, 4) > 300
    assert record_of(run.run_dir) == record_of(whole.run_dir)
    assert same_weights(run.model, whole.model)


def test_a_job_that_lightning_requeues_has_one_checkpoint_and_goes_on(tmp_path, monkeypatch):
    def attempt(job_id, restarts, *callbacks, folder="a"):
        os.environ.update(SLURM_JOB_ID=job_id, SLURM_RESTART_COUNT=restarts, SLURM_NTASKS="1")
        options = {"plugins": [SLURMEnvironment()]}
        saving = sm.Checkpoint(100, signal="SIGUSR1")
        return job(
            "lightning", tmp_path / folder, saving, *callbacks, trainer_options=options
        ).run()

    commands = []
    monkeypatch.setattr(signal_connector, "call", lambda command: commands.append(command) or 0)
    whole = attempt("6", "0", folder="whole")
    try:
        with pytest.raises(SystemExit):
            attempt("7", "0", At(2, lambda run: signal.raise_signal(signal.SIGUSR1)))
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert commands == [["scontrol", "requeue", "7"]]
    assert [path.name for path in (tmp_path / "a").rglob("*.ckpt")] == ["checkpoint-2.ckpt"]
    requeued = attempt("7", "1")
    assert (len(requeued.truth), record_of(requeued.run_dir)) == (4, record_of(whole.run_dir))
    assert len(attempt("8", "0").truth) == 6
