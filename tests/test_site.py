"""The manual's site covers the whole API, and needs no network."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

import stepmeter as sm
from stepmeter.monitor import BaseMonitor

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs" / "reference"
API = "".join(page.read_text("utf-8") for page in REFERENCE.glob("api*.md"))
ENTRIES = re.findall(r"(?m)^::: (\S+)", API)
MODULES = ("stepmeter", "stepmeter.schedules", "stepmeter.tensorlog", "stepmeter.loop")


def test_the_api_reference_has_every_public_name():
    public = {f"{module}.{name}" for module in MODULES for name in import_module(module).__all__}
    assert len(public) > 50
    assert public - {*MODULES, *ENTRIES} == set()


@pytest.mark.parametrize("adapter", ["lightning", "pytorch_lightning", "transformers"])
def test_one_entry_describes_the_monitor_of_every_trainer(adapter):
    assert f"`stepmeter.{adapter}.Monitor`" in API
    assert "stepmeter.monitor.BaseMonitor" in ENTRIES
    assert resolve_name(f"stepmeter.{adapter}:Monitor").__init__ is BaseMonitor.__init__


def test_the_api_reference_has_every_record_that_a_hook_receives():
    received = {
        kind
        for hook in vars(sm.Callback).values()
        for kind in getattr(hook, "__annotations__", {}).values()
        if getattr(kind, "__module__", "").startswith("stepmeter")
    }
    assert sm.Step in received
    assert received - set(map(resolve_name, ENTRIES)) == set()


def test_the_index_lists_every_page_of_the_reference():
    linked = set(re.findall(r"\]\(([\w-]+\.md)", (REFERENCE / "index.md").read_text("utf-8")))
    assert linked == {page.name for page in REFERENCE.glob("*.md")} - {"index.md"}


@pytest.mark.slow
def test_the_site_shows_every_entry_and_loads_nothing_from_another_host(tmp_path):
    pytest.importorskip("mkdocs")
    # Links are left to the strict build of `make docs`.
    command = [sys.executable, "-m", "mkdocs", "build", "--no-strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    html = "".join(page.read_text("utf-8") for page in tmp_path.rglob("*.html"))
    assert {name for name in ENTRIES if f'id="{name}"' not in html} <= {*MODULES}
    assert re.findall(r'<(?!a )\w+ [^>]*(?:src|href)="(?:https?:)?//[^>]*', html) == []
    styles = "".join(sheet.read_text("utf-8") for sheet in tmp_path.rglob("*.css"))
    assert re.findall(r"""@import|@font-face|url\(["']?(?:https?:)?//""", styles) == []
