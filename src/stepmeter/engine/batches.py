"""Finds the parts of a batch that have one entry for each sample, however they are nested."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

_IMAGES = ("image", "img", "pixel_values")
# A batch seldom has more parts of one kind than this, so a longer list may be of samples.
_MOST_FIELDS = 4


def main_input(leaves: list[Any]) -> Any:
    """The first of the widest leaves that have the most common number of rows.

    There is none if another leaf is of the same kind but has other rows.
    """
    if not leaves:
        return None
    rows = list(map(rows_of, leaves))
    votes = {count: rows.count(count) for count in set(rows)}
    main = max(leaves, key=lambda leaf: (votes[rows_of(leaf)], getattr(leaf, "ndim", 1) > 1))
    if len(votes) > 1 and any(
        rows_of(leaf) != rows_of(main)
        and _same_kind([main, leaf])
        and leaf.shape[1:] == main.shape[1:]
        for leaf in leaves
    ):
        return None
    return main


def rows_of(leaf: Any) -> int:
    return leaf.size(0) if isinstance(leaf, Tensor) else len(leaf)


def leaves_of(value: Any, name: str | None) -> Iterator[tuple[str | None, Any]]:
    """Everything in a batch that has one entry for each sample, with its innermost name."""
    if isinstance(value, Tensor | np.ndarray):
        if value.ndim:
            yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves_of(item, str(key))
    elif isinstance(value, list | tuple):
        if hasattr(value, "_asdict"):
            yield from leaves_of(value._asdict(), name)
        elif value and lists_samples(value, nested=name is not None):
            yield name, value
        elif len(value) <= (_MOST_FIELDS if name is None else 1) or not _may_list_samples(value):
            for item in value:
                yield from leaves_of(item, "")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from leaves_of(getattr(value, field.name), field.name)


def lists_samples(items: list[Any] | tuple[Any, ...], nested: bool) -> bool:
    """Whether there is surely one item for each sample, as with texts or a detector's images."""
    if not isinstance(items[0], Tensor):
        if all(isinstance(item, str | bytes | int | float) for item in items):
            return True
        if same_layout(items) and not _has_ids(items[0], 2) and not _is_text_table(items):
            many = len(items) > _MOST_FIELDS and not nested
            if many or all(map(_is_sample, items)):
                return True
    elif len(items) > _MOST_FIELDS and _may_list_samples(items):
        return len(set(map(rows_of, items))) > 1 or all(map(_is_image, items))
    return nested and all(_is_image(item) or _is_target(item) for item in items)


def _may_list_samples(items: Any) -> bool:
    """These could be samples or parts of a batch, so the rest of the batch must tell."""
    if not isinstance(items[0], Tensor):
        return _is_text_table(items)
    return _same_kind(items) and (items[0].ndim == 1 or items[0].is_floating_point())


def _is_text_table(items: Any) -> bool:
    """Texts by field look the same as texts by sample."""
    return len(items) > _MOST_FIELDS and all(
        isinstance(row, list | tuple) and all(isinstance(text, str) for text in row)
        for row in items
    )


def _same_kind(items: Any) -> bool:
    first = items[0]
    return all(
        isinstance(item, Tensor)
        and not item.is_nested
        and item.dtype == first.dtype
        and item.ndim == first.ndim > 0
        for item in items
    )


def same_layout(items: Any) -> bool:
    first = items[0]
    if isinstance(first, Mapping):
        return all(isinstance(item, Mapping) and item.keys() == first.keys() for item in items)
    return all(isinstance(item, list | tuple) and len(item) == len(first) for item in items)


def values_of(item: Any) -> Any:
    return item.values() if isinstance(item, Mapping) else item


def _is_sample(item: Any) -> bool:
    """Collating would have given its ids, its image or its label one more dimension."""
    if isinstance(item, Mapping):
        if _has_ids(item, 1) or any(_is_image(item.get(name)) for name in _IMAGES):
            return True
        return all(isinstance(value, str | int | float) for value in item.values())
    return len(item) == 2 and isinstance(item[0], Tensor) and isinstance(item[1], int | float)


def _has_ids(item: Any, ndim: int) -> bool:
    return isinstance(item, Mapping) and getattr(item.get("input_ids"), "ndim", 0) == ndim


def _is_image(item: object) -> bool:
    return isinstance(item, Tensor) and item.ndim == 3 and item.shape[0] in (1, 3)


def _is_target(item: object) -> bool:
    return isinstance(item, Mapping) and "boxes" in item
