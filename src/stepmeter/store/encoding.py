"""Strict JSON and safe CSV cells."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from stepmeter.store.limits import MOST_DEPTH

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")
_LONGEST_FALLBACK = 200
_CONTAINERS = (dict, list, tuple, Mapping, msgspec.Struct)


def to_json(value: Any) -> bytes:
    """Non-finite numbers become `"nan"`, `"inf"` and `"-inf"`, which differ from a `null`."""
    return msgspec.json.encode(json_safe(value))


def json_safe(value: Any, within: tuple[int, ...] = ()) -> Any:
    """`within` holds the `id` of each container around `value`."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if not isinstance(value, _CONTAINERS):
        return json_safe(str(value)[:_LONGEST_FALLBACK])
    if len(within) >= MOST_DEPTH or id(value) in within:
        return "<nested too deeply>"
    within += (id(value),)
    if isinstance(value, list | tuple):
        return [json_safe(item, within) for item in value]
    fields = value if isinstance(value, Mapping) else msgspec.structs.asdict(value)
    return {json_safe(str(key)): json_safe(item, within) for key, item in fields.items()}


def csv_cell(text: str) -> str:
    """Quoted as RFC 4180 says. A leading `'` keeps a spreadsheet from seeing a formula."""
    if text.lstrip(" ").startswith(_FORMULA_STARTS):
        text = f"'{text}"
    if any(char in text for char in ',;"\t\r\n'):
        return '"{}"'.format(text.replace('"', '""'))
    return text
