"""Reads a tensor log through a memory map, so no tensor is copied."""

import contextlib
import json
import mmap
import os
import stat
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepmeter.tensorlog.format import (
    MOST_LINE_BYTES,
    OBSERVATION_LINE,
    OUTCOME_LINE,
    Header,
    Spec,
    writer_state,
)

_HEADER_START = b'{"features":'
_CONTEXT_START = b'{"context":'
_RELEASE_EVERY_BYTES = 16 * 2**20


class DamagedLogError(ValueError):
    """The file is not a valid tensor log. The message gives the byte offset of the problem.

    Example:
        ```python
        from pathlib import Path

        Path("notes.txt").write_text("not a tensor log")
        try:
            sm.tensorlog.read("notes.txt")
        except sm.tensorlog.DamagedLogError as error:
            print(error)
        ```
    """


class TruncatedLogWarning(UserWarning):
    """The file ends part way through an observation, as it does when its writer is killed.

    Example:
        ```python
        import warnings

        def read_whole_observations(path):
            category = sm.tensorlog.TruncatedLogWarning
            with warnings.catch_warnings(action="ignore", category=category):
                return list(sm.tensorlog.read(path))
        ```
    """


@dataclass(slots=True, eq=False)
class Observation:
    """One record of a log, as a `Reader` yields it.

    The arrays are read-only views of the file.

    Args:
        context: The named stream that it was written to, such as `"train"`. It is `""` until the
            log names one.
        index: Its number within that context, from 0.
        features: The array of each feature, by name.
        score: Its reward, or `None` in a log without a score.

    Example:
        ```python
        with sm.tensorlog.Writer("losses.log", overwrite=True) as writer:
            writer.write({"loss": 2.5})
        observation = next(sm.tensorlog.read("losses.log"))
        assert (observation.index, observation.features["loss"]) == (0, 2.5)
        ```
    """

    context: str
    index: int
    features: dict[str, NDArray[Any]]
    score: NDArray[Any] | None


def read(path: str | os.PathLike[str]) -> "Reader":
    """Open a tensor log, check its header, and return an iterator over its observations.

    Args:
        path: The log's file. It is memory-mapped, so it may be larger than memory.

    Raises:
        DamagedLogError: The header is not valid. Later damage is raised when it is reached.

    Example:
        ```python
        with sm.tensorlog.Writer("losses.log", overwrite=True) as writer:
            writer.write({"loss": 2.5})
        for observation in sm.tensorlog.read("losses.log"):
            print(observation.index, observation.features["loss"])
        ```
    """
    path = Path(path)
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is not a regular file. Give the path of the log itself.")
    if not status.st_size:
        return Reader(b"", str(path))
    with path.open("rb") as file:
        return Reader(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), str(path))


class Reader(Iterator[Observation]):
    """An iterator over a tensor log's observations. To read a file, get one from `read`.

    Its attributes `features`, `score` and `advice` are the specs in the log's header.

    Args:
        data: The whole log, as bytes or a memory map.
        name: What errors and warnings call the log.

    Example:
        ```python
        import io

        buffer = io.BytesIO()
        with sm.tensorlog.Writer(buffer) as writer:
            writer.write({"loss": 2.5})
        reader = sm.tensorlog.Reader(buffer.getvalue(), "the buffer")
        assert [spec.name for spec in reader.features] == ["loss"]
        ```
    """

    def __init__(self, data: mmap.mmap | bytes, name: str) -> None:
        self._data = data
        self._name = name
        self._offset = 0
        self._released_bytes = 0
        self._context = ""
        self._counts: dict[str, int] = {}
        try:
            header = self._read_header()
        except EOFError:
            self._stop_at_cut(0)
            header = Header(())
        self.features, self.score, self.advice = header.features, header.score, header.advice

    def __next__(self) -> Observation:
        start = self._offset
        if start < len(self._data):
            self._release_pages()
            try:
                return self._read_observation()
            except EOFError:
                self._stop_at_cut(start)
        raise StopIteration

    def state_before(self, is_later: Callable[[Observation], bool]) -> dict[str, Any]:
        """Read up to an observation, and return the state from which a `Writer` continues there.

        Args:
            is_later: Returns true for the first observation to leave out. Reading also stops where
                the log is damaged or cut off.
        """
        size_bytes, context, counts = self._offset, self._context, dict(self._counts)
        with contextlib.suppress(EOFError, DamagedLogError):
            while not is_later(observation := self._read_observation()):
                size_bytes, context = self._offset, observation.context
                counts[context] = observation.index + 1
                self._release_pages()
        self._offset = len(self._data)
        header = Header(self.features, self.score, self.advice)
        return writer_state(header, context, counts, False, size_bytes if counts else 0)

    def _read_header(self) -> Header:
        line = self._read_line(_HEADER_START)
        try:
            header = Header.from_json(json.loads(line))
        except (ValueError, RecursionError) as error:
            raise self._damage(0, f"the header is not valid. {error}") from error
        specs = [*header.features, *filter(None, [header.score])]
        claimed_bytes = sum(spec.size_bytes for spec in specs)
        if self._offset < len(self._data) < claimed_bytes:
            raise self._damage(
                0,
                f"the header claims {claimed_bytes} bytes for each observation, but the file holds "
                f"{len(self._data)}. The header is wrong, or no observation was written in full.",
            )
        return header

    def _read_observation(self) -> Observation:
        while self._data[self._offset : self._offset + 3] == _CONTEXT_START[:3]:
            self._read_context()
        index = self._counts.get(self._context, 0)
        self._expect(OBSERVATION_LINE % index)
        features = {spec.name: self._read_tensor(spec) for spec in self.features}
        self._expect(b"\n")
        score = None
        if self.score is not None:
            self._expect(OUTCOME_LINE % index)
            score = self._read_tensor(self.score)
            self._expect(b"\n")
        self._counts[self._context] = index + 1
        return Observation(self._context, index, features, score)

    def _read_context(self) -> None:
        start = self._offset
        line = self._read_line(_CONTEXT_START)
        try:
            context = json.loads(line)["context"]
        except (ValueError, RecursionError):
            context = None
        if not isinstance(context, str):
            raise self._damage(start, f"expected a context's name, found {line[:80]!r}.")
        self._context = context

    def _read_line(self, beginning: bytes) -> bytes:
        start = self._offset
        self._expect(beginning)
        self._offset = self._data.find(b"\n", start, start + MOST_LINE_BYTES) + 1
        if not self._offset:
            if len(self._data) - start >= MOST_LINE_BYTES:
                raise self._damage(start, f"a line may take {MOST_LINE_BYTES / 1e6:g} MB at most.")
            raise EOFError
        return self._data[start : self._offset]

    def _read_tensor(self, spec: Spec) -> NDArray[Any]:
        start = self._offset
        self._offset += spec.size_bytes
        if self._offset > len(self._data):
            raise EOFError
        try:
            return np.ndarray(spec.shape, spec.dtype, self._data, start)
        except ValueError as error:
            raise self._damage(0, f"the shape of {spec.name!r} is not valid: {error}.") from error

    def _expect(self, expected: bytes) -> None:
        end = self._offset + len(expected)
        found = self._data[self._offset : end]
        if found != expected:
            if expected.startswith(found):
                raise EOFError
            raise self._damage(self._offset, f"expected {expected!r}, found {found!r}.")
        self._offset = end

    def _release_pages(self) -> None:
        """Release pages already read, to keep memory flat. An array still in use faults them in."""
        behind_bytes = self._offset - self._released_bytes
        if behind_bytes >= _RELEASE_EVERY_BYTES and hasattr(self._data, "madvise"):
            behind_bytes -= behind_bytes % _RELEASE_EVERY_BYTES
            self._data.madvise(mmap.MADV_DONTNEED, self._released_bytes, behind_bytes)
            self._released_bytes += behind_bytes

    def _stop_at_cut(self, whole_bytes: int) -> None:
        self._offset = len(self._data)
        warnings.warn(
            f"{self._name} is cut off: it is whole up to byte {whole_bytes} of {len(self._data)}. "
            f"The {sum(self._counts.values())} observations before that are intact.",
            TruncatedLogWarning,
            stacklevel=3,
        )

    def _damage(self, offset: int, problem: str) -> DamagedLogError:
        self._offset = len(self._data)
        return DamagedLogError(
            f"{self._name} is damaged at byte {offset}, or is not a tensor log: {problem}"
        )
