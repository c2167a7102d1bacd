"""The verdict's advice where it depends on the trainer's subclass, release and dataset."""

import importlib.util
import math
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from stepmeter.analysis.advice import advice, less_logging

LONGEST_COMPLETION = "completions/max_length"
"""The metric's name as TRL logs it. The advice on completion length depends on its value."""

_COMPLETION_LIMITS = ("max_completion_length", "max_new_tokens")
_SHARED_INTERVAL = (
    'eval_strategy="steps", eval_steps={shared_steps}, save_strategy="steps" and '
    "save_steps={shared_steps}, which load_best_model_at_end needs to match"
)
_PADDING_TO_THE_LONGEST = "a collator that pads to the longest sample"


def advice_for(trainer: Any, has_checkpoint: bool) -> dict[str, str]:
    """The advice by topic, which names only settings that this trainer has and accepts.

    An empty string means that the usual advice would not work here.
    """
    args = trainer.args
    found = {**_for_rl(trainer), **_for_intervals(args, has_checkpoint)}
    if "padding" not in found and (choices := _against_padding(trainer)):
        found["padding"] = choices
    if args.logging_strategy == "steps" and (steps := less_logging(trainer.state.logging_steps)):
        found["other"] = [f"logging_steps={steps}", advice("other", "transformers")]
    if args.optim == "adamw_torch":
        found["fused optimizer"] = ['optim="adamw_torch_fused"']
    return {topic: ", or ".join(choices) for topic, choices in found.items()}


def _for_rl(trainer: Any) -> dict[str, list[str]]:
    args, found = trainer.args, {}
    shorter = _shorter_completions(trainer)
    reuse = [f"num_iterations={2 * args.num_iterations}"] if _has(args, "num_iterations") else []
    if sampling := shorter + reuse + _vllm(args):
        rewards = ["faster reward functions"] * hasattr(trainer, "reward_funcs")
        found["generation"] = sampling + rewards
    if reuse:
        found["scoring"] = [advice("scoring", "transformers"), *reuse]
    if hasattr(args, "use_vllm") or hasattr(args, "num_generations"):
        # The padding can be in the prompts or in the completions.
        equal = " and ".join(["prompts of more equal length", *shorter])
        found["padding"] = found["padding in a stream"] = [equal]
    if hasattr(args, "num_generations") and isinstance(trainer.train_dataset, IterableDataset):
        # These trainers read a stream without workers, to keep each prompt's repeats together.
        found |= {topic: [] for topic in ("data", "data in a stream", "data in few shards")}
    return found


def _vllm(args: Any) -> list[str]:
    if getattr(args, "use_vllm", None) is not False or args.device.type == "cpu":
        return []
    # The other mode needs a server on GPUs of its own.
    setting = "use_vllm=True" + ' with vllm_mode="colocate"' * hasattr(args, "vllm_mode")
    return [setting if importlib.util.find_spec("vllm") else f"installing vllm and {setting}"]


def _for_intervals(args: Any, has_checkpoint: bool) -> dict[str, list[str]]:
    """Advice on save and eval intervals.

    The Trainer's settings still cause saves with a `Checkpoint`.
    """
    found = {}
    trainers_own = 'save_strategy="steps" with save_steps={steps}'
    if args.load_best_model_at_end:
        trainers_own = _SHARED_INTERVAL
        found["checkpoint"] = [trainers_own]
        found["lost"] = ["sm.Checkpoint(every_steps={steps})"]
        if args.save_strategy != "best":
            found["validation"] = [trainers_own, "a smaller eval_dataset"]
    if has_checkpoint and args.save_strategy != "no":
        steps = "{shared_steps}" if args.load_best_model_at_end else "{steps}"
        found["checkpoint"] = [f"sm.Checkpoint(every_steps={steps}) and {trainers_own}"]
    return found


def _against_padding(trainer: Any) -> list[str]:
    """The ways to reduce padding, or an empty list if the usual advice applies."""
    args = trainer.args
    strategy = getattr(args, "train_sampling_strategy", None)
    if strategy == "group_by_length" or getattr(args, "group_by_length", False):
        return [_PADDING_TO_THE_LONGEST, "packing"]
    if (can_group := _can_group_by_length(trainer)) is not False:
        if strategy and can_group:
            return []
        setting = (
            'train_sampling_strategy="group_by_length"' if strategy else "group_by_length=True"
        )
        condition = "" if can_group else ", if the dataset's samples are tokenized"
        return [f"{setting} and {_PADDING_TO_THE_LONGEST}{condition}", "packing"]
    choices = []
    # KTO reads in sequence by default, but shuffles the dataset first.
    if strategy and strategy != "sequential":
        choices.append(
            'train_sampling_strategy="sequential" on a train_dataset that you have ordered into '
            "batches of similar length"
        )
    # KTO refuses a batch of one.
    if (size := args.per_device_train_batch_size) >= 4 and size % 2 == 0:
        choices.append(
            f"per_device_train_batch_size={size // 2} with "
            f"gradient_accumulation_steps={2 * args.gradient_accumulation_steps}"
        )
    return [*choices, "a lower max_length" if hasattr(args, "max_length") else "shorter samples"]


def _can_group_by_length(trainer: Any) -> bool | None:
    """Whether the dataset has the model's main input, which `group_by_length` measures.

    A dataset of pairs does not. The answer is `None` if it would take a call of the dataset's own
    code, which could change the RNG state.
    """
    data = trainer.train_dataset
    columns = data[0] if type(data) is list and data else getattr(data, "column_names", None)
    names = getattr(trainer.processing_class, "model_input_names", None) or ["input_ids"]
    if columns is None:
        return None
    return isinstance(columns, Mapping | list) and names[0] in map(str, columns)


def _shorter_completions(trainer: Any) -> list[str]:
    """Suggest a lower completion limit. It saves time only below the completions' real length."""
    args, (logs,) = trainer.args, trainer.state.log_history[-1:] or [{}]
    for name in _COMPLETION_LIMITS:
        if _has(args, name):
            longest = min(getattr(args, name), logs.get(LONGEST_COMPLETION, math.inf))
            return [f"{name}={int(longest // 2)}"] * (longest >= 2)
    return []


def _has(args: Any, name: str) -> bool:
    return isinstance(getattr(args, name, None), int)
