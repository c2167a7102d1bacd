"""Describes each row of a micro-batch in plain values, so that reading them needs no torch."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stepmeter.engine.batches import lists_plain_rows, lists_samples
from stepmeter.store.spike_files import Sample

_TOKEN_DTYPES = (torch.int64, torch.int32, torch.int16, torch.uint16, torch.uint32)
_MOST_FIELDS = 16
_MOST_NUMBERS_IN_FIELD = 4
_CHARACTERS_PER_TOKEN = 4

Columns = dict[str, Any]


def columns_of(batch: Any, rows: int) -> Columns:
    """The parts of a batch with one entry for each row, by their path in it."""
    return dict(_columns(batch, "", rows)) if rows else {}


def dense(columns: Columns) -> dict[str, Tensor]:
    return {
        name: column
        for name, column in columns.items()
        if isinstance(column, Tensor) and column.layout is torch.strided and column.numel()
    }


def describe_samples(
    columns: Columns, losses: Sequence[float | None], place: int, tokenizer: Any, most_chars: int
) -> Iterator[Sample]:
    """Yield a `Sample` for each row. `place` is the micro-batch's index in its step."""
    tensors = dense(columns)
    tokens = {n: t for n, t in tensors.items() if t.ndim == 2 and t.dtype in _TOKEN_DTYPES}
    first = next(iter(tensors.values()), None)
    ids = _named(tokens, "input_ids")
    if ids is None and any(first is each for each in tokens.values()):
        ids = first
    mask, labels = _named(tensors, "attention_mask"), _named(tokens, "labels")
    fields = {name: c for name, c in columns.items() if not isinstance(c, Tensor)}
    for name, tensor in tensors.items():
        if tensor[0].numel() <= _MOST_NUMBERS_IN_FIELD and not tensor.is_complex():
            fields[name] = tensor.reshape(len(tensor), -1).squeeze(1).tolist()
    names = [name for name in columns if name in fields][:_MOST_FIELDS]
    for row, loss in enumerate(losses):
        cells = {name[:most_chars]: _cell(fields[name][row], most_chars) for name in names}
        sample = Sample(place, row, loss, {k: v for k, v in cells.items() if v is not None})
        inputs, targets = _real(ids, row, mask), _real(labels, row, None)
        if inputs is not None:
            sample.token_count = len(inputs)
            sample.text = _decoded(tokenizer, inputs, most_chars)
            if sample.text is None:
                sample.tokens = inputs[: most_chars // _CHARACTERS_PER_TOKEN].tolist()
        if targets is not None and (
            inputs is None or not _repeats(_real(labels, row, mask), inputs)
        ):
            sample.label_text = _decoded(tokenizer, targets, most_chars)
        yield sample


def _columns(value: Any, name: str, rows: int) -> Iterator[tuple[str, Any]]:
    prefix = f"{name}." if name else ""
    if isinstance(value, Tensor):
        if value.ndim and len(value) == rows:
            yield name or "batch", value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _columns(item, f"{prefix}{key}", rows)
    elif isinstance(value, list | tuple):
        is_rows = len(value) == rows and (
            lists_samples(value, nested=bool(name)) or (bool(name) and lists_plain_rows(value))
        )
        if not is_rows:
            for place, item in enumerate(value):
                yield from _columns(item, f"{name or 'batch'}[{place}]", rows)
        elif all(isinstance(item, dict) for item in value):
            yield from ((f"{prefix}{key}", [each.get(key) for each in value]) for key in value[0])
        else:
            yield name or "batch", value


def _named(tensors: dict[str, Tensor], ending: str) -> Tensor | None:
    found = (tensor for name, tensor in tensors.items() if name.endswith(ending))
    return tensors.get(ending, next(found, None))


def _real(tokens: Tensor | None, row: int, mask: Tensor | None) -> Tensor | None:
    """A row without its padding."""
    if tokens is None:
        return None
    whole = tokens[row].long()
    return whole if mask is None or mask.shape != tokens.shape else whole[mask[row] != 0]


def _cell(value: Any, most_chars: int) -> int | float | str | None:
    if isinstance(value, Tensor):
        return _cell(value.item(), most_chars) if value.numel() == 1 else None
    if value is None or type(value) is float or (type(value) is int and abs(value) < 2**63):
        return value
    return _cut(str(value), most_chars)


def _repeats(labels: Tensor | None, ids: Tensor) -> bool:
    """Whether the labels are the inputs over again, shifted by one or not."""
    return (
        labels is not None
        and labels.shape == ids.shape
        and any(
            ((some == same) | (some < 0)).all()
            for some, same in ((labels, ids), (labels[:-1], ids[1:]))
        )
    )


def _decoded(tokenizer: Any, ids: Tensor, most_chars: int) -> str | None:
    # An id outside the vocabulary, which a tokenizer may refuse, is a likely cause of a spike.
    with contextlib.suppress(Exception):
        if tokenizer is not None:
            return _cut(str(tokenizer.decode([i for i in ids.tolist() if i >= 0])), most_chars)
    return None


def _cut(text: str, most_chars: int) -> str:
    return text if len(text) <= most_chars else f"{text[:most_chars]}..."
