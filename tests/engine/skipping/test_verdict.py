import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import stepmeter as sm
from stepmeter.engine.ranks import Ranks
from stepmeter.engine.skipping.statistics import RunningStatistics
from stepmeter.engine.skipping.verdict import DeviceChecks, Terms, device_values
from stepmeter.records.spikes import Limits, SpikeRule
from support.simulated_device import SimulatedQueue
from support.skips import Fragile, job, skips

_RANKS = Ranks(0, 1, torch.device("cpu"))


@given(st.lists(st.floats(), min_size=2, max_size=2), st.floats(-1e300), st.floats(0))
def test_the_device_and_the_host_agree(values, loss_limit, norm_limit):
    checks, limits = DeviceChecks(torch.tensor(values, dtype=float)), Limits(loss_limit, norm_limit)
    assert checks.is_spike(limits) == limits.are_exceeded(*values)
    assert checks.is_fault(None) == (not all(map(math.isfinite, values)))
    assert checks.is_fault(torch.tensor(2.0)) == (not math.isfinite(values[0]))


def test_terms_of_any_precision_and_place_are_added_in_float64():
    losses = [torch.tensor([2.0**30]), torch.tensor(1.0, dtype=torch.bfloat16)]
    terms = Terms(0.5, losses, 3.0, [torch.tensor(3.0, dtype=torch.float16), 4.0])
    values, _ = device_values(terms, SimulatedQueue(), _RANKS)
    assert values.tolist() == [(2**30 + 1.5) / 3, 5.0]


@pytest.mark.parametrize("fused", [False, True], ids=["cpu", "device"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_last_digit_of_a_row_decides(adapter, fused, accumulate, tmp_path, monkeypatch):
    """Each limit is the row's own value, or the float64 just below it."""

    def run(name):
        settings = {"accumulate": accumulate, "batch_size": 2, "fused": fused, "steps": 12}
        made = job(adapter, tmp_path / name, sm.SpikeGuard(), Rows(), **settings)
        # Without a learning rate, the rows do not depend on the skips.
        made.optimizer = lambda model: torch.optim.AdamW(model.parameters(), 0.0, fused=fused)
        return made.run()

    class Rows(sm.Callback):
        def on_step_end(self, step):
            rows.setdefault(step.step, [step.loss, step.grad_norm])

    def limits(rule, step, epoch):
        values = list(rows[step])
        if step % 3:
            values[step % 3 - 1] = math.nextafter(values[step % 3 - 1], 0)
        return Limits(*values)

    rows = {}
    if fused:
        SimulatedQueue().install(monkeypatch)
    run("first")
    monkeypatch.setattr(SpikeRule, "limits", limits)
    assert list(skips(run("second"))) == [step for step in rows if step % 3]


@pytest.mark.parametrize("flag", [None, True, False])
def test_statistics_go_back_without_spoiling_a_graph(flag):
    model = torch.nn.BatchNorm1d(2)
    statistics = RunningStatistics(model)
    statistics.save()
    loss = model(torch.tensor([[1.0, 2.0], [3.0, math.nan]])).sum()
    statistics.restore() if flag is None else statistics.restore_if(torch.tensor(flag))
    loss.backward()
    assert model.num_batches_tracked == (flag is False)
    assert model.running_mean.isnan().any() == (flag is False)


def test_both_guards_add_few_kernels_to_a_step(tmp_path, monkeypatch):
    class Kernels(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += last_step.is_on and not function.is_view
            return function(*args, **kwargs or {})

    class LastStep(sm.Callback):
        is_on = False

        def on_step_begin(self, run):
            self.is_on = run.step + 1 == 30

        def on_step_close(self, run):
            self.is_on = False

    def kernels(name, *guards):
        model = Fragile()
        model.head = model.head[1]
        with Kernels() as mode:
            job("loop", tmp_path / name, last_step, *guards, model=model).run()
        return mode.count

    SimulatedQueue().install(monkeypatch)
    monkeypatch.setattr("stepmeter.engine.gradients._FEW_TENSORS", 0)
    last_step = LastStep()
    skipping = kernels("skipping", sm.SpikeGuard(max_files=0), sm.NanGuard())
    # Three of them simulate the one copy to the host.
    assert 0 < skipping - kernels("plain") <= 16
    # Each target's loss is kept in case the step turns out to be a spike.
    assert 0 < kernels("saving", sm.SpikeGuard(), sm.NanGuard()) - skipping <= 3
