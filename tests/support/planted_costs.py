"""Jobs with one avoidable cost each, planted as sleeps, and with the settings that advice changes.

The tests run them on a simulated clock, and `benchmarks/advice.py` on the real one.
"""

import contextlib
import copy
import time
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import lightning.pytorch as pl
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import stepmeter as sm
from support import planted_stalls, rl, stalls
from support.processes import forget_accelerator, on_ranks
from support.toy import Toy
from support.trainers import ADAPTERS, Job, world_size

BATCH = 4
LONG, SHORT = 32, 2


@dataclass
class Plant:
    """A job's costs and settings. All times are seconds."""

    kind: str = "loop"
    device: str = "cpu"
    clock: Any = None
    """A `SimulatedClock`, on which workers cannot overlap with training."""
    lengths: list = field(default_factory=lambda: [LONG] * 18 * BATCH)
    """Of the training samples."""
    epochs: int = 1
    batch_size: int = BATCH
    accumulate: int = 1
    compute: float = 0.08
    """For a batch of long samples."""
    fused: bool = False
    clip: float | None = None
    precision: str | None = None

    gpu: Any = None
    """A `SimulatedGpu`, on which a batch takes the `launches`."""
    launches: tuple = (0, 0)
    """The host's milliseconds in the forward pass, and the GPU's for each sample after it."""
    layers: tuple | None = None
    """The count and width of the layers of a model for a real GPU."""
    syncs: int = 0
    """In each forward pass."""

    data: str = "list"
    """Or `dataset`, `raw`, `stream`, `split stream`, `shards` or `batches`, which has no loader."""
    shards: int = 1
    load: float = 0.0
    """For each batch."""
    slow_batch: float = 0.0
    """For a batch with a sample that is one token short."""
    worker_start: float = 0.0
    loader: dict = field(default_factory=dict)
    order: str = "random"
    """Or `given`, or `grouped` by length."""
    pads_to: int = 0

    validation: float = 0.0
    """For all validation batches."""
    validation_batches: int = 5
    validate_every: int | None = None
    plateau: bool = False
    save: float = 0.0
    model_checkpoint: dict | None = None
    checkpoint: dict | None = None
    fails_at: int | None = None
    saves_on_failure: bool = False
    """As on the SIGTERM with which a scheduler ends a job."""

    hook: float = 0.0
    hook_every: int = 1
    has_section: bool = False
    log: float = 0.0
    stall: Any = None
    """A class of `support.planted_stalls`."""
    remedy: str | None = None
    """What was done against the stall."""
    detects_slow_steps: bool = False
    """On a simulated clock, where the other defaults are left out too."""
    ranks: int = 1
    slow_rank: int | None = None
    """The only rank that has the `load`, the `hook` and the `extra_compute`."""
    extra_compute: float = 0.0

    trl: str | None = None
    """`GRPO`, `DPO`, or `by hand` for a plain `Trainer` that generates."""
    token: float = 0.0
    new_tokens: int = 8
    reward: float = 0.0
    options: dict = field(default_factory=dict)
    """For `L.Trainer` or `TrainingArguments`."""
    wrappers: list = field(default_factory=list)
    """Each is given the job before it is built, and may return a context to train in."""


def run(plant, directory):
    """Train to the end, through any failure. Returns the summary and the seconds that it took."""
    if plant.ranks > 1:
        return on_ranks(lambda rank: _run(plant, directory, rank), plant.ranks)[0]
    return _run(plant, directory, 0)


class _Failure(BaseException):
    """It stands for a kill. After an `Exception`, the good steps would be saved."""


def _run(plant, directory, rank):
    plant, seconds, resume = copy.copy(plant), 0.0, None
    if plant.slow_rank not in (None, rank):
        plant.load = plant.hook = plant.extra_compute = 0.0
    while True:
        forget_accelerator()
        job = _trl_job(plant, directory) if plant.trl else _job(plant, directory, resume)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_ending_workers())
            for wrapper in plant.wrappers:
                stack.enter_context(wrapper(job) or contextlib.nullcontext())
            if not plant.trl:
                job.build()
            began = time.perf_counter()
            with contextlib.suppress(_Failure):
                job.run()
                seconds += time.perf_counter() - began
                return job.summary if rank == 0 else None, seconds
        seconds += time.perf_counter() - began
        plant.fails_at = None
        own = max(directory.glob("saved/*"), key=lambda path: int(path.stem[5:]), default=None)
        resume = sm.latest_checkpoint(job.run_dir) or str(own)


@contextlib.contextmanager
def _ending_workers():
    """The garbage collector would wait 5 s for each worker that is left over."""
    iterators, make = [], DataLoader._get_iterator

    def noted(loader):
        iterators.append(make(loader))
        return iterators[-1]

    with mock.patch.object(DataLoader, "_get_iterator", noted):
        yield
    for iterator in iterators:
        if hasattr(iterator, "_workers"):
            iterator._shutdown_workers()


def _sleep(seconds):
    if seconds:
        stalls.sleep(seconds)


def _samples(lengths, name="input_ids"):
    return [{name: torch.arange(length) % 31 + 1} for length in lengths]


class _Dataset(torch.utils.data.Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


class _Stream(IterableDataset):
    def __init__(self, samples, is_split):
        self.samples, self.is_split = samples, is_split

    def __iter__(self):
        worker = get_worker_info() if self.is_split else None
        return iter(self.samples[worker.id :: worker.num_workers] if worker else self.samples)


def _arrive(batch, seconds):
    _sleep(seconds)
    return batch


@dataclass
class _LateBatch:
    """Advances the simulated clock as it arrives from a worker."""

    batch: dict
    seconds: float

    def __reduce__(self):
        return _arrive, (self.batch, self.seconds)


class _Collate:
    def __init__(self, plant):
        self.plant, self.batches = plant, 0

    def __call__(self, samples):
        plant, worker = self.plant, get_worker_info()
        rows = [torch.as_tensor(next(iter(sample.values()))) for sample in samples]
        ids = pad_sequence([*rows, torch.zeros(plant.pads_to)], batch_first=True)[:-1]
        batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids}
        self.batches += 1
        start = plant.worker_start if worker and self.batches == 1 else 0.0
        if not (worker and plant.clock):
            start += plant.slow_batch * any(len(row) == LONG - 1 for row in rows)
        if worker and plant.clock:
            return _LateBatch(
                batch, start + max(plant.load / worker.num_workers - plant.compute, 0)
            )
        return _arrive(batch, start + plant.load)


class _Batches:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


class _Costs(sm.Callback):
    def __init__(self, plant):
        self.plant = plant

    def on_step_end(self, step):
        plant = self.plant
        if step.step % plant.hook_every == 0:
            with self.monitor.section("upload") if plant.has_section else contextlib.nullcontext():
                _sleep(plant.hook)
        if step.step + 1 == plant.fails_at and plant.saves_on_failure:
            self.run.request_save()
        if step.step == plant.fails_at:
            raise _Failure

    def state_dict(self):
        if hasattr(self, "run") and self.run.activity.part == "checkpoint":
            _sleep(self.plant.save)
        return {}


class _SlowLogger(pl.loggers.Logger, transformers.TrainerCallback):
    name = version = "slow"

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def log_metrics(self, *args, **kwargs):
        _sleep(self.seconds)

    on_log = log_metrics

    def log_hyperparams(self, *args, **kwargs):
        pass


@dataclass
class _Job(Job):
    plant: Plant = None

    def loader(self, data, shuffle=False):
        plant = self.plant
        if data is not self.data:
            return super().loader(data)
        options = {"batch_size": self.batch_size, "shuffle": shuffle}
        if plant.order == "grouped":
            places = sorted(range(len(data)), key=plant.lengths.__getitem__)
            batches = [places[start : start + BATCH] for start in range(0, len(places), BATCH)]
            rank = torch.distributed.get_rank() if world_size() > 1 else 0
            options = {"batch_sampler": batches[rank :: world_size()]}
        loader = DataLoader(data, collate_fn=self.collate, **options | plant.loader)
        return _Batches(loader) if plant.data == "batches" else loader

    def build(self):
        super().build()
        self.callbacks[0].monitor = self.monitor
        if self.plant.plateau:
            optimizer = self.make_optimizer()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            settings = {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_loss"}
            self.module.configure_optimizers = lambda: settings
        return self


def _data(plant):
    samples = _samples(plant.lengths, "text" if plant.data == "raw" else "input_ids")
    if plant.data == "shards":
        rows = [sample["input_ids"].tolist() for sample in samples]
        return rl.dataset(input_ids=rows).to_iterable_dataset(plant.shards)
    if plant.data.endswith("stream"):
        return _Stream(samples, plant.data == "split stream")
    return _Dataset(samples) if plant.data == "dataset" else samples


def _model(plant):
    def launch(module, args, output):
        host_ms, sample_ms = plant.launches
        if plant.syncs:
            plant.gpu.wait()
        plant.gpu.launch(host_ms, 1, kernels=2)
        output.register_hook(lambda grad: plant.gpu.launch(1, sample_ms * len(grad), kernels=2))

    def read(module, args, output):
        for value in output.detach().flatten()[: plant.syncs]:
            value.item()

    if plant.gpu or not plant.layers:
        model = Toy(keeps_truth=False)
        if plant.gpu:
            model.hidden.register_forward_hook(launch)
        return model
    count, width = plant.layers
    model = Toy(width=width, keeps_truth=False)
    model.hidden = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(count)))
    if plant.syncs:
        model.hidden.register_forward_hook(read)
    return model


def _job(plant, directory, resume):
    def compute(model, args, kwargs):
        share = kwargs["input_ids"].numel() / (BATCH * LONG)
        training = plant.compute * share + plant.extra_compute
        _sleep(training if model.training else plant.validation / Plant.validation_batches)

    model = _model(plant)
    if plant.compute:
        model.register_forward_pre_hook(compute, with_kwargs=True)
    if plant.stall:
        model.register_forward_pre_hook(plant.stall(plant.remedy, directory))
    if plant.clock and plant.ranks > 1:
        plant.clock.become_a_ranks(model)
    data = _data(plant)
    job = _Job(plant.kind, directory, (_Costs(plant),), model, data, plant=plant, resume=resume)
    job.batch_size, job.accumulate, job.epochs = plant.batch_size, plant.accumulate, plant.epochs
    job.device, job.precision, job.clip = plant.device, plant.precision, plant.clip
    job.collate = _Collate(plant)
    job.optimizer = lambda model: torch.optim.AdamW(model.parameters(), fused=plant.fused or None)
    job.shuffle = plant.order == "random" and not isinstance(data, IterableDataset)
    if plant.validation:
        job.val_data = _samples([LONG] * BATCH * plant.validation_batches)
        job.val_every_steps = plant.validate_every
    if plant.clock and not plant.log:
        # The other defaults take most of a short job's real time.
        job.callbacks += (sm.CsvLogger(), sm.SlowRankDetector(), sm.Summary())
        job.callbacks += (sm.SlowStepDetector(),) * plant.detects_slow_steps
        job.options = {"defaults": False}
    if plant.checkpoint is not None:
        job.callbacks += (sm.Checkpoint(**plant.checkpoint),)
    if plant.kind == "transformers":
        job.trainer_options = {f"dataloader_{name}": v for name, v in plant.loader.items()}
        job.trainer_options["disable_tqdm"] = True
        job.trainer_callbacks = (_SlowLogger(plant.log),)
        if isinstance(data, IterableDataset):
            job.steps = plant.epochs * len(plant.lengths) // BATCH
    elif plant.kind == "lightning":
        job.trainer_options = {"logger": _SlowLogger(plant.log)} if plant.log else {}
        job.trainer_options["enable_progress_bar"] = False
        if plant.model_checkpoint is not None:
            saver = pl.callbacks.ModelCheckpoint(
                directory / "saved", "{step}", **plant.model_checkpoint
            )
            job.trainer_callbacks = (saver,)
            job.trainer_options["enable_checkpointing"] = True
    job.trainer_options |= plant.options
    return job


def _trl_job(plant, directory):
    def compute(module, args, kwargs):
        is_training = torch.is_grad_enabled()
        share = kwargs["input_ids"].shape[1] / LONG
        _sleep(plant.compute * share * len(kwargs["input_ids"]) if is_training else plant.token)

    def reward(completions, **_):
        _sleep(plant.reward)
        return rl.share_of_a(completions)

    class ByHand(transformers.Trainer):
        def _prepare_inputs(self, inputs):
            lengths = {"min_new_tokens": plant.new_tokens, "max_new_tokens": plant.new_tokens}
            ids = self.model.generate(inputs["input_ids"], **lengths)
            return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids}

    model, texts = rl.llama(), rl.texts(plant.lengths)
    model.model.register_forward_pre_hook(compute, with_kwargs=True)
    settings = {"max_steps": 8, "logging_steps": 1, **plant.options}
    arguments = {"model": model, "settings": settings}
    if plant.trl == "by hand":
        kinds, data = (ByHand, transformers.TrainingArguments), [{"input_ids": [2, 3]}] * 32
    elif plant.trl == "DPO":
        kinds, arguments["ref_model"] = rl.trl_classes("DPO"), rl.llama()
        data = rl.dataset(prompt=["a"] * len(texts), chosen=texts, rejected=texts)
    else:
        # Each completion is as long as the limit allows, up to `new_tokens`.
        ending = {"min_new_tokens": plant.new_tokens - 1, "suppress_tokens": [0]}
        ending["sequence_bias"] = [[[1], 100.0]]
        usual = {"num_generations": 2, "max_completion_length": 64, "generation_kwargs": ending}
        arguments |= {"settings": usual | settings, "reward_funcs": reward}
        kinds, data = rl.trl_classes("GRPO"), rl.dataset(prompt=texts)
        if plant.data == "stream":
            data = data.to_iterable_dataset().map(lambda row: _arrive(row, plant.load))
            arguments["settings"]["shuffle_dataset"] = False
    return rl.trainer_job(kinds, directory, train_dataset=data, **arguments)


def _steps(count):
    return [LONG] * count * BATCH


def _saving_every(steps):
    """With each trainer's own saves."""
    return {
        "lightning": {"model_checkpoint": {"every_n_train_steps": steps}},
        "transformers": {"options": {"save_strategy": "steps", "save_steps": steps}},
        "loop": {"checkpoint": {"every_steps": steps}},
    }


def _best_model(eval_steps, save_steps):
    saves = {"save_strategy": "steps", "save_steps": save_steps, "load_best_model_at_end": True}
    return {"validate_every": eval_steps, "options": saves}


def _each(kinds=ADAPTERS, by_kind=None, **settings):
    return {kind: settings | (by_kind or {}).get(kind, {}) for kind in kinds}


_LIGHTNING, _HF, _LOOP = ([kind] for kind in ADAPTERS)
_UNEVEN = [LONG, SHORT, SHORT, SHORT] * 16
_ONE_SLOW = [*_steps(11)[1:], LONG - 1]
_GROUPED = (
    {"train_sampling_strategy": "group_by_length"}
    if hasattr(transformers.TrainingArguments, "train_sampling_strategy")
    else {"group_by_length": True}
)
_PROMPTS = {"lengths": [3] * 32, "compute": 0.01}

CASES = {
    "data: no workers": _each(_LOOP, load=0.12),
    "data: no workers, several epochs": _each(load=0.12, epochs=2, lengths=_steps(10)),
    "data: too few workers": _each(_LIGHTNING, load=0.3, loader={"num_workers": 1}),
    "data: more workers than cores": _each(_LOOP, load=0.8, loader={"num_workers": 4}),
    "data: workers start in each epoch": _each(
        detects_slow_steps=True,
        worker_start=0.5,
        epochs=4,
        lengths=_steps(6),
        loader={"num_workers": 1},
    ),
    "data: a stream that one worker can serve": _each(_HF, data="stream", load=0.08),
    "data: a stream that workers would repeat": _each(data="stream", load=0.24),
    "data: a stream of one shard": _each(_HF + _LOOP, data="shards", load=0.24),
    "data: no loader": _each(_LOOP, data="batches", load=0.24),
    "data: a stream of prompts": _each(_HF, trl="GRPO", data="stream", load=0.2, **_PROMPTS),
    "stalls: a slow sample": _each(
        slow_batch=0.8, lengths=_ONE_SLOW * 3 + _steps(2), order="given", detects_slow_steps=True
    ),
    "padding: random batches": _each(lengths=_UNEVEN, compute=0.2),
    "padding: a stream": _each(_LIGHTNING + _HF, lengths=_UNEVEN, compute=0.2, data="stream"),
    "padding: a dataset class": _each(_HF, lengths=_UNEVEN, compute=0.2, data="dataset"),
    "padding: samples without input_ids": _each(_HF, lengths=_UNEVEN, compute=0.2, data="raw"),
    "padding: grouped, to a fixed length": _each(
        _HF, lengths=_UNEVEN, compute=0.2, pads_to=LONG, options=_GROUPED
    ),
    "padding: two ranks": _each(_LIGHTNING, lengths=_UNEVEN, compute=0.4, ranks=2),
    "padding: DPO": _each(_HF, trl="DPO", lengths=_UNEVEN[:32], compute=0.05),
    "padding: prompts": _each(
        _HF,
        trl="GRPO",
        lengths=[60, 1] * 8,
        compute=0.1,
        new_tokens=2,
        options={"per_device_train_batch_size": 8},
    ),
    "generation: GRPO": _each(_HF, trl="GRPO", token=0.05, **_PROMPTS),
    "generation: a slow reward": _each(_HF, trl="GRPO", reward=0.4, **_PROMPTS),
    "generation: by hand": _each(_HF, trl="by hand", token=0.05, **_PROMPTS),
    "validation: every few steps": _each(
        validation=0.15, validate_every=1, compute=0.4, lengths=_steps(24)
    ),
    "validation: short epochs": _each(
        _LIGHTNING, validation=0.5, epochs=6, lengths=_steps(5), accumulate=2
    ),
    "validation: only once": _each(validation=4),
    "validation: a plateau scheduler": _each(
        _LIGHTNING, validation=0.5, epochs=4, lengths=_steps(5), plateau=True
    ),
    "validation: load_best_model_at_end": _each(_HF, validation=0.3, **_best_model(2, 6)),
    "checkpoint: every few steps": _each(by_kind=_saving_every(3), save=0.4),
    "checkpoint: load_best_model_at_end": _each(
        _HF, save=0.4, validation=0.02, **_best_model(3, 3)
    ),
    "checkpoint: beside the trainer's own": _each(
        _LIGHTNING + _HF, _saving_every(3), save=0.4, checkpoint={"every_steps": 5}
    ),
    "lost: rare saves": _each(
        by_kind=_saving_every(10), lengths=_steps(21), fails_at=19, compute=0.3
    ),
    "lost: load_best_model_at_end": _each(
        _HF, lengths=_steps(21), fails_at=19, compute=0.3, validation=0.02, **_best_model(10, 10)
    ),
    "lost: slow saves": _each(
        _LOOP, _saving_every(10), lengths=_steps(20), fails_at=19, save=0.9, compute=0.3
    ),
    "other: a slow callback": _each(hook=0.12),
    "other: a slow section": _each(_LOOP, hook=0.12, has_section=True),
    "other: a slow logger": {
        "lightning": {"log": 0.12, "options": {"log_every_n_steps": 1}},
        "transformers": {"log": 0.12, "options": {"logging_strategy": "steps", "logging_steps": 1}},
    },
    "straggler: in data": _each(_LIGHTNING, ranks=2, slow_rank=1, load=0.1, lengths=_steps(30)),
    "straggler: in compute": _each(
        _HF, ranks=2, slow_rank=1, extra_compute=0.1, lengths=_steps(30)
    ),
    "straggler: in other": _each(_LOOP, ranks=2, slow_rank=1, hook=0.1, lengths=_steps(30)),
}
"""For each adapter, the settings of a `Plant`. A name starts with the verdict's cause."""

_STALLING = {"lengths": _steps(65), "compute": 0.02}
STALL_CASES = {
    f"stalls: {name}": _each(stall=stall, **_STALLING)
    for name, stall in planted_stalls.BY_NAME.items()
}
"""The same for slow steps, which need the real clock."""

GPU_CASES = {
    "host: small batches": _each(
        compute=0, layers=(100, 256), lengths=_steps(1600), precision="bf16"
    ),
    "sync: a read of each value": _each(
        compute=0,
        layers=(8, 4096),
        syncs=3000,
        batch_size=256,
        lengths=_steps(64 * 200),
        precision="bf16",
    ),
    "precision: fp32": _each(compute=0, layers=(8, 4096), batch_size=256, lengths=_steps(64 * 100)),
}
"""The same for causes that need a GPU."""
