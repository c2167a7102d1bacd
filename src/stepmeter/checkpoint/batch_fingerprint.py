"""A checksum of a batch, which costs about the same whatever the batch's size."""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_VALUES = 256
_MOST_ELEMENTS = 4096
_MOST_DEPTH = 5


def fingerprint(batch: Any) -> int | None:
    """Return a checksum, or `None` if nothing in the batch can be read without a GPU sync."""
    try:
        values = list(itertools.islice(_values(batch, _MOST_DEPTH), _MOST_VALUES))
        # Use only the arrays, if any. The rest is often file names, which differ between nodes.
        arrays = [value for value in values if isinstance(value, Tensor | np.ndarray)]
        parts = [part for value in arrays or values if (part := _bytes_of(value))]
    except Exception:
        # A batch can be of any class, and none of them may fail a run.
        return None
    return zlib.crc32(b"".join(parts)) if parts else None


def _values(part: Any, depth: int) -> Iterator[Any]:
    if isinstance(part, Tensor | np.ndarray | str | bytes | int | float):
        yield part
    elif depth:
        if not isinstance(part, list | tuple):
            named = part if isinstance(part, Mapping) else getattr(part, "__dict__", {})
            # A collator may build its keys from a set, whose order changes with the process.
            part = [named[name] for name in sorted(named, key=str)]
        for child in part[:_MOST_VALUES]:
            yield from _values(child, depth - 1)


def _bytes_of(value: Any) -> bytes:
    if isinstance(value, np.ndarray):
        content = b"" if value.dtype.kind in "OV" else value.flat[:: _stride(value.size)].tobytes()
    elif not isinstance(value, Tensor):
        return repr(value).encode()
    elif not value.is_cpu or value.layout != torch.strided or value.is_nested or not value.numel():
        return b""
    else:
        sample = value.detach().reshape(-1)[:: _stride(value.numel())]
        dense = sample.clone(memory_format=torch.contiguous_format)
        content = dense.view(torch.uint8).numpy().tobytes()
    return repr(tuple(value.shape)).encode() + content


def _stride(elements: int) -> int:
    """Return an odd stride, so that the sampled elements are not all in one column."""
    return elements // _MOST_ELEMENTS | 1
