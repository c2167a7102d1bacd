"""Finds the peak FLOP/s for MFU, and reports its source or why there is none."""

from collections import Counter
from typing import Literal

import torch

from stepmeter.analysis.summary_text import row, speed_of_light_text
from stepmeter.engine.run import Run
from stepmeter.hardware import peaks
from stepmeter.mfu.description import FlopDescription
from stepmeter.mfu.observer import OperatorObserver

_HALVES: tuple[peaks.MatmulDtype, ...] = ("bf16", "fp16")


class PeakThroughput:
    """Gives the run the peak FLOP/s of its devices, in the dtype of its matmuls."""

    def __init__(self, run: Run, peak: float | Literal["measure"] | None) -> None:
        self._run = run
        self._given = peak
        self._device = run.plan.devices[0]
        self._device_name = peaks.device_name(self._device)
        self._compute_units = peaks.compute_units(self._device)
        # Every listed device has a peak for this dtype.
        self.has_peak = bool(peak or peaks.peak_flops(self._device_name, "fp32"))
        here = [(peaks.device_name(each), peaks.compute_units(each)) for each in run.plan.devices]
        kinds = [kind for on_rank in run.ranks.gather(here) for kind in on_rank]
        self._device_count = len(kinds)
        is_mixed = len(set(kinds)) > 1
        self._dtype = run.plan.autocast_dtype
        self._measured: dict[peaks.MatmulDtype, float] = {}
        self._hinted = False
        if is_mixed and not isinstance(peak, float):
            self.has_peak = False
            self._device_name, self._given = "several kinds of device", None
        if self.has_peak:
            self._peak(self._matmul_dtype(None))  # A measurement is best made before any step.
        else:
            self.hint(f"the peak of {self._device_name!r} is unknown", "peak")

    @property
    def doubts_dtype(self) -> bool:
        """Whether the dtype is in doubt, since the user's code may have its own autocast region."""
        looks_wide = self._matmul_dtype(None) in ("fp32", "tf32")
        return looks_wide and self.has_peak and not isinstance(self._given, float)

    def announce(
        self, description: FlopDescription | None, seen: OperatorObserver | None = None
    ) -> None:
        run = self._run
        if seen and (by_dtype := seen.flops_by_dtype):
            usual = max(by_dtype, key=by_dtype.__getitem__)
            # With the formula, the observed matmuls may be few, and not in the model's usual dtype.
            counted = description is not None and description.method != "formula"
            if counted or self.doubts_dtype or usual.itemsize == 1:
                self._dtype = usual
        is_unseen = seen is not None and seen.missed_compiled_code and self.doubts_dtype
        dtype = None if is_unseen else self._matmul_dtype(description)
        peak, source = self._peak(dtype)
        run.record_peak_flops(total := peak and peak * self._device_count)
        if peak is None and self.has_peak:
            self.hint(f"the peak of {self._device_name!r} in this dtype is unknown", "peak")
        if description is None:
            return
        flops = sum(description.parts.values()) or None
        light = {
            "method": description.method,
            "per": description.per,
            "flops": flops,
            "parts": description.parts,
            "device": self._device_name,
            "devices": self._device_count,
            "dtype": dtype,
            "peak_flops": peak,
            "peak_source": source if peak else None,
            "ideal_per_second": total / flops if total and flops else None,
            **self._tensor_cores(dtype),
        }
        run.record_summary(speed_of_light=light)
        run.event("speed_of_light", **light)
        run.console.print(row("peak speed", speed_of_light_text(light)), "verbose")

    def hint(self, reason: str, missing: Literal["flops", "peak"] = "flops") -> None:
        if self._hinted:
            return
        self._hinted = True
        fix = 'peak=FLOPS_PER_SECOND or "measure"' if missing == "peak" else "flops=..."
        text = f"MFU is blank: {reason}. Pass sm.Mfu({fix})."
        if self.has_peak or self._device.type != "cpu":
            self._run.warn(text)
        else:
            self._run.console.print(text, "verbose")

    def _tensor_cores(self, dtype: peaks.MatmulDtype | None) -> dict[str, str | float]:
        """The speedup that fp32 matmuls leave unused. The dtype of a user's own peak is unknown."""
        if dtype != "fp32" or isinstance(self._given, float):
            return {}
        fp32 = peaks.peak_flops(self._device_name, "fp32")
        for half in _HALVES:
            if fp32 and (peak := peaks.peak_flops(self._device_name, half)):
                return {"tensor_core_dtype": half, "tensor_core_speedup": peak / fp32}
        return {}

    def _matmul_dtype(self, description: FlopDescription | None) -> peaks.MatmulDtype | None:
        elements: Counter[torch.dtype] = Counter()
        for parameter in self._run.model.parameters():
            if parameter.is_floating_point() and not torch.nn.parameter.is_lazy(parameter):
                elements[parameter.dtype] += parameter.numel()
        weights = max(elements, key=elements.__getitem__, default=torch.float32)
        parts = description.parts if description else {}
        convolutions = parts.get("convolution", 0) > sum(parts.values()) / 2
        return peaks.matmul_dtype(self._dtype, weights, self._device, convolutions=convolutions)

    def _peak(self, dtype: peaks.MatmulDtype | None) -> tuple[float | None, str]:
        given = self._given
        if isinstance(given, float):
            return given, "user"
        if dtype is None or given is None:
            listed = dtype and peaks.peak_flops(self._device_name, dtype, self._compute_units)
            return listed, "datasheet"
        if dtype not in self._measured:
            self._measured[dtype] = peaks.measure_peak_flops(self._device, dtype)
        return self._measured[dtype], "measured"
