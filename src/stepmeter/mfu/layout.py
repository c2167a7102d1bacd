"""Reads the matrices and attention layers of a `transformers` text model, without importing it."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

# Weights outside the transformer are ignored if they are at most this fraction of the blocks'
# weights.
_NEGLIGIBLE_SHARE = 0.01


@dataclass(frozen=True)
class Matrix:
    """A weight matrix, of which each token (or sample) uses `weights` elements."""

    weights: float
    parameter: nn.Parameter | None  # None for a quantised one that is kept in buffers
    per_sample: bool = False


@dataclass(frozen=True)
class Attention:
    """What sets the FLOPs of one block's attention."""

    width: float  # query heads × head size
    causal: bool
    window: int | None  # positions seen to one side


@dataclass(frozen=True)
class Layer:
    """The embeddings, one block or the head."""

    part: str
    parameters: list[nn.Parameter]
    matrices: list[Matrix]
    attention: Attention | None = None


@dataclass(frozen=True)
class Layout:
    """All that the formula needs to know of a model."""

    layers: list[Layer]  # from the input up
    skips_across_packed_samples: bool
    vocabulary_size: int

    def weights(self, part: str | None = None, per_sample: bool = False) -> float:
        """The matrix weights that each token uses, or each sample, in one `part` or in all."""
        matrices = (m for each in self.layers if part in (None, each.part) for m in each.matrices)
        return sum(matrix.weights for matrix in matrices if matrix.per_sample == per_sample)


class UnsupportedModel(Exception):
    """The formula would give wrong FLOPs for this model."""


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedModel


def read_layout(root: nn.Module) -> Layout:
    """The layout of the one transformer at or inside `root`. Raises `UnsupportedModel`."""
    models = _outermost_transformers(root)
    _require(len(models) == 1)
    (model,) = models
    # FSDP1 without `use_orig_params` hides which weights are trained.
    _require(not any(name.endswith("_flat_param") for name, _ in root.named_parameters()))
    config: Any = model.config
    _require(model.main_input_name == "input_ids" and hasattr(config, "num_attention_heads"))
    _require(not getattr(config, "is_encoder_decoder", False) and not config.sub_configs)
    # A multiple-choice sample holds several sequences, so positions / samples is not their length.
    _require(not type(model).__name__.endswith("MultipleChoice"))
    stacks = [
        module
        for module in model.modules()
        if isinstance(module, nn.ModuleList) and any(_attention_modules(block) for block in module)
    ]
    _require(len(stacks) == 1 and len(stacks[0]) == getattr(config, "num_hidden_layers", None))
    blocks = [_read_block(block, index, config) for index, block in enumerate(stacks[0])]

    embeddings, head = Layer("embeddings", [], []), Layer("head", [], [])
    in_model, in_blocks = set(model.modules()), set(stacks[0].modules())
    pools = type(model).__name__.endswith(("SequenceClassification", "NextSentencePrediction"))
    unplaced_weights = 0
    for name, module in root.named_modules():
        if module in in_blocks:
            continue
        # PEFT's learned prompts add positions that the batch does not show.
        _require("prompt_encoder" not in name)
        parameters = list(module.parameters(recurse=False))
        shape = _linear_shape(module)
        over_vocabulary = shape is not None and shape[0] == config.vocab_size
        if module not in in_model and not over_vocabulary:
            unplaced_weights += sum(math.prod(_shape(each)) for each in parameters)
            continue
        below = isinstance(module, nn.Embedding) or "embedding" in name or "project_in" in name
        layer = embeddings if below else head
        layer.parameters.extend(parameters)
        if shape is not None:
            # Decoders apply `score` at every position and only then pick one.
            pooled = (
                "pooler" in name or "seq_relationship" in name or (pools and "score" not in name)
            )
            weight = getattr(module, "weight", None)
            layer.matrices.append(Matrix(math.prod(shape), weight, pooled and not below))
    block_weights = sum(matrix.weights for block in blocks for matrix in block.matrices)
    _require(unplaced_weights <= _NEGLIGIBLE_SHARE * block_weights)
    kernel = str(config._attn_implementation)
    skips = "flash" in kernel or "flex" in kernel
    return Layout([embeddings, *blocks, head], skips, config.vocab_size)


def _outermost_transformers(module: nn.Module) -> set[nn.Module]:
    # FSDP2 swaps in a subclass of its own. A user's subclass may compute anything: look inside it.
    classes = [each for each in type(module).__mro__ if not each.__module__.startswith("torch.")]
    if classes[0].__module__.startswith("transformers") and any(
        each.__name__ == "PreTrainedModel" for each in classes
    ):
        return {module}
    return {model for child in module.children() for model in _outermost_transformers(child)}


def _attention_modules(block: nn.Module) -> list[nn.Module]:
    """Softmax attention in transformers has `is_causal`; sparse and recurrent kinds do not."""
    return [module for module in block.modules() if "is_causal" in vars(module)]


def _read_block(block: nn.Module, index: int, config: Any) -> Layer:
    experts_used = getattr(config, "num_experts_per_tok", None)
    experts = _first_setting(config, "num_local_experts", "num_experts", "n_routed_experts")
    matrices = []
    for name, module in block.named_modules():
        routed = "experts" in name.split(".")
        _require(not routed or (experts_used and experts))
        share = experts_used / experts if routed else 1
        if (shape := _linear_shape(module)) is not None:
            matrices.append(Matrix(math.prod(shape) * share, getattr(module, "weight", None)))
            continue
        for parameter_name, parameter in module.named_parameters(recurse=False):
            dimensions = _shape(parameter)
            is_matrix = sum(size > 1 for size in dimensions) > 1
            if parameter_name.endswith("bias") or not (is_matrix or routed):
                continue
            # What is left is a router, or all experts' matrices stacked along the first dimension.
            _require(experts_used and is_matrix and experts in dimensions)
            _require(parameter.is_floating_point())
            used = experts_used / experts if len(dimensions) == 3 else 1
            matrices.append(Matrix(math.prod(dimensions) * used, parameter))
    return Layer(
        "blocks", list(block.parameters()), matrices, _read_attention(block, index, config)
    )


def _read_attention(block: nn.Module, index: int, config: Any) -> Attention:
    modules = _attention_modules(block)
    _require(len(modules) == 1)
    (attention,) = modules
    _require(not hasattr(attention, "lambda_init"))  # Differential attention reads values twice.
    heads = config.num_attention_heads
    head_size = _first_setting(attention, "qk_head_dim", "head_dim", "attention_head_size")
    head_size = head_size or config.hidden_size // heads
    value_size = getattr(attention, "v_head_dim", head_size)

    window = getattr(config, "sliding_window", None)
    if layer_types := getattr(config, "layer_types", None):
        _require(layer_types[index] in ("full_attention", "sliding_attention"))
        window = window if layer_types[index] == "sliding_attention" else None
    elif getattr(attention, "attention_type", None) == "local":  # GPT-Neo
        window = config.window_size
    return Attention(
        heads * (head_size + value_size) / 2, bool(attention.is_causal), window or None
    )


def _linear_shape(module: Any) -> tuple[int, int] | None:
    """(outputs, inputs) as declared, since a quantised or sharded weight has another shape."""
    fields = vars(module)
    if "base_layer" in module._modules:  # PEFT's wrapper repeats the sizes of the layer inside.
        return None
    for outputs, inputs in (("out_features", "in_features"), ("nf", "nx")):  # nf: GPT-2's Conv1D
        if outputs in fields and inputs in fields:
            return fields[outputs], fields[inputs]
    return None


def _shape(parameter: nn.Parameter) -> tuple[int, ...]:
    """The whole weight's shape. A DTensor reports it; DeepSpeed's ZeRO-3 keeps it aside."""
    _require(not nn.parameter.is_lazy(parameter))
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def _first_setting(holder: object, *names: str) -> Any:
    return next(filter(None, (getattr(holder, name, None) for name in names)), None)
