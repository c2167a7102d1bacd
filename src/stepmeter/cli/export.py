"""Exports a run as TensorBoard events and Parquet tables."""

import struct
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from stepmeter.analysis.reading import StoredRun
from stepmeter.store.files import replace_file
from stepmeter.store.tables import floats

_NOT_CURVES = ("step", "time", "sequence_unit", "source_unit")
_TRAINING = ("epoch", "loss", "lr", "grad_norm")
_EVENT_COLUMNS = ("kind", "time", "step")
# The name is fixed, so that a second export replaces the first instead of doubling its curves.
_TENSORBOARD_FILE = "events.out.tfevents.stepmeter"
_CHUNK_ROWS = 2**14

_Records = Iterator[tuple[int, float, bytes]]
"""A step, its time, and its serialized scalars."""


def to_parquet(run: StoredRun, folder: Path) -> Path:
    """Write the run's tables. An empty cell becomes null, and a measured NaN stays NaN."""
    from pyarrow import parquet

    events = pd.DataFrame(run.events, columns=list(_EVENT_COLUMNS))
    fields = ({k: v for k, v in event.items() if k not in _EVENT_COLUMNS} for event in run.events)
    events["fields"] = [msgspec.json.encode(each).decode() for each in fields]
    frames = {"steps": run.steps, "metrics": run.metrics, "events": events}
    folder.mkdir(parents=True, exist_ok=True)
    for name, frame in frames.items():
        # Without pandas' own metadata, which would make it read NaN back as null.
        table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
        # Dictionary encoding is slow and saves nothing for floats, which seldom repeat.
        repeating = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
        with replace_file(folder / f"{name}.parquet") as file:
            parquet.write_table(table, file, use_dictionary=repeating)
    return folder


def to_tensorboard(run: StoredRun, folder: Path) -> Path:
    """Write one TensorBoard event for each step of `steps.csv` and of `metrics.csv`.

    Protobuf parses concatenated messages as one merged message, so each event is assembled from
    serialized pieces, a column at a time.
    """
    from google_crc32c import value as crc32c
    from tensorboard.compat.proto.event_pb2 import Event

    # TensorBoard's own writer takes its checksums in Python, at a few megabytes a second.
    def checked(data: bytes) -> bytes:
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    records = chain(_step_records(run.steps), _metric_records(run.steps, run.metrics))
    events = (
        Event(step=step, wall_time=time).SerializeToString() + scalars
        for step, time, scalars in records
    )
    folder.mkdir(parents=True, exist_ok=True)
    with replace_file(folder / _TENSORBOARD_FILE) as file:
        for event in chain([Event(file_version="brain.Event:2").SerializeToString()], events):
            file.write(checked(struct.pack("<Q", len(event))) + checked(event))
    return folder


def _step_records(steps: pd.DataFrame) -> _Records:
    names = [name for name in steps.columns if name not in _NOT_CURVES]
    prefixes = [
        _scalar_prefix(f"{'train' if name in _TRAINING else 'stepmeter'}/{name}") for name in names
    ]
    for start in range(0, len(steps), _CHUNK_ROWS):
        rows = steps[start : start + _CHUNK_ROWS]
        cells = (_scalars(prefix, rows[name]) for prefix, name in zip(prefixes, names, strict=True))
        joined = pc.binary_join_element_wise(*cells, b"").to_pylist()
        yield from zip(rows["step"].tolist(), rows["time"].tolist(), joined, strict=True)


def _metric_records(steps: pd.DataFrame, metrics: pd.DataFrame) -> _Records:
    codes, names = metrics["name"].factorize()
    prefixes = pa.array([_scalar_prefix(f"metrics/{name}") for name in names], pa.binary())
    known = (steps["step"], steps["time"]) if len(steps) else ([0], [0.0])
    times = np.asarray(np.interp(metrics["step"], *known))
    for start in range(0, len(metrics), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        cells = _scalars(prefixes.take(codes[chunk]), metrics[chunk]["value"])
        each, firsts = np.unique(metrics[chunk]["step"], return_index=True)
        by_step = pa.ListArray.from_arrays([*firsts.tolist(), len(cells)], cells)
        joined = pc.binary_join(by_step, b"").to_pylist()
        yield from zip(each.tolist(), times[chunk][firsts].tolist(), joined, strict=True)


def _scalar_prefix(tag: str) -> bytes:
    """An event of one scalar, less the four bytes of its value, which come last."""
    from tensorboard.compat.proto.event_pb2 import Event

    event: bytes = Event(summary={"value": [{"tag": tag, "simple_value": 0}]}).SerializeToString()
    return event[:-4]


def _scalars(prefixes: Any, column: "pd.Series[Any]") -> Any:
    """Each cell as an event of one scalar, and no bytes for a blank."""
    with np.errstate(over="ignore"):
        values = pa.array(floats(column).astype("<f4"), mask=column.isna().to_numpy())
    suffixes = values.view(pa.binary(4)).cast(pa.binary())
    return pc.binary_join_element_wise(prefixes, suffixes, b"").fill_null(b"")
