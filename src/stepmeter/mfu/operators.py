"""The FLOPs of one operator: by torch's formula, or ours where it has none or a wrong one."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import conv_flop_count, flop_registry

_Arguments = dict[str, Any]

_MULTIPLIES_MATRICES = re.compile(
    r"(^|_)((add|badd)?b?mm|matmul|attention|rnn|conv(olution|\dd)?|(tri)?linear|cdist)(_|$)"
)
_NAMESPACES_WITHOUT_MATMULS = re.compile(r"prims?|profiler|inductor|fsdp|_dtensor|_?c10d.*")
_MM_OPERATORS = ("mm", "addmm", "_grouped_mm", "_scaled_mm")
_FUSED_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn)_attention")


class UnknownFlops(Exception):
    """The FLOPs cannot be determined, for the reason given."""


class LinearShape(NamedTuple):
    """The sizes of `rows @ weight`, and the weight's memory layout."""

    rows: int
    inputs: int
    outputs: int
    row_major: bool

    def transposed(self) -> "LinearShape":
        """The shape of the matmul that gives the gradient of the rows."""
        return LinearShape(self.rows, self.outputs, self.inputs, not self.row_major)


class Matmul(NamedTuple):
    """One operator call that multiplies matrices. A call and its recomputation are equal."""

    part: str
    flops: float
    kind: str
    """`"mm"` for two matrices, `"bmm"` for two batches of them, or the operator's name."""
    shape: LinearShape | None = None


def as_matmul(
    operator: Any, args: tuple[Any, ...], kwargs: _Arguments, result: Any
) -> Matmul | None:
    """None if the call multiplies no matrices. Raises `UnknownFlops` if it has no formula."""
    if (found := _formula_of(operator)) is None:
        return None
    name, part, formula = found
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    if any(each.layout != torch.strided for each in tensors):
        raise _no_formula(f"{name} of a sparse or nested tensor")
    flops = float(formula(args, kwargs, result))
    if name in ("bmm", "baddbmm"):
        return Matmul(part, flops, "bmm")
    if name not in _MM_OPERATORS:
        return Matmul(part, flops, name)
    rows, weight = tensors[1:3] if name == "addmm" else tensors[:2]
    shape = LinearShape(rows.size(-2), weight.size(-2), weight.size(-1), weight.stride(-1) == 1)
    # A weight's gradient starts from transposed rows.
    return Matmul(part, flops, "mm", shape if rows.stride(-1) == 1 else None)


@functools.cache
def _formula_of(operator: Any) -> tuple[str, str, Callable[..., float]] | None:
    if not isinstance(operator, torch._ops.OpOverload):
        raise _no_formula(operator.name())
    name = operator.overloadpacket.__name__.removesuffix("_")
    own = ("attention", _attention) if _FUSED_ATTENTION.match(name) else _OWN_FORMULAS.get(name)
    if own is not None:
        part, formula = own
        names = [argument.name for argument in operator._schema.arguments]
        return name, part, lambda args, kw, _: formula(dict(zip(names, args, strict=False)) | kw)
    if registered := flop_registry.get(operator.overloadpacket):
        part = "convolution" if "conv" in name else "attention" if "att" in name else "matmul"
        return name, part, lambda args, kw, result: registered(*args, **kw, out_val=result)
    if operator.namespace == "aten":
        if _MULTIPLIES_MATRICES.search(name) and "flatten_weight" not in name:
            raise _no_formula(name)
    elif not _NAMESPACES_WITHOUT_MATMULS.fullmatch(operator.namespace):
        raise _no_formula(f"{operator.namespace}.{name}")
    return None


def _no_formula(what: str) -> UnknownFlops:
    return UnknownFlops(f"there is no FLOP formula for {what}")


def _matrices(arguments: _Arguments) -> float:
    """A matmul's FLOPs. Torch's formulas fail on calls that work in place or set `out_dtype`."""
    *_, first, second = (
        arguments[name]
        for name in ("self", "mat1", "mat2", "batch1", "batch2")
        if name in arguments
    )
    # In a grouped matmul, each row or column meets just one matrix of a stack.
    stacked = first.shape[0] if first.dim() == second.dim() == 3 else 1
    return float(2 * stacked * math.prod(first.shape[-2:]) * second.shape[-1])


def _attention(arguments: _Arguments) -> float:
    """Attention's FLOPs as in the transformer formula: halved if causal, without recomputation."""
    query, key, value = (arguments[name].shape for name in ("query", "key", "value"))
    flops = 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
    passes = 2 if "out" in arguments else 1
    return float(flops * passes / (2 if arguments.get("is_causal") else 1))


def _convolution_backward(arguments: _Arguments) -> float:
    """Torch's formula overcounts the weight gradient by a factor of `groups`."""
    inputs, weight, outputs = (arguments[name].shape for name in ("input", "weight", "grad_output"))
    forward = conv_flop_count(inputs, weight, outputs, transposed=arguments["transposed"])
    return float(forward * sum(arguments["output_mask"][:2]))


def _recurrent(arguments: _Arguments) -> float:
    """An RNN's FLOPs: each position is multiplied by each weight matrix once."""
    # cuDNN takes a list. oneDNN takes two matrices, then their biases, under numbered names.
    numbered = [value for name, value in arguments.items() if re.fullmatch(r"weight\d", name)]
    weights = arguments.get("weight", numbered[:2])
    matrix_weights = sum(weight.numel() for weight in weights if weight.dim() == 2)
    passes = 2 if "grad_output" in arguments else 1
    return float(2 * math.prod(arguments["input"].shape[:-1]) * matrix_weights * passes)


def _matrix_vector(arguments: _Arguments) -> float:
    return float(2 * arguments["mat" if "mat" in arguments else "self"].numel())


_OWN_FORMULAS: dict[str, tuple[str, Callable[[_Arguments], float]]] = {
    "convolution_backward": ("convolution", _convolution_backward),
    **dict.fromkeys(("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"), ("recurrent", _recurrent)),
    **dict.fromkeys(("_cudnn_rnn", "_cudnn_rnn_backward"), ("recurrent", _recurrent)),
    **dict.fromkeys((*_MM_OPERATORS, "bmm", "baddbmm"), ("matmul", _matrices)),
    **dict.fromkeys(("mv", "addmv"), ("matmul", _matrix_vector)),
}
