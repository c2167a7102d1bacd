"""A language model's loss on early positions, and the size of its logits."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepmeter.checks import check_count, check_switch
from stepmeter.engine.callback import Callback
from stepmeter.engine.layer_hooks import LayerHooks, float_tensors, named_modules
from stepmeter.engine.logits import (
    LARGEST,
    find_targets,
    logit_sums,
    merged,
    named_inputs,
    per_position,
)
from stepmeter.engine.run import Run
from stepmeter.records.types import Ending, Update

# What releases of transformers call the cache that `generate` passes to the model.
_CACHES = frozenset({"past_key_values", "cache", "cache_params"})


class LanguageModelStats(Callback):
    """Record a language model's loss on early positions, and the size of its logits.

    The metrics are `loss_first_1024`, `logsumexp_max` and `logsumexp_mean`, over the tokens of all
    ranks.

    Args:
        every_steps: Measure every this many steps, and also at step 1.
        positions: How many positions at the start of each sequence the loss covers.
        validation: Whether to record the metrics for each validation too, with the prefix `val_`.
        module: The name of the module that returns the logits, such as `"lm_head"`. You need it
            only when stepmeter does not find that module.
        targets: A function that takes a batch and returns the token that each position should
            predict, or a negative number to ignore it. The default is the batch's labels.

    Example:
        ```python
        from stepmeter.lightning import Monitor

        monitor = Monitor(sm.LanguageModelStats(every_steps=50, positions=512))
        ```
    """

    optional = True

    run_attributes = ("_reader",)
    _reader: "_LogitReader | None" = None

    def __init__(
        self,
        every_steps: int = 100,
        *,
        positions: int = 1024,
        validation: bool = True,
        module: str | None = None,
        targets: Callable[[Any], Tensor] | None = None,
    ) -> None:
        if not isinstance(module, str | None):
            raise TypeError(f'module must be a name such as "lm_head"; got {module!r}')
        if targets is not None and not callable(targets):
            raise TypeError(f"targets must be a function that takes a batch; got {targets!r}")
        self.every_steps = check_count("every_steps", every_steps)
        self.positions = check_count("positions", positions)
        self.validation = check_switch("validation", validation)
        self.module = module
        self.targets = targets

    def on_train_begin(self, run: Run) -> None:
        self._reader = _LogitReader(
            named_modules(run.model), self.module, self.positions, self.targets
        )
        self._sampling = False

    def on_step_begin(self, run: Run) -> None:
        self._begin(not run.step or (run.step + 1) % self.every_steps == 0)

    def on_validation_begin(self, run: Run) -> None:
        self._begin(self.validation)
        if self._sampling and self._reader is not None:
            self._reader.begin_batch(None)

    def on_batch_begin(self, batch: Any) -> None:
        if self._sampling and self._reader is not None:
            self._reader.begin_batch(batch)

    def on_batch_outputs(self, batch: Any, outputs: Any) -> None:
        if self._sampling and self._reader is not None:
            self._reader.end_batch(batch, outputs)

    def on_before_update(self, update: Update) -> None:
        self._record("")

    def on_validation_batches_end(self, run: Run) -> None:
        self._record("val_")

    def on_train_end(self, ending: Ending) -> None:
        self._begin(False)
        self._reader = None

    def _begin(self, sampling: bool) -> None:
        if self._reader is not None:
            if self._sampling:
                self._reader.take()
            self._sampling = sampling

    def _record(self, prefix: str) -> None:
        if not self._sampling or self._reader is None:
            return None
        self._sampling = False
        local, has_targets = self._reader.take()
        # A rank whose measurement failed must still join the collective, so its error is only a
        # warning.
        loss, targets, logsumexp, tokens, largest = self._over_ranks(local)
        try:
            self._reader.hooks.check()
        except Exception as error:
            return self._warn(f"failed, and leaves such batches out: {error!r}")
        if local is None:
            return self._warn(
                f"saw no logits in {'validation' if prefix else 'training'}. Name the module that "
                'gives them with module="...", or, from compiled code, return them as "logits".'
            )
        if has_targets:
            self.run.record(f"{prefix}loss_first_{self.positions}", loss / targets)
        else:
            self._warn("found no labels for the logits. Pass targets=lambda batch: <the labels>.")
        self.run.record(f"{prefix}logsumexp_max", largest)
        return self.run.record(f"{prefix}logsumexp_mean", logsumexp / tokens)

    def _over_ranks(self, local: Tensor | None) -> Tensor:
        """Reduce over ranks. Each fills its own row, so one all-reduce gives the maximum too."""
        plan = self.run.plan
        table = torch.zeros(plan.world_size, LARGEST + 1, dtype=torch.float64, device=plan.device)
        if local is None:
            table[plan.rank, LARGEST:].fill_(-torch.inf)
        else:
            table[plan.rank].copy_(local, non_blocking=not table.is_cpu)
        if plan.world_size > 1:
            # With NCCL this makes the stream wait, not the host.
            self.run.ranks.start_sum(table).wait()
        return merged(table)

    def _warn(self, text: str) -> None:
        self.run.warn_once(f"LanguageModelStats {text}")


class _Logits(NamedTuple):
    """Logits, and the keyword arguments of the modules that returned them."""

    logits: Tensor
    arguments: Mapping[str, Any]


class _LogitReader:
    """Sums logit statistics over the sampled batches, from the outermost module that has logits."""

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
            modules = {
                name: m for name, m in modules.items() if not name or self._may_return_logits(m)
            }
        elif name in modules:
            modules = {name: modules[name]}
        else:
            raise ValueError(
                f"No module is named {name!r}. The model's last modules are {list(modules)[-8:]}."
            )
        self.hooks = LayerHooks(modules, self._on_output)
        self._batch: Any = None
        self._found: _Logits | None = None
        self._seen_modules: set[str] = set()
        self._sums: Tensor | None = None
        self._has_targets = False

    def begin_batch(self, batch: Any) -> None:
        self.hooks.guarded(self._measure)
        # The Trainer may take the labels out of the batch.
        self._batch = dict(batch) if type(batch) is dict else batch
        self.hooks.place()

    def end_batch(self, batch: Any, outputs: Any) -> None:
        begun = self._batch
        self._batch = batch if begun is None else begun
        if not self._seen_modules and self._module is None:
            self.hooks.guarded(self._on_output, "", {}, outputs)
        self.hooks.guarded(self._measure)
        self._batch = begun

    def take(self) -> tuple[Tensor | None, bool]:
        """End the measurement, and return its sums and whether they include a loss."""
        self.hooks.remove()
        self.hooks.guarded(self._measure)
        taken = self._sums, self._has_targets
        self._sums, self._has_targets, self._batch = None, False, None
        return taken

    def _may_return_logits(self, module: nn.Module) -> bool:
        """Whether `module` may return the logits. A frozen one is a teacher or reference model."""
        ends = (getattr(module, "out_features", 0), *map(_embedded_tokens, module.modules()))
        return (
            not isinstance(module, nn.Embedding)
            and 0 < self._vocabulary in ends
            and any(weight.requires_grad for weight in module.parameters())
        )

    def _on_output(self, name: str, arguments: Mapping[str, Any], output: Any) -> None:
        if torch._C._current_autograd_node() is not None:
            # Activation checkpointing is running the same tokens again.
            return
        if name in self._seen_modules:
            # Another pass has begun, and no hook reported the end of the last one.
            self._measure()
        given = {key: value for key, value in arguments.items() if value is not None}
        if given.keys() & _CACHES and "labels" not in given:
            # Text is being generated, and its tokens are not the data's.
            self._found = None
            self._seen_modules.add(name)
            return
        named = output.get("logits") if isinstance(output, Mapping) else None
        trusted = named is not None or self._module is not None
        for tensor in float_tensors(output if named is None else named):
            if tensor.ndim == 3 and (trusted or tensor.shape[2] == self._vocabulary):
                inner = self._found.arguments if self._found else {}
                self._found = _Logits(tensor.detach(), {**inner, **given})
                self._seen_modules.add(name)
                return

    def _measure(self) -> None:
        found, self._found = self._found, None
        self._seen_modules.clear()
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
