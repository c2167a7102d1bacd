"""Counts the samples and units of a batch without reading a value from the device."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stepmeter.checks import is_amount
from stepmeter.engine.batches import (
    MOST_FIELDS,
    PER_NODE,
    Leaves,
    agreed_samples,
    leaves_of,
    lists_images,
    lists_plain_rows,
    lists_samples,
    main_input,
    rows_of,
    same_layout,
    values_of,
)
from stepmeter.store.secrets import safe_name

Count = Tensor | float
Counts = tuple[Count, Count, float, int]
"""Samples, real units, all positions (each NaN when unknown), and the batch's rows."""

UNKNOWN = math.nan
IGNORED_LABEL = -100
# Up to here, counting in Python beats the cost of one torch operation.
_FEW_POSITIONS = 256
_TOKEN_DTYPES = (torch.int64, torch.int32)
_MEDIA = (
    *("pixel_values", "pixel_values_videos", "image", "images", "img", "video"),
    *("input_features", "input_values"),
)
_MAIN_INPUTS = ("input_ids", *_MEDIA, "inputs_embeds")
_is_plain_text = frozenset(("position_ids", *_MEDIA)).isdisjoint
_is_speech = frozenset(("input_values", "input_features", "attention_mask", "labels")).issuperset
_MASKS = ("attention_mask", "attn_mask")
_TELLING_NAMES = ("input_ids", "edge_index", *PER_NODE, *_MASKS)
# Multimodal positions have axes for time, height and width, and may have the text's before those.
_AXES_WITH_TEXT = 4
_BOUNDS = ("cu_seq_lens_q", "cu_seqlens", "cu_seq_lens")


@dataclasses.dataclass(frozen=True)
class Counting:
    """How the user wants batches counted. What is `None` is worked out from the batch."""

    samples: Callable[[Any], Count] | None = None
    units: Callable[[Any], Count] | None = None
    source_units: Callable[[Any], Count] | float | None = None
    unit: str = "token"
    source_unit: str = "byte"

    def __post_init__(self) -> None:
        for name in ("samples", "units"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(
                    f"{name} must be a function of the batch, such as "
                    f"{name}=lambda batch: len(batch[0]); got {value!r}"
                )
        per_sample = self.source_units
        if not (
            per_sample is None or callable(per_sample) or (is_amount(per_sample) and per_sample)
        ):
            raise ValueError(
                "source_units must be a function of the batch or a positive number for each "
                f"sample; got {per_sample!r}"
            )
        for name in ("unit", "source_unit"):
            if not isinstance(value := getattr(self, name), str) or not value.strip():
                raise ValueError(f'{name} must be a name such as "frame"; got {value!r}')
            object.__setattr__(self, name, safe_name(value))


def length_of(data: Any) -> int | None:
    """`len(data)`, or `None`. A loader of an `IterableDataset` has a `__len__` that may raise."""
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def padding_id(model: nn.Module) -> int | None:
    """The id that the model's first embedding treats as padding."""
    return next((m.padding_idx for m in model.modules() if isinstance(m, nn.Embedding)), None)


def count_real(mask: Tensor) -> Count:
    if not mask.is_cpu:
        return torch.count_nonzero(mask)
    positions = mask.numel()
    if positions <= _FEW_POSITIONS and mask.ndim == 2:
        return positions - sum([row.count(0) for row in mask.tolist()])
    return int(torch.count_nonzero(mask))


def count_batch(
    batch: Any, pad_id: int | None = None, count_mask: Callable[[Tensor], Count] = count_real
) -> Counts:
    if type(batch) is dict or isinstance(batch, Mapping):
        mask = batch.get("attention_mask")
        # A fast path for the usual batch, with as few calls into torch as possible.
        if (
            type(mask) is Tensor
            and (_is_plain_text(batch) or _is_speech(batch))
            and len(shape := mask.shape) == 2
        ):
            return shape[0], count_mask(mask), shape[0] * shape[1], shape[0]
        text = batch.get("input_ids", mask)
        if isinstance(text, Tensor) and text.ndim == 2 and not text.is_nested:
            count = _count_text if _is_plain_text(batch) else _count_multimodal
            return count(batch, text, count_mask)
        parts: Any = batch.values()
        is_flat = _has_plain_names(tuple(batch))
    else:
        parts = batch if isinstance(batch, list | tuple) else (batch,)
        is_flat = len(parts) <= MOST_FIELDS and not hasattr(batch, "_asdict")
    if type(next(iter(parts), None)) is Tensor:
        if is_flat and (counts := _count_flat(parts, pad_id, type(parts) not in (list, tuple))):
            return counts
    elif several := _count_several(batch, pad_id):
        return several
    return _count_leaves(list(leaves_of(batch, None)), pad_id, count_mask)


@functools.lru_cache(maxsize=64)
def _has_plain_names(names: tuple[Any, ...]) -> bool:
    return not any(str(name).endswith(_TELLING_NAMES) for name in names)


def _count_flat(parts: Iterable[Any], pad_id: int | None, is_named: bool) -> Counts | None:
    """A shortcut for the usual `(inputs, labels)`: a few tensors that all have the same rows."""
    rows, main = 0, None
    for part in parts:
        if type(part) is not Tensor or part.is_nested or not (shape := part.shape) or not shape[0]:
            return None
        if rows and shape[0] != rows:
            return None
        rows = shape[0]
        if main is None and len(shape) > 1:
            main, dimensions = part, len(shape)
    if main is None or (dimensions == 3 and rows <= 3):  # These rows may be an image's channels.
        return None
    if dimensions > 2 or main.dtype not in _TOKEN_DTYPES:
        return rows, UNKNOWN, UNKNOWN, rows
    if is_named:
        return None
    others = [part for part in parts if part is not main]
    return rows, _real_tokens(main, others, None, pad_id), main.numel(), rows


def _count_leaves(
    leaves: Leaves, pad_id: int | None, count_mask: Callable[[Tensor], Count]
) -> Counts:
    named = {name: leaf for name, leaf in reversed(leaves) if name and isinstance(leaf, Tensor)}
    main = next((named[name] for name in _MAIN_INPUTS if name in named), None)
    if main is None:
        main = main_input(leaves)
    if isinstance(main, Tensor) and main.is_nested:
        return main.size(0), main.numel(), main.numel(), main.size(0)
    masks = [
        leaf
        for name, leaf in leaves
        if name and name.endswith(_MASKS) and isinstance(leaf, Tensor) and leaf.ndim == 2
    ]
    plain = masks and [
        leaf for name, leaf in leaves if name == "attention_mask" and isinstance(leaf, Tensor)
    ]
    if len(plain) == 1 or ("input_ids" in named and not masks):
        # Images beside the text may have any name, or none.
        wide = [
            leaf for name, leaf in leaves if getattr(leaf, "ndim", 0) > 3 and name not in _MASKS
        ]
        images = {"images": wide[0]} if wide else {}
        return _count_multimodal(images | named, named.get("input_ids", *plain[:1]), count_mask)
    rows = agreed_samples(leaves)
    samples, rows = (UNKNOWN, 0) if rows is None else (rows, rows)
    if masks := plain or masks:
        return samples, sum(map(count_real, masks)), sum(mask.numel() for mask in masks), rows
    is_text = isinstance(main, Tensor) and main.ndim == 2 and main.dtype in _TOKEN_DTYPES
    if rows and is_text and len(main) == rows and "ptr" not in named:
        alike = [leaf for _, leaf in leaves if isinstance(leaf, Tensor) and leaf is not main]
        return rows, _real_tokens(main, alike, named.get("mask"), pad_id), main.numel(), rows
    return samples, UNKNOWN, UNKNOWN, rows


def _count_several(batch: Any, pad_id: int | None) -> Counts | None:
    """Count a batch that is made of several batches, or return `None` if it is not one.

    The parts may come from several loaders or be the two sides of pairs, so their units add up but
    the number of samples is unknown.
    """
    parts = list(batch.values()) if isinstance(batch, Mapping) else batch
    if (
        not isinstance(parts, list | tuple)
        or len(parts) < 2
        or not all(isinstance(part, Mapping | list | tuple) for part in parts)
        or (parts is batch and lists_samples(parts, nested=False))
        or any(
            type(part) in (list, tuple) and (lists_images(part) or lists_plain_rows(part))
            for part in parts
        )
    ):
        return None
    _, units, positions, rows = zip(*(count_batch(part, pad_id) for part in parts), strict=True)
    tensors = all(isinstance(leaf, Tensor) for part in parts for leaf in values_of(part))
    twins = same_layout(parts) and (tensors or isinstance(parts[0], Mapping))
    if twins or len(set(rows) - {0}) > 1:
        return UNKNOWN, sum(units), sum(positions), 0
    return None


def _count_multimodal(
    batch: Mapping[str, Any], main: Tensor, count_mask: Callable[[Tensor], Count]
) -> Counts:
    """Count a text batch that may also have images or audio."""
    counts = _count_text(batch, main, count_mask)
    if _text_has_the_samples(batch, counts[3]):
        return counts
    return UNKNOWN, counts[1], counts[2], 0


def _text_has_the_samples(batch: Mapping[str, Any], rows: int) -> bool:
    """Whether each row of text is one sample.

    If the numbers of texts and images differ, a prompt may have several images, or an image several
    captions.
    """
    labels = batch.get("labels", batch.get("completion_mask"))
    if isinstance(labels, Tensor) and labels.shape[:1] == (rows,):
        return True
    for name in _MEDIA:
        media = batch.get(name)
        # A matrix of pixels holds the patches of all images, as for Qwen2-VL.
        is_patches = name.startswith("pixel_values") and getattr(media, "ndim", 0) == 2
        has_rows = isinstance(media, list | tuple) or getattr(media, "ndim", 0) > 0
        if has_rows and not is_patches and rows_of(media) != rows:
            return False
    return True


def _count_text(
    batch: Mapping[str, Any], main: Tensor, count_mask: Callable[[Tensor], Count]
) -> Counts:
    """Count a batch that has the keys that tokenizers and their collators use."""
    mask = batch.get("attention_mask")
    places = batch.get("position_ids")
    rows = main.shape[0] if main.ndim > 1 else 1
    has_axes = places is not None and getattr(places, "shape", ())[1:] == main.shape
    if places is not None and has_axes and len(places) == _AXES_WITH_TEXT:
        places = places[0]
    if isinstance(mask, Tensor) and mask.ndim > 1 and (mask.ndim == 2 or mask.shape == main.shape):
        if isinstance(places, Tensor) and places.shape == mask.shape:
            starts = (places == 0).logical_and_(mask).sum(1).clamp_(min=1).sum()
            return starts, count_mask(mask), mask.numel(), rows
        return rows, count_mask(mask), mask.numel(), rows
    positions = main.numel()
    for name in _BOUNDS:
        if isinstance(bounds := batch.get(name), Tensor):
            return *_count_bounded(bounds.flatten(), main, batch.get("labels")), positions, rows
    if isinstance(places, Tensor) and places.shape == main.shape and positions > rows:
        return *_count_packed(places.reshape(rows, -1)), positions, rows
    if has_axes if mask is None else getattr(mask, "ndim", 0) == 1 < main.ndim:
        # The rows are packed, and have sequence boundaries in place of a mask, or multimodal
        # position ids.
        return UNKNOWN, UNKNOWN, positions, 0
    # With a mask of any other shape, the padding cannot be counted cheaply.
    return rows, positions if mask is None else UNKNOWN, positions, rows


def _count_bounded(bounds: Tensor, ids: Tensor, labels: object) -> tuple[Tensor, Tensor]:
    """Count the sequences and tokens of a packed batch from its `cu_seqlens`.

    Neither the empty sequences with which collators pad `cu_seqlens` nor a row's padding, which
    they list as a sequence, are counted.
    """
    lengths = bounds.diff()
    if isinstance(labels, Tensor) and labels.shape == ids.shape and ids.device == bounds.device:
        # Padding repeats one id up to the row's end, and nothing is learnt from it.
        content = (ids != ids[..., -1:]).logical_or_(labels != IGNORED_LABEL)
        before_end = content.flip(-1).cumsum(-1).flip(-1) > 0
        so_far = nn.functional.pad(before_end.flatten().cumsum(0), (1, 0))
        lengths = lengths * (so_far[bounds.clamp(max=ids.numel())].diff() > 0)
    return torch.count_nonzero(lengths), lengths.sum()


def _count_packed(places: Tensor) -> tuple[Tensor, Tensor]:
    """Count the samples and tokens of packed rows from their position ids.

    Each sample's positions start again from 0. A row's trailing zeros are padding.
    """
    continued = places != 0
    reach = torch.arange(1, places.shape[1] + 1, device=places.device)
    units = (continued * reach).amax(1).sum()
    return units - continued[:, 1:].sum(), units


def _real_tokens(
    ids: Tensor, others: list[Tensor], named_mask: Tensor | None, pad_id: int | None
) -> Count:
    if named_mask is not None and named_mask.shape == ids.shape:
        return count_real(named_mask)
    unmasked = ids.numel() if pad_id is None else count_real(ids != pad_id)
    if others and (second := others[0]).shape == ids.shape:
        if second.dtype == torch.bool:
            return count_real(second)
        if len(others) > 1:
            # In (ids, mask, labels) only its values show that the second tensor is a mask.
            is_mask = (second * second == second).all()
            return torch.where(is_mask, torch.count_nonzero(second), unmasked)
    return unmasked
