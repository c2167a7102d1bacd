"""Hooks that come and go leave compiled code exactly as it would be without them."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from stepmeter.engine.layer_hooks import LayerHooks, named_modules


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        return self.last(self.inner(self.first(x)).tanh())


def wrapped(model, backend):
    model = torch.compile(model, backend=backend, fullgraph=True)
    return model, model


def in_place(model, backend):
    model.compile(backend=backend, fullgraph=True)
    return model, model


def in_a_function(model, backend):
    return model, torch.compile(lambda x: model(x).sum(), backend=backend, fullgraph=True)


def one_part(model, backend):
    model.inner = torch.compile(model.inner, backend=backend, fullgraph=True)
    return model, model


def with_the_users_own_hook(model, backend):
    model.inner.register_forward_hook(lambda module, args, output: output * 2)
    return wrapped(model, backend)


@pytest.mark.parametrize(
    ("compile_model", "audible"),
    [
        (wrapped, {""}),
        (in_place, {""}),
        (in_a_function, set()),
        (one_part, {"", "first", "inner", "last"}),
        (with_the_users_own_hook, {""}),
    ],
)
def test_nothing_is_compiled_again_or_differently(compile_model, audible):
    def run(sampled_steps):
        torch.compiler.reset()
        counters.clear()
        graphs, heard = [], set()
        model, call = compile_model(Net(), lambda graph, inputs: graphs.append(graph.code) or graph)
        taps = LayerHooks(named_modules(model), lambda name, kwargs, output: heard.add(name))
        for step, rows in enumerate([3, 3, 3, 3, 5, 5]):
            if step in sampled_steps:
                taps.place()
            for _ in range(2):
                call(torch.ones(rows, 2))
            taps.remove()
            taps.check()
        return graphs, counters["frames"]["total"], dict(counters["graph_break"]), heard

    *plain, _ = run(())
    *sampled, heard = run((0, 2, 4))
    assert sampled == plain
    assert heard == audible


def test_a_listeners_error_waits_until_the_pass_is_over():
    model = Net()
    taps = LayerHooks(named_modules(model), lambda *_: 1 / 0)
    taps.place()
    assert model(torch.ones(1, 2)).shape == (1, 2)
    with pytest.raises(ZeroDivisionError):
        taps.check()
    assert not any(module._forward_hooks for module in model.modules())
