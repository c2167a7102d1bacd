import copy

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
