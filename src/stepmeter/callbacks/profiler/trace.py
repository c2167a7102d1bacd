"""One rank's use of torch.profiler: start it, mark the steps, and write the trace."""

import gc
import json
import os
import tempfile
import time
import warnings
import weakref
from multiprocessing.util import register_after_fork
from pathlib import Path
from typing import TypeVar

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from stepmeter.analysis.kineto import PARTS_KEY, STEP_LABEL

_TAIL_BYTES = 8192
_Session = torch.autograd.profiler.profile
_Instance = TypeVar("_Instance")


def another_profiler_runs() -> bool:
    """Whether another torch.profiler is active, since a process can run only one.

    A profiler with a schedule counts as active even in its wait phase.
    """
    return _is_recording() or any(each.step_rec_fn for each in _instances(profile))


class Trace:
    """One torch.profiler session, which starts recording as soon as it is created."""

    def __init__(self, device: torch.device) -> None:
        activities = [ProfilerActivity.CPU]
        if device.type in ("cuda", "xpu"):
            activities.append(getattr(ProfilerActivity, device.type.upper()))
        self._profile = profile(activities=activities)
        with warnings.catch_warnings():
            # Torch 2.10 and 2.11 give this warning also without a schedule.
            warnings.filterwarnings("ignore", ".*Profiler clears events")
            self._profile.start()
        # A loader worker that is forked now would go on recording, and growing, while it lives.
        register_after_fork(self, lambda _: torch._C._autograd._enable_record_function(False))
        self._known_sessions = weakref.WeakSet(_instances(_Session))
        self._began = time.perf_counter()
        self._parts: dict[int, list[tuple[str, float]]] = {}

    def end_step(self, step: int, parts: list[tuple[str, float]]) -> None:
        """Mark a step's end. `parts` holds each part's name and its `perf_counter` start time."""
        # A label that stayed open for the step would write to freed memory as it closed, if the
        # script had started a profiler of its own meanwhile.
        with record_function(STEP_LABEL.format(step)):
            now = time.perf_counter()
        self._parts[step] = [
            (part, round((max(began, self._began) - now) * 1e6, 1)) for part, began in parts
        ]

    def stop(self) -> None:
        newer = (each for each in _instances(_Session) if each not in self._known_sessions)
        # If another profiler has taken over the recording, this one must not stop it.
        if not _is_recording() or any(each.entered for each in newer):
            raise RuntimeError("another torch.profiler was started during the capture")
        self._profile.add_metadata_json(PARTS_KEY, json.dumps(self._parts))
        self._profile.stop()

    def write(self, path: Path) -> None:
        """Write the trace atomically."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".stepmeter-", dir=path.parent) as folder:
            written = Path(folder, path.name)
            self._profile.export_chrome_trace(os.fspath(written))
            if not _is_whole(written):
                raise OSError(f"torch.profiler could not write {path}; the disk may be full")
            written.replace(path)


def _is_recording() -> bool:
    return torch._C._autograd._profiler_enabled()


def _instances(kind: type[_Instance]) -> list[_Instance]:
    """Find the instances of `kind` through `gc`, since torch keeps no list of its profilers."""
    return [each for each in gc.get_referrers(kind) if type(each) is kind]


def _is_whole(path: Path) -> bool:
    """Whether the trace file is complete. torch.profiler raises no error when a write fails."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        tail = file.read()
    return b'"traceName"' in tail and tail.rstrip().endswith(b"}")
