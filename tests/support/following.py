"""Follows the verdict's advice as a user would: its settings are read from its text."""

import ast
import copy
import dataclasses
import re

from support.planted_costs import LONG, SHORT, run

_CALL = re.compile(r"([A-Za-z][\w.]*)\(([^()]*)\)")
_SETTING = re.compile(r'(\w+)=("[^"]*"|\{[^}]*\}|\d+\.\d+|\w+)')


def choices(advice):
    return advice.split(", or ")


def settings_in(text):
    return {name: ast.literal_eval(value) for name, value in _SETTING.findall(text)}


def followed(plant, choice):
    """A copy of `plant` that follows one of the advice's choices. It refuses to ignore one."""
    plant = dataclasses.replace(plant, loader={**plant.loader}, options={**plant.options})
    plant.wrappers, before = copy.copy(plant.wrappers), copy.copy(plant)
    understood = False
    for name, arguments in _CALL.findall(choice):
        if (settings := settings_in(arguments)) or name == "sm.Checkpoint":
            _CALLS[name](plant, settings)
            understood = True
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
    "sm.Validation": lambda plant, settings: setattr(
        plant, "validate_every", settings["every_steps"]
    ),
}


def _packed(plant):
    return {"lengths": [LONG] * (sum(plant.lengths) // LONG)}


def _smaller_validation(plant, percent=10):
    return {"validation_batches": max(round(plant.validation_batches * int(percent) / 100), 1)}


def _fewer_batches(plant):
    return {"options": plant.options | {"limit_val_batches": 2}}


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
    r"with SIGTERM": lambda plant: {"saves_on_failure": True, "checkpoint": plant.checkpoint},
    r"\.section\(name\)": lambda plant: {"has_section": True},
    r'section "upload" less often': lambda plant: {"hook_every": 10},
    r"less work in it|less logging and other work": lambda plant: {"hook": plant.hook / 10},
    r"batches of equal length on all ranks": lambda plant: {"extra_compute": 0.0},
}
"""What a user would change for advice that is no setting. They make such work ten times faster."""
