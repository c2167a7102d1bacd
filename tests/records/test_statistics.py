import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stepmeter.engine.gradients import gradient_norm
from stepmeter.records.distribution import Distribution
from stepmeter.records.improvement import find_metric, plain_mode


@given(st.lists(st.floats(0.01, 1e6), min_size=1, max_size=200))
def test_percentiles_are_within_half_a_percent_of_numpys_across_a_resume(values):
    distribution = Distribution()
    for index, value in enumerate(values):
        if index == len(values) // 2:
            distribution = Distribution.from_state(
                json.loads(json.dumps(distribution.state_dict()))
            )
        distribution.add(value)
    for fraction in (0.5, 0.95):
        assert distribution.quantile(fraction) == pytest.approx(np.quantile(values, fraction), 5e-3)
    assert (distribution.min, distribution.max) == (min(values), max(values))


@pytest.mark.parametrize("layers", [1, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("sparse", [False, True])
def test_the_gradient_norm(layers, dtype, sparse):
    linears = [torch.nn.Linear(4, 4) for _ in range(layers)]
    model = torch.nn.Sequential(torch.nn.Embedding(5, 4, sparse=sparse), *linears).to(dtype)
    model(torch.tensor([1, 1, 2])).sum().backward()
    expected = torch.cat([p.grad.to_dense().double().flatten() for p in model.parameters()]).norm()
    norm = gradient_norm(torch.optim.SGD(model.parameters()))
    assert float(norm) == pytest.approx(expected.item(), 1e-2 if sparse else 1e-5)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("val/loss", "min"), ("eval_F1", "max"), ("val_top5_acc", "max"), ("glossary", None)],
)
def test_the_mode_comes_from_whole_words(name, mode):
    assert plain_mode(name) == mode


def test_val_and_eval_are_one_name():
    assert find_metric("val_f1", ["eval_f1"]) == "eval_f1"
    assert find_metric("eval_f1", ["val_f1", "eval_f1"]) == "eval_f1"
    assert find_metric("value_loss", ["evalue_loss"]) is None
