"""For how long a real job may stand still. The tests pass the time in, where they stand."""

import faulthandler
import io
import itertools
import math
import pdb
import pickle
import sys
import threading
from concurrent.futures import Future
from unittest.mock import Mock

import pytest
import torch
from transformers.utils.hub import PushInProgress

import stepmeter as sm
from stepmeter.callbacks import stacks
from stepmeter.callbacks.watchdog import gil, stack_text, watcher
from stepmeter.lightning import Monitor
from stepmeter.loop import Loop
from stepmeter.records.types import Part
from support.processes import wait_until
from support.toy import Toy, sentences
from support.trainers import train

TICK = 5
FIRST_TIME, HOUR, NEVER = 1200, 3600, None


@pytest.fixture(autouse=True)
def _only_the_tests_ticks(monkeypatch):
    monkeypatch.setattr(watcher.Watcher, "_look", lambda self: None)
    monkeypatch.setattr(gil, "IS_SUPPORTED", False)


def stand_still(watchdog, seconds):
    """Whether it is a hang by then."""
    timer = watchdog._watcher.timer
    timer.tick(0)
    for _ in range(seconds // TICK):
        timer.tick(TICK)
    return timer.is_overdue


def limit_here(watchdog, tick=TICK):
    """The seconds until a hang is found. The run then goes on as if none had passed."""
    timer = watchdog._watcher.timer
    timer.tick(0)
    found = NEVER
    for seconds in range(tick, 2 * HOUR, tick):
        timer.tick(tick)
        if timer.is_overdue:
            found = seconds
            break
    timer.standstill.seconds = 0
    return found


def one_loop(tmp_path, watchdog):
    model = torch.nn.Linear(1, 1)
    loop = Loop(model, optimizer := torch.optim.SGD(model.parameters()), watchdog, run_dir=tmp_path)

    def step(batch):
        loop.backward(model(batch).sum())
        optimizer.step()

    return loop, step


def limits_in_step_4(tmp_path, watchdog, work):
    model = Toy(lambda model, loss: (model.step == 4 and work()) or loss)
    train("loop", tmp_path, watchdog, model=model)


def test_each_first_time_is_allowed_long_and_later_ones_what_they_took(adapter, tmp_path):
    watchdog, limits = sm.Watchdog(), {}

    def note(kind):
        limits.setdefault(kind, []).append(limit_here(watchdog))

    def tamper(model, loss):
        note("forward" if model.training else "validation")
        if not model.training and len(limits["validation"]) == 1:
            assert not stand_still(watchdog, 100)
        return loss

    class Saves(sm.Callback):
        def on_checkpoint(self, decision):
            note("save")

        def on_epoch_end(self, epoch):
            note("epoch's end")

    saving = sm.Checkpoint(asynchronous=False)
    data = {"data": sentences(8), "val_data": sentences(4), "epochs": 3}
    train(adapter, tmp_path, watchdog, Saves(), saving, model=Toy(tamper), **data)
    assert limits["forward"] == [FIRST_TIME, 20, 20, 20, 20, 20]
    assert limits["validation"] == [FIRST_TIME, 500, 500]
    assert limits["save"][:3] == [FIRST_TIME, 20, 20]
    assert limits["epoch's end"] == [FIRST_TIME, 60, FIRST_TIME]


def test_a_part_is_allowed_five_times_its_longest_and_the_first_step_is_forgotten(tmp_path):
    watchdog, limits, seconds = sm.Watchdog(), [], iter([300, 0, 0, 15, 0])

    def tamper(model, loss):
        limits.append(limit_here(watchdog))
        assert not stand_still(watchdog, next(seconds))
        return loss

    train("loop", tmp_path, watchdog, model=Toy(tamper))
    assert limits == [FIRST_TIME, 1500, 20, 20, 75]


def test_a_slow_first_batch_of_an_epoch_is_no_hang(adapter, tmp_path):
    watchdog, overdue, fetched = sm.Watchdog(), [], itertools.count()

    def collate(samples):
        if next(fetched) % 3 == 0 and watchdog._watcher is not None:
            overdue.append(stand_still(watchdog, 200))
        return torch.utils.data.default_collate(samples)

    train(adapter, tmp_path, watchdog, data=sentences(12), epochs=3, collate=collate)
    assert overdue[-2:] == [False, False]


def test_a_generation_is_learned_apart_from_the_passes(tmp_path):
    watchdog, limits = sm.Watchdog(), []
    loop, step = one_loop(tmp_path, watchdog)
    with loop:
        for number, batch in enumerate(loop.batches(torch.ones(6, 1))):
            if number % 4 == 0:
                loop.engine.recorder.enter(Part.GENERATION)
                limits.append(limit_here(watchdog))
                assert not stand_still(watchdog, 200)
            step(batch)
    assert limits == [FIRST_TIME, 1000]


def test_seconds_is_the_limit_for_everything(tmp_path):
    watchdog, limits = sm.Watchdog("1m"), []
    model = Toy(lambda model, loss: limits.append(limit_here(watchdog)) or loss)
    train("loop", tmp_path, watchdog, model=model, val_data=sentences(4))
    assert set(limits) == {60}


@pytest.mark.parametrize("seconds", [None, 20])
def test_a_compilation_has_an_hour(seconds, tmp_path):
    watchdog, limits = sm.Watchdog(seconds), []

    def backend(graph, inputs):
        limits.append(limit_here(watchdog, tick=100))
        return graph

    def work():
        torch._dynamo.reset()
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))

    limits_in_step_4(tmp_path, watchdog, work)
    assert limits == [HOUR]


def test_a_push_to_the_hub_has_an_hour(tmp_path):
    watchdog, limits, upload = sm.Watchdog(20), [], Future()

    def upload_slowly():
        thread = threading.main_thread().ident
        wait_until(lambda: stacks.passes_through(stacks.thread_stack(thread), "utils/hub.py"))
        limits.append(limit_here(watchdog, tick=100))
        upload.set_result(None)

    def work():
        threading.Thread(target=upload_slowly).start()
        PushInProgress([upload]).wait_until_done()

    limits_in_step_4(tmp_path, watchdog, work)
    assert limits == [HOUR]


def test_a_breakpoint_is_no_hang(tmp_path):
    watchdog, limits = sm.Watchdog(20), []

    class Keyboard(io.StringIO):
        def readline(self):
            limits.append(limit_here(watchdog, tick=100))
            return "continue\n"

    def work():
        pdb.Pdb(stdin=Keyboard(), stdout=io.StringIO(), nosigint=True, readrc=False).set_trace()

    limits_in_step_4(tmp_path, watchdog, work)
    assert limits == [NEVER]


@pytest.mark.parametrize("work", ["runs", "writes", "polls"])
def test_long_work_of_the_scripts_own_is_told_from_polling(work, tmp_path):
    if work == "writes" and sys.platform != "linux":
        pytest.skip("only Linux counts the bytes")
    watchdog, overdue = sm.Watchdog(), []

    def for_a_minute():
        timer = watchdog._watcher.timer
        for second in range(60):
            (tmp_path / "samples").write_bytes(bytes(1 << 20 if work == "writes" else 1))
            line = second % (6 if work == "runs" else 2)
            exec(compile("\n" * line + "timer.tick(1)", "script.py", "exec"), {"timer": timer})
        overdue.append(timer.is_overdue)

    limits_in_step_4(tmp_path, watchdog, for_a_minute)
    assert overdue == [work == "polls"]


def test_a_loop_that_was_broken_out_of_is_idle(tmp_path):
    loop, step = one_loop(tmp_path, watchdog := sm.Watchdog(20))
    with loop:
        for batch in loop.batches(torch.ones(6, 1)):
            step(batch)
            break
        assert limit_here(watchdog, tick=100) is NEVER
        watchdog._watcher._gil = process = Mock()
        watchdog._watcher.beat()
        assert process.beat.call_args.args[0] == math.inf


def test_a_loop_is_idle_between_a_notebooks_cells(tmp_path, monkeypatch):
    loop, step = one_loop(tmp_path, watchdog := sm.Watchdog(20))
    limits, names = [], vars(sys.modules["__main__"])
    own = {"loop": loop, "step": step, "data": torch.ones(6, 1)}
    own["look"] = lambda: limits.append(limit_here(watchdog, tick=100))

    def kernel():
        exec("batches = loop.__enter__().batches(data); step(next(batches)); look()", names, own)
        own["look"]()
        exec("look()", names, own)
        loop.__exit__(None, None, None)

    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    (thread := threading.Thread(target=kernel)).start()
    thread.join()
    assert limits == [100, NEVER, NEVER]


def test_a_step_runs_none_of_its_code(tmp_path):
    loop, step = one_loop(tmp_path, sm.Watchdog())
    files = set()
    with loop:
        for number, batch in enumerate(loop.batches(torch.ones(9, 1))):
            step(batch)
            if number == 3:
                sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
            elif number == 7:
                sys.setprofile(None)
    assert any("recorder.py" in file for file in files)
    # An event, such as a breakdown of the step's time, is shown to it.
    assert {file.rpartition("/")[2] for file in files if "r/callbacks/watchdog" in file} <= {
        "callback.py"
    }


def test_faulthandlers_dump_reads_like_the_live_stack(tmp_path):
    with (tmp_path / "dump").open("w+") as file:
        _, live = faulthandler.dump_traceback(file), stacks.thread_stack(threading.get_ident())
        file.seek(0)
        dumped = stack_text.parse_dump(file.read())[threading.get_ident()]
    assert [line[1:] for line in dumped[:5]] == [line[1:] for line in live[1:6]]


def test_it_comes_from_a_config_and_pickles(tmp_path):
    (config := tmp_path / "a.yaml").write_text(
        "callbacks:\n- Watchdog: {seconds: 5m, action: exit}"
    )
    (found,) = (c for c in Monitor(config=config).callbacks if isinstance(c, sm.Watchdog))
    assert vars(pickle.loads(pickle.dumps(found))) == {"seconds": 300, "action": "exit"}


@pytest.mark.parametrize(
    "options", [{"seconds": 0}, {"seconds": "soon"}, {"seconds": True}, {"action": "kill"}]
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        sm.Watchdog(**options)
