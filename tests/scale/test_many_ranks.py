import os
import pickle
import signal
import sys
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from pytest import approx

import stepmeter as sm
from stepmeter.engine import recorder
from stepmeter.loop import Loop
from support.processes import on_ranks, start_ranks
from support.toy import Toy, sentences
from support.trainers import Job

pytestmark = pytest.mark.slow


def test_four_ranks_keep_one_log_across_a_kill(adapter, tmp_path):
    def job(directory, kill_at=None):
        def tamper(model, loss):
            if model.step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            return loss

        saving = sm.Checkpoint(every_steps=2, asynchronous=False)
        settings = {"data": sentences(96), "shuffle": True, "model": Toy(tamper)}
        resume = sm.latest_checkpoint(directory / "run")
        dist.barrier()
        return Job(adapter, directory, (saving,), resume=resume, **settings).run().truth

    steps = list(zip(*on_ranks(lambda rank: job(tmp_path / "whole"), 4), strict=True))
    for child in start_ranks(lambda rank: job(tmp_path, kill_at=4), tmp_path / "store", 4):
        assert child.wait() != 0
    assert [len(truth) for truth in on_ranks(lambda rank: job(tmp_path), 4)] == [4] * 4

    resumed = Job(adapter, tmp_path)
    assert resumed.column("loss") == approx([sum(s.loss for s in ranks) / 4 for ranks in steps])
    assert resumed.column("units") == [sum(s.units for s in ranks) for ranks in steps]
    assert resumed.column("batch_size") == [16] * 6


class SimulatedGroup:
    """Rank 0's view of many ranks that all do as it does. It counts the bytes that it handles."""

    def __init__(self, world_size, monkeypatch):
        self.traffic = Counter()
        self._world_size = world_size
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        monkeypatch.setattr(dist, "get_backend_config", lambda: "cpu:gloo")
        monkeypatch.setattr(dist, "get_rank", lambda: 0)
        monkeypatch.setattr(dist, "get_world_size", lambda: world_size)
        for name in ("all_reduce", "all_gather_object", "broadcast_object_list"):
            monkeypatch.setattr(dist, name, getattr(self, name))

    def all_reduce(self, tensor, async_op):
        self.traffic.update(collectives=1, bytes=tensor.nbytes)
        tensor *= self._world_size
        return self

    def all_gather_object(self, values, value):
        self.traffic.update(collectives=1, bytes=len(pickle.dumps(value)) * self._world_size)

    def broadcast_object_list(self, values, src):
        self.traffic.update(collectives=1, bytes=len(pickle.dumps(values)))

    def wait(self):
        pass

    def is_completed(self):
        return True


def cost_of_a_step(world_size, directory, monkeypatch):
    """Function calls, collectives and bytes, over one whole interval between gathers."""
    group, calls = SimulatedGroup(world_size, monkeypatch), Counter()
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    interval, batch = max(200, 8 * world_size), torch.ones(2, 1)

    def count(frame, event, argument):
        calls[event] += "stepmeter" in frame.f_code.co_filename

    with Loop(model, optimizer, run_dir=directory, verbosity="silent") as loop:
        for _ in loop.batches([batch] * (interval + 31)):
            if loop.engine.run.step == 30:
                group.traffic.clear()
                sys.setprofile(count)
            elif loop.engine.run.step == 30 + interval:
                sys.setprofile(None)
                cost = {"calls": calls["call"] + calls["c_call"], **group.traffic}
            loop.backward(model(batch).sum())
            optimizer.step()
    assert set(Job("loop", directory.parent).column("batch_size")) == {2 * world_size}
    return {name: amount / interval for name, amount in cost.items()}


def test_a_ranks_work_and_traffic_for_each_step_stay_flat_up_to_1024_ranks(tmp_path, monkeypatch):
    # What is paced by the clock runs in every step, so that the machine's speed does not count.
    monkeypatch.setattr(recorder, "_REFRESH_SECONDS", 0)
    monkeypatch.setattr(recorder, "_FLUSH_SECONDS", 0)
    # Nor does a step that the machine happens to hold up lead to a gather.
    monkeypatch.setattr("stepmeter.records.stalls.LEAST_LOST_MS", float("inf"))
    costs = {n: cost_of_a_step(n, tmp_path / str(n) / "run", monkeypatch) for n in (2, 32, 1024)}
    for cost in costs.values():
        assert cost["calls"] == approx(costs[2]["calls"], rel=0.1)
        assert cost["collectives"] == approx(1, abs=0.02)
        assert cost["bytes"] < 120
    assert costs[1024]["bytes"] == approx(costs[32]["bytes"], rel=0.01)
