import pytest
import torch

from stepmeter.tensors.transfer import HostTransfer
from support.simulated_device import SimulatedQueue

CPU = torch.device("cpu")


def make_ferry(device=CPU, budget_bytes=2**20):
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


def send_and_overwrite(ferry, step, device):
    tensors = assorted(device)
    waited = ferry.send(step, "note", tensors)
    for tensor in tensors.values():
        tensor.detach().zero_()
    return waited


@pytest.mark.parametrize("late", [False, True], ids=["host", "simulated"])
def test_tensors_arrive_as_they_were_when_sent(late, monkeypatch):
    if late:
        SimulatedQueue().install(monkeypatch)
    ferry, arrived = make_ferry()
    with torch.inference_mode():
        send_and_overwrite(ferry, 0, CPU)
    for step in range(1, 8):
        send_and_overwrite(ferry, step, CPU)
        ferry.receive(step - 2)
    assert_arrived_as_sent(arrived, range(6))


def test_pinned_memory_is_reused_and_sending_never_waits(monkeypatch):
    queue = SimulatedQueue(eagerness=0).install(monkeypatch)
    waits = []
    queue.on_wait = lambda event: waits.append(queue.recorded - event.order)
    ferry, _ = make_ferry()
    for step in range(50):
        assert not ferry.send(step, None, {"x": torch.zeros(100 - step % 3)})
        ferry.receive(step - 2)
    assert queue.slots_made == 3
    assert waits == [2] * 48


def test_a_full_budget_waits_and_loses_nothing(monkeypatch):
    queue = SimulatedQueue(eagerness=0).install(monkeypatch)
    ferry, arrived = make_ferry(budget_bytes=2048)
    waited = [ferry.send(1, n, {"x": torch.full((256,), float(n))}) for n in range(5)]
    ferry.receive(1)
    assert waited == [False, False, True, True, True]
    assert [tensors["x"].mean() for _, _, tensors in arrived] == [0, 1, 2, 3, 4]
    assert queue.slots_made == 2


def test_tensors_larger_than_the_budget_are_refused():
    ferry, _ = make_ferry(budget_bytes=100)
    with pytest.raises(ValueError, match=r"\['big'\] need 400 bytes.*budget_bytes"):
        ferry.send(1, None, {"big": torch.zeros(100)})


def test_a_step_that_begins_again_forgets_its_first_try():
    ferry, arrived = make_ferry()
    ferry.send(1, "kept", {})
    ferry.send(2, "given up", {})
    ferry.discard(2)
    ferry.send(2, "again", {})
    ferry.receive(2)
    assert [note for _, note, _ in arrived] == ["kept", "again"]


@pytest.mark.gpu
def test_a_busy_gpu_is_not_waited_for():
    device = torch.device("cuda", 0)
    ferry, arrived = make_ferry(device)
    for step in range(3):
        send_and_overwrite(ferry, step, device)
    ferry.receive(2)
    torch.cuda._sleep(2_000_000_000)
    torch.cuda.set_sync_debug_mode("error")
    try:
        waited = [send_and_overwrite(ferry, step, device) for step in range(3, 6)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.cuda.current_stream().query()
    assert not any(waited)
    ferry.receive(5)
    assert_arrived_as_sent(arrived, range(6))
