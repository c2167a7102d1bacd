"""Writes the files of a Trainer's checkpoint from a copy of its state."""

import random
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.trainer_callback import ExportableState

from stepmeter.engine.ranks import Ranks
from stepmeter.transformers import _internals, model_files, shards
from stepmeter.transformers._internals import SaveMethods
from stepmeter.transformers.subclass_files import added_files


class Files:
    """Gathers in the training thread what the Trainer would write."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        self._constant_files: dict[str, bytes] | None = None
        self.is_sharding: bool = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        self.own_writer_reason = self._own_writer_reason()
        """Why the Trainer must write the checkpoint itself, or `None` if `write` can do it."""
        self._save_checkpoint, self._save_model = (
            method.get(trainer) if _internals.overrides(trainer, method) else None
            for method in (SaveMethods.checkpoint, SaveMethods.weights)
        )

    def record_model(self) -> model_files.ModelFiles:
        save_model = None if self.own_writer_reason or self.is_sharding else self._save_model
        return model_files.record(self.model, self._trainer.args.device, save_model)

    def capture(self, ranks: Ranks) -> dict[str, Any]:
        trainer = self._trainer
        trainer.store_flos()
        added = added_files(trainer, self._save_checkpoint) if self._save_checkpoint else {}
        generators, added_by_rank = zip(*ranks.gather((self._rng_state(), added)), strict=True)
        if not trainer.args.should_save:
            return {}
        if self._constant_files is None:
            self._constant_files = {} if self._save_model else self._read_constant_files()
        self._export_callbacks()
        scaler = trainer.accelerator.scaler
        files = {
            "optimizer.pt": trainer.optimizer.state_dict(),
            "scheduler.pt": trainer.lr_scheduler.state_dict(),
            **({} if scaler is None else {"scaler.pt": scaler.state_dict()}),
        }
        for rank, state in enumerate(generators):
            files[f"rng_state_{rank}.pth" if len(generators) > 1 else "rng_state.pth"] = state
        model = self.record_model()
        for others in (self._constant_files, *added_by_rank):
            model.others.update(others)
        return {
            "model": model,
            "files": {} if trainer.args.save_only_model else files,
            "trainer_state": trainer.state,
        }

    @staticmethod
    def write(state: Mapping[str, Any], path: Path) -> None:
        """Write the files.

        It reads nothing but `state`, since training may be running meanwhile.
        """
        state["model"].write(path)
        for name, value in state["files"].items():
            torch.save(value, path / name)
        state["trainer_state"].save_to_json(str(path / "trainer_state.json"))

    def _own_writer_reason(self) -> str | None:
        trainer, model, args = self._trainer, self.model, self._trainer.args
        is_peft = model_files.is_peft(model)
        is_pretrained = is_peft or isinstance(model, PreTrainedModel)
        home = model.save_pretrained.__module__ if is_pretrained else "transformers"
        offloaded = {"cpu", "disk"} & {*map(str, getattr(model, "hf_device_map", {}).values())}
        overridden = _internals.users_save_method(trainer)
        if self.is_sharding and (reason := shards.why_saves_block(trainer)):
            return reason
        reasons = {
            "the model is sharded": not self.is_sharding
            and any(hasattr(parameter, "full_tensor") for parameter in model.parameters()),
            f"{type(trainer).__name__} overrides {overridden}": overridden,
            f"{type(model).__name__} overrides save_pretrained": home.partition(".")[0]
            not in ("transformers", "peft"),
            "push_to_hub uploads each checkpoint": args.push_to_hub,
            "save_safetensors is off": not getattr(args, "save_safetensors", True),
            f"the model is on a device of type {args.device.type}": args.device.type
            not in ("cpu", "cuda", "mps"),
            "part of the model is offloaded": args.device.type != "cpu" and offloaded,
            "the model is quantized": getattr(model, "hf_quantizer", None) and not is_peft,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _read_constant_files(self) -> dict[str, bytes]:
        """The bytes of the tokenizer's files and `training_args.bin`, which do not change.

        They are made once and in the training thread, because a tokenizer in use cannot be saved.
        """
        trainer = self._trainer
        processor = trainer.processing_class
        if processor is None:
            processor = getattr(trainer.data_collator, "tokenizer", None)
        with tempfile.TemporaryDirectory() as name:
            if processor is not None:
                processor.save_pretrained(name)
            torch.save(trainer.args, Path(name) / "training_args.bin")
            return model_files.read_folder(Path(name))

    def _export_callbacks(self) -> None:
        trainer, states = self._trainer, defaultdict(list)
        for callback in [*trainer.callback_handler.callbacks, trainer.control]:
            if isinstance(callback, ExportableState):
                states[type(callback).__name__].append(callback.state())
        for name, found in states.items():
            trainer.state.stateful_callbacks[name] = found if len(found) > 1 else found[0]

    def _rng_state(self) -> dict[str, Any]:
        """The RNG state, in the format that the Trainer loads."""
        state = {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "cpu": torch.get_rng_state(),
        }
        if self._trainer.args.device.type == "cuda":
            distributed = self._trainer.args.parallel_mode.value == "distributed"
            state["cuda"] = (
                torch.cuda.get_rng_state_all if distributed else torch.cuda.get_rng_state
            )()
        return state
