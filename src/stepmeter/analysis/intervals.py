"""95% confidence intervals for the ratio of two throughputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LEAST_STEPS = 8
_BATCH_COUNTS = (32, LEAST_STEPS)
_MOST_CORRELATION = 0.9


class Rate(NamedTuple):
    """A run's throughput, and how uncertain it is."""

    per_second: float
    relative_variance: float | None
    """The relative variance of `per_second` as an estimate. `None` with too few steps."""


def measure_rate(work: NDArray[np.float64], step_ms: NDArray[np.float64]) -> Rate:
    """Return a run's throughput and the variance of that estimate.

    Neighboring steps are correlated, so the variance comes from sums over long blocks of steps. The
    variance is then increased for any correlation left between one block and the next.
    """
    per_second = float(work.sum() / step_ms.sum() * 1e3)
    if len(work) < LEAST_STEPS:
        return Rate(per_second, None)
    residuals = work / work.sum() - step_ms / step_ms.sum()
    counts = (min(count, len(work)) for count in _BATCH_COUNTS)
    return Rate(per_second, max(_variance_of_sum(residuals, count) for count in counts))


def ratio_interval(
    a: Sequence[Rate], b: Sequence[Rate], drift: float = 0.0
) -> tuple[float, float] | None:
    """The interval for B's throughput over A's. With several runs it covers their spread too.

    One run on each side cannot show that spread, so `drift`, the log of a ratio, is assumed.
    """
    variances = [
        None if rate.relative_variance is None else rate.relative_variance / len(side) ** 2
        for side in (a, b)
        for rate in side
    ]
    if None in variances:
        return None
    half_width = t_quantile(LEAST_STEPS - 1) * math.sqrt(sum(filter(None, variances)))
    if len(a) + len(b) > 2:
        half_width = max(half_width, _between_runs(_logs(a), _logs(b)))
    else:
        half_width = math.hypot(half_width, drift)
    ratio = typical_rate(b) / typical_rate(a)
    return ratio * math.exp(-half_width), ratio * math.exp(half_width)


def typical_rate(rates: Sequence[Rate]) -> float:
    """The geometric mean, so that every run has the same weight."""
    return math.exp(_logs(rates).mean())


def t_quantile(degrees: float) -> float:
    """Student's 97.5% point. With t = √degrees · tan θ, the density is cos θ to a power."""
    edges = np.linspace(0, math.pi / 2, 4001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def _variance_of_sum(residuals: NDArray[np.float64], count: int) -> float:
    sums = np.add.reduceat(residuals, np.arange(count) * len(residuals) // count)
    if not (squares := float(sums @ sums)):
        return 0.0
    correlation = float(sums[1:] @ sums[:-1]) / squares
    # The estimate from so few batches is too low by about this much.
    correlation = min(max(correlation + (1 + 3 * correlation) / count, 0.0), _MOST_CORRELATION)
    return squares * count / (count - 1) * (1 + correlation) / (1 - correlation)


def _between_runs(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    """The wider of Student's and Welch's half-widths: each is too narrow in some designs."""
    degrees = len(a) + len(b) - 2
    pooled = float(a.var() * len(a) + b.var() * len(b)) / degrees
    student = t_quantile(degrees) * math.sqrt(pooled * (1 / len(a) + 1 / len(b)))
    if min(len(a), len(b)) < 2 or not pooled:
        return student
    of_a, of_b = (float(side.var(ddof=1)) / len(side) for side in (a, b))
    degrees_welch = (of_a + of_b) ** 2 / (of_a**2 / (len(a) - 1) + of_b**2 / (len(b) - 1))
    return max(student, t_quantile(degrees_welch) * math.sqrt(of_a + of_b))


def _logs(rates: Sequence[Rate]) -> NDArray[np.float64]:
    return np.log(np.array([rate.per_second for rate in rates], np.float64))
