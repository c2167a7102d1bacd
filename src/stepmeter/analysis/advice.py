"""The advice for each cost, using each trainer's own option names.

Alternatives are joined by ", or ". The time that the verdict says could be saved is the estimate
for the first alternative.
"""

from collections.abc import Mapping

from stepmeter.text import printable

_ANY = ""
_NO_SYNC = (
    "keeping values on the GPU ({}(name, tensor) needs no .item()), and copying to it with "
    "non_blocking=True"
)
_FREEZE = (
    "gc.freeze() and gc.set_threshold(50_000) just before training, which make full collections "
    "short and rare"
)
_AUTO_SAVES = 'sm.Checkpoint(every_seconds="auto")'
_WITHIN_BUDGET = "which spends 1% of the time on saves"
_FREQUENT_LOGGING_STEPS = 50
_ADVICE = {
    "data": {
        "transformers": "dataloader_num_workers={workers}{persistent}, or less work for each "
        "sample",
        _ANY: "DataLoader(num_workers={workers}{persistent}), or less work for each sample",
    },
    "persistent workers": {
        "transformers": "dataloader_persistent_workers=True",
        _ANY: "persistent_workers=True",
    },
    "data at each epoch": {
        "transformers": "dataloader_persistent_workers=True, since the wait is at each epoch's "
        "start",
        _ANY: "DataLoader(persistent_workers=True), since the wait is at each epoch's start",
    },
    "data in a stream": {
        "transformers": "splitting the samples between workers by get_worker_info(), and only "
        "then dataloader_num_workers={workers}{persistent}",
        _ANY: "splitting the samples between workers by get_worker_info(), and only then "
        "DataLoader(num_workers={workers}{persistent})",
    },
    "data in few shards": {
        "transformers": "a dataset of {workers} shards or more, with "
        "dataloader_num_workers={workers}{persistent}",
        _ANY: "a dataset of {workers} shards or more, with "
        "DataLoader(num_workers={workers}{persistent})",
    },
    "data beyond workers": {
        _ANY: "less work for each sample, such as preprocessing the data once; more loader "
        "workers help only if they mostly wait for a disk or a network"
    },
    "data without a loader": {
        _ANY: "less work for each batch, or a DataLoader whose workers load ahead"
    },
    "prefetching": {
        "transformers": "dataloader_num_workers={workers} with dataloader_prefetch_factor={factor}",
        _ANY: "DataLoader(num_workers={workers}, prefetch_factor={factor})",
    },
    "slow batches": {_ANY: "less work for the slow samples"},
    "stalls/gc": {_ANY: _FREEZE},
    "stalls/gc/line": {_ANY: "removing the gc.collect() under {where}, or " + _FREEZE},
    "stalls/compile": {
        _ANY: "fixed shapes and arguments, or torch.compile(dynamic=True); TORCH_LOGS=recompiles "
        "prints every reason"
    },
    "stalls/storage": {_ANY: "a local disk, or reading and writing in a background thread"},
    "stalls/contention": {
        _ANY: "fewer threads (OMP_NUM_THREADS) and loader workers, a higher CPU quota, or "
        "cores that no other job uses"
    },
    "stalls/allocator": {
        _ANY: "fewer changes of tensor size, no empty_cache() during training, or on a GPU "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    },
    "stalls/code": {
        _ANY: "doing the work that some steps add to {part} less often, or in a background thread"
    },
    "stalls/code/line": {_ANY: "doing the work at {where} less often, or in a background thread"},
    "stalls/unknown": {
        _ANY: "adding sm.SlowStepDetector() to the Monitor, which names the cause and the line"
    },
    "padding": {
        "transformers": 'train_sampling_strategy="group_by_length" and a collator that pads to '
        "the longest sample, or packing",
        _ANY: "a batch_sampler that groups by length and a collate_fn that pads to the longest "
        "sample, or packing",
    },
    "padding in a stream": {
        _ANY: "sorting buffers of the stream by length and padding to each batch's longest "
        "sample, or packing"
    },
    "generation": {_ANY: "completions of half the length, or half as many completions"},
    "scoring": {_ANY: "faster reward functions (batch, cache or parallelize them)"},
    "validation": {
        "lightning": "Trainer(val_check_interval={batches}, check_val_every_n_epoch=None), or a "
        "lower limit_val_batches",
        "transformers": 'eval_strategy="steps" with eval_steps={steps}, or a smaller eval_dataset',
        _ANY: "sm.Validation(..., every_steps={steps}), or fewer validation samples",
    },
    "validation by epochs": {
        _ANY: "Trainer(check_val_every_n_epoch={epochs}, val_check_interval=1.0), or a lower "
        "limit_val_batches"
    },
    "validation size": {
        "lightning": "validating on {percent}% of the samples, such as with limit_val_batches",
        "transformers": "a smaller eval_dataset, with {percent}% of the samples",
        _ANY: "validating on {percent}% of the samples",
    },
    "checkpoint": {
        "lightning": "ModelCheckpoint(every_n_train_steps={steps}) with no other interval, or "
        f"{_AUTO_SAVES} in its place, {_WITHIN_BUDGET}",
        "transformers": 'save_strategy="steps" with save_steps={steps}, or save_strategy="no" and '
        f"{_AUTO_SAVES}, {_WITHIN_BUDGET}",
        _ANY: f"sm.Checkpoint(every_steps={{steps}}) with no other interval, or {_AUTO_SAVES}, "
        f"{_WITHIN_BUDGET}, or a faster disk",
    },
    "lost": {
        "lightning": "ModelCheckpoint(every_n_train_steps={steps}) with no other interval, or "
        "sm.Checkpoint(every_steps={steps}) in its place",
        "transformers": 'save_strategy="steps" with save_steps={steps}, or '
        "sm.Checkpoint(every_steps={steps})",
        _ANY: "sm.Checkpoint(every_steps={steps})",
    },
    "lost between cheap saves": {_ANY: f"{_AUTO_SAVES}, {_WITHIN_BUDGET}"},
    "lost between slow saves": {
        _ANY: "ending the job with SIGTERM, on which sm.Checkpoint() saves; more of these slow "
        "saves would cost about as much as they save"
    },
    "other": {
        "lightning": "timing your callbacks and hooks with monitor.section(name), or "
        'Trainer(profiler="simple") to find the slow one',
        "transformers": "timing your callbacks with monitor.section(name) to find the slow one",
        _ANY: "timing the rest of the loop and your callbacks with loop.section(name)",
    },
    "other in a section": {_ANY: 'running section "{section}" less often, or less work in it'},
    "larger batch": {
        "transformers": "{factor} times the per_device_train_batch_size, with fewer steps",
        _ANY: "{factor} times the batch size, with fewer steps",
    },
    "CUDA graphs": {
        "transformers": 'CUDA graphs with torch_compile_mode="reduce-overhead"',
        _ANY: 'CUDA graphs with torch.compile(model, mode="reduce-overhead")',
    },
    "compile": {"transformers": "torch_compile=True", _ANY: "torch.compile(model)"},
    "fused optimizer": {_ANY: "{optimizer}(..., fused=True)"},
    "sync": {
        "lightning": _NO_SYNC.format("self.log"),
        "transformers": _NO_SYNC.format("monitor.record"),
        _ANY: _NO_SYNC.format("loop.record"),
    },
    "sync in logging_nan_inf_filter": {_ANY: "logging_nan_inf_filter=False"},
    "sync in logging_steps": {_ANY: "a higher logging_steps"},
    "sync in non_blocking": {
        _ANY: 'accelerator_config={{"non_blocking": True}} with dataloader_pin_memory=True'
    },
    "sync in include_num_input_tokens_seen": {
        _ANY: "include_num_input_tokens_seen=False, since stepmeter counts the tokens"
    },
    "sync in attention_mask": {_ANY: "a 4-D attention_mask, which transformers does not inspect"},
    "sync in GradScaler": {
        _ANY: "bf16 in place of fp16 if the GPU has it, or AdamW(..., fused=True)"
    },
    "sync in prog_bar": {_ANY: "self.log(..., prog_bar=False); the bar shows the loss anyway"},
    "sync in log_every_n_steps": {_ANY: "a higher Trainer(log_every_n_steps=...)"},
    "precision": {
        "lightning": 'Trainer(precision="bf16-mixed"), or '
        'torch.set_float32_matmul_precision("high") for TF32',
        "transformers": "bf16=True, or tf32=True",
        _ANY: 'torch.autocast("cuda", torch.bfloat16) around the forward pass, or '
        'torch.set_float32_matmul_precision("high") for TF32',
    },
    "precision without bf16": {
        "lightning": 'Trainer(precision="16-mixed")',
        "transformers": "fp16=True",
        _ANY: 'torch.autocast("cuda", torch.float16) around the forward pass, with a GradScaler',
    },
    "straggler in data": {_ANY: "checking the disk, CPU cores and loader workers of rank {rank}"},
    "straggler in other": {_ANY: "less logging and other work that only rank {rank} does"},
    "straggler in compute": {
        _ANY: "batches of equal length on all ranks; check what else uses rank {rank}'s device"
    },
    "thermal throttling": {_ANY: "better cooling; see nvidia-smi -q -d TEMPERATURE,PERFORMANCE"},
    "power throttling": {_ANY: "a higher power limit; see nvidia-smi -q -d POWER,PERFORMANCE"},
    "other throttling": {_ANY: "releasing locked clocks; see nvidia-smi -q -d CLOCK,PERFORMANCE"},
}


def advice(topic: str, trainer: str, own: Mapping[str, str] | None = None, **values: object) -> str:
    """Return the advice for `topic`. `own` has the adapter's texts, which replace the defaults."""
    usual = _ADVICE[topic].get(trainer, _ADVICE[topic][_ANY])
    return (own or {}).get(topic, usual).format(**values)


def stall_advice(cause: str, where: str | None, part: str) -> str:
    """Return the advice for a cause of slow steps. An unrecognized cause counts as `code`."""
    topic = f"stalls/{cause}" if f"stalls/{cause}" in _ADVICE else "stalls/code"
    if where and f"{topic}/line" in _ADVICE:
        return advice(f"{topic}/line", _ANY, where=printable(where))
    return advice(topic, _ANY, part=part)


def less_logging(every_steps: float) -> int | None:
    """Suggest a longer logging interval, if logging is frequent enough to be a likely cost."""
    return _FREQUENT_LOGGING_STEPS if 0 < every_steps <= _FREQUENT_LOGGING_STEPS / 2 else None
