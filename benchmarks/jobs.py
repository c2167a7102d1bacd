"""One training job for the benchmarks, run through each trainer with and without extras."""

import logging
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# Lets children use CUDA although their parent has imported the trainers.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import lightning as L
import torch
import transformers
from torch.utils.data import DataLoader, DistributedSampler, default_collate

# Some benchmarks run the jobs of the tests, and FSDP2 on a CPU needs their help.
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import stepmeter.lightning
import stepmeter.transformers
from stepmeter.loop import Loop
from support import fsdp

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


@dataclass
class Job:
    model: torch.nn.Module
    data: dict[str, torch.Tensor] | list[dict[str, torch.Tensor]]
    """One batch for every step, or samples to shuffle and batch."""
    steps: int
    optimizer: Callable[[Any], torch.optim.Optimizer]
    device: str = "cpu"
    bf16: bool = False
    clip: float | None = None
    accumulate: int = 1
    ranks: int = 1
    sharded: bool = False
    """FSDP2 in place of DDP, on a CPU."""
    resume: str | None = None
    monitor: list[Any] | None = None
    """The callbacks of a `Monitor`, or `None` for no monitor."""
    extras: list[Any] = field(default_factory=list)
    """The trainer's own callbacks."""
    stock: bool = False
    """Log each step with the trainer's own parts."""
    nan_filter: bool = False
    """Keep Hugging Face's `logging_nan_inf_filter` on a GPU too."""
    on_batch: Callable[[], object] = lambda: None

    def loader(self) -> DataLoader:
        if isinstance(self.data, dict):
            indices = range(self.steps * self.accumulate * self.ranks)
            return DataLoader(indices, collate_fn=self.collate)
        sampler = DistributedSampler(self.data) if self.ranks > 1 else None
        return DataLoader(self.data, 4, sampler is None, sampler, collate_fn=self.collate)

    def collate(self, samples: Any) -> dict[str, torch.Tensor]:
        self.on_batch()
        return dict(self.data) if isinstance(self.data, dict) else default_collate(samples)


class Stack(torch.nn.Module):
    """A model of any size, for `rows`."""

    def __init__(self, width: int, layers: int, dropout: float = 0.0) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(layers))
        self.dropout = torch.nn.Dropout(dropout)

    def forward(self, inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = inputs
        for layer in self.layers:
            hidden = hidden + layer(self.dropout(hidden)).tanh()
        return {"loss": hidden.square().mean()}


def rows(width: int, count: int, device: str = "cpu") -> list[dict[str, torch.Tensor]]:
    values = torch.randn(count, width, generator=torch.Generator().manual_seed(0))
    return [{"inputs": row} for row in values.to(device)]


class _Module(L.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.model, self.job = job.model, job

    def training_step(self, batch: Any, index: int) -> torch.Tensor:
        return self.model(**batch)["loss"]

    def configure_model(self) -> None:
        if self.job.sharded:
            fsdp.shard(self.model)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.job.optimizer(self.model.parameters())


class _LoggingModule(_Module):
    def training_step(self, batch: Any, index: int) -> torch.Tensor:
        loss = super().training_step(batch, index)
        self.log("loss", loss, prog_bar=True)
        return loss

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.log("grad_norm", torch.nn.utils.get_total_norm([p.grad for p in self.parameters()]))


def lightning(job: Job, directory: Path) -> None:
    callbacks = list(job.extras)
    if job.monitor is not None:
        callbacks.append(stepmeter.lightning.Monitor(*job.monitor, run_dir=directory))
    if job.stock:
        throughput = L.pytorch.callbacks.ThroughputMonitor(
            lambda batch: len(batch["input_ids"]), lambda batch: batch["input_ids"].numel()
        )
        callbacks += [L.pytorch.callbacks.LearningRateMonitor("step"), throughput]
    strategy = "ddp" if job.ranks > 1 else "auto"
    if job.sharded:
        strategy = L.pytorch.strategies.ModelParallelStrategy(job.ranks, tensor_parallel_size=1)
    L.Trainer(
        accelerator=job.device,
        devices=job.ranks,
        strategy=strategy,
        max_steps=job.steps,
        precision="bf16-mixed" if job.bf16 else None,
        gradient_clip_val=job.clip,
        accumulate_grad_batches=job.accumulate,
        callbacks=callbacks,
        logger=job.stock and L.pytorch.loggers.CSVLogger(directory),
        log_every_n_steps=1,
        enable_progress_bar=job.stock or job.monitor is not None,
        enable_checkpointing=False,
        enable_model_summary=False,
    ).fit((_LoggingModule if job.stock else _Module)(job), job.loader(), ckpt_path=job.resume)


def hugging_face(job: Job, directory: Path) -> None:
    callbacks = list(job.extras)
    if job.monitor is not None:
        callbacks.append(stepmeter.transformers.Monitor(*job.monitor))
    arguments = transformers.TrainingArguments(
        str(directory),
        use_cpu=job.device == "cpu",
        max_steps=job.steps,
        per_device_train_batch_size=job.loader().batch_size,
        gradient_accumulation_steps=job.accumulate,
        bf16=job.bf16,
        max_grad_norm=job.clip or 0,
        logging_strategy="steps" if job.stock else "no",
        logging_steps=1,
        include_num_input_tokens_seen="non_padding" if job.stock else "no",
        disable_tqdm=not job.stock and job.monitor is None,
        # The filter waits for the device each step, which would hide any wait of ours.
        logging_nan_inf_filter=job.device == "cpu" or job.nan_filter,
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to="none",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        **(fsdp.trainer_arguments() if job.sharded else {}),
        **({"ddp_backend": "gloo"} if job.ranks > 1 else {}),
    )
    trainer = transformers.Trainer(
        job.model.to(job.device),
        arguments,
        data_collator=job.collate,
        train_dataset=job.loader().dataset,
        callbacks=callbacks,
    )
    # With FSDP, the constructor takes none.
    trainer.optimizer = job.optimizer(job.model.parameters())
    trainer.train(resume_from_checkpoint=job.resume)


def loop(job: Job, directory: Path) -> None:
    model = job.model.to(job.device)
    if job.sharded:
        fsdp.shard(model)
    elif job.ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = job.optimizer(model.parameters())

    def train(batches: Any, backward: Callable[[torch.Tensor], object]) -> None:
        for index, batch in enumerate(batches, 1):
            with torch.autocast(job.device, torch.bfloat16, enabled=job.bf16):
                loss = model(**batch)["loss"]
            backward(loss)
            if index % job.accumulate == 0:
                if job.clip:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip)
                optimizer.step()
                optimizer.zero_grad()

    if job.monitor is None:
        # As `Loop.backward` does, and as any loop that accumulates must.
        share = (lambda loss: loss) if job.accumulate == 1 else (lambda loss: loss / job.accumulate)
        return train(job.loader(), lambda loss: share(loss).backward())
    options = {"run_dir": directory, "accumulate": job.accumulate, "resume": job.resume}
    with Loop(model, optimizer, *job.monitor, **options) as run:
        return train(run.batches(job.loader(), steps=job.steps), run.backward)


TRAINERS = {"Lightning": lightning, "Hugging Face": hugging_face, "Loop": loop}


def enter_child(directory: Path) -> None:
    """Make this process work in `directory` on one thread, with its output sent to a file."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.chdir(directory)
    with (directory / "output").open("w") as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())


def in_child(function: Callable[[Path], Any]) -> Any:
    """Run `function(directory)` in a fork of this process, with its output sent to a file."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def main(directory: Path) -> None:
        enter_child(directory)
        sender.send(function(directory / "run"))

    sys.stdout.flush()
    with tempfile.TemporaryDirectory() as directory:
        child = context.Process(target=main, args=(Path(directory),))
        child.start()
        sender.close()
        try:
            return receiver.recv()
        except EOFError:
            child.join()
            raise RuntimeError(Path(directory, "output").read_text()[-3000:]) from None
        finally:
            child.join()


def join_ranks(rank: int, count: int, store: str) -> None:
    """Make this process one of `count` gloo ranks on loopback, which meet at the file `store`."""
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    os.environ.update({name: str(value) for name, value in places.items()}, OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=count)


def batch_times(job: Job, train: Callable[[Job, Path], None], directory: Path) -> list[float]:
    """When each step's first batch was fetched, in seconds."""
    times: list[float] = []
    job.on_batch = lambda: times.append(time.perf_counter())
    train(job, directory)
    return times[:: job.accumulate]
