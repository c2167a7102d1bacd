"""Finds the parts of a batch that have one entry for each sample, however they are nested."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

_IMAGES = ("image", "img", "pixel_values")
_TARGET_KEYS = ("boxes", "bboxes", "bbox", "class_labels")
_PER_OBJECT = (*_TARGET_KEYS, "batch_idx")
PER_NODE = ("batch", "batch_idx", "batch_index")
# A batch seldom has more fields of one kind than this, so a longer list may be a list of samples.
MOST_FIELDS = 4
_MOST_BOX_COLUMNS = 8
_MOST_ASPECT_RATIO = 3
_MOST_CHANNELS = 4

Leaves = list[tuple[str | None, Any]]


@dataclasses.dataclass(frozen=True)
class Readings:
    """An ambiguous part of a batch, with each number of samples that it could hold."""

    counts: frozenset[int]


def agreed_samples(leaves: Leaves) -> int | None:
    """The number of samples, if every part of the batch gives the same one."""
    named = {name: leaf for name, leaf in leaves if hasattr(leaf, "ndim")}
    is_graph = getattr(named.get("edge_index"), "ndim", 0) == 2
    is_graph |= any(name in named and named[name].ndim == 1 for name in PER_NODE)
    if is_graph and "ptr" in named and rows_of(named["ptr"]):
        # `ptr` holds the index of each graph's first node, and then the end of the last graph.
        return rows_of(named["ptr"]) - 1
    tables = [leaf for _, leaf in leaves if not isinstance(leaf, Readings)]
    images = {rows_of(leaf) for leaf in tables if _holds_images(leaf)}
    if len(images) == 1:
        tables = _without_annotations(tables, named, *images)
    elif is_graph:
        return None
    counts = set(map(rows_of, tables))
    if len(counts) > 1:
        counts = {rows_of(leaf) for leaf in tables if not _is_shared(leaf, tables)}
    if len(counts) != 1:
        return None
    (count,) = counts
    fits = all(count in leaf.counts for _, leaf in leaves if isinstance(leaf, Readings))
    return count if fits else None


def _is_shared(leaf: Any, tables: list[Any]) -> bool:
    """Whether `leaf` is one mask or adjacency matrix for all samples, or joined transcripts."""
    first, *others = tables
    if leaf is first or not (isinstance(leaf, Tensor) and isinstance(first, Tensor)):
        return False
    tensors = [each for each in tables if isinstance(each, Tensor) and each is not leaf]
    if leaf.ndim == 2 and len(leaf) == leaf.shape[1] > _MOST_CHANNELS:
        # The tensor could also have the shape (time, samples), and the matrix (samples, samples).
        fits = [each for each in tensors if len(leaf) in each.shape[1:]]
        return bool(fits) and (first.ndim > 2 or len(leaf) != first.shape[-1])
    has_lengths = any(_is_integers(each) and len(each) == len(first) for each in others)
    return first.ndim == 3 and has_lengths and _is_integers(leaf) and len(leaf) > len(first)


def _is_integers(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim == 1 and not leaf.is_floating_point()


def _without_annotations(tables: list[Any], named: dict[Any, Any], images: int) -> list[Any]:
    """Drop the tensors that concatenate the boxes or transcripts of all images in the batch."""
    objects = {rows_of(named[key]) for key in _PER_OBJECT if key in named and named[key].ndim < 3}
    first = next(place for place, leaf in enumerate(tables) if _holds_images(leaf))

    def is_annotation(place: int, leaf: Any) -> bool:
        if not hasattr(leaf, "ndim") or _holds_images(leaf):
            return False
        if (rows := rows_of(leaf)) in objects:
            return True
        if rows == images or isinstance(tables[first], list | tuple):
            return False
        if rows > images or not rows:
            return bool(leaf.ndim == 1 or (leaf.ndim == 2 and leaf.shape[1] <= _MOST_BOX_COLUMNS))
        # Labels follow their images, so a vector before them holds something like channel means.
        return bool(place < first and leaf.shape == tables[first].shape[1:2])

    return [leaf for place, leaf in enumerate(tables) if not is_annotation(place, leaf)]


def main_input(leaves: Leaves) -> Any:
    """The first leaf with more than one dimension."""
    return next((leaf for _, leaf in leaves if getattr(leaf, "ndim", 1) > 1), None)


def rows_of(leaf: Any) -> int:
    return leaf.size(0) if isinstance(leaf, Tensor) else len(leaf)


def leaves_of(value: Any, name: str | None) -> Iterator[tuple[str | None, Any]]:
    """Yield each part of a batch that can show its number of samples, with its innermost name."""
    if isinstance(value, Tensor | np.ndarray):
        if value.ndim:
            yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves_of(item, str(key))
    elif isinstance(value, list | tuple):
        if hasattr(value, "_asdict"):
            yield from leaves_of(value._asdict(), name)
        elif not value:
            return
        elif lists_samples(value, nested=name is not None):
            yield name, value
        elif _is_ambiguous(value, nested=name is not None):
            yield name, _readings_of(value)
        else:
            for item in value:
                yield from leaves_of(item, name if name and len(value) == 1 else "")
    elif hasattr(type(value), "num_nodes"):
        count = _graphs_in(value)
        yield name, Readings(frozenset()) if count is None else range(count)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from leaves_of(getattr(value, field.name), field.name)


def _graphs_in(graph: Any) -> int | None:
    """The number of graphs in a PyTorch Geometric `Batch`, or `None` if it is unknown.

    It is unknown for a single graph, whose samples may be any of its nodes or edges.
    """
    if not hasattr(type(graph), "num_graphs"):
        return None
    # Without one of these, `num_graphs` would read from the device.
    is_known = hasattr(graph, "_num_graphs") or hasattr(graph, "ptr")
    return int(graph.num_graphs) if is_known else None


def _is_ambiguous(items: Any, nested: bool) -> bool:
    """Whether the items could be samples as well as parts of a batch."""
    if nested and lists_plain_rows(items):
        return True
    if len(items) > (1 if nested else MOST_FIELDS):
        are_records = isinstance(items[0], Mapping) and same_layout(items)
        is_text = are_records and any(str(key).endswith(("ids", "mask")) for key in items[0])
        return _may_list_samples(items) or (are_records and not is_text)
    return not nested and all(
        _is_image(item) and max(item.shape[1:]) <= _MOST_ASPECT_RATIO * min(item.shape[1:])
        for item in items
    )


def lists_plain_rows(items: Any) -> bool:
    """Whether each item lists text or Python's numbers, as a sample's words or size do."""
    return bool(items) and all(isinstance(item, list | tuple) and _is_plain(item) for item in items)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return not value or _is_plain(value[0])
    return isinstance(value, str | int | float)


def _readings_of(items: Any) -> Readings:
    """The possible sample counts: the number of items, or the row count that all items share."""
    inner = (leaf for item in items for _, leaf in leaves_of(item, ""))
    rows = {rows_of(leaf) for leaf in inner if not isinstance(leaf, Readings)}
    return Readings(frozenset({len(items), *(rows if len(rows) == 1 else ())}))


def lists_samples(items: list[Any] | tuple[Any, ...], nested: bool) -> bool:
    """Whether there is surely one item for each sample, as with texts or a detector's images."""
    if not isinstance(items[0], Tensor):
        if all(isinstance(item, str | bytes | int | float) for item in items):
            return True
        if same_layout(items) and not _has_ids(items[0], 2) and not _is_text_table(items):
            many = len(items) > MOST_FIELDS and not nested
            if many or all(map(_is_sample, items)):
                return True
    elif len(items) > MOST_FIELDS and _may_list_samples(items):
        return len(set(map(rows_of, items))) > 1 or all(map(_is_image, items))
    return nested and lists_images(items)


def lists_images(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether these are a detector's images or targets, given that they are inside a batch."""
    return bool(items) and all(_is_image(item) or _is_target(item) for item in items)


def _may_list_samples(items: Any) -> bool:
    """Whether the items could be samples or fields, so that the rest of the batch must decide."""
    if not isinstance(items[0], Tensor):
        return _is_text_table(items)
    return _same_kind(items) and (items[0].ndim == 1 or items[0].is_floating_point())


def _is_text_table(items: Any) -> bool:
    """Whether this is a long list of lists of strings, which could be fields or samples."""
    return len(items) > MOST_FIELDS and all(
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
    """Whether `item` is one sample. Collating would add a dimension to its ids, image or label."""
    if isinstance(item, Mapping):
        if _has_ids(item, 1) or any(_is_image(item.get(name)) for name in _IMAGES):
            return True
        return all(isinstance(value, str | int | float) for value in item.values())
    return len(item) == 2 and isinstance(item[0], Tensor) and isinstance(item[1], int | float)


def _has_ids(item: Any, ndim: int) -> bool:
    return isinstance(item, Mapping) and getattr(item.get("input_ids"), "ndim", 0) == ndim


def _is_image(item: object) -> bool:
    return isinstance(item, Tensor) and item.ndim == 3 and item.shape[0] in (1, 3)


def _holds_images(leaf: Any) -> bool:
    return _is_image(leaf[0]) if isinstance(leaf, list | tuple) else getattr(leaf, "ndim", 0) == 4


def _is_target(item: object) -> bool:
    """Whether `item` is one image's annotations. Collated boxes would have a third dimension."""
    return isinstance(item, Mapping) and any(
        key in item and getattr(item[key], "ndim", 0) < 3 for key in _TARGET_KEYS
    )
