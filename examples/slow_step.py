"""A run that loses much of its time to one step in fifty. The verdict names the line.

python examples/slow_step.py [RUN_DIR]
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stepmeter.loop import Loop

run_dir = sys.argv[1] if len(sys.argv) > 1 else "runs/slow-step"

torch.manual_seed(0)
inputs = torch.randn(3200, 64)
loader = DataLoader(TensorDataset(inputs, inputs.sin().sum(1, True)), batch_size=64, shuffle=True)
model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 512), nn.Linear(512, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)


def mean_weight():
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    return sum(float(weights[index]) for index in range(len(weights))) / len(weights)


with Loop(model, optimizer, run_dir=run_dir) as loop:
    for step, (features, targets) in enumerate(loop.batches(loader, epochs=6), 1):
        loop.backward(nn.functional.mse_loss(model(features), targets))
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            loop.record("mean_weight", mean_weight())
