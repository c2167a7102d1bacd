"""Reports the memory breakdown after the first step, at the peak, and when memory runs out."""

import time

import msgspec
import torch

from stepmeter.analysis.summary_text import memory_text, row
from stepmeter.engine.guard import WarnOnError, attach, detach
from stepmeter.engine.run import Run
from stepmeter.hardware.memory import MemoryBreakdown, memory_breakdown
from stepmeter.records.types import Ending
from stepmeter.store.encoding import to_json

_LOOK_SECONDS = 60.0
_NOTABLE_GROWTH = 1.05


class MemoryReport:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._guard = WarnOnError(run, "the memory breakdown")
        self._looked = time.monotonic()
        self._peak: MemoryBreakdown | None = None
        self._reported_bytes = 0
        if run.rank == 0:
            attach(run, "after_update", self._after_first_update)
            attach(run, "passive_step_end", self._after_first_step)

    def look(self) -> None:
        """Report a peak that has grown, so that a run that is killed has told of it."""
        if self._peak is not None and time.monotonic() - self._looked > _LOOK_SECONDS:
            with self._guard:
                if _height(peak := self._highest()) > _NOTABLE_GROWTH * self._reported_bytes:
                    self._report("peak", peak)

    def finish(self, ending: Ending) -> None:
        with self._guard:
            if _is_out_of_memory(ending.error):
                self._report_failure()
            elif self._peak is not None:
                self._report("peak", self._highest())

    def _after_first_update(self, run: Run) -> None:
        """The one moment at which gradients and optimizer state both exist."""
        with self._guard:
            self._peak = self._measure()
        if run.step > run.totals.last_step or len(run.plan.optimizers) == 1:
            detach(run, "after_update", self._after_first_update)

    def _after_first_step(self, step: object) -> None:
        detach(self._run, "after_update", self._after_first_update)
        detach(self._run, "passive_step_end", self._after_first_step)
        if self._peak is not None:
            self._report("first_step", self._peak)

    def _measure(self) -> MemoryBreakdown:
        plan = self._run.plan
        self._looked = time.monotonic()
        gradients_bytes = self._peak.gradients_bytes if self._peak else 0
        return memory_breakdown(plan.model, plan.optimizers, plan.device, gradients_bytes)

    def _highest(self) -> MemoryBreakdown:
        self._peak = max(filter(None, (self._measure(), self._peak)), key=_height)
        return self._peak

    def _report(self, when: str, breakdown: MemoryBreakdown) -> None:
        run, figures = self._run, msgspec.structs.asdict(breakdown)
        self._reported_bytes = _height(breakdown)
        run.totals.memory = figures
        run.event("memory", when=when, rank=run.rank, **figures)
        text = f"{when.replace('_', ' ')}: {memory_text(figures, spare=True)}"
        run.console.print(row("memory", text), "quiet" if when == "out_of_memory" else "verbose")

    def _report_failure(self) -> None:
        run, breakdown = self._run, self._measure()
        if run.rank == 0:
            self._report("out_of_memory", breakdown)
            return
        # After an error nothing can be sent to rank 0, which writes the log.
        record = {"kind": "memory", "time": time.time(), "step": run.step, "rank": run.rank}
        record |= {"when": "out_of_memory", **msgspec.structs.asdict(breakdown)}
        run.dir.mkdir(parents=True, exist_ok=True)
        with (run.dir / f"out-of-memory-rank-{run.rank}.jsonl").open("ab") as file:
            file.write(to_json(record) + b"\n")


def _height(breakdown: MemoryBreakdown) -> int:
    return breakdown.peak_bytes or breakdown.host_bytes or 0


def _is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # The host's allocator, the driver, cuBLAS and cuDNN all raise a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
