"""The files in which the Trainer saves a model, with their tensors not yet written."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stepmeter.checkpoint.trainer_state import WeightCheck
from stepmeter.checkpoint.weights import first_difference, local_share
from stepmeter.engine.patches import Patches
from stepmeter.engine.rng import rng_preserved
from stepmeter.transformers._internals import Module, Peft, Safetensors

PACKAGE = import_module("transformers")
TRAINED = "stepmeter_weights.pt"
"""Trained parameters that PEFT's files hold only in a derived form, as in prompt learning."""


class ModelFiles(NamedTuple):
    """What `save_pretrained` would write, by file name."""

    tensors: dict[str, tuple[dict[str, Tensor], Any]]
    """For each safetensors file, its content and metadata."""
    others: dict[str, bytes]
    trained: dict[str, Tensor]

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for tensors, _ in self.tensors.values():
            yield from tensors.items()
        for name, content in self.others.items():
            if name.endswith(".safetensors"):
                yield from safetensors.torch.load(content).items()

    def write(self, folder: Path) -> None:
        for name in (*self.tensors, *self.others):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name, (tensors, metadata) in self.tensors.items():
            safetensors.torch.save_file(tensors, folder / name, metadata)
        for name, content in self.others.items():
            (folder / name).write_bytes(content)
        self.write_trained(folder)

    def write_trained(self, folder: Path) -> None:
        if self.trained:
            torch.save(self.trained, folder / TRAINED)


def is_peft(model: nn.Module) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def record(
    model: Any, device: torch.device, save_model: Callable[[str], None] | None = None
) -> ModelFiles:
    """Run `save_model` or `save_pretrained` now, since they read the live model in many ways."""
    if save_model is None and not is_peft(model) and not isinstance(model, PreTrainedModel):
        return ModelFiles({"model.safetensors": (model.state_dict(), {"format": "pt"})}, {}, {})
    files, patches = ModelFiles({}, {}, {}), Patches()
    # Saving runs a prompt encoder, and CPT's replaces its own weights as it runs.
    encoder = getattr(model, "prompt_encoder", None) if is_peft(model) else None
    before = [(each, each.data) for each in encoder.parameters()] if encoder is not None else []
    # A prompt encoder's dropout would change the RNG state.
    with tempfile.TemporaryDirectory() as folder, rng_preserved(device):

        def keep(path: Path, tensors: dict[str, Tensor], metadata: Any) -> None:
            files.tensors[path.relative_to(folder).as_posix()] = tensors, metadata

        try:
            defer_tensors(Path(folder), patches, keep)
            (save_model or model.save_pretrained)(folder)
        finally:
            patches.undo()
            for parameter, data in before:
                parameter.data = data
        files.others.update(read_folder(Path(folder)))
    if is_peft(model):
        held = {tensor.data_ptr() for _, tensor in files.weights()}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and parameter.data_ptr() not in held:
                files.trained[name] = parameter.detach()
    return files


def defer_tensors(
    folder: Path, patches: Patches, keep: Callable[[Path, dict[str, Tensor], Any], None]
) -> None:
    """In place of writing a safetensors file under `folder`, `keep` is given its content."""

    def defer(save: Callable[..., None], tensors: Any, filename: Any, metadata: Any = None) -> None:
        if (path := Path(filename)).is_relative_to(folder):
            keep(path, dict(tensors), metadata)
        else:
            save(tensors, filename, metadata)

    if "peft" in sys.modules:
        Peft.save_tensors.wrap(sys.modules["peft"], patches, defer)
    Module.save_tensors.wrap(PACKAGE, patches, defer)
    Safetensors.save_tensors.wrap(safetensors, patches, defer)
    Module.bar.wrap(PACKAGE, patches, without_shard_bar)


def load(model: nn.Module, files: ModelFiles, folder: Path) -> None:
    """Copy `folder` into the tensors that a save would write, most of which are the model's."""
    for name, (tensors, _) in files.tensors.items():
        for key, saved in _read(folder / name).items():
            if (
                tensor := local_share(tensors.get(key))
            ) is not None and tensor.shape == saved.shape:
                tensor.copy_(saved)
    load_trained(model, folder)


def load_converted(model: nn.Module, folder: Path) -> None:
    """Load weights that are saved in a different layout from the model's, as MoE experts' are."""
    if isinstance(model, PreTrainedModel):
        with rng_preserved(torch.device("cpu")):
            loaded = type(model).from_pretrained(folder, config=model.config, dtype=model.dtype)
        model.load_state_dict(loaded.state_dict())


def has_other_layout(model: nn.Module, folder: Path) -> bool:
    """Whether `folder` has weight names that the model lacks, so the Trainer would drop them."""
    if not isinstance(model, PreTrainedModel) or getattr(model, "hf_quantizer", None):
        return False
    own = model.state_dict().keys()
    for path in folder.glob("model*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            if not own >= set(file.keys()):
                return True
    return False


def load_trained(model: nn.Module, folder: Path) -> None:
    trained = _read_trained(folder)
    for name, parameter in model.named_parameters():
        if name in trained and trained[name].shape == parameter.shape:
            parameter.data.copy_(trained[name])


def compare(model: nn.Module, files: ModelFiles, folder: Path) -> WeightCheck:
    """Whether `files`, just recorded from the model, have the tensors that are in `folder`."""
    own, trained = model.state_dict(), _read_trained(folder)
    compared, differing = bool(trained), first_difference(trained, own)
    addresses = {tensor.data_ptr() for tensor in own.values() if isinstance(tensor, Tensor)}
    for name, (tensors, _) in files.tensors.items():
        saved = _read(folder / name)
        if not saved.keys().isdisjoint(tensors):
            # Tensors derived from the trained parameters can differ because of dropout.
            for key, tensor in tensors.items() if trained else ():
                if tensor.data_ptr() not in addresses:
                    saved.pop(key, None)
            compared, differing = True, differing or first_difference(saved, tensors)
    return WeightCheck(compared, differing)


def read_folder(folder: Path) -> dict[str, bytes]:
    files = filter(Path.is_file, folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def without_shard_bar(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("desc") == "Writing model shards":
        kwargs["disable"] = True
    return original(*args, **kwargs)


def _read(path: Path) -> dict[str, Tensor]:
    return safetensors.torch.load_file(path) if path.exists() else {}


def _read_trained(folder: Path) -> dict[str, Tensor]:
    path = folder / TRAINED
    return torch.load(path, map_location="cpu", weights_only=True) if path.exists() else {}
