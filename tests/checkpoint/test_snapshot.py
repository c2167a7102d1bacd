import pytest
import torch

import stepmeter as sm
from stepmeter.checkpoint.snapshot import Snapshot
from support.resuming import job
from support.toy import Toy

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def tensors(device):
    base = torch.arange(24.0, device=device).reshape(1, 2, 3, 4)
    return {
        "plain": base,
        "tied": base.detach(),
        "transposed": base.transpose(2, 3),
        "sliced": base[..., ::2],
        "expanded": torch.ones(1, device=device).expand(5),
        "channels last": base.to(memory_format=torch.channels_last),
        "scalar": torch.tensor(3, device=device),
        "bf16": base.bfloat16(),
        "bool": base > 3,
        "empty": base[:0],
        "sparse": base.to_sparse(),
        "parameter": torch.nn.Parameter(base.clone()),
    }


@pytest.mark.parametrize("device", DEVICES)
def test_the_copy_is_equal_and_untouched_by_later_steps(device):
    state, snapshot = {"tensors": tensors(device), "history": [1]}, Snapshot()
    thaw = snapshot.take(state)
    state["history"].append(2)
    for name in ("plain", "parameter", "sparse"):
        state["tensors"][name].data.mul_(2)
    copy = thaw()
    assert copy["history"] == [1]
    torch.testing.assert_close(copy["tensors"], tensors(device), rtol=0, atol=0, check_device=False)
    assert copy["tensors"]["plain"] is copy["tensors"]["tied"]
    snapshot.release()


def test_the_memory_is_used_again_and_grows_when_it_must():
    snapshot, weight = Snapshot(), torch.ones(1000)
    address = snapshot.take([weight])()[0].data_ptr()
    assert snapshot.take([weight, torch.ones(3)])()[0].data_ptr() == address
    assert snapshot.take([weight, torch.ones(10**6)])()[1].sum() == 10**6


@pytest.mark.gpu
def test_the_buffers_are_pinned():
    snapshot = Snapshot()
    snapshot.take([torch.ones(10**6, device="cuda"), torch.ones(7, device="cuda")])
    assert all(buffer.is_pinned() for buffer in snapshot.buffers)
    snapshot.release()


@pytest.mark.gpu
def test_a_save_adds_no_device_memory(adapter, tmp_path):
    class Before(sm.Callback):
        def on_checkpoint(self, decision):
            torch.cuda.reset_peak_memory_stats()
            self.bytes = torch.cuda.memory_allocated()

    class After(sm.Callback):
        def on_checkpoint(self, decision):
            added.append(torch.cuda.max_memory_allocated() - before.bytes)

    added, before = [], Before()
    callbacks = (before, sm.Checkpoint(every_steps=2), After())
    run = job(adapter, tmp_path, *callbacks, model=Toy(width=1024), device="cuda").run()
    assert run.events("checkpoint")[0]["asynchronous"]
    # The largest weight has 4 MB. Checking the live ones at the last save takes a few bytes.
    assert max(added) < 1024**2
