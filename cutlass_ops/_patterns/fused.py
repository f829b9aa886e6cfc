"""The calls that take the patterns' place in a graph. The trace has checked their shapes."""

import enum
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
MOST_PARTS = 3
"""Of `projections` and of `heads`."""
_LEAST_TOKENS_FOR_FP8 = 1024
"""With fewer, a forward pass spends more on quantizing the weight than FP8 saves."""


def mlp(
    x: Tensor,
    layers: Sequence[Operands],
    activation: Any,
    as_rows: bool,
    residual: Tensor | None = None,
) -> Tensor:
    """One layer gives the first half."""
    x = prologue.rows_of(x) if as_rows else x
    weights, biases = zip(*map(_weight_and_bias, layers), strict=True)
    if len(layers) == 1:
        return linear_unchecked(x, *weights, *biases, activation, False)
    return mlp_unchecked(x, weights, biases, activation, False, residual=residual)


def gated_mlp(
    x: Tensor,
    layers: Sequence[Operands],
    activation: Any,
    as_rows: bool,
    gate_half: int | None,
    fp8: bool,
    residual: Tensor | None = None,
) -> Tensor:
    """With `gate_half`, the first layer is both gate and up."""
    x = prologue.rows_of(x) if as_rows else x
    pairs = list(map(_weight_and_bias, layers))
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
    return mlp_unchecked(x, weights, biases, activation, fp8, residual=residual)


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


def _weight_and_bias(operands: Operands) -> tuple[Any, Any]:
    weight, bias, is_transposed = operands
    return weight.T if is_transposed else weight, bias


def norm(
    x: Tensor, gain: Tensor | None, eps: float, offset: float, centers: bool, dtype: torch.dtype
) -> Tensor:
    def normalized(rows: Tensor) -> Tensor:
        result: Tensor = ops._norm.default(
            rows, gain, None, eps, offset, 1.0, centers, False, False, dtype
        )[0]
        return result

    if x.is_contiguous():
        return normalized(x)
    # Pointwise steps keep the order of the axes in memory, and a later view may count on it.
    order = sorted(range(x.dim()), key=lambda axis: -x.stride()[axis])
    if order[-1] != x.dim() - 1:
        return torch.empty_like(x, dtype=dtype).copy_(normalized(x))
    return normalized(x.permute(order)).permute([order.index(axis) for axis in range(x.dim())])


def norm_and_stream(
    x: Tensor, gain: Tensor | None, eps: float, offset: float, centers: bool, dtype: torch.dtype,
    residual: Tensor | None = None, scale: float = 1.0,
) -> Any:  # fmt: skip
    """The norm of `residual + scale * x`, and that sum."""
    return ops._norm.default(x, gain, residual, eps, offset, scale, centers, False, True, dtype)


def norm_plus(
    x: Tensor, gain: Tensor | None, eps: float, offset: float, centers: bool, dtype: torch.dtype,
    residual: Tensor,
) -> Any:  # fmt: skip
    return ops._norm.default(x, gain, residual, eps, offset, 1.0, centers, True, False, dtype)[0]


def linear(x: Tensor, operands: Operands, residual: Tensor | None = None) -> Any:
    return ops._linear.default(x, *_weight_and_bias(operands), None, None, None, None, residual)


def projections(x: Tensor, layers: Sequence[Operands]) -> Any:
    """Their results side by side."""
    return ops._projections.default(x, *zip(*map(_weight_and_bias, layers), strict=True))


class Step(enum.IntFlag):
    """What `_heads` does with one part. csrc/binding/call/block.h has their meanings."""

    NORMALIZES = 1
    ROTATES = 2
    HEADS_FIRST = 4
    HEADS_MAJOR = 8
    MAY_SHARE = 16


def heads(
    x: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    settings: Sequence[Any],
    dtype: torch.dtype,
    may_narrow: bool,
) -> Any:
    """With `may_narrow` only attention reads the results, to which autocast would round them."""
    if may_narrow:
        device = x.device.type
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == x.dtype:
            dtype = x.dtype
    return ops._heads.default(x, cos, sin, *settings, dtype)
