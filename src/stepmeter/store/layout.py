"""The names of the files in a run directory."""

import os
import re
from pathlib import Path

FORMAT_VERSION = 1

STEPS = "steps.csv"
METRICS = "metrics.csv"
METRICS_FILES = (".stepmeter.metrics.csv", METRICS)
"""These hold the same rows, unless a script has a `metrics.csv` of its own."""
EVENTS = "events.jsonl"
SUMMARY = "summary.json"
PROFILES = "stepmeter-profiles"
SPIKES = "stepmeter-spikes"
ABANDONED = "abandoned"
SUBDIRECTORY = "stepmeter"
"""Holds the run where the trainer's own directory has a file with one of our names."""
LOCK = ".stepmeter.lock"
LEASE = ".stepmeter.lease"
CONTROL = ".stepmeter.control"
INDEX = ".stepmeter.checkpoints.json"
MIRROR = ".stepmeter.mirror.json"
CUTS = ".stepmeter.cuts.json"
ONGOING_HANG = ".stepmeter.hang.json"
HANG_FILES = re.compile(r"hang-rank-\d+\.txt|\.stepmeter\.hang\.json")

CHECKPOINT = re.compile(r"checkpoint-(\d+)(-stepmeter)?(\.ckpt)?")
ANY_CHECKPOINT = re.compile(r"checkpoint-(\d+)(-best)?(-stepmeter)?(\.ckpt)?")
"""Also matches checkpoints with only the scored weights, which no resume starts from."""
UNSHARDED_STATE = "meta.pt"
"""Beside the shards in a checkpoint of Lightning or `Loop`: all but the model and optimizers."""
STEP_LOG = re.compile(r"steps\.csv|(\.stepmeter\.)?metrics\.csv|tensors(-rank\d+)?\.log")
"""Logs that a resume rewinds to the checkpoint's step."""
FINAL_WEIGHTS = re.compile(r"stepmeter-final-weights(-rank\d+)?\.pt")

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


_HIDDEN = ".stepmeter."
# Users' scripts choose these names too. Each of our files holds its signature near the start.
_SIGNATURES = {
    STEPS: b"sequence_unit",
    METRICS: ",".join(METRIC_COLUMNS).encode(),
    EVENTS: b'{"kind":',
    SUMMARY: b'"ended":{"cause":',
}
_TENSOR_LOG_SIGNATURE = b'{"features":'


def hidden(name: str) -> str:
    """The name of our file where someone else's has the usual one."""
    return _HIDDEN + usual(name)


def usual(name: str) -> str:
    return name.removeprefix(_HIDDEN)


def locate(run_dir: Path, name: str) -> Path:
    """Where a run's log or summary is."""
    path = run_dir / hidden(name)
    return path if path.exists() else run_dir / name


def header(name: str) -> bytes:
    """The first line of a CSV log, and nothing for another."""
    columns = {STEPS: STEP_COLUMNS, METRICS: METRIC_COLUMNS}.get(usual(name))
    return f"{','.join(columns)}\n".encode() if columns else b""


def is_foreign(path: Path) -> bool:
    """Whether something that stepmeter did not write has the name of a log or of the summary."""
    if path.name.startswith(_HIDDEN) or not os.path.lexists(path):
        return False
    if path.is_symlink() or not path.is_file():
        return True
    with path.open("rb") as file:
        start = b"".join(file.read(256).split())
    # A script may have its own metrics.csv open, and not have flushed it yet.
    if not start:
        return path.name == METRICS
    return _SIGNATURES.get(path.name, _TENSOR_LOG_SIGNATURE) not in start
