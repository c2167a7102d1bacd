"""A hand-written loop's state in a checkpoint."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stepmeter.checkpoint.data_order import DataOrder, say_inexact
from stepmeter.checkpoint.in_place import load_optimizers
from stepmeter.checkpoint.portable import save_loadable
from stepmeter.checkpoint.sharded import loading
from stepmeter.checkpoint.sharded.shards import Shards
from stepmeter.checkpoint.trainer_state import Loaded, SaveSettings, TrainerState, WeightCheck
from stepmeter.checkpoint.weights import first_difference
from stepmeter.engine.plan import Plan
from stepmeter.engine.run import Run
from stepmeter.loop import shards
from stepmeter.loop.plan import LoopSettings, hides_gradients
from stepmeter.store import layout


class LoopState(TrainerState):
    """A loop has no format of its own, so this also does what a trainer's loading would."""

    def __init__(self, loop: LoopSettings, plan: Plan, loader: Iterable[Any]) -> None:
        if type(loop.model).__name__ == "DeepSpeedEngine":
            raise TypeError("Loop cannot save a DeepSpeed engine. Use its own save_checkpoint.")
        self._loop = loop
        self._plan = plan
        self._root = shards.root_of(loop.model)
        self.order = DataOrder(lambda: ([loader], []))
        (self.place,) = self.order.follow([loader])
        self._ranks: list[dict[str, Any]] | None = None
        # Gathering FSDP1's shards has already made a copy on the host.
        gathers = hides_gradients(loop.model)
        self.settings = SaveSettings(
            writes=plan.rank == 0,
            in_shards=plan.sharded and not gathers,
            wait_reason="FSDP1 gathers the whole model" if gathers else None,
        )

    def load(self) -> Mapping[str, Any] | None:
        """Load the checkpoint to resume into the loop's objects, and return the run's state."""
        loop = self._loop
        if loop.resume is None:
            return None
        saved = _read(loop.resume)
        plan, kept = self._plan, saved.get("keep", {})
        count = saved["optimizer_count"] if loop.resume.is_dir() else len(saved["optimizers"])
        if count != len(plan.optimizers) or kept.keys() != loop.keep.keys():
            raise ValueError(
                f"{loop.resume} holds {count} optimizer(s) and keeps "
                f"{sorted(kept)}, but this Loop has {len(plan.optimizers)} and keeps "
                f"{sorted(loop.keep)}. Pass the same objects as when it was saved."
            )
        if loop.resume.is_dir():
            shards.load(loop.resume, self._root, plan.optimizers)
        else:
            self._load_whole(saved)
        if plan.scaler is not None and saved.get("scaler"):
            plan.scaler.load_state_dict(saved["scaler"])
        for name, value in loop.keep.items():
            value.load_state_dict(kept[name])
        self._ranks = saved.get("ranks")
        return saved.get("stepmeter")

    def restore(self, run: Run) -> None:
        if run.plan.checkpoint and run.plan.scheduler and not self._loop.keep:
            say_inexact(run, 'its scheduler was not saved. Pass Loop(keep={"scheduler": ...})')
        self.order.load(run, self._ranks)
        self.order.resume_between_epochs(run)

    def iterate(self, run: Run) -> tuple[Iterator[Any], int]:
        """An epoch's remaining batches, and the number that came before them."""
        if self.order.resumed is not None:
            self.order.replay(run)
        else:
            self.place.begin()
            self.place.track(iter(self.place.loader))
        return self.place, self.place.fetched

    def capture(self, run: Run) -> Mapping[str, Any]:
        loop, plan = self._loop, self._plan
        if plan.sharded:
            api, options = _whole_state_api(cpu_offload=True)
            optimizers = [
                api.get_optimizer_state_dict(loop.model, optimizer, options=options)
                for optimizer in plan.optimizers
            ]
        else:
            for optimizer in plan.optimizers:
                if hasattr(optimizer, "consolidate_state_dict"):
                    optimizer.consolidate_state_dict()
            optimizers = [each.state_dict() for each in plan.optimizers if self.settings.writes]
        return {"model": self._weights(), "optimizers": optimizers, **self._unsharded(run)}

    def capture_shards(self, run: Run) -> Shards:
        optimizers = self._plan.optimizers
        part = shards.capture(self._root, optimizers)
        others = {"optimizer_count": len(optimizers), **self._unsharded(run)}
        if self.settings.writes:
            part.files[layout.UNSHARDED_STATE] = partial(save_loadable, others)
        return part

    def write(self, state: Mapping[str, Any], path: Path) -> None:
        save_loadable(state, path)

    def weights_in(self, state: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        weights: Mapping[str, Any] = state["model"]
        return weights.items()

    def load_weights(self, run: Run, path: Path) -> WeightCheck:
        if path.is_dir():
            return WeightCheck(True, loading.load_model(path, "model", self._root))
        self._load_model(_read(path, mmap=True)["model"])
        # Read again, since loading a sharded model changes the dict.
        saved, loaded = _read(path, mmap=True)["model"], self._weights()
        return WeightCheck(True, first_difference(saved, loaded) if loaded else None)

    def load_training_state(self, run: Run, path: Path) -> Loaded:
        differing, saved = self.load_weights(run, path).differing, _read(path, mmap=True)
        plan, scaler = run.plan, saved["scaler"]
        if path.is_dir():
            places = [("optimizers", index) for index in range(saved["optimizer_count"])]
            differing = differing or loading.load_optimizers(path, places, self._root, plan, scaler)
        else:
            differing = differing or load_optimizers(plan, saved["optimizers"], scaler)
        return Loaded(saved["stepmeter"]["totals"], differing)

    def _unsharded(self, run: Run) -> dict[str, Any]:
        scaler = self._plan.scaler
        return {
            "step": run.step,
            "scaler": None if scaler is None else scaler.state_dict(),
            "keep": {name: value.state_dict() for name, value in self._loop.keep.items()},
            "ranks": self.order.gather(run),
            "stepmeter": run.state_dict(),
        }

    def _load_whole(self, saved: Mapping[str, Any]) -> None:
        self._load_model(saved["model"])
        for optimizer, state in zip(self._plan.optimizers, saved["optimizers"], strict=True):
            if self._plan.sharded:
                api, options = _whole_state_api()
                named = shards.by_name(state, self._loop.model, optimizer)
                api.set_optimizer_state_dict(self._loop.model, optimizer, named, options=options)
            else:
                optimizer.load_state_dict(state)

    def _weights(self) -> Mapping[str, Any]:
        """Whole tensors, which a sharded model gives on rank 0 alone."""
        if not self._plan.sharded:
            return _unwrapped(self._loop.model).state_dict()
        api, options = _whole_state_api(cpu_offload=True)
        weights: Mapping[str, Any] = api.get_model_state_dict(self._loop.model, options=options)
        return weights

    def _load_model(self, weights: dict[str, Any]) -> None:
        if self._plan.sharded:
            api, options = _whole_state_api()
            api.set_model_state_dict(self._loop.model, weights, options=options)
        else:
            _unwrapped(self._loop.model).load_state_dict(weights)


def _read(path: Path, mmap: bool = False) -> dict[str, Any]:
    file = path / layout.UNSHARDED_STATE if path.is_dir() else path
    if path.is_dir() and not file.exists():
        raise IsADirectoryError(
            f"resume takes a checkpoint. Pass resume=sm.latest_checkpoint({str(path)!r})."
        )
    saved = torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    keys = {"optimizer_count"} if path.is_dir() else {"model", "optimizers"}
    if not isinstance(saved, dict) or not keys <= saved.keys():
        raise ValueError(
            f'{path} is not a checkpoint of a Loop, which is a dict with "model" and "optimizers". '
            "To start from other weights, load them into the model and leave resume out."
        )
    return saved


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers whose prefixes would keep the weights from loading in a plain model."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def _whole_state_api(cpu_offload: bool = False) -> tuple[Any, Any]:
    # Slow to import, and needed for sharded models only.
    from torch.distributed.checkpoint import state_dict

    return state_dict, state_dict.StateDictOptions(full_state_dict=True, cpu_offload=cpu_offload)
