"""Runs the op of a fused layer, in FP8 if its weights are marked for that and the call gains."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import prologue, registry
from .._ops.call import ops
from .fp8_gain import layer_gains
from .operands import Layer, unpacked

_DROPOUT = 3
"""Its place in a `Layer`'s adapter."""


class DeferredNorm(NamedTuple):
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


def run(
    name: str, x: Any, layers: Sequence[Layer], activation: str | None = None,
    residual: Tensor | None = None, masks: Sequence[int] = (0, 1, 2), as_rows: bool = False,
) -> Tensor:  # fmt: skip
    """`name` is that of the op."""
    norm = x if isinstance(x, DeferredNorm) else None
    x = norm.result if norm else x
    x, weights, biases, attached = unpacked(prologue.rows_of(x) if as_rows else x, layers, masks)
    given = name, x, weights, biases, activation, residual
    if not layers[0].fp8:
        return _call(*given, attached)
    if norm:
        return _call(*given, ([], [], [], norm.quantized(prologue.needs_graph(*weights))), True)
    tensors = x, *weights, *biases, *(attached[0] if attached else ())
    if prologue.is_transformed(*tensors, residual):
        return _call(*given, attached)
    trains = prologue.needs_graph(*tensors, residual)
    drops = any(own.adapter and own.adapter[_DROPOUT] for own in layers)
    if type(x) is Tensor or trains or drops:
        return _call(*given, attached, layer_gains(x, bool(attached), trains))
    # As an op, so that one compiled graph follows the number of tokens and batch invariance.
    lists = attached[:2] if attached else ([], [])
    result: Tensor = ops._by_tokens.default(*given, *lists, prologue.fp8_result_dtype(name, x))
    return result


def _by_tokens(
    name: str, x: Tensor, weights: list[Tensor], biases: list[Tensor | None],
    activation: str | None, residual: Tensor | None,
    factors: list[Tensor | None], settings: list[float], dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    attached: Any = (factors, settings, [], []) if factors else ()
    casts = any(own is not None and own.dtype != dtype for own in (x, *weights, *biases))
    with torch.autocast(x.device.type, dtype) if casts else nullcontext():
        given = name, x, weights, biases, activation, residual, attached
        return _call(*given, layer_gains(x, bool(attached), False))


@registry.fake_of("_by_tokens", _by_tokens)
def _fake_by_tokens(
    name: str, x: Tensor, weights: list[Tensor], biases: Any, activation: Any,
    residual: Tensor | None, factors: Any, settings: Any, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    width = sum(own.size(0) for own in (weights if name == "projections" else weights[-1:]))
    return x.new_empty(*x.shape[:-1], width, dtype=dtype if residual is None else residual.dtype)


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
