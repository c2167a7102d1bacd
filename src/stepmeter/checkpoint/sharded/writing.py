"""Has every rank write its part into one staging folder, which rank 0 then commits.

Rank 0 asks, and each rank's `Part` answers. A file that rank 0 does not see, because the nodes
share no disk, is sent to it.
"""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from stepmeter.checkpoint.device_copy import StateChangedError
from stepmeter.checkpoint.finite_check import FiniteCheck
from stepmeter.checkpoint.sharded.channel import PIECE_BYTES, Channel
from stepmeter.checkpoint.sharded.distcp import FolderWriter, files_of
from stepmeter.checkpoint.sharded.shards import Shards
from stepmeter.engine.run import Run
from stepmeter.store.files import replace_file

_READ_BYTES = 4 * PIECE_BYTES


class ShardWriter:
    """Create it on all ranks. Its methods may run in another thread, and touch no live object."""

    def __init__(self, run: Run, finite: FiniteCheck) -> None:
        self._channel = Channel(run.ranks)
        self._finite = finite
        self._own_dir = None if run.ranks.on_first(lambda: run.dir) == run.dir else run.dir

    def close(self) -> None:
        self._channel.close()

    @contextlib.contextmanager
    def leading(self, get_shards: Callable[[], Shards]) -> Iterator["Coordinator"]:
        """Enter it on rank 0 while the other ranks are in `follow`. They return when it exits."""
        channel = self._channel
        channel.begin()
        try:
            yield Coordinator(channel, Part(get_shards, self._finite, None))
        finally:
            for rank in range(1, channel.world_size):
                channel.send(rank, None)

    def follow(self, get_shards: Callable[[], Shards]) -> None:
        channel, part = self._channel, Part(get_shards, self._finite, self._own_dir)
        channel.begin()
        while (request := channel.receive(0)) is not None:
            method, arguments = request
            try:
                answer = method(part, *arguments)
            except StateChangedError:
                answer = StateChangedError()
            except Exception as error:
                answer = OSError(f"on rank {channel.rank}, {type(error).__name__}: {error}")
            channel.send(0, answer)
        # Clean up only now, or rank 0 could commit a folder that this rank has emptied.
        part.clear()


class Part:
    """One rank's work in one save."""

    def __init__(
        self, get_shards: Callable[[], Shards], finite: FiniteCheck, own_dir: Path | None
    ) -> None:
        """`own_dir` is this rank's run directory, if that has another path than rank 0's."""
        self._get_shards = get_shards
        self._finite = finite
        self._own_dir = own_dir
        self._staged: Path | None = None
        self._is_apart = False

    def check(self) -> str | None:
        self._shards = self._get_shards()
        return self._finite.first_non_finite(self._shards.weights.items())

    def plan(self) -> dict[str, Any]:
        distributed = self._shards.distributed
        self.folders = {name: FolderWriter(state) for name, state in distributed.items()}
        return {name: folder.create_local_plan() for name, folder in self.folders.items()}

    def write(self, staged: Path, plans: dict[str, Any]) -> tuple[dict[str, Any], list[Path]]:
        """Returns each folder's results, and all the files written."""
        if self._own_dir is not None:
            staged = self._own_dir.joinpath(*staged.parts[-2:])
        self._staged = staged
        results = {
            name: each.write(plans[name], staged / name) for name, each in self.folders.items()
        }
        written = [Path(name, file) for name in results for file in files_of(results[name])]
        for name, write in self._shards.files.items():
            (path := staged / name).parent.mkdir(parents=True, exist_ok=True)
            write(path)
            # Rank 0's sync does not reach another node's page cache.
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        return results, [*written, *map(Path, self._shards.files)]

    def read(self, name: Path, offset: int) -> bytes:
        assert self._staged is not None
        self._is_apart = True
        with (self._staged / name).open("rb") as file:
            file.seek(offset)
            return file.read(_READ_BYTES)

    def clear(self) -> None:
        if self._staged is not None:
            hidden = self._staged.parent
            # Also remove what a killed run left on this node's disk, which no launch cleans up.
            for each in hidden.parent.glob(".checkpoint-*.tmp") if self._is_apart else [hidden]:
                shutil.rmtree(each, ignore_errors=True)


class Coordinator:
    """Rank 0's side of one save."""

    def __init__(self, channel: Channel, part: Part) -> None:
        self._channel = channel
        self._part = part

    def first_non_finite(self) -> str | None:
        return next(filter(None, self._ask_all(Part.check)), None)

    def write(self, staged: Path) -> None:
        plans, folders = self._ask_all(Part.plan), self._part.folders
        for name, folder in folders.items():
            assigned = folder.assign([each[name] for each in plans], staged / name)
            for each, plan in zip(plans, assigned, strict=True):
                each[name] = plan
        answers = self._ask_all(Part.write, lambda rank: (staged, plans[rank]))
        for rank, (_, files) in enumerate(answers):
            for name in files:
                if not (staged / name).exists():
                    self._fetch(rank, name, staged / name)
        for name, folder in folders.items():
            folder.finish([results[name] for results, _ in answers], staged / name)

    def _ask_all(
        self, method: Callable[..., Any], arguments: Callable[[int], tuple[Any, ...]] = lambda _: ()
    ) -> list[Any]:
        others = range(1, self._channel.world_size)
        for rank in others:
            self._channel.send(rank, (method, arguments(rank)))
        return [method(self._part, *arguments(0)), *map(self._answer, others)]

    def _fetch(self, rank: int, name: Path, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_file(path) as file:
            while True:
                self._channel.send(rank, (Part.read, (name, file.tell())))
                if file.write(self._answer(rank)) < _READ_BYTES:
                    return

    def _answer(self, rank: int) -> Any:
        if isinstance(answer := self._channel.receive(rank), Exception):
            raise answer
        return answer
