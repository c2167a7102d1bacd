"""Saves whose copy goes on beside training, against saves for which training waits."""

import itertools
import math
import threading
from concurrent.futures import wait

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import stepmeter as sm
from stepmeter.checkpoint.snapshot import Snapshot
from stepmeter.store import commit
from support.processes import on_ranks
from support.resuming import At, job, path_of, steps_in, warnings_of
from support.simulated_copier import SimulatedCopier
from support.steering import Steer, prompt_polls  # noqa: F401
from support.toy import Toy, same_weights, sentences

# The toy model's weights have 13 kB, and AdamW's state twice that.
ROOMS = {"no room": 0, "room for some": 20_000, "room for all": 10**9}


class Restless(Toy):
    """Its forward pass changes weights and buffers in ways that `_version` does not show."""

    def __init__(self):
        super().__init__(width=32)
        self.embedding.max_norm = 1.0
        self.norm = nn.BatchNorm1d(8)
        self.hidden.register_forward_hook(lambda module, args, output: self.norm(output))

    def forward(self, input_ids, attention_mask=None, labels=None):
        self.head.weight.data.mul_(0.9).clamp_(-0.1, 0.1)
        return super().forward(input_ids, attention_mask, labels)


class SwapsWeights(sm.Callback):
    """As a moving average or a schedule-free optimizer does, straight after the save."""

    def on_boundary(self, boundary):
        if self.run.step:
            self.run.model.get_parameter(self.name).data.neg_()

    def on_train_begin(self, run):
        self.name = next(name for name, _ in run.model.named_parameters() if "hidden" in name)


def tensor_bytes(checkpoint):
    """Of the weights and the optimizer's state, read without stepmeter."""
    if checkpoint.is_dir():
        weights = load_file(checkpoint / "model.safetensors")
        optimizer = torch.load(checkpoint / "optimizer.pt", "cpu")
    else:
        saved = torch.load(checkpoint, "cpu")
        weights = saved.get("model") or saved["state_dict"]
        (optimizer,) = saved.get("optimizers") or saved["optimizer_states"]
    states = {(i, n): t for i, state in optimizer["state"].items() for n, t in state.items()}
    return {name: (t.shape, t.numpy().tobytes()) for name, t in (weights | states).items()}


def committed(kind, directory, *callbacks, **settings):
    """The run, and the content of each checkpoint that it ever committed."""
    found, publish = {}, commit.publish

    def read_and_publish(staged, target):
        if target.name.startswith("checkpoint-"):
            found[int(target.stem.removeprefix("checkpoint-"))] = tensor_bytes(staged)
        publish(staged, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(commit, "publish", read_and_publish)
        return job(kind, directory, *callbacks, **{"model": Restless()} | settings).run(), found


@pytest.fixture(scope="module")
def blocking(tmp_path_factory):
    runs = {}

    def of(kind):
        if kind not in runs:
            saving = sm.Checkpoint(1, asynchronous=False)
            runs[kind] = committed(kind, tmp_path_factory.mktemp(kind), saving, SwapsWeights())
        return runs[kind]

    return of


@pytest.mark.parametrize("room", ROOMS)
def test_each_file_holds_exactly_its_step(adapter, room, blocking, tmp_path, monkeypatch):
    plain, expected = blocking(adapter)
    gpu = SimulatedCopier(ROOMS[room]).install(monkeypatch)
    overlapped = []
    model = Restless()
    model.register_forward_hook(lambda *_: overlapped.append(len(gpu.downloads)))
    run, found = committed(adapter, tmp_path, sm.Checkpoint(1), SwapsWeights(), model=model)
    assert found == expected
    assert (len(found), warnings_of(run)) == (6, warnings_of(plain))
    assert same_weights(run.model, plain.model)
    # The second step went forward before the first one's copy.
    assert overlapped[1] == 0 < overlapped[2]
    assert (bool(gpu.loans), gpu.lent_bytes, gpu.pinned) == (bool(gpu.room), 0, {})


def test_nothing_is_borrowed_where_the_next_step_may_outgrow_the_peak(
    adapter, tmp_path, monkeypatch
):
    gpu, steps, model = SimulatedCopier(10**9).install(monkeypatch), [], Toy()
    model.register_forward_hook(lambda *_: steps.append(gpu.lent_bytes > 0))
    job(adapter, tmp_path, sm.Checkpoint(1), model=model).run()
    # Neither after the first step, nor before an epoch of three steps.
    assert steps == [False, False, True, False, True, True]


def halve_momentum(run):
    for state in run.plan.optimizers[0].state.values():
        state["exp_avg"].data.mul_(0.5)


def test_state_that_changes_outside_an_update_is_saved_a_step_later(adapter, tmp_path, monkeypatch):
    def attempt(name, saving):
        changes = [At(step, halve_momentum) for step in (3, 5)]
        return committed(adapter, tmp_path / name, saving, *changes)

    _, expected = attempt("blocking", sm.Checkpoint(1, asynchronous=False))
    SimulatedCopier().install(monkeypatch)
    run, found = attempt("overlapped", sm.Checkpoint(2))
    assert sorted(found) in ([3, 4, 6], [4, 6])
    assert found == {step: expected[step] for step in found}
    assert [event["step"] for event in run.events("checkpoint")] == sorted(found)
    assert sum("not saving step 2" in text for text in warnings_of(run)) == 1


class LetsWritesEnd(sm.Callback):
    def on_after_update(self, run):
        (saving,) = (each for each in run.callbacks if isinstance(each, sm.Checkpoint))
        written = threading.Event()
        saving._manager.when_written(written.set)
        assert written.wait(60)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_save_that_was_left_out_is_made_up_for_at_once(ranks, tmp_path, monkeypatch):
    SimulatedCopier().install(monkeypatch)

    def rank_main(rank):
        callbacks = (sm.Checkpoint(6, keep_last=5), At(7, halve_momentum), LetsWritesEnd())
        job("loop", tmp_path, *callbacks, model=Toy(width=32), steps=11).run()

    on_ranks(rank_main) if ranks == 2 else rank_main(0)
    # Several ranks first have to vote on it.
    assert steps_in(tmp_path / "run") == [7 if ranks == 1 else 8, 11]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.usefixtures("prompt_polls")
def test_control_save_answers_with_the_step_that_replaced_a_spoiled_copy(
    ranks, tmp_path, monkeypatch
):
    class Spoils(sm.Callback):
        def on_boundary(self, boundary):
            halve_momentum(self.run)

    SimulatedCopier().install(monkeypatch)

    def rank_main(rank):
        steer = Steer(2, "save")
        callbacks = (sm.Checkpoint(1000), Spoils(), LetsWritesEnd(), steer)
        run = job("loop", tmp_path, *callbacks, model=Toy(width=32), steps=12, epochs=4).run()
        if not rank:
            step, last = steps_in(run.run_dir)
            assert sum("not saving step" in text for text in warnings_of(run)) == 1
            assert (steer.answer.text, last) == (f"saved step {step} to {path_of(run, step)}", 12)

    on_ranks(rank_main) if ranks == 2 else rank_main(0)


@pytest.mark.parametrize(
    "settings",
    [
        {"every_steps": 2, "keep_last": None},
        {"keep_every_steps": 2},
        {"every_steps": 2, "monitor": lambda run: run.step, "mode": "min"},
    ],
    ids=["all", "milestone", "best"],
)
def test_a_checkpoint_that_is_to_be_kept_is_never_left_out(settings, tmp_path, monkeypatch):
    SimulatedCopier().install(monkeypatch)
    validation = {"val_data": sentences(4), "val_every_steps": 2}
    callbacks = (sm.Checkpoint(**settings), At(3, halve_momentum))
    run = job("loop", tmp_path, *callbacks, model=Toy(width=32), **validation).run()
    assert path_of(run, 2).exists()


def test_updates_in_the_backward_pass_are_not_overlapped(tmp_path, monkeypatch):
    def stepping_in_backward(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        other = torch.optim.SGD([model.hidden.weight], 0.1)
        model.hidden.weight.register_post_accumulate_grad_hook(lambda weight: other.step())
        return optimizer

    gpu = SimulatedCopier().install(monkeypatch)
    settings = {"model": Toy(width=32), "optimizer": stepping_in_backward}
    run = job("loop", tmp_path, sm.Checkpoint(2), **settings).run()
    assert [event["asynchronous"] for event in run.events("checkpoint")] == [True, True, False]
    assert gpu.downloads == []


def test_a_validation_has_all_the_devices_memory(adapter, tmp_path, monkeypatch):
    gpu, lent = SimulatedCopier(10**9).install(monkeypatch), []

    def note(model, loss):
        lent.append((model.training, gpu.lent_bytes > 0))
        return loss

    # Nothing else gives the side stream a turn before the validation.
    monkeypatch.setattr(Snapshot, "wait_for_live_state", lambda self: None)
    settings = {"model": Toy(note), "val_data": sentences(4), "val_every_steps": 3, "steps": 3}
    job(adapter, tmp_path, sm.Checkpoint(2), **settings).run()
    assert lent[2:] == [(True, True), (False, False)]


def test_a_copy_in_flight_is_written_when_training_fails(adapter, tmp_path, monkeypatch):
    def fail(model, loss):
        if model.step == 3:
            raise KeyError("in the forward pass")
        return loss

    gpu = SimulatedCopier(20_000).install(monkeypatch)
    with pytest.raises(KeyError):
        job(adapter, tmp_path, sm.Checkpoint(2), model=Toy(fail, width=32)).run()
    assert (steps_in(tmp_path / "run"), gpu.lent_bytes, gpu.pinned) == ([2], 0, {})


@pytest.fixture
def prepared_bytes(monkeypatch):
    sizes, prepare = [], Snapshot.prepare

    def prepare_and_wait(self, tensors):
        sizes.append(sum(tensor.nbytes for tensor in tensors))
        prepare(self, tensors)
        wait(self._tasks)

    monkeypatch.setattr(Snapshot, "prepare", prepare_and_wait)
    return sizes


def test_the_buffers_are_ready_before_the_first_save(
    adapter, prepared_bytes, tmp_path, monkeypatch
):
    gpu = SimulatedCopier().install(monkeypatch)
    run = job(adapter, tmp_path, sm.Checkpoint(), model=Toy(width=256)).run()
    assert prepared_bytes == [sum(3 * each.nbytes + 4 for each in run.model.parameters())]
    assert gpu.pinning_threads
    assert threading.main_thread() not in gpu.pinning_threads


@pytest.mark.parametrize(
    ("saving", "settings"),
    [
        ({"every_steps": 2, "asynchronous": False}, {}),
        ({"every_steps": 6}, {}),
        ({}, {"epochs": 1}),
    ],
)
def test_a_run_whose_saves_all_block_takes_no_memory(saving, settings, prepared_bytes, tmp_path):
    run = job("loop", tmp_path, sm.Checkpoint(**saving), **settings).run()
    assert {event["asynchronous"] for event in run.events("checkpoint")} == {False}
    assert prepared_bytes == []


def test_the_trainers_own_settings_decide_what_is_prepared(prepared_bytes, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2, "save_only_model": True}
    run = job("transformers", tmp_path, sm.Checkpoint(), epochs=1, trainer_options=options).run()
    assert prepared_bytes == [sum(each.nbytes for each in run.model.parameters())]


def test_preparing_waits_for_the_first_update_that_is_not_left_out(prepared_bytes, tmp_path):
    model = Toy(lambda model, loss: loss * (math.inf if next(passes) < 2 else 1e-3))
    passes = itertools.count()
    job("loop", tmp_path, sm.Checkpoint(5), model=model, precision="fp16", scheduler=None).run()
    assert prepared_bytes == [sum(3 * each.nbytes + 4 for each in model.parameters())]


@pytest.mark.slow
def test_a_frozen_base_that_peft_does_not_save_gets_no_buffers(prepared_bytes, tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(Toy(), peft.LoraConfig(target_modules=["hidden"]))
    job("transformers", tmp_path, sm.Checkpoint(2), model=model).run()
    trained = (each for each in model.parameters() if each.requires_grad)
    assert prepared_bytes == [sum(3 * each.nbytes + 4 for each in trained)]


@pytest.mark.gpu
@pytest.mark.parametrize("room_bytes", [0, 6 * 2**20, None])
def test_each_file_from_a_gpu_holds_exactly_its_step(adapter, room_bytes, tmp_path, monkeypatch):
    class Notes(sm.Callback):
        def on_checkpoint(self, decision):
            state = self.run.plan.optimizers[0].state.values()
            tensors = [
                *self.run.model.state_dict().values(),
                *(t for s in state for t in s.values()),
            ]
            expected[self.run.step] = sorted(t.cpu().numpy().tobytes() for t in tensors)

    if room_bytes is not None:
        monkeypatch.setattr("stepmeter.hardware.copier.CudaCopier.room_bytes", lambda _: room_bytes)
    model, expected = Toy(width=1024), {}
    model.embedding.max_norm = 1.0
    callbacks = (Notes(), sm.Checkpoint(1), SwapsWeights())
    _, found = committed(adapter, tmp_path, *callbacks, model=model, device="cuda")
    assert {step: sorted(b for _, b in each.values()) for step, each in found.items()} == expected


@pytest.mark.gpu
def test_borrowed_memory_is_not_in_the_reported_peak(adapter, tmp_path):
    def peak_bytes(asynchronous):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before, saving = torch.cuda.memory_allocated(), sm.Checkpoint(2, asynchronous=asynchronous)
        settings = {"model": Toy(width=4096), "device": "cuda"}
        runs.append(job(adapter, tmp_path / str(len(runs)), saving, **settings).run())
        return runs[-1].summary["memory"]["peak_bytes"] - before

    # The first run also makes cuBLAS's workspace. The state has 200 MB.
    runs = []
    _, blocking, overlapped = map(peak_bytes, (False, False, True))
    assert overlapped == pytest.approx(blocking, abs=8 * 2**20)
    assert torch.cuda.max_memory_allocated() == runs[-1].summary["memory"]["peak_bytes"]
