import gc
import mmap
import os
import random
import sys
import threading
from concurrent.futures import wait

import pytest
import torch

from stepmeter.checkpoint import snapshot as snapshot_module
from stepmeter.checkpoint.device_copy import StateChangedError
from stepmeter.checkpoint.snapshot import Snapshot
from support.simulated_copier import PIECE_BYTES, SimulatedCopier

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
        "conjugate": torch.complex(base, base).conj(),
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


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedCopier().install(monkeypatch)


def overlapping(*optimizer_state):
    return Snapshot(lambda: {tensor.data_ptr() for tensor in optimizer_state})


def random_tensor(rng):
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.complex64])
    shape = rng.choice([(1, 1), (3, 5), (32, 16), (64, 96), (33, 129)])
    tensor = (torch.rand(shape) * 100).to(dtype)
    views = [tensor, tensor, tensor.T, tensor[:, ::2], tensor[-32:], tensor.conj()]
    return rng.choice(views)


@pytest.mark.parametrize("seed", range(25))
def test_any_state_is_copied_exactly_whatever_room_the_device_has(seed, gpu):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    weights, moments = ([random_tensor(rng) for _ in range(rng.randint(1, 6))] for _ in range(2))
    state, snapshot = {"moments": moments, "weights": weights}, overlapping(*moments)
    gpu.most_pinned, gpu.is_late = rng.choice([0, 3, 1000, 1000]), seed % 3 > 0
    if seed % 2:
        snapshot.prepare(weights)
    for _ in range(4):
        gpu.room, gpu.is_full = rng.choice([0, 100, 20_000, 60_000, 10**9]), rng.random() < 0.2
        expected = {name: [each.clone() for each in group] for name, group in state.items()}
        load = snapshot.take(state, may_defer=rng.random() < 0.8)
        for weight in weights:
            weight.data.add_(1)
        snapshot.wait_for_live_state()
        for moment in moments:
            moment.data.add_(1)
        snapshot.wait_for_device()
        assert gpu.lent_bytes == 0
        torch.testing.assert_close(load(), expected, rtol=0, atol=0)
    snapshot.release()
    assert gpu.pinned == {}


def test_weights_take_the_spare_memory_and_the_rest_follows_in_pieces(gpu):
    weight, moment = torch.ones(3000), torch.ones(4096)
    gpu.room, snapshot = 20_000, overlapping(moment)
    load = snapshot.take([moment, weight], may_defer=True)
    assert (gpu.loans, gpu.downloads) == ([12_032], [])
    snapshot.wait_for_device()
    assert [each.sum() for each in load()] == [4096, 3000]
    # The checksum comes first.
    assert (max(gpu.downloads[1:]), sum(gpu.downloads[1:])) == (PIECE_BYTES, 12_032 + 16_384)


CHANGES = {
    "one bit": lambda t: t.view(torch.int32)[3, 7].bitwise_xor_(1),
    "halved": lambda t: t.data.mul_(0.5),
    "negated": lambda t: t.neg_(),
    "rows in another order": lambda t: t.copy_(t.flip(0)),
    "columns in another order": lambda t: t.copy_(t.roll(2, 1)),
    "freed": lambda t: t.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_before_the_copy_is_never_given_out(change, gpu):
    moment = torch.randn(4, 8192)
    snapshot = overlapping(moment)
    load = snapshot.take([moment], may_defer=True)
    CHANGES[change](moment)
    snapshot.wait_for_device()
    with pytest.raises(StateChangedError):
        load()


def test_a_change_that_is_undone_during_the_copy_is_noticed(gpu):
    moment = torch.randn(4096)
    original, snapshot = moment.clone(), overlapping(moment)
    gpu.on_download = lambda: moment.copy_(original + (len(gpu.downloads) == 2))
    load = snapshot.take([moment], may_defer=True)
    snapshot.wait_for_device()
    assert torch.equal(moment, original)
    with pytest.raises(StateChangedError):
        load()


def test_a_fault_of_the_device_is_raised_and_its_memory_given_back(gpu):
    def fail():
        raise RuntimeError("CUDA error")

    gpu.room, gpu.on_download, snapshot = 10**6, fail, overlapping()
    load = snapshot.take([torch.ones(10)])
    snapshot.wait_for_device()
    with pytest.raises(RuntimeError, match="CUDA error"):
        load()
    assert (gpu.loans, gpu.lent_bytes) == ([64], 0)


def test_memory_is_unpinned_before_it_is_unmapped_even_without_a_release(gpu):
    snapshot = Snapshot()
    copy = snapshot.take([torch.ones(3000)])()
    del snapshot
    gc.collect()
    assert gpu.pinned
    del copy
    assert gpu.pinned == {}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can free another's pages")
def test_a_forked_worker_neither_keeps_released_memory_nor_frees_what_is_in_use():
    def in_worker(action):
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            os.read(reader, 1)
            os._exit(int(action()))
        return lambda: os.write(writer, b".") and os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    snapshot = Snapshot()
    copy = snapshot.take([torch.ones(mmap.PAGESIZE)])()
    snapshot.release()
    assert in_worker(lambda: copy.clear() or 0)() == 0
    assert copy[0][0] == 1
    first_value = in_worker(lambda: copy[0][0])
    copy.clear()
    assert first_value() == 0


def prepared(*tensors):
    snapshot = overlapping()
    snapshot.prepare(tensors)
    wait(snapshot._tasks)
    return snapshot


def test_a_prepared_save_pins_only_what_was_not_foreseen(gpu):
    weight = torch.ones(100_000)
    snapshot = prepared(weight, weight.detach())
    pinned = dict(gpu.pinned)
    assert weight.nbytes < sum(pinned.values()) < 2 * weight.nbytes
    assert snapshot.take([weight, torch.ones(3)])()[0].sum() == 100_000
    assert threading.main_thread() not in gpu.pinning_threads
    assert snapshot.take([weight, weight + 1])()[1].sum() == 200_000
    assert pinned.items() < gpu.pinned.items()


def test_memory_prepared_for_a_much_larger_state_is_given_back(gpu):
    prepared(torch.ones(300_000)).take([torch.ones(10)])
    assert sum(gpu.pinned.values()) < 300_000


@pytest.mark.parametrize("free_bytes", [[500_000], [10**9, 10**9, 10**9, 1000]])
def test_preparing_keeps_nothing_where_host_memory_is_or_gets_short(free_bytes, gpu, monkeypatch):
    monkeypatch.setattr(snapshot_module, "free_host_bytes", iter(free_bytes).__next__)
    snapshot = prepared(torch.ones(100_000))
    assert [task.exception() for task in snapshot._tasks] == [None]
    assert (len(gpu.pinning_threads), gpu.pinned) == (max(len(free_bytes) - 2, 0), {})


@pytest.mark.gpu
@pytest.mark.parametrize("room_bytes", [0, 50 * 2**20, 2**30])
def test_a_gpus_state_is_copied_exactly_behind_a_long_kernel(room_bytes, monkeypatch):
    monkeypatch.setattr("stepmeter.hardware.copier.CudaCopier.room_bytes", lambda self: room_bytes)
    weight, *moments = (torch.randn(4096, 3000, device="cuda") for _ in range(3))
    state, snapshot = [tensors("cuda"), weight, *moments], overlapping(*moments)
    snapshot.prepare([weight, *moments])
    for _ in range(3):
        expected = [(each + 1).cpu() for each in state[1:]]
        allocated_bytes = torch.cuda.memory_allocated()
        torch.cuda._sleep(10**8)
        torch._foreach_add_(state[1:], 1)
        load = snapshot.take(state, may_defer=True)
        weight.mul_(2)
        snapshot.wait_for_live_state()
        torch._foreach_mul_(moments, 2)
        torch.testing.assert_close(
            load(), [tensors("cuda"), *expected], rtol=0, atol=0, check_device=False
        )
        assert torch.cuda.memory_allocated() == allocated_bytes
    snapshot.release()


@pytest.mark.gpu
def test_a_gpu_that_runs_out_of_memory_for_the_copy_is_copied_at_once(monkeypatch):
    monkeypatch.setattr("stepmeter.hardware.copier.CudaCopier.room_bytes", lambda self: 2**40)
    weight, snapshot = torch.ones(2**26, device="cuda"), overlapping()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 2**26) / torch.cuda.mem_get_info()[1]
    )
    try:
        load = snapshot.take([weight])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not snapshot.is_copying
    assert bool(load()[0].eq(1).all())
    snapshot.release()


@pytest.mark.gpu
def test_a_script_can_capture_a_cuda_graph_while_the_thread_pins_and_copies():
    weight, count = torch.ones(2**28, device="cuda"), torch.zeros((), device="cuda")
    snapshot = overlapping(weight)
    for start in (lambda: snapshot.prepare([weight]), lambda: snapshot.take([weight], True)):
        graph, stream, load = torch.cuda.CUDAGraph(), torch.cuda.Stream(), start()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            count += 1
            wait(snapshot._tasks)
            graph.capture_end()
        graph.replay()
    assert (count.item(), bool(load()[0].eq(1).all())) == (2, True)
    snapshot.release()
