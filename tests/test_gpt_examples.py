import importlib
import sys
from pathlib import Path

import pytest
import torch

import stepmeter.lightning
import stepmeter.transformers
from support.stalls import SimulatedClock, Stall
from support.trainers import Job

pytestmark = pytest.mark.slow


@pytest.fixture
def example(tmp_path, monkeypatch):
    def load(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--run-dir", str(tmp_path / "run"), *arguments])
        return importlib.import_module(name)

    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "examples")
    monkeypatch.chdir(tmp_path)
    return load


def run_demo(example, trainer, directory, *arguments, change=lambda samples: samples):
    demo = example(f"gpt_{trainer}", "--batch-size", "4", *arguments)
    options = demo.parse_options(None)
    model, samples, validation_samples = demo.load(options)
    model.register_forward_pre_hook(Stall(0.02))
    with pytest.MonkeyPatch.context() as patch:
        SimulatedClock().install(patch)
        patch.setattr(demo, "load", lambda _: (model, change(samples), validation_samples))
        demo.train(options, getattr(stepmeter, trainer).Monitor(run_dir=options.run_dir))
    return Job(trainer, directory)


class Slow(list):
    def __getitem__(self, index):
        Stall(0.02)()
        return super().__getitem__(index)


def padded(samples):
    mask = (torch.arange(64) < 12).long()
    return [sample | {"attention_mask": mask} for sample in samples]


@pytest.mark.parametrize(
    ("cause", "arguments", "change"),
    [
        ("compute", ["--steps", "12"], list),
        ("data", ["--steps", "12"], Slow),
        ("padding", ["--steps", "30"], padded),
        ("validation", ["--steps", "40", "--validate-every", "1"], list),
    ],
)
def test_the_demo_names_what_slows_it(example, trainer, cause, arguments, change, tmp_path):
    job = run_demo(example, trainer, tmp_path, *arguments, change=change)
    assert job.summary["verdict"]["cause"] == cause
    assert job.rows[-1]["loss"] < job.rows[0]["loss"]


def test_one_list_of_callbacks_steers_both_trainers(example, tmp_path):
    example("steering", "--steps", "400", "--batch-size", "8", "--length", "16").main()
    for trainer in ("lightning", "transformers"):
        run = stepmeter.read_run(tmp_path / "run" / trainer)
        assert run.steps.lr[:20].tolist() == pytest.approx([3e-3 * n / 20 for n in range(1, 21)])
        assert [e["name"] for e in run.events if e["kind"] == "phase"] == ["warm-up", "main"]
        assert run.summary["ended"]["cause"] == "stopped"
        assert len(run.steps) < 400
