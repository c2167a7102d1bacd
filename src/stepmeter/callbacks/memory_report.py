"""Reports the memory breakdown after the first step, at the peak, and when memory runs out."""

import time
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import asdict

from stepmeter.analysis.summary_text import memory_text, row
from stepmeter.engine.callback import Callback
from stepmeter.engine.run import Run
from stepmeter.hardware.memory import MemoryBreakdown, memory_breakdown, over_devices
from stepmeter.records.types import Ending, Step
from stepmeter.store.encoding import to_json

_LOOK_SECONDS = 60.0
_NOTABLE_GROWTH = 1.05

_ByDevice = dict[torch.device, MemoryBreakdown]


class MemoryReport(Callback):
    """Break memory use down into weights, gradients, optimizer state and activations.

    It is a default callback. It writes a `memory` event after the first step, when the peak has
    grown, and on an out-of-memory (OOM) error.

    Example:
        ```python
        from stepmeter.lightning import Monitor

        monitor = Monitor(sm.RunLog(), sm.MemoryReport(), defaults=False)
        ```
    """

    optional = True
    keeps_stop = True

    def on_train_begin(self, run: Run) -> None:
        self._looked = time.monotonic()
        self._peak: _ByDevice | None = None
        self._reported_bytes = 0
        if run.rank == 0:
            run.add_callback(_FirstStep(self._measure_peak, self._report_first_step))

    def on_refresh(self) -> None:
        """Report a higher peak without waiting for the run's end, in case the run is killed."""
        is_due = self._peak is not None and time.monotonic() - self._looked > _LOOK_SECONDS
        if is_due and _height(peak := self._highest()) > _NOTABLE_GROWTH * self._reported_bytes:
            self._report("peak", peak)

    def on_train_end(self, ending: Ending) -> None:
        if _is_out_of_memory(ending.error):
            self._report_failure()
        elif self._peak is not None:
            self._report("peak", self._highest())

    def _measure_peak(self) -> None:
        self._peak = self._measure()

    def _report_first_step(self) -> None:
        if self._peak is not None:
            self._report("first_step", self._peak)

    def _measure(self) -> _ByDevice:
        plan, peak = self.run.plan, self._peak
        self._looked = time.monotonic()
        return {
            device: memory_breakdown(
                plan.model, plan.optimizers, device, peak[device].gradients_bytes if peak else 0
            )
            for device in plan.devices
        }

    def _highest(self) -> _ByDevice:
        self._peak = max(filter(None, (self._measure(), self._peak)), key=_height)
        return self._peak

    def _report(self, when: str, breakdowns: _ByDevice) -> None:
        run, figures = self.run, _figures(breakdowns)
        if deepspeed := run.plan.deepspeed:
            # DeepSpeed keeps these tensors in its own buffers, where they cannot be measured.
            # Activations are computed as the rest of the peak, so they are unknown too.
            unseen = ["gradients", "optimizer", "activations"]
            unseen += ["weights"] * deepspeed.shards_weights
            figures |= {f"{name}_bytes": None for name in unseen}
        self._reported_bytes = _height(breakdowns)
        run.record_summary(memory=figures)
        run.event("memory", when=when, rank=run.rank, **figures)
        # Print each GPU separately, since their sum would hide the one that runs out of memory.
        for device, each in figures.get("devices", {"": figures}).items():
            title = f"{when.replace('_', ' ')} {device and f'on {device}'}".strip()
            line = row("memory", f"{title}: {memory_text(each, spare=True)}")
            run.console.print(line, "quiet" if when == "out_of_memory" else "verbose")

    def _report_failure(self) -> None:
        run, breakdowns = self.run, self._measure()
        if run.rank == 0:
            self._report("out_of_memory", breakdowns)
            return
        # After an error nothing can be sent to rank 0, which writes the log.
        record = {"kind": "memory", "time": time.time(), "step": run.step, "rank": run.rank}
        record |= {"when": "out_of_memory", **_figures(breakdowns)}
        run.dir.mkdir(parents=True, exist_ok=True)
        with (run.dir / f"out-of-memory-rank-{run.rank}.jsonl").open("ab") as file:
            file.write(to_json(record) + b"\n")


class _FirstStep(Callback):
    """Measures memory after the first update, when gradients and optimizer state both exist."""

    optional = True
    passive = True

    def __init__(self, measure: Callable[[], None], report: Callable[[], None]) -> None:
        self._measure = measure
        self._report = report

    def on_after_update(self, run: Run) -> None:
        if run.step == run.first_step:
            self._measure()

    def on_step_end(self, step: Step) -> None:
        self.run.remove_callback(self)
        self._report()


def _figures(breakdowns: _ByDevice) -> dict[str, Any]:
    figures = asdict(over_devices(list(breakdowns.values())))
    if len(breakdowns) > 1:
        figures["devices"] = {str(device): asdict(each) for device, each in breakdowns.items()}
    return figures


def _height(breakdowns: _ByDevice) -> int:
    total = over_devices(list(breakdowns.values()))
    return total.peak_bytes or total.host_bytes or 0


def _is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # The host's allocator, the driver, cuBLAS and cuDNN all raise a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
