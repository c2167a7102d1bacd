"""The names of the files in a run directory."""

import re
from pathlib import Path

FORMAT_VERSION = 1

STEPS = "steps.csv"
METRICS = "metrics.csv"
METRICS_FILES = (".stepmeter.metrics.csv", METRICS)
"""These hold the same rows, unless a script has a `metrics.csv` of its own."""
EVENTS = "events.jsonl"
SUMMARY = "summary.json"
ABANDONED = "abandoned"
SUBDIRECTORY = "stepmeter"
"""Holds the run where the trainer's own directory has a file with one of our names."""
LOCK = ".stepmeter.lock"

CHECKPOINT = re.compile(r"checkpoint-(\d+)(\.ckpt)?")
ANY_CHECKPOINT = re.compile(r"checkpoint-(\d+)(-best)?(\.ckpt)?")
"""Also those from inside a step, which no resume starts from."""
STEP_LOG = re.compile(r"steps\.csv|(\.stepmeter\.)?metrics\.csv|tensors(-rank\d+)?\.log")
"""Logs that a resume rewinds to the checkpoint's step."""

STEP_COLUMNS = (
    "epoch",
    "step",
    "batch_size",
    "sequence_length",
    "sequence_unit",
    "source_unit",
    "loss",
    "gpu_ms",
    "wall_ms_per_step",
    "wall_samples_per_second",
    "gpu_samples_per_second",
    "wall_units_per_second",
    "gpu_units_per_second",
    "wall_source_units_per_second",
    "gpu_source_units_per_second",
    "lr",
    "grad_norm",
    "units",
    "padded_units",
    "step_ms",
    "data_ms",
    "forward_ms",
    "backward_ms",
    "optimizer_ms",
    "mfu",
    "time",
)
METRIC_COLUMNS = ("step", "name", "value")


def hidden(name: str) -> str:
    """The name of our file where someone else's has the usual one."""
    return f".stepmeter.{name}"


def locate(run_dir: Path, name: str) -> Path:
    """Where a run's log or summary is."""
    path = run_dir / hidden(name)
    return path if path.exists() else run_dir / name
