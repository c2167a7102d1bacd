"""Hangs of eight kinds, planted in real jobs that run in child processes."""

import contextlib
import ctypes
import inspect
import json
import mmap
import os
import signal
import threading
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import default_collate

import stepmeter as sm
from support.processes import Child, start_ranks
from support.toy import Stream, Toy, sentences
from support.trainers import Job

has_flight_recorder = hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json")
needs_flight_recorder = pytest.mark.skipif(not has_flight_recorder, reason="none for gloo")

KINDS = ("blocked", "gil", "worker", "missing", "mismatched", "uneven", "stopped", "save")
ON_ONE_RANK = ("blocked", "gil", "worker", "save")
_BATCH_SIZE = 4


def block(*_):
    never = threading.Lock()
    never.acquire()
    never.acquire()


def hold_gil(seconds=3600):
    ctypes.PyDLL(None).sleep(seconds)


def enter_barrier():
    dist.barrier()


def line_of(function):
    """Its last line."""
    lines, first = inspect.getsourcelines(function)
    return f"{Path(inspect.getfile(function)).name}:{first + len(lines) - 1}"


@dataclass
class Plant:
    """`culprit` hangs in step `step`, or in the save after it."""

    kind: str
    adapter: str
    ranks: int = 2
    culprit: int = 1
    step: int = 4
    step_seconds: float = 0.0

    def __post_init__(self):
        self.has_come = mmap.mmap(-1, 1)
        """Its byte is set, for all processes, just before the hang."""

    @property
    def evidence(self):
        """What the sentence must say."""
        return {
            "blocked": line_of(block),
            "gil": f"holds the GIL; it is at {line_of(hold_gil)}",
            "worker": "waits for loader worker 0",
            "missing": "never entered all_reduce",
            "mismatched": line_of(enter_barrier),
            "uneven": f"rank {self.culprit} ran out after step {self.step - 1}",
            "stopped": "is stopped",
            "save": line_of(block),
        }[self.kind]

    def start(self, directory, *callbacks, **settings):
        def main(rank=0):
            self.job(rank, directory, *callbacks, **settings).run()

        if self.ranks == 1:
            return [Child(main)]
        return start_ranks(main, directory / "store", self.ranks)

    def job(self, rank, directory, *callbacks, **settings):
        kind, is_culprit = self.kind, rank == self.culprit
        data = sentences(_BATCH_SIZE * self.ranks * (self.step + 4))
        usual = {"model": Toy(self._tamper(is_culprit)), "data": data}
        if kind == "worker":
            usual |= {"workers": 1, "collate": self._collate(is_culprit)}
        if kind == "save":
            callbacks = (
                *callbacks,
                sm.Checkpoint(every_steps=1),
                _StuckSave(self, is_culprit),
            )
        if kind == "uneven":
            callbacks = (*callbacks, _MeetAfterEpoch(self))
            batches = self.step - 1 if is_culprit else self.step + 4
            # Accelerate deals a stream's batches out to the ranks.
            batches *= self.ranks if self.adapter == "transformers" else 1
            usual |= {"data": Stream(sentences(_BATCH_SIZE * batches)), "steps": 100}
            if self.adapter == "transformers":
                usual["trainer_options"] = {"accelerator_config": {"dispatch_batches": False}}
        return Job(self.adapter, directory, callbacks, **usual | settings)

    def _tamper(self, is_culprit):
        def tamper(model, loss):
            threading.Event().wait(self.step_seconds)
            is_now = is_culprit and model.step == self.step
            if is_now and self.kind not in ("worker", "save"):
                self.has_come[0] = 1
            if is_now and self.kind in ("blocked", "missing"):
                block()
            if is_now and self.kind == "gil":
                hold_gil()
            if is_now and self.kind == "stopped":
                os.kill(os.getpid(), signal.SIGSTOP)
            if is_now and self.kind == "mismatched":
                enter_barrier()
            if self.kind in ("missing", "mismatched"):
                dist.all_reduce(torch.ones(3))
            return loss

        return tamper

    def _collate(self, is_culprit):
        batches = []

        def collate(samples):
            batches.append(None)
            if is_culprit and len(batches) == self.step:
                self.has_come[0] = 1
                block()
            return default_collate(samples)

        return collate


class _MeetAfterEpoch(sm.Callback):
    """Without it, gloo aborts on two all-reduces of different sizes where NCCL would hang."""

    def __init__(self, plant):
        self.plant = plant

    def on_epoch_end(self, epoch):
        self.plant.has_come[0] = 1
        dist.barrier()


class _StuckSave(sm.Callback):
    """Makes a checkpoint's write block, as a frozen disk would."""

    def __init__(self, plant, is_culprit):
        self.plant, self.is_culprit = plant, is_culprit

    def on_step_begin(self, run):
        if self.is_culprit and run.step + 1 == self.plant.step:
            os.fsync = self._block

    def _block(self, descriptor):
        self.plant.has_come[0] = 1
        block()


def events_in(run_dir, kind):
    """Of a log that may be being written."""
    path = run_dir / "events.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [event for event in map(json.loads, lines) if event["kind"] == kind]


def verdict_in(run_dir):
    """The first hang in the log, or else the record of a rank 0 that could not log it."""
    if logged := events_in(run_dir, "hang"):
        return logged[0]
    record = run_dir / ".stepmeter.hang.json"
    return json.loads(record.read_text())["hang"] if record.exists() else None


def end_all(children):
    for child in children:
        if child.process.is_alive():
            family = psutil.Process(child.process.pid).children(recursive=True)
            child.kill()
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
