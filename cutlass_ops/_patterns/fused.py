"""The calls that take the patterns' place in a graph. The trace has checked their shapes."""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops import prologue
from .._ops.call import ops
from . import fp8_gain, products
from .operands import Layer, Operands, halves_of
from .products import DeferredNorm

MOST_PARTS = 3
"""Of `projections` and of `heads`."""


def linear(x: Tensor | DeferredNorm, operands: Operands, residual: Tensor | None = None) -> Tensor:
    return products.run("linear", x, [Layer(*operands)], None, residual)


def projections(x: Tensor | DeferredNorm, layers: Sequence[Operands]) -> Tensor:
    """Their results side by side."""
    return products.run("projections", x, [Layer(*own) for own in layers])


def mlp(
    x: Tensor,
    layers: Sequence[Operands],
    activation: Any,
    as_rows: bool,
    residual: Tensor | None = None,
) -> Tensor:
    """One layer gives the first half."""
    name, named = "linear" if len(layers) == 1 else "mlp", [Layer(*own) for own in layers]
    return products.run(name, x, named, activation, residual, as_rows=as_rows)


def gated_mlp(
    x: Tensor | DeferredNorm,
    operands: Sequence[Operands],
    activation: Any,
    as_rows: bool,
    gate_half: int | None,
    residual: Tensor | None = None,
) -> Tensor:
    """With `gate_half`, the first layer is both gate and up."""
    layers, masks = [Layer(*own) for own in operands], (0, 1, 2)
    if gate_half is not None:
        halves, masks = halves_of(layers[0]), (0, 0, 1)
        layers = [halves[gate_half], halves[1 - gate_half], layers[1]]
    return products.run("mlp", x, layers, activation, residual, masks, as_rows)


def norm(
    x: Tensor, gain: Tensor | None, eps: float, offset: float, centers: bool, dtype: torch.dtype,
    defers: bool = False,
) -> Tensor | DeferredNorm:  # fmt: skip
    def normalized(rows: Tensor) -> Tensor:
        result: Tensor = ops._norm.default(
            rows, gain, None, eps, offset, 1.0, centers, False, False, dtype
        )[0]
        return result

    if x.is_contiguous():
        if defers and fp8_gain.layer_surely_gains(x, gain):
            return norm_and_stream(x, gain, eps, offset, centers, dtype, defers=True)[0]  # type: ignore[no-any-return]
        return normalized(x)
    # Pointwise steps keep the order of the axes in memory, and a later view may count on it.
    order = sorted(range(x.dim()), key=lambda axis: -x.stride()[axis])
    if order[-1] != x.dim() - 1:
        return torch.empty_like(x, dtype=dtype).copy_(normalized(x))
    return normalized(x.permute(order)).permute([order.index(axis) for axis in range(x.dim())])


def norm_and_stream(
    x: Tensor, gain: Tensor | None, eps: float, offset: float, centers: bool, dtype: torch.dtype,
    residual: Tensor | None = None, scale: float = 1.0, defers: bool = False,
) -> Any:  # fmt: skip
    """The norm of `residual + scale * x`, and that sum."""
    settings = eps, offset, scale, centers, False, True, dtype
    if not (defers and fp8_gain.layer_surely_gains(x, gain, residual)):
        return ops._norm.default(x, gain, residual, *settings)
    y, stream, *factors = ops._norm.default(x, gain, residual, *settings, True)
    return DeferredNorm(y, stream, factors[0], gain, offset) if factors else y, stream


def norm_plus(
    x: Tensor, gain: Tensor | None, eps: float, offset: float, centers: bool, dtype: torch.dtype,
    residual: Tensor,
) -> Any:  # fmt: skip
    return ops._norm.default(x, gain, residual, eps, offset, 1.0, centers, True, False, dtype)[0]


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
