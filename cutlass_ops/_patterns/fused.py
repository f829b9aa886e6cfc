"""The calls that take the patterns' place in a graph. The trace has checked their shapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._configure import BATCH_INVARIANT
from .._layers.linear import linear_unchecked
from .._layers.mlp import mlp_unchecked
from .._ops import prologue, registry
from .._ops.activations import gated
from .._ops.call import ops

Operands = Sequence[Any]
"""A layer's weight, its bias, and whether the weight is transposed."""
_LEAST_TOKENS_FOR_FP8 = 1024
"""With fewer, a forward pass spends more on quantizing the weight than FP8 saves."""


def mlp(x: Tensor, layers: Sequence[Operands], activation: Any, as_rows: bool) -> Tensor:
    """One layer gives the first half."""
    x = prologue.rows_of(x) if as_rows else x
    weights, biases = zip(*map(_weight_and_bias, layers), strict=True)
    if len(layers) == 1:
        return linear_unchecked(x, *weights, *biases, activation, False)
    return mlp_unchecked(x, weights, biases, activation, False)


def gated_mlp(
    x: Tensor,
    layers: Sequence[Operands],
    activation: Any,
    as_rows: bool,
    gate_half: int | None,
    fp8: bool,
) -> Tensor:
    """With `gate_half`, the first layer is both gate and up."""
    x = prologue.rows_of(x) if as_rows else x
    pairs = [_weight_and_bias(own, gate_half is not None, fp8) for own in layers]
    if gate_half is not None:
        weight, bias = pairs[0]
        halves = list(
            zip(weight.chunk(2), (None, None) if bias is None else bias.chunk(2), strict=True)
        )
        pairs[:1] = halves[gate_half], halves[1 - gate_half]
    weights, biases = zip(*pairs, strict=True)
    if fp8 and _may_be_decoding(x, *weights):
        if not isinstance(x.numel(), int):
            inner = [fp8_linear(x, own, None, False) for own in weights[:2]]
            return fp8_linear(gated(inner, activation), weights[2], None, False)
        fp8 = _has_many_tokens(x)
    fp8 = fp8 and not prologue.is_transformed(x, *weights)
    return mlp_unchecked(x, weights, biases, activation, fp8)


def fp8_linear(x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    weight = weight.T if is_transposed else weight
    if prologue.is_transformed(x, weight, bias):
        return linear_unchecked(x, weight, bias, None, False)
    if not _may_be_decoding(x, weight, bias):
        return linear_unchecked(x, weight, bias, None, True)
    if isinstance(x.numel(), int):
        return _by_tokens(x, weight, bias)
    # As an op, so that one compiled graph serves every number of tokens.
    result: Tensor = ops._by_tokens.default(*prologue.autocast(x, weight, bias))
    return result


def _may_be_decoding(*tensors: Tensor | None) -> bool:
    return not prologue.needs_graph(*tensors)


def _has_many_tokens(x: Tensor) -> bool:
    return x.numel() >= _LEAST_TOKENS_FOR_FP8 * x.size(-1) or BATCH_INVARIANT.value


def _by_tokens(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear_unchecked(x, weight, bias, None, _has_many_tokens(x))


@registry.fake_of("_by_tokens", _by_tokens)
def _fake_by_tokens(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.size(0))


def _weight_and_bias(
    operands: Operands, is_split: bool = False, fp8: bool = False
) -> tuple[Any, Any]:
    weight, bias, is_transposed = operands
    # Before any view, since autocast keeps only the cast of a parameter itself. FP8 needs no cast.
    if (is_split or is_transposed) and not fp8:
        weight, bias = prologue.autocast(weight, bias)
    return weight.T if is_transposed else weight, bias


def rms_norm(x: Tensor, gain: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    if x.dtype != dtype or (gain is not None and gain.dtype != dtype):
        # torch's kernel takes one dtype, and Gemma's 1 + weight needs the bits of float32.
        wide = torch.promote_types(prologue.wide(x), dtype)
        return rms_norm(x.to(wide), gain if gain is None else gain.to(wide), eps, wide).to(dtype)
    with torch._C._DisableAutocast():
        if x.is_contiguous():
            return _rms_norm(x, x.shape[-1:], gain, eps)
        # Pointwise steps keep the order of the axes in memory, and a later view may count on it.
        order = sorted(range(x.dim()), key=lambda axis: -x.stride()[axis])
        if order[-1] != x.dim() - 1:
            return torch.empty_like(x).copy_(_rms_norm(x, x.shape[-1:], gain, eps))
        result = _rms_norm(x.permute(order), x.shape[-1:], gain, eps)
        return result.permute([order.index(axis) for axis in range(x.dim())])


_rms_norm = torch._C._VariableFunctions.rms_norm
