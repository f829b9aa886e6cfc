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
from .operands import Operands, halves_of, unpacked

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
    if len(layers) == 1:
        return _linear(x, layers[0], activation, None)  # type: ignore[no-any-return]
    x, weights, biases, attached = unpacked(x, layers)
    return mlp_unchecked(
        x, weights, biases, activation, False, residual=residual, attached=attached
    )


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
    masks = 0, 1, 2
    if gate_half is not None:
        halves, masks = halves_of(layers[0]), (0, 0, 1)
        layers = halves[gate_half], halves[1 - gate_half], layers[1]
    x, weights, biases, attached = unpacked(prologue.rows_of(x) if as_rows else x, layers, masks)
    if fp8 and _may_be_decoding(x, *weights):
        if not isinstance(x.numel(), int):
            inner = [fp8_linear(x, own, None, False) for own in weights[:2]]
            return fp8_linear(gated(inner, activation), weights[2], None, False)
        fp8 = _has_many_tokens(x)
    fp8 = fp8 and not prologue.is_transformed(x, *weights)
    return mlp_unchecked(x, weights, biases, activation, fp8, residual=residual, attached=attached)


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
    return _linear(x, operands, None, residual)


def _linear(x: Tensor, operands: Operands, activation: str | None, residual: Tensor | None) -> Any:
    x, weights, biases, attached = unpacked(x, [operands])
    op = ops._linear.attached if attached else ops._linear.default
    return op(*attached, x, *weights, *biases, activation, None, None, None, residual)


def projections(x: Tensor, layers: Sequence[Operands]) -> Any:
    """Their results side by side."""
    x, weights, biases, attached = unpacked(x, layers)
    op = ops._projections.attached if attached else ops._projections.default
    return op(*attached, x, weights, biases)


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
    dtype = x.dtype if may_narrow and prologue.autocast_dtype(x) == x.dtype else dtype
    return ops._heads.default(x, cos, sin, *settings, dtype)


def widened(x: Tensor, may_narrow: bool) -> Tensor:
    return x if may_narrow and prologue.autocast_dtype(x) == x.dtype else x.float()
