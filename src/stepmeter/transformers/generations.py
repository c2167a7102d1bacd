"""Saves the completions that TRL's GRPO and RLOO have generated for the coming steps."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from stepmeter.checkpoint.data_order import say_inexact
from stepmeter.engine.run import Run
from stepmeter.transformers import _internals

_PLAIN = (Tensor, str, int, float, bool, type(None))


def capture(trainer: Any) -> dict[str, Any] | None:
    period = _micro_batches_per_generation(trainer)
    if not period or (buffer := _internals.generation_buffer(trainer)) is None:
        return None
    batches, micro_batches = buffer
    # After a whole period TRL generates again, so nothing need be saved. Save `[]`, since `None`
    # would make TRL restart its count.
    batches = batches if micro_batches % period else []
    leaves, _ = tree_flatten(batches)
    if any(type(leaf) not in _PLAIN for leaf in leaves):
        return None
    return {
        "batches": tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), batches),
        "on_device": [isinstance(leaf, Tensor) and not leaf.is_cpu for leaf in leaves],
        "micro_batches": micro_batches,
        "period": period,
    }


def restore(trainer: Any, run: Run, saved: dict[str, Any] | None) -> None:
    args, period = trainer.args, _micro_batches_per_generation(trainer)
    if saved is not None and saved["period"] == period:
        leaves, structure = tree_flatten(saved["batches"])
        places = zip(leaves, saved["on_device"], strict=True)
        moved = [leaf.to(args.device) if on_device else leaf for leaf, on_device in places]
        batches = tree_unflatten(moved, structure)
        _internals.set_generation_buffer(trainer, batches, saved["micro_batches"])
    elif warn_if_lost(trainer, run):
        return
    if getattr(args, "use_vllm", False):
        say_inexact(run, "checkpoints omit vLLM's RNG state")
    elif getattr(args, "sync_ref_model", False):
        say_inexact(run, "checkpoints omit the reference model, which sync_ref_model changes")


def warn_if_lost(trainer: Any, run: Run) -> bool:
    """Warn and return true if the next steps needed completions that the checkpoint lacks."""
    period = _micro_batches_per_generation(trainer) or 1
    if are_lost := bool(run.step * trainer.args.gradient_accumulation_steps % period):
        say_inexact(run, "the completions that were generated for its next steps are lost")
    return are_lost


def _micro_batches_per_generation(trainer: Any) -> int:
    """0 for a trainer that keeps no completions from one step to the next."""
    steps: int = getattr(trainer.args, "steps_per_generation", None) or 0
    iterations: int = getattr(trainer.args, "num_iterations", 1)
    return steps * iterations
