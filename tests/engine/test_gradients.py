import copy

import pytest
import torch
from pytest import approx
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from stepmeter.engine.gradients import gradient_norm
from support.processes import on_ranks


def test_a_model_that_is_sharded_in_part_has_the_norm_of_a_plain_one():
    def on_rank(rank):
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1))
        sharded = copy.deepcopy(plain)
        fully_shard(sharded[0], mesh=init_device_mesh("cpu", (2,)))
        for model in (plain, sharded):
            model(torch.ones(3, 2)).sum().backward()
        truth = torch.cat([parameter.grad.flatten() for parameter in plain.parameters()]).norm()
        return float(gradient_norm(torch.optim.SGD(sharded.parameters()))), float(truth)

    for norm, truth in on_ranks(on_rank):
        assert norm == approx(truth)


@pytest.mark.parametrize(
    "dtypes",
    [[torch.float32], [torch.bfloat16], [torch.float64], [torch.bfloat16, torch.float32]],
    ids=str,
)
@pytest.mark.parametrize("has_sparse", [False, True])
def test_thousands_of_small_tensors_have_the_norm_of_all_their_values(dtypes, has_sparse):
    torch.manual_seed(0)
    shapes = [(8,), (), (3, 5), (0,)] * 300 + [(40, 40)] * 130 + [(7,)] * 600
    weights = []
    for index, shape in enumerate(shapes):
        weights.append(nn.Parameter(torch.zeros(shape, dtype=dtypes[index // 4 % len(dtypes)])))
        weights[-1].grad = torch.randn_like(weights[-1]) * (30 if len(shape) < 2 else 1)
    truth = torch.cat([weight.grad.double().flatten() for weight in weights]).norm().item()
    if has_sparse:
        weights[4].grad = weights[4].grad.to_sparse()
    # Sparse gradients take torch's own way, which rounds to their dtype.
    tolerance = 1e-2 if has_sparse and torch.bfloat16 in dtypes else 1e-5
    assert float(gradient_norm(torch.optim.SGD(weights))) == approx(truth, rel=tolerance)
