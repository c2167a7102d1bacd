"""Ranks that share a batch. The truth is the same job in one process."""

import math

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import transformers
from pytest import approx
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.data import default_collate

import stepmeter as sm
import stepmeter.lightning
import stepmeter.transformers
from support.processes import forget_accelerator, on_ranks
from support.resuming import At, record_of, warnings_of
from support.simulated_device import SimulatedQueue
from support.toy import Toy, sentences
from support.trainers import Job, Module, OrderedTrainer, lightning_trainer

pytestmark = pytest.mark.slow

LENGTH = 16
PEAK = 1e9


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def texts():
    ids = torch.randint(1, 32, (24, LENGTH), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row, "position_ids": torch.arange(LENGTH)} for row in ids]


def train_llama(directory, model, *callbacks, resume=None, **options):
    options = {"use_cpu": True, "logging_steps": 1, "save_strategy": "no", **options}
    arguments = transformers.TrainingArguments(
        directory / "run",
        per_device_train_batch_size=2,
        num_train_epochs=1,
        learning_rate=0.01,
        report_to="none",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        **options,
    )
    monitor = stepmeter.transformers.Monitor(*callbacks, sm.Mfu(peak=PEAK), source_units=10)
    trainer = OrderedTrainer(model, arguments, train_dataset=texts(), callbacks=[monitor])
    trainer.train(resume_from_checkpoint=resume)
    return trainer.state.log_history[:-1]


def flops_of(job, ranks):
    """Of the last step. A step that is counted has no MFU."""
    return job.rows[-1]["mfu"] * job.rows[-1]["step_ms"] / 1000 * PEAK * ranks


def assert_counts_are_those_of_one_process(job, alone):
    for name in ("batch_size", "sequence_length", "units", "padded_units"):
        assert job.column(name) == alone.column(name), name
    assert set(job.column("padded_units")) == {2 * LENGTH}
    assert job.summary["source_units"] == alone.summary["source_units"]
    assert flops_of(job, 2) == approx(flops_of(alone, 1), rel=1e-3)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    job = Job("transformers", tmp_path_factory.mktemp("alone"))
    job.logs = train_llama(job.directory, llama())
    forget_accelerator()
    return job


def split_llama(directory):
    config = transformers.distributed.DistributedConfig(tp_size=2)
    return transformers.LlamaForCausalLM.from_pretrained(directory, distributed_config=config)


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="needs DistributedConfig")
def test_tensor_parallelism_in_hugging_face(alone, tmp_path, monkeypatch):
    # Accelerate's check for a GPU.
    monkeypatch.setattr("accelerate.ParallelismConfig._validate_accelerator", lambda *args: None)
    llama().save_pretrained(tmp_path / "model")

    def on_rank(rank):
        for name, clip in (("clipped", 0.1), ("free", 0.0)):
            callbacks = (sm.NanGuard(), sm.TensorStats())
            model = split_llama(tmp_path / "model")
            train_llama(tmp_path / name, model, *callbacks, max_grad_norm=clip)
        train_llama(tmp_path / "usual", split_llama(tmp_path / "model"))
        model = split_llama(tmp_path / "model")
        with pytest.raises(ValueError, match="Set save_only_model=True"):
            train_llama(tmp_path / "refused", model, sm.Checkpoint())
        model = split_llama(tmp_path / "model")
        train_llama(tmp_path / "saved", model, sm.Checkpoint(), save_only_model=True)
        saved = type(model).from_pretrained(sm.latest_checkpoint(tmp_path / "saved" / "run"))
        for name, weight in model.named_parameters():
            weight = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
            assert torch.equal(weight, saved.get_parameter(name))

    on_ranks(on_rank)
    job = Job("transformers", tmp_path / "usual")
    for name in ("loss", "grad_norm"):
        assert job.column(name) == approx([log[name] for log in alone.logs], rel=1e-3)
    assert_counts_are_those_of_one_process(job, alone)
    for name in ("clipped", "free"):
        other = Job("transformers", tmp_path / name)
        assert other.rows[0]["grad_norm"] == approx(alone.logs[0]["grad_norm"], rel=1e-3)
        assert "TensorStats leaves out the weights" in warnings_of(other)[0]


def test_ulysses_counts_every_token_and_flop(alone, tmp_path):
    pytest.importorskip("deepspeed")
    from accelerate import ParallelismConfig
    from accelerate.utils import DeepSpeedSequenceParallelConfig

    from support.zero import allow_cpu, deepspeed

    if deepspeed.__version__.startswith("0.18."):
        pytest.skip("its loader for Ulysses fails on gloo")

    def on_rank(rank):
        allow_cpu()
        handler = DeepSpeedSequenceParallelConfig(
            sp_seq_length_is_variable=True, sp_attn_implementation="sdpa"
        )
        config = {
            "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_clipping": "auto",
        }
        parallelism = ParallelismConfig(sp_size=2, sp_backend="deepspeed", sp_handler=handler)
        options = {"deepspeed": config, "parallelism_config": parallelism, "use_cpu": False}
        callbacks = (sm.LanguageModelStats(), sm.Checkpoint(every_steps=5, keep_last=None))
        return train_llama(tmp_path, llama(), *callbacks, resume=resume, **options)

    resume = None
    logs, _ = on_ranks(on_rank)
    job = Job("transformers", tmp_path)
    assert job.column("loss") == approx([log["loss"] for log in alone.logs], rel=1e-3)
    assert job.column("grad_norm") == approx([log["grad_norm"] for log in logs], rel=1e-3)
    assert_counts_are_those_of_one_process(job, alone)
    values = {name: value for step, name, value in job.metrics if step == 1}
    assert values["loss_first_1024"] == approx(job.rows[0]["loss"], rel=1e-4)
    losses, resume = job.column("loss"), str(job.run_dir / "checkpoint-5")
    on_ranks(on_rank)
    assert len(job.events("resume")) == 1
    assert job.column("loss") == losses


class SplitModule(Module):
    """With `shards_logits`, each rank has half the vocabulary, and the loss is a DTensor."""

    shards_logits = False

    def configure_model(self):
        head = RowwiseParallel()
        plan = {"hidden": ColwiseParallel(), "head": head}
        if self.shards_logits:
            plan = {"head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)}
        parallelize_module(self.model, self.device_mesh["tensor_parallel"], plan)

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch)["loss"]
        return {"loss": loss, "doubled": loss.detach() * 2}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, 0.9, foreach=False)


def fit_split(directory, *callbacks, shards_logits=False, resume=None, model=None):
    job = Job("lightning", directory, model=model or Toy(dropout=0, keeps_truth=False))
    module = SplitModule(job)
    module.shards_logits = shards_logits
    monitor = stepmeter.lightning.Monitor(*callbacks, run_dir=job.run_dir, verbosity="silent")
    strategy = pl.strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    options = {"strategy": strategy, "devices": 2, "max_epochs": 2, "limit_val_batches": 0}
    options |= {"use_distributed_sampler": False}
    with pytest.MonkeyPatch.context() as patch, loss_parallel():
        # Lightning removes it as a fit ends.
        patch.setenv("WORLD_SIZE", "2")
        trainer = lightning_trainer(directory, [monitor], **options)
        try:
            trainer.fit(module, job.loader(job.data), ckpt_path=resume)
        finally:
            patch.setenv("WORLD_SIZE", "2")
    dist.barrier()
    return job


@pytest.mark.parametrize("late", [False, True], ids=["host", "simulated"])
def test_tensor_parallelism_in_lightning(late, tmp_path, monkeypatch):
    def on_rank(rank):
        if late:
            SimulatedQueue(seed=rank).install(monkeypatch)
        for shards_logits in (False, True):
            data = [default_collate(sentences(3))]
            validation = sm.Validation(lambda module, batch: module.model(**batch)["loss"], data)
            callbacks = (sm.NanGuard(), sm.Mfu(peak=PEAK), validation)
            fit_split(tmp_path / str(shards_logits), *callbacks, shards_logits=shards_logits)

    on_ranks(on_rank)
    truth = Job("lightning", tmp_path, model=Toy(dropout=0), epochs=2, monitored=False).run().truth
    for shards_logits in (False, True):
        job = Job("lightning", tmp_path / str(shards_logits))
        for name in ("loss", "grad_norm", "units"):
            assert job.column(name) == approx([getattr(step, name) for step in truth], rel=1e-4)
        doubled = [value for _, name, value in job.metrics if name == "doubled"]
        assert doubled == approx([2 * step.loss for step in truth], rel=1e-4)
        assert [event["samples"] for event in job.events("validation")] == [3, 3]
        assert set(job.column("mfu")) == {None}
        assert any("Pass sm.Mfu(flops=" in text for text in warnings_of(job))


def test_a_tensor_parallel_run_is_guarded_and_resumes_exactly(tmp_path):
    def on_rank(rank):
        whole = fit_split(tmp_path / "whole", sm.Checkpoint(every_steps=2))
        model = Toy(dropout=0, keeps_truth=False)

        def poison(run):
            if rank == 1:
                model.hidden.register_forward_hook(lambda module, args, out: out * math.nan)

        callbacks = (sm.Checkpoint(every_steps=2), sm.NanGuard(), At(4, poison))
        with pytest.raises(sm.NonFiniteError, match="loss is not finite at step 4"):
            fit_split(tmp_path / "broken", *callbacks, model=model)
        dist.barrier()
        resume = sm.latest_checkpoint(tmp_path / "broken" / "run")
        resumed = fit_split(tmp_path / "broken", sm.Checkpoint(every_steps=2), resume=resume)
        assert resume.endswith("checkpoint-2.ckpt")
        assert record_of(resumed.run_dir) == record_of(whole.run_dir)

    on_ranks(on_rank)
