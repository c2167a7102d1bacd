import sys

import pytest

from stepmeter.config import ConfigError
from stepmeter.lightning import Monitor
from support.installing import install
from support.trainers import train

STOPPER = """
from __future__ import annotations
from typing import TYPE_CHECKING
import stepmeter as sm
if TYPE_CHECKING:
    from decimal import Decimal

class StopAt(sm.Callback):
    def __init__(self, step: int, tags: dict[str, float] | None = None, note=None,
                 cost: Decimal | None = None, **more: bool):
        self.step, self.tags, self.note, self.cost, self.more = step, tags, note, cost, more

    def on_step_end(self, step):
        if step.step == self.step:
            self.run.request_stop()

def helper(): raise AssertionError("a config called a function")
"""
PACKAGES = {
    "stopper": (
        STOPPER,
        "[stepmeter.callbacks]\nStopAt = stopper:StopAt\nHelper = stopper:helper\n"
        "Twin = stopper:StopAt\n",
    ),
    "broken": (
        "import a_missing_dependency",
        "[stepmeter.callbacks]\nBroken = broken:Broken\nTwin = broken:Twin\n"
        "NanGuard = broken:NanGuard\n",
    ),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    target = tmp_path_factory.mktemp("plugins") / "site"
    install(target, PACKAGES)
    return target


@pytest.fixture
def config(site, tmp_path, monkeypatch):
    def write(entry):
        (tmp_path / "config.yaml").write_text(f"callbacks:\n  - {entry}")
        return tmp_path / "config.yaml"

    monkeypatch.syspath_prepend(site)
    yield write
    sys.modules.pop("stopper", None)


def test_an_installed_package_s_callback_runs_in_every_trainer(adapter, config, tmp_path):
    job = train(adapter, tmp_path, options={"config": config("StopAt: {step: 3}")})
    assert job.column("step") == [1, 2, 3]


def test_a_plugin_s_constructor_is_its_schema(config):
    path = config("StopAt: {step: 1, tags: {a: 1e-3}, note: [2, {b: no}], cost: 4, loud: yes}")
    plugin = Monitor(config=path).callbacks[-1]
    assert (plugin.tags, plugin.note) == ({"a": 0.001}, [2, {"b": "no"}])
    assert (plugin.cost, plugin.more) == (4, {"loud": True})


def test_plugins_are_loaded_only_when_named_and_cannot_replace_our_own(config):
    assert Monitor(config=config("NanGuard")).callbacks[-1].__module__.startswith("stepmeter.")
    assert "stopper" not in sys.modules


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("StopAtt", "Did you mean 'StopAt'"),
        ("StopAt: {step: soon}", "must be a whole number"),
        ("Helper", "not a subclass of sm.Callback"),
        ("Broken", "cannot load callback 'Broken' .* 'a_missing_dependency'"),
        ("Twin", "several packages offer .* broken:Twin, stopper:StopAt"),
    ],
)
def test_a_plugin_that_cannot_be_used_is_explained(config, entry, words):
    with pytest.raises(ConfigError, match=words):
        Monitor(config=config(entry))
