"""After a rollback each kind of optimizer goes on as a copy from the checkpoint's step does."""

import copy

import lightning.pytorch
import pytest
import torch
import transformers

import stepmeter as sm
from support.poison import RollsBack, Sees
from support.resuming import At, job
from support.toy import Toy, same_weights, sentences


def third_party(package, name, **options):
    def make(parameters):
        module = pytest.importorskip(package)
        optimizer = getattr(getattr(module, "optim", module), name)(parameters, 0.05, **options)
        getattr(optimizer, "train", lambda: None)()
        return optimizer

    return make


def galore(parameters):
    ranks = {"rank": 2, "update_proj_gap": 2, "scale": 1.0, "proj_type": "std"}
    groups = [{"params": [each for each in parameters if each.ndim == 2], **ranks}]
    return third_party("galore_torch", "GaLoreAdamW", no_deprecation_warning=True)(groups)


OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9),
    "fused": lambda parameters: torch.optim.AdamW(parameters, 0.05, fused=True),
    "NAdam": lambda parameters: torch.optim.NAdam(parameters, 0.05),
    "Adafactor": lambda each: transformers.Adafactor(each, 0.05, relative_step=False),
    "8-bit": third_party("bitsandbytes", "AdamW8bit", min_8bit_size=1),
    "schedule-free": third_party("schedulefree", "AdamWScheduleFree"),
    "GaLore": galore,
}


def repeating(kind, directory, *callbacks, **settings):
    """Every step has the same batch and learning rate, and draws nothing."""
    usual = {"model": Toy(dropout=0.0, keeps_truth=False), "data": sentences(4) * 8}
    usual |= {"shuffle": False, "scheduler": None, "steps": 7}
    return job(kind, directory, *callbacks, **usual | settings).run()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_steps_after_a_rollback_repeat_those_after_its_checkpoint(name, tmp_path):
    def optimizer(model):
        return OPTIMIZERS[name](model.parameters())

    weights = Sees(lambda run: copy.deepcopy(run.model.state_dict()))
    callbacks = sm.Checkpoint(1), RollsBack(4, 1), weights
    run = repeating("transformers", tmp_path, *callbacks, optimizer=optimizer)
    assert not same_weights(weights.seen[2], weights.seen[3])
    assert same_weights(weights.seen[6], weights.seen[3])
    assert run.column("loss")[4:] == run.column("loss")[1:4]


def test_state_that_the_checkpoint_lacks_is_removed_and_settings_stay(tmp_path):
    def optimizer(model):
        return torch.optim.AdamW(model.head.parameters(), 0.05)

    def unfreeze(run):
        [optimizer] = run.plan.optimizers
        optimizer.param_groups[0].update(lr=0.02, betas=(0.5, 0.9))
        optimizer.add_param_group({"params": run.model.hidden.parameters()})

    def look(run):
        [optimizer] = run.plan.optimizers
        first = optimizer.param_groups[0]
        return [int(each["step"]) for each in optimizer.state.values()], first["lr"], first["betas"]

    states = Sees(look)
    callbacks = sm.Checkpoint(2), RollsBack(5, 2), At(4, unfreeze), states
    repeating("loop", tmp_path, *callbacks, optimizer=optimizer)
    assert states.seen[4] == ([4, 4, 1, 1], 0.02, (0.5, 0.9))
    assert states.seen[5] == ([2, 2], 0.02, (0.5, 0.9))


def test_state_that_was_cleared_since_comes_back(tmp_path):
    clearing = At(3, lambda run: run.plan.optimizers[0].state.clear())
    unfreezing = At(4, lambda run: run.model.hidden.requires_grad_(True))
    freezing = At(3, lambda run: run.model.hidden.requires_grad_(False))
    callbacks = sm.Checkpoint(1), RollsBack(3, 1), clearing, freezing, unfreezing
    losses = repeating("loop", tmp_path, *callbacks).column("loss")
    assert losses[3:5] == losses[1:3]


def test_a_moving_average_does_not_take_the_place_of_the_weights(tmp_path):
    if not hasattr(lightning.pytorch.callbacks, "WeightAveraging"):
        pytest.skip("this Lightning has no WeightAveraging")
    averaging = [lightning.pytorch.callbacks.WeightAveraging()]
    callbacks = sm.Checkpoint(1), RollsBack(5, 3)
    run = repeating("lightning", tmp_path, *callbacks, trainer_callbacks=averaging)
    assert run.column("loss")[5:] == run.column("loss")[3:5]
