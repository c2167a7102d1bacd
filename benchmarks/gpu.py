"""How much `Monitor` slows real models on a GPU, in bf16 and with random weights.

GPT-2 small keeps the GPU busy. In the other jobs the host is the limit, so every launch and every
line of Python counts. Each variant takes short turns with a bare run (see `turns.py`), in several
rounds with new processes. Its figure is the mean ratio, give or take two standard errors.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

# PEFT imports bitsandbytes if it is installed, which would ask the Hub for a kernel.
os.environ["HF_HUB_OFFLINE"] = "1"

from benchmarks.jobs import TRAINERS, Job, in_child  # isort: skip
from benchmarks.turns import ENDLESS, Estimate, Turns, seconds_a_step  # isort: skip

import peft
import torch

# By name, so that they are loaded once and not in each child.
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    ResNetConfig,
    ResNetForImageClassification,
)

import stepmeter as sm

WARM_UP = 15
"""Past the steps that `Mfu` and the search for syncs watch at the start."""
VARIANTS = {
    "bare": lambda: None,
    "Monitor": list,
    "NanGuard": lambda: [sm.NanGuard()],
    "guards": lambda: [sm.NanGuard(), sm.SpikeGuard()],
}
_TINY = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 100}

ModelAndBatch = tuple[torch.nn.Module, dict[str, torch.Tensor]]


def gpt2(tiny: bool) -> ModelAndBatch:
    config = GPT2Config(use_cache=False, **(_TINY if tiny else {}))
    ids = torch.randint(config.vocab_size, (2, 16) if tiny else (16, 1024))
    return GPT2LMHeadModel(config), {"input_ids": ids, "labels": ids}


def resnet(tiny: bool) -> ModelAndBatch:
    widths = [8] * 4 if tiny else [64, 128, 256, 512]
    config = ResNetConfig(
        embedding_size=widths[0],
        hidden_sizes=widths,
        depths=[2] * 4,
        layer_type="basic",
        num_labels=10,
    )
    images = torch.randn(4 if tiny else 64, 3, 32, 32)
    batch = {"pixel_values": images, "labels": torch.randint(10, (len(images),))}
    return ResNetForImageClassification(config), batch


def bert(tiny: bool) -> ModelAndBatch:
    config = BertConfig(**(_TINY | {"intermediate_size": 64} if tiny else {}))
    ids = torch.randint(config.vocab_size, (16, 32 if tiny else 128))
    labels = torch.randint(2, (16,))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
    return BertForSequenceClassification(config), batch


def lora(tiny: bool) -> ModelAndBatch:
    sizes = _TINY if tiny else {"num_hidden_layers": 22, "hidden_size": 2048}
    config = LlamaConfig(
        intermediate_size=64 if tiny else 5632, num_key_value_heads=4, use_cache=False, **sizes
    )
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    ids = torch.randint(config.vocab_size, (1, 512))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    return peft.get_peft_model(LlamaForCausalLM(config), adapters), batch


class Workload(NamedTuple):
    title: str
    build: Callable[[bool], ModelAndBatch]
    target: float
    turn_seconds: float
    clip: float | None = 1.0
    """Without clipping, Lightning and `Loop` compute a gradient norm only for `Monitor`."""


WORKLOADS = {
    "gpt2": Workload("GPT-2 small at 16 x 1024", gpt2, 0.002, 0.5),
    "resnet": Workload("ResNet-18 at 64 x 32 x 32", resnet, 0.01, 0.4, clip=None),
    "bert": Workload("BERT-base at 16 x 128", bert, 0.01, 0.4),
    "lora": Workload("LoRA on a 1.1B Llama at 1 x 512", lora, 0.01, 0.4),
}


def make_job(workload: Workload, trainer: str, variant: str, options: Any) -> Job:
    torch.manual_seed(0)
    with torch.device(options.device):
        model, batch = workload.build(options.device == "cpu")
    optimizer = partial(torch.optim.AdamW, lr=1e-5, fused=options.fused or None)
    # Under mixed precision, Lightning refuses to clip for a fused optimizer.
    clip = None if options.fused and trainer == "Lightning" else workload.clip
    job = Job(model, batch, ENDLESS, optimizer, options.device, bf16=True, clip=clip)
    job.monitor = VARIANTS[variant]()
    return job


def measure(workload: Workload, trainer: str, variant: str, options: argparse.Namespace) -> None:
    # Two at a time, since each process holds its own memory on the GPU.
    jobs = {name: partial(make_job, workload, trainer, name, options) for name in ("bare", variant)}
    turns = Turns(options.turns, workload.turn_seconds, WARM_UP)
    rounds = [seconds_a_step(trainer, jobs, turns) for _ in range(options.rounds)]
    bare = Estimate.of([each["bare"].wall for each in rounds]).mean
    mean, margin = Estimate.of([each[variant].wall / each["bare"].wall - 1 for each in rounds])
    figures = f"{mean:+.2%} ± {margin:.2%} of {bare * 1e3:.1f} ms"
    print(f"  {trainer:<13} {variant:<9} {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turns", type=int, default=10, help="of each variant in a round")
    parser.add_argument("--jobs", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--trainers", nargs="+", default=list(TRAINERS), choices=TRAINERS)
    parser.add_argument("--variants", nargs="+", default=["Monitor"], choices=list(VARIANTS)[1:])
    parser.add_argument(
        "--fused", action="store_true", help="the guards then do not wait; their target is +0.2%%"
    )
    parser.add_argument(
        "--device", default="cuda", choices=("cuda", "cpu"), help="cpu tries tiny models"
    )
    options = parser.parse_args()
    if options.device == "cuda":
        # In a child, since a process that has used CUDA cannot be forked.
        print(in_child(lambda _: torch.cuda.get_device_name()))
    for workload in map(WORKLOADS.get, options.jobs):
        print(f"{workload.title} (target for Monitor: at most {workload.target:+.1%})", flush=True)
        for trainer in options.trainers:
            for variant in options.variants:
                measure(workload, trainer, variant, options)


if __name__ == "__main__":
    main()
