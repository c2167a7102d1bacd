"""Tells a throttled GPU from a healthy one that runs at its power cap."""

from collections import defaultdict
from dataclasses import dataclass

from stepmeter.hardware.nvml import Gpu, GpuState

_LEAST_BUSY_SAMPLES = 3
# Under full load a healthy GPU runs well below its highest clock speed.
_LOWEST_HEALTHY_CLOCK = 0.6
_LEAST_DRAW_AT_THE_CAP = 2 / 3


@dataclass
class _Sums:
    """Sums over samples, of their fractions of the highest clock speed and of the power limit."""

    samples: int = 0
    clock: float = 0.0
    draw: float = 0.0


class ClockLoss:
    """How much of its clock speed a busy GPU has lost to heat, power or a setting.

    A low-power GPU, such as a T4 or an L4, is built to run at its default power limit with half of
    its highest clock speed. That is normal, and is the baseline for other losses.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._busy_samples = 0
        self._slow: dict[str, _Sums] = defaultdict(_Sums)
        self._limit_watts: float | None = None

    def add(self, state: GpuState) -> None:
        clock, highest, reason = state.sm_clock_mhz, state.max_sm_clock_mhz, state.throttle
        if not (clock and highest) or reason is None or reason == "idle":
            return
        self._busy_samples += 1
        if reason == "thermal" or (reason != "none" and clock < _LOWEST_HEALTHY_CLOCK * highest):
            sums, watts, limit = self._slow[reason], state.power_watts, state.power_limit_watts
            sums.samples += 1
            sums.clock += min(clock / highest, 1)
            sums.draw += watts / limit if watts and limit else 1
            if reason == "power":
                self._limit_watts = limit or self._limit_watts

    def slowdown(self) -> tuple[float, str]:
        """The fraction of the clock speed that was lost, and the main reason."""
        slow, healthy_clock = dict(self._slow), 1.0
        if "power" in slow and self._is_at_default_cap(slow["power"]):
            capped = slow.pop("power")
            healthy_clock = capped.clock / capped.samples
        if not slow or self._busy_samples < _LEAST_BUSY_SAMPLES:
            return 0.0, "none"
        lost = {
            why: max(sums.samples - sums.clock / healthy_clock, 0) for why, sums in slow.items()
        }
        return sum(lost.values()) / self._busy_samples, max(lost, key=lost.__getitem__)

    def _is_at_default_cap(self, sums: _Sums) -> bool:
        """Whether the GPU runs at its default power limit.

        A power brake or a weak supply instead holds the draw far below the limit.
        """
        if sums.draw < _LEAST_DRAW_AT_THE_CAP * sums.samples:
            return False
        default = self._gpu.default_power_limit_watts()
        return not (default and self._limit_watts and self._limit_watts < default)
