import subprocess
import threading
import time

import msgspec
import pynvml
import pytest
import torch

from hardware.cuda import needs_cuda
from hardware.simulated_nvml import BOARD_UUID, SLICE_UUID, SimulatedNvml
from stepmeter.hardware.nvml import GpuPoller, open_gpu
from stepmeter.hardware.utilization import SampleReader
from support.processes import wait_until

CUDA = torch.device("cuda", 0)


@pytest.fixture
def nvml(monkeypatch):
    return SimulatedNvml().install(monkeypatch)


def test_model_joins_torchs_properties_and_the_drivers(nvml):
    assert msgspec.to_builtins(open_gpu(CUDA).model) == {
        "name": "NVIDIA H100 80GB HBM3",
        "uuid": f"GPU-{BOARD_UUID}",
        "sm_count": 132,
        "l2_cache_bytes": 50 * 2**20,
        "compute_capability": "9.0",
        "memory_bytes": 80 * 2**30,
        "ecc": True,
        "driver_version": "580.65.06",
        "runtime_version": torch.version.cuda,
    }


def test_state_has_every_field_in_the_unit_it_names(nvml):
    gpu = open_gpu(CUDA)
    nvml.readings["TotalEnergyConsumption"] += 1_500_500
    assert msgspec.to_builtins(gpu.state()) == {
        "time": pytest.approx(time.time(), abs=60),
        "sm_clock_mhz": 1755,
        "max_sm_clock_mhz": 1980,
        "power_watts": 412.5,
        "power_limit_watts": 700,
        "energy_joules": 1500.5,
        "temperature_celsius": 61,
        "slowdown_temperature_celsius": 89,
        "fan_percent": 40,
        "gpu_utilization_percent": 97,
        "memory_utilization_percent": 55,
        "free_memory_bytes": 30 * 2**30,
        "pcie_rx_kb_per_second": 2000,
        "pcie_tx_kb_per_second": 500,
        "throttle": "none",
    }


@pytest.mark.parametrize(
    ("bits", "throttle"),
    [
        (pynvml.nvmlClocksEventReasonGpuIdle, "idle"),
        (pynvml.nvmlClocksEventReasonSwPowerCap, "power"),
        (pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown | 0x8, "power"),
        (pynvml.nvmlClocksEventReasonSwThermalSlowdown | 0x4, "thermal"),
        (pynvml.nvmlClocksEventReasonHwThermalSlowdown | 0x8, "thermal"),
        (pynvml.nvmlClocksEventReasonHwSlowdown, "other"),
        (pynvml.nvmlClocksEventReasonApplicationsClocksSetting, "other"),
    ],
)
def test_throttle_names_the_gravest_reason(nvml, bits, throttle):
    nvml.readings["CurrentClocksEventReasons"] = bits
    assert open_gpu(CUDA).state().throttle == throttle


def test_unsupported_field_is_blank_and_asked_for_once(nvml):
    nvml.errors["nvmlDeviceGetFanSpeed"] = pynvml.NVML_ERROR_NOT_SUPPORTED
    nvml.errors["nvmlDeviceGetTotalEnergyConsumption"] = pynvml.NVML_ERROR_NOT_SUPPORTED
    gpu = open_gpu(CUDA)
    for state in (gpu.state(), gpu.state()):
        assert (state.fan_percent, state.energy_joules, state.power_watts) == (None, None, 412.5)
    assert [nvml.calls[function] for function in nvml.errors] == [1, 1]


def test_passing_failure_blanks_one_sample_only(nvml):
    gpu = open_gpu(CUDA)
    nvml.errors["nvmlDeviceGetPowerUsage"] = pynvml.NVML_ERROR_TIMEOUT
    assert gpu.state().power_watts is None
    nvml.errors.clear()
    assert gpu.state().power_watts == 412.5


def test_energy_is_blank_after_its_counter_restarts(nvml):
    gpu = open_gpu(CUDA)
    nvml.readings["TotalEnergyConsumption"] = 5
    assert gpu.energy_joules() is None


def test_older_driver_and_bindings_are_asked_by_the_deprecated_names(nvml, monkeypatch):
    nvml.errors["nvmlDeviceGetCurrentClocksEventReasons"] = pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
    nvml.readings["CurrentClocksThrottleReasons"] = 0x4
    monkeypatch.delattr(pynvml, "nvmlDeviceGetTemperatureV", raising=False)
    state = open_gpu(CUDA).state()
    assert (state.throttle, state.temperature_celsius) == ("power", 61)


@pytest.mark.parametrize("torch_uuid", [BOARD_UUID, SLICE_UUID])
def test_mig_slice_has_its_own_memory_and_the_boards_power(monkeypatch, torch_uuid):
    nvml = SimulatedNvml(mig=True).install(monkeypatch)
    nvml.properties.uuid = torch_uuid
    visible = f"MIG-{SLICE_UUID}" if torch_uuid == BOARD_UUID else "0"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpu = open_gpu(CUDA)
    state = gpu.state()
    assert gpu.model.uuid == f"MIG-{SLICE_UUID}"
    assert (state.free_memory_bytes, state.power_watts) == (nvml.slice_free_bytes, 412.5)


def test_device_unknown_to_nvml_gives_none_and_releases_it(nvml):
    nvml.properties.uuid = SLICE_UUID
    assert open_gpu(CUDA) is None
    assert nvml.calls["nvmlInitWithFlags"] == nvml.calls["nvmlShutdown"] == 1


def test_no_driver_or_no_gpu_gives_none_in_silence(nvml, capfd, recwarn):
    assert open_gpu(torch.device("cpu")) is None
    assert not nvml.calls
    nvml.errors["nvmlInitWithFlags"] = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    assert open_gpu(CUDA) is None
    assert capfd.readouterr() == ("", "")
    assert not recwarn


def test_poller_keeps_the_newest_samples_in_order(nvml):
    poller = GpuPoller(open_gpu(CUDA), every_seconds=0, capacity=3)
    poller.start()
    while nvml.calls["nvmlDeviceGetFanSpeed"] < 10:
        time.sleep(0.001)
    poller.stop()
    times = [state.time for state in poller.take()]
    assert len(times) == 3
    assert times == sorted(times)
    assert poller.take() == []


def test_poller_samples_at_once_and_stops_within_its_interval(nvml):
    before = set(threading.enumerate())
    poller = GpuPoller(open_gpu(CUDA), every_seconds=3600)
    poller.start()
    (thread,) = set(threading.enumerate()) - before
    poller.stop()
    assert thread.daemon
    assert not thread.is_alive()
    assert len(poller.take()) == 1


@pytest.mark.parametrize("is_old_driver", [False, True])
def test_a_thread_samples_the_utilization_and_rarely_the_processes(nvml, is_old_driver):
    nvml.processes = {11: 60, 12: 30}
    if is_old_driver:
        missing = pynvml.NVML_ERROR_FUNCTION_NOT_FOUND
        nvml.errors["nvmlDeviceGetComputeRunningProcesses_v3"] = missing
    poller = GpuPoller(open_gpu(CUDA), 0, read=SampleReader())
    poller.start()
    wait_until(lambda: nvml.calls["nvmlDeviceGetUtilizationRates"] > 50)
    poller.stop()
    assert {sample[1:] for sample in poller.take()} == {(97, 55, True)}
    assert (
        nvml.calls["nvmlDeviceGetProcessUtilization"]
        < nvml.calls["nvmlDeviceGetUtilizationRates"] / 4
    )
    assert not nvml.calls["nvmlDeviceGetPcieThroughput"]


def nvidia_smi(uuid, field):
    command = [
        "nvidia-smi",
        f"--id={uuid}",
        f"--query-gpu={field}",
        "--format=csv,noheader,nounits",
    ]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return None if "N/A" in text else text


@needs_cuda
def test_real_gpu_agrees_with_nvidia_smi_and_torch():
    torch.zeros(1, device=CUDA)
    gpu = open_gpu(CUDA)
    model, state = gpu.model, gpu.state()
    gpu.close()
    assert model.name == nvidia_smi(model.uuid, "name") == torch.cuda.get_device_name(CUDA)
    assert model.driver_version == nvidia_smi(model.uuid, "driver_version")
    assert model.compute_capability == nvidia_smi(model.uuid, "compute_cap")
    ecc = {"Enabled": True, "Disabled": False, None: None}
    assert model.ecc == ecc[nvidia_smi(model.uuid, "ecc.mode.current")]
    for value, field, tolerance in [
        (state.max_sm_clock_mhz, "clocks.max.sm", 0),
        (state.power_limit_watts, "enforced.power.limit", 0.01),
        (state.temperature_celsius, "temperature.gpu", 15),
        (state.fan_percent, "fan.speed", 15),
        (state.free_memory_bytes / 2**20, "memory.free", 64),
    ]:
        truth = nvidia_smi(model.uuid, field)
        assert value == (truth and pytest.approx(float(truth), abs=tolerance)), field
    assert state.free_memory_bytes == pytest.approx(torch.cuda.mem_get_info(CUDA)[0], rel=0.02)


@needs_cuda
def test_real_gpu_under_load_is_busy_and_its_energy_is_power_over_time():
    matrix = torch.randn(8192, 8192, device=CUDA, dtype=torch.float16)

    def load(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for _ in range(10):
                matrix @ matrix
            torch.cuda.synchronize()

    gpu = open_gpu(CUDA)
    poller = GpuPoller(gpu, every_seconds=0.2)
    load(1.5)
    poller.start()
    load(3)
    poller.stop()
    gpu.close()
    first, *_, last = states = poller.take()
    watts = (last.energy_joules - first.energy_joules) / (last.time - first.time)
    assert watts == pytest.approx(sum(s.power_watts for s in states) / len(states), rel=0.2)
    assert first.gpu_utilization_percent > 80
    assert first.throttle in ("none", "power", "thermal", "other")
    assert 0 < first.sm_clock_mhz <= first.max_sm_clock_mhz
