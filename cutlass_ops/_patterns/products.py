"""Runs the op of a fused layer, in FP8 if its weights are marked for that and the call gains."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._configure import BATCH_INVARIANT
from .._layers import mlp as _defines_the_passes  # noqa: F401
from .._ops import prologue, registry
from .._ops.call import ops
from .._ops.quantize import BLOCK
from .operands import Layer, unpacked

_LEAST_TOKENS = 1024
"""With fewer, a forward pass spends more on quantizing the weight than FP8 saves."""
_LEAST_ADAPTED_TOKENS = 2048
"""A frozen weight has only two products, and its adapters' term takes a pass of its own."""
_DROPOUT = 3
"""Its place in a `Layer`'s adapter."""


class Deferred(NamedTuple):
    """A norm's result, which only the pass that quantizes it computes."""

    result: Tensor
    """It has no values, and takes the gradient."""
    source: Tensor
    factors: Tensor
    gain: Tensor | None
    offset: float

    def quantized(self, by_columns: bool) -> Any:
        with torch.no_grad():
            return ops._in_blocks.default(
                [prologue.rows_of(self.source)], None, "1x128", "marked" if by_columns else None,
                None, self.factors.flatten(), self.gain, self.offset,
            )  # fmt: skip


def may_defer(x: Tensor, *others: Tensor | None) -> bool:
    """Whether an FP8 layer with no adapters is sure to multiply the norm of x in FP8."""
    # In forward mode, a weight may have a tangent.
    if forward_ad._current_level >= 0 or prologue.is_transformed_or_wrapped(x, *others):
        return False
    return prologue.needs_graph(x, *others) or (
        prologue.is_static(x.numel()) and _has_tokens(x, _LEAST_TOKENS)
    )


def run(
    name: str, x: Any, layers: Sequence[Layer], activation: str | None = None,
    residual: Tensor | None = None, masks: Sequence[int] = (0, 1, 2), as_rows: bool = False,
) -> Tensor:  # fmt: skip
    """`name` is that of the op."""
    norm = x if isinstance(x, Deferred) else None
    x = norm.result if norm else x
    x, weights, biases, attached = unpacked(prologue.rows_of(x) if as_rows else x, layers, masks)
    given = name, x, weights, biases, activation, residual
    if not layers[0].fp8:
        return _call(*given, attached)
    factors = attached[0] if attached else ()
    if norm:
        return _call(*given, ([], [], [], norm.quantized(prologue.needs_graph(*weights))), True)
    tensors = x, *weights, *biases, *factors, residual
    if prologue.is_transformed(*tensors) or (factors and not _suits_adapters(name, weights)):
        return _call(*given, attached)
    if prologue.is_static(x.numel()):
        return _by_tokens(*given, attached, prologue.needs_graph(*tensors[:-1]))
    if prologue.needs_graph(*tensors) or any(
        own.adapter and own.adapter[_DROPOUT] for own in layers
    ):
        return _call(*given, attached, True)
    # As an op, so that one compiled graph serves every number of tokens.
    lists = attached[:2] if attached else ([], [])
    x, *cast = prologue.autocast(x, *weights, *biases)
    result: Tensor = ops._by_tokens.default(
        name, x, cast[: len(weights)], cast[len(weights) :], activation, residual, *lists
    )
    return result


def _suits_adapters(name: str, weights: Sequence[Tensor]) -> bool:
    return not any(own.requires_grad for own in weights) and (
        name != "mlp" or weights[0].size(0) % BLOCK == 0
    )


def _has_tokens(x: Tensor, least: int) -> bool:
    return x.numel() >= least * x.size(-1) or BATCH_INVARIANT.value


def _by_tokens(
    name: str, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any], activation: str | None,
    residual: Tensor | None, attached: Sequence[Any], trains: bool,
) -> Tensor:  # fmt: skip
    gains = (
        _has_tokens(x, _LEAST_ADAPTED_TOKENS)
        if attached
        else trains or _has_tokens(x, _LEAST_TOKENS)
    )
    return _call(name, x, weights, biases, activation, residual, attached, gains)


def _inferred(
    name: str, x: Tensor, weights: list[Tensor], biases: list[Tensor | None],
    activation: str | None, residual: Tensor | None,
    factors: list[Tensor | None], settings: list[float],
) -> Tensor:  # fmt: skip
    attached = (factors, settings, [], []) if factors else ()
    return _by_tokens(name, x, weights, biases, activation, residual, attached, False)


@registry.fake_of("_by_tokens", _inferred)
def _fake_inferred(
    name: str, x: Tensor, weights: list[Tensor], biases: Any, activation: Any,
    residual: Tensor | None, *attached: Any,
) -> Tensor:  # fmt: skip
    width = sum(own.size(0) for own in (weights if name == "projections" else weights[-1:]))
    return (x if residual is None else residual).new_empty(*x.shape[:-1], width)


def _call(
    name: str, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Any], activation: str | None,
    residual: Tensor | None, attached: Sequence[Any], fp8: bool = False,
) -> Tensor:  # fmt: skip
    """`attached` has the lists of csrc/binding/layers/attachments.h, if there are any."""
    dtype = prologue.fp8_result_dtype(name, x, *weights, *biases) if fp8 else None
    others: tuple[Any, ...]
    if name == "linear":
        op, others = ops._linear, (*weights, *biases, activation, dtype, None, None, residual)
    elif name == "projections":
        op, others = ops._projections, (weights, biases, dtype)
    else:
        up = (weights[1], biases[1]) if len(weights) == 3 else (None, None)
        layers = weights[0], biases[0], weights[-1], biases[-1]
        op, others = ops._mlp, (*layers, activation, dtype, None, None, *up, residual)
    result: Tensor = (op.attached if attached else op.default)(*attached, x, *others)
    return result
