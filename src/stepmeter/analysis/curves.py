"""Downsamples long series for drawing."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def extremes(values: Floats, buckets: int) -> NDArray[np.intp]:
    """The indices of both ends and of each bucket's lowest and highest finite value."""
    if len(values) <= 2 * buckets:
        return np.flatnonzero(np.isfinite(values))
    width = -(-len(values) // buckets)
    whole = len(values) - len(values) % width
    found = [np.array([0, len(values) - 1]), _bucket_extremes(values[:whole].reshape(-1, width))]
    if whole < len(values):
        found.append(whole + _bucket_extremes(values[None, whole:]))
    places = np.unique(np.concatenate(found))
    finite: NDArray[np.intp] = places[np.isfinite(values[places])]
    return finite


def ratios(
    top: Floats, bottom: Floats, buckets: int, reach: int = 0
) -> tuple[NDArray[np.intp], Floats]:
    """Return each bucket's middle index, and the ratio of the sums of `top` and `bottom` there.

    The sums include `reach` buckets on either side, which smooths the curve.
    """
    count = min(buckets, len(top))
    if not count:
        return np.zeros(0, np.intp), np.zeros(0)
    edges = np.arange(count + 1) * len(top) // count
    with np.errstate(invalid="ignore", over="ignore"):
        own = np.array([np.add.reduceat(values, edges[:-1]) for values in (top, bottom)])
        for bucket in np.flatnonzero(~np.isfinite(own).all(0)):
            pairs = np.array([each[edges[bucket] : edges[bucket + 1]] for each in (top, bottom)])
            own[:, bucket] = pairs.sum(1, where=np.isfinite(pairs).all(0))
    above, below = (np.convolve(sums, np.ones(2 * reach + 1))[reach:][:count] for sums in own)
    kept = own[1] > 0
    return ((edges[:-1] + edges[1:]) // 2)[kept], above[kept] / below[kept]


def _bucket_extremes(grid: Floats) -> NDArray[np.intp]:
    rows = np.arange(len(grid))
    low, high = grid.argmin(1), grid.argmax(1)
    # Masking is slow, so it is kept for the few buckets with a value that is not finite.
    again = ~(np.isfinite(grid[rows, low]) & np.isfinite(grid[rows, high]))
    masked = np.ma.masked_invalid(grid[again])
    low[again], high[again] = masked.argmin(1), masked.argmax(1)
    return np.concatenate([rows * grid.shape[1] + low, rows * grid.shape[1] + high])
