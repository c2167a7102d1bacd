"""`NanGuard` with a fused optimizer, where a fault reaches the host two steps late."""

import itertools

import pytest
import torch

import stepmeter as sm
from support import trainers
from support.processes import on_ranks
from support.resuming import At, steps_in
from support.simulated_device import SimulatedQueue
from support.skips import (
    NAN_GRADIENT,
    NAN_OUTPUT,
    OVERFLOW,
    SAMPLES,
    WatchedDevice,
    assert_as_by_hand,
    harmed,
    job,
    skips,
    with_scaler,
)
from support.toy import same_weights


@pytest.fixture(autouse=True)
def _device(monkeypatch):
    SimulatedQueue().install(monkeypatch)


@pytest.mark.parametrize("step", [1, 4, 7, 8])
def test_the_error_is_late_and_the_weights_are_from_before(adapter, step, tmp_path):
    run = job(adapter, tmp_path, sm.NanGuard(), steps=8, harms={step: NAN_OUTPUT})
    place = rf"loss is not finite at step {step} on rank 0: the output of \S*hidden "
    with pytest.raises(sm.NonFiniteError, match=place):
        run.run()
    assert_as_by_hand(run, range(step, 9))
    later = range(step + 1, min(step + 2, 8) + 1)
    assert skips(run) == {step: "loss"} | dict.fromkeys(later, "error")
    assert run.events("end")[0]["cause"] == "failed"
    batch = torch.load(run.run_dir / f"non-finite-step-{step}-rank-0.pt")
    assert torch.equal(batch["input_ids"][-1], run.data[step * SAMPLES - 1]["input_ids"])


def test_a_backward_fault_is_named_in_a_module_that_logs(tmp_path, monkeypatch):
    def training_step(module, batch, index):
        module.log("train_loss", loss := module.model(**batch)["loss"])
        return loss

    monkeypatch.setattr(trainers.Module, "training_step", training_step)
    run = job("lightning", tmp_path, sm.NanGuard(), steps=8, harms={3: NAN_GRADIENT})
    with pytest.raises(sm.NonFiniteError, match=r"step 3 on rank 0: the gradient in \S*hidden "):
        run.run()


@pytest.mark.parametrize("every", [1, 4, 9])
def test_no_checkpoint_passes_over_a_fault(adapter, every, tmp_path):
    saving = sm.Checkpoint(every_steps=every, keep_last=None)
    run = job(adapter, tmp_path, sm.NanGuard(), saving, steps=8, harms={3: NAN_OUTPUT})
    with pytest.raises(sm.NonFiniteError, match="step 3 on rank 0: the output of"):
        run.run()
    assert steps_in(run.run_dir) == ([1, 2] if every == 1 else [])


def test_no_validation_passes_over_a_fault(adapter, tmp_path):
    settings = {"val_data": harmed(1, {}), "val_every_steps": 2, "harms": {3: NAN_GRADIENT}}
    run = job(adapter, tmp_path, sm.NanGuard(), steps=8, **settings)
    with pytest.raises(sm.NonFiniteError, match="step 3 on rank 0: the gradient in"):
        run.run()
    assert [event["step"] for event in run.events("validation")] == [2]
    assert_as_by_hand(run, (), steps=2)


def test_a_loaders_error_saves_nothing_while_a_fault_is_in_flight(tmp_path, capsys):
    def collate(samples):
        if next(fetches) == 6:
            raise OSError("the disk has gone")
        return torch.utils.data.default_collate(samples)

    fetches = itertools.count(1)
    callbacks = sm.NanGuard(), sm.Checkpoint(every_steps=2, keep_last=None)
    run = job("loop", tmp_path, *callbacks, steps=8, harms={5: NAN_OUTPUT}, collate=collate)
    with pytest.raises(OSError, match="the disk has gone"):
        run.run()
    assert steps_in(run.run_dir) == [2, 4]
    assert "not finite at step 5. The update was not applied." in capsys.readouterr().err


@pytest.mark.parametrize("max_skips", [1, 2, 4])
@pytest.mark.parametrize("pattern", ["x.x.x...", "xx.xx.x.", "x.xxx...", ".xxxx.x.", "x.xxxxx."])
def test_the_limit_of_skips_in_a_row_holds_to_the_step(max_skips, pattern, tmp_path):
    bad = [step for step, mark in enumerate(pattern, 1) if mark == "x"]
    start = pattern.find("x" * (max_skips + 1))
    guard = sm.NanGuard("skip", max_skips)
    run = job("loop", tmp_path, guard, steps=8, harms=dict.fromkeys(bad, NAN_OUTPUT))
    if start < 0:
        assert list(skips(run.run())) == bad
    else:
        last = start + max_skips + 1
        with pytest.raises(sm.NonFiniteError, match=rf"step {last} on rank 0, after .* output of"):
            run.run()
        bad += range(last, 9)
    assert_as_by_hand(run, bad)


def test_an_overflow_is_a_fault_once_the_scale_is_one(adapter, tmp_path):
    run = job(adapter, tmp_path, sm.NanGuard(), steps=8, harms={2: OVERFLOW, 4: NAN_GRADIENT})
    with pytest.raises(sm.NonFiniteError, match="gradient is not finite at step 4"):
        with_scaler(run, init_scale=2.0).run()


def test_fused_sgd_waits_only_until_it_has_its_momentum(tmp_path, monkeypatch):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True)

    device, harms = WatchedDevice(monkeypatch), {1: NAN_OUTPUT, 4: NAN_OUTPUT}
    run = job("loop", tmp_path, sm.NanGuard("skip"), steps=8, harms=harms, optimizer=sgd)
    with device.reads:
        run.run()
    assert device.reads.count == 2
    assert_as_by_hand(run, harms)


def test_a_subclass_of_a_fused_optimizer_is_not_trusted_with_the_flag(tmp_path):
    class Signed(torch.optim.AdamW):
        @torch.no_grad()
        def step(self, closure=None):
            for weight in self.param_groups[0]["params"]:
                if weight.grad is not None:
                    weight -= 0.01 * weight.grad.tanh()

    run = job("loop", tmp_path, sm.NanGuard("skip"), steps=4, harms={2: NAN_OUTPUT})
    run.optimizer = lambda model: Signed(model.parameters(), fused=True)
    assert_as_by_hand(run.run(), [2])


def test_a_fault_in_flight_is_heard_when_the_optimizer_ceases_to_be_fused(tmp_path):
    unfuse = At(4, lambda run: run.plan.optimizers[0].param_groups[0].update(fused=False))
    run = job("loop", tmp_path, sm.NanGuard(), unfuse, steps=8, harms={3: NAN_OUTPUT})
    with pytest.raises(sm.NonFiniteError, match="step 3"):
        run.run()
    assert_as_by_hand(run, (), steps=2)


def test_the_rank_is_named_on_both_ranks(adapter, tmp_path):
    def on_rank(rank):
        run = job(adapter, tmp_path, sm.NanGuard(), steps=12, batch_size=2)
        calls, hidden = itertools.count(1), run.model.hidden
        hidden.register_forward_hook(lambda *c: c[2] / (rank == 0 or next(calls) < 3))
        with pytest.raises(sm.NonFiniteError, match=r"step 3 on rank 1"):
            run.run()
        return {name: weight.detach() for name, weight in run.model.named_parameters()}

    first, second = on_ranks(on_rank)
    assert same_weights(first, second)
    assert all(weight.isfinite().all() for weight in first.values())
    assert (tmp_path / "run" / "non-finite-step-3-rank-1.pt").exists()
