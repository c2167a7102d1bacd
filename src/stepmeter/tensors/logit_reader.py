"""Finds a language model's logits while it runs, and adds them up."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepmeter.engine.layer_hooks import LayerHooks, float_tensors
from stepmeter.tensors.logits import find_targets, logit_sums, merged, named_inputs, per_position

# What releases of transformers call the cache that `generate` passes to the model.
_CACHES = frozenset({"past_key_values", "cache", "cache_params"})


class _Found(NamedTuple):
    logits: Tensor
    arguments: Mapping[str, Any]


class LogitReader:
    """Adds up the logits of a sample's batches, from the outermost module that returns them."""

    def __init__(
        self,
        modules: dict[str, nn.Module],
        module: str | None,
        positions: int,
        targets: Callable[[Any], Tensor] | None,
    ) -> None:
        self._module = module
        self._positions = positions
        self._given_targets = targets
        self._vocabulary = max(map(_embedded_tokens, modules.values()))
        self._has_encoder = any(
            getattr(getattr(module, "config", None), "is_encoder_decoder", False)
            for module in modules.values()
        )
        if (name := module) is None:
            modules = {name: m for name, m in modules.items() if not name or self._may_give(m)}
        elif name in modules:
            modules = {name: modules[name]}
        else:
            raise ValueError(f"No module is named {name!r}. The last are {list(modules)[-8:]}.")
        self.taps = LayerHooks(modules, self._hear)
        self._batch: Any = None
        self._found: _Found | None = None
        self._heard: set[str] = set()
        self._sums: Tensor | None = None
        self._has_targets = False

    def begin_batch(self, batch: Any) -> None:
        self.taps.guarded(self._measure)
        # The Trainer may take the labels out of the batch.
        self._batch = dict(batch) if type(batch) is dict else batch
        self.taps.place()

    def end_batch(self, batch: Any, outputs: Any) -> None:
        begun = self._batch
        self._batch = batch if begun is None else begun
        if not self._heard and self._module is None:
            self.taps.guarded(self._hear, "", {}, outputs)
        self.taps.guarded(self._measure)
        self._batch = begun

    def take(self) -> tuple[Tensor | None, bool]:
        """End the sample. Gives its sums, and whether they hold a loss."""
        self.taps.remove()
        self.taps.guarded(self._measure)
        taken = self._sums, self._has_targets
        self._sums, self._has_targets, self._batch = None, False, None
        return taken

    def _may_give(self, module: nn.Module) -> bool:
        """A frozen model is a teacher or a reference, not the one being trained."""
        ends = (getattr(module, "out_features", 0), *map(_embedded_tokens, module.modules()))
        return (
            not isinstance(module, nn.Embedding)
            and 0 < self._vocabulary in ends
            and any(weight.requires_grad for weight in module.parameters())
        )

    def _hear(self, name: str, arguments: Mapping[str, Any], output: Any) -> None:
        if torch._C._current_autograd_node() is not None:
            # Activation checkpointing is running the same tokens again.
            return
        if name in self._heard:
            # Another pass has begun without word of the last one's end.
            self._measure()
        given = {key: value for key, value in arguments.items() if value is not None}
        if given.keys() & _CACHES and "labels" not in given:
            # Text is being generated, and its tokens are not the data's.
            self._found = None
            self._heard.add(name)
            return
        named = output.get("logits") if isinstance(output, Mapping) else None
        trusted = named is not None or self._module is not None
        for tensor in float_tensors(output if named is None else named):
            if tensor.ndim == 3 and (trusted or tensor.shape[2] == self._vocabulary):
                inner = self._found.arguments if self._found else {}
                self._found = _Found(tensor.detach(), {**inner, **given})
                self._heard.add(name)
                return

    def _measure(self) -> None:
        found, self._found = self._found, None
        self._heard.clear()
        if found is None:
            return
        logits, inputs = found.logits, named_inputs(self._batch) | dict(found.arguments)
        if self._has_encoder:
            inputs = {
                "labels": inputs.get("labels"),
                "attention_mask": inputs.get("decoder_attention_mask"),
            }
        targets = self._targets(inputs, logits)
        real = per_position(inputs.get("attention_mask"), logits)
        if real is None and self._has_encoder and targets is not None:
            real = targets >= 0
        places = per_position(inputs.get("position_ids"), logits)
        sums = logit_sums(logits, targets, real, places, self._positions)
        self._sums = sums if self._sums is None else merged(torch.stack([self._sums, sums]))
        self._has_targets |= targets is not None

    def _targets(self, inputs: Mapping[str, Any], logits: Tensor) -> Tensor | None:
        if self._given_targets is None or self._batch is None:
            return find_targets(inputs, logits)
        given = self._given_targets(self._batch)
        if (targets := per_position(given, logits)) is None:
            raise ValueError(
                f"targets must return a tensor of shape {tuple(logits.shape[:2])}; "
                f"got {getattr(given, 'shape', given)!r}"
            )
        return targets


def _embedded_tokens(module: nn.Module) -> int:
    return module.num_embeddings if isinstance(module, nn.Embedding) else 0
