"""How `Checkpoint` saves in the Hugging Face Trainer, in place of its own saving."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback, TrainingArguments

from stepmeter.checkpoint.retention import Saved
from stepmeter.checkpoint.trainer_state import Kept, TrainerState, WeightCheck
from stepmeter.engine.engine import Engine
from stepmeter.engine.patches import Patches, require
from stepmeter.records.improvement import Mode
from stepmeter.transformers import model_files
from stepmeter.transformers.files import Files
from stepmeter.transformers.position import Position

if TYPE_CHECKING:
    from stepmeter.transformers.training import Training


class Saving(TrainerState):
    suffix = ""

    def __init__(self, training: "Training", checkpoint: Path | None) -> None:
        self._training = training
        self._trainer = trainer = training.trainer
        args, handler, patches = trainer.args, trainer.callback_handler, training.patches
        self.position = Position(training, checkpoint)
        self._files = Files(trainer, patches)
        self.uses_own_writer = not self._files.match_trainers
        self.must_wait = any(map(_reads_checkpoints, handler.callbacks))
        self.loads_best = args.load_best_model_at_end
        is_ranked = args.metric_for_best_model is not None and args.eval_strategy != "no"
        if self.loads_best or args.save_strategy == "best" or is_ranked:
            self.monitored = _best_by(args)
        if (best := _recorded_best(trainer.state)) is not None:
            self.earlier_best = (best, _best_by(args))
        if (limit := args.save_total_limit or 0) > 0:
            self.trainers_limit = limit
            self.keep_last = limit if args.save_strategy == "no" else min(limit, self.keep_last)
        if checkpoint is not None and training.resumes_own_checkpoint:
            model_files.load_trained(self._files.model, checkpoint)
        self._save_checkpoint = require(trainer, "_save_checkpoint")
        self._load_best_model = require(trainer, "_load_best_model")
        self._push = require(trainer, "_push_from_checkpoint")
        self._on_save = handler.on_save
        require(trainer, "_get_output_dir")
        patches.set(trainer, "_save_checkpoint", self._ask)
        patches.set(trainer, "_load_best_model", self._end_with_best)
        patches.set(handler, "on_save", self._not_yet_saved)
        # The Trainer's rotation would delete checkpoints that the retention rule keeps.
        patches.set(args, "save_total_limit", None)

    @property
    def engine(self) -> Engine:
        assert self._training.monitor.engine is not None
        return self._training.monitor.engine

    @property
    def writes(self) -> bool:
        return bool(self._trainer.args.should_save)

    @property
    def trainer_callbacks(self) -> Sequence[object]:
        return list(self._trainer.callback_handler.callbacks)

    @property
    def trainer_stopped(self) -> bool:
        return self._training.stopped_early

    def capture(self) -> Mapping[str, Any]:
        self._training.state_dict()
        return self._files.capture(self.engine.run.ranks) | {"position": self.position.gather()}

    def write(self, state: Mapping[str, Any], path: Path) -> None:
        Files.write(state, path)
        Position.write(state["position"], path)

    def weights_in(self, state: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        files: model_files.ModelFiles = state["model"]
        return files.weights()

    def write_with_trainer(self, path: Path) -> None:
        trainer, patches = self._trainer, Patches()
        self._training.state_dict()
        position = self.position.gather()
        patches.set(trainer, "_get_output_dir", lambda *args, **kwargs: str(path.parent))
        patches.set(trainer, "_push_from_checkpoint", lambda *args: None)
        # Or the Trainer would record the hidden folder as its best.
        patches.set(trainer.args, "save_strategy", type(trainer.args.save_strategy)("no"))
        try:
            self._save_checkpoint(trainer.model_wrapped, None)
        finally:
            patches.undo()
        self.engine.run.ranks.gather(None)
        if self.writes:
            path.with_name(f"checkpoint-{trainer.state.global_step}").rename(path)
            Position.write(position, path)
            if model_files.is_peft(self._files.model) and not self.engine.run.plan.sharded:
                model_files.record(self._files.model, trainer.args.device).write_trained(path)

    def load_weights(self, path: Path) -> WeightCheck:
        trainer, model, device = self._trainer, self._files.model, self._trainer.args.device
        trainer.state.best_model_checkpoint = str(path)
        if self._training.engine.run.plan.sharded:
            self._load_best_model()
            return WeightCheck(compared=False)
        # The Trainer's own loader drops what it cannot place, and spoils a prompt encoder.
        loaders = (
            partial(model_files.load, model, device, path),
            self._load_best_model,
            partial(model_files.load_converted, model, path),
        )
        for load in loaders:
            load()
            check = model_files.compare(model, device, path)
            if check.differing is None and (check.compared or load is self._load_best_model):
                break
        return check

    def point_to(self, kept: Kept) -> None:
        state = self._trainer.state
        state.best_model_checkpoint = kept.best and str(kept.best)
        state.best_global_step = kept.best_step
        if self._trainer.args.metric_for_best_model is None:
            state.best_metric = kept.best_score

    def announce(self, path: Path) -> None:
        trainer, patches = self._trainer, Patches()
        if trainer.args.push_to_hub:
            self._push(str(path))
        if self.must_wait and path.name == f"checkpoint-{trainer.state.global_step}":
            patches.set(trainer.args, "output_dir", str(path.parent))
            try:
                trainer.control = self._on_save(trainer.args, trainer.state, trainer.control)
            finally:
                patches.undo()

    def _ask(self, *args: Any, **kwargs: Any) -> None:
        """A save by the Trainer's loop becomes a request. Any other caller needs it at once."""
        state, caller = self._trainer.state, sys._getframe(1)
        if caller.f_code.co_name != "_maybe_log_save_evaluate":
            self._training.save(self._save_checkpoint, *args, **kwargs)
            return
        is_best = state.best_global_step == state.global_step
        self.asked = Saved(state.global_step, for_trainer=True, trainers_best=is_best)
        self.engine.save_agreed = True

    def _not_yet_saved(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        control.should_save = False
        return control

    def _end_with_best(self) -> None:
        # The last checkpoint must hold the last weights.
        self.engine.wrap_up()
        if self._trainer.state.best_model_checkpoint is not None:
            self._load_best_model()


def _best_by(args: TrainingArguments) -> tuple[str, Mode]:
    name = f"eval_{(args.metric_for_best_model or 'loss').removeprefix('eval_')}"
    return name, "max" if args.greater_is_better else "min"


def _recorded_best(state: Any) -> Saved | None:
    path, score = Path(state.best_model_checkpoint or ""), state.best_metric
    step = path.name.removeprefix("checkpoint-")
    if not step.isdecimal() or score is None or not math.isfinite(score):
        return None
    return Saved(int(step), score, str(path.absolute().parent))


def _reads_checkpoints(callback: object) -> bool:
    """Such a callback looks for the current step's folder in `on_save`."""
    hook = getattr(type(callback), "on_save", TrainerCallback.on_save)
    if hook.__qualname__ == "WandbCallback.on_save":
        return bool(getattr(callback, "_log_model", "checkpoint") == "checkpoint")
    if hook.__qualname__ == "MLflowCallback.on_save":
        return bool(getattr(callback, "_log_artifacts", True))
    return hook is not TrainerCallback.on_save
