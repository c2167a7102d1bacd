"""`Checkpoint` in hand-written loops of each kind."""

import shutil

import accelerate
import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import stepmeter as sm
from stepmeter.loop import Loop
from support.processes import forget_accelerator
from support.resuming import job, masking, path_of, record_of
from support.toy import Toy, same_weights, sentences


def train(run_dir, prepare, step=None):
    """`prepare(model, loader)` gives the backend, and the model, optimizer and loader to use."""
    bare = Toy(keeps_truth=False)
    backend, model, optimizer, loader = prepare(bare, sentences(20))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    saving, resume = sm.Checkpoint(1, keep_last=None), step and run_dir / f"checkpoint-{step}.ckpt"
    options = {"keep": {"scheduler": scheduler}, "backend": backend, "verbosity": "silent"}
    with Loop(model, optimizer, saving, run_dir=run_dir, resume=resume, **options) as loop:
        for batch in loop.batches(loader, epochs=2):
            loop.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return bare


def accelerated(model, data):
    forget_accelerator()
    accelerator = accelerate.Accelerator(cpu=True)
    loader = DataLoader(data, 4, shuffle=True, collate_fn=masking)
    return accelerator, *accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)


def on_fabric(model, data):
    fabric = lightning.Fabric(accelerator="cpu")
    loader = fabric.setup_dataloaders(DataLoader(data, 4, sampler=DistributedSampler(data, 1, 0)))
    return fabric, *fabric.setup(model, torch.optim.Adam(model.parameters())), loader


@pytest.mark.parametrize("prepare", [accelerated, on_fabric])
def test_a_backend_resumes_exactly_from_files_that_plain_torch_reads(prepare, tmp_path):
    whole = train(tmp_path / "whole", prepare)
    assert same_weights(torch.load(tmp_path / "whole/checkpoint-10.ckpt")["model"], whole)
    for step in (1, 4, 5, 8):
        run_dir = shutil.copytree(tmp_path / "whole", tmp_path / str(step))
        assert same_weights(train(run_dir, prepare, step), whole)
        assert record_of(run_dir) == record_of(tmp_path / "whole")


def test_the_scaler_is_resumed(tmp_path):
    first = job("loop", tmp_path, sm.Checkpoint(), precision="fp16").run()
    second = job("loop", tmp_path, precision="fp16", resume=path_of(first, 6)).run()
    assert second.scaler.state_dict() == first.scaler.state_dict()
    assert second.scaler.state_dict() != torch.amp.GradScaler("cpu").state_dict()


def test_state_that_could_not_be_loaded_is_refused_at_the_first_save(tmp_path):
    def with_an_array(optimizer):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        scheduler.history = np.zeros(2)
        return scheduler

    run = job("loop", tmp_path, sm.Checkpoint(), scheduler=with_an_array)
    with pytest.raises(OSError, match=r"would refuse .*numpy"):
        run.run()
    assert sm.latest_checkpoint(run.run_dir) is None


def test_a_wrong_checkpoint_is_refused_before_anything_changes(tmp_path):
    first = job("loop", tmp_path, sm.Checkpoint()).run()
    torch.save(first.model.state_dict(), tmp_path / "weights.pt")
    before = sorted(first.run_dir.iterdir())
    for settings, message in [
        ({"resume": path_of(first, 3), "scheduler": None}, r"keeps \['scheduler'\]"),
        ({"resume": tmp_path / "weights.pt"}, "not a checkpoint of a Loop"),
        ({"resume": first.run_dir}, "latest_checkpoint"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            job("loop", tmp_path, **settings).run()
    assert sorted(first.run_dir.iterdir()) == before
