"""Every private name of the Trainer that stepmeter uses, and everything that it patches.

Each group's docstring names the object that its dotted paths start from. `check` looks the paths up
before the first step.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from importlib import import_module
from itertools import takewhile
from types import FrameType
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK
from transformers.trainer import DEFAULT_CALLBACKS

from stepmeter.engine.patches import (
    Patch,
    Patches,
    Private,
    UnsupportedTrainerError,
    names_in,
    require_all,
)


class Loop:
    """From the trainer: what every `Monitor` needs between steps."""

    between_steps = Patch("_maybe_log_save_evaluate")
    evaluate = Patch("evaluate")
    predict = Patch("predict")
    save_checkpoint = Patch("_save_checkpoint")
    load_optimizer = Patch("_load_optimizer_and_scheduler")
    log = Patch("callback_handler.on_log")
    run: Private[Callable[..., Any]] = Private("_inner_training_loop")
    batch_size: Private[int] = Private("_train_batch_size")
    trial: Private[Any] = Private("_trial")
    output_dir = Patch("_get_output_dir")


class Step:
    """From the trainer: the parts of a step."""

    fetch = Patch("get_batch_samples")
    count_items = Patch("_get_num_items_in_batch")
    train = Patch("training_step")
    compute_loss = Patch("compute_loss")
    evaluate = Patch("prediction_step")
    backward = Patch("accelerator.backward")
    clip = Patch("accelerator.clip_grad_norm_")
    prepare_inputs = Patch("_prepare_inputs")


class Evaluating:
    """From the trainer: what is swapped out while an evaluation runs on request."""

    callbacks = Patch("callback_handler.callbacks")
    control = Patch("control")
    history = Patch("state.log_history")
    keeps_workers = Patch("args.dataloader_persistent_workers")


class Newer:
    """From the trainer. Older releases do not have these."""

    clip_shards = Patch("_mixed_mesh_grad_norm")
    skip_batches = Patch("get_resumed_dataloader")


class Rates:
    """From the trainer: its learning rate and scheduler."""

    logged = Patch("_get_learning_rate")
    scheduler = Patch("lr_scheduler")
    callbacks_scheduler = Patch("callback_handler.lr_scheduler")
    is_default: Private[bool] = Private("_created_lr_scheduler")


class Saving:
    """From the trainer: what only a run with a `Checkpoint` needs."""

    load_best = Patch("_load_best_model")
    load_model = Patch("_load_from_checkpoint")
    load_rng_state = Patch("_load_rng_state")
    load_callbacks = Patch("_load_callback_state")
    after_finding_epoch = Patch("state.init_training_references")
    begin_epoch = Patch("callback_handler.on_epoch_begin")
    on_save = Patch("callback_handler.on_save")
    write_state = Patch("state.save_to_json")
    limit = Patch("args.save_total_limit")
    strategy = Patch("args.save_strategy")
    folder = Patch("args.output_dir")


class SaveMethods:
    """From the trainer. A subclass may override these: see `users_save_method`."""

    model: Private[Any] = Private("save_model")
    weights: Private[Any] = Private("_save")
    checkpoint: Private[Any] = Private("_save_checkpoint")
    optimizer: Private[Any] = Private("_save_optimizer_and_scheduler")
    rng_state: Private[Any] = Private("_save_rng_state")
    scaler: Private[Any] = Private("_save_scaler")


class Lasting:
    """From the trainer. These stay patched, since a script trains and pushes again later."""

    train = Patch("train")
    push = Patch("push_to_hub")
    push_checkpoint = Patch("_push_from_checkpoint")


class Module:
    """From the `transformers` package."""

    save_tensors = Patch("modeling_utils.safe_save_file")
    bar = Patch("utils.logging.tqdm")


class Fsdp:
    """From the `transformers` package: the Trainer's calls of Accelerate, which are public."""

    save_model = Patch("trainer.save_fsdp_model")
    save_optimizer = Patch("trainer.save_fsdp_optimizer")


class Peft:
    """From the `peft` package."""

    save_tensors = Patch("peft_model.safe_save_file")


class Safetensors:
    """From the `safetensors` package."""

    save_tensors = Patch("torch.save_file")


class Rotation:
    """From the `transformers` package, or the trainer. Releases have one or the other."""

    function = Patch("trainer_utils.sort_checkpoints")
    method = Patch("_sorted_checkpoints")


class Hub:
    """From `transformers.trainer`, or the API that it makes. Releases have one or the other."""

    upload = Patch("upload_folder")
    make_api = Patch("hf_api")


class Hook:
    """From one of the trainer's callbacks. These names are public."""

    begin = Patch("on_train_begin")
    step = Patch("on_step_end")
    prediction = Patch("on_prediction_step")
    evaluation = Patch("on_evaluate")
    log = Patch("on_log")
    end = Patch("on_train_end")


class AtImport:
    """From the `Trainer` class. This stays patched: see `call_when_added`."""

    add_callback = Patch("add_callback")


GENERATE = Patch("model.generate")
"""From the trainer, where its model has it."""
# TRL's methods that call the reward functions. If they are missing, the verdict has less detail.
_SCORING = (Patch("_calculate_rewards"), Patch("_calculate_rewards_from_functions"))
_CHECKPOINT_ARGUMENT = "resume_from_checkpoint"
# These libraries' overrides only write files, so the writes can be deferred. A user's override may
# also read, upload or delete files that are not written yet.
_DEFERRABLE = {
    "trl": (SaveMethods.checkpoint, SaveMethods.weights),
    "sentence_transformers": (SaveMethods.weights,),
}


def check(trainer: Trainer, saves: bool) -> None:
    for group in (Loop, Step, Evaluating, Rates, *[Saving, SaveMethods] * saves):
        require_all(group, trainer)
    if saves:
        for group in (Module, Fsdp):
            require_all(group, import_module("transformers"))
        require_all(Safetensors, import_module("safetensors"))
    if saves and "peft" in sys.modules:
        require_all(Peft, import_module("peft"))


def call_when_added(action: Callable[[Trainer, TrainerCallback], None]) -> None:
    """Have `Trainer.add_callback` call `action`. The first hook is too late to wrap `train`."""
    original = AtImport.add_callback.get(Trainer)

    @wraps(original)
    def add_callback(trainer: Trainer, callback: Any) -> None:
        original(trainer, callback)
        action(trainer, trainer.callback_handler.callbacks[-1])

    AtImport.add_callback.replace(Trainer, Patches(), add_callback)


def wrap_train(trainer: Trainer, wrapper: Callable[..., Any]) -> None:
    """Wrap `train`.

    Unlike other patches, this one stays in a copy of the trainer, like `Monitor`.
    """
    Lasting.train.set(trainer, partial(wrapper, trainer, Lasting.train.get(trainer)))


def register(report_to: type[TrainerCallback], default: type[TrainerCallback] | None) -> None:
    """Register `report_to` as `report_to="stepmeter"`, and add `default` to every Trainer."""
    INTEGRATION_TO_CALLBACK["stepmeter"] = report_to
    defaults: list[Any] = DEFAULT_CALLBACKS
    defaults += [default] if default else []


def calling_trainer(callback: TrainerCallback) -> Trainer | None:
    """Find the callback's trainer on the call stack, since no hook receives it."""
    return next((frame.f_locals["self"] for frame in _trainers_frames(callback)), None)


def resumed_checkpoint(callback: TrainerCallback, trainer: Trainer) -> str | None:
    """Find the resumed checkpoint's path on the call stack, since no hook receives it."""
    found = [frame.f_locals for frame in _trainers_frames(callback)]
    paths = [names[_CHECKPOINT_ARGUMENT] for names in found if _CHECKPOINT_ARGUMENT in names]
    if not paths and trainer.state.global_step:
        raise UnsupportedTrainerError(
            f"stepmeter relies on the argument {_CHECKPOINT_ARGUMENT} of Trainer.train, which this "
            "version of transformers does not have. Upgrade stepmeter, or install a version of "
            "the trainer that its documentation lists."
        )
    return next(filter(None, paths), None)


def keys_ignored_in_evaluation(callback: Any) -> list[str] | None:
    """Find `train`'s `ignore_keys_for_eval` on the call stack, since no attribute holds it."""
    given = (frame.f_locals.get("ignore_keys_for_eval") for frame in _trainers_frames(callback))
    return next(filter(None, given), None)


def is_called_by_loop() -> bool:
    """Whether the caller of this function was called by the Trainer's loop, between two steps."""
    return sys._getframe(2).f_code.co_name == Loop.between_steps.path


def overrides(trainer: Trainer, method: Private[Any]) -> bool:
    return getattr(method.get(trainer), "__func__", None) is not method.get(Trainer)


def users_save_method(trainer: Trainer) -> str | None:
    """The name of a save method whose override may need the files on disk when it runs."""
    subclasses = list(takewhile(lambda kind: kind is not Trainer, type(trainer).__mro__))
    for method in names_in(SaveMethods):
        functions = [method.get(trainer), *(vars(kind).get(method.path) for kind in subclasses)]
        for function in filter(None, functions) if overrides(trainer, method) else ():
            # Not `__module__`, which a decorator copies from the function that it wraps.
            module = getattr(function, "__globals__", {}).get("__name__", "")
            if method not in _DEFERRABLE.get(module.partition(".")[0], ()):
                return method.path
    return None


def wrap_checkpoint_order(trainer: Trainer, patches: Patches, wrapper: Callable[..., Any]) -> None:
    if hasattr(trainer, Rotation.method.path):
        Rotation.method.wrap(trainer, patches, wrapper)
    else:
        Rotation.function.wrap(import_module("transformers"), patches, wrapper)


def subclass_overrides(trainer: Trainer, method: Private[Any]) -> bool:
    """Like `overrides`, but ignores patches on the trainer instance, such as stepmeter's own."""
    return method.get(type(trainer)) is not method.get(Trainer)


def scoring_methods(trainer: Trainer) -> list[Patch]:
    return [method for method in _SCORING if hasattr(trainer, method.path)]


def generation_buffer(trainer: Any) -> tuple[Any, int] | None:
    """TRL's completions for the coming micro-batches, and its count of micro-batches so far."""
    if hasattr(trainer, "_buffered_inputs") and hasattr(trainer, "_step"):
        return trainer._buffered_inputs, trainer._step
    return None


def set_generation_buffer(trainer: Any, batches: Any, micro_batches: int) -> None:
    trainer._buffered_inputs, trainer._step = batches, micro_batches


def reads_checkpoints(callback: object) -> bool:
    """Whether the callback may read the current step's checkpoint folder in `on_save`."""
    hook = getattr(type(callback), "on_save", TrainerCallback.on_save)
    # If either attribute is missing, assume that it uploads checkpoints, which only costs time.
    if hook.__qualname__ == "WandbCallback.on_save":
        return bool(getattr(callback, "_log_model", "checkpoint") == "checkpoint")
    if hook.__qualname__ == "MLflowCallback.on_save":
        return bool(getattr(callback, "_log_artifacts", True))
    return hook is not TrainerCallback.on_save


def _trainers_frames(callback: TrainerCallback) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self")
        if isinstance(owner, Trainer) and callback in owner.callback_handler.callbacks:
            yield frame
