"""Runs one and the same job through each real trainer."""

import csv
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
import transformers
from torch.utils.data import DataLoader, IterableDataset, default_collate

import stepmeter as sm
import stepmeter.lightning
import stepmeter.pytorch_lightning
import stepmeter.transformers
from stepmeter.loop import Loop
from support import fsdp
from support.toy import Toy, sentences

TRAINERS = ("lightning", "transformers")
ADAPTERS = (*TRAINERS, "loop")
IS_LIGHTNING_2_4 = lightning.__version__.startswith("2.4.")


@dataclass
class Job:
    """What to train. `run_dir` is `directory / "run"`."""

    kind: str
    directory: Path
    callbacks: tuple = ()
    model: Any = field(default_factory=Toy)
    data: Any = field(default_factory=sentences)
    val_data: Any = None
    batch_size: int = 4
    accumulate: int = 1
    epochs: int | None = 1
    steps: int | None = None
    val_every_steps: int | None = None
    """With `val_data`; the default is each epoch's end."""
    shuffle: bool = False
    workers: int = 0
    collate: Any = default_collate
    clip: float | None = None
    optimizer: Any = None
    """A function of the model."""
    scheduler: Any = None
    """A function of the optimizer."""
    resume: str | None = None
    device: str = "cpu"
    precision: str | None = None
    """`"bf16"` or `"fp16"`."""
    sharded: bool = False
    """FSDP2 on all ranks."""
    monitored: bool = True
    options: dict = field(default_factory=dict)
    """For `Monitor`."""
    trainer_options: dict = field(default_factory=dict)
    """For `L.Trainer` or `TrainingArguments`."""
    trainer_callbacks: tuple = ()
    monitor: Any = None
    trainer: Any = None

    @property
    def run_dir(self):
        return self.directory / "run"

    @property
    def truth(self):
        return self.model.truth

    @property
    def rows(self):
        return read_csv(self.run_dir / "steps.csv")

    @property
    def metrics(self):
        rows = read_csv(self.run_dir / "metrics.csv")
        return [(row["step"], row["name"], row["value"]) for row in rows]

    @property
    def summary(self):
        return json.loads((self.run_dir / "summary.json").read_text())

    def column(self, name):
        return [row[name] for row in self.rows]

    def events(self, kind=None):
        lines = (self.run_dir / "events.jsonl").read_text().splitlines()
        events = [json.loads(line, parse_constant=_refuse) for line in lines]
        return [event for event in events if kind in (None, event["kind"])]

    def build(self):
        """Make the monitor and the trainer, without training."""
        torch.manual_seed(1)
        if self.sharded:
            # Lightning removes it as a fit ends.
            os.environ["WORLD_SIZE"] = str(torch.distributed.get_world_size())
        self._train = _BUILDERS[self.kind](self)
        return self

    def run(self):
        if not hasattr(self, "_train"):
            self.build()
        self._train()
        return self

    def make_optimizer(self):
        make = self.optimizer or (lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9))
        optimizer = make(self.model)
        if hasattr(self.model, "note_update"):
            optimizer.register_step_post_hook(self.model.note_update)
        return optimizer

    def loader(self, data, shuffle=False):
        return DataLoader(
            data, self.batch_size, shuffle, collate_fn=self.collate, num_workers=self.workers
        )

    def make_monitor(self, monitor_class):
        if not self.monitored:
            return []
        options = {"run_dir": self.run_dir, **self.options}
        self.monitor = self.monitor or monitor_class(*self.callbacks, **options)
        return [self.monitor]


def train(kind, directory, *callbacks, **settings):
    return Job(kind, directory, callbacks, **settings).run()


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return [{k: _parsed(k, v) for k, v in row.items()} for row in csv.DictReader(file)]


def skip_if_it_resumes_badly(kind):
    if kind == "lightning" and IS_LIGHTNING_2_4:
        pytest.skip("Lightning 2.4 repeats a batch or a validation after its own mid-epoch save")


def world_size():
    return int(os.environ.get("WORLD_SIZE", 1))


class _Steps:
    def __init__(self, job):
        super().__init__()
        self.model = job.model
        self.job = job

    def __getstate__(self):
        return super().__getstate__() | {"job": None}

    def training_step(self, batch, batch_idx):
        outputs = self.model(**batch)
        return {name: value for name, value in outputs.items() if name != "logits"}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        outputs = self.model(**batch)
        self.log("val_loss", outputs["loss"], batch_size=len(batch["input_ids"]))
        return outputs

    def configure_optimizers(self):
        optimizer = self.job.make_optimizer()
        if self.job.scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": self.job.scheduler(optimizer), "interval": "step"}]


class Module(_Steps, lightning.pytorch.LightningModule):
    pass


class ShardedModule(Module):
    def configure_model(self):
        fsdp.shard(self.model)


class OldModule(_Steps, pytorch_lightning.LightningModule):
    pass


def lightning_trainer(directory, callbacks, pl=lightning.pytorch, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    options = {**quiet, "accelerator": "cpu", "devices": 1, **options}
    return pl.Trainer(default_root_dir=directory, callbacks=list(callbacks), **options)


def _lightning(job):
    old = job.kind == "pytorch_lightning"
    adapter = stepmeter.pytorch_lightning if old else stepmeter.lightning
    options = {
        "max_epochs": None if job.steps else job.epochs,
        "max_steps": job.steps or -1,
        "accumulate_grad_batches": job.accumulate,
        "gradient_clip_val": job.clip,
        "accelerator": job.device,
        "precision": {None: "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[job.precision],
        "num_sanity_val_steps": 0,
        "limit_val_batches": 0 if job.val_data is None else None,
    }
    if job.val_every_steps:
        interval = job.val_every_steps * job.accumulate
        options |= {"val_check_interval": interval, "check_val_every_n_epoch": None}
    if world_size() > 1:
        options |= {"strategy": "ddp", "devices": world_size()}
    if job.sharded:
        options["strategy"] = lightning.pytorch.strategies.ModelParallelStrategy(world_size(), 1)
    job.trainer = lightning_trainer(
        job.directory,
        [*job.make_monitor(adapter.Monitor), *job.trainer_callbacks],
        pytorch_lightning if old else lightning.pytorch,
        **options | job.trainer_options,
    )
    job.module = (OldModule if old else ShardedModule if job.sharded else Module)(job)
    loaders = [job.loader(job.data, job.shuffle)]
    if isinstance(job.val_data, dict):
        loaders.append([job.loader(data) for data in job.val_data.values()])
    elif job.val_data is not None:
        loaders.append(job.loader(job.val_data))
    return lambda: job.trainer.fit(job.module, *loaders, ckpt_path=job.resume)


class OrderedTrainer(transformers.Trainer):
    def _get_train_sampler(self, *args, **kwargs):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def _transformers(job):
    strategy = "no" if job.val_data is None else "steps" if job.val_every_steps else "epoch"
    options = {
        "output_dir": str(job.run_dir),
        "per_device_train_batch_size": job.batch_size,
        "per_device_eval_batch_size": job.batch_size,
        "gradient_accumulation_steps": job.accumulate,
        "num_train_epochs": job.epochs or 1,
        "max_steps": job.steps or -1,
        "max_grad_norm": job.clip or 0.0,
        "eval_strategy": strategy,
        "eval_steps": job.val_every_steps,
        "save_strategy": "no",
        "logging_strategy": "no",
        "lr_scheduler_type": "constant",
        "report_to": "none",
        "use_cpu": job.device == "cpu",
        "bf16": job.precision == "bf16",
        "fp16": job.precision == "fp16",
        "disable_tqdm": False,
        "dataloader_pin_memory": False,
        "dataloader_num_workers": job.workers,
        "remove_unused_columns": False,
        "ddp_backend": "gloo" if world_size() > 1 or job.sharded else None,
    }
    if job.sharded and "fsdp" not in job.trainer_options:
        options |= fsdp.trainer_arguments()
    arguments = transformers.TrainingArguments(**options | job.trainer_options)
    job.model.to(arguments.device)
    optimizer = job.make_optimizer()
    optimizers = optimizer, job.scheduler and job.scheduler(optimizer)
    ordered = not job.shuffle and not isinstance(job.data, IterableDataset)
    job.trainer = (OrderedTrainer if ordered else transformers.Trainer)(
        job.model,
        arguments,
        data_collator=job.collate,
        train_dataset=job.data,
        eval_dataset=job.val_data,
        optimizers=(None, None) if job.sharded else optimizers,
        callbacks=[*job.make_monitor(stepmeter.transformers.Monitor), *job.trainer_callbacks],
    )
    if job.sharded:
        job.trainer.optimizer, job.trainer.lr_scheduler = optimizers
    return lambda: job.trainer.train(resume_from_checkpoint=job.resume)


def _loop(job):
    model = fsdp.shard(job.model) if job.sharded else job.model.to(job.device)
    optimizer = job.make_optimizer()
    scheduler = job.scheduler and job.scheduler(optimizer)
    loader = job.loader(job.data, job.shuffle)
    if world_size() > 1 and not job.sharded:
        model = torch.nn.parallel.DistributedDataParallel(model)
    if world_size() > 1 and not isinstance(job.data, IterableDataset):
        sampler = torch.utils.data.DistributedSampler(job.data, shuffle=job.shuffle)
        loader = DataLoader(
            job.data,
            job.batch_size,
            sampler=sampler,
            collate_fn=job.collate,
            num_workers=job.workers,
        )
    scaler = job.scaler = torch.amp.GradScaler(job.device, enabled=job.precision == "fp16")
    dtype = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}[job.precision]
    callbacks = list(job.callbacks)
    if job.val_data is not None:
        validation_loader = job.loader(job.val_data)
        callbacks.append(sm.Validation(_outputs, validation_loader, job.val_every_steps))

    def forward(batch):
        batch = {name: value.to(job.device, non_blocking=True) for name, value in batch.items()}
        with torch.autocast(job.device, dtype, enabled=dtype is not None):
            return model(**batch)["loss"]

    def update():
        if job.clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()

    def plain():
        for _ in range(job.epochs):
            for index, batch in enumerate(loader, 1):
                scaler.scale(forward(batch) / job.accumulate).backward()
                if index % job.accumulate == 0 or index == len(loader):
                    update()

    def monitored():
        with job.monitor as loop:
            for batch in loop.batches(
                loader, epochs=None if job.steps else job.epochs, steps=job.steps
            ):
                loop.backward(forward(batch))
                if loop.step_due:
                    update()

    if not job.monitored:
        return plain
    job.monitor = Loop(
        model,
        optimizer,
        *callbacks,
        keep={"scheduler": scheduler} if scheduler else None,
        resume=job.resume,
        accumulate=job.accumulate,
        backend=scaler if scaler.is_enabled() else None,
        **{"run_dir": job.run_dir, **job.options},
    )
    return monitored


def _outputs(model, batch):
    return model(**batch)


def _parsed(column, cell):
    if column in ("name", "sequence_unit", "source_unit"):
        return cell
    return None if cell == "" else int(cell) if cell.isdigit() else float(cell)


def _refuse(constant):
    raise ValueError(f"{constant} is not strict JSON")


_BUILDERS = {
    "lightning": _lightning,
    "pytorch_lightning": _lightning,
    "transformers": _transformers,
    "loop": _loop,
}
