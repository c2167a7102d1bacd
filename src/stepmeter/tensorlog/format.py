"""What the writer and the reader agree on: types, specs, the header and the marker lines."""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

OBSERVATION_LINE = b'{"observation":%d}\n'
OUTCOME_LINE = b'{"outcome":%d}\n'
MOST_LINE_BYTES = 16_000_000
"""The largest size of the header line, and of a line with a context's name."""

_MOST_DIMENSIONS = 64
_DTYPES: dict[str, np.dtype[Any]] = {
    "float": np.dtype("<f4"),
    "double": np.dtype("<f8"),
    **{f"int{8 * size}_t": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}_t": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
# The format's type for each NumPy or torch one. It has no bool and no 16-bit float.
_STORED_TYPES = {dtype.name: name for name, dtype in _DTYPES.items()} | {
    "bool": "uint8_t",
    "float16": "float",
    "bfloat16": "float",
}
_LLVM_ESCAPES = {r"\b": r"\u0008", r"\f": r"\u000c"}


def stored_type(dtype: object) -> str | None:
    """Return the format's name for the type that holds `dtype`, or `None` if it has none."""
    name = str(dtype).removeprefix("torch.")
    if isinstance(dtype, np.dtype | type):
        name = np.dtype(dtype).name
    return name if name in _DTYPES else _STORED_TYPES.get(name)


@dataclass(frozen=True)
class Spec:
    """The name, type and shape of one tensor in a log.

    Args:
        name: The tensor's name, which is its key in an observation.
        type: The format's name for the type (`"float"` is 32 bits), or a NumPy or torch dtype or
            its name.
        shape: The size of each dimension. The default is a scalar.
        port: A number that is only stored in the header, for LLVM's tools.

    Example:
        ```python
        spec = sm.tensorlog.Spec("logits", "float32", (2, 3))
        assert spec.size_bytes == 24
        ```
    """

    name: str
    type: Any
    shape: tuple[int, ...] = ()
    port: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise ValueError(f"A tensor's name must be a string, got {self.name!r}.")
        if (type_name := stored_type(self.type)) is None:
            raise ValueError(
                f"{self.name!r} has type {self.type}, which a tensor log cannot hold. "
                f"Use one of {', '.join(_STORED_TYPES)}."
            )
        if not isinstance(self.shape, tuple | list) or not all(map(_is_count, self.shape)):
            raise ValueError(
                f"The shape of {self.name!r} must be a tuple of integers of at least 0, "
                f"such as (2, 3), got {self.shape!r}."
            )
        if len(self.shape) > _MOST_DIMENSIONS:
            raise ValueError(
                f"The shape of {self.name!r} is not valid: it has {len(self.shape):,} dimensions, "
                f"and an array may have {_MOST_DIMENSIONS}."
            )
        if not _is_count(self.port):
            raise ValueError(
                f"The port of {self.name!r} must be an integer of at least 0, got {self.port!r}."
            )
        object.__setattr__(self, "type", type_name)
        object.__setattr__(self, "shape", tuple(map(int, self.shape)))
        object.__setattr__(self, "port", int(self.port))

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return _DTYPES[self.type]

    @cached_property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "type": self.type, "port": self.port, "shape": list(self.shape)}

    @classmethod
    def from_json(cls, value: object) -> Self:
        match value:
            case {"name": name, "type": str(kind), "port": port, "shape": shape} if kind in _DTYPES:
                return cls(name, kind, shape, port)
        raise ValueError(
            f"A spec needs a name, a port, a shape and a type among {', '.join(_DTYPES)}; "
            f"got {value!r:.200}."
        )


@dataclass(frozen=True)
class Header:
    """A log's first line: the specs of its features, score and advice."""

    features: tuple[Spec, ...]
    score: Spec | None = None
    advice: Spec | None = None

    def __post_init__(self) -> None:
        for spec in (*self.features, *self._optional_specs().values()):
            if not isinstance(spec, Spec):
                raise ValueError(f"Expected a Spec, such as Spec('loss', 'float'), got {spec!r}.")
        for name, count in Counter(spec.name for spec in self.features).items():
            if count > 1:
                raise ValueError(f"{count} features are named {name!r}. Give each its own name.")

    def to_json(self) -> dict[str, Any]:
        optional = {key: spec.to_json() for key, spec in self._optional_specs().items()}
        return {"features": [spec.to_json() for spec in self.features], **optional}

    @classmethod
    def from_json(cls, value: object) -> Self:
        match value:
            case {"features": list(features), **rest}:
                keys = rest.keys() & {"score", "advice"}
                optional = {str(key): Spec.from_json(rest[key]) for key in keys}
                return cls(tuple(map(Spec.from_json, features)), **optional)
        raise ValueError(f"A header needs a list of features, got {value!r:.200}.")

    def _optional_specs(self) -> dict[str, Spec]:
        specs = {"score": self.score, "advice": self.advice}
        return {key: spec for key, spec in specs.items() if spec is not None}


def writer_state(
    header: Header, context: str, counts: dict[str, int], awaiting_reward: bool, size_bytes: int
) -> dict[str, Any]:
    return {
        "header": header.to_json(),
        "context": context,
        "counts": dict(counts),
        "awaiting_reward": awaiting_reward,
        "size_bytes": size_bytes,
    }


def json_line(value: object) -> bytes:
    """Encode `value` exactly as LLVM does."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    text = re.sub(r"\\.", lambda escape: _LLVM_ESCAPES.get(escape[0], escape[0]), text)
    if len(line := f"{text}\n".encode()) > MOST_LINE_BYTES:
        raise ValueError(
            f"A tensor log's header or context may take {MOST_LINE_BYTES / 1e6:g} MB, and this one "
            f"takes {len(line):,} bytes. Use fewer or shorter names."
        )
    return line


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) >= 0
