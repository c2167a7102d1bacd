"""A device's peak rate of matrix arithmetic: from the maker's figures, or measured."""

import time
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import torch

MatmulDtype = Literal["fp32", "tf32", "bf16", "fp16", "fp8"]


class _Teraflops(NamedTuple):
    """Dense rates with FP32 accumulation. Datasheets often headline twice these, for sparsity."""

    fp32: float
    tf32: float | None
    bf16: float | None
    fp16: float
    fp8: float | None = None


# The comment above each group names NVIDIA's publication of its figures.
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
    # H100 architecture whitepaper; the H200 datasheet gives the H100 SXM's rates
    ("NVIDIA H100 PCIe",): _Teraflops(51.2, 378, 756, 756, 1513),
    ("NVIDIA H100 80GB HBM3", "NVIDIA H200"): _Teraflops(66.9, 494.7, 989.4, 989.4, 1978.9),
    # H200 datasheet, its sparse figures halved
    ("NVIDIA H200 NVL",): _Teraflops(60, 417.5, 835.5, 835.5, 1670.5),
    # Blackwell datasheet, HGX B200, its sparse figures halved
    ("NVIDIA B200",): _Teraflops(75, 1100, 2250, 2250, 4500),
    # RTX Blackwell PRO architecture whitepaper. It covers the Workstation Edition, whose tensor
    # rates stand in for those of the Server Edition, the same chip at a slightly lower clock.
    ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition",): _Teraflops(
        126, 251.9, 503.8, 503.8, 1007.6
    ),
    ("NVIDIA RTX PRO 6000 Blackwell Server Edition",): _Teraflops(120, 251.9, 503.8, 503.8, 1007.6),
    # RTX Blackwell architecture whitepaper
    ("NVIDIA GeForce RTX 5070",): _Teraflops(30.9, 30.9, 61.7, 61.7, 123.5),
    ("NVIDIA GeForce RTX 5080",): _Teraflops(56.3, 56.3, 112.6, 112.6, 225.1),
    ("NVIDIA GeForce RTX 5090",): _Teraflops(104.8, 104.8, 209.5, 209.5, 419),
}


def peak_flops(device_name: str, dtype: MatmulDtype) -> float | None:
    """A GPU's dense peak FLOP/s with FP32 accumulation, from its maker's figures.

    Args:
        device_name: The whole of `torch.cuda.get_device_name()`.
        dtype: The format of the matmuls: `"fp32"`, `"tf32"`, `"bf16"`, `"fp16"` or `"fp8"`.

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
            return None if teraflops is None else teraflops * 1e12
    return None


def device_name(device: "torch.device") -> str:
    """The name that `peak_flops` takes for a CUDA `device`; for another, its type, as `"cpu"`."""
    import torch

    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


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
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return "fp32"
    # `fp32_precision` reflects both of torch's TF32 interfaces; `allow_tf32` raises if they mix.
    backends: Any = torch.backends
    backend = backends.cudnn.conv if convolutions else backends.cuda.matmul
    return "tf32" if backend.fp32_precision == "tf32" else "fp32"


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
    size = 1024 if device.type == "cpu" else 8192
    # Random values, as in training: zeros draw less power and so run at higher clocks.
    generator = torch.Generator(device).manual_seed(0)
    left, right, product = torch.randn(
        (3, size, size), dtype=torch_dtype, device=device, generator=generator
    )

    def time_matmuls(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            torch.mm(left, right, out=product)
        torch.get_device_module(device).synchronize(device)
        return (time.perf_counter() - start) / count

    matmul = torch.backends.cuda.matmul
    users_precision = matmul.fp32_precision
    matmul.fp32_precision = "tf32" if dtype == "tf32" else "ieee"
    try:
        time_matmuls(1)  # Loads the kernel and drains earlier work.
        rounds = 5
        count = max(1, round(seconds / rounds / time_matmuls(1)))
        return 2 * size**3 / min(time_matmuls(count) for _ in range(rounds))
    finally:
        matmul.fp32_precision = users_precision
