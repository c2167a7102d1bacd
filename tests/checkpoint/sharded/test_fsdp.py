"""Background saves under FSDP2, through the real trainers on CPU ranks."""

import math
import os
import shutil
import signal
import threading

import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import stepmeter as sm
from stepmeter.checkpoint.finite_check import FiniteCheck
from stepmeter.checkpoint.sharded import channel, distcp, writing
from stepmeter.engine.gradients import whole
from stepmeter.loop import state as loop_state
from stepmeter.store import commit
from support import fsdp
from support.processes import on_ranks, start_ranks
from support.resuming import At, job, noisy, path_of, record_of, steps_in, warnings_of
from support.simulated_copier import SimulatedCopier
from support.toy import Toy, same_weights, sentences
from support.trainers import ADAPTERS

each_adapter = pytest.mark.parametrize("kind", ADAPTERS)


def sharded(kind, directory, *callbacks, **settings):
    usual = {"model": Toy(noisy, keeps_truth=False), "data": sentences(24), "sharded": True}
    return job(kind, directory, *callbacks, **usual | settings)


def finish(run):
    """The whole weights, once rank 0 has closed the logs."""
    run.run()
    dist.barrier()
    return fsdp.whole_weights(run.model)


def weights_in(run, step, scratch):
    """Put together by torch alone."""
    folder = path_of(run, step)
    dcp_to_torch_save(next(folder.glob("pytorch_model_fsdp_0"), folder), scratch)
    saved = torch.load(scratch, weights_only=False)
    weights = saved.get("model") or saved["state_dict"]
    return {name.removeprefix("model."): value for name, value in weights.items()}


def doubts_of(run):
    return [text for text in warnings_of(run) if not text.startswith("moved the data from after")]


def before(owner, name, action):
    """In a forked rank, which needs no undoing."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args: (action(), original(*args))[1])


def moments_of(optimizer):
    states = optimizer.state.values()
    return [
        (float(s["step"]), whole(s["exp_avg"]).tolist(), whole(s["exp_avg_sq"]).tolist())
        for s in states
    ]


class Weights(sm.Callback):
    def __init__(self):
        self.by_step = {}

    def on_after_update(self, run):
        weights = fsdp.whole_weights(run.model).items()
        self.by_step[run.step + 1] = {k.removeprefix("model."): v.clone() for k, v in weights}


@each_adapter
def test_each_rank_writes_its_step_while_training_goes_on_and_a_resume_is_exact(kind, tmp_path):
    def main(rank):
        # Step 2's write cannot begin before step 3 has changed the weights.
        went_on, seen = threading.Event(), Weights()
        before(FiniteCheck, "first_non_finite", lambda: went_on.wait(60))
        saving = sm.Checkpoint(every_steps=2, keep_last=None)
        run = sharded(kind, tmp_path / "whole", saving, seen, At(4, lambda run: went_on.set()))
        unbroken = finish(run)
        if rank == 0:
            for step in (2, 4, 6):
                assert same_weights(weights_in(run, step, tmp_path / "file"), seen.by_step[step])
            assert [e["asynchronous"] for e in run.events("checkpoint")] == [True, True, False]
            assert run.events("message") == warnings_of(run) == []
            sizes = [p.stat().st_size for p in path_of(run, 2).rglob("__1_0.distcp")]
            assert sum(sizes) > 3 * 4 * sum(map(torch.numel, unbroken.values())) / 2
            shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
        dist.barrier()
        resumed = sharded(kind, tmp_path / "resumed", sm.Checkpoint(every_steps=2))
        resumed.resume = str(path_of(resumed, 2))
        assert same_weights(finish(resumed), unbroken)
        assert not doubts_of(resumed)
        assert record_of(resumed.run_dir) == record_of(run.run_dir)

    on_ranks(main)


@pytest.mark.parametrize(
    ("kind", "ranks", "monitored"),
    [
        ("lightning", 3, False),
        ("transformers", 3, False),
        ("lightning", 1, True),
        ("transformers", 3, True),
        ("loop", 3, True),
    ],
)
def test_it_loads_on_another_number_of_ranks_with_or_without_stepmeter(
    kind, ranks, monitored, tmp_path
):
    def launch(at_update, *callbacks, **settings):
        seen = []

        def make(model):
            def note(optimizer, *_):
                # torch's loader takes a step at a learning rate of 0, to make the state.
                if optimizer.param_groups[0]["lr"]:
                    weights = fsdp.whole_weights(model).items()
                    seen.append(({k: v.tolist() for k, v in weights}, moments_of(optimizer)))

            optimizer = torch.optim.AdamW(model.parameters(), 0.05)
            optimizer.register_step_pre_hook(note)
            return optimizer

        run = sharded(kind, tmp_path, *callbacks, optimizer=make, **settings)
        run.resume = str(path_of(run, 2)) if at_update == 0 else None
        finish(run)
        return seen[at_update], doubts_of(run)

    saved, _ = on_ranks(lambda rank: launch(2, sm.Checkpoint(every_steps=2, keep_last=None)))[0]
    for loaded, doubts in on_ranks(
        lambda rank: launch(0, sm.Checkpoint(), monitored=monitored), ranks
    ):
        assert loaded == saved
        assert not monitored or f"saved on 2 rank(s) and runs on {ranks}" in " ".join(doubts)


def test_a_loop_resumes_from_shards_without_sharding(tmp_path):
    weights = on_ranks(lambda rank: finish(sharded("loop", tmp_path / "a", sm.Checkpoint())))[0]
    resume = sm.latest_checkpoint(tmp_path / "a/run")
    assert same_weights(job("loop", tmp_path / "b", resume=resume).run().model, weights)


@pytest.mark.parametrize("was_sharded", [True, False])
def test_a_sharded_loop_resumes_from_one_file_of_whole_tensors(was_sharded, tmp_path):
    """Format version 1 has such a file for a sharded model too."""

    def first(rank):
        loop_state.hides_gradients = lambda model: was_sharded
        saving = sm.Checkpoint(every_steps=2, keep_last=None)
        return finish(sharded("loop", tmp_path / "a", saving, sharded=was_sharded))

    unbroken, file = on_ranks(first)[0], tmp_path / "a/run/checkpoint-2.ckpt"
    assert file.is_file()
    resumed = on_ranks(lambda rank: finish(sharded("loop", tmp_path / "b", resume=file)))[0]
    torch.testing.assert_close(resumed, unbroken, **({"rtol": 0, "atol": 0} if was_sharded else {}))


@each_adapter
def test_retention_keeps_the_best_and_restores_it(kind, tmp_path):
    def main(rank):
        scores, seen = {2: 3.0, 4: 1.0, 6: 2.0, 8: 4.0, 10: 5.0, 12: 6.0}, Weights()
        saving = sm.Checkpoint(
            every_steps=2,
            keep_last=1,
            monitor=lambda run: scores[run.step],
            mode="min",
            restore_best=True,
        )
        validation = {"val_data": sentences(8), "val_every_steps": 2}
        run = sharded(kind, tmp_path, saving, seen, epochs=4, **validation)
        assert same_weights(finish(run), seen.by_step[4])
        assert steps_in(run.run_dir) == [4, 12]
        assert run.events("message")[-1]["text"].startswith("restored the weights of step 4")
        assert not list(run.run_dir.glob(".checkpoint*"))

    on_ranks(main)


@each_adapter
def test_a_fault_on_one_rank_is_raised_on_all_and_commits_nothing(kind, tmp_path):
    def main(rank):
        def fill_disk():
            if rank and steps_in(tmp_path / "run"):
                raise OSError(28, "No space left on device")

        before(distcp.FolderWriter, "write", fill_disk)
        with pytest.raises(sm.CheckpointError, match=r"checkpoint-4.*on rank 1, .*No space left"):
            sharded(kind, tmp_path, sm.Checkpoint(every_steps=2, keep_last=1)).run()

    on_ranks(main)
    assert steps_in(tmp_path / "run") == [2]
    assert not list((tmp_path / "run").glob(".checkpoint*"))


@each_adapter
def test_an_error_on_one_rank_lets_the_write_in_flight_end(kind, tmp_path):
    def doomed(rank):
        def fail(run):
            went_on.set()
            if rank:
                raise KeyError("a bad batch")

        went_on = threading.Event()
        before(FiniteCheck, "first_non_finite", lambda: went_on.wait(60))
        sharded(kind, tmp_path, sm.Checkpoint(every_steps=2), At(3, fail)).run()

    first, second = start_ranks(doomed, tmp_path / "store")
    try:
        with pytest.raises(AssertionError, match="a bad batch"):
            second.result()
        assert first.wait()
    finally:
        first.kill()
    assert sm.latest_checkpoint(tmp_path / "run") == str(path_of(job(kind, tmp_path), 2))


def test_a_nan_in_one_ranks_shard_is_not_saved(tmp_path):
    class Spoil(sm.Callback):
        def on_after_update(self, run):
            if run.rank and run.step + 1 == 4:
                run.model.head.bias.data.to_local()[0] = math.nan

    on_ranks(lambda rank: finish(sharded("loop", tmp_path, sm.Checkpoint(every_steps=2), Spoil())))
    assert steps_in(tmp_path / "run") == [2]
    assert "not saving step 4, or any other while head.bias is" in str(
        warnings_of(job("loop", tmp_path))
    )


@pytest.mark.parametrize(
    ("victim", "owner", "name"),
    [(1, distcp.FolderWriter, "write"), (0, distcp.FolderWriter, "finish"), (0, commit, "publish")],
)
def test_a_kill_during_a_save_leaves_the_one_before(victim, owner, name, tmp_path):
    def launch(folder):
        resume = sm.latest_checkpoint(tmp_path / folder / "run")
        saving = sm.Checkpoint(every_steps=2, keep_last=1)
        return finish(sharded("loop", tmp_path / folder, saving, resume=resume))

    def doomed(rank):
        def die():
            if rank == victim and steps_in(tmp_path / "broken/run"):
                os.kill(os.getpid(), signal.SIGKILL)

        channel._CLOSING_SECONDS = 0.1
        before(owner, name, die)
        launch("broken")

    children = start_ranks(doomed, tmp_path / "store")
    assert children[victim].wait() == -signal.SIGKILL
    children[1 - victim].kill()
    assert steps_in(tmp_path / "broken/run") == [2]
    resumed, unbroken = on_ranks(lambda rank: (launch("broken"), launch("whole")))[0]
    assert same_weights(resumed, unbroken)
    assert record_of(tmp_path / "broken/run") == record_of(tmp_path / "whole/run")
    assert not list((tmp_path / "broken/run").glob(".checkpoint*"))


@each_adapter
def test_without_a_shared_disk_rank_0_gets_every_part(kind, tmp_path):
    def main(rank):
        channel.PIECE_BYTES, writing._READ_BYTES = 3000, 5000
        (tmp_path / f"{rank}/run/.checkpoint-1.tmp").mkdir(parents=True)
        run = sharded(kind, tmp_path / str(rank), sm.Checkpoint(every_steps=2))
        return finish(run)

    weights = on_ranks(main)[0]
    assert same_weights(weights_in(job(kind, tmp_path / "0"), 6, tmp_path / "file"), weights)
    assert not list(tmp_path.glob("1/run/*checkpoint*"))


@each_adapter
def test_a_parameter_without_an_update_does_not_stop_a_resume(kind, tmp_path):
    def launch(folder, resume=None):
        model = Toy(noisy, keeps_truth=False)
        model.unused = torch.nn.Linear(3, 3)
        model.twin = model.hidden
        saving = sm.Checkpoint(every_steps=2, keep_last=None)
        run = sharded(kind, tmp_path / folder, saving, model=model, resume=resume)
        return finish(run), str(path_of(run, 2))

    def main(rank):
        unbroken, checkpoint = launch("whole")
        assert same_weights(launch("resumed", checkpoint)[0], unbroken)

    on_ranks(main)


def test_a_save_before_any_update_does_not_step_the_optimizer(tmp_path):
    class SkipFirst(sm.Callback):
        def on_before_update(self, update):
            if self.run.step == 0:
                update.optimizer.zero_grad()

    def launch(folder, *callbacks, resume=None):
        return finish(sharded("loop", tmp_path / folder, SkipFirst(), *callbacks, resume=resume))

    def main(rank):
        unsaved = launch("unsaved")
        assert same_weights(launch("saved", sm.Checkpoint(every_steps=1, keep_last=None)), unsaved)
        resume = str(tmp_path / "saved/run/checkpoint-1.ckpt")
        assert same_weights(launch("resumed", resume=resume), unsaved)

    on_ranks(main)


@pytest.mark.parametrize("kind", ["lightning", "transformers"])
def test_a_trainer_that_is_set_to_gather_blocks_and_names_the_setting(kind, tmp_path):
    def main(rank):
        if kind == "lightning":
            options = {"strategy": ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)}
        else:
            options = fsdp.trainer_arguments("FULL_STATE_DICT")
        finish(sharded(kind, tmp_path, sm.Checkpoint(every_steps=2), trainer_options=options))

    on_ranks(main)
    run = job(kind, tmp_path)
    assert not any(event["asynchronous"] for event in run.events("checkpoint"))
    (message,) = run.events("message")
    setting = "save_distributed_checkpoint" if kind == "lightning" else "SHARDED_STATE_DICT"
    assert setting in message["text"]


def test_lora_saves_the_keys_that_the_trainer_would(tmp_path):
    peft = pytest.importorskip("peft")

    def launch(folder, *callbacks, **settings):
        model = peft.get_peft_model(
            Toy(keeps_truth=False), peft.LoraConfig(target_modules=["hidden"])
        )
        run = sharded("transformers", tmp_path / folder, *callbacks, model=model, **settings)
        return finish(run), run

    def main(rank):
        saves = {"save_strategy": "steps", "save_steps": 2}
        _, plain = launch("plain", monitored=False, trainer_options=saves)
        unbroken, ours = launch("ours", sm.Checkpoint(every_steps=2, keep_last=None))
        assert same_weights(*(weights_in(run, 2, tmp_path / str(rank)) for run in (plain, ours)))
        assert path_of(ours, 2).joinpath("pytorch_model_fsdp_0/__1_0.distcp").stat().st_size
        names = [{path.name for path in path_of(run, 2).iterdir()} for run in (plain, ours)]
        assert names[0] ^ names[1] == {"stepmeter_files.json", "stepmeter_ranks.pt"}
        # With transformers 4, PEFT cannot load an adapter into shards, whoever saved it.
        if not transformers.__version__.startswith("4."):
            resumed, _ = launch("resumed", sm.Checkpoint(), resume=str(path_of(ours, 2)))
            assert same_weights(resumed, unbroken)

    on_ranks(main)


@each_adapter
def test_a_copy_beside_training_that_one_rank_spoils_is_replaced(kind, tmp_path):
    def halve_momentum(run):
        for state in run.plan.optimizers[0].state.values() if run.rank else ():
            state["exp_avg"].to_local().mul_(0.5)

    def main(rank):
        gpu, seen = SimulatedCopier(0).install(pytest.MonkeyPatch()), Weights()
        saving = sm.Checkpoint(every_steps=2, keep_last=9)
        model, spoil = Toy(keeps_truth=False, width=32), At(3, halve_momentum)
        run = sharded(kind, tmp_path, saving, seen, spoil, model=model, epochs=3)
        finish(run)
        assert gpu.downloads
        assert "not saving step 2, because something other" in str(warnings_of(run))
        steps = steps_in(run.run_dir)
        assert steps[0] == 4
        for step in steps:
            assert same_weights(weights_in(run, step, tmp_path / str(rank)), seen.by_step[step])

    on_ranks(main)
