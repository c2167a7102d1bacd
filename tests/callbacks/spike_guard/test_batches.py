"""The batches behind a spike, through the real trainers and the command."""

import errno
import os
import re

import lightning
import numpy as np
import pytest
import torch
import transformers
from pytest import approx
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, default_collate

import stepmeter as sm
from stepmeter.loop import Loop
from stepmeter.store.files import replace_file
from stepmeter.store.mirror.manifest import is_mirrored
from support.poisoned import (
    POISON,
    Judge,
    Letters,
    named_samples,
    numbered,
    saved_spikes,
    slow_optimizer,
)
from support.processes import Child, on_ranks
from support.simulated_device import SimulatedQueue
from support.stored_runs import command
from support.strict_device import NoWaits
from support.toy import VOCABULARY, same_weights
from support.trainers import Job

FOLDER = "stepmeter-spikes"
CALM = 20
"""Steps before the poison."""


def job(kind, directory, poisoned, *callbacks, count=112, guard=None, **settings):
    guard = sm.SpikeGuard(**{"action": "record"} | (guard or {}))
    usual = {"model": Judge(), "data": numbered(count, poisoned), "optimizer": slow_optimizer}
    return Job(kind, directory, (*callbacks, guard), **usual | settings)


def of_steps(*steps):
    return {4 * (step - 1) + row for step in steps for row in range(4)}


def saved_steps(run):
    return [spike["step"] for spike in saved_spikes(run.run_dir)]


def warnings_of(run):
    return " ".join(event["text"] for event in run.events("warning"))


@pytest.fixture
def late(monkeypatch):
    """Records arrive two steps late, as on a GPU."""
    SimulatedQueue().install(monkeypatch)


@pytest.mark.usefixtures("late")
@pytest.mark.parametrize(("action", "accumulate"), [("record", 2), ("skip", 1)])
def test_a_poisoned_stretch_is_named_sample_by_sample(
    adapter, action, accumulate, tmp_path, capsys
):
    poisoned = range(81 * accumulate, 81 * accumulate + 9)
    guard = {"action": action, "tokenizer": Letters()}
    settings = {"count": 112 * accumulate, "accumulate": accumulate, "guard": guard}
    run = job(adapter, tmp_path, poisoned, **settings).run()
    printed = capsys.readouterr()
    assert f"stepmeter spikes {run.run_dir}" in printed.err
    for summary in (printed.out, command("summary", run.run_dir).stdout):
        assert f"with: stepmeter spikes {run.run_dir}\n" in summary
    assert sorted(named_samples(run.run_dir)) == list(poisoned)
    for spike in saved_spikes(run.run_dir):
        batches = torch.load(spike["files"][0], weights_only=True)
        losses = [sample["loss"] for sample in spike["samples"]]
        assert losses == sorted(losses, reverse=True)
        assert len(losses) == 4 * accumulate
        for sample in spike["samples"]:
            given = run.data[index := sample["fields"]["index"]]
            ids = batches[sample["micro_batch"]]["input_ids"][sample["row"]]
            assert torch.equal(ids, given["input_ids"])
            assert sample["loss"] == approx(run.model.losses[index], rel=1e-5)
            assert sample["text"] == Letters().decode(ids[given["attention_mask"] == 1].tolist())
            assert (sample["label_text"] is not None) == (index in poisoned)
    assert run.summary["saved_spike_steps"] == len(saved_steps(run))


def test_on_two_ranks_only_the_rank_with_the_poison_saves(adapter, tmp_path):
    # The samplers deal out rows in turn, and the Trainer whole batches.
    on_second = range(164, 168) if adapter == "transformers" else range(161, 168, 2)
    on_both = range(216, 224)

    def rank_main(rank):
        run = job(adapter, tmp_path, {*on_second, *on_both}, count=224)
        if adapter == "lightning":
            # Its own sampler would shuffle.
            run.data, run.trainer_options = run.data[rank::2], {"use_distributed_sampler": False}
        return run.run().model.losses

    truth = on_ranks(rank_main)
    named = named_samples(tmp_path / "run")
    assert sorted(named) == [*on_second, *on_both]
    assert all(s["loss"] == approx(truth[s["rank"]][i], rel=1e-5) for i, s in named.items())
    spikes = saved_spikes(tmp_path / "run")
    assert [(spike["step"], spike["ranks"]) for spike in spikes] == [(21, [1]), (28, [0, 1])]


def test_one_bad_sample_is_named_though_its_ranks_mean_is_ordinary(tmp_path):
    first = 64 * CALM
    poisoned = [first, *range(first + 1, first + 64, 2)]

    def rank_main(rank):
        model = Judge()
        model.head.bias.data[POISON] = -6
        job("loop", tmp_path, poisoned, count=first + 128, model=model, batch_size=32).run()
        return [model.losses[index] for index in range(first + rank, first + 64, 2)]

    losses = on_ranks(rank_main)[0]
    (spike,) = saved_spikes(tmp_path / "run")
    assert sum(losses) / len(losses) < spike["loss_limit"]
    assert set(poisoned) <= named_samples(tmp_path / "run").keys()


def test_without_samples_losses_the_ranks_own_loss_tells(tmp_path):
    def rank_main(rank):
        model = Judge(lambda loss, ids: 3 * loss)
        job("loop", tmp_path, range(161, 168, 2), count=200, model=model).run()

    on_ranks(rank_main)
    (spike,) = saved_spikes(tmp_path / "run")
    assert spike["ranks"] == [1]
    assert [(s["fields"]["index"], s["loss"]) for s in spike["samples"]] == [
        (index, None) for index in range(161, 168, 2)
    ]


def test_a_spike_of_the_gradient_norm_alone_is_saved_on_all_ranks(tmp_path):
    def rank_main(rank):
        def steep(loss, ids):
            is_due = rank == 1 and len(model.losses) == 4 * (CALM + 1)
            return loss + 1e3 * is_due * (loss - loss.detach())

        job("loop", tmp_path, (), count=200, model=(model := Judge(steep))).run()

    on_ranks(rank_main)
    assert saved_spikes(tmp_path / "run", "--step", CALM + 1)[0]["ranks"] == [0, 1]


def test_recording_leaves_weights_statistics_and_rng_state_bit_identical(adapter, tmp_path):
    plain = job(adapter, tmp_path / "plain", of_steps(22, 23), monitored=False).run()
    rng_state = torch.get_rng_state()
    guarded = job(adapter, tmp_path, of_steps(22, 23)).run()
    assert saved_steps(guarded) == [22, 23]
    assert same_weights(plain.model, guarded.model)
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize(("accumulate", "smoothing"), [(2, 0.0), (1, 0.1)])
def test_a_causal_model_shifts_its_labels_itself(accumulate, smoothing, tmp_path):
    """With label smoothing the Trainer pops the labels, and computes the loss in its own way."""
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=8, n_layer=1, n_head=2)
    model, truth = transformers.GPT2LMHeadModel(config), {}
    model.lm_head.register_forward_hook(
        lambda *call: call[2] - 60 * (torch.arange(VOCABULARY) == POISON)
    )

    def note(module, args, kwargs, outputs):
        for ids, logits in zip(kwargs["input_ids"], outputs.logits, strict=True):
            loss = torch.nn.functional.cross_entropy(logits[:-1], ids[1:])
            truth[Letters().decode(ids.tolist())] = loss.item()

    model.register_forward_hook(note, with_kwargs=True)
    rows = torch.randint(1, POISON, (96 * accumulate, 40))
    rows[85 * accumulate, 1:] = POISON
    data = [{"input_ids": row, "labels": row} for row in rows]
    settings = {"trainer_options": {"label_smoothing_factor": smoothing}, "accumulate": accumulate}
    run = job("transformers", tmp_path, (), model=model, data=data, **settings).build()
    run.trainer.processing_class = Letters()
    (spike,) = saved_spikes(run.run().run_dir, "--step", 22)
    assert "labels" in torch.load(spike["files"][0], weights_only=True)[0]
    texts = [sample["text"] for sample in spike["samples"]]
    worst = Letters().decode(rows[85 * accumulate].tolist())
    assert worst in texts if smoothing else worst == texts[0]
    for sample in spike["samples"]:
        assert sample["loss"] == (None if smoothing else approx(truth[sample["text"]], rel=1e-5))
        assert sample["label_text"] is None


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch cannot compile this model")
@pytest.mark.usefixtures("late")
def test_a_compiled_loss_has_samples_losses_once_the_burst_is_known(tmp_path):
    (model := Judge()).compile(backend="aot_eager")
    run = job("loop", tmp_path, of_steps(21, 22, 23, 24, 25), model=model).run()
    assert saved_steps(run) == [21, 22, 23, 24, 25]
    named = named_samples(run.run_dir)
    assert named.keys() == of_steps(24, 25)
    assert all(s["loss"] == approx(model.losses[i], rel=1e-5) for i, s in named.items())


def test_a_checkpointed_loss_has_samples_losses_from_a_bursts_second_step(tmp_path):
    class Checkpointed(Judge):
        def forward(self, **batch):
            return checkpoint(super().forward, **batch, use_reentrant=False)

    run = job("transformers", tmp_path, of_steps(21, 22), model=Checkpointed())
    assert saved_steps(run.run()) == [21, 22]
    named = named_samples(run.run_dir)
    assert named.keys() == of_steps(22)
    assert all(s["loss"] == approx(run.model.losses[i], rel=1e-5) for i, s in named.items())


def overwriting_model():
    def wipe(loss, input_ids):
        # The backward pass needs the ids, so they are changed a step later.
        for earlier in seen[-1:]:
            earlier.zero_()
        seen.append(input_ids)
        return loss

    seen = []
    return {"model": Judge(wipe)}


def reusing_loader():
    def collate(samples):
        batch = default_collate(samples)
        buffer[:] = batch["input_ids"].numpy()
        return batch | {"input_ids": torch.from_numpy(buffer)}

    buffer = np.zeros((4, 8), np.int64)
    return {"collate": collate}


@pytest.mark.usefixtures("late")
@pytest.mark.parametrize("writer", [overwriting_model, reusing_loader])
def test_a_batch_that_is_written_to_is_saved_as_it_went_forward(writer, tmp_path):
    run = job("loop", tmp_path, of_steps(22), **writer()).run()
    (spike,) = saved_spikes(run.run_dir)
    (batch,) = torch.load(spike["files"][0], weights_only=True)
    assert torch.equal(batch["input_ids"], default_collate(run.data[84:88])["input_ids"])
    assert not spike["was_overwritten"]


@pytest.mark.usefixtures("late")
def test_a_first_write_after_copying_has_ended_is_reported(tmp_path):
    class Vandal(sm.Callback):
        def on_batch_begin(self, batch):
            if self.run.step == 22:
                self.batch["input_ids"].zero_()
            self.batch = batch

    run = job("loop", tmp_path, of_steps(22), Vandal()).run()
    assert "changed in place" in command("spikes", run.run_dir).stdout


@pytest.mark.usefixtures("late")
def test_a_spike_just_before_an_error_is_saved(adapter, tmp_path):
    class Crash(sm.Callback):
        def on_step_begin(self, run):
            if run.step == 22:
                raise RuntimeError("crash")

    with pytest.raises(RuntimeError, match="crash"):
        (run := job(adapter, tmp_path, of_steps(22), Crash())).run()
    assert named_samples(run.run_dir).keys() == of_steps(22)


@pytest.mark.parametrize("ending", ["pause", "error"])
def test_two_ranks_save_the_spike_that_was_in_flight_as_the_run_ended(ending, tmp_path):
    class End(sm.Callback):
        def on_step_begin(self, run):
            if run.step == 22 and ending == "error":
                raise RuntimeError("crash")
            if run.step == 19 and ending == "pause":
                run.request_pause()

    def rank_main(rank):
        run = job("loop", tmp_path, range(168, 176), End(), sm.Checkpoint(), count=224)
        with pytest.raises((RuntimeError, SystemExit)):
            run.run()
        return len(run.rows) if rank == 0 else None

    assert on_ranks(rank_main)[0] == 22
    (spike,) = saved_spikes(tmp_path / "run")
    assert sorted(sample["fields"]["index"] for sample in spike["samples"]) == [*range(168, 176)]


def test_a_long_burst_leaves_room_for_a_later_spike(tmp_path):
    poisoned = of_steps(*range(21, 33)) | {4 * 45}
    run = job("loop", tmp_path, poisoned, count=192, guard={"max_files": 4}).run()
    assert len(steps := saved_steps(run)) == 4
    assert steps[-1] == 46
    assert len(list((run.run_dir / FOLDER).iterdir())) == 8
    assert warnings_of(run).count("exceed the cap of 4 files") == 1
    dropped = {step for event in run.events("spike_batches") for step in event["over_cap"]}
    assert dropped == set(range(21, 33)) - set(steps)


def test_the_cap_holds_and_nothing_is_saved_twice_after_a_kill(tmp_path):
    class Kill(sm.Callback):
        def on_step_begin(self, run):
            if run.step == 26:
                os._exit(9)

    def attempt(*callbacks, **settings):
        poisoned, guard = of_steps(21, 24, 25, 36, 38, 39), {"max_bytes": 20_000}
        callbacks += (sm.Checkpoint(every_steps=22, asynchronous=False),)
        return job("loop", tmp_path, poisoned, *callbacks, count=160, guard=guard, **settings).run()

    assert Child(attempt, Kill()).wait() == 9
    assert [spike["step"] for spike in saved_spikes(tmp_path / "run")] == [21, 24, 25]
    run = attempt(resume=sm.latest_checkpoint(tmp_path / "run"))
    files = list(run.run_dir.rglob("step-*"))
    assert 15_000 < sum(file.stat().st_size for file in files) <= 20_000
    assert len(files) == 2 * len(steps := saved_steps(run))
    assert min(steps) <= 25 < 36 <= max(steps)
    assert "exceed the cap" in warnings_of(run)


def test_a_fresh_run_sets_the_earlier_runs_batches_aside(tmp_path):
    job("loop", tmp_path, of_steps(21)).run()
    run = job("loop", tmp_path, of_steps(23)).run()
    assert saved_steps(run) == [23]
    assert len(list(run.run_dir.glob(f"abandoned/*/{FOLDER}/step-21-rank-0.*"))) == 2


def test_a_full_disk_does_not_end_the_run(tmp_path, monkeypatch):
    def fill_up(path):
        if path.suffix == ".json" and "21" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace_file(path)

    monkeypatch.setattr("stepmeter.callbacks.batch_files.replace_file", fill_up)
    run = job("loop", tmp_path, of_steps(21, 25)).run()
    assert run.summary["ended"]["cause"] == "finished"
    assert "No space left on device" in warnings_of(run)
    assert {file.stem for file in (run.run_dir / FOLDER).iterdir()} == {"step-25-rank-0"}


def test_a_classifier_with_file_names_and_parts_that_cannot_be_pickled(tmp_path):
    def collate(samples):
        images, labels, names = default_collate(samples)
        return {"image": images, "label": labels, "path": names, "augment": lambda: None}

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 3))
    model[1].bias.data[2] = -60
    data = [(torch.rand(3, 2, 2), 2 if i == 90 else i % 2, f"{i}.png") for i in range(100)]
    guard, optimizer = sm.SpikeGuard("record"), slow_optimizer(model)
    with Loop(model, optimizer, guard, run_dir=tmp_path) as loop:
        for batch in loop.batches(DataLoader(data, 4, collate_fn=collate)):
            loop.backward(torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]))
            optimizer.step()
            optimizer.zero_grad()
    (spike,) = saved_spikes(tmp_path, "--step", 23)
    named = [sample["fields"] for sample in spike["samples"] if sample["above_limit"]]
    assert named == [{"label": 2, "path": "90.png"}]
    assert torch.load(spike["files"][0], weights_only=True)[0]["augment"] == "<function>"


@pytest.mark.parametrize("owner", ["module", "datamodule"])
def test_lightning_finds_the_tokenizer(owner, tmp_path):
    run = job("lightning", tmp_path, of_steps(22)).build()
    data = lightning.LightningDataModule.from_datasets(run.data, batch_size=4)
    data.train_dataloader = lambda: run.loader(run.data)
    (run.module if owner == "module" else data).tokenizer = Letters()
    run.trainer.fit(run.module, datamodule=data)
    assert named_samples(run.run_dir)[84]["text"] == Letters().decode(run.data[84]["input_ids"])


def test_no_sample_reaches_the_logs_the_report_or_a_mirror(tmp_path):
    class Secret:
        def decode(self, ids):
            return "a private sentence"

    run = job("transformers", tmp_path, of_steps(22), guard={"tokenizer": Secret()}).run()
    assert command("report", run.run_dir).exit_code == 0
    files = (path for path in run.run_dir.rglob("*") if path.is_file())
    (telling,) = [path for path in files if b"a private sentence" in path.read_bytes()]
    assert telling.parent == run.run_dir / FOLDER
    assert not is_mirrored(FOLDER)
    assert re.search(rf"(?m)^/{FOLDER}/\*$", (run.run_dir / ".gitignore").read_text())


def test_without_files_nothing_is_saved(tmp_path):
    run = job("loop", tmp_path, of_steps(22), guard={"max_files": 0}).run()
    assert run.events("spike")
    assert not (run.run_dir / FOLDER).exists()


@pytest.mark.parametrize(
    "options", [{"max_files": -1}, {"max_bytes": "1GB"}, {"tokenizer": "gpt2"}]
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must"):
        sm.SpikeGuard(**options)


@pytest.mark.gpu
def test_on_a_gpu_a_step_does_not_wait_and_the_samples_are_named(tmp_path):
    class UntilTheSpike(NoWaits):
        def on_step_begin(self, run):
            torch.cuda.set_sync_debug_mode("error" if 5 <= run.step < CALM else "default")

    (model := Judge()).note = lambda *args: None
    loaded = DataLoader(numbered(112, of_steps(22)), 4)
    data = [{name: value.cuda() for name, value in batch.items()} for batch in loaded]
    settings = {"data": data, "batch_size": 1, "collate": lambda batches: batches[0]}
    run = job("loop", tmp_path, (), UntilTheSpike(), model=model, device="cuda", **settings).run()
    assert named_samples(run.run_dir).keys() == of_steps(22)
