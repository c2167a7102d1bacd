"""The engine on its own, driven by a script against the simulated device."""

import itertools
import math
import tempfile
import time
import tracemalloc
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stepmeter as sm
from stepmeter.checkpoint.resume import resume
from stepmeter.engine.counting import Counting
from stepmeter.engine.engine import Engine
from stepmeter.engine.plan import Plan
from stepmeter.records.types import Part
from support.simulated_device import SimulatedQueue
from support.trainers import read_csv


class Script:
    """The least that an adapter does."""

    wants_to_stop = stopped_early = False
    state = None

    def __init__(self, directory, callbacks, queue):
        model = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(model.parameters(), 0.1)
        plan = Plan(
            trainer="script",
            model=model,
            optimizers=[self.optimizer],
            device=torch.device("cpu"),
            run_dir=Path(directory),
            began=time.perf_counter(),
            validates=True,
        )
        self.engine = Engine(plan, self, callbacks, Counting(), "silent", queue)
        resume(self.engine)
        self.engine.begin_epoch(1)

    def stop(self):
        pass

    def hand_over_rates(self, replace_scheduler):
        pass

    def step(self, losses, validation=None):
        engine = self.engine
        for loss in losses:
            engine.recorder.begin_step()
            engine.recorder.begin_batch(
                {"input_ids": torch.ones(2, 3), "attention_mask": torch.eye(2, 3)}
            )
            engine.recorder.add_loss(torch.tensor(loss))
            engine.recorder.scalars.record("x", torch.tensor(loss))
            engine.recorder.enter(Part.BACKWARD)
        engine.recorder.before_update(self.optimizer, torch.tensor(2.0))
        engine.recorder.after_update(self.optimizer)
        engine.recorder.end_step()
        if validation is not None:
            engine.begin_validation()
            engine.recorder.scalars.record("y", torch.tensor(validation))
            engine.end_validation({"val_loss": validation})
        engine.after_batch(epoch_ends_next=False)


class StopAbove(sm.Callback):
    def on_step_end(self, step):
        if step.loss > 8:
            self.run.request_stop()


LOSSES = st.lists(st.sampled_from([0.5, 1.0, 2.0, 3.0, 9.0, math.nan]), min_size=1, max_size=3)
STEPS = st.lists(st.tuples(LOSSES, st.none() | st.integers(1, 4)), min_size=1, max_size=20)


def outcome(steps, queue):
    plateau = sm.LearningRateScheduler(sm.schedules.ReduceOnPlateau(patience=0))
    callbacks = [sm.CsvLogger(), StopAbove(), sm.EarlyStopping(patience=3), plateau]
    with tempfile.TemporaryDirectory() as directory:
        script = Script(directory, callbacks, queue)
        for step in itertools.takewhile(lambda _: not script.engine.is_over, steps):
            script.step(*step)
        script.engine.finish()
        columns = ("step", "loss", "lr", "grad_norm", "batch_size", "units")
        rows = [[str(row[name]) for name in columns] for row in read_csv(f"{directory}/steps.csv")]
        return rows, Path(directory, "metrics.csv").read_text()


@settings(max_examples=60)
@given(STEPS, st.integers(0, 99), st.floats(0, 0.9))
def test_the_devices_delays_never_change_a_row_or_a_decision(steps, seed, eagerness):
    rows, metrics = outcome(steps, SimulatedQueue(seed, eagerness))
    assert (rows, metrics) == outcome(steps, SimulatedQueue(eagerness=1))
    assert [row[1] for row in rows] == [str(sum(ls) / len(ls)) for ls, _ in steps[: len(rows)]]
    at_once, _ = outcome(steps, None)
    assert rows[: len(at_once)] == at_once
    assert len(rows) - len(at_once) <= 2


@pytest.mark.parametrize(("queue", "lag"), [(None, 0), (SimulatedQueue(eagerness=1), 2)])
def test_the_lag_is_fixed_even_when_the_device_is_ahead(queue, lag, tmp_path):
    class Lags(sm.Callback):
        def on_step_end(self, step):
            lags.append(self.run.step - step.step)

    lags = []
    script = Script(tmp_path, [Lags()], queue)
    for _ in range(10):
        script.step([1.0])
    assert lags == [lag] * (10 - lag)


def test_it_never_waits_for_the_two_newest_steps(tmp_path):
    queue, ends, waited = SimulatedQueue(eagerness=0), [], []
    queue.on_wait = lambda event: waited.append(event.order)
    script = Script(tmp_path, [sm.CsvLogger()], queue)
    for _ in range(10):
        script.step([1.0, 2.0])
        ends.append(queue.recorded)
        assert waited == ends[:-2]


def test_events_slots_and_memory_are_reused(tmp_path):
    queue = SimulatedQueue()
    script = Script(tmp_path, [sm.CsvLogger(), sm.Summary(), StopAbove()], queue)

    def after(steps):
        for _ in range(steps):
            script.step([1.0])
        script.engine.recorder.drain()
        return queue.events_made, queue.slots_made, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = after(300), after(5000)
    finally:
        tracemalloc.stop()
    assert early[:2] == late[:2]
    assert late[2] - early[2] < 20 * 5000


def test_hundreds_of_names_outgrow_a_slot_safely(tmp_path):
    script = Script(tmp_path, [sm.CsvLogger()], SimulatedQueue())
    for step in range(1, 6):
        script.engine.recorder.begin_step()
        for index in range(100 * step):
            script.engine.recorder.scalars.record(f"n{index}", torch.tensor(step * index))
        script.step([1.0])
    script.engine.finish()
    rows = [row for row in read_csv(tmp_path / "metrics.csv") if row["name"] != "x"]
    assert [row["value"] for row in rows] == [s * i for s in range(1, 6) for i in range(100 * s)]


@pytest.mark.parametrize(("name", "value"), [("x", torch.ones(2)), ("x", "1"), ("", 1), (3, 1)])
def test_a_bad_scalar_is_refused(name, value, tmp_path):
    with pytest.raises(TypeError, match=r"one number|non-empty string"):
        Script(tmp_path, [], None).engine.recorder.scalars.record(name, value)
