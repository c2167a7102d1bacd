"""Ranks with disks of their own load a checkpoint that only rank 0's disk has."""

import os
from pathlib import Path

import pytest
import torch.distributed as dist
import transformers

import stepmeter as sm
from stepmeter.checkpoint import sending
from support import fsdp
from support.poison import RollsBack, Sees
from support.processes import on_ranks
from support.resuming import job, path_of, warnings_of
from support.toy import VOCABULARY, Toy, same_weights, sentences
from support.trainers import ADAPTERS

HERE = Path("/proc/self/cwd")
"""The same path on every rank, which leads each to a folder of its own."""

pytestmark = pytest.mark.skipif(not HERE.exists(), reason="it needs Linux's /proc")


def enter(node):
    node.mkdir(exist_ok=True)
    os.chdir(node)


def train(kind, *callbacks, restore_best=True, model=None, **settings):
    """It rolls back from step 4 to step 2, and step 1 is its best."""

    def weights(run):
        return {name: each.clone() for name, each in fsdp.whole_weights(model).items()}

    model = model or Toy(keeps_truth=False)
    saving = sm.Checkpoint(
        1, keep_last=None, monitor=lambda run: run.step, mode="min", restore_best=restore_best
    )
    usual = {"model": model, "data": sentences(12 * dist.get_world_size())}
    usual |= {"val_data": sentences(12), "val_every_steps": 1}
    seen = Sees(weights)
    run = job(kind, HERE, RollsBack(4, 2), saving, seen, *callbacks, **usual | settings).run()
    dist.barrier()
    return run, seen.seen


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_rollback_and_restore_best_need_no_shared_disk(kind, sharded, tmp_path):
    def main(rank):
        sending._PIECE_BYTES = 5000
        enter(tmp_path / str(rank))
        run, seen = train(kind, sharded=sharded)
        assert same_weights(seen[4], seen[2])
        assert same_weights(fsdp.whole_weights(run.model), seen[1])
        if kind == "transformers":
            assert run.trainer.state.best_model_checkpoint == str(path_of(run, 1))

    on_ranks(main)
    run = job(kind, tmp_path / "0")
    assert run.events("message")[-1]["text"].startswith("restored the weights of step 1")
    assert not warnings_of(run)
    assert not list(tmp_path.glob("1/run/*checkpoint*"))


def test_a_node_gets_one_copy_and_ignores_its_own_file_of_that_name(tmp_path):
    def main(rank):
        enter(tmp_path / str(min(rank, 1)))
        written, append = [], sending._append
        sending._append = lambda path, piece: (written.append(path.name), append(path, piece))
        _, seen = train("loop", restore_best=False)
        assert same_weights(seen[4], seen[2])
        return written

    (tmp_path / "1/run/.checkpoint-copy-left.tmp").mkdir(parents=True)
    job("loop", tmp_path / "1", sm.Checkpoint(every_steps=2, keep_last=None)).run()
    assert sorted(on_ranks(main, 3)) == [[], [], ["checkpoint-2.ckpt"]]
    assert not list(tmp_path.glob("1/run/.checkpoint*"))


@pytest.mark.parametrize("function", ["_read", "_append"])
def test_a_copy_that_fails_is_a_warning_and_loads_nothing(function, tmp_path):
    def fail(*_):
        raise OSError(28, "No space left on device")

    def main(rank):
        enter(tmp_path / str(rank))
        setattr(sending, function, fail)
        run, seen = train("loop")
        assert not same_weights(seen[4], seen[2])
        return run.model.state_dict()

    assert same_weights(*on_ranks(main))
    run = job("loop", tmp_path / "0")
    assert "No space left" in run.events("no_rollback")[0]["reason"]
    assert "could not restore the weights of step 1" in warnings_of(run)[-1]
    assert not list(tmp_path.glob("1/run/*checkpoint*"))


@pytest.mark.parametrize("sharded", [False, True])
def test_the_trainers_own_load_of_the_best_model_needs_no_shared_disk(sharded, tmp_path):
    def main(rank):
        enter(tmp_path / str(rank))
        seen = Sees(lambda run: {k: v.clone() for k, v in fsdp.whole_weights(run.model).items()})
        options = {"load_best_model_at_end": True, "save_strategy": "epoch"}
        model = Toy(lambda model, loss: loss + 9 * (len(seen.seen) > 3), keeps_truth=False)
        settings = {"data": sentences(24), "val_data": sentences(8), "trainer_options": options}
        job(
            "transformers", HERE, sm.Checkpoint(), seen, model=model, sharded=sharded, **settings
        ).run()
        assert same_weights(fsdp.whole_weights(model), seen.seen[3])

    on_ranks(main)


def test_every_rank_gets_the_best_weights_of_a_model_that_is_saved_in_another_layout(tmp_path):
    def main(rank):
        enter(tmp_path)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
        config = transformers.MixtralConfig(vocab_size=VOCABULARY, **sizes)
        run, seen = train("transformers", model=transformers.MixtralForCausalLM(config))
        assert same_weights(run.model, seen[1])

    on_ranks(main)


def test_all_ranks_restore_again_if_a_hook_changes_the_weights_on_one(tmp_path):
    class Spoils(sm.Callback):
        def on_train_end(self, ending):
            next(self.run.model.parameters()).data.add_(self.run.rank)

    def main(rank):
        enter(tmp_path / str(rank))
        run, seen = train("lightning", Spoils())
        assert same_weights(run.model, seen[1])

    on_ranks(main)
