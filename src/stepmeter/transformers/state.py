"""The Trainer's state in a checkpoint, which `Checkpoint` saves in place of the Trainer."""

import contextlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from stepmeter.checkpoint.data_order import say_inexact
from stepmeter.checkpoint.in_place import load_optimizers
from stepmeter.checkpoint.portable import save_loadable
from stepmeter.checkpoint.retention import Saved
from stepmeter.checkpoint.sharded.shards import Shards
from stepmeter.checkpoint.trainer_state import Kept, Loaded, SaveSettings, TrainerState, WeightCheck
from stepmeter.checkpoint.weights import digest, local_weights
from stepmeter.engine.patches import Patches
from stepmeter.engine.plan import Plan
from stepmeter.engine.run import Run
from stepmeter.records.improvement import Mode
from stepmeter.store import commit
from stepmeter.transformers import _internals, model_files, shards
from stepmeter.transformers._internals import Lasting, Loop, Module, Saving
from stepmeter.transformers.files import Files
from stepmeter.transformers.optimizer_loading import (
    read_optimizer,
    why_no_rollback,
    why_state_is_unsaved,
)
from stepmeter.transformers.plan import STATE_KEY, trial_folder
from stepmeter.transformers.position import FILE as POSITION_FILE
from stepmeter.transformers.position import Position
from stepmeter.transformers.subclass_files import redirected

_BY_CHECKPOINT = "by_checkpoint"


class TransformersState(TrainerState):
    """Gives the Trainer's own files, and the place in the data beside them."""

    def __init__(self, trainer: Any, plan: Plan, patches: Patches) -> None:
        self._trainer = trainer
        self._files = Files(trainer)
        self.settings = _settings(trainer, self._files)
        # A Trainer that saves over one of our folders leaves our files in it.
        is_ours = plan.state and plan.state.get(_BY_CHECKPOINT, True)
        self._resumed = resumed = plan.checkpoint if is_ours else None
        self._position = Position(trainer, resumed, patches)
        self.order = self._position.order
        model, folder = self._files.model, plan.checkpoint
        if folder and not plan.sharded and model_files.has_other_layout(model, folder):
            # If this fails too, the check of the resume says that the weights are others.
            with contextlib.suppress(Exception):
                model_files.load_converted(model, folder)
        if resumed is not None:
            model_files.load_trained(self._files.model, resumed)
        # As they are before the adapter wraps them.
        self._save_checkpoint = Loop.save_checkpoint.get(trainer)
        self._load_best_model = Saving.load_best.get(trainer)
        self._on_save = Saving.on_save.get(trainer)
        Saving.on_save.replace(trainer, patches, _not_yet_saved)
        # The Trainer's rotation would delete checkpoints that the retention rule keeps.
        Saving.limit.replace(trainer, patches, None)
        Module.bar.wrap(model_files.PACKAGE, patches, model_files.without_shard_bar)

    def release(self) -> None:
        self._position.release()

    def capture(self, run: Run) -> Mapping[str, Any]:
        store_run_state(self._trainer, run.state_dict(), by_checkpoint=True)
        return self._files.capture(run.ranks) | {"position": self._position.gather(run)}

    def capture_shards(self, run: Run) -> Shards:
        trainer = self._trainer
        store_run_state(trainer, run.state_dict(), by_checkpoint=True)
        position = self._position.gather(run)
        part = shards.capture(trainer, run.plan.deepspeed, self._save_checkpoint)
        if self.settings.writes:
            part.files[POSITION_FILE] = partial(save_loadable, position)
        return part

    def restore(self, run: Run) -> None:
        resumed = self._resumed
        if (
            resumed
            and not any(resumed.glob("*optimizer*"))
            and not any(resumed.glob("global_step*"))
        ):
            say_inexact(run, "the checkpoint holds no optimizer state")
        if run.plan.checkpoint is None and (cause := why_state_is_unsaved(self._trainer)):
            run.warn(f"a resume of this run will start its optimizer over, because {cause}")
        self._position.restore(run)

    def write(self, state: Mapping[str, Any], path: Path) -> None:
        Files.write(state, path)
        Position.write(state["position"], path)

    def write_with_trainer(self, run: Run, path: Path) -> None:
        trainer = self._trainer
        store_run_state(trainer, run.state_dict(), by_checkpoint=True)
        position = self._position.gather(run)
        with redirected(trainer, path.parent / "output") as folder:
            self._save_checkpoint(trainer.model_wrapped, None)
        run.ranks.gather(None)
        if self.settings.writes:
            folder.rename(path)
            commit.move_contents(folder.parent, Path(trainer.args.output_dir))
            Position.write(position, path)
            if model_files.is_peft(self._files.model) and not run.plan.sharded:
                self._files.record_model().write_trained(path)

    def weights_in(self, state: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        files: model_files.ModelFiles = state["model"]
        return files.weights()

    def load_weights(self, run: Run, path: Path) -> WeightCheck:
        if self.settings.in_shards and shards.can_load(self._trainer, path):
            return WeightCheck(True, shards.load_model(self._trainer, path))
        if run.plan.sharded:
            load_as_best(self._trainer, self._load_best_model, path)
            return WeightCheck(compared=False)
        # On the other ranks `save_pretrained` does not show which tensors the files hold.
        check = run.ranks.on_first(partial(self._load_whole, path))
        if run.plan.world_size == 1:
            return check
        weights = local_weights(run.plan)
        for tensor in weights.values():
            run.ranks.copy_from_first(tensor)
        own = digest(weights)
        first = run.ranks.on_first(lambda: own)
        differing = next((name for name in first if own.get(name) != first[name]), None)
        return check._replace(differing=check.differing or differing)

    def _load_whole(self, path: Path) -> WeightCheck:
        model, record = self._files.model, self._files.record_model
        by_trainer = partial(load_as_best, self._trainer, self._load_best_model, path)
        # The Trainer's own loader drops what it cannot place, and spoils a prompt encoder.
        loaders: tuple[Callable[[], None], ...] = (
            lambda: model_files.load(model, record(), path),
            by_trainer,
            partial(model_files.load_converted, model, path),
        )
        for load in loaders:
            load()
            check = model_files.compare(model, record(), path)
            if check.differing is None and (check.compared or load is by_trainer):
                break
        return check

    def load_training_state(self, run: Run, path: Path) -> Loaded:
        trainer, plan, scaler_path = self._trainer, run.plan, path / "scaler.pt"
        check = self.load_weights(run, path)
        scaler = torch.load(scaler_path, weights_only=True) if scaler_path.exists() else None
        differing = check.differing if check.compared else "the format of the weights"
        if self.settings.in_shards:
            differing = differing or shards.load_optimizer(trainer, path, plan, scaler)
        else:
            differing = differing or load_optimizers(plan, [read_optimizer(trainer, path)], scaler)
        saved = json.loads((path / "trainer_state.json").read_bytes())
        # The Trainer's best checkpoint can be from before the run had a Monitor.
        unrecorded = {"totals": {"last_step": saved["global_step"]}}
        return Loaded(saved["stateful_callbacks"].get(STATE_KEY, unrecorded)["totals"], differing)

    def is_between_steps(self, run: Run) -> bool:
        return bool(self._trainer.state.global_step == run.step + run.step_open)

    def point_to(self, run: Run, kept: Kept) -> None:
        state = self._trainer.state
        state.best_model_checkpoint = kept.best and str(kept.best)
        state.best_global_step = kept.best_step
        if self._trainer.args.metric_for_best_model is None:
            state.best_metric = kept.best_score

    def announce(self, path: Path) -> None:
        trainer, patches = self._trainer, Patches()
        if trainer.args.push_to_hub:
            Lasting.push_checkpoint.get(trainer)(str(path))
        if self.settings.wait_reason and path.name == f"checkpoint-{trainer.state.global_step}":
            Saving.folder.replace(trainer, patches, str(path.parent))
            try:
                trainer.control = self._on_save(trainer.args, trainer.state, trainer.control)
            finally:
                patches.undo()


def load_as_best(trainer: Any, load_best_model: Callable[[], None], path: Path) -> None:
    """`path` may be a temporary copy, or another checkpoint than the best."""
    best, trainer.state.best_model_checkpoint = trainer.state.best_model_checkpoint, str(path)
    try:
        load_best_model()
    finally:
        trainer.state.best_model_checkpoint = best


def load_prompt_encoders(trainer: Any, patches: Patches) -> None:
    """PEFT's loader fails on a prompt encoder with a projection, which our checkpoints hold."""

    def load(original: Callable[..., None], checkpoint: str, *args: Any, **kwargs: Any) -> None:
        try:
            original(checkpoint, *args, **kwargs)
        except RuntimeError:
            model, folder = trainer.model, Path(checkpoint)
            if trainer.is_fsdp_enabled or not (folder / model_files.TRAINED).exists():
                raise
            model = trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
            record = partial(model_files.record, model, trainer.args.device)
            model_files.load(model, record(), folder)
            if model_files.compare(model, record(), folder).differing is not None:
                raise

    Saving.load_model.wrap(trainer, patches, load)


def store_run_state(trainer: Any, state: dict[str, Any], by_checkpoint: bool) -> None:
    """Put our state where the Trainer saves it."""
    marks = {"global_step": trainer.state.global_step, _BY_CHECKPOINT: by_checkpoint}
    trainer.state.stateful_callbacks[STATE_KEY] = state | marks


def _settings(trainer: Any, files: Files) -> SaveSettings:
    args, callbacks = trainer.args, list(trainer.callback_handler.callbacks)
    is_ranked = args.metric_for_best_model is not None and args.eval_strategy != "no"
    has_best = args.load_best_model_at_end or args.save_strategy == "best" or is_ranked
    best = _recorded_best(trainer.state)
    reader = next(filter(_internals.reads_checkpoints, callbacks), None)
    limit, keep_last = args.save_total_limit, SaveSettings.keep_last
    if limit is not None and limit > 0:
        keep_last = limit if args.save_strategy == "no" else min(limit, keep_last)
    return SaveSettings(
        writes=bool(args.should_save),
        suffix="",
        in_shards=files.is_sharding and files.own_writer_reason is None,
        own_writer_reason=files.own_writer_reason,
        wait_reason=None if reader is None else f"{type(reader).__name__}.on_save may read them",
        no_rollback_reason=why_no_rollback(trainer),
        saves_on_signal=getattr(args, "enable_jit_checkpoint", False),
        monitored=_best_by(args) if has_best else None,
        loads_best=args.load_best_model_at_end,
        earlier_best=None if best is None else (best, _best_by(args)),
        keep_last=keep_last,
        limit=limit if limit is not None and limit > 0 else None,
        folder=Path(args.output_dir, trial_folder(trainer)),
        every_steps=trainer.state.save_steps if args.save_strategy == "steps" else None,
        saves_frozen=not any(map(model_files.is_peft, trainer.model.modules())),
        saves_optimizer=not args.save_only_model,
        callbacks=callbacks,
    )


def _not_yet_saved(args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
    control.should_save = False
    return control


def _best_by(args: TrainingArguments) -> tuple[str, Mode]:
    name = f"eval_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}"
    return name, "max" if args.greater_is_better else "min"


def _recorded_best(state: Any) -> Saved | None:
    path, score = Path(state.best_model_checkpoint or ""), state.best_metric
    step = path.name.removeprefix("checkpoint-")
    if not step.isdecimal() or score is None or not math.isfinite(score):
        return None
    return Saved(int(step), score, str(path.absolute().parent))
