"""Writes a tensor log. An observation is checked in full before any byte of it is written."""

import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from stepmeter.tensorlog.arrays import conform, infer_spec, split_rows
from stepmeter.tensorlog.file import open_log
from stepmeter.tensorlog.format import (
    OBSERVATION_LINE,
    OUTCOME_LINE,
    Header,
    Spec,
    json_line,
    writer_state,
)

# Below this, one joined write is cheaper than a write for each tensor.
_JOIN_LIMIT_BYTES = 64 * 1024


class BinaryOutput(Protocol):
    """Anything that takes bytes through `write`."""

    def write(self, data: Any, /) -> object: ...


class Writer:
    """Write a tensor log, one observation at a time.

    Args:
        target: A path, or a binary file object. The writer never closes a file object.
        features: A `Spec` for each tensor of an observation. By default they are taken from the
            first observation.
        score: The `Spec` of the reward. By default it is taken from the first observation, if that
            has a score.
        advice: A spec that is only stored in the header, for LLVM's tools.
        state: The result of an earlier writer's `state_dict`, to continue its log from there.
        overwrite: Whether to discard what the file already holds, apart from what `state` covers.
            Otherwise such a file is an error.

    Example:
        ```python
        with sm.tensorlog.Writer("rewards.log", overwrite=True) as writer:
            writer.write({"state": [0.5, 1.5], "action": 1}, score=0.25, context="train")
        ```
    """

    def __init__(
        self,
        target: str | os.PathLike[str] | BinaryOutput,
        features: Iterable[Spec] | None = None,
        *,
        score: Spec | None = None,
        advice: Spec | None = None,
        state: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ) -> None:
        is_path = isinstance(target, str | os.PathLike)
        if isinstance(target, io.TextIOBase) or not (is_path or hasattr(target, "write")):
            raise ValueError(f"target must be a path or a file opened with 'wb', got {target!r}.")
        self._target = target
        self._overwrite = overwrite
        self._file: Any = None
        self._closed = False
        self._torn = False
        self._header = Header(tuple(features or ()), score, advice)
        self._infer_features = features is None
        self._size_bytes = 0
        self._context = ""
        self._counts: dict[str, int] = {}
        self._awaiting_reward = False
        if state is not None and state["size_bytes"]:
            self._restore(state)

    def write(
        self, features: Mapping[str, Any], score: Any = None, *, context: str | None = None
    ) -> None:
        """Append one observation.

        Args:
            features: The tensors, arrays or numbers, by name.
            score: The reward. In a log with scores, you can leave it out and call `reward` later.
                If you do neither, it is 0.
            context: The named stream to append to, such as `"train"`. The default is that of the
                last observation.
        """
        if not isinstance(features, Mapping):
            raise ValueError(f"features must map names to tensors, got a {type(features)}.")
        header = self._header if self._size_bytes else self._infer_header(features, score)
        arrays = _conform_features(header, features)

        lines = self._zero_outcome() if self._size_bytes else json_line(header.to_json())
        if context is None:
            context = self._context
        elif not isinstance(context, str):
            raise ValueError(f"context must be a string, such as 'train', got {context!r}.")
        elif context != self._context:
            lines += json_line({"context": context})
        index = self._counts.get(context, 0)
        ending = b"\n" if score is None else b"\n" + _outcome(header, index, score)

        self._append(lines + OBSERVATION_LINE % index, arrays, ending)
        self._header, self._context, self._counts[context] = header, context, index + 1
        self._awaiting_reward = score is None and header.score is not None

    def write_rows(self, features: Mapping[str, Any], *, context: str | None = None) -> None:
        """Append one observation for each row of the features.

        Args:
            features: Tensors or arrays with the same number of rows, by name. A scalar is repeated
                in every observation.
            context: The named stream to append to, as in `write`.
        """
        arrays, count = split_rows(features)
        for row in range(count):
            self.write({name: array[row, ...] for name, array in arrays.items()}, context=context)
            row_bytes = sum(spec.size_bytes for spec in self._header.features)
            if count > 1 and self._header.score is None and 0 < row_bytes < _JOIN_LIMIT_BYTES:
                # The first row has passed the checks for all of them.
                self._append_rows({name: array[1:] for name, array in arrays.items()}, count - 1)
                break

    def reward(self, score: Any) -> None:
        """Give the last observation its score, for a reward that is known only afterwards.

        Args:
            score: The reward.
        """
        if not self._awaiting_reward:
            raise ValueError(
                "No observation is waiting for a reward. Start the log with "
                "score=Spec('reward', 'float'), and call reward once after a write without a score."
            )
        self._append(_outcome(self._header, self._counts[self._context] - 1, score))
        self._awaiting_reward = False

    def state_dict(self) -> dict[str, Any]:
        """Flush, and return the JSON-safe state from which another writer can continue."""
        self.flush()
        return writer_state(
            self._header, self._context, self._counts, self._awaiting_reward, self._size_bytes
        )

    def flush(self) -> None:
        """Flush what has been written so far to the file."""
        if not self._closed and hasattr(self._file, "flush"):
            self._file.flush()

    def close(self) -> None:
        """Finish the log. Leaving a `with` block calls this."""
        if self._closed:
            return
        try:
            if not self._torn:
                known = self._size_bytes or self._infer_features
                self._append(self._zero_outcome() if known else json_line(self._header.to_json()))
                self._awaiting_reward = False
                self.flush()
        finally:
            self._closed = True
            if self._file is not None and self._file is not self._target:
                self._file.close()

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _restore(self, state: Mapping[str, Any]) -> None:
        given, saved = self._header, Header.from_json(state["header"])
        for field in ("features", "score", "advice"):
            if (specs := getattr(given, field)) and specs != getattr(saved, field):
                raise ValueError(
                    f"The log has {field}={getattr(saved, field)}, so it cannot be continued "
                    f"with {specs}. Use the same specs, or start a new log."
                )
        self._header = saved
        self._context = state["context"]
        self._counts = dict(state["counts"])
        self._awaiting_reward = state["awaiting_reward"]
        self._size_bytes = state["size_bytes"]

    def _infer_header(self, features: Mapping[str, Any], score: Any) -> Header:
        specs, score_spec = self._header.features, self._header.score
        if self._infer_features:
            specs = tuple(infer_spec(name, value) for name, value in features.items())
        if score_spec is None and score is not None:
            # A first reward of 0 or 1 does not mean that all of them will be whole numbers.
            score_spec = infer_spec("reward", float(score) if isinstance(score, int) else score)
        return Header(specs, score_spec, self._header.advice)

    def _zero_outcome(self) -> bytes:
        if not self._awaiting_reward or self._header.score is None:
            return b""
        index = self._counts[self._context] - 1
        return OUTCOME_LINE % index + bytes(self._header.score.size_bytes) + b"\n"

    def _append_rows(self, arrays: Mapping[str, Any], count: int) -> None:
        columns = [
            np.ascontiguousarray(arrays[spec.name], spec.dtype).reshape(count, -1).view(np.uint8)
            for spec in self._header.features
        ]
        table = np.concatenate(columns, axis=1)
        first_index = self._counts[self._context]
        rows = enumerate(table.view(f"V{table.shape[1]}")[:, 0].tolist(), first_index)
        self._append(b"".join([OBSERVATION_LINE % index + row + b"\n" for index, row in rows]))
        self._counts[self._context] += count

    def _append(self, start: bytes, arrays: Iterable[Any] = (), ending: bytes = b"") -> None:
        if self._closed or self._torn:
            reason = "is closed" if self._closed else "ends in a write that failed part way"
            raise ValueError(f"This tensor log {reason}. Start a new Writer.")
        self._open()
        size_bytes = len(start) + len(ending)
        for array in arrays:
            size_bytes += array.nbytes
        self._torn = True
        if size_bytes < _JOIN_LIMIT_BYTES:
            self._write_all(b"".join((start, *arrays, ending)))
        else:
            self._write_all(start)
            for array in arrays:
                self._write_all(array.reshape(-1).data.cast("B") if array.size else b"")
            self._write_all(ending)
        self._torn = False
        self._size_bytes += size_bytes

    def _write_all(self, data: bytes | memoryview) -> None:
        written = self._file.write(data)
        while written != len(data) and isinstance(self._file, io.RawIOBase):
            data = data[written:]  # An unbuffered file may take only part of what it is given.
            written = self._file.write(data)

    def _open(self) -> None:
        if self._file is not None:
            return
        if isinstance(self._target, str | os.PathLike):
            self._file = open_log(Path(self._target), self._size_bytes, self._overwrite)
        else:
            self._file = self._target


def _conform_features(header: Header, features: Mapping[str, Any]) -> list[Any]:
    specs = header.features
    arrays = [conform(spec, features[spec.name]) for spec in specs if spec.name in features]
    if not len(arrays) == len(specs) == len(features):
        names = [spec.name for spec in specs]
        problems = [f"{name!r} is missing" for name in names if name not in features]
        problems += [f"{name!r} is not in this log" for name in features if name not in names]
        raise ValueError(f"Feature {', '.join(problems)}. Each observation needs exactly {names}.")
    return arrays


def _outcome(header: Header, index: int, score: Any) -> bytes:
    if header.score is None:
        raise ValueError(
            "This log has no score. Start it with score=Spec('reward', 'float') to write one."
        )
    return OUTCOME_LINE % index + conform(header.score, score).tobytes() + b"\n"
