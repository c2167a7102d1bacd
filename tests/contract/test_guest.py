"""What a script can do without stepmeter, it can do with it."""

import copy
import io
import mmap
import os
import pickle
import signal
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import transformers
from lightning.pytorch.trainer.connectors import signal_connector
from torch.utils.data import DataLoader

import stepmeter as sm
from stepmeter.lightning import Monitor
from support.processes import Child
from support.resuming import job
from support.toy import Toy, same_weights, sentences
from support.trainers import lightning_trainer

CALLBACKS = {
    "alone": lambda: [],
    "many": lambda: [
        sm.Checkpoint(1, monitor="loss"),
        sm.NanGuard(),
        sm.SpikeGuard(),
        sm.TensorStats(every_steps=1),
        sm.TensorLogger(["input_ids"]),
        sm.LanguageModelStats(),
        sm.EarlyStopping("loss", patience=9),
    ],
}
# Parts of a live run. A callback of ours may be in a copy, but none of these.
LIVE = {"Engine", "Run", "Fit", "Training", "Steps", "Saving", "Patches", "Signals", "LayerHooks"}


class Module(pl.LightningModule):
    def __init__(self, automatic):
        super().__init__()
        self.model, self.automatic_optimization = Toy(dropout=0), automatic

    def training_step(self, batch, index):
        loss = self.model(**batch)["loss"]
        self.log("train_loss", loss, on_epoch=True)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        return self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def copies_of(value):
    """Each kind of copy, or the type of its error."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            assert not (type(value).__name__ in LIVE and "stepmeter" in type(value).__module__)
            return NotImplemented

    def pickled(value):
        Pickler(file := io.BytesIO()).dump(value)
        return pickle.loads(file.getvalue())

    for make in (copy.deepcopy, pickled):
        try:
            yield make(value)
        except (TypeError, RuntimeError, AttributeError, NotImplementedError) as error:
            yield error


def outcomes(values):
    return {
        (name, kind): repr(made) if isinstance(made, Exception) else "copied"
        for name, value in values.items()
        for kind, made in enumerate(copies_of(value))
    }


def assert_copies_as_plain(found, plain):
    failures = {key: text for key, text in found.items() if plain[key] == "copied" != text}
    assert (failures, "copied" in plain.values()) == ({}, True)


class CopyInLightning(pl.Callback):
    def __init__(self, hook):
        self.hook, self.found, self.trainers = hook, {}, []

    def __getstate__(self):
        return {"hook": None}

    def on_train_batch_start(self, trainer, module, batch, index):
        if self.hook == "batch" and trainer.global_step == 1:
            self.copy(trainer, module)

    def on_after_backward(self, trainer, module):
        if self.hook == "backward" and trainer.global_step == 1:
            self.copy(trainer, module)

    def on_train_start(self, trainer, module):
        if self.hook == "start":
            self.copy(trainer, module)

    def on_train_epoch_end(self, trainer, module):
        if self.hook == "epoch":
            self.copy(trainer, module)

    def copy(self, trainer, module):
        parts = ("strategy", "optimizers", "callbacks", "train_dataloader", "precision_plugin")
        values = {name: getattr(trainer, name) for name in parts}
        self.found = outcomes(values | {"trainer": trainer, "module": module})
        self.trainers = [made for made in copies_of(trainer) if isinstance(made, pl.Trainer)]


@pytest.mark.parametrize("hook", ["start", "batch", "backward", "epoch"])
@pytest.mark.parametrize(("ours", "automatic"), [("alone", True), ("many", True), ("many", False)])
def test_a_lightning_trainer_is_copied_during_fit(ours, automatic, hook, tmp_path):
    def fit(*monitors):
        module, copier = Module(automatic), CopyInLightning(hook)
        options = {"max_epochs": 1, "gradient_clip_val": 1.0 if automatic else None}
        lightning_trainer(tmp_path, [*monitors, copier], **options).fit(module, loader)
        return module, copier

    loader = DataLoader(sentences(12), 4)
    plain_module, plain = fit()
    module, copier = fit(Monitor(*CALLBACKS[ours](), run_dir=tmp_path / "run"))
    assert_copies_as_plain(copier.found, plain.found)
    assert same_weights(module, plain_module)
    assert len(sm.read_run(tmp_path / "run").steps) == 3
    assert len(copier.trainers) == len(plain.trainers) > 0
    for trainer in copier.trainers:
        assert not {"training_step", "backward", "__reduce_ex__"} & vars(trainer.strategy).keys()
        trainer.callbacks[0].run_dir = tmp_path / str(id(trainer))
        trainer.fit_loop.max_epochs = 2
        trainer.fit(Module(automatic), loader)
        assert trainer.current_epoch == 2


class CopyInTransformers(transformers.TrainerCallback):
    def __getstate__(self):
        return {}

    def on_step_end(self, args, state, control, **kwargs):
        trainer = self.run.trainer
        parts = ("args", "model", "optimizer", "lr_scheduler", "accelerator", "callback_handler")
        values = {name: getattr(trainer, name) for name in (*parts, "state")}
        values |= {"callbacks": trainer.callback_handler.callbacks, "trainer": trainer}
        self.found = outcomes(values | {"loader": kwargs["train_dataloader"]})
        self.trainer = copy.deepcopy(trainer)
        self.limits = [made.save_total_limit for made in (*copies_of(args), copy.copy(args))]


@pytest.mark.parametrize("ours", CALLBACKS)
def test_a_hugging_face_trainer_is_copied_during_train(ours, tmp_path):
    def train(folder, *callbacks, **settings):
        copier = CopyInTransformers()
        settings |= {"trainer_options": {"save_total_limit": 3, "disable_tqdm": True}, "steps": 2}
        settings |= {"model": Toy(keeps_truth=False), "trainer_callbacks": [copier]}
        copier.run = job("transformers", tmp_path / folder, *callbacks, **settings)
        copier.run.run()
        return copier

    plain, copier = train("plain", monitored=False), train("ours", *CALLBACKS[ours]())
    assert_copies_as_plain(copier.found, plain.found)
    assert plain.found["trainer", 0] == "copied"
    assert copier.limits == [3, 3, 3]
    assert same_weights(copier.run.model, plain.run.model)
    callbacks = copier.trainer.callback_handler.callbacks
    copier.trainer.remove_callback(CopyInTransformers)
    next(c for c in callbacks if hasattr(c, "run_dir")).run_dir = tmp_path / "copy"
    copier.trainer.train()
    assert [len(sm.read_run(tmp_path / each).steps) for each in ("copy", "ours/run")] == [2, 2]
    assert same_weights(copier.run.model, plain.run.model)


def become_windows():
    """Takes away what Windows lacks, and has stepmeter imported anew."""
    # Python and Lightning know that they are not on Windows, and keep what they need.
    for user in (subprocess, signal_connector):
        user.os, user.signal = (SimpleNamespace(**vars(module)) for module in (os, signal))
    missing = {
        os: "WNOHANG fork register_at_fork getpgid killpg getuid sched_getaffinity sysconf uname",
        signal: "SIGCHLD SIGUSR1 SIGUSR2 SIGKILL SIGHUP SIGALRM pthread_sigmask pthread_kill",
        mmap: "MAP_SHARED MAP_PRIVATE MAP_POPULATE MADV_DONTNEED PROT_READ",
    }
    for module, names in missing.items():
        for name in names.split():
            vars(module).pop(name, None)
    for name in list(sys.modules):
        if name.startswith(("stepmeter", "support", "multiprocessing.popen_")):
            del sys.modules[name]
            vars(sys.modules["multiprocessing"]).pop(name.partition(".")[2], None)
    sys.modules.update(dict.fromkeys(("fcntl", "resource", "pwd", "grp", "termios")))


def test_it_records_and_saves_on_windows(adapter, tmp_path):
    def main():
        become_windows()
        sm, resuming = import_module("stepmeter"), import_module("support.resuming")
        stop = resuming.At(5, lambda run: signal.raise_signal(signal.SIGTERM))
        run = resuming.job(adapter, tmp_path, sm.Checkpoint(2), stop, options={})
        with pytest.raises(SystemExit, match="143"):
            run.run()
        return run.column("step"), [event["asynchronous"] for event in run.events("checkpoint")]

    assert Child(main).result() == ([1, 2, 3, 4, 5], [True, True, False])


def test_the_launcher_waits_for_its_script_on_windows(tmp_path):
    def main():
        become_windows()
        del os.execve
        launch = import_module("stepmeter.launch.launcher").launch
        launch([str(script), "a b"], config=None, run_dir=None, resume=None, module=False)

    script = tmp_path / "script.py"
    script.write_text("import os, sys; sys.exit(len(sys.argv[1]) + int(os.environ['STEPMETER']))")
    assert Child(main).wait() == 4
