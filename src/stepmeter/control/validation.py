"""Runs an extra validation that has no effect on training."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils._pytree import tree_leaves

from stepmeter.callbacks.validation import Validation
from stepmeter.checkpoint.loaders import Loaders
from stepmeter.checkpoint.weights import digest, local_weights, trained_names
from stepmeter.engine.rng import other_gpus_state, rng_state, set_rng_state
from stepmeter.engine.run import Evaluate, Run
from stepmeter.records.types import Evaluation


def validators(run: Run) -> list[Evaluate]:
    """The trainer's own validation, and each `Validation`."""
    ours = [each.evaluate for each in run.callbacks if isinstance(each, Validation)]
    return [*filter(None, [run.trainer.validator()]), *ours]


def validate(run: Run) -> list[Evaluation] | Exception:
    """Validate on all ranks. An error is returned if training can continue, or else raised."""
    # After an error on one rank, the others would wait in the validation's collectives.
    is_alone = run.plan.world_size == 1
    before = digest(local_weights(run.plan)) if is_alone else None
    try:
        with _undisturbed(run):
            return [run.validate(evaluate) for evaluate in validators(run)]
    except Exception as error:
        # The error may have come while a moving average was swapped in for the weights.
        if not is_alone or digest(local_weights(run.plan)) != before:
            raise
        return error


@contextlib.contextmanager
def _undisturbed(run: Run) -> Iterator[None]:
    plan, splits = run.plan, run.trainer.describe()["loaders"]
    data = [each.data for each in run.callbacks if isinstance(each, Validation)]
    # A validation can draw from a `torch.Generator` that the training loader shares.
    loaders = Loaders([], [*data, *(each for split in splits.values() for each in _listed(split))])
    loaders_state = loaders.state()
    generators = rng_state(plan.device) | other_gpus_state(plan.device, plan.devices)
    modes = [(module, module.training) for module in plan.model.modules()]
    try:
        with _training_weights_kept(run):
            yield
    finally:
        for module, training in modes:
            module.training = training
        loaders.load(loaders_state)
        set_rng_state(generators, plan.device)


@contextlib.contextmanager
def _training_weights_kept(run: Run) -> Iterator[None]:
    """Restore the exact training weights afterwards, for a schedule-free optimizer.

    It swaps in other weights for evaluation, and swapping back adds rounding error.
    """
    optimizers: list[Any] = [
        each
        for each in run.plan.optimizers
        if each.param_groups and each.param_groups[0].get("train_mode")
    ]
    weights = local_weights(run.plan)
    names = trained_names(run.plan) if optimizers else []
    copies = {name: weights[name].to("cpu", copy=True) for name in names}
    try:
        yield
    finally:
        for optimizer in optimizers:
            optimizer.train()
        for name, copy in copies.items():
            weights[name].copy_(copy)


def _listed(loaders: Any) -> list[Any]:
    """The loaders in nested lists and dicts. A list that is the data itself gives none."""
    return [each for each in tree_leaves(loaders) if hasattr(each, "sampler")]
