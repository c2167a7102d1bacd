"""This rank's part of a checkpoint, captured without a collective and not yet written."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepmeter.engine.layer_hooks import plain_name


class Shard(NamedTuple):
    """A DTensor without its device mesh, so that a snapshot copies it like any tensor."""

    local: Tensor
    offsets: tuple[int, ...]
    whole_shape: tuple[int, ...]


@dataclass
class Shards:
    """Paths are relative to the checkpoint's folder."""

    distributed: dict[str, Any] = field(default_factory=dict)
    """For each folder of torch.distributed.checkpoint, the state that all ranks write there."""
    files: dict[str, Callable[[Path], object]] = field(default_factory=dict)
    """For each file that this rank writes alone, a picklable function that writes it."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    """The model's tensors among those, if they can be told by name."""

    def add_distributed(
        self, folder: str, state: Mapping[str, Any], weights: Mapping[str, Any] | None = None
    ) -> None:
        with torch.no_grad():
            self.distributed[folder] = _localized(state)
            self.weights |= {name: local_part(value) for name, value in (weights or {}).items()}

    def defer(self, folder: Path, path: str | Path, write: Callable[[Path], object]) -> None:
        """Stand in for a write under `folder`. The trainer may still look for the file."""
        Path(path).touch()
        self.files[Path(path).relative_to(folder).as_posix()] = write

    def add_folder(self, folder: Path) -> None:
        """Take the files that the trainer has left in `folder`, deferred or not."""
        deferred, self.files = self.files, {}
        for path in filter(Path.is_file, folder.rglob("*")):
            name = path.relative_to(folder).as_posix()
            self.files[name] = deferred.get(name) or partial(
                _write_bytes, path.read_bytes(), path.stat().st_mode
            )


def model_state(model: nn.Module) -> dict[str, Any]:
    """As torch's `get_model_state_dict`, which takes longer than a copy of a small shard."""
    state = model.state_dict(keep_vars=True)
    return {saved_name(model, name): value for name, value in state.items()}


def optimizer_state(optimizer: Optimizer, weights: Mapping[str, Any]) -> dict[str, Any]:
    """As torch's `get_optimizer_state_dict`, which would step an optimizer that has no state.

    `weights` is the `model_state`.
    """
    # A tied weight goes by its first name.
    names = {id(weight): name for name, weight in reversed(list(weights.items()))}
    saved, groups, state, unused = optimizer.state_dict(), [], {}, []
    for live, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        if not all(id(weight) in names for weight in live["params"]):
            raise ValueError("A sharded model's optimizer can hold only that model's parameters.")
        groups.append(group | {"params": [names[id(weight)] for weight in live["params"]]})
        for weight, index in zip(live["params"], group["params"], strict=True):
            if index in saved["state"]:
                state[names[id(weight)]] = saved["state"][index]
            elif weight.requires_grad:
                unused.append(weight)
    # The trainers' loaders ask for a state of every parameter, also of one without an update yet.
    example = next(iter(state.values()), None) if state or not unused else _trial_state(optimizer)
    for weight in unused if example else ():
        state[names[id(weight)]] = dict(_blank(example or {}, weight))
    return {"state": state, "param_groups": groups}


def _trial_state(optimizer: Optimizer) -> dict[str, Any]:
    """What the optimizer would keep for a parameter. The copy has none of its hooks."""
    trial, group = copy.copy(optimizer), next(g for g in optimizer.param_groups if g["params"])
    weight = nn.Parameter(torch.zeros(2, 2, device=group["params"][0].device))
    weight.grad = torch.zeros_like(weight)
    trial.state, trial.param_groups = defaultdict(dict), [group | {"params": [weight]}]
    trial.step()
    state: dict[str, Any] = trial.state[weight]
    return state


def _blank(example: Mapping[str, Any], weight: Tensor) -> Iterator[tuple[str, Any]]:
    for name, value in example.items():
        if isinstance(value, Tensor):
            yield name, torch.zeros_like(weight if value.ndim else value)
        else:
            yield name, type(value)()


_known_names: WeakKeyDictionary[nn.Module, dict[str, str]] = WeakKeyDictionary()


def saved_name(model: nn.Module, name: str) -> str:
    """The name that torch's loader asks for, which leaves out most wrappers."""
    known = _known_names.setdefault(model, {})
    if name not in known:
        from torch.distributed.checkpoint.state_dict import _get_fqns

        try:
            (known[name],) = _get_fqns(model, name)
        except AttributeError:
            # A hook has made the name up.
            known[name] = plain_name(name)
    return known[name]


def _localized(value: Any) -> Any:
    if isinstance(value, Tensor):
        if not hasattr(value, "device_mesh"):
            return local_part(value)
        return Shard(local_part(value), offsets_of(value), tuple(value.shape))
    if isinstance(value, dict):
        return {key: _localized(each) for key, each in value.items()}
    return list(map(_localized, value)) if isinstance(value, list) else value


def local_part(value: Any) -> Any:
    """What this rank holds of a tensor, in the same memory."""
    if isinstance(value, Shard):
        return value.local
    value = value.to_local() if hasattr(value, "device_mesh") else value
    return value.detach() if isinstance(value, nn.Parameter) else value


_known_offsets: dict[object, tuple[int, ...]] = {}


def offsets_of(tensor: Any) -> tuple[int, ...]:
    """They take torch about 50 µs to find, and most tensors share a few layouts."""
    mesh = tensor.device_mesh
    key = tensor.shape, tensor.placements, mesh.shape, tuple(mesh.get_coordinate() or ())
    if (offsets := _known_offsets.get(key)) is None:
        (chunk,) = tensor.__create_chunk_list__()
        offsets = _known_offsets[key] = tuple(chunk.offsets)
    return offsets


def _write_bytes(content: bytes, mode: int, path: Path) -> None:
    path.write_bytes(content)
    if mode & 0o111:
        path.chmod(mode)
