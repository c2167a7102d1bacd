"""A device's peak matmul FLOP/s: from the maker's datasheet, or measured."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import torch

MatmulDtype = Literal["fp32", "tf32", "bf16", "fp16", "fp8"]


class _Teraflops(NamedTuple):
    """Dense FLOP/s with FP32 accumulation. Datasheets often headline twice these, for sparsity."""

    fp32: float
    tf32: float | None
    bf16: float | None
    fp16: float
    fp8: float | None = None
    compute_units: int | None = None
    """The compute units of a whole AMD GPU, whose name does not change when it is partitioned."""


# The comment above each group names the source of its numbers.
_TERAFLOPS_BY_NAMES = {
    # V100 datasheet
    ("Tesla V100-SXM2-16GB", "Tesla V100-SXM2-32GB"): _Teraflops(15.7, None, None, 125),
    ("Tesla V100-PCIE-16GB", "Tesla V100-PCIE-32GB"): _Teraflops(14, None, None, 112),
    ("Tesla V100S-PCIE-32GB",): _Teraflops(16.4, None, None, 130),
    # T4 datasheet
    ("Tesla T4",): _Teraflops(8.1, None, None, 65),
    # A100 datasheet
    (
        "NVIDIA A100-SXM4-40GB",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA A100-PCIE-40GB",
        "NVIDIA A100 80GB PCIe",
    ): _Teraflops(19.5, 156, 312, 312),
    # A800 datasheet: an A100 with slower links
    (
        "NVIDIA A800-SXM4-40GB",
        "NVIDIA A800-SXM4-80GB",
        "NVIDIA A800 80GB PCIe",
        "NVIDIA A800 40GB Active",
    ): _Teraflops(19.5, 156, 312, 312),
    # A30 datasheet
    ("NVIDIA A30",): _Teraflops(10.3, 82, 165, 165),
    # A10 datasheet
    ("NVIDIA A10",): _Teraflops(31.2, 62.5, 125, 125),
    # A10G datasheet (for AWS): its tensor cores run at about half the A10's rate
    ("NVIDIA A10G",): _Teraflops(35, 35, 70, 70),
    # A40 datasheet
    ("NVIDIA A40",): _Teraflops(37.4, 74.8, 149.7, 149.7),
    # Ampere GA102 architecture whitepaper
    ("NVIDIA RTX A6000",): _Teraflops(38.7, 77.4, 154.8, 154.8),
    ("NVIDIA GeForce RTX 3070",): _Teraflops(20.3, 20.3, 40.6, 40.6),
    ("NVIDIA GeForce RTX 3080",): _Teraflops(29.8, 29.8, 59.5, 59.5),
    ("NVIDIA GeForce RTX 3090",): _Teraflops(35.6, 35.6, 71, 71),
    # RTX A5000 datasheet, its sparse 222.2 halved. As on the A6000, TF32 runs at half of that.
    ("NVIDIA RTX A5000",): _Teraflops(27.8, 55.6, 111.1, 111.1),
    # L4, L40 and L40S datasheets
    ("NVIDIA L4",): _Teraflops(30.3, 60, 121, 121, 242),
    ("NVIDIA L40",): _Teraflops(90.5, 90.5, 181, 181, 362),
    ("NVIDIA L40S",): _Teraflops(91.6, 183, 362.05, 362.05, 733),
    # Ada professional architecture whitepaper
    ("NVIDIA RTX 6000 Ada Generation",): _Teraflops(91.1, 182.1, 364.2, 364.2, 728.5),
    # Ada architecture whitepaper
    ("NVIDIA GeForce RTX 4070",): _Teraflops(29.1, 29.1, 58.3, 58.3, 116.6),
    ("NVIDIA GeForce RTX 4080",): _Teraflops(48.7, 48.7, 97.5, 97.5, 194.9),
    ("NVIDIA GeForce RTX 4090",): _Teraflops(82.6, 82.6, 165.2, 165.2, 330.3),
    # H100 architecture whitepaper. The H200, GH200 and H800 datasheets give the same FLOP/s.
    ("NVIDIA H100 PCIe", "NVIDIA H800 PCIe"): _Teraflops(51.2, 378, 756, 756, 1513),
    (
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H200",
        "NVIDIA GH200 120GB",
        "NVIDIA GH200 480GB",
        "NVIDIA GH200 144G HBM3e",
        "NVIDIA H800",
    ): _Teraflops(66.9, 494.7, 989.4, 989.4, 1978.9),
    # H100 and H200 datasheets, their sparse FLOP/s halved
    ("NVIDIA H100 NVL", "NVIDIA H200 NVL"): _Teraflops(60, 417.5, 835.5, 835.5, 1670.5),
    # No public datasheet was found. Trade publications agree on these, and TRL on 148.
    ("NVIDIA H20", "NVIDIA H20-3e"): _Teraflops(44, 74, 148, 148, 296),
    # HGX B200 and HGX B300 specifications, their sparse FLOP/s halved, for one GPU
    ("NVIDIA B200", "NVIDIA B300 SXM6 AC", "NVIDIA B300 SXM6 PC"): _Teraflops(
        75, 1100, 2250, 2250, 4500
    ),
    # GB200 NVL72 and GB300 NVL72 specifications, likewise. A superchip is two devices.
    ("NVIDIA GB200", "NVIDIA GB300"): _Teraflops(80, 1250, 2500, 2500, 5000),
    # RTX Blackwell PRO architecture whitepaper
    ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition",): _Teraflops(
        126, 251.9, 503.8, 503.8, 1007.6
    ),
    ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition",): _Teraflops(
        109.7, 219.5, 438.9, 438.9, 877.9
    ),
    # Its product page gives 120 and 234, and rounds the sparse rates to whole petaflops. On this
    # chip the 16-bit rate is twice the TF32 rate, and the FP8 rate four times.
    ("NVIDIA RTX PRO 6000 Blackwell Server Edition",): _Teraflops(120, 234, 468, 468, 936),
    # RTX Blackwell architecture whitepaper
    ("NVIDIA GeForce RTX 5070",): _Teraflops(30.9, 30.9, 61.7, 61.7, 123.5),
    ("NVIDIA GeForce RTX 5080",): _Teraflops(56.3, 56.3, 112.6, 112.6, 225.1),
    ("NVIDIA GeForce RTX 5090",): _Teraflops(104.8, 104.8, 209.5, 209.5, 419),
    # ROCm's microarchitecture pages. FP32 is the matrix cores' rate.
    ("AMD Instinct MI100",): _Teraflops(46.1, None, 92.3, 184.6, None, 120),
    # Each of the two dies of an MI250 or MI250X is a device, with half the datasheet's rates.
    ("AMD Instinct MI210", "AMD Instinct MI250"): _Teraflops(45.3, None, 181, 181, None, 104),
    (
        "AMD Instinct MI250X",
        "AMD Instinct MI250X/MI250",
        "AMD Instinct MI250X / MI250",
    ): _Teraflops(47.9, None, 191.5, 191.5, None, 110),
    (
        "AMD Instinct MI300X",
        "AMD Instinct MI300X HF",
        "AMD Instinct MI300X VF",
        "AMD Instinct MI325X",
    ): _Teraflops(163.4, 653.7, 1307.4, 1307.4, 2614.9, 304),
    # MI300A, MI350X and MI355X datasheets
    ("AMD Instinct MI300A",): _Teraflops(122.6, 490.3, 980.6, 980.6, 1961.2, 228),
    ("AMD Instinct MI350X", "AMD Instinct MI350X VF"): _Teraflops(
        144.2, None, 2309.6, 2309.6, 4614, 256
    ),
    ("AMD Instinct MI355X", "AMD Instinct MI355X VF"): _Teraflops(
        157.3, None, 2516.6, 2516.6, 5033.2, 256
    ),
}


def peak_flops(
    device_name: str, dtype: MatmulDtype, compute_units: int | None = None
) -> float | None:
    """A GPU's dense peak FLOP/s with FP32 accumulation, from its maker's datasheet.

    Args:
        device_name: The whole of `torch.cuda.get_device_name()`.
        dtype: The format of the matmuls: `"fp32"`, `"tf32"`, `"bf16"`, `"fp16"` or `"fp8"`.
        compute_units: Those of an AMD device. They tell a partition from a whole GPU, and an
            MI250 from an MI250X, which can report the same name.

    Returns:
        None for a name that is not listed (so for a MIG slice), or a dtype that the device lacks.

    Example:
        ```python
        peak_flops("NVIDIA H200", "bf16")  # 989.4e12
        ```
    """
    for names, rates in _TERAFLOPS_BY_NAMES.items():
        if device_name in names:
            teraflops: float | None = getattr(rates, dtype)
            if teraflops and compute_units and rates.compute_units:
                teraflops *= compute_units / rates.compute_units
            return None if teraflops is None else teraflops * 1e12
    return None


def device_name(device: "torch.device") -> str:
    """The name that `peak_flops` takes for a CUDA `device`; for another, its type, as `"cpu"`."""
    import torch

    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def compute_units(device: "torch.device") -> int | None:
    """The compute units of an AMD GPU, as `peak_flops` takes them; None for any other device."""
    import torch

    if device.type != "cuda" or torch.version.hip is None:
        return None
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def matmul_dtype(
    autocast_dtype: "torch.dtype | None",
    weight_dtype: "torch.dtype",
    device: "torch.device",
    *,
    convolutions: bool = False,
) -> MatmulDtype | None:
    """The format in which `device` multiplies a model's matrices; None for one with no listed peak.

    Never "fp8", which neither dtype reveals: FP8 weights may be widened before the matmul, and FP8
    matmuls may be made from wider weights.

    Args:
        autocast_dtype: The dtype of the autocast region, or None without one.
        weight_dtype: The dtype of most of the model's weights.
        device: The device that the model runs on.
        convolutions: Whether the FLOPs are mostly convolutions. They have a TF32 switch of their
            own, which is on by default.

    Example:
        ```python
        matmul_dtype(torch.bfloat16, torch.float32, torch.device("cpu"))  # "bf16"
        ```
    """
    import torch

    dtype = weight_dtype
    if autocast_dtype is not None and weight_dtype != torch.float64:
        dtype = autocast_dtype
    if dtype != torch.float32:
        halves: dict[torch.dtype, MatmulDtype] = {torch.bfloat16: "bf16", torch.float16: "fp16"}
        return halves.get(dtype)
    is_amd = torch.version.hip is not None
    first_with_tf32 = (9, 4) if is_amd else (8, 0)  # MI300, Ampere
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < first_with_tf32:
        return "fp32"
    if not _allows_tf32(convolutions):
        return "fp32"
    # Whether AMD's convolutions obey the switch depends on the release of ROCm.
    return None if is_amd and convolutions else "tf32"


def _allows_tf32(convolutions: bool) -> bool:
    import torch

    backends: Any = torch.backends
    if not hasattr(backends.cuda.matmul, "fp32_precision"):
        return bool((backends.cudnn if convolutions else backends.cuda.matmul).allow_tf32)
    # `fp32_precision` reflects both of torch's TF32 interfaces; `allow_tf32` raises if they mix.
    backend = backends.cudnn.conv if convolutions else backends.cuda.matmul
    return bool(backend.fp32_precision == "tf32")


@contextlib.contextmanager
def _tf32_matmuls(enabled: bool) -> Iterator[None]:
    import torch

    matmul = torch.backends.cuda.matmul
    with contextlib.ExitStack() as restore:
        if hasattr(matmul, "fp32_precision"):
            restore.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "tf32" if enabled else "ieee"
        else:
            # `allow_tf32` would not bring back "medium".
            users_precision = torch.get_float32_matmul_precision()
            restore.callback(torch.set_float32_matmul_precision, users_precision)
            matmul.allow_tf32 = enabled
        yield


def measure_peak_flops(device: "torch.device", dtype: MatmulDtype, seconds: float = 0.5) -> float:
    """The best FLOP/s that large square matmuls reach on a device.

    Waits for the device, and takes up to 768 MiB on a GPU. The global RNG is not used.

    Args:
        device: The device to measure.
        dtype: The format of the matmuls: `"fp32"`, `"tf32"`, `"bf16"` or `"fp16"`.
        seconds: About how long to measure.

    Example:
        ```python
        measure_peak_flops(torch.device("cpu"), "fp32", seconds=0.1)
        ```
    """
    import torch

    if dtype == "fp8":
        raise ValueError("Cannot measure a peak in 'fp8': give the device's peak as a number.")
    torch_dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(dtype, torch.float32)
    size = {"cpu": 1024, "mps": 4096}.get(device.type, 8192)
    # Random values, as in training: zeros draw less power and so run at higher clocks.
    generator = torch.Generator(device).manual_seed(0)
    left, right, product = torch.randn(
        (3, size, size), dtype=torch_dtype, device=device, generator=generator
    )

    def time_matmuls(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            torch.mm(left, right, out=product)
        if device.type == "mps":
            torch.mps.synchronize()
        else:
            torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - start) / count

    with _tf32_matmuls(dtype == "tf32"):
        time_matmuls(1)  # Loads the kernel and drains earlier work.
        rounds = 5
        count = max(1, round(seconds / rounds / time_matmuls(1)))
        return 2 * size**3 / min(time_matmuls(count) for _ in range(rounds))
