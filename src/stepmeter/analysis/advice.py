"""What to try against each cost, in each trainer's own words."""

_ANY = ""
_ADVICE = {
    "data": {
        "transformers": "dataloader_num_workers={workers}, or less work for each sample",
        _ANY: "DataLoader(num_workers={workers}, persistent_workers=True), or less work for each "
        "sample",
    },
    "padding": {
        "transformers": 'train_sampling_strategy="group_by_length" and a collator that pads to '
        "the longest sample, or packing",
        _ANY: "a batch_sampler that groups by length and a collate_fn that pads to the longest "
        "sample, or packing",
    },
    "generation": {
        _ANY: "fewer or shorter completions, training on each several times, or faster reward "
        "functions"
    },
    "scoring": {_ANY: "faster reward functions (batch, cache or parallelize them)"},
    "validation": {
        "lightning": "Trainer(val_check_interval={batches}, check_val_every_n_epoch=None), or "
        "limit_val_batches",
        "transformers": 'eval_strategy="steps" with eval_steps={steps}, or a smaller eval_dataset',
        _ANY: "sm.Validation(..., every_steps={steps}), or fewer validation samples",
    },
    "checkpoint": {
        "lightning": "ModelCheckpoint(every_n_train_steps={steps}), or asynchronous saves with "
        "sm.Checkpoint",
        "transformers": 'save_strategy="steps" with save_steps={steps}, or asynchronous saves '
        "with sm.Checkpoint",
        _ANY: "sm.Checkpoint(every_steps={steps}), or a faster disk",
    },
    "lost": {
        "lightning": "a lower ModelCheckpoint(every_n_train_steps=...), or "
        "sm.Checkpoint(every_seconds=...)",
        "transformers": "a lower save_steps, or sm.Checkpoint(every_seconds=...)",
        _ANY: "saving more often, with sm.Checkpoint(every_seconds=...)",
    },
    "other": {
        "lightning": 'Trainer(profiler="simple") to find the slow hook, or a higher '
        "log_every_n_steps",
        "transformers": "a higher logging_steps; time your callbacks with monitor.section(name)",
        _ANY: "timing the rest of the loop and your callbacks with loop.section(name)",
    },
    "host": {
        "lightning": "a larger DataLoader(batch_size=...), torch.compile(model), CUDA graphs with "
        'torch.compile(model, mode="reduce-overhead"), or AdamW(..., fused=True)',
        "transformers": "a larger per_device_train_batch_size, torch_compile=True, CUDA graphs "
        'with torch_compile_mode="reduce-overhead", or optim="adamw_torch_fused"',
        _ANY: "a larger batch, torch.compile(model), CUDA graphs with "
        'torch.compile(model, mode="reduce-overhead"), or AdamW(..., fused=True)',
    },
    "sync": {
        "lightning": "keeping values on the GPU: self.log(name, tensor) needs no .item()",
        "transformers": "keeping values on the GPU: monitor.record(name, tensor) needs no .item()",
        _ANY: "keeping values on the GPU: loop.record(name, tensor) needs no .item()",
    },
    "sync in logging_nan_inf_filter": {_ANY: "logging_nan_inf_filter=False"},
    "sync in logging_steps": {_ANY: "a higher logging_steps"},
    "sync in non_blocking": {
        _ANY: 'accelerator_config={{"non_blocking": True}} with dataloader_pin_memory=True'
    },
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


def advice(topic: str, trainer: str, **values: object) -> str:
    settings = _ADVICE[topic]
    return settings.get(trainer, settings[_ANY]).format(**values)
