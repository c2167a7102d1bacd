"""What a callback sees of a run, and what it can do with it."""

import pytest

import stepmeter as sm
from stepmeter.engine.run import Run
from support.resuming import At, again
from support.toy import Toy, sentences
from support.trainers import train

NAMES = [name for name in dir(Run) if not name.startswith("_")]


def test_a_run_is_read_only(tmp_path):
    def write(run):
        for name in (*NAMES, "a_new_name"):
            with pytest.raises(AttributeError):
                setattr(run, name, 0)
        run.metrics["planted"] = 1.0
        seen.append(dict(run.metrics))

    seen = []
    train("loop", tmp_path, At(2, write))
    assert seen == [{}]


def test_activity_says_where_the_training_thread_is(adapter, tmp_path):
    class Looking(sm.Callback):
        def look(self, *args):
            seen.append((self.run.activity.part, self.run.activity.step))

        on_validation_begin = on_checkpoint = look

        def checkpoint_due(self, boundary):
            return self.run.step == 1

    def in_model(model, loss):
        if model.training:
            looking.look()
            loss.register_hook(looking.look)
        return loss

    seen, looking = [], Looking()
    settings = {} if adapter == "loop" else {"val_data": sentences(4)}
    train(adapter, tmp_path, looking, model=Toy(in_model), data=sentences(8), **settings)
    expected = [("forward", 1), ("backward", 1), ("checkpoint", 1), ("forward", 2), ("backward", 2)]
    assert seen == expected + [("validation", 2)] * bool(settings)


@pytest.mark.parametrize("defaults", [True, False])
def test_a_resume_counts_its_launches_whatever_the_callbacks(defaults, adapter, tmp_path):
    attempts = []
    for steps in (2, 4):
        note = At(steps, lambda run: attempts.append(run.totals.attempts))
        options = {"defaults": defaults, "verbosity": "silent"}
        again(adapter, tmp_path, sm.Checkpoint(), note, steps=steps, options=options)
    assert attempts == [1, 2]


def test_a_helper_is_called_from_when_it_is_added_until_it_is_removed(adapter, tmp_path):
    class Helper(sm.Callback):
        def on_after_update(self, run):
            steps.append(run.step + 1)

        def on_step_close(self, run):
            steps.append("closed")

    steps, helper = [], Helper()
    add, remove = (
        At(2, lambda r: r.add_callback(helper)),
        At(4, lambda r: r.remove_callback(helper)),
    )
    train(adapter, tmp_path, add, remove)
    assert steps == [2, "closed", 3, "closed"]


def test_memory_is_reported_by_its_own_callback_alone(adapter, tmp_path):
    class Events(sm.Callback):
        def on_event(self, event):
            if event["kind"] == "memory":
                seen.append((event["when"], event["weights_bytes"]))

    seen, options = [], {"defaults": False}
    train(adapter, tmp_path / "without", sm.RunLog(), Events(), options=options)
    assert seen == []
    job = train(adapter, tmp_path, sm.MemoryReport(), Events(), options=options)
    size = sum(weight.nbytes for weight in job.model.parameters())
    assert seen == [("first_step", size), ("peak", size)]
