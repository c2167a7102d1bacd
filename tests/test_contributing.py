"""The examples in CONTRIBUTING.md work."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import stepmeter as sm
from support.toy import Toy, sentences

TEXT = (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text("utf-8")


@pytest.fixture(scope="module")
def example():
    names = {"__name__": "example"}
    for code in re.findall(r"(?ms)^```python\n(.*?)^```", TEXT):
        exec(code, names)
    return names


def test_the_callback_passes_its_test(example, adapter, tmp_path):
    example["test_it_stops_at_the_first_step_that_reaches_the_budget"](adapter, tmp_path)


@pytest.mark.parametrize(("tokens", "cause"), [(30, "stopped"), (10**6, "finished")])
def test_the_adapter_records_true_rows_and_obeys_a_callback(example, tokens, cause, tmp_path):
    model, loader = Toy(), DataLoader(sentences(24), 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(model.note_update)
    trainer = example["MiniTrainer"](example["TokenBudget"](tokens), run_dir=tmp_path)
    trainer.fit(model, optimizer, loader)

    run = sm.read_run(tmp_path)
    assert run.summary["status"] == cause
    assert (len(model.truth) < len(loader)) == (cause == "stopped")
    for column in ("loss", "grad_norm", "units"):
        truth = [getattr(step, column) for step in model.truth]
        assert list(run.steps[column]) == pytest.approx(truth, rel=1e-5)
    assert not run.events_of("warning")
