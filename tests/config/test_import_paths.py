"""A user's own callback, named in a config by its import path."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from stepmeter.config import ConfigError
from stepmeter.lightning import Monitor
from support.stored_runs import command
from support.trainers import train

FILES = {
    "own_tools/hooks.py": """
import stepmeter as sm

class StopAt(sm.Callback):
    def __init__(self, step: int):
        self.step = step

    def on_step_end(self, step):
        if step.step == self.step:
            self.run.request_stop()

class ForTheTrainer:
    def on_train_end(self): ...

def helper(): raise AssertionError("a config called a function")
""",
    "own_needy.py": "\nimport a_missing_dependency",
    "own_exiting.py": "raise SystemExit(2)",
    "own_script.py": "raise AssertionError('the script was imported')",
}


@pytest.fixture
def config(tmp_path):
    def write(entry):
        (tmp_path / "config.yaml").write_text(f"callbacks:\n  - {entry}")
        return tmp_path / "config.yaml"

    (tmp_path / "own_tools").mkdir()
    for name, source in FILES.items():
        (tmp_path / name).write_text(source)
    yield write
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


@pytest.mark.parametrize("path", ["own_tools.hooks.StopAt", "own_tools.hooks:StopAt"])
def test_it_runs_with_its_options_in_every_trainer(adapter, path, config, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    job = train(adapter, tmp_path, options={"config": config(f"{path}: {{step: 3}}")})
    assert job.column("step") == [1, 2, 3]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("StopAt", "give its import path"),
        ("own_tools.hooks.StopAtt", r"no callback 'StopAtt' in .*hooks.py. Did you mean 'StopAt'"),
        ("own_tools.hooks.StopAt: {step: soon}", "must be a whole number"),
        ("own_tools.hooks.helper", "not a concrete subclass of sm.Callback"),
        ("own_tools.hooks.ForTheTrainer", "belongs in the Trainer's callbacks"),
        ("own_tools.hook.StopAt", "no module 'own_tools.hook'. Put it beside"),
        ("own_tool.hooks.StopAt", "no module 'own_tool'. Put it beside"),
        ("own_needy.Mine", "'a_missing_dependency' at .*own_needy.py:2"),
        ("own_exiting.Mine", "SystemExit: 2 at .*own_exiting.py:1"),
        ("own_tools/hooks.py:StopAt", "is not an import path"),
        ("hooks.py:StopAt", "is not an import path"),
        (".hooks.StopAt", "is not an import path"),
    ],
)
def test_a_mistake_names_its_line_and_cause(entry, words, config, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=rf"config.yaml:2:\d+: .*{words}"):
        Monitor(config=config(entry))


@pytest.mark.parametrize("module", ["own_script", "__main__"])
def test_the_launcher_never_imports_the_script(module, config, tmp_path):
    path = list(sys.path)
    result = command("run", "-c", config(f"{module}.Mine"), tmp_path / "own_script.py")
    assert (result.exit_code, sys.path) == (2, path)
    assert "Move the class to a module of its own" in result.stderr


@pytest.mark.slow
def test_the_launcher_finds_a_module_beside_the_script(config, tmp_path):
    (script := tmp_path / "train.py").write_text("import own_tools; print('started')")
    launcher = [Path(sys.executable).with_name("stepmeter"), "run"]
    words = [*launcher, "-c", config("own_tools.hooks.StopAt: {step: 3}"), script]
    done = subprocess.run(words, capture_output=True, text=True, cwd=os.sep)
    assert (done.stdout, done.returncode) == ("started\n", 0), done.stderr
