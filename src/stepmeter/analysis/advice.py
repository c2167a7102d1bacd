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
