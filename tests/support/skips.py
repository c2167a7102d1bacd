"""Jobs whose data holds bad batches, and a plain loop that leaves their updates out by hand."""

import copy
import math
import sys

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import default_collate

from support.simulated_device import SimulatedQueue
from support.toy import Toy, same_weights, sentences
from support.trainers import Job

HARMLESS = (1.0, 0.0, 1.0, 1.0)
"""The loss's factor and offset, the factor of `hidden`'s output, and that of its gradient."""
SPIKE = (50.0, 0.0, 1.0, 1.0)
HIGH_LOSS = (1.0, 500.0, 1.0, 1.0)
HIGH_NORM = (1.0, 0.0, 1.0, 1e4)
NAN_OUTPUT = (1.0, 0.0, math.nan, 1.0)
NAN_GRADIENT = (1.0, 0.0, 1.0, math.nan)
OVERFLOW = (1.0, 0.0, 1.0, 1e38)
SAMPLES = 4
"""Of one step, over all micro-batches and ranks."""


class Fragile(Toy):
    """A sample's `harm` says what it does to the model, so it does the same in every attempt."""

    def __init__(self, dropout=0.0):
        super().__init__(dropout=dropout, keeps_truth=False)
        self.head = nn.Sequential(nn.BatchNorm1d(8), self.head)
        self.hidden.register_forward_hook(self._harm_hidden)

    def forward(self, input_ids, attention_mask=None, labels=None, harm=None):
        self.harm = harm.mean(0)
        loss = super().forward(input_ids, attention_mask, labels)["loss"]
        return {"loss": loss * self.harm[0] + self.harm[1]}

    def _harm_hidden(self, module, args, output):
        output, factor = output * self.harm[2], self.harm[3]
        if output.requires_grad:
            output.register_hook(lambda grad: grad * factor)
        return output.clone()


def harmed(steps, harms):
    """The last sample of each step in `harms` is a bad one."""
    data = [each | {"harm": torch.tensor(HARMLESS)} for each in sentences(steps * SAMPLES, real=8)]
    for step, harm in harms.items():
        data[step * SAMPLES - 1]["harm"] = torch.tensor(harm)
    return data


def adamw(fused):
    return lambda model: torch.optim.AdamW(model.parameters(), 0.003, fused=fused)


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)


def job(kind, directory, *callbacks, steps=30, harms=None, fused=True, **settings):
    usual = {"model": Fragile(), "optimizer": adamw(fused), "scheduler": decay}
    return Job(kind, directory, callbacks, data=harmed(steps, harms or {}), **usual | settings)


def with_scaler(run, **options):
    """Trainers offer a scaler only on a GPU, so it is handed to them here."""
    scaler = run.scaler = torch.amp.GradScaler("cpu", **options)
    if run.kind == "lightning":
        from lightning.pytorch.plugins import MixedPrecision

        plugin = MixedPrecision("16-mixed", "cpu", scaler)
        run.trainer_options = {"precision": None, "plugins": plugin}
    elif run.kind == "loop":
        run.precision = "fp16"
        run.build().scaler.load_state_dict(scaler.state_dict())
    else:
        accelerator = run.build().trainer.accelerator
        accelerator.scaler, accelerator.native_amp = scaler, True
        accelerator.state._mixed_precision = "fp16"
    return run


def by_hand(run, skipped, steps=None):
    """The model after `run`'s job in a plain loop that makes no update in the `skipped` steps."""
    model = Fragile()
    optimizer = run.optimizer(model)
    scheduler = run.scheduler(optimizer)
    for step in range(1, (steps or len(run.data) // SAMPLES) + 1):
        before = copy.deepcopy(model.state_dict())
        for start in range((step - 1) * SAMPLES, step * SAMPLES, run.batch_size):
            batch = default_collate(run.data[start : start + run.batch_size])
            (model(**batch)["loss"] / run.accumulate).backward()
        if run.clip:
            nn.utils.clip_grad_norm_(model.parameters(), run.clip)
        if step in skipped:
            model.load_state_dict(before)
            optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model


def assert_as_by_hand(run, skipped, steps=None):
    assert same_weights(run.model, by_hand(run, skipped, steps))


def skips(run):
    return {event["step"]: event["cause"] for event in run.events("skip")}


class WatchedDevice(SimulatedQueue):
    """Its `reads` are stepmeter's reads of tensors that a GPU would hold, each of which waits."""

    def __init__(self, monkeypatch, seed=0):
        super().__init__(seed)
        self.install(monkeypatch)
        # On a CPU a few norms are read one by one.
        monkeypatch.setattr("stepmeter.engine.gradients._FEW_TENSORS", 0)
        self.pinned = []
        self.reads = _Reads(self.pinned)

    def new_slot(self, size, dtype=torch.float64):
        self.pinned.append(super().new_slot(size, dtype))
        return self.pinned[-1]


class _Reads(TorchFunctionMode):
    def __init__(self, pinned):
        super().__init__()
        self._pinned = pinned
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("item", "tolist", "__bool__", "__float__"):
            is_pinned = any(args[0].data_ptr() == slot.data_ptr() for slot in self._pinned)
            is_ours = sys._getframe(1).f_globals["__name__"].startswith("stepmeter.")
            self.count += is_ours and not is_pinned
        return function(*args, **kwargs or {})
