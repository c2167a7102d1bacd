"""Every Python example in the manual runs, and every link in it leads somewhere.

The recipes are whole programs with commands, so `test_recipes.py` runs those.
"""

import re
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from support.manual import RECIPES, ROOT, blocks
from support.toy import VOCABULARY, sentences

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    if page.parent != RECIPES
    for number, code in enumerate(blocks(page, "python"), 1)
]


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch).loss)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def readers_own_objects():
    """What the examples take for granted."""
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    return {
        "__name__": "example",
        "model": model,
        "module": Module(model),
        "optimizer": torch.optim.AdamW(model.parameters()),
        "dataset": sentences(8),
        "loader": DataLoader(sentences(8), 4),
        "validation_loader": DataLoader(sentences(4), 4),
    }


@pytest.mark.usefixtures("pristine_logging")
@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("configs").symlink_to(ROOT / "configs")
    if "read_run" in code:
        exec(EXAMPLES[0].values[0], {"__name__": "example"})
    exec(code, readers_own_objects())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
