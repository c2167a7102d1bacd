"""A folder in torch.distributed.checkpoint's format, written in steps that need no collective.

Importing this takes a second, so only a sharded run does.
"""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.storage import WriteResult

from stepmeter.checkpoint.sharded.shards import Shard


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
        """torch finds the tensors of a nested state by their type."""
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


def files_of(results: list[WriteResult]) -> set[str]:
    return {result.storage_data.relative_path for result in results}


def load_into(state: dict[str, Any], folder: Path) -> None:
    """Fill the tensors of `state` in place, and replace its other values. Call it on all ranks."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            load(state, storage_reader=FileSystemReader(folder))
        except CheckpointException as error:
            # That is no `Exception`, and its text is every rank's traceback.
            cause = next(iter(error.failures.values()))[0]
            raise ValueError(f"Could not load {folder}: {cause}") from None


def _storage(folder: Path) -> FileSystemWriter:
    # Copying ahead would call CUDA.
    return FileSystemWriter(folder, per_thread_copy_ahead=0)
