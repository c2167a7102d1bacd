import math
import pickle

import pytest
import torch
from pytest import approx
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import stepmeter as sm
from stepmeter.loop import Loop
from support.processes import on_ranks
from support.simulated_device import SimulatedQueue
from support.strict_device import NoWaits
from support.toy import Toy, same_weights, sentences
from support.trainers import Job, train


class RecordingToy(Toy):
    """Keeps copies of what its hidden layer gave, was given back and held, step by step."""

    def __init__(self):
        super().__init__()
        self.seen = {}
        self.hooked_steps = set()
        forward = self.hidden.forward
        self.hidden.forward = lambda x: self._watch(forward(x))

    def _watch(self, output):
        if self.hidden._forward_hooks:
            self.hooked_steps.add(self.step if self.training else "validation")
        if self.training:
            seen = self.seen.setdefault(self.step, {"activation": [], "activation_grad": []})
            seen["activation"].append(output.detach().clone())
            seen["weight"] = [p.detach().clone() for p in self.hidden.parameters()]
            output.register_hook(lambda grad: seen["activation_grad"].append(grad.clone()))
        return output

    def note_update(self, optimizer, *_):
        self.seen[self.step]["weight_grad"] = [p.grad.clone() for p in self.hidden.parameters()]
        super().note_update(optimizer)

    def figures(self, step, scale=1):
        figures = {}
        for kind, tensors in self.seen[step].items():
            values = torch.cat([tensor.flatten() for tensor in tensors]).double()
            values /= scale if kind == "activation_grad" else 1
            figures[f"{kind}_max"] = values.abs().max().item()
            if kind.startswith("weight"):
                figures[f"{kind}_norm"] = values.norm().item()
            else:
                figures[f"{kind}_rms"] = values.square().mean().sqrt().item()
        return approx(figures, rel=2e-5)


def sampled(job):
    return {event["step"]: event["modules"] for event in job.events("abs_max")}


@pytest.mark.parametrize("late", [False, True], ids=["host", "simulated"])
def test_figures_are_those_of_the_sampled_steps(adapter, late, tmp_path, monkeypatch):
    if late:
        SimulatedQueue().install(monkeypatch)
    settings = {"data": sentences(48), "val_data": sentences(4), "accumulate": 2, "clip": 0.1}
    job = train(adapter, tmp_path, sm.TensorStats(3), model=RecordingToy(), **settings)
    events = sampled(job)
    assert list(events) == [1, 3, 6]
    for step, modules in events.items():
        name = "model.hidden" if adapter == "lightning" else "hidden"
        assert modules[name] == job.model.figures(step)
    assert job.model.hooked_steps == {1, 3, 6}
    assert not any(module._forward_hooks for module in job.model.modules())
    plain = train(adapter, tmp_path / "plain", monitored=False, **settings)
    assert same_weights(job.model, plain.model)


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_are_reported_without_the_loss_scale(fused, tmp_path):
    job = Job(
        "loop", tmp_path, (sm.TensorStats(),), model=RecordingToy(), precision="fp16", steps=1
    )
    job.optimizer = lambda model: torch.optim.SGD(model.parameters(), 0.1, fused=fused)
    assert sampled(job.run())[1]["hidden"] == job.model.figures(1, scale=2**16)


def test_a_nan_shows_in_the_module_where_it_starts(tmp_path, capsys):
    model = Toy()
    model.hidden.bias.data[0] = math.nan
    job = train("loop", tmp_path, sm.TensorStats(), model=model, options={"verbosity": "verbose"})
    modules = sampled(job)[1]
    assert modules["dropout"]["activation_max"] > 0
    assert modules["hidden"]["activation_max"] == modules["hidden"]["weight_max"] == "nan"
    assert "weight nan in hidden" in capsys.readouterr().out


def test_patterns_choose_the_modules_and_nothing_is_printed_by_default(tmp_path, capsys):
    assert list(sampled(train("loop", tmp_path, sm.TensorStats(modules="h*")))[1]) == [
        "hidden",
        "head",
    ]
    assert "abs-max" not in capsys.readouterr().out
    job = train("loop", tmp_path, sm.TensorStats(modules="mlp"))
    assert "No module matches 'mlp'" in capsys.readouterr().err
    assert len(job.rows) == 5


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_activations_give_the_same_figures(reentrant, tmp_path):
    def figures(call):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with Loop(model, optimizer, sm.TensorStats(), run_dir=tmp_path / "run") as loop:
            for batch in loop.batches([torch.randn(5, 3, requires_grad=True)]):
                loop.backward(call(model, batch).square().sum())
                optimizer.step()
        return sampled(Job("loop", tmp_path))[1]

    plain = figures(lambda model, batch: model(batch))
    assert len(plain["0"]) == 8
    assert figures(lambda model, x: checkpoint(model, x, use_reentrant=reentrant)) == plain


def test_a_compiled_model_stays_as_it_was_compiled(adapter, tmp_path):
    def run(*callbacks):
        torch.compiler.reset()
        counters.clear()
        model = Toy(keeps_truth=False)
        model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
        job = train(adapter, tmp_path, *callbacks, model=model, val_data=sentences(4))
        return job, (counters["frames"]["total"], counters["stats"]["unique_graphs"])

    plain, plain_counts = run()
    job, counts = run(sm.TensorStats(2), sm.LanguageModelStats(2), sm.TensorLogger("labels"))
    assert counts == plain_counts
    assert same_weights(job.model, plain.model)
    outer, inner = ("model", "model.head") if adapter == "lightning" else ("", "head")
    assert {"activation_max", "activation_grad_max"} <= sampled(job)[4][outer].keys()
    assert sampled(job)[4][inner].keys() == {
        f"{kind}_{figure}" for kind in ("weight", "weight_grad") for figure in ("max", "norm")
    }
    assert [step for step, name, _ in job.metrics if name == "logsumexp_max"] == [1, 2, 4]


def test_with_two_ranks_the_names_are_the_models_own(tmp_path):
    def on_rank(rank):
        job = train("loop", tmp_path, sm.TensorStats(2), model=RecordingToy())
        return rank or sampled(job)[2]["hidden"] == job.model.figures(2)

    assert on_ranks(on_rank) == [True, 1]


def test_it_pickles_and_checks_its_arguments():
    assert pickle.loads(pickle.dumps(sm.TensorStats(7, ["a", "b"]))).modules == ("a", "b")
    with pytest.raises(ValueError, match="every_steps"):
        sm.TensorStats(0)
    with pytest.raises(TypeError, match="patterns of names"):
        sm.TensorStats(modules=[nn.ReLU()])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
def test_figures_on_a_gpu(adapter, precision, tmp_path):
    settings = {"device": "cuda", "precision": precision, "steps": 2}
    job = train(adapter, tmp_path, sm.TensorStats(2), model=RecordingToy(), **settings)
    name = "model.hidden" if adapter == "lightning" else "hidden"
    assert sampled(job)[2][name] == job.model.figures(2, 2**16 if precision == "fp16" else 1)


@pytest.mark.gpu
def test_no_sampling_callback_waits_for_a_gpu(tmp_path):
    logger = sm.TensorLogger(["logits", "hidden", "labels"])
    callbacks = (NoWaits(2), sm.TensorStats(2), sm.LanguageModelStats(2), logger)
    settings = {"device": "cuda", "precision": "bf16", "data": sentences(40)}
    job = train("loop", tmp_path, *callbacks, model=Toy(keeps_truth=False), **settings)
    steps = [1, 2, 4, 6, 8, 10]
    assert list(sampled(job)) == steps
    assert [step for step, name, _ in job.metrics if name == "loss_first_1024"] == steps
    assert len(list(sm.tensorlog.read(job.run_dir / "tensors.log"))) == 40
    plain = train("loop", tmp_path, model=Toy(keeps_truth=False), monitored=False, **settings)
    assert same_weights(job.model, plain.model)
