"""GPU telemetry through NVML. A field that the device does not report is None."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import msgspec
import pynvml

if TYPE_CHECKING:
    import torch

Throttle = Literal["power", "thermal", "idle", "other", "none"]

_THERMAL_BITS = 0x20 | 0x40  # software and hardware thermal slowdown
_POWER_BITS = 0x4 | 0x80  # software power cap, hardware power brake
_IDLE_BIT = 0x1

# A process below this utilization counts as idle, as a desktop's display server does.
_LEAST_BUSY_PERCENT = 3
_SHARING_SECONDS = 2

_PERMANENT_ERRORS = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
)


class GpuModel(msgspec.Struct, frozen=True):
    """The properties of a GPU that do not change during a run."""

    name: str
    uuid: str
    sm_count: int
    l2_cache_bytes: int
    compute_capability: str
    memory_bytes: int
    ecc: bool | None
    driver_version: str | None
    runtime_version: str | None


class GpuState(msgspec.Struct, frozen=True):
    """One sample, at Unix `time`. On a MIG slice, all but free memory is of the whole board.

    `energy_joules` counts from `open_gpu`. A utilisation is the share of the driver's last sample
    period (1/6 to 1 s) in which any kernel ran, or in which memory was read or written.
    """

    time: float
    sm_clock_mhz: int | None
    max_sm_clock_mhz: int | None
    power_watts: float | None
    power_limit_watts: float | None
    energy_joules: float | None
    temperature_celsius: int | None
    slowdown_temperature_celsius: int | None
    fan_percent: int | None
    gpu_utilization_percent: int | None
    memory_utilization_percent: int | None
    free_memory_bytes: int | None
    pcie_rx_kb_per_second: int | None
    pcie_tx_kb_per_second: int | None
    throttle: Throttle | None


class Gpu:
    """One device's telemetry, from `open_gpu`. No method raises an NVML error."""

    def __init__(self, handle: Any, uuid: str, properties: Any) -> None:
        import torch

        self._unsupported: set[tuple[str, tuple[int, ...]]] = set()
        self._handle = self._board = handle
        self.is_slice = uuid.startswith("MIG-")
        if self.is_slice:
            self._board = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
        self._start_millijoules = self._query("nvmlDeviceGetTotalEnergyConsumption", self._board)
        ecc_modes = self._query("nvmlDeviceGetEccMode", self._board)  # current, pending
        self.model = GpuModel(
            name=properties.name,
            uuid=uuid,
            sm_count=properties.multi_processor_count,
            l2_cache_bytes=properties.L2_cache_size,
            compute_capability=f"{properties.major}.{properties.minor}",
            memory_bytes=properties.total_memory,
            ecc=None if ecc_modes is None else bool(ecc_modes[0]),
            driver_version=self._query("nvmlSystemGetDriverVersion"),
            runtime_version=torch.version.cuda,
        )

    def energy_joules(self) -> float | None:
        """Energy used since `open_gpu`. The counter moves coarsely, so compare over seconds."""
        millijoules: int | None = self._query("nvmlDeviceGetTotalEnergyConsumption", self._board)
        start = self._start_millijoules
        if millijoules is None or start is None or millijoules < start:  # It restarts at a reload.
            return None
        return _from_milli(millijoules - start)

    def default_power_limit_watts(self) -> float | None:
        return _from_milli(self._query("nvmlDeviceGetPowerManagementDefaultLimit", self._board))

    def utilization(self) -> tuple[int, int] | None:
        """The GPU's and the memory's percentage, as in `GpuState`, without its other queries."""
        rates = self._query("nvmlDeviceGetUtilizationRates", self._board)
        return None if rates is None else (rates.gpu, rates.memory)

    def is_shared(self) -> bool:
        """Whether a second process runs kernels, or has a context and is not known to be idle.

        Processes are only counted, since in a container NVML gives the host's process IDs.
        """
        # Under an older driver, the unversioned function raises an error of another class.
        contexts = len(self._query("nvmlDeviceGetComputeRunningProcesses_v3", self._board) or ())
        if contexts == 1:
            return False
        since_microseconds = int((time.time() - _SHARING_SECONDS) * 1e6)
        samples = self._query("nvmlDeviceGetProcessUtilization", self._board, since_microseconds)
        busy = {each.pid for each in samples or () if each.smUtil >= _LEAST_BUSY_PERCENT} - {0}
        return (len(busy) or contexts) > 1

    def state(self) -> GpuState:
        """Take a sample. That takes over 40 ms, as NVML samples each PCIe direction for 20 ms."""

        def get(function: str, *selector: int) -> Any:
            return self._query(f"nvmlDeviceGet{function}", self._board, *selector)

        def get_new_or_old(function: str, deprecated_function: str, *selector: int) -> Any:
            value = get(function, *selector)
            return get(deprecated_function, *selector) if value is None else value

        utilization = get("UtilizationRates")
        memory = self._query("nvmlDeviceGetMemoryInfo", self._handle)
        return GpuState(
            time=time.time(),
            sm_clock_mhz=get("ClockInfo", pynvml.NVML_CLOCK_SM),
            max_sm_clock_mhz=get("MaxClockInfo", pynvml.NVML_CLOCK_SM),
            throttle=_throttle(
                get_new_or_old("CurrentClocksEventReasons", "CurrentClocksThrottleReasons")
            ),
            power_watts=_from_milli(get("PowerUsage")),
            power_limit_watts=_from_milli(get("EnforcedPowerLimit")),
            energy_joules=self.energy_joules(),
            temperature_celsius=get_new_or_old(
                "TemperatureV", "Temperature", pynvml.NVML_TEMPERATURE_GPU
            ),
            slowdown_temperature_celsius=get(
                "TemperatureThreshold", pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN
            ),
            fan_percent=get("FanSpeed"),
            gpu_utilization_percent=None if utilization is None else utilization.gpu,
            memory_utilization_percent=None if utilization is None else utilization.memory,
            free_memory_bytes=None if memory is None else memory.free,
            pcie_rx_kb_per_second=get("PcieThroughput", pynvml.NVML_PCIE_UTIL_RX_BYTES),
            pcie_tx_kb_per_second=get("PcieThroughput", pynvml.NVML_PCIE_UTIL_TX_BYTES),
        )

    def close(self) -> None:
        """Release NVML. Call it once: NVML is reference-counted, so other users keep it."""
        self._query("nvmlShutdown")

    def _query(self, function: str, *arguments: Any) -> Any:
        # The key omits the handle, which is unhashable, and a timestamp, which differs at each
        # call.
        key = (function, () if function.endswith("ProcessUtilization") else arguments[1:])
        if key in self._unsupported or not hasattr(pynvml, function):
            return None
        try:
            return getattr(pynvml, function)(*arguments)
        except pynvml.NVMLError as error:
            if error.value in _PERMANENT_ERRORS:
                self._unsupported.add(key)
            return None


def open_gpu(device: "torch.device") -> Gpu | None:
    """The telemetry of a torch device; None, silently, without a CUDA device or a driver."""
    import torch

    if device.type != "cuda":
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    properties = torch.cuda.get_device_properties(device)
    # By UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES and CUDA's order of devices.
    uuids = [f"MIG-{properties.uuid}", f"GPU-{properties.uuid}"]
    # On a MIG slice torch may report the board's UUID, so the variable is tried first.
    index = torch.cuda.current_device() if device.index is None else device.index
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[index : index + 1]
    for uuid in [entry for entry in visible if entry.startswith("MIG-")] + uuids:
        with contextlib.suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            return Gpu(handle, pynvml.nvmlDeviceGetUUID(handle), properties)
    pynvml.nvmlShutdown()
    return None


class GpuPoller:
    """Samples a GPU on one daemon thread: at once, and then every `every_seconds`.

    A sample is a `GpuState`, or what `read` gives. The newest `capacity` samples wait for `take`;
    older ones are dropped. The thread is not the run's helper thread, since a driver can hang.
    """

    def __init__(
        self,
        gpu: Gpu,
        every_seconds: float,
        capacity: int = 1024,
        read: Callable[[Gpu], Any] | None = None,
    ) -> None:
        self._read = read or (lambda gpu: gpu.state())
        self._samples: deque[Any] = deque(maxlen=capacity)
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._poll, args=(gpu, every_seconds), name="stepmeter-gpu", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def take(self) -> list[Any]:
        """The samples since the last call, oldest first. Never waits."""
        return [self._samples.popleft() for _ in range(len(self._samples))]

    def stop(self) -> None:
        """Wait for the sample in progress, but not for a driver that hangs."""
        self._stopping.set()
        self._thread.join(timeout=1)

    def _poll(self, gpu: Gpu, every_seconds: float) -> None:
        while True:
            self._samples.append(self._read(gpu))
            if self._stopping.wait(every_seconds):
                return


def _from_milli(value: int | None) -> float | None:
    return None if value is None else value / 1000


def _throttle(reason_bits: int | None) -> Throttle | None:
    if reason_bits is None:
        return None
    if reason_bits & _THERMAL_BITS:
        return "thermal"
    if reason_bits & _POWER_BITS:
        return "power"
    if reason_bits & _IDLE_BIT:
        return "idle"
    return "other" if reason_bits else "none"
