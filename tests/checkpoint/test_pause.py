"""`run.request_pause`, through the real trainers."""

import contextlib
import math
import os
import signal
import subprocess
import threading
from types import SimpleNamespace

import pytest
from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver
from torch.multiprocessing import ProcessRaisedException

import stepmeter as sm
from support.processes import Child, on_ranks
from support.resuming import At, again, job, record_of, steps_in, warnings_of
from support.toy import Toy, same_weights, scripted_validation, sentences


def pause(run):
    run.request_pause("lunch")


def paused(run):
    with pytest.raises(SystemExit) as exit_info:
        run.run()
    assert exit_info.value.code == 75
    return run


def causes(run):
    return [event["cause"] for event in run.events("end")]


def test_the_same_command_goes_on_to_the_result_of_an_unbroken_run(adapter, tmp_path):
    """Three pauses: inside an epoch, at its end after a validation, and at the last step."""
    settings = {"val_data": sentences(4)}
    whole = job(adapter, tmp_path / "whole", **settings).run()

    def launch():
        callbacks = sm.Checkpoint(100), At(2, pause), At(3, pause), At(6, pause)
        resume = sm.latest_checkpoint(tmp_path / "run")
        return job(adapter, tmp_path, *callbacks, resume=resume, **settings)

    assert paused(launch()).summary["ended"] == {"cause": "paused", "detail": "lunch"}
    assert steps_in(paused(launch()).run_dir) == [2, 3]
    last = launch().run()
    assert same_weights(last.model, whole.model)
    assert record_of(last.run_dir) == record_of(whole.run_dir)
    assert (causes(last), warnings_of(last)) == (["paused", "paused", "finished"], [])


def test_a_thread_of_one_rank_pauses_all_ranks_at_one_step(adapter, tmp_path):
    def from_a_thread(run):
        if run.rank == 1:
            (thread := threading.Thread(target=pause, args=[run])).start()
            thread.join()

    def main(rank):
        settings = {"data": sentences(48), "epochs": 1}
        # Lightning removes this as a fit ends.
        ranks = {"WORLD_SIZE": "2"}
        whole = job(adapter, tmp_path / "whole", **settings).run()
        os.environ.update(ranks)
        first = paused(job(adapter, tmp_path, sm.Checkpoint(100), At(2, from_a_thread), **settings))
        os.environ.update(ranks)
        # No rank has left before the logs were complete.
        assert first.summary["ended"] == {"cause": "paused", "detail": "lunch"}
        assert (causes(first), steps_in(first.run_dir)) == (["paused"], [4])
        last = again(adapter, tmp_path, sm.Checkpoint(100), **settings)
        return len(first.truth), same_weights(last.model, whole.model)

    assert on_ranks(main) == [(4, True), (4, True)]
    assert record_of(tmp_path / "run") == record_of(tmp_path / "whole/run")


def test_a_pause_restores_no_best_weights_and_says_how_to_resume(adapter, tmp_path, capsys):
    def make(*callbacks, **more):
        model = Toy(scripted_validation([1, 2, 3]))
        settings = {"model": model, "val_data": sentences(4), "val_every_steps": 1}
        return job(adapter, tmp_path, *callbacks, **settings, **more)

    saving = sm.Checkpoint(monitor="val_loss", restore_best=True)
    run = make(saving, At(2, pause), options={"verbosity": "default"})
    paused(run)
    last_words = capsys.readouterr().out
    weights = make(epochs=None, steps=2, options={"run_dir": tmp_path / "two"}).run().model
    assert same_weights(run.model, weights)
    how = "run the same command again, and resume from the checkpoint of step 2"
    where = f"The run's files are in {run.run_dir}"
    assert f"Paused. To resume, {how}.\n{where}\nRun paused after 2 steps" in last_words
    assert last_words.endswith(f"  to resume   {how}\n")


def test_the_trainer_loads_no_best_model_at_a_pause(tmp_path):
    def make(folder, *callbacks, **more):
        settings = {"model": Toy(scripted_validation([1, 2])), "val_data": sentences(4)}
        return job("transformers", folder, *callbacks, val_every_steps=1, **settings, **more)

    options = {"load_best_model_at_end": True, "save_strategy": "steps", "save_steps": 1}
    run = paused(make(tmp_path, sm.Checkpoint(), At(2, pause), trainer_options=options))
    assert same_weights(run.model, make(tmp_path / "two", steps=2).run().model)


def test_a_pause_does_not_wait_for_min_steps_as_a_stop_does(tmp_path):
    settings = {"trainer_options": {"min_steps": 5}}
    callbacks = sm.Checkpoint(), At(1, lambda run: run.request_stop("enough")), At(2, pause)
    assert len(paused(job("lightning", tmp_path, *callbacks, **settings)).truth) == 2
    last = again("lightning", tmp_path, *callbacks, **settings)
    assert (len(last.rows), causes(last)) == (5, ["paused", "stopped"])


def test_a_stop_at_the_same_step_wins(tmp_path):
    run = job("loop", tmp_path, sm.Checkpoint(), At(2, pause), At(2, sm.Run.request_stop)).run()
    assert (len(run.rows), causes(run)) == (2, ["stopped"])


def test_without_a_checkpoint_the_run_warns_and_trains_on(adapter, tmp_path):
    run = job(adapter, tmp_path, At(2, pause), At(3, pause)).run()
    assert (len(run.rows), causes(run)) == (6, ["finished"])
    assert warnings_of(run) == ["not pausing (lunch), because the Monitor has no Checkpoint"]


def test_weights_that_cannot_be_saved_end_a_chain_of_jobs(tmp_path):
    model = Toy(lambda model, loss: loss * math.nan if model.step == 2 else loss)
    run = job("loop", tmp_path, sm.Checkpoint(1), At(2, pause), model=model)
    with pytest.raises(sm.CheckpointError, match=r"Could not pause at step 2 \(lunch\)"):
        run.run()
    assert (causes(run), steps_in(run.run_dir)) == (["failed"], [1])


@pytest.mark.parametrize(
    ("action", "status", "reason"),
    [(pause, 75, "lunch"), (lambda run: signal.raise_signal(signal.SIGTERM), 143, None)],
)
def test_later_callbacks_save_before_the_exit(action, status, reason, tmp_path):
    class Export(sm.Callback):
        def on_checkpoint(self, decision):
            seen.append((self.run.step, decision.pause_reason))

    seen = []
    with pytest.raises(SystemExit, match=str(status)):
        job("loop", tmp_path, sm.Checkpoint(), At(2, action), Export()).run()
    assert seen == [(2, reason)]


def test_a_script_that_catches_the_exit_leaves_a_paused_run(tmp_path):
    run = job("loop", tmp_path, sm.Checkpoint(), At(2, pause)).build()
    optimizer = run.monitor._settings.optimizers[0]
    with run.monitor as loop, contextlib.suppress(SystemExit):
        for batch in loop.batches(run.loader(run.data)):
            loop.backward(run.model(**batch)["loss"])
            optimizer.step()
    assert (causes(run), steps_in(run.run_dir)) == (["paused"], [2])


def test_a_restart_by_the_same_torchrun_stays_paused(adapter, tmp_path, monkeypatch):
    def launch(torchrun, attempt):
        path = f"/tmp/torchelastic_{torchrun}/none_x/attempt_{attempt}/0/error.json"
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", path)
        resume = sm.latest_checkpoint(tmp_path / "run")
        return job(adapter, tmp_path, sm.Checkpoint(), At(2, pause), resume=resume)

    paused(launch("a", 0))
    restarted = paused(launch("a", 1))
    assert (restarted.truth, restarted.summary["ended"]["cause"]) == ([], "paused")
    assert launch("b", 1).run().column("step") == [1, 2, 3, 4, 5, 6]


def test_the_process_that_spawned_the_ranks_exits_with_their_status(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    settings = {"data": sentences(48), "trainer_options": {"strategy": "ddp_fork", "devices": 2}}
    run = job("lightning", tmp_path, sm.Checkpoint(), At(2, pause), **settings)
    assert (Child(run.run).wait(), causes(run)) == (75, ["paused"])


def test_an_error_in_spawned_ranks_is_recorded_as_the_end(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    settings = {"data": sentences(48), "trainer_options": {"strategy": "ddp_fork", "devices": 2}}
    run = job("lightning", tmp_path, At(2, lambda run: run.rank or 1 / 0), **settings)

    def main():
        with pytest.raises(ProcessRaisedException, match="ZeroDivisionError"):
            run.run()

    Child(main).result()
    assert (causes(run), run.column("step")) == (["failed"], [1])


def test_lightning_does_not_kill_the_script_for_a_rank_that_has_paused(tmp_path):
    def launch_a_rank(_):
        run.trainer.strategy._launcher = launcher

    def main():
        observer = _ChildProcessObserver(os.getpid(), launcher.procs)
        paused(run)
        observer._run()
        return "alive"

    (rank := subprocess.Popen(["sh", "-c", "exit 75"])).wait()
    launcher = SimpleNamespace(procs=[rank])
    run = job("lightning", tmp_path, sm.Checkpoint(), At(1, launch_a_rank), At(2, pause))
    assert Child(main).result() == "alive"
