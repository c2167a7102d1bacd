"""Rollbacks and `restore_best` under FSDP2, which copy each rank's shards into its live tensors."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy

import stepmeter as sm
from stepmeter.checkpoint.sharded.shards import local_part
from support import fsdp
from support.poison import ROLLBACK, TARGET, RollsBack, Sees, by_hand, guarded, rollbacks_of
from support.processes import on_ranks
from support.resuming import job, path_of, warnings_of
from support.toy import Toy, same_weights, sentences
from support.trainers import ADAPTERS

each_adapter = pytest.mark.parametrize("kind", ADAPTERS)


def live_tensors(run):
    states = [run.plan.optimizers[0].state.get(each, {}) for each in run.model.parameters()]
    tensors = [*run.model.state_dict().values(), *(t for s in states for t in s.values())]
    return [local_part(each) for each in tensors if isinstance(each, torch.Tensor)]


def values(run):
    return [each.tolist() for each in live_tensors(run)]


def rolled_back(kind, directory, *callbacks, **settings):
    """From step 4 to step 2."""
    saving = sm.Checkpoint(every_steps=2, keep_last=None)
    usual = {"model": Toy(keeps_truth=False), "data": sentences(24), "sharded": True}
    return job(kind, directory, RollsBack(4, 2), saving, *callbacks, **usual | settings).run()


@each_adapter
def test_a_poisoned_run_ends_as_one_that_restores_and_skips_by_hand(kind, tmp_path):
    def main(rank):
        addresses = Sees(lambda run: [each.data_ptr() for each in live_tensors(run)])
        run = guarded(kind, tmp_path, addresses, sharded=True)
        # Lightning removes it after a fit.
        os.environ["WORLD_SIZE"] = "2"
        expected = by_hand(kind, tmp_path / "by-hand", sharded=True)
        assert same_weights(*(fsdp.whole_weights(each.model) for each in (run, expected)))
        assert addresses.seen[ROLLBACK] == addresses.seen[ROLLBACK - 1]
        assert rollbacks_of(run) == [(ROLLBACK, TARGET)]
        assert not warnings_of(run)

    on_ranks(main)


class Unusual(Toy):
    """With a tied weight, a frozen one, one that is not used, empty shards, and extra state."""

    def __init__(self):
        super().__init__(keeps_truth=False, width=7)
        self.head.weight = self.embedding.weight
        self.hidden.bias.requires_grad_(False)
        self.unused = torch.nn.Linear(1, 1)
        self.scale = torch.nn.Parameter(torch.ones(1))
        self.calls = 0

    def forward(self, input_ids, attention_mask=None, labels=None):
        self.calls += self.training
        outputs = super().forward(input_ids, attention_mask, labels)
        return outputs | {"loss": outputs["loss"] * self.scale[0]}

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@each_adapter
def test_an_unusual_model_goes_back_right_after_a_validation(kind, tmp_path):
    def look(run):
        used = [each for each in live_tensors(run) if each.any()]
        return [each.tolist() for each in used], model.calls

    def main(rank):
        seen, validation = Sees(look), {"val_data": sentences(12), "val_every_steps": 2}
        rolled_back(kind, tmp_path, seen, model=model, data=sentences(36), **validation)
        assert seen.seen[3] != seen.seen[2] == seen.seen[4]

    model = Unusual()
    on_ranks(main, 3)


def test_state_that_the_optimizer_has_dropped_comes_back_as_shards(tmp_path):
    class Drops(sm.Callback):
        def on_after_update(self, run):
            if run.step + 1 == 4:
                run.plan.optimizers[0].state.clear()

    def main(rank):
        seen = Sees(values)
        rolled_back("loop", tmp_path, Drops(), seen)
        assert seen.seen[4] == seen.seen[2]

    on_ranks(main)


def test_lora_goes_back(tmp_path):
    peft = pytest.importorskip("peft")

    def main(rank):
        config, seen = peft.LoraConfig(target_modules=["hidden"]), Sees(values)
        model = peft.get_peft_model(Toy(keeps_truth=False), config)
        rolled_back("transformers", tmp_path, seen, model=model)
        assert seen.seen[3] != seen.seen[2] == seen.seen[4]

    on_ranks(main)


def stubborn():
    """On rank 1, its state has a copy of a buffer, into which a load is in vain."""

    def hook(model, state, prefix, metadata):
        if dist.get_rank():
            state[f"{prefix}steps"] = copy.deepcopy(state[f"{prefix}steps"])

    model = Toy(lambda model, loss: (model.steps.add_(1), loss)[1], keeps_truth=False)
    model.register_buffer("steps", torch.zeros(()))
    model.register_state_dict_post_hook(hook)
    return model


@each_adapter
def test_a_load_that_does_not_take_on_one_rank_is_never_called_done(kind, tmp_path):
    def main(rank):
        with pytest.raises(sm.CheckpointError, match=r"Could not roll back.*steps differs"):
            rolled_back(kind, tmp_path / "rollback", model=stubborn())
        saving = sm.Checkpoint(monitor=lambda run: run.step, mode="min", restore_best=True)
        settings = {"model": stubborn(), "val_data": sentences(8), "sharded": True}
        job(kind, tmp_path, saving, **settings).run()

    on_ranks(main)
    run = job(kind, tmp_path)
    [warning] = warnings_of(run)
    assert "could not restore" in warning
    assert not run.events("message")


def test_a_file_of_whole_tensors_is_no_target_for_a_sharded_model(tmp_path):
    def main(rank):
        job("loop", tmp_path, sm.Checkpoint(), data=sentences(16), epochs=1).run()
        dist.barrier()
        resume = sm.latest_checkpoint(tmp_path / "run")
        rolled_back("loop", tmp_path, resume=resume, data=sentences(16))

    on_ranks(main)
    run = job("loop", tmp_path)
    assert path_of(run, 2).is_file()
    assert "not saved as shards" in run.events("no_rollback")[0]["reason"]


@pytest.mark.parametrize(
    ("kind", "setting"),
    [("lightning", "save_distributed_checkpoint"), ("transformers", "SHARDED_STATE_DICT")],
)
def test_a_trainer_that_is_set_to_gather_is_refused_a_rollback(kind, setting, tmp_path):
    def main(rank):
        if kind == "lightning":
            options = {"strategy": ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)}
        else:
            options = fsdp.trainer_arguments("FULL_STATE_DICT")
        with pytest.raises(ValueError, match=f"cannot roll back.*{setting}"):
            rolled_back(kind, tmp_path, trainer_options=options)

    on_ranks(main)
