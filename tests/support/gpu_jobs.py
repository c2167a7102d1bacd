"""Jobs for the real trainers that spend given times on a `SimulatedGpu`."""

import time
from dataclasses import dataclass, field

import torch
from torch.utils.data import default_collate

from support.launch_queue import OnGpu
from support.toy import Toy, sentences

WARM_UP = 8


@dataclass
class Workload:
    """Each pass is the host's milliseconds and the GPU's. `hook(loss)` ends the forward pass."""

    gpu: object
    forward: tuple = (10, 30)
    backward: tuple = (15, 60)
    optimizer: tuple = (3, 2)
    data_ms: float = 0.0
    hook: object = None
    steps: int = 30
    starts: list = field(default_factory=list)

    def settings(self, **trainer_options):
        """For `Job`. Torch's own AdamW would read its step count, so the optimizer is SGD."""

        def tamper(model, loss):
            if not model.training:
                self.gpu.work_on_host(300)
                return loss
            self.gpu.launch(*self.forward)
            loss.register_hook(lambda _: self.gpu.launch(*self.backward))
            loss = loss.as_subclass(OnGpu)
            if self.hook:
                self.hook(loss)
            return loss

        def collate(samples):
            self.gpu.work_on_host(self.data_ms)
            return default_collate(samples)

        workload = self

        class LaunchingSGD(torch.optim.Optimizer):
            def step(self, closure=None):
                loss = closure and closure()
                workload.gpu.launch(*workload.optimizer)
                workload.starts.append(time.perf_counter())
                with torch.no_grad():
                    for parameter in self.param_groups[0]["params"]:
                        parameter -= 0.1 * parameter.grad
                return loss

        return {
            "model": Toy(tamper, keeps_truth=False),
            "data": sentences(4 * self.steps, real=8),
            "collate": collate,
            "optimizer": lambda model: LaunchingSGD(model.parameters(), {"lr": 0.1}),
            "trainer_options": trainer_options,
        }

    @property
    def idle_share(self):
        """The truth, after warm-up."""
        return 1 - self.gpu.busy_share(self.starts[WARM_UP], self.starts[-1])

    @property
    def step_seconds(self):
        """The truth, after warm-up."""
        return (self.starts[-1] - self.starts[WARM_UP]) / (len(self.starts) - 1 - WARM_UP)
