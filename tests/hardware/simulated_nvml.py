"""A simulated NVIDIA driver library beneath the real pynvml bindings.

    nvml = SimulatedNvml().install(monkeypatch)
    gpu = open_gpu(torch.device("cuda", 0))

`readings` holds what the driver reports, in its own units, or a function that gives it;
`errors` makes a C function fail with an NVML code; `calls` counts the calls of each. `install` also
gives torch the device's properties.
"""

import ctypes
from collections import Counter
from types import SimpleNamespace

import pynvml
import torch

BOARD_UUID = "11111111-2222-3333-4444-555555555555"
SLICE_UUID = "aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee"
_BOARD, _SLICE = 1, 2
_SLICE_FUNCTIONS = ("GetUUID", "GetMemoryInfo", "GetDeviceHandleFromMigDeviceHandle")


class SimulatedNvml:
    def __init__(self, mig=False):
        self.handles = {f"GPU-{BOARD_UUID}": _BOARD} | (
            {f"MIG-{SLICE_UUID}": _SLICE} if mig else {}
        )
        self.properties = SimpleNamespace(
            name="NVIDIA H100 80GB HBM3",
            uuid=BOARD_UUID,
            multi_processor_count=132,
            L2_cache_size=50 * 2**20,
            major=9,
            minor=0,
            total_memory=80 * 2**30,
        )
        # By function name less "nvmlDeviceGet", with the selector where it takes one.
        self.readings = {
            ("ClockInfo", pynvml.NVML_CLOCK_SM): 1755,
            ("MaxClockInfo", pynvml.NVML_CLOCK_SM): 1980,
            "PowerUsage": 412_500,
            "EnforcedPowerLimit": 700_000,
            "PowerManagementDefaultLimit": 700_000,
            "TotalEnergyConsumption": 9_000_000_000,
            "TemperatureV": {"temperature": 61},
            ("Temperature", pynvml.NVML_TEMPERATURE_GPU): 61,
            ("TemperatureThreshold", pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN): 89,
            "FanSpeed": 40,
            "UtilizationRates": {"gpu": 97, "memory": 55},
            "MemoryInfo": {"free": 30 * 2**30},
            ("PcieThroughput", pynvml.NVML_PCIE_UTIL_RX_BYTES): 2000,
            ("PcieThroughput", pynvml.NVML_PCIE_UTIL_TX_BYTES): 500,
            "CurrentClocksEventReasons": 0,
            "CurrentClocksThrottleReasons": 0,
            "EccMode": 1,
        }
        self.readings_by_handle = {}
        """For a board whose readings differ from `readings`."""
        self.slice_free_bytes = 9 * 2**30
        self.processes = {4242: 50}
        """Each process with a context, by an ID that is not ours, and its utilisation."""
        self.errors = {}
        self.calls = Counter()

    def install(self, monkeypatch):
        monkeypatch.setattr(pynvml, "nvmlLib", self)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: self.properties)
        return self

    def __getattr__(self, function):
        if not function.startswith("nvml"):
            raise AttributeError(function)

        def call(*arguments):
            self.calls[function] += 1
            return self.errors.get(function) or self._answer(function, *arguments) or 0

        return call

    def _answer(self, function, *arguments):
        if function == "nvmlSystemGetDriverVersion":
            arguments[0].value = b"580.65.06"
        elif function == "nvmlDeviceGetHandleByUUID":
            uuid = arguments[0].value.decode()
            if uuid not in self.handles:
                return pynvml.NVML_ERROR_NOT_FOUND
            _point(arguments[1], self.handles[uuid])
        elif function.startswith("nvmlDevice"):
            return self._answer_for_device(function.removeprefix("nvmlDevice"), *arguments)
        return None

    def _answer_for_device(self, function, handle, *arguments):
        device = ctypes.cast(handle, ctypes.c_void_p).value
        if device == _SLICE and function not in _SLICE_FUNCTIONS:
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        name = function.removeprefix("Get")
        if name == "UUID":
            arguments[0].value = next(k for k, v in self.handles.items() if v == device).encode()
        elif name == "DeviceHandleFromMigDeviceHandle":
            _point(arguments[0], _BOARD)
        elif name.startswith("ComputeRunningProcesses"):
            return _fill(arguments[1], arguments[0], [{"pid": pid} for pid in self.processes])
        elif name == "ProcessUtilization":
            busy = [{"pid": pid, "smUtil": used} for pid, used in self.processes.items() if used]
            return _fill(*arguments[:2], busy) if busy else pynvml.NVML_ERROR_NOT_FOUND
        elif device == _SLICE:
            arguments[0]._obj.free = self.slice_free_bytes
        else:
            selected = isinstance(arguments[0], ctypes.c_uint)
            readings = self.readings | self.readings_by_handle.get(device, {})
            reading = readings[(name, arguments[0].value) if selected else name]
            reading = reading() if callable(reading) else reading
            fields = reading if isinstance(reading, dict) else {"value": reading}
            for field, value in fields.items():
                setattr(arguments[selected]._obj, field, value)
        return None


def _fill(array, count_reference, records):
    """A first call without an array asks for the count."""
    count_reference._obj.value = len(records)
    if array is None:
        return pynvml.NVML_ERROR_INSUFFICIENT_SIZE if records else None
    for entry, fields in zip(array, records, strict=False):
        for field, value in fields.items():
            setattr(entry, field, value)
    return None


def _point(handle_reference, device):
    ctypes.cast(handle_reference, ctypes.POINTER(ctypes.c_void_p))[0] = device
