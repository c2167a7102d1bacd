"""Follows the verdict's advice as a user would: its settings are read from its text."""

import ast
import contextlib
import copy
import dataclasses
import functools
import gc
import os
import re
from unittest import mock

import torch

from support.planted_costs import LONG, SHORT, run

_CALL = re.compile(r"([A-Za-z][\w.]*)\(([^()]*)\)")
_VARIABLE = re.compile(r"\b([A-Z_]{4,})=(\S+)")
_SETTING = re.compile(r'(\w+)=("[^"]*"|\{[^}]*\}|\d+\.\d+|\w+)')


def choices(advice):
    return re.split(", or |; and ", advice)


def settings_in(text):
    return {name: ast.literal_eval(value) for name, value in _SETTING.findall(text)}


def followed(plant, choice):
    """A copy of `plant` that follows one of the advice's choices. It refuses to ignore one."""
    plant = dataclasses.replace(plant, loader={**plant.loader}, options={**plant.options})
    plant.wrappers, before = copy.copy(plant.wrappers), copy.copy(plant)
    understood = False
    # What follows these words is about the user's own lines, or only explains.
    choice = re.sub(r" \(\w+\.(log|record)\(name.*|; the bar shows.*", "", choice)
    for name, arguments in _CALL.findall(choice):
        if name.startswith("torch."):
            plant.wrappers.append(functools.partial(_TORCH[name], arguments))
            understood = True
        elif (settings := settings_in(arguments)) or name == "sm.Checkpoint":
            _CALLS[name](plant, settings)
            understood = True
    for name, value in _VARIABLE.findall(choice):
        plant.wrappers.append(lambda job, n=name, v=value: mock.patch.dict(os.environ, {n: v}))
        understood = True
    choice = _VARIABLE.sub("", choice)
    if settings := settings_in(_CALL.sub("", choice)):
        assert plant.kind == "transformers", f"whose settings are these? {choice}"
        plant.options |= settings
        understood = True
    for pattern, change in _WORDS.items():
        if found := re.search(pattern, choice):
            vars(plant).update(change(before, *found.groups()))
            understood = True
    assert understood, f"no test knows how to follow this advice: {choice}"
    return plant


def follow_to_the_end(plant, verdict, directory):
    """Follow the first choice. Gives the summary and the run's seconds.

    Advice to time a section leads to a second verdict, which is followed too.
    """
    choice = choices(verdict["advice"])[0]
    summary, seconds = run(plant := followed(plant, choice), directory / "followed")
    if ".section(name)" in choice:
        return follow_to_the_end(plant, summary["verdict"], directory / "timed")
    return summary, seconds


_CALLS = {
    "DataLoader": lambda plant, settings: plant.loader.update(settings),
    "Trainer": lambda plant, settings: plant.options.update(settings),
    "ModelCheckpoint": lambda plant, settings: setattr(plant, "model_checkpoint", settings),
    "sm.Checkpoint": lambda plant, settings: setattr(plant, "checkpoint", settings),
    "AdamW": lambda plant, settings: vars(plant).update(settings),
    "self.log": lambda plant, settings: plant.wrappers.append(functools.partial(_log, settings)),
    "sm.Validation": lambda plant, settings: setattr(
        plant, "validate_every", settings["every_steps"]
    ),
}


def _log(settings, job):
    def tamper(model, loss):
        job.module.log("train_loss", loss, **settings)
        return loss

    job.model.tamper = tamper


def _compile(arguments, job):
    job.model.compile(**settings_in(arguments))


@contextlib.contextmanager
def _matmul_precision(arguments, job):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(ast.literal_eval(arguments))
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@contextlib.contextmanager
def _fewer_collections(threshold, job):
    before = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(threshold)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _autocast(arguments, job):
    """`Job` does it around the forward pass, and with a `GradScaler` in fp16."""
    dtypes = {'"cuda", torch.bfloat16': "bf16", '"cuda", torch.float16': "fp16"}
    job.precision = dtypes[arguments]


_TORCH = {
    "torch.compile": _compile,
    "torch.set_float32_matmul_precision": _matmul_precision,
    "torch.autocast": _autocast,
}


def _packed(plant):
    return {"lengths": [LONG] * (sum(plant.lengths) // LONG)}


def _smaller_validation(plant, percent=10):
    return {"validation_batches": max(round(plant.validation_batches * int(percent) / 100), 1)}


def _fewer_batches(plant):
    return {"options": plant.options | {"limit_val_batches": 1}}


_WORDS = {
    r"less work for each|checking the disk": lambda plant: {"load": plant.load / 10},
    r"a DataLoader whose workers": lambda plant: {"data": "list", "loader": {"num_workers": 2}},
    r"splitting the samples between workers": lambda plant: {"data": "split stream"},
    r"a dataset of (\d+) shards": lambda plant, count: {"shards": int(count)},
    r"a batch_sampler that": lambda plant: {"order": "grouped"},
    r"pads to the longest": lambda plant: {"pads_to": 0},
    r"sorting buffers|ordered into batches": lambda plant: {"lengths": sorted(plant.lengths)},
    r"^packing$": _packed,
    r"more equal length": lambda plant: {
        "lengths": [sum(plant.lengths) // len(plant.lengths)] * len(plant.lengths)
    },
    r"shorter samples": lambda plant: {"lengths": [SHORT] * len(plant.lengths)},
    r"a lower max_length": lambda plant: {"options": plant.options | {"max_length": 8}},
    r"faster reward functions": lambda plant: {"reward": plant.reward / 10},
    r"completions of half": lambda plant: {"new_tokens": plant.new_tokens // 2},
    r"half as many completions": lambda plant: {
        "options": plant.options | {"per_device_train_batch_size": 2}
    },
    r"a lower limit_val_batches": _fewer_batches,
    r"fewer validation samples|^a smaller eval_dataset$": _smaller_validation,
    r"(\d+)% of the samples": _smaller_validation,
    r"in its place": lambda plant: {"model_checkpoint": None},
    r"a faster disk": lambda plant: {"save": plant.save / 10},
    r"with SIGTERM": lambda plant: {"saves_on_failure": True},
    r"\.section\(name\)": lambda plant: {"has_section": True},
    r'section "upload" less often': lambda plant: {"hook_every": 10},
    r"less work in it|less logging and other work": lambda plant: {"hook": plant.hook / 10},
    r"(\d+) times the": lambda plant, factor: {"batch_size": plant.batch_size * int(factor)},
    r"keeping values on the GPU": lambda plant: {"syncs": 0},
    r"bf16 in place of fp16": lambda plant: {"precision": "bf16"},
    r"an optimizer that is not fused": lambda plant: {"fused": False},
    r"a higher logging_steps": lambda plant: {
        "options": {"logging_strategy": "steps", "logging_steps": 10}
    },
    r"a higher Trainer\(log_every_n_steps=": lambda plant: {"options": {"log_every_n_steps": 10}},
    r"gc\.freeze\(\) and gc\.set_threshold\((\w+)\)": lambda plant, threshold: {
        "wrappers": [functools.partial(_fewer_collections, int(threshold))]
    },
    r"removing the gc|fixed shapes": lambda plant: {"remedy": "never"},
    r"doing the work .* less often": lambda plant: {"remedy": "seldom"},
    r"background thread": lambda plant: {"remedy": "thread"},
    r"dynamic=True": lambda plant: {"remedy": "dynamic"},
    r"fewer changes of tensor size|CPU quota": lambda plant: {"remedy": "never"},
    r"adding sm\.SlowStepDetector": lambda plant: {"detects_slow_steps": True},
    r"a local disk": lambda plant: {"remedy": "local disk"},
    r"no other job uses|fewer threads": lambda plant: {"remedy": "never"},
    r"less work for the slow samples": lambda plant: {"slow_batch": plant.slow_batch / 10},
    r"batches of equal length on all ranks": lambda plant: {"extra_compute": 0.0},
}
"""What a user would change for advice that is no setting. They make such work ten times faster."""
