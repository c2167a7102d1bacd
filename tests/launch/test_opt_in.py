"""Scripts that know nothing of stepmeter, opted in through the environment."""

import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import lightning.pytorch
import pytest
import transformers
from lightning.pytorch.tuner import Tuner

import stepmeter as sm
import stepmeter.lightning
import stepmeter.transformers
from stepmeter.monitor import BaseMonitor
from support.processes import Child
from support.toy import Toy, same_weights, sentences
from support.trainers import Job, Module, lightning_trainer, read_csv

SAVING = "callbacks:\n  - Checkpoint: {every_steps: 2}"


@pytest.fixture
def opt_in(monkeypatch, tmp_path):
    """Sets what a new process would find as it imports the trainers."""
    defaults = list(transformers.trainer.DEFAULT_CALLBACKS)
    monkeypatch.setattr("stepmeter.launch.auto_resume._trainers", Counter())
    monkeypatch.setattr("stepmeter.launch.auto_resume._run_dirs", [])
    monkeypatch.setattr(sys, "argv", ["train.py", "--size", "4"])
    monkeypatch.chdir(tmp_path)

    def opt_in(config=None, run_dir=tmp_path / "run", switch="1"):
        if config is not None:
            Path(switch := "config.yaml").write_text(config)
        monkeypatch.setenv("STEPMETER", switch)
        monkeypatch.setenv("STEPMETER_RUN_DIR", str(run_dir or ""))
        stepmeter.transformers.opt_in.register()

    yield opt_in
    transformers.trainer.DEFAULT_CALLBACKS[:] = defaults


def script(kind, directory, **settings):
    return Job(kind, directory, monitored=False, **settings)


def callbacks_of(job):
    return getattr(job.trainer, "callback_handler", job.trainer).callbacks


def launch(kind, directory, killed_at=None, **settings):
    """Runs the script in a process of its own. Gives the steps that it trained, and the weights."""

    def tamper(model, loss):
        if model.step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return loss

    def main():
        job = script(kind, directory, model=Toy(tamper), epochs=2, **settings).run()
        return len(job.truth), job.model.state_dict()

    child = Child(main)
    if killed_at:
        assert child.wait() == -signal.SIGKILL
        return None
    return child.result()


def test_the_installed_entry_points_load_nothing_until_the_user_opts_in():
    program = """
import sys
from importlib.metadata import entry_points
points = [point for group in ("lightning.pytorch", "pytorch_lightning")
          for point in entry_points(group=f"{group}.callbacks_factory", name="stepmeter")]
before = set(sys.modules)
print([point.load()() for point in points], sorted(set(sys.modules) - before - {"typing"}))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    small = ["stepmeter", "stepmeter.discovery", "stepmeter.launch", "stepmeter.launch.environment"]
    assert printed == f"[[], []] {small}\n"


@pytest.mark.parametrize("switch", ["", "0", "False"])
def test_nothing_changes_without_opting_in(trainer, opt_in, tmp_path, switch):
    opt_in(switch=switch)
    job = script(trainer, tmp_path).build()
    assert not any("stepmeter" in type(each).__module__ for each in callbacks_of(job))
    assert not list(job.run().directory.rglob("steps.csv"))


@pytest.mark.parametrize("kind", ["lightning", "pytorch_lightning", "transformers"])
def test_opting_in_records_the_run_with_one_bar_and_the_same_weights(kind, opt_in, tmp_path, capfd):
    plain = script(kind, tmp_path).run()
    capfd.readouterr()
    opt_in()
    job = script(kind, tmp_path).run()
    assert job.column("loss") == [step.loss for step in job.truth]
    assert same_weights(job.model, plain.model)
    printed = "".join(capfd.readouterr())
    assert "step 5/5" in printed
    assert "it/s" not in printed


def test_the_run_goes_to_the_trainer_s_own_directory_by_default(trainer, opt_in, tmp_path):
    opt_in(run_dir=None)
    options = {"logger": True} if trainer == "lightning" else {}
    script(trainer, tmp_path, trainer_options=options).run()
    home = "lightning_logs/version_0" if trainer == "lightning" else "run"
    assert len(read_csv(tmp_path / home / "steps.csv")) == 5


def test_a_faulty_config_stops_the_script_as_it_builds_its_trainer(trainer, opt_in, tmp_path):
    opt_in("verbose: 1")
    with pytest.raises(ValueError, match=r"config\.yaml:1:1: .* Did you mean 'verbosity'"):
        script(trainer, tmp_path).build()


@pytest.mark.parametrize("how", ["passed", "attached", "late"])
def test_it_stands_down_for_the_script_s_own_monitor(trainer, opt_in, tmp_path, how):
    opt_in("unit: frame", run_dir=tmp_path / "outside")
    job = Job(trainer, tmp_path, monitored=how == "passed").build()
    monitor = getattr(stepmeter, trainer).Monitor(run_dir=job.run_dir)
    if how == "attached":
        monitor.attach(job.trainer)
    elif how == "late" and trainer == "lightning":
        job.module.configure_callbacks = lambda: [monitor]
    elif how == "late":
        job.trainer.add_callback(monitor)
    assert job.run().column("sequence_unit") == ["token"] * 5
    assert "its own Monitor" in job.events("message")[0]["text"]
    assert not (tmp_path / "outside").exists()


@pytest.mark.parametrize("also_opted_in", [False, True])
def test_report_to_names_stepmeter(opt_in, tmp_path, also_opted_in):
    if also_opted_in:
        opt_in()
    job = script("transformers", tmp_path, trainer_options={"report_to": "stepmeter"}).run()
    assert job.column("loss") == [step.loss for step in job.truth]
    assert sum(isinstance(each, BaseMonitor) for each in callbacks_of(job)) == 1


def test_trainers_that_share_a_list_of_callbacks_each_get_their_own_run(opt_in, tmp_path):
    opt_in()
    shared, job = [lightning.pytorch.Callback()], script("lightning", tmp_path)
    for steps in (2, 3):
        options = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
        trainer = lightning.pytorch.Trainer(
            accelerator="cpu", callbacks=shared, max_steps=steps, **options
        )
        trainer.fit(Module(job), job.loader(job.data))
    assert len(job.rows) == 2
    assert len(read_csv(job.run_dir / "trainer-2" / "steps.csv")) == 3


def test_validating_and_tuning_first_leave_one_run(opt_in, tmp_path):
    opt_in(SAVING)
    job = script("lightning", tmp_path)
    module, loader = Module(job), job.loader(job.data)
    module.lr = 0.1
    trainer = lightning_trainer(tmp_path, [], max_epochs=1, limit_val_batches=1)
    trainer.validate(module, loader, verbose=False)
    Tuner(trainer).lr_find(module, loader, num_training=3, update_attr=False)
    trainer.fit(module, loader)
    assert job.column("step") == [1, 2, 3, 4, 5]


def test_a_config_s_checkpoint_replaces_lightning_s_default_one(opt_in, tmp_path):
    opt_in(SAVING)
    script("lightning", tmp_path, trainer_options={"enable_checkpointing": True}).run()
    assert {path.parent for path in tmp_path.rglob("*.ckpt")} == {tmp_path / "run"}


@pytest.mark.parametrize("named", [True, False])
def test_the_same_command_goes_on_from_the_last_checkpoint(trainer, opt_in, tmp_path, named):
    _, unbroken = launch(trainer, tmp_path / "unbroken")
    opt_in(SAVING, run_dir=tmp_path / "run" if named else None)
    options = {"logger": True} if trainer == "lightning" else {}
    launch(trainer, tmp_path, killed_at=8, trainer_options=options)
    (log,) = tmp_path.rglob("steps.csv")
    saved = int(Path(sm.latest_checkpoint(log.parent)).stem.removeprefix("checkpoint-"))
    trained, weights = launch(trainer, tmp_path, trainer_options=options)
    assert trained == 10 - saved
    assert same_weights(weights, unbroken)
    assert [row["step"] for row in read_csv(log)] == list(range(1, 11))


def test_another_command_must_say_whether_to_go_on_or_start_over(
    trainer, opt_in, tmp_path, monkeypatch
):
    opt_in(SAVING)
    launch(trainer, tmp_path)
    job = script(trainer, tmp_path, epochs=2)
    first_rows = job.rows
    monkeypatch.setattr(sys, "argv", ["train.py", "--size", "8"])
    with pytest.raises(AssertionError, match=r"another command, .*'4'.* --resume.* --fresh"):
        launch(trainer, tmp_path)
    monkeypatch.setenv("STEPMETER_RESUME", "1")
    assert launch(trainer, tmp_path)[0] == 0
    assert job.rows == first_rows
    monkeypatch.setenv("STEPMETER_RESUME", "0")
    assert launch(trainer, tmp_path)[0] == 10
    assert first_rows in map(read_csv, job.run_dir.glob("abandoned/*/steps.csv"))
    assert "moved an earlier run" in job.events("warning")[0]["text"]


def test_each_lightning_command_has_a_directory_of_its_own(opt_in, tmp_path, monkeypatch):
    opt_in(SAVING, run_dir=None)
    for size in "48":
        monkeypatch.setattr(sys, "argv", ["train.py", "--size", size])
        assert launch("lightning", tmp_path)[0] == 10
    assert len(list(tmp_path.glob("stepmeter_runs/train-*/steps.csv"))) == 2


def test_ranks_that_lightning_starts_itself_go_on_together(opt_in, tmp_path, monkeypatch):
    opt_in(SAVING)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = {"strategy": "ddp_fork", "devices": 2}
    for epochs in (1, 2):
        job = script("lightning", tmp_path, data=sentences(16), epochs=epochs)
        job.trainer_options = options
        assert Child(lambda job=job: job.run().column("batch_size")).result() == [8, 8] * epochs
        assert len(job.events("resume")) == epochs - 1


def test_a_script_that_spawns_its_ranks_exits_with_their_pause(opt_in, tmp_path, monkeypatch):
    opt_in(f"{SAVING}\n  - TimeLimit: {{seconds: 0.002, margin_seconds: 0}}")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = {"strategy": "ddp_fork", "devices": 2}
    job = script("lightning", tmp_path, data=sentences(48), trainer_options=options)
    assert (Child(job.run).wait(), job.summary["ended"]["cause"]) == (75, "paused")


def test_a_script_s_own_checkpoint_wins(trainer, opt_in, tmp_path):
    opt_in("callbacks:\n  - Checkpoint: {every_steps: 2, keep_last: 9}")
    launch(trainer, tmp_path)
    (early,) = (tmp_path / "run").glob("checkpoint-4*")
    assert launch(trainer, tmp_path, resume=str(early))[0] == 6


def test_one_fold_never_goes_on_from_another_s_checkpoint(trainer, opt_in, tmp_path):
    def folds():
        jobs = [script(trainer, tmp_path, data=sentences(count)) for count in (8, 20)]
        return [len(job.run().truth) for job in jobs]

    opt_in(SAVING)
    assert Child(folds).result() == [2, 5]
    assert Child(folds).result() == [0, 0]


def folds(directory, count=2, epochs=1):
    def main():
        data = sentences(8)
        jobs = [script("lightning", directory, data=data, epochs=epochs) for _ in range(count)]
        return [len(job.run().truth) for job in jobs]

    return Child(main).result()


def test_starting_over_gives_up_the_folds_that_it_never_reached(opt_in, tmp_path, monkeypatch):
    opt_in(SAVING)
    folds(tmp_path)
    monkeypatch.setenv("STEPMETER_RESUME", "0")
    assert folds(tmp_path, count=1) == [2]
    monkeypatch.delenv("STEPMETER_RESUME")
    assert folds(tmp_path, count=1) == [0]
    assert folds(tmp_path) == [0, 2]
    assert folds(tmp_path) == [0, 0]


def test_an_edit_or_a_hidden_argument_makes_another_experiment(opt_in, tmp_path, monkeypatch):
    opt_in(SAVING)
    files = [Path("train.py"), Path("rates.yaml"), Path("config.yaml")]
    for file in files[:2]:
        file.touch()
    command = ["train.py", "rates.yaml", "--dataset_key"]
    monkeypatch.setattr(sys, "argv", [*command, "wiki"])
    folds(tmp_path, count=1)

    def assert_refused():
        with pytest.raises(AssertionError, match=r"argument changed.* --resume.* --fresh"):
            folds(tmp_path, count=1)

    for file in files:
        content = file.read_text()
        file.write_text(f"{content}\n# edited")
        assert_refused()
        file.write_text(content)
    assert folds(tmp_path, count=1) == [0]
    monkeypatch.setattr(sys, "argv", [*command, "books"])
    assert_refused()


def test_resume_finds_the_script_s_newest_run_under_other_arguments(opt_in, tmp_path, monkeypatch):
    opt_in(SAVING, run_dir=None)
    for epochs, resume, steps in [(1, "", 2), (2, "", 4), (3, "1", 2), (3, "", 0)]:
        monkeypatch.setattr(sys, "argv", ["train.py", "--epochs", str(epochs)])
        monkeypatch.setenv("STEPMETER_RESUME", resume)
        assert folds(tmp_path, epochs=epochs) == [steps, steps]


def test_resume_with_nothing_to_resume_says_so(trainer, opt_in, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPMETER_RESUME", "1")
    opt_in(run_dir=None)
    with pytest.raises(AssertionError, match=r"no checkpoint to resume .* has no Checkpoint"):
        launch(trainer, tmp_path)
    opt_in(SAVING)
    assert "no checkpoint to resume" in script(trainer, tmp_path).run().events("message")[0]["text"]
