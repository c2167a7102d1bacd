"""The verdict `precision`: matmuls in fp32 on a GPU that has tensor cores."""

from collections.abc import Iterator

from stepmeter.analysis.advice import advice
from stepmeter.analysis.cost import Cost
from stepmeter.records.pace import Times
from stepmeter.records.totals import Totals


def precision(totals: Totals, trainer: str, usual: Times) -> Iterator[Cost]:
    """Estimate what tensor cores could save, taking MFU as the matmuls' share of a step.

    That is a lower bound, because MFU assumes that the matmuls run at the fp32 peak.
    """
    light = totals.speed_of_light or {}
    speedup = light.get("tensor_core_speedup")
    # An MFU above 100% means that TF32 was switched on in a way that torch does not report.
    if not speedup or not 0 < usual.ideal <= usual.rated:
        return
    share, parts = usual.ideal / usual.rated, light["parts"]
    # Convolutions use TF32 by default, so they are left out. If they are most of the FLOPs, `Mfu`
    # has already checked their TF32 setting.
    if parts and (convolutions := parts.get("convolution", 0) / sum(parts.values())) <= 0.5:
        share *= 1 - convolutions
    dtype = light["tensor_core_dtype"]
    evidence = (
        f"matmuls run in fp32 and take at least {share:.0%} of a step; this GPU's tensor cores "
        f"are {speedup:.2g} times as fast in {dtype}"
    )
    seconds = share * (1 - 1 / speedup) * usual.step / usual.steps * totals.pace.steady.steps / 1e3
    topic = "precision" if dtype == "bf16" else "precision without bf16"
    yield Cost("precision", seconds, evidence, advice(topic, trainer, totals.advice))
