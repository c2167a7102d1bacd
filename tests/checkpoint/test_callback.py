"""When `Checkpoint` saves, what it keeps, and what it does when things go wrong."""

import errno
import math
import multiprocessing
import os
import pickle
import signal
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader

import stepmeter as sm
from stepmeter import CheckpointError
from stepmeter.checkpoint import signals, snapshot
from stepmeter.store import commit
from support.processes import Child, on_ranks, wait_until
from support.resuming import At, again, job, path_of, record_of, steps_in, warnings_of, weights_in
from support.toy import Stream, Toy, same_weights, scripted_validation, sentences

EACH_STEP = {"val_data": sentences(4, seed=1), "val_every_steps": 1}


def saved_steps(run):
    return [event["step"] for event in run.events("checkpoint")]


def hidden_files(run):
    return [path.name for path in run.run_dir.glob(".checkpoint*")]


def poison(run):
    next(run.model.parameters()).data[0, 0] = math.nan


class Weights(sm.Callback):
    def on_train_begin(self, run):
        self.at = {}

    def on_after_update(self, run):
        model = getattr(run.model, "model", run.model)
        self.at[run.step + 1] = {k: v.clone() for k, v in model.state_dict().items()}


def before_each_write(monkeypatch, action):
    """`action(step)` runs wherever a checkpoint is written, before its first byte."""
    staging = commit.staging

    def hooked(target):
        if not target.exists() and "probe" not in target.name:
            action(int(target.stem.removeprefix("checkpoint-")))
        return staging(target)

    monkeypatch.setattr(commit, "staging", hooked)


@pytest.mark.parametrize(
    ("settings", "saved", "kept"),
    [
        ({}, [3, 6, 7], [6, 7]),
        ({"every_steps": 2, "keep_last": 1, "keep_every_steps": 3}, [2, 3, 4, 6, 7], [3, 6, 7]),
        ({"every_seconds": 3600}, [7], [7]),
    ],
)
def test_cadence_and_retention(adapter, settings, saved, kept, tmp_path):
    run = job(adapter, tmp_path, sm.Checkpoint(**settings), steps=7).run()
    assert (saved_steps(run), steps_in(run.run_dir), hidden_files(run)) == (saved, kept, [])


def test_the_event_tells_the_truth(adapter, tmp_path):
    run = job(adapter, tmp_path, sm.Checkpoint()).run()
    first, last = run.events("checkpoint")
    path = path_of(run, 3)
    files = [file for file in (path, *path.glob("*")) if file.is_file()]
    size = sum(file.stat().st_size for file in files if file.name != commit.MANIFEST)
    assert (first["path"], first["bytes"], first["asynchronous"]) == (str(path), size, True)
    assert 0 < first["seconds"] + last["seconds"] <= run.summary["seconds"]["checkpoint"]


def test_saves_by_time_and_on_request(tmp_path):
    saving = sm.Checkpoint(every_seconds=0.3, asynchronous=False)
    events = [At(2, lambda run: time.sleep(0.3)), At(3, sm.Run.request_save)]
    assert saved_steps(job("loop", tmp_path, saving, *events).run())[:2] == [2, 3]


def test_the_best_are_kept_beside_the_last_and_restored(adapter, tmp_path):
    def attempt(*callbacks):
        saving = sm.Checkpoint(6, keep_last=1, monitor="val_loss", keep_best=2, restore_best=True)
        model = Toy(scripted_validation([5, 1, 4, 2, 3, 6]))
        return again(adapter, tmp_path, saving, *callbacks, model=model, **EACH_STEP)

    run = attempt(weights := Weights())
    assert (saved_steps(run), steps_in(run.run_dir)) == ([1, 2, 3, 4, 6], [2, 4, 6])
    assert same_weights(run.model, weights.at[2])
    assert same_weights(weights_in(path_of(run, 6)), weights.at[6])
    assert same_weights(attempt().model, weights.at[2])


def test_a_function_of_the_run_ranks_checkpoints(adapter, tmp_path):
    saving = sm.Checkpoint(100, monitor=lambda run: abs(run.step - 2), mode="min")
    run = job(adapter, tmp_path, saving, steps=3, **EACH_STEP).run()
    assert saving.kept.best == path_of(run, 2)


def test_the_best_of_another_directory_is_restored_and_left_alone(adapter, tmp_path):
    def attempt(folder, losses, **settings):
        saving = sm.Checkpoint(1, keep_last=1, monitor="val_loss", restore_best=True)
        model = Toy(scripted_validation(losses))
        return job(adapter, tmp_path / folder, saving, model=model, **EACH_STEP, **settings).run()

    source = attempt("a", [1, 2], steps=2)
    fork = attempt("b", [3], steps=4, resume=str(path_of(source, 2)))
    assert (steps_in(source.run_dir), steps_in(fork.run_dir)) == ([1, 2], [4])
    assert same_weights(fork.model, source.model)
    assert fork.column("step") == [1, 2, 3, 4]


def test_a_new_best_at_a_saved_step_replaces_that_checkpoint(adapter, tmp_path):
    # In a stream nobody knows that a step ends the epoch until the step has been saved.
    saving = sm.Checkpoint(3, keep_last=1, monitor="loss")
    run = job(adapter, tmp_path, saving, data=Stream(sentences(12)), shuffle=False, steps=4).run()
    assert (steps_in(run.run_dir), hidden_files(run)) == ([3, 4], [])
    assert saving.kept.best == path_of(run, 3)


def test_poisoned_weights_displace_nothing(adapter, tmp_path):
    run = job(adapter, tmp_path, sm.Checkpoint(1), At(4, poison)).run()
    assert (steps_in(run.run_dir), hidden_files(run)) == ([2, 3], [])
    assert sum("not saving step 4" in text for text in warnings_of(run)) == 1


def test_poisoned_weights_with_a_good_score_are_not_best(adapter, tmp_path):
    saving = sm.Checkpoint(monitor="val_loss", restore_best=True)
    model = Toy(scripted_validation([3, 2, 1]))
    run = job(adapter, tmp_path, saving, At(1, poison), model=model, **EACH_STEP).run()
    assert (steps_in(run.run_dir), saving.kept.best) == ([], None)
    assert "no best checkpoint" in warnings_of(run)[-1]


def test_a_mask_of_infinities_is_no_poison(adapter, tmp_path):
    model = Toy()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    assert steps_in(job(adapter, tmp_path, sm.Checkpoint(), model=model).run().run_dir) == [3, 6]


def test_a_slow_write_holds_its_own_step_and_leaves_one(adapter, tmp_path, monkeypatch):
    moved_on, seen = threading.Event(), {}

    def slowly(step):
        seen[step] = steps_in(tmp_path / "run")
        assert step > 2 or moved_on.wait(20)

    before_each_write(monkeypatch, slowly)
    saving = sm.Checkpoint(2, keep_last=1, keep_every_steps=6)
    copies = {}
    publish = commit.publish

    def copy_and_publish(staged, target):
        if target.stem == "checkpoint-2":
            copies[target.stem] = weights_in(staged)
        publish(staged, target)

    monkeypatch.setattr(commit, "publish", copy_and_publish)
    weights = Weights()
    run = job(adapter, tmp_path, saving, weights, At(4, lambda run: moved_on.set())).run()
    assert (seen, steps_in(run.run_dir)) == ({2: [], 4: [2], 6: [4]}, [6])
    assert same_weights(copies["checkpoint-2"], weights.at[2])


def fill_the_disk_at(step, monkeypatch):
    save = torch.save

    def failing(value, path, **kwargs):
        save(value, path, **kwargs)
        if f"checkpoint-{step}" in str(path):
            os.truncate(path, 100)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", failing)


@pytest.mark.parametrize("step", [4, 6])
def test_a_full_disk_is_a_clear_error_and_harms_nothing(adapter, step, tmp_path, monkeypatch):
    fill_the_disk_at(step, monkeypatch)
    run = job(adapter, tmp_path, sm.Checkpoint(2, keep_last=1))
    with pytest.raises(CheckpointError, match=rf"checkpoint-{step}.*No space left.*bytes free"):
        run.run()
    assert (steps_in(run.run_dir), hidden_files(run)) == ([step - 2], [])
    assert sm.latest_checkpoint(run.run_dir) == str(path_of(run, step - 2))


def test_every_rank_raises_when_the_write_fails(tmp_path, monkeypatch):
    fill_the_disk_at(2, monkeypatch)

    def rank_main(rank):
        run = job("loop", tmp_path, sm.Checkpoint(2), steps=50)
        with pytest.raises(CheckpointError, match="No space left"):
            run.run()
        return len(run.truth)

    first, second = on_ranks(rank_main)
    assert first == second < 50


def test_without_room_for_a_copy_training_waits(adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "free_host_bytes", lambda: 1000)
    run = job(adapter, tmp_path, sm.Checkpoint(2)).run()
    assert [event["asynchronous"] for event in run.events("checkpoint")] == [False] * 3
    assert sum("no room" in text for text in warnings_of(run)) == 1


def test_a_misspelt_monitor_lists_the_names(adapter, tmp_path):
    with pytest.raises(ValueError, match=r"'val_los' is monitored.*val_loss"):
        job(adapter, tmp_path, sm.Checkpoint(2, monitor="val_los", mode="min"), **EACH_STEP).run()


def test_a_finished_run_takes_no_step_more(adapter, tmp_path):
    first = again(adapter, tmp_path, sm.Checkpoint(), steps=4, **EACH_STEP)
    record = record_of(first.run_dir)
    second = again(adapter, tmp_path, sm.Checkpoint(), steps=4, **EACH_STEP)
    assert (second.truth, record_of(second.run_dir), saved_steps(second)) == ([], record, [3, 4])
    assert same_weights(second.model, first.model)


def test_a_stopped_run_goes_on_only_when_the_command_changes(adapter, tmp_path):
    def attempt(step):
        return again(adapter, tmp_path, sm.Checkpoint(), At(step, sm.Run.request_stop))

    assert [len(attempt(step).truth) for step in (2, 2, 5)] == [2, 0, 3]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_at_the_steps_end_and_the_run_goes_on(
    adapter, number, tmp_path, monkeypatch
):
    def attempt(folder, *callbacks):
        saving = sm.Checkpoint(every_steps=100, signal="USR1")
        return again(
            adapter, tmp_path / folder, saving, *callbacks, data=sentences(24), accumulate=2
        )

    whole, heard = attempt("whole"), []
    usual = signal.signal(number, handler := lambda *_: heard.append(steps_in(tmp_path / "a/run")))
    try:
        with pytest.raises(SystemExit) as exit:
            attempt("a", At(2, lambda run: signal.raise_signal(number)))
        assert (exit.value.code, heard, signal.getsignal(number)) == (128 + number, [[2]], handler)
    finally:
        signal.signal(number, usual)
    resumed = attempt("a", At(2, None))
    assert record_of(resumed.run_dir) == record_of(whole.run_dir)
    assert same_weights(resumed.model, whole.model)


def test_a_signal_to_one_rank_saves_and_ends_all(adapter, tmp_path):
    def rank_main(rank):
        sender = At(2, lambda run: rank and signal.raise_signal(signal.SIGTERM))
        run = job(adapter, tmp_path, sm.Checkpoint(100), sender, data=sentences(80))
        with pytest.raises(SystemExit) as exit:
            run.run()
        return exit.value.code, len(run.truth)

    assert on_ranks(rank_main) == [(143, 4)] * 2
    assert steps_in(tmp_path / "run") == [4]


def test_ranks_agree_on_a_save_by_time(tmp_path):
    def rank_main(rank):
        saving = sm.Checkpoint(every_seconds=1e9 if rank else 1e-9, keep_last=None)
        job("loop", tmp_path, saving, data=sentences(80), epochs=1).run()
        return saving.state_dict()["saved"]

    first, second = on_ranks(rank_main)
    assert first == second
    assert steps_in(tmp_path / "run")[0] == 4


def test_it_pickles_while_it_runs_and_can_be_used_again(tmp_path):
    saving = sm.Checkpoint(2)
    job("loop", tmp_path / "a", saving, At(3, lambda run: pickle.dumps(saving))).run()
    assert saved_steps(job("loop", tmp_path / "b", saving).run()) == [2, 4, 6]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"every_steps": 0}, "every_steps must be"),
        ({"every_seconds": math.nan}, "every_seconds must be"),
        ({"keep_last": 0}, "keep_last must be"),
        ({"restore_best": True}, "pass monitor="),
        ({"monitor": "bleu"}, "fall or rise"),
        ({"signal": "SIGKILL"}, "can be caught"),
        ({"asynchronous": "no"}, "True or False"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sm.Checkpoint(**settings)


def test_dropping_the_monitor_keeps_the_earlier_best(tmp_path):
    saving = sm.Checkpoint(1, keep_last=1, monitor="val_loss", mode="max")
    model = Toy(scripted_validation([2, 3, 1]))
    again("loop", tmp_path, saving, model=model, steps=3, **EACH_STEP)
    assert steps_in(again("loop", tmp_path, sm.Checkpoint(keep_last=1)).run_dir) == [2, 6]


@pytest.mark.parametrize(
    ("before", "after", "kept"),
    [
        ({"keep_every_steps": 2}, {"keep_every_steps": 5}, [2, 4, 5, 8, 9]),
        ({"keep_last": None}, {}, [1, 2, 3, 4, 8, 9]),
        ({"keep_last": 3}, {"keep_last": 1}, [2, 3, 9]),
        ({}, {"keep_last": 3}, [7, 8, 9]),
        ({"monitor": "val_loss", "keep_best": 2}, {}, [1, 2, 8, 9]),
        ({"monitor": "val_loss"}, {"monitor": "val_loss", "mode": "max"}, [2, 5, 8, 9]),
    ],
)
def test_other_settings_delete_nothing_that_the_earlier_ones_kept(before, after, kept, tmp_path):
    for settings, steps, losses in ((before, 4, [2, 1, 3, 4]), (after, 5, [9]), (after, 9, [8])):
        model = Toy(scripted_validation(losses))
        again("loop", tmp_path, sm.Checkpoint(1, **settings), model=model, steps=steps, **EACH_STEP)
    assert steps_in(tmp_path / "run") == kept


def test_a_stuck_worker_can_be_ended_once_the_run_is_over(tmp_path):
    def stuck(samples):
        # As in a library's call, the main thread runs no handler.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        (tmp_path / "stuck").touch()
        threading.Event().wait(20)

    def main():
        held = []
        start = At(
            1, lambda run: held.append(iter(DataLoader([0], num_workers=1, collate_fn=stuck)))
        )
        job("loop", tmp_path, sm.Checkpoint(), start, steps=1).run()
        wait_until((tmp_path / "stuck").exists)
        (worker,) = multiprocessing.active_children()
        worker.terminate()
        worker.join(10)
        return worker.exitcode

    assert Child(main).result() == 0


@pytest.mark.parametrize(("pause_seconds", "status"), [(0, 143), (0.3, -signal.SIGTERM)])
def test_a_signal_repeated_after_a_grace_period_ends_the_run_at_once(
    pause_seconds, status, tmp_path, monkeypatch
):
    def twice(run):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(pause_seconds)
        signal.raise_signal(signal.SIGTERM)

    if pause_seconds:
        monkeypatch.setattr(signals, "_GRACE_SECONDS", 0.1)
    assert Child(job("loop", tmp_path, sm.Checkpoint(), At(2, twice)).run).wait() == status


@pytest.mark.parametrize("monitor", ["val_loss", lambda run: run.metrics["eval_loss"]])
def test_the_score_of_the_untrained_model_goes_to_no_checkpoint(monitor, tmp_path):
    model = Toy(lambda model, loss: loss if model.training else loss * 0 + model.step)
    saving = sm.Checkpoint(monitor=monitor, mode="min")
    settings = {"val_data": sentences(4), "trainer_options": {"eval_on_start": True}}
    run = job("transformers", tmp_path, saving, model=model, **settings).run()
    assert (saving.kept.best, saving.kept.best_score) == (path_of(run, 3), 4)
