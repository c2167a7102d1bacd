import copy
import os
import pickle
import re
import shutil

import lightning.pytorch as pl
import pytest
import torch
from accelerate import Accelerator
from lightning.fabric import Fabric
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import stepmeter as sm
from stepmeter.analysis.notes import is_notable
from stepmeter.lightning import Monitor
from stepmeter.loop import Loop
from support.processes import on_ranks
from support.resuming import path_of, record_of, warnings_of
from support.simulated_device import SimulatedQueue
from support.skips import (
    HIGH_LOSS,
    HIGH_NORM,
    NAN_OUTPUT,
    OVERFLOW,
    SPIKE,
    Fragile,
    WatchedDevice,
    adamw,
    assert_as_by_hand,
    job,
    skips,
    with_scaler,
)
from support.strict_device import NoWaits
from support.toy import same_weights
from support.trainers import lightning_trainer

HARMS = {18: SPIKE, 19: SPIKE, 22: HIGH_LOSS, 25: HIGH_NORM}
SKIPS = dict.fromkeys(HARMS, "spike")


@pytest.fixture(params=["cpu", "waiting", "fused"])
def fused(request, monkeypatch):
    """The three ways to a verdict: on a CPU, after a wait for a device, and on the device."""
    if request.param != "cpu":
        SimulatedQueue().install(monkeypatch)
    return request.param == "fused"


def guards(**options):
    return sm.SpikeGuard(**options), sm.NanGuard("skip")


def guards_that_only_skip():
    """Saving a spike's batches reads tensors, on a stream that training does not wait for."""
    return guards(max_files=0)


class Spikes(sm.Callback):
    def __init__(self):
        self.steps = []

    def on_step_end(self, step):
        self.steps += [step.step] * step.spike


@pytest.mark.parametrize(
    "settings", [{}, {"accumulate": 2, "batch_size": 2, "clip": 1.0}], ids=["plain", "accumulated"]
)
def test_spikes_are_skipped_as_by_hand(adapter, fused, settings, tmp_path):
    seen = Spikes()
    run = job(adapter, tmp_path, sm.SpikeGuard(), seen, harms=HARMS, fused=fused, **settings).run()
    assert skips(run) == SKIPS
    assert seen.steps == list(HARMS)
    assert_as_by_hand(run, HARMS)


def test_a_run_without_a_spike_is_unchanged(adapter, fused, tmp_path):
    def run(name, *callbacks):
        model = Fragile(dropout=0.1)
        return job(adapter, tmp_path / name, *callbacks, model=model, fused=fused, clip=1.0).run()

    guarded = run("guarded", sm.SpikeGuard(), sm.NanGuard())
    assert not skips(guarded)
    assert same_weights(guarded.model, run("plain").model)


def test_recording_leaves_every_update_in(tmp_path):
    run = job("loop", tmp_path, sm.SpikeGuard("record"), harms=HARMS).run()
    assert run.events("spike")
    assert not skips(run)
    assert_as_by_hand(run, ())


def test_each_guard_names_its_own_cause(fused, tmp_path, capsys):
    harms = {18: SPIKE, 19: SPIKE, 20: SPIKE, 21: NAN_OUTPUT, 30: SPIKE}
    run = job("loop", tmp_path, *guards(), harms=harms, fused=fused).run()
    assert skips(run) == dict.fromkeys(harms, "spike") | {21: "loss"}
    assert_as_by_hand(run, harms)
    assert [line for line in capsys.readouterr().err.splitlines() if "skipped" in line] == [
        "stepmeter: skipped the update of step 18: it is a spike",
        "stepmeter: skipped the update of step 21: its loss is not finite",
        "stepmeter: skipped 4 updates in the spikes of steps 18 to 30",
    ]
    assert run.summary["skipped_steps"] == len(harms)


def test_many_spikes_give_few_lines_and_the_summary_counts_their_skips(tmp_path, capsys):
    bursts = [range(18, 40, 2), [55], [70], [85, 86], [100], range(115, 127), [140]]
    harms = {step: HIGH_LOSS for burst in bursts for step in burst}
    run = job("loop", tmp_path, sm.SpikeGuard(), steps=145, harms=harms).run()
    assert list(skips(run)) == list(harms)
    printed = capsys.readouterr()
    assert re.findall(r"stepmeter: skipped (.*)", printed.err) == [
        "the update of step 18: it is a spike",
        "11 updates in the spikes of steps 18 to 38",
        "the update of step 55: it is a spike",
        "the update of step 70: it is a spike; further skips go to the event log and the summary",
        "12 updates in the spikes of steps 115 to 126",
    ]
    assert printed.err.count("stepmeter spikes") == 1
    assert "  skipped     29 updates of 145\n" in printed.out
    noted = [event["step"] for event in run.events("skip") if is_notable(event)]
    assert noted == [burst[0] for burst in bursts]


def test_an_epoch_that_begins_as_high_as_the_first_loses_no_update(adapter, tmp_path):
    def run(name, *callbacks):
        harms = {step: (1.0, 40.0 - step / 3, 1.0, 1.0) for step in range(1, 103)}
        settings = {"steps": 102, "harms": harms, "epochs": 2}
        return job(adapter, tmp_path / name, *callbacks, **settings).run()

    guarded = run("guarded", sm.SpikeGuard())
    losses = guarded.column("loss")
    assert losses[102] > 2 * losses[101]
    assert not guarded.events("spike")
    assert same_weights(guarded.model, run("plain").model)


def test_an_ordinary_step_reads_no_tensor_though_its_batches_are_held(tmp_path, monkeypatch):
    device, run = WatchedDevice(monkeypatch), job("loop", tmp_path, *guards()).build()
    with device.reads:
        run.run()
    assert device.reads.count == 0


def test_a_lasting_level_is_accepted(fused, tmp_path, capsys):
    seen, harms = Spikes(), dict.fromkeys(range(18, 41), HIGH_LOSS)
    guard = sm.SpikeGuard(max_skips=5)
    run = job("loop", tmp_path, guard, seen, steps=40, harms=harms, fused=fused).run()
    assert list(skips(run)) == seen.steps
    assert seen.steps[:5] == [18, 19, 20, 21, 22]
    assert seen.steps[-1] <= 24
    assert [(event["step"], event["spikes"]) for event in run.events("new_level")] == [(22, 5)]
    assert "after step 22 are accepted as the new normal" in capsys.readouterr().err
    assert_as_by_hand(run, seen.steps)


@pytest.mark.parametrize(("is_fused", "waits"), [(True, 0), (False, 30)])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_both_guards_wait_once_and_not_at_all_if_fused(
    adapter, is_fused, waits, accumulate, tmp_path, monkeypatch
):
    device, lags = WatchedDevice(monkeypatch), []
    settings = {"accumulate": accumulate, "batch_size": 4 // accumulate, "fused": is_fused}
    harms = HARMS | {27: NAN_OUTPUT}
    run = job(adapter, tmp_path, *guards_that_only_skip(), harms=harms, **settings).build()
    device.on_wait = lambda event: lags.append(device.recorded - event.order)
    with device.reads:
        run.run()
    assert skips(run) == SKIPS | {27: "loss"}
    assert device.reads.count == waits
    # Only the end of the run waits for the newest step.
    assert min(lags[:28]) > 0


@pytest.mark.parametrize("is_fused", [False, True])
def test_skips_beside_a_scalers_own(adapter, is_fused, tmp_path, monkeypatch):
    def run(name, *callbacks, harms):
        made = job(adapter, tmp_path / name, *callbacks, harms=harms, fused=is_fused)
        return with_scaler(made, init_scale=4.0, growth_interval=7).run()

    class Changes(sm.Callback):
        def on_step_begin(self, run):
            self.before = copy.deepcopy(run.model.state_dict())

        def on_step_close(self, run):
            weights = run.model.named_parameters()
            if all(torch.equal(weight, self.before[name]) for name, weight in weights):
                unchanged.append(run.step + 1)

    unchanged, harms = [], {18: SPIKE, 20: OVERFLOW, 22: HIGH_LOSS, 24: NAN_OUTPUT}
    waiting = run("waiting", *guards(), Changes(), harms=harms)
    assert unchanged == list(harms)
    SimulatedQueue().install(monkeypatch)
    late = run("late", *guards(), harms=harms)
    assert skips(late) == skips(waiting) == {18: "spike", 22: "spike", 24: "loss"}
    assert same_weights(late.model, waiting.model)
    assert late.scaler.state_dict() == waiting.scaler.state_dict()
    assert late.column("lr") == waiting.column("lr")
    guarded = run("guarded", *guards(), harms={20: OVERFLOW})
    assert same_weights(guarded.model, run("plain", harms={20: OVERFLOW}).model)


def test_fused_and_waiting_updates_count_the_same_steps(tmp_path, monkeypatch):
    def counts(name):
        run = job("loop", tmp_path / name, sm.SpikeGuard(), harms=HARMS)
        run.optimizer = lambda model: optimizers.append(adamw(True)(model)) or optimizers[-1]
        run.run()
        assert not hasattr(optimizers[-1], "found_inf")
        return {int(state["step"]) for state in optimizers[-1].state.values()}, run.column("lr")

    optimizers = []
    waiting = counts("waiting")
    SimulatedQueue().install(monkeypatch)
    assert counts("late") == waiting
    assert waiting[0] == {30 - len(HARMS)}


def test_a_resume_inside_a_burst_is_the_unbroken_run(adapter, fused, tmp_path):
    def attempt(name):
        callbacks = sm.SpikeGuard(max_skips=6), sm.Checkpoint(every_steps=20, keep_last=None)
        harms = dict.fromkeys(range(18, 29), SPIKE)
        return job(adapter, tmp_path / name, *callbacks, harms=harms, fused=fused)

    whole, resumed = attempt("whole").run(), attempt("resumed")
    shutil.copytree(whole.directory, resumed.directory)
    resumed.resume = str(path_of(resumed, 20))
    before = len(resumed.events("skip"))
    resumed.run()
    assert same_weights(resumed.model, whole.model)
    assert record_of(resumed.run_dir) == record_of(whole.run_dir)
    repeated = [event["step"] for event in resumed.events("skip")[before:]]
    assert repeated == [step for step in skips(whole) if step > 20] != []


def on_two_ranks(kind, directory, *callbacks, harms):
    # Lightning removes it from the environment after a fit.
    os.environ["WORLD_SIZE"] = "2"
    run = job(kind, directory, *callbacks, harms=harms, steps=26, batch_size=2, clip=1.0)
    if kind == "lightning":
        sampler = torch.utils.data.DistributedSampler(run.data, shuffle=False)
        run.loader = lambda data, shuffle: DataLoader(data, 2, sampler=sampler)
    return {name: weight.detach() for name, weight in run.run().model.named_parameters()}


@pytest.mark.slow
def test_a_spike_on_one_rank_is_skipped_on_both(adapter, tmp_path, monkeypatch):
    def on_rank(rank):
        waiting = on_two_ranks(adapter, tmp_path / "waiting", *guards(), harms=HARMS)
        SimulatedQueue(seed=rank).install(monkeypatch)
        return waiting, on_two_ranks(adapter, tmp_path / "late", *guards(), harms=HARMS)

    (first, *others), second = on_ranks(on_rank)
    assert all(same_weights(first, each) for each in (*others, *second))
    assert skips(job(adapter, tmp_path / "late")) == SKIPS
    assert skips(job(adapter, tmp_path / "waiting")) == SKIPS


@pytest.mark.slow
def test_two_ranks_without_a_spike_are_unchanged_and_do_not_wait(adapter, tmp_path, monkeypatch):
    def on_rank(rank):
        device = WatchedDevice(monkeypatch, seed=rank)
        with device.reads:
            plain = on_two_ranks(adapter, tmp_path / "plain", harms={})
            usual = device.reads.count
            guarded = on_two_ranks(adapter, tmp_path / "guarded", *guards(), harms={})
        return same_weights(guarded, plain), device.reads.count - 2 * usual

    assert on_ranks(on_rank) == [(True, 0)] * 2


@pytest.mark.slow
def test_sharded_weights_obey_the_flag(tmp_path, monkeypatch):
    def train(name, rank, *callbacks, by_hand=()):
        run = job("loop", tmp_path / name, harms=HARMS)
        model = fully_shard(run.model, mesh=init_device_mesh("cpu", (2,)))
        optimizer = adamw(True)(model)
        with Loop(model, optimizer, *callbacks, run_dir=run.run_dir) as loop:
            for step, batch in enumerate(loop.batches(DataLoader(run.data[rank::2], 2)), 1):
                loop.backward(model(**batch)["loss"])
                if step in by_hand:
                    optimizer.zero_grad()
                optimizer.step()
                optimizer.zero_grad()
        return {name: weight.full_tensor() for name, weight in model.named_parameters()}

    def on_rank(rank):
        SimulatedQueue(seed=rank).install(monkeypatch)
        return same_weights(train("late", rank, *guards()), train("hand", rank, by_hand=HARMS))

    assert on_ranks(on_rank) == [True, True]
    assert skips(job("loop", tmp_path / "late")) == SKIPS


def constant(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)


def two_optimizers(model, fused):
    first, *rest = model.parameters()
    return [torch.optim.AdamW(part, 0.003, fused=fused) for part in (rest[2:], [first, *rest[:2]])]


@pytest.mark.parametrize(("is_fused", "waits"), [(True, 0), (False, 30)])
def test_optimizers_that_share_a_backward_pass_skip_together(
    is_fused, waits, tmp_path, monkeypatch
):
    """The gradient of step 25 is high only for the second."""
    device, run = WatchedDevice(monkeypatch), job("loop", tmp_path, harms=HARMS, fused=is_fused)
    optimizers = two_optimizers(run.model, is_fused)
    callbacks = guards_that_only_skip()
    with device.reads, Loop(run.model, optimizers, *callbacks, run_dir=run.run_dir) as loop:
        for batch in loop.batches(run.loader(run.data)):
            loop.backward(run.model(**batch)["loss"])
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert device.reads.count == waits
    assert skips(run) == SKIPS
    run.scheduler = constant
    assert_as_by_hand(run, HARMS)


def test_an_update_that_came_before_the_spike_is_not_called_skipped(fused, tmp_path):
    run = job("loop", tmp_path, harms={25: HIGH_NORM})
    optimizers = two_optimizers(run.model, fused)
    with Loop(run.model, optimizers, sm.SpikeGuard(), run_dir=run.run_dir) as loop:
        for batch in loop.batches(run.loader(run.data)):
            for optimizer in optimizers:
                run.model.zero_grad()
                loop.backward(run.model(**batch)["loss"])
                optimizer.step()
    assert [(e["step"], e["skipped"], e["updates"]) for e in run.events("skip")] == [(25, 1, 2)]
    assert ["could not skip all" in text for text in warnings_of(run)] == [True]


def test_manual_optimization_is_judged_by_its_gradients(fused, tmp_path):
    class Manual(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = run.model, False

        def training_step(self, batch):
            self.manual_backward(loss := self.model(**batch)["loss"])
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            return loss

        def configure_optimizers(self):
            return two_optimizers(self.model, fused)

    run = job("lightning", tmp_path, harms=HARMS, fused=fused)
    monitor = Monitor(sm.SpikeGuard(), run_dir=run.run_dir)
    lightning_trainer(tmp_path, [monitor], max_epochs=1).fit(Manual(), run.loader(run.data))
    assert list(skips(run)) == [18, 19, 25]
    assert ["could not skip all" in text for text in warnings_of(run)] == [True]
    run.scheduler = constant
    assert_as_by_hand(run, [18, 19, 25])


@pytest.mark.parametrize("backend", ["accelerate", "fabric"])
def test_the_flag_passes_through_a_backends_optimizer(backend, tmp_path, monkeypatch):
    device, run = WatchedDevice(monkeypatch), job("loop", tmp_path, harms=HARMS)
    if backend == "fabric":
        backend = Fabric(accelerator="cpu")
        model, optimizer = backend.setup(run.model, run.make_optimizer())
    else:
        backend = Accelerator(cpu=True)
        model, optimizer = backend.prepare(run.model, run.make_optimizer())
    callbacks = guards_that_only_skip()
    with (
        device.reads,
        Loop(model, optimizer, *callbacks, backend=backend, run_dir=run.run_dir) as loop,
    ):
        for batch in loop.batches(run.loader(run.data)):
            loop.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    assert device.reads.count == 0
    run.scheduler = constant
    assert_as_by_hand(run, HARMS)


def test_a_loop_that_shows_no_loss_is_told(tmp_path):
    run = job("loop", tmp_path, steps=2)
    optimizer = run.make_optimizer()
    with Loop(run.model, optimizer, sm.SpikeGuard(), run_dir=run.run_dir) as loop:
        for batch in loop.batches(run.loader(run.data)):
            run.model(**batch)["loss"].backward()
            optimizer.step()
    assert sum("SpikeGuard has nothing to check" in text for text in warnings_of(run)) == 1


def test_it_comes_from_a_config_and_survives_a_pickle_and_a_second_fit(tmp_path):
    (tmp_path / "config.yaml").write_text("callbacks:\n  - SpikeGuard: {max_skips: 40}")
    monitor = Monitor(config=tmp_path / "config.yaml")
    (guard,) = (each for each in monitor.callbacks if isinstance(each, sm.SpikeGuard))
    for name in ("first", "pickled"):
        assert (guard.action, guard.max_skips) == ("skip", 40)
        for attempt in "ab":
            assert skips(job("loop", tmp_path / name / attempt, guard, harms=HARMS).run()) == SKIPS
        guard = pickle.loads(pickle.dumps(guard))


def test_bad_arguments():
    with pytest.raises(ValueError, match="action must be"):
        sm.SpikeGuard("raise")
    with pytest.raises(ValueError, match="max_skips"):
        sm.SpikeGuard(max_skips=0)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_fused_optimizer_on_a_gpu_skips_without_a_wait(precision, tmp_path):
    def run(name, *callbacks, fused):
        made = job("loop", tmp_path / name, *callbacks, harms=HARMS, fused=fused, device="cuda")
        made.data = [{name: value.cuda() for name, value in each.items()} for each in made.data]
        made.precision = precision
        return made.run()

    late = run("late", NoWaits(first_step=10), *guards(), fused=True)
    waiting = run("waiting", *guards(), fused=False)
    assert {18, 19, 22} <= skips(late).keys() == skips(waiting).keys()
    torch.testing.assert_close(
        late.model.state_dict(), waiting.model.state_dict(), atol=1e-2, rtol=0
    )
