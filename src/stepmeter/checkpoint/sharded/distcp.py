"""A folder in torch.distributed.checkpoint's format, written and read without a collective.

Importing this takes a second, so only a sharded run does.
"""

import io
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    create_default_local_load_plan,
)
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    ReadItem,
    SavePlan,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.storage import WriteResult

from stepmeter.checkpoint.sharded.shards import Shard, local_part, offsets_of


class FolderWriter(DefaultSavePlanner):
    """The steps of torch's `save`. All ranks plan and write, and rank 0 assigns and finishes."""

    def __init__(self, state: dict[str, Any]) -> None:
        # Ranks may differ in a buffer, and rank 0's is the one that other checkpoints hold.
        super().__init__(dedup_save_to_lowest_rank=True)
        self._shards: dict[int, Shard] = {}
        self.set_up_planner(self._unwrapped(state))

    def create_local_plan(self) -> SavePlan:
        plan = super().create_local_plan()
        return replace(plan, items=list(map(self._placed, plan.items)))

    def assign(self, plans: list[SavePlan], folder: Path) -> list[SavePlan]:
        """Give each tensor that several ranks hold to one of them."""
        plans, self._metadata = self.create_global_plan(plans)
        return _storage(folder).prepare_global_plan(plans)

    def write(self, plan: SavePlan, folder: Path) -> list[WriteResult]:
        folder.mkdir(parents=True, exist_ok=True)
        results: list[WriteResult] = _storage(folder).write_data(plan, self).wait()
        return results

    def finish(self, results: list[list[WriteResult]], folder: Path) -> None:
        _storage(folder).finish(self._metadata, results)

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self.state_dict[index.fqn]

    def _unwrapped(self, value: Any) -> Any:
        """Replace each `Shard` with its local tensor, since torch finds tensors by their type."""
        if isinstance(value, Shard):
            self._shards[id(local := value.local.view_as(value.local))] = value
            return local
        if isinstance(value, dict):
            return {key: self._unwrapped(each) for key, each in value.items()}
        return list(map(self._unwrapped, value)) if isinstance(value, list) else value

    def _placed(self, item: WriteItem) -> WriteItem:
        shard = self._shards.get(id(self.state_dict[item.index.fqn]))
        if shard is None or item.tensor_data is None:
            return item
        chunk = ChunkStorageMetadata(torch.Size(shard.offsets), shard.local.shape)
        data = replace(item.tensor_data, chunk=chunk, size=torch.Size(shard.whole_shape))
        index = MetadataIndex(item.index.fqn, chunk.offsets)
        return replace(item, index=index, type=WriteItemType.SHARD, tensor_data=data)


class FolderReader(DefaultLoadPlanner):
    """Reads into host memory. Unlike torch's `load`, it goes by the keys that were saved."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._storage = FileSystemReader(folder)
        self._saved = self._storage.read_metadata()
        self._storage.set_up_storage_reader(self._saved, False)
        self._values: dict[str, Any] = {}

    def read(
        self, place: tuple[Any, ...], layout_of: Callable[[tuple[Any, ...], torch.Size], Any]
    ) -> dict[str, Any]:
        """Return the state that is nested under the keys in `place`.

        `layout_of` is called with each tensor's remaining keys and its shape. If it returns a
        DTensor, only this rank's `Shard` of that tensor is read.
        """
        keys = {
            name: path[len(place) :]
            for name, path in self._saved.planner_data.items()
            if path[: len(place)] == place
        }
        if not keys:
            raise ValueError(f"{self._storage.path} holds no {place[0]}")
        items = [item for name in keys for item in self._plan(name, keys[name], layout_of)]
        self._storage.read_data(LoadPlan(items), self).wait()
        return unflatten_state_dict({name: self._values[name] for name in keys}, keys)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        # The run wrote it itself, and the folder's index is a pickle in any case.
        self._values[read_item.dest_index.fqn] = torch.load(value, "cpu", weights_only=False)

    def lookup_tensor(self, index: MetadataIndex) -> Any:
        return local_part(self._values[index.fqn])

    def _plan(
        self, name: str, keys: tuple[Any, ...], layout_of: Callable[..., Any]
    ) -> list[ReadItem]:
        saved = self._saved.state_dict_metadata[name]
        if not isinstance(saved, TensorStorageMetadata):
            return create_default_local_load_plan({name: None}, self._saved).items
        like = layout_of(keys, saved.size)
        is_sharded = hasattr(like, "device_mesh") and like.shape == saved.size
        shape = local_part(like).shape if is_sharded else saved.size
        offsets = offsets_of(like) if is_sharded else (0,) * len(shape)
        tensor = torch.empty(shape, dtype=saved.properties.dtype, device="cpu")
        self._values[name] = Shard(tensor, offsets, tuple(saved.size)) if is_sharded else tensor
        chunk = ChunkStorageMetadata(torch.Size(offsets), shape)
        return create_read_items_for_chunk_list(name, saved, [chunk])


def files_of(results: list[WriteResult]) -> set[str]:
    return {result.storage_data.relative_path for result in results}


def load_into(state: dict[str, Any], folder: Path) -> None:
    """Fill the tensors of `state` in place, and replace its other values. Call it on all ranks."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            load(state, storage_reader=FileSystemReader(folder))
        except CheckpointException as error:
            # `CheckpointException` is not an `Exception`, and its text is every rank's traceback.
            cause = next(iter(error.failures.values()))[0]
            raise ValueError(f"Could not load {folder}: {cause}") from None


def _storage(folder: Path) -> FileSystemWriter:
    # Copying ahead would call CUDA.
    return FileSystemWriter(folder, per_thread_copy_ahead=0)
