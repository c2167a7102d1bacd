"""One rank's use of torch.profiler: start it, mark the steps, and write the trace."""

import json
import os
import tempfile
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

_TAIL_BYTES = 8192


def another_profiler_runs() -> bool:
    return torch._C._autograd._profiler_enabled()


class Trace:
    """It records from the moment it is made."""

    def __init__(self, device: torch.device) -> None:
        activities = [ProfilerActivity.CPU]
        if device.type in ("cuda", "xpu"):
            activities.append(getattr(ProfilerActivity, device.type.upper()))
        self._profile = profile(activities=activities)
        self._profile.start()
        self._span: record_function | None = None
        self._began = 0.0
        self._parts: dict[int, list[tuple[str, float]]] = {}

    def begin_step(self, step: int) -> None:
        self._end_span()
        # This is torch's own name for a step, which other tools look for.
        self._span = record_function(f"ProfilerStep#{step}")
        self._span.__enter__()
        self._began = time.perf_counter()

    def end_step(self, step: int, parts: list[tuple[str, float]]) -> None:
        self._end_span()
        self._parts[step] = [(part, round((at - self._began) * 1e6, 1)) for part, at in parts]

    def stop(self) -> None:
        self._end_span()
        self._profile.add_metadata_json("stepmeter_parts", json.dumps(self._parts))
        self._profile.stop()

    def write(self, path: Path) -> None:
        """Whole or not at all."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".stepmeter-", dir=path.parent) as folder:
            written = Path(folder, path.name)
            self._profile.export_chrome_trace(os.fspath(written))
            if not _is_whole(written):
                raise OSError(f"torch.profiler could not write {path}; the disk may be full")
            written.replace(path)

    def _end_span(self) -> None:
        if self._span is not None:
            self._span.__exit__(None, None, None)
            self._span = None


def _is_whole(path: Path) -> bool:
    """torch.profiler raises no error when a write fails."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        tail = file.read()
    return b'"traceName"' in tail and tail.rstrip().endswith(b"}")
