import pytest
import torch

from stepmeter.tensors.transfer import HostTransfer
from support.simulated_device import SimulatedQueue

CPU = torch.device("cpu")


def make_transfer(device=CPU, budget_bytes=2**20):
    arrived = []

    def unload(step, note, tensors):
        arrived.append((step, note, {name: t.clone() for name, t in tensors.items()}))

    return HostTransfer(device, budget_bytes, unload), arrived


def assorted(device):
    return {
        "flags": torch.arange(3, device=device) > 0,
        "half": torch.arange(15, device=device).bfloat16().view(3, 5).T,
        "nothing": torch.empty(0, 2, device=device),
        "ids": torch.arange(5, device=device) - 2**62,
        "loss": torch.full((), 0.5, device=device, requires_grad=True),
        "host": torch.arange(2.0),
    }


def assert_arrived_as_sent(arrived, steps):
    assert [(step, note) for step, note, _ in arrived] == [(step, "note") for step in steps]
    for _, _, tensors in arrived:
        torch.testing.assert_close(tensors, assorted(CPU), rtol=0, atol=0)


def send_and_overwrite(transfer, step, device):
    tensors = assorted(device)
    waited = transfer.send(step, "note", tensors)
    for tensor in tensors.values():
        tensor.detach().zero_()
    return waited


@pytest.mark.parametrize("late", [False, True], ids=["host", "simulated"])
def test_tensors_arrive_as_they_were_when_sent(late, monkeypatch):
    if late:
        SimulatedQueue().install(monkeypatch)
    transfer, arrived = make_transfer()
    with torch.inference_mode():
        send_and_overwrite(transfer, 0, CPU)
    for step in range(1, 8):
        send_and_overwrite(transfer, step, CPU)
        transfer.receive(step - 2)
    assert_arrived_as_sent(arrived, range(6))


def test_pinned_memory_is_reused_and_sending_never_waits(monkeypatch):
    queue = SimulatedQueue(eagerness=0).install(monkeypatch)
    waits = []
    queue.on_wait = lambda event: waits.append(queue.recorded - event.order)
    transfer, _ = make_transfer()
    for step in range(50):
        assert not transfer.send(step, None, {"x": torch.zeros(100 - step % 3)})
        transfer.receive(step - 2)
    assert queue.slots_made == 3
    assert waits == [2] * 48


def test_a_full_budget_waits_and_loses_nothing(monkeypatch):
    queue = SimulatedQueue(eagerness=0).install(monkeypatch)
    transfer, arrived = make_transfer(budget_bytes=2048)
    waited = [transfer.send(1, n, {"x": torch.full((256,), float(n))}) for n in range(5)]
    transfer.receive(1)
    assert waited == [False, False, True, True, True]
    assert [tensors["x"].mean() for _, _, tensors in arrived] == [0, 1, 2, 3, 4]
    assert queue.slots_made == 2


def test_tensors_larger_than_the_budget_are_refused():
    transfer, _ = make_transfer(budget_bytes=100)
    with pytest.raises(ValueError, match=r"\['big'\] need 400 bytes.*budget_bytes"):
        transfer.send(1, None, {"big": torch.zeros(100)})


def test_a_step_that_begins_again_forgets_its_first_try():
    transfer, arrived = make_transfer()
    transfer.send(1, "kept", {})
    transfer.send(2, "given up", {})
    transfer.discard(2)
    transfer.send(2, "again", {})
    transfer.receive(2)
    assert [note for _, note, _ in arrived] == ["kept", "again"]


@pytest.mark.gpu
def test_a_busy_gpu_is_not_waited_for():
    device = torch.device("cuda", 0)
    transfer, arrived = make_transfer(device)
    for step in range(3):
        send_and_overwrite(transfer, step, device)
    transfer.receive(2)
    torch.cuda._sleep(2_000_000_000)
    torch.cuda.set_sync_debug_mode("error")
    try:
        waited = [send_and_overwrite(transfer, step, device) for step in range(3, 6)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.cuda.current_stream().query()
    assert not any(waited)
    transfer.receive(5)
    assert_arrived_as_sent(arrived, range(6))
