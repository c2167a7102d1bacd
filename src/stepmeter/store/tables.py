"""Reads `steps.csv` and `metrics.csv` into frames, also after a spreadsheet has saved them."""

import contextlib
import csv
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stepmeter.store import layout
from stepmeter.store.limits import MOST_HEADER_BYTES, MOST_LINE_BYTES, LimitError, open_regular
from stepmeter.store.tail import Tail

_TEXT = ("sequence_unit", "source_unit", "name")
_EXACT = ("loss", "lr", "grad_norm", "value")
"""These columns read back to the last bit, and keep a measured NaN distinct from a blank."""
_COUNTS = ("epoch", "step", "batch_size", "units", "padded_units")
_NEVER_BLANK = ("epoch", "step", "step_ms", "time")
_PARSING: dict[str, Any] = {"index_col": False, "keep_default_na": False}
# From 3.1 on pandas always parses exactly, and warns about the option.
if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1):
    _PARSING["float_precision"] = "round_trip"
_BLOCK_BYTES = 24 * 1024 * 1024
"""With smaller blocks, glibc hands the parser's memory back after each, and must map it anew."""
_LEAST_BLOCK_BYTES = 1024 * 1024
_THREADS = min(os.cpu_count() or 1, 8)
_OVERLAP_BYTES = 128 * 1024
_SAVE_AS = "Save it as comma-separated UTF-8, with the header first and plain numbers."


class StepReader:
    """Each `read` returns the complete rows added since the previous `read`, in step order."""

    def __init__(self, run_dir: Path, columns: Sequence[str] = layout.STEP_COLUMNS) -> None:
        self.tail = Tail(layout.locate(run_dir, layout.STEPS))
        self._columns = list(dict.fromkeys([*columns, "step", "time"]))

    def read(self, ended: bool = False) -> pd.DataFrame:
        """Return the new rows. With `ended`, a complete last row counts even without a newline."""
        path = self.tail.path
        rows = _read(self.tail, self._columns, ended)
        if self.tail.torn and len(rows) > 1 and rows.time.iat[-1] < rows.time.iat[-2]:
            rows = rows[:-1]  # It was torn after all, within its last cell.
        if not (np.diff(rows["step"]) > 0).all():
            rows = rows.sort_values("step", ignore_index=True)
            if len(twice := rows["step"][rows["step"].duplicated()]):
                raise ValueError(f"{path} has step {twice.iat[0]} twice. Keep one row a step.")
        return rows

    def read_from(self, step: int, offset: int, ended: bool = False) -> pd.DataFrame:
        """Start a little before `step`, whose row ended at byte `offset` when it was written."""
        path = self.tail.path
        if offset > _OVERLAP_BYTES:
            with contextlib.suppress(OSError, ValueError), open_regular(path) as file:
                file.seek(offset - _OVERLAP_BYTES)
                self.tail = Tail(path, file.tell() + len(file.readline(MOST_LINE_BYTES)))
                rows = self.read(ended)
                steps = rows["step"].to_numpy()
                if step in steps and (np.diff(steps) == 1).all():
                    return rows
        # The file is short, or has been saved again since.
        self.tail = Tail(path)
        return self.read(ended)


def read_metrics(run_dir: Path, ended: bool) -> pd.DataFrame:
    rows = _read(Tail(layout.locate(run_dir, layout.METRICS)), layout.METRIC_COLUMNS, ended)
    if rows["step"].is_monotonic_increasing:
        return rows
    return rows.sort_values("step", kind="stable", ignore_index=True)


def floats(column: "pd.Series[Any]") -> NDArray[np.float64]:
    """A column with NaN for its blanks."""
    return column.to_numpy(np.float64, na_value=np.nan)


def _read(tail: Tail, columns: Sequence[str], ended: bool) -> pd.DataFrame:
    path = tail.path
    try:
        if not (first_line := _first_line(path)):
            return _parse(b"", list(columns), columns)
        header = _header(first_line, columns, path)
        if not tail.offset:
            tail.take(first_line)
        # stepmeter ends no line with a CR, so such a file was saved whole by another program.
        is_closed = ended or b"\r" in first_line
        return _parse_blocks(_blocks(tail, header, is_closed), header, columns, path)
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error}). {_SAVE_AS}") from None
    except csv.Error as error:
        raise ValueError(f"{path} is not CSV ({error}). {_SAVE_AS}") from None


def _cells(line: str) -> list[str]:
    return next(csv.reader([line], skipinitialspace=True), [])


def _first_line(path: Path) -> bytes:
    """Return the header line, or nothing if it is not complete yet."""
    lines = Tail(path).read(1)
    line = b"".join(lines[: MOST_HEADER_BYTES + 1].splitlines(keepends=True)[:1])
    if len(line) > MOST_HEADER_BYTES:
        raise LimitError(f"{path}: the header is longer than {MOST_HEADER_BYTES / 1e3:g} KB")
    return line


def _header(first_line: bytes, columns: Sequence[str], path: Path) -> list[str]:
    line = first_line.decode("utf-8-sig").rstrip()
    names = [name.strip().lower() for name in _cells(line)]
    for column in columns:
        if names.count(column) != 1:
            raise ValueError(
                f"{path} has {names.count(column) or 'no'} columns named {column!r}: its first "
                f"line starts {line[:40]!r}. {_SAVE_AS}"
            )
    # pandas wants names that differ, also for the columns that it skips.
    return [name if name in columns else str(place) for place, name in enumerate(names)]


def _blocks(tail: Tail, header: list[str], is_closed: bool) -> Iterator[tuple[int, bytes]]:
    """Yield `(offset, block)` pairs of complete rows. There is at least one, which may be empty."""
    share = (tail.path.stat().st_size - tail.offset) // _THREADS
    block_bytes = min(max(share, _LEAST_BLOCK_BYTES), _BLOCK_BYTES)
    while True:
        offset, block = tail.offset, tail.read(block_bytes)
        if b'"' in block and block.count(b'"') % 2:
            block += b"".join(tail.blocks())  # A line end within quotes ends no row.
        if len(block) < block_bytes:
            break
        yield offset, block
    cells = _cells(tail.torn.decode(errors="replace"))
    if is_closed and len(cells) == len(header) and (cells[-1] or header[-1] not in _NEVER_BLANK):
        block += tail.take(tail.torn)
    else:
        tail.torn = b""
    yield offset, block


def _parse_blocks(
    blocks: Iterator[tuple[int, bytes]], header: list[str], columns: Sequence[str], path: Path
) -> pd.DataFrame:
    """Parse the blocks in parallel threads, which works because pandas releases the GIL."""

    def parse(offset: int, block: bytes) -> pd.DataFrame:
        try:
            return _parse(block, header, columns)
        except (ValueError, TypeError) as error:
            with path.open("rb") as file:
                lines_before = len(file.read(offset).splitlines())
            fault = _first_fault(block, lines_before, header, columns) or str(error).strip()
            raise ValueError(f"{path}, {fault}. {_SAVE_AS}") from None

    parsed: list[Future[pd.DataFrame]] = []
    mixed_types = warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning)
    with mixed_types, ThreadPoolExecutor(_THREADS) as pool:
        for offset, block in blocks:
            parsed.append(pool.submit(parse, offset, block))
            # Reading no further ahead reuses memory, which is quicker than taking more.
            if len(parsed) > _THREADS:
                parsed[-_THREADS - 1].result()
    return pd.concat([each.result() for each in parsed], ignore_index=True)


class _Joined(io.RawIOBase):
    """Reads several byte strings as one stream, without copying them to join them."""

    def __init__(self, parts: Sequence[bytes]) -> None:
        self._parts = [io.BytesIO(part) for part in parts]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return next(filter(None, (part.readinto(buffer) for part in self._parts)), 0)


def _parse(block: bytes, header: list[str], columns: Sequence[str]) -> pd.DataFrame:
    # The header tells pandas how many cells a row has, even where there is no row.
    content = f"{','.join(header)}\n".encode(), block
    # The option slows the parser, also where there is no space.
    options: dict[str, Any] = {"skipinitialspace": b" " in block, **_PARSING}
    rows = pd.read_csv(
        _Joined(content),
        usecols=list(columns),
        dtype=dict.fromkeys(_TEXT, "category"),
        # Any other spelling of NaN makes its column text, which is right but slow.
        na_values={name: ["", "nan"] if name in _EXACT else [""] for name in columns},
        **options,
    )
    blanks = {name: rows[name].isna().to_numpy() for name in columns}
    unsure = [name for name in columns if name in _EXACT and blanks[name].any()]
    if unsure and b"nan" in block:
        # pandas reads both a blank and "nan" as NaN. The cell's first byte tells them apart.
        starts = pd.read_csv(_Joined(content), usecols=unsure, dtype="S1", **options)
        blanks |= {name: starts[name].to_numpy() == b"" for name in unsure}
    if blanks["step"].any():
        filled = ~np.logical_and.reduce(list(blanks.values()))
        rows, blanks = rows[filled], {name: blank[filled] for name, blank in blanks.items()}
    typed = {name: _typed(name, rows[name], blanks[name]) for name in columns}
    return pd.DataFrame(typed, copy=False)


def _typed(name: str, cells: "pd.Series[Any]", blank: NDArray[np.bool_]) -> Any:
    if name in _TEXT:
        texts = [text.removeprefix("'") for text in cells.cat.categories]
        return pd.Series([*texts, ""]).array.take(cells.cat.codes.to_numpy())
    if name in _COUNTS and cells.dtype == np.int64 and cells.min() >= 0:
        return _counts(name, cells.to_numpy(), blank)
    values = cells.to_numpy().astype(np.float64, copy=False)
    if name in _EXACT:
        return pd.arrays.FloatingArray(values, blank)
    if not _are_valid(name, values, blank).all():
        raise ValueError(f"the column {name} has a wrong value")
    if name not in _COUNTS:
        return values
    return _counts(name, np.where(blank, 0, values).astype(np.int64), blank)


def _counts(name: str, counts: NDArray[np.int64], blank: NDArray[np.bool_]) -> Any:
    return counts if name in _NEVER_BLANK else pd.arrays.IntegerArray(counts, blank)


def _are_valid(name: str, values: Any, blank: Any) -> Any:
    valid = (values >= 0) & (values < 2**63)
    if name in _COUNTS:
        valid &= values == np.floor(values)
    return valid if name in _NEVER_BLANK else valid | blank


def _first_fault(
    block: bytes, lines_before: int, header: list[str], columns: Sequence[str]
) -> str | None:
    """Describe the first invalid cell, since pandas does not say where it failed."""
    numeric = [(header.index(name), name) for name in columns if name not in _TEXT]
    reader = csv.reader(io.StringIO(block.decode(), ""), skipinitialspace=True)
    for cells in filter(any, reader):
        for place, name in numeric:
            cell = cells[place] if place < len(cells) else ""
            with contextlib.suppress(ValueError):
                value = float(cell or "nan")
                if name in _EXACT or _are_valid(name, value, not cell):
                    continue
            wanted = "a whole number" if name in _COUNTS else "a number"
            line = lines_before + reader.line_num
            return f"line {line}: {name} is {cell[:40]!r}, where {wanted} belongs"
    return None
