"""A real Llama with tied weights, sharded layer by layer in the ways that large runs use."""

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import stepmeter as sm
from stepmeter.engine.layer_hooks import plain_name
from stepmeter.loop import Loop
from support import fsdp
from support.poison import RollsBack, Sees
from support.processes import on_ranks
from support.resuming import job, path_of, warnings_of
from support.toy import VOCABULARY, same_weights, sentences

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.7", reason="torch's own backward fails with nested FSDP2 on a CPU"
)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2}
    sizes |= {"vocab_size": VOCABULARY + 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(tie_word_embeddings=True, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def shard(layout, model):
    shape, names = {
        "hsdp": ((2, 2), ("replicate", "shard")),
        "tensor_parallel": ((2, 2), ("shard", "tensor")),
    }.get(layout, ((dist.get_world_size(),), ("shard",)))
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=names)
    options = {"mesh": mesh if layout == "hsdp" else mesh["shard"]}
    if layout == "bf16":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    layers = model.model.layers
    for index, layer in enumerate(layers):
        if layout == "tensor_parallel":
            plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
            parallelize_module(layer.mlp, mesh["tensor"], plan | {"down_proj": RowwiseParallel()})
        elif layout == "wrapped":
            # The first adds a part to each name, and the second hides the part that it adds.
            layers[index] = checkpoint_wrapper(torch.compile(layer, backend="eager"))
        fully_shard(layers[index], **options)
    return fully_shard(model, **options)


def weights_of(model):
    return {plain_name(name): each.clone() for name, each in fsdp.whole_weights(model).items()}


def check(kind, directory, **settings):
    """A rollback, a resume that repeats it, and `restore_best`."""

    def launch(name, resume=None):
        model = llama()
        seen = Sees(lambda run: weights_of(model))
        saving = sm.Checkpoint(
            1, keep_last=None, monitor=lambda run: run.step, mode="min", restore_best=True
        )
        # The ranks that split a layer must get the same batch.
        data = [each for each in sentences(24) for _ in range(dist.get_world_size())]
        usual = {"data": data, "val_data": data[:16], "val_every_steps": 1, "epochs": 1}
        if kind == "lightning":
            usual["trainer_options"] = {"use_distributed_sampler": False, "limit_train_batches": 6}
            usual["trainer_options"]["limit_val_batches"] = 1
        usual |= {"model": model, "sharded": True, "resume": resume, "shuffle": False}
        run = job(kind, directory / name, RollsBack(4, 2), saving, seen, **usual | settings).run()
        dist.barrier()
        return run, seen.seen

    run, seen = launch("whole")
    assert not warnings_of(run)
    assert same_weights(seen[4], seen[2])
    assert same_weights(weights_of(run.model), seen[1])
    _, resumed = launch("resumed", str(path_of(run, 3)))
    assert same_weights(resumed[5], seen[5])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("lightning", "wrapped"),
        ("lightning", "tensor_parallel"),
        ("loop", "wrapped"),
        ("loop", "bf16"),
        ("loop", "hsdp"),
    ],
)
def test_it_rolls_back_resumes_and_restores(kind, layout, tmp_path):
    def main(rank):
        torch._dynamo.config.disable = True
        fsdp.shard = lambda model: shard(layout, model)
        check(kind, tmp_path)

    on_ranks(main, 4 if layout in ("hsdp", "tensor_parallel") else 2)


@pytest.mark.slow
def test_it_does_so_as_the_trainer_shards_and_wraps_it(tmp_path):
    def main(rank):
        torch._dynamo.config.disable = True
        options = fsdp.trainer_arguments() | {"fsdp": "full_shard auto_wrap"}
        options["fsdp_config"]["activation_checkpointing"] = True
        options |= {"torch_compile": True, "torch_compile_backend": "eager"}
        check("transformers", tmp_path, trainer_options=options, precision="bf16")

    on_ranks(main)


def with_fabric(model):
    strategy = ModelParallelStrategy(lambda model, mesh: shard("plain", model), 2, 1)
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    model = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    return fabric, model, optimizer, fabric.setup_dataloaders(DataLoader(sentences(48), 4))


def with_accelerate(model):
    fsdp.trainer_arguments()
    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin)
    optimizer = torch.optim.AdamW(model.parameters())
    return accelerator, *accelerator.prepare(model, optimizer, DataLoader(sentences(48), 4))


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [with_fabric, with_accelerate])
def test_a_loop_with_a_backend_resumes_and_rolls_back(prepare, tmp_path):
    def launch(name, resume=None):
        backend, model, optimizer, loader = prepare(llama())
        seen = Sees(lambda run: weights_of(model))
        schedule = sm.LearningRateScheduler(sm.schedules.WarmupCosine(0.03, warmup_steps=2))
        callbacks = RollsBack(4, 2), sm.Checkpoint(1, keep_last=None), schedule, seen
        settings = {"run_dir": tmp_path / name, "backend": backend, "resume": resume}
        with Loop(model, optimizer, *callbacks, **settings) as loop:
            for batch in loop.batches(loader):
                loop.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
        dist.barrier()
        assert resume or same_weights(seen.seen[4], seen.seen[2])
        return weights_of(model)

    def main(rank):
        assert same_weights(launch("whole"), launch("again", tmp_path / "whole/checkpoint-3.ckpt"))

    on_ranks(main)
